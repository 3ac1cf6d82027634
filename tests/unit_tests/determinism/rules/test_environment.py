import codecs

import pytest

from megatron_det import DeterminismError, DeterminismWarning
from megatron_det.compat import probes
from megatron_det.determinism import apply_determinism_env
from megatron_det.guarantee import Guarantee
from megatron_det.rules.environment import check_environment, numerics_environment
from megatron_det.rules.variables import RULES

pytestmark = pytest.mark.filterwarnings("error::megatron_det.DeterminismWarning")

DEFAULTS = {
    "NCCL_ALGO": "Ring",
    "NCCL_EP_HT_EM_AG_SCAN_MODE": "1",
    "NVTE_ALLOW_NONDETERMINISTIC_ALGO": "0",
    "CUBLAS_WORKSPACE_CONFIG": ":4096:8",
    "OMP_NUM_THREADS": "1",
}


def applied(**env):
    apply_determinism_env(env)
    return env


def finding(name, **env):
    return next(found for found in check_environment(env, Guarantee.MODE) if found.name == name)


def test_an_empty_environment_gets_the_defaults_once():
    assert applied() == applied(**DEFAULTS) == DEFAULTS


@pytest.mark.parametrize(
    "env",
    [
        {"NCCL_ALGO": "ring"},
        {"NCCL_PROTO": "^LL128;allreduce:LL"},
        {"CUBLAS_WORKSPACE_CONFIG": ":16:8"},
        {"MAMBA_DETERMINISTIC": "1", "CAUSAL_CONV1D_DETERMINISTIC": ""},
        {"TRITON_CACHE_AUTOTUNING": "0"},
        {"TRITON_CACHE_AUTOTUNING": "True", "TRITON_CACHE_DIR": "/shared"},
        {"PYTORCH_TUNABLEOP_ENABLED": "1", "PYTORCH_TUNABLEOP_TUNING": "0"},
        {"OMP_NUM_THREADS": "8,2", "OMP_DYNAMIC": "FALSE"},
        {"NCCL_TUNER_PLUGIN": "none"},
    ],
    ids=str,
)
def test_a_safe_value_is_kept_as_the_user_wrote_it(env):
    assert applied(**env) == {**DEFAULTS, **env}


UNSAFE = {
    "NCCL_ALGO": "Ring,Tree",
    "NCCL_PROTO": "Simple,LL64",
    "NCCL_EP_HT_EM_AG_SCAN_MODE": "0",
    "NVTE_ALLOW_NONDETERMINISTIC_ALGO": "00",
    "CUBLAS_WORKSPACE_CONFIG": ":0:0",
    "ROCBLAS_DEFAULT_ATOMICS_MODE": "1",
    "MAMBA_DETERMINISTIC": "0",
    "CAUSAL_CONV1D_DETERMINISTIC": "true",
    "TRITON_CACHE_AUTOTUNING": "yes",
    "PYTORCH_TUNABLEOP_ENABLED": "1",
    "OMP_NUM_THREADS": "0",
    "OMP_DYNAMIC": "true",
}


@pytest.mark.parametrize(
    ("name", "value"), [*UNSAFE.items(), ("TRITON_CACHE_AUTOTUNING", "2"), ("NCCL_PROTO", "^LL,LL128,Simple")]
)
def test_an_unsafe_value_is_refused_and_nothing_is_filled_in(name, value):
    env = {name: value}
    with pytest.raises(DeterminismError) as caught:
        apply_determinism_env(env)
    assert str(caught.value).startswith(f"{name}={value} (from environment): ")
    assert env == {name: value}


def test_every_violation_is_reported_at_once():
    with pytest.raises(DeterminismError) as caught:
        applied(**UNSAFE)
    assert [violation.split("=")[0] for violation in caught.value.violations] == list(UNSAFE)


@pytest.mark.parametrize("name", ["NCCL_DETERMINISTIC", "NCCL_TUNER_PLUGIN", "NCCL_SYM_NOWIN_ENABLE"])
def test_a_useless_or_risky_setting_warns_and_is_kept(name):
    with pytest.warns(DeterminismWarning, match=name):
        assert applied(**{name: "1"})[name] == "1"


@pytest.mark.needs("megatron.training")
def test_every_variable_that_megatron_checks_has_a_rule_with_its_default():
    from megatron_det.cpu.startup import prepare

    prepare()
    from megatron.training import determinism as theirs

    assert theirs.DETERMINISM_ENV_VAR_DEFAULTS.items() <= applied().items()
    assert theirs.ACCEPTED_ENV_VAR_VALUES.keys() <= {rule.name for rule in RULES}
    theirs.apply_determinism_env(applied())


def test_the_numerics_variables_include_conf_files_and_no_secret(system_folder):
    (system_folder / "nccl.conf").write_text("NCCL_BUFFSIZE=1024\nNCCL_ALGO=Tree\nNCCL_IB_HCA=mlx5\n")
    env = {"NCCL_ALGO": "Ring", "HF_TOKEN": "secret", "MKL_CBWR": "AUTO"}
    assert numerics_environment(env) == {"MKL_CBWR": "AUTO", "NCCL_ALGO": "Ring", "NCCL_BUFFSIZE": "1024"}


class TestConfFiles:
    def test_the_first_source_in_nccls_order_wins(self, tmp_path, system_folder):
        system, home, named = system_folder / "nccl.conf", tmp_path / ".nccl.conf", tmp_path / "job.conf"
        system.write_text("NCCL_ALGO=RING\nNCCL_PROTO=Simple\n")
        home.write_text("#NCCL_ALGO=Tree\nNCCL_ALGO=ring\nNCCL_ALGO=Tree\nNCCL_PROTO=LL")
        named.write_text("NCCL_ALGO=Ring\n")
        env = {}
        for more, value, source in [
            ({}, "RING", system),
            ({"HOME": str(tmp_path), "NCCL_CONF_FILE": ""}, "ring", home),
            ({"NCCL_CONF_FILE": str(named)}, "Ring", named),
            ({"NCCL_ALGO": ""}, "", "environment"),
        ]:
            env.update(more)
            found = finding("NCCL_ALGO", **env)
            assert (found.value, found.source) == (value, str(source))
        assert finding("NCCL_PROTO", **env).source == str(system), "a named file replaces the home one"

    def test_an_unsafe_value_is_refused_with_its_file_and_not_masked_by_the_default(self, system_folder):
        (system_folder / "nccl.conf").write_text("NCCL_ALGO=Tree\n")
        with pytest.raises(DeterminismError, match=r"NCCL_ALGO=Tree \(from .*etc/nccl.conf\)"):
            applied()

    @pytest.mark.parametrize(
        "data",
        [
            b"NCCL_ALGO=ring\n",
            b"NCCL_ALGO=ring\r\n",
            codecs.BOM_UTF8 + b"NCCL_ALGO=ring",
            "NCCL_ALGO=ring\r\n".encode("utf-16"),
            "# r\xe9seau\r\nNCCL_ALGO=ring\r\n".encode("latin-1"),
        ],
    )
    def test_nccl_is_given_the_value_that_was_judged_however_the_file_was_saved(self, system_folder, data):
        (system_folder / "nccl.conf").write_bytes(data)
        assert applied()["NCCL_ALGO"] == "ring"

    @pytest.mark.parametrize("line", ["export NCCL_ALGO=Tree", "NCCL_ALGO = Tree", " NCCL_ALGO=Tree"])
    def test_a_line_that_nccl_skips_warns_with_its_number(self, system_folder, line):
        (system_folder / "nccl.conf").write_text(f"\n{line}\n")
        with pytest.warns(DeterminismWarning, match=r"nccl.conf:2\): NCCL skips this line"):
            assert applied()["NCCL_ALGO"] == "Ring"

    def test_a_named_file_that_is_missing_warns(self, tmp_path):
        with pytest.warns(DeterminismWarning, match="NCCL_CONF_FILE=.*cannot read"):
            applied(NCCL_CONF_FILE=str(tmp_path / "absent"))


class TestRocm:
    @pytest.fixture
    def install(self, tmp_path, monkeypatch):
        def install(*targets):
            for node, target in enumerate((0, *targets)):
                (tmp_path / "kfd" / str(node)).mkdir(parents=True)
                (tmp_path / "kfd" / str(node) / "properties").write_text(
                    f"cpu_cores_count 0\ngfx_target_version {target}\nvendor_id 4098\n"
                )

        monkeypatch.setattr(probes, "KFD_NODES", tmp_path / "kfd")
        monkeypatch.setattr(probes, "torch_is_rocm", lambda: True)
        return install

    def test_chips_are_named_from_the_drivers_topology(self, install):
        install(120000, 120001, 90010, 90402)
        assert probes.rocm_chips() == ("gfx1200", "gfx1201", "gfx90a", "gfx942")

    @pytest.mark.parametrize(
        ("targets", "env", "expected"),
        [
            ((120000,), {}, "Simple"),
            ((120001, 120001), {"WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "2"}, "Simple"),
            ((120001, 120001), {"WORLD_SIZE": "2"}, "Simple"),
            ((120001, 100306), {"SLURM_NNODES": "1"}, "Simple"),
            ((120001, 120001), {"WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "1"}, None),
            ((120001, 120001), {"WORLD_SIZE": "4"}, None),
            ((120001,), {"SLURM_NNODES": "2"}, None),
            ((120001, 90402), {"HIP_VISIBLE_DEVICES": "1"}, None),
            ((90402, 90402), {}, None),
        ],
    )
    def test_simple_is_the_default_on_one_node_of_gfx12_alone(self, install, targets, env, expected):
        install(*targets)
        result = applied(**env, RCCL_MSCCL_ENABLE="0")
        assert result.get("NCCL_PROTO") == expected
        assert result["ROCBLAS_DEFAULT_ATOMICS_MODE"] == "0"

    @pytest.mark.parametrize(
        ("value", "verdict"),
        [
            ("simple", "ok"),
            ("^LL,LL128", "ok"),
            ("LL", "warning"),
            ("^LL128", "warning"),
            ("", "warning"),
            ("Simple,LL128", "warning"),
            ("LL128", "refused"),
            ("^LL,Simple", "refused"),
            ("Simple;allreduce:ll128", "refused"),
        ],
    )
    def test_the_users_protocol_wins_and_is_judged_on_gfx12_alone(self, install, value, verdict):
        install(120001)
        found = finding("NCCL_PROTO", NCCL_PROTO=value)
        assert (found.value, found.verdict, found.export) == (value, verdict, False)
        assert finding("NCCL_PROTO", NCCL_PROTO=value, SLURM_NNODES="2").verdict == "ok"

    def test_rccl_reads_its_own_conf_file(self, install, system_folder):
        install(120001)
        (system_folder / "nccl.conf").write_text("NCCL_ALGO=Tree\n")
        (system_folder / "rccl.conf").write_text("NCCL_PROTO=LL\n")
        with pytest.warns(DeterminismWarning, match="rccl.conf.*allows LL"):
            assert applied()["NCCL_PROTO"] == "LL"
