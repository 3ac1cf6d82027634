"""`megatron-det check`, in this process."""

import json
import os
import subprocess
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

from megatron_det import determinism
from megatron_det.errors import InputError
from megatron_det.guarantee import Guarantee
from megatron_det.preflight import command_lines, jobs
from megatron_det.rules import fields
from megatron_det.rules.features import FEATURES
from megatron_det.rules.traps import TRAPS
from megatron_det.trainer import arguments

from .test_examples import HAS_TRAINING, SCRIPT, needs_training

MODEL = """
    --num-layers 4 --hidden-size 32 --num-attention-heads 4 --seq-length 16 --max-position-embeddings 16
    --micro-batch-size 2 --eval-iters 0
""".split()  # noqa: SIM905
BATCH = ["--global-batch-size", "16"]


@pytest.fixture(autouse=True)
def _clean_shell(monkeypatch, tmp_path):
    for name in ("NCCL_ALGO", "GPUS_PER_NODE", "DATA_PATH"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def check(command):
    def run(*words):
        status, printed = command("check", "--json", *words)
        assert printed.startswith("{"), printed
        return status, json.JSONDecoder().raw_decode(printed)[0]

    return run


def accepted(job):
    """Without megatron.training nothing validates the flags, so the best is a verdict with no refusal."""
    answers = job["guarantees"].values()
    if job["read_by"] != jobs.NAMES:
        return [answer["accepted"] for answer in answers]
    assert not any(answer["accepted"] for answer in answers)
    return [verdict == "undecided" for verdict in verdicts(job)]


def verdicts(job):
    return [
        "refused"
        if each["flags"]["refusals"] or each["environment"]["refusals"]
        else "accepted"
        if each["accepted"]
        else "undecided"
        for each in job["guarantees"].values()
    ]


def refusals(job, part="flags"):
    return " ".join(job["guarantees"]["layout-invariant"][part]["refusals"])


def write_case(folder, flags, more=""):
    folder.mkdir()
    lines = "".join(
        f"  {flag}: {' '.join(values) or 'true'}\n" for flag, *values in command_lines.by_flag(flags)
    )
    (folder / "model_config.yaml").write_text(f"{more}\nMODEL_ARGS:\n{lines}")


@pytest.mark.parametrize(
    ("asked", "status"), [([], 0), (["--deterministic-collectives"], 0), (["--layout-invariant"], 2)]
)
def test_the_status_follows_the_guarantee_that_is_asked_for(command, asked, status):
    found, printed = command(
        "check",
        "--num-experts",
        4,
        "--expert-model-parallel-size",
        2,
        "--tensor-model-parallel-size",
        2,
        "--sequence-parallel",
        "--disable-bias-linear",
        *asked,
    )
    assert found == status
    assert "built-in trainer, on 4 ranks" in printed
    assert (printed.count(": accepted"), printed.count(": refused")) == (2, 1)
    assert "Pass --moe-token-dispatcher-type alltoall" in printed


@pytest.mark.parametrize(("nproc", "layout"), [(4, True), (3, False)])
def test_the_ranks_must_share_the_batch(check, nproc, layout):
    _, report = check(*MODEL, *BATCH, "--nproc", nproc)
    assert accepted(report["jobs"][0]) == [layout or not HAS_TRAINING] * 2 + [layout]
    assert layout or "sizes that work: 1, 2, 4, 8" in refusals(report["jobs"][0])


def test_a_verdict_is_for_a_node_with_transformer_engine_and_leaves_no_trace(check, tmp_path):
    before = dict(os.environ), list(sys.argv), determinism.guarantee_in_force()
    paths = ["--save", "saves", "--load", "absent", "--data-path", "absent", "--run-dir", "record"]
    more = ["--save-interval", 1, "--tensorboard-dir", "logs", "--deterministic-mode"]
    status, report = check(*MODEL, *paths, *more, "--num-experts", 2, "--moe-grouped-gemm", "--qk-clip")
    job = report["jobs"][0]
    assert (status, accepted(job)) == (0 if HAS_TRAINING else 2, [True, True, False])
    assert "Pass --global-batch-size" in refusals(job)
    assert not any("validation stops" in note for note in job["notes"])
    assert (dict(os.environ), sys.argv, determinism.guarantee_in_force()) == before
    assert not list(tmp_path.iterdir())


def test_a_job_that_megatron_rejects_still_gets_its_refusals(check):
    _, report = check(
        *MODEL, *BATCH, "--fp16", "--bf16", "--from-the-future", "--moe-megakernel-backend", "x"
    )
    job = report["jobs"][0]
    assert verdicts(job) == ["undecided", "refused", "refused"]
    expected = ["--from-the-future", "validation stops"] if HAS_TRAINING else ["has no megatron.training"]
    assert all(text in " ".join(job["notes"]) for text in expected)


def test_each_case_of_a_folder_has_its_own_environment(check, command, tmp_path):
    flags = [*MODEL, *BATCH, "--data-path", "${DATA_PATH}/text"]
    runner = "TEST_TYPE: release\nBEFORE_SCRIPT: touch ran\n"
    write_case(
        tmp_path / "a", flags, runner + "ENV_VARS:\n  NVTE_ALLOW_NONDETERMINISTIC_ALGO: 1\n  GPUS_PER_NODE: 2"
    )
    write_case(tmp_path / "b", flags)
    write_case(tmp_path / "c", flags, "MODE: inference")
    status, report = check(tmp_path)
    first, second = report["jobs"]
    assert (status, report["format_version"], len(report["skipped"])) == (0, 1, 1)
    assert (first["ranks"], accepted(first), refusals(first)) == (2, [False] * 3, "")
    assert "NVTE_ALLOW_NONDETERMINISTIC_ALGO=1" in refusals(first, "environment")
    assert (second["ranks"], accepted(second)) == (8, [True] * 3)
    assert not (tmp_path / "ran").exists()

    status, printed = command("check", tmp_path, "--layout-invariant")
    counts = ["0", "1", "2"] if HAS_TRAINING else ["1", "0", "0"]
    assert (status, printed.splitlines()[-1].split()) == (2, ["--layout-invariant", *counts])

    (tmp_path / "broken.yaml").write_text("MODEL_ARGS: [")
    status, report = check(tmp_path / "broken.yaml", tmp_path / "b")
    assert (status, len(report["jobs"]), len(report["unusable"])) == (2, 1, 1)


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["absent.py"], "no script or case"),
        (["--num-layers", "3", "--pipeline-model-parallel-size", "2"], "must be a multiple"),
        (["--num-layers", "many"], "--num-layers"),
        ([*MODEL, "--context-parallel-size", "two"], "--context-parallel-size"),
        ([*MODEL, "--tensor-model-parallel-size", "0"], "Give 1 or more"),
        (["--trace"], "--run-dir"),
    ],
)
def test_unusable_input_gets_its_cause(command, words, cause):
    status, printed = command("check", *words)
    assert status == 2
    assert cause in printed
    assert "accepted" not in printed


@needs_training
def test_a_script_brings_its_own_defaults_and_flags(check, tmp_path):
    status, report = check("--layout-invariant", SCRIPT, "--nproc", 4)
    assert (status, verdicts(report["jobs"][0])) == (2, ["undecided", "undecided", "refused"])
    assert "cannot share 6" in refusals(report["jobs"][0])

    (tmp_path / "own.py").write_text(
        "import megatron_det\n"
        "megatron_det.attach('--deterministic-collectives')\n"
        "from megatron.training.arguments import parse_and_validate_args\n"
        "def more(parser):\n"
        "    parser.add_argument('--fast', dest='use_sharp', action='store_true')\n"
        "    return parser\n"
        "parse_and_validate_args(more)\n"
        "open('trained', 'w')\n"
    )
    status, report = check("own.py", *MODEL, *BATCH)
    assert (status, verdicts(report["jobs"][0])) == (2, ["undecided"] * 3)
    assert "own.py writes trained before pretrain" in report["jobs"][0]["notes"][0]
    status, report = check("own.py", *MODEL, *BATCH, "--fast")
    assert (status, report["jobs"][0]["asked"]) == (2, Guarantee.COLLECTIVES.label)
    assert "use_sharp=True" in refusals(report["jobs"][0])
    assert os.listdir() == ["own.py"]


@needs_training
def test_a_reference_layout_among_a_scripts_defaults_is_judged(check, tmp_path):
    with open(SCRIPT) as script:
        source = script.read().replace(
            "validate_args()", "validate_args(args_defaults={'reference_layout': 'dp=2'})"
        )
    (tmp_path / "own.py").write_text(source)
    assert check("own.py", "--nproc", 2)[0] == 0
    status, report = check("own.py", "--nproc", 3)
    assert status == 2 and "serves at most 2" in refusals(report["jobs"][0])


@needs_training
@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("pass", "never gave its settings"),
        ("import absent_package", "ModuleNotFoundError"),
        ("import torch.distributed as d; d.init_process_group('gloo')", "starts its ranks"),
    ],
)
def test_a_script_that_does_not_reach_validation_gets_no_verdict(command, tmp_path, source, cause):
    (tmp_path / "other.py").write_text(source)
    status, printed = command("check", "other.py")
    assert status == 2
    assert cause in printed


@needs_training
def test_an_argument_that_we_never_examined_gets_a_warning_once_it_is_set(check, monkeypatch):
    monkeypatch.setattr(fields, "KNOWN", fields.KNOWN - {"rotary_base", "rotary_percent"})
    _, report = check(*MODEL, "--rotary-base", 5)
    warnings = report["jobs"][0]["guarantees"]["layout-invariant"]["flags"]["warnings"]
    assert [text.partition(" ")[0] for text in warnings if fields.UNEXAMINED in text] == ["rotary_base=5"]


@needs_training
def test_a_flag_read_by_its_name_sets_what_megatrons_parser_sets():
    import argparse

    from megatron_det.cpu import startup

    startup.prepare()
    from megatron.training.arguments import add_megatron_arguments

    parser = add_megatron_arguments(argparse.ArgumentParser())
    read = {name for row in (*FEATURES, *TRAPS) for name in row.when.reads}
    misread = {
        flag: action.dest
        for flag, action in parser._option_string_actions.items()
        if action.dest in read and action.dest not in command_lines.by_name([[flag]])
    }
    assert not misread, "add them to command_lines._STORED_AS"
    assert {name: parser.get_default(name) for name in command_lines.DEFAULTS} == command_lines.DEFAULTS


@pytest.mark.parametrize(
    "flags",
    [
        "--use-dynamic-batch-size",
        "--fp16 --bf16",
        "--use-checkpoint-args --load absent",
        "--seed ${UNSET_SEED}",
        "--num-attention-heads 3 --kv-channels 8 --tensor-model-parallel-size 2",  # only the config objects
    ],
)
def test_what_was_not_examined_is_not_accepted(check, flags):
    status, report = check(*MODEL, *BATCH, *flags.split(), "--deterministic-mode")
    (job,) = report["jobs"]
    assert (status, verdicts(job)) == (2, ["undecided"] * 3)
    assert all(answer["unexamined"] for answer in job["guarantees"].values())


def test_the_built_in_trainers_config_is_examined(check):
    assert check("--num-experts", 2, "--deterministic-mode")[0] == 0
    _, report = check("--num-experts", 2, "--tensor-model-parallel-size", 2, "--sequence-parallel")
    assert verdicts(report["jobs"][0]) == ["refused"] * 3 and "Bias" in refusals(report["jobs"][0])


@needs_training
@pytest.mark.parametrize("flags", ["--bert-no-binary-head", "--vocab-file v.txt", "--img-h 8", "--spec a b"])
def test_flags_alone_do_not_vouch_for_another_model(check, flags):
    _, report = check(*MODEL, *BATCH, *flags.split())
    assert verdicts(report["jobs"][0]) == ["accepted", "accepted", "undecided"]


@pytest.mark.parametrize(
    ("value", "verdict"), [("false", "undecided"), ("False", "undecided"), ("true", "refused")]
)
def test_a_flag_that_is_read_by_its_name_can_be_false(check, value, verdict):
    _, report = check(*MODEL, *BATCH, "--cross_entropy_loss_fusion", value)
    assert verdicts(report["jobs"][0]) == [verdict] * 3
    is_set = value == "true"
    assert command_lines.by_name([["--no-fusion", value]]) == {"fusion": not is_set, "no_fusion": is_set}


def test_the_features_that_have_not_run_on_a_gpu_are_named_for_each_guarantee(check, command):
    flags = "--tensor-model-parallel-size", 2
    answers = check(*flags)[1]["jobs"][0]["guarantees"].values()
    assert ["tensor parallelism" in each["not_verified_on_a_gpu"] for each in answers] == [True, False, True]
    assert command("check", *flags)[1].count("not yet verified on a GPU: tensor parallelism") == 2


def test_a_login_node_judges_for_a_gpu(check, monkeypatch):
    def answer(*flags):
        return check(*flags)[1]["jobs"][0]["guarantees"]["deterministic-mode"]

    assert "The real kernels" in " ".join(answer("--bf16")["flags"]["warnings"])
    assert "The real kernels" not in " ".join(answer("--portable-cpu")["flags"]["warnings"])
    monkeypatch.setenv("NCCL_ALGO", "Ring,NVLS")
    assert "Hopper" in " ".join(answer("--bf16")["environment"]["refusals"])


@pytest.mark.parametrize("name", ["case.YAML", "case.Yml"])
def test_a_case_is_known_by_its_ending_in_any_case(check, tmp_path, name):
    (tmp_path / name).write_text("MODEL_ARGS:\n  --num-layers: 2\n")
    status, report = check(name)
    assert (status, report["jobs"][0]["case"]) == (0, str(tmp_path / name))


_WORDS = [
    "--seed",
    "--bf16",
    "--normalization",
    "--new",
    "--no-new",
    "--lr=1",
    "3",
    "-1",
    "x",
    "${X}",
    "",
    "--",
]


@given(st.lists(st.sampled_from(_WORDS), max_size=5))
def test_any_words_are_read_or_refused(words):
    notes = []
    try:
        args = command_lines.parse(arguments.build_parser(), words, notes)
    except InputError:
        return
    assert args.bf16 == ("--bf16" in words)
    assert any("--new" in note for note in notes) == ("--new" in words)


def test_help_does_not_import_torch():
    code = (
        "import sys; sys.modules['torch'] = None; from megatron_det import cli; cli.main(['check', '--help'])"
    )
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)}
    assert "--layout-invariant" in subprocess.check_output(
        [sys.executable, "-c", code], env=environment, text=True
    )


@needs_training
def test_a_job_for_a_cpu_cannot_save_in_the_background(check):
    flags = SCRIPT, "--deterministic-mode", "--async-save", "--use-persistent-ckpt-worker"
    assert check(*flags)[0] == 0
    status, report = check(*flags, "--portable-cpu")
    assert status == 2 and "needs a GPU" in str(report)
