# Each target does its own set-up. PYTHON picks the CI environment: 3.11 is the oldest, 3.12 and later the newest.
# CI_ENV=te, with Python 3.12, is the newest with Transformer Engine over stand-in kernels.
# CI_ENV=trainers, with Python 3.12, has Megatron-Bridge, ms-swift, Hugging Face's Trainer and Ray.
PYTHON ?= python3
CI_ENV := $(shell $(PYTHON) -c 'import sys; print("oldest" if sys.version_info < (3, 12) else "newest")')
VENV ?= .venv-$(CI_ENV)
BIN := $(VENV)/bin
PIP := $(BIN)/python -m pip install --quiet --constraint .ci/$(CI_ENV).txt
RECIPE := --data-path LICENSE --hidden-dropout 0.1 --num-layers 2 --global-batch-size 8 --train-iters 10 --log-interval 10
EXPERTS := --num-experts 4 --moe-token-dispatcher-type alltoall --disable-bias-linear --sequence-parallel
EXTRAS_te := [te-cpu]
SETUP_trainers := .ci/trainers.sh

# The oldest environment runs the whole suite. The others run what can differ there.
SUITE := tests/unit_tests/determinism
TESTS_newest := tests/functional_tests $(addprefix $(SUITE)/, \
	adapters compat correctness integrations kernels numerics offloading process_groups rules/test_environment.py rules/test_features.py \
	release/test_interface.py release/test_stored_files.py release/test_second_release.py release/test_python_examples.py \
	release/test_shell_examples.py::test_commands_with_a_pretrain_script \
	generated_code/test_triton_kernels.py rules/test_fields.py rules/test_mode.py collectives/test_conformance.py collectives/test_group.py \
	invariance/test_gradients.py invariance/test_reference_layout.py invariance/test_scripts.py records/test_aux_state.py records/test_state.py \
	launch/test_guard.py launch/test_ordinary_programs.py::test_a_program_ends_as_under_python \
	testing/test_resume_at.py testing/test_verify.py trace/test_operators.py \
	trainer/test_commands.py::test_verify_takes_a_script_and_several_layouts \
	testing/test_runner.py::test_a_script_gets_the_variables_and_flags_and_its_crash_fails_the_case \
	testing/test_runner.py::test_a_users_own_script_is_recorded_with_what_it_gave_tensorboard_alone)
TESTS_te := $(SUITE)/transformer_engine $(SUITE)/spot_checks $(SUITE)/rounding \
	$(SUITE)/selftest/test_command.py $(SUITE)/generated_code/test_inductor.py
TESTS_trainers := $(SUITE)/integrations/test_other_trainers.py $(SUITE)/adapters
# These two start with their longest files, so that both workers end together.
ORDER_te := --no-loadscope-reorder
ORDER_trainers := $(ORDER_te)
# tests/environments.py checks that a test which one environment cannot run is in the list of one that can.
export TESTS_newest TESTS_te TESTS_trainers

.PHONY: verify test lint docs install

verify: install
	$(BIN)/megatron-det verify --layouts dp1,tp4,dp2-tp2,pp2-ep2 $(EXPERTS) $(RECIPE)
	$(BIN)/megatron-det verify --nproc 4 --deterministic-collectives $(RECIPE)

# Compiled first, or every rank would compile its imports again where Python does not write bytecode.
test: $(VENV)/.test
	$(BIN)/python -m compileall -q megatron_det tests
	$(BIN)/python -m pytest -n 2 --dist loadfile $(ORDER_$(CI_ENV)) --ci-env $(CI_ENV) $(TESTS_$(CI_ENV)) $(ARGS)

lint: $(VENV)/.lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/megatron-det kernels check $(if $(BASE),--base $(BASE))

docs: install
	$(BIN)/python scripts/render_docs.py

install: $(VENV)/.installed

$(VENV)/.installed: pyproject.toml setup.py .ci/$(CI_ENV).txt $(SETUP_$(CI_ENV)) megatron_det/numerics/_host_loops.c
	$(PYTHON) -m venv $(VENV)
	$(if $(SETUP_$(CI_ENV)),$(SETUP_$(CI_ENV)) $(VENV) .venv-newest)
	$(PIP) --editable '.$(EXTRAS_$(CI_ENV))'
	touch $@

$(VENV)/.test $(VENV)/.lint: $(VENV)/.%: $(VENV)/.installed
	$(PIP) --editable '.[$*]'
	touch $@
