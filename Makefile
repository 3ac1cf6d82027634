# Each target does its own set-up. PYTHON picks the CI environment: 3.11 is the oldest, 3.12 and later the newest.
# CI_ENV=te, with Python 3.12, is the newest with Transformer Engine over stand-in kernels.
PYTHON ?= python3
CI_ENV := $(shell $(PYTHON) -c 'import sys; print("oldest" if sys.version_info < (3, 12) else "newest")')
VENV ?= .venv-$(CI_ENV)
BIN := $(VENV)/bin
PIP := $(BIN)/python -m pip install --quiet --constraint .ci/$(CI_ENV).txt
RECIPE := --data-path LICENSE --hidden-dropout 0.1 --num-layers 2 --global-batch-size 8 --train-iters 10 --log-interval 10
EXPERTS := --num-experts 4 --moe-token-dispatcher-type alltoall --disable-bias-linear --sequence-parallel
EXTRAS_te := [te-cpu]

# The oldest environment runs the whole suite. The others run what can differ there.
SUITE := tests/unit_tests/determinism
SAME_ON_ANY_STACK := bench golden launch report records/test_damage.py records/test_diff.py records/test_verdicts.py \
	rules/test_doctor.py testing/test_plugin.py trace/test_commands.py trace/test_files.py trainer/test_commands.py
TESTS_newest := $(addprefix --ignore $(SUITE)/,$(SAME_ON_ANY_STACK))
TESTS_te := $(SUITE)/transformer_engine

.PHONY: verify test lint docs install

verify: install
	$(BIN)/megatron-det verify --layouts dp1,tp4,dp2-tp2,pp2-ep2 $(EXPERTS) $(RECIPE)
	$(BIN)/megatron-det verify --nproc 4 --deterministic-collectives $(RECIPE)

# Compiled first, or every rank would compile its imports again where Python does not write bytecode.
test: $(VENV)/.test
	$(BIN)/python -m compileall -q megatron_det tests
	$(BIN)/python -m pytest -n 2 --dist loadfile $(TESTS_$(CI_ENV)) $(ARGS)

lint: $(VENV)/.lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/megatron-det kernels check $(if $(BASE),--base $(BASE))

docs: install
	$(BIN)/python scripts/render_docs.py

install: $(VENV)/.installed

$(VENV)/.installed: pyproject.toml .ci/$(CI_ENV).txt
	$(PYTHON) -m venv $(VENV)
	$(PIP) --editable '.$(EXTRAS_$(CI_ENV))'
	touch $@

$(VENV)/.test $(VENV)/.lint: $(VENV)/.%: $(VENV)/.installed
	$(PIP) --editable '.[$*]'
	touch $@
