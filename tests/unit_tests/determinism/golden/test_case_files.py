"""Reading `model_config.yaml`, and naming platforms. Nothing here trains."""

import pytest

from megatron_det.errors import InputError
from megatron_det.golden import platforms
from megatron_det.golden.case_file import load_case, opted_out_by
from megatron_det.verify.cases.training import Plan

MINIMAL = "MODEL_ARGS:\n  --train-iters: 4\n"


@pytest.fixture
def write(tmp_path):
    def write(text, name="case", encoding="utf-8"):
        (tmp_path / name).mkdir(parents=True, exist_ok=True)
        (tmp_path / name / "model_config.yaml").write_bytes(text.encode(encoding))
        return tmp_path / name

    return write


@pytest.mark.parametrize(
    ("value", "words"),
    [
        ("true", []),
        ("false", None),
        ("1e-2", ["1e-2"]),
        (".01 # a comment", [".01"]),
        ("010", ["010"]),
        ("<<", ["<<"]),
        ("2001-01-01", ["2001-01-01"]),
        ("1:30", ["1:30"]),
        ("no", ["no"]),
        ("949,50,1", ["949,50,1"]),
        ("2 2", ["2", "2"]),
        ('"[mlp moe_act]"', ["mlp", "moe_act"]),
        ("[mlp, moe_act]", ["mlp", "moe_act"]),
        ("([0]*3+[1]*11)", ["([0]*3+[1]*11)"]),
        ("0:384 200B:768", ["0:384 200B:768"]),
        ("${DATA}/a", ["my data; $HOME/a"]),
        ("$DATA", ["my data; $HOME"]),
        ("$${DATA}", ["${DATA}"]),
        ("$(date) | `date` *", ["$(date) | `date` *"]),
    ],
)
def test_a_value_reaches_the_trainer_as_it_was_typed(write, value, words):
    _, flags = load_case(write(f"MODEL_ARGS:\n  --flag: {value}\n")).expand({"DATA": "my data; $HOME"})
    assert flags.get("--flag") == words


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_how_a_file_was_saved_changes_nothing(write, encoding):
    text = f"ENV_VARS:\n  CUBLAS_WORKSPACE_CONFIG: :4096:8\n{MINIMAL}METRICS:\n  - lm loss\n"
    clean = load_case(write(text))
    assert clean.environment == {"CUBLAS_WORKSPACE_CONFIG": ":4096:8"}
    assert load_case(write(text.replace("\n", "\r\n"), encoding=encoding)) == clean


def test_anchors_merge_and_a_repeated_flag_is_noted(write):
    text = (
        "BASE_MODEL_ARGS: &base\n  --a: 1\n  --b: 1\nMODEL_ARGS:\n  --b: 2\n  <<: *base\n  --c: 3\n  --c: 4\n"
    )
    case = load_case(write(text))
    assert case.model_args == {"--a": "1", "--b": "2", "--c": "4"}
    assert [note.split()[0] for note in case.notes] == ["--c"]


@pytest.mark.parametrize(
    "name", ["NON_DETERMINSTIC_RESULTS", "NON_DETERMINISTIC_RESULTS", "NVTE_ALLOW_NONDETERMINISTIC_ALGO"]
)
def test_a_case_opts_out_only_by_its_own_variables(write, tmp_path, monkeypatch, name):
    monkeypatch.setenv(name, "1")
    for setting, expected in ((f"{name}: 1", name), (f"{name}: 0", None), ("OTHER: 1", None)):
        case = load_case(write(f"ENV_VARS:\n  {setting}\n{MINIMAL}"))
        assert opted_out_by(Plan.of(case, tmp_path, None).environment) == expected


BOMB = "a0: &a0 [x, x]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(60))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "is empty"),
        ("- a", "not a mapping"),
        ("MODEL_ARGS: [", "not valid YAML"),
        ("ENV_VARS:\n  A: 1\n", "no MODEL_ARGS"),
        ("MODEL_ARGS:\n  trainer.devices: 8\n", "'trainer.devices', which is not a flag"),
        ("MODEL_ARGS:\n  --bf16:\n", "--bf16 has no value"),
        ("MODEL_ARGS:\n  --lr: ${UNSET_A}${UNSET_B}\n", "${UNSET_A}, ${UNSET_B}, which is not set"),
        ("MODEL_ARGS:\n  --lr: ${LR:-1}\n", "${LR:-1} is shell syntax"),
        ("MODEL_ARGS:\n  --lr: fast\n", "--lr: invalid float"),
        ("MODEL_ARGS:\n  --vocab-file: a\n  --split: 1\n", "has no --vocab-file, --split"),
        ("MODEL_ARGS:\n  --lr: !!python/name:math.pi\n", "is not supported"),
        (MINIMAL + "TEST_TYPE: frozen-start\n", "TEST_TYPE 'frozen-start' is not supported"),
        (MINIMAL + "TEST_TYPE: ckpt-resume\n", "needs --save-interval"),
        (MINIMAL + "TEST_TYPE:\n", "TEST_TYPE without a single value"),
        (MINIMAL + "MODE: inference\n", "MODE 'inference' is not supported"),
        (MINIMAL + "AFTER_SCRIPT: echo\n", "AFTER_SCRIPT would need a shell"),
        (MINIMAL + "METRIC: [lm loss]\n", "Unsupported key: METRIC."),
        (MINIMAL + "METRICS: []\n", "METRICS is not a list"),
        (MINIMAL + "GOLDEN_VALUES: ../elsewhere\n", "not a plain name"),
        (MINIMAL + "ENV_VARS:\n  GPUS_PER_NODE: 0\n", "GPUS_PER_NODE is '0'"),
        (MINIMAL + "ENV_VARS:\n  NON_DETERMINSTIC_RESULTS: maybe\n", "Write 1"),
        ("a: &a [*a]", "no complete anchor"),
        pytest.param(BOMB, "aliases expanded", id="aliases"),
        pytest.param("a: " + "[" * 17 + "]" * 17, "limit of 16", id="deep"),
        pytest.param("a: " + "[" * 10**5, "nest", id="bottomless"),
        pytest.param("#" * (2**20 + 1), "limit of 1 MiB", id="size"),
    ],
)
def test_what_cannot_run_is_named_before_any_launch(write, command, text, message):
    status, printed = command("test", write(text))
    assert status == 2 and message in printed


def test_keys_that_steer_only_megatron_lms_scripts_are_named(write):
    case = load_case(write(f"{MINIMAL}LAUNCHER: ft_launcher\nENV_VARS:\n  SKIP_PYTEST: 1\n"))
    assert [note.split()[0] for note in case.notes] == ["LAUNCHER", "SKIP_PYTEST"]


def test_cases_never_share_golden_values_by_accident(write, command, tmp_path):
    assert "would share" in command("test", write(MINIMAL, "a/case"), write(MINIMAL, "b/case"))[1]
    one_file = ("--golden", tmp_path / "one.json", "--update")
    assert "would share" in command("test", write(MINIMAL, "a"), write(MINIMAL, "c"), *one_file)[1]


def test_a_mistyped_path_is_not_a_platform_without_values(write, command, tmp_path):
    assert command("test", write(MINIMAL), "--golden", tmp_path / "typo")[0] == 2
    assert command("test", tmp_path / "typo")[0] == 2


def test_a_launch_writes_only_in_its_own_folder(write, tmp_path, monkeypatch):
    monkeypatch.setenv("CHECKPOINT_LOAD_PATH", "/production")
    text = "MODEL_ARGS:\n  --save: /production\n  --load: ${CHECKPOINT_LOAD_PATH}\n  --save-interval: 2\n"
    case = load_case(write(f"{text}TEST_TYPE: ckpt-resume\n"))
    first = Plan.of(case, tmp_path / "first", None)
    second = Plan.of(case, tmp_path / "second", None, resuming=first)
    assert "--load" not in first.arguments
    assert (
        second.arguments["--load"] == first.arguments["--save"] == [str(tmp_path / "first" / "checkpoints")]
    )
    assert second.arguments["--save"] == [str(tmp_path / "second" / "checkpoints")]
    with pytest.raises(InputError, match="Set --save-interval to 3"):
        first.rewind(3)


CPU = {
    "device": "cpu",
    "cpu": "AMD EPYC",
    "torch": "2.13.0+cpu",
    "megatron_core": "0.16.1",
    "portable_cpu": True,
}


def test_a_platform_is_a_device_and_minor_versions():
    key = platforms.platform_key
    assert (
        key(CPU)
        == key(CPU | {"cpu": "Intel Xeon", "torch": "2.13.1+cu130"})
        == "x86-64-avx2_torch-2.13_mcore-0.16"
    )
    assert key(CPU) not in (key(CPU | {"torch": "2.14.0"}), key(CPU | {"portable_cpu": False}))
    gpu = CPU | {"device": "NVIDIA H100 80GB HBM3", "portable_cpu": False, "transformer_engine": "2.8.0+abc"}
    assert key(gpu) == "nvidia-h100-80gb-hbm3_torch-2.13_mcore-0.16_te-2.8"


def test_the_nearest_set_has_the_same_kind_of_device_then_the_closest_megatron(tmp_path):
    sets = [
        "x86-64-avx2_torch-2.13_mcore-0.16",
        "x86-64-avx2_torch-2.14_mcore-0.21",
        "a100_torch-2.9_mcore-0.16",
    ]
    assert platforms.nearest(tmp_path, sets[0]) is None
    for name in sets:
        (tmp_path / f"{name}.json").touch()
    assert platforms.nearest(tmp_path, "x86-64-avx2_torch-2.11_mcore-0.20").stem == sets[1]
    assert platforms.nearest(tmp_path, "h100_torch-2.14_mcore-0.21").stem == sets[2]
