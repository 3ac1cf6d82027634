import re
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from megatron_det.guarantee import Guarantee
from megatron_det.rules import nccl, nccl_conf
from megatron_det.rules.environment import check_environment
from megatron_det.rules.machine import Machine

PAGE = Path(__file__).parents[4] / "docs" / "rules.md"
DOCUMENTED = re.findall(r"^\| `(.+?)` \| (ok|warning|refused) \| (ok|refused) \|", PAGE.read_text(), re.M)


def verdict(value, guarantee=Guarantee.MODE, chip="sm_80"):
    objection = nccl.judge_algorithms(value, guarantee, Machine((chip,)))
    return objection.verdict if objection else "ok"


def allowed(value, function):
    return nccl.parse(value, nccl.ALGORITHMS)[function].allowed


def test_the_documented_examples_get_the_documented_verdicts():
    assert len(DOCUMENTED) > 10
    found = [(value, verdict(value), verdict(value, Guarantee.COLLECTIVES)) for value, _, _ in DOCUMENTED]
    assert found == DOCUMENTED


def test_a_later_entry_replaces_the_list_of_its_function_alone():
    value = "ring,collnetdirect;allreduce:tree;ALLGATHER:^ring"
    assert allowed(value, "Reduce") == {"Ring", "CollNetDirect"}
    assert allowed(value, "AllReduce") == {"Tree"}
    assert allowed(value, "AllGather") == set(nccl.ALGORITHMS) - {"Ring"}


@pytest.mark.parametrize(
    "value", ["Ring,", ",Ring", "Ring;", "Ring;;", ":Ring", "Ring:", "Ring;reduce::ring:x"]
)
def test_empty_tokens_are_skipped_as_strtok_skips_them(value):
    assert all(allowed(value, function) == {"Ring"} for function in nccl.FUNCTIONS)


@pytest.mark.parametrize(
    ("value", "cause"),
    [
        (" ", "white space"),
        ("Ring\r", "white space"),
        ("Ring,^NVLS", "only at the start"),
        ("^^NVLS", "only at the start"),
        ("Rings", "not one of Tree"),
        ('"Ring"', "not one of Tree"),
        ("all_reduce:Ring", "not one of Broadcast"),
        ("allreduce:Ring;Tree", "only the first entry"),
        (";Ring", "only the first entry"),
        (":", "is empty"),
    ],
)
def test_what_nccl_cannot_parse_is_refused_under_every_guarantee(value, cause):
    for guarantee in (Guarantee.MODE, Guarantee.COLLECTIVES, Guarantee.LAYOUT):
        objection = nccl.judge_algorithms(value, guarantee, Machine())
        assert objection.verdict == "refused"
        assert cause in objection.text


def test_excluding_nvls_warns_that_tree_remains_possible():
    objection = nccl.judge_algorithms("^NVLS", Guarantee.MODE, Machine(("sm_90",)))
    assert objection.verdict == "warning"
    assert re.match(r"Tree\b.* remain possible", objection.text)


@pytest.mark.parametrize("value", ["Ring,NVLS", "", "allreduce:ring", "^Tree"])
def test_nvls_for_sums_is_refused_on_hopper_alone(value):
    assert verdict(value, chip="sm_90") == "refused"
    assert verdict(value, chip="sm_100") == "warning"
    assert verdict(value, Guarantee.COLLECTIVES, chip="sm_90") == "ok"


def test_fixed_order_collectives_are_suggested_only_where_they_would_help():
    def text(value):
        return nccl.judge_algorithms(value, Guarantee.MODE, Machine()).text

    assert "--deterministic-collectives" in text("Ring,Tree")
    assert "--deterministic-collectives" not in text("Tree")


@given(st.lists(st.sampled_from(nccl.ALGORITHMS), min_size=1), st.randoms(use_true_random=False))
def test_case_order_and_per_function_spelling_never_change_the_verdict(names, random):
    def respelt():
        listed = ",".join(random.sample(names, len(names)))
        return "".join(random.choice([letter.lower(), letter.upper()]) for letter in listed)

    each = ";".join(f"{function}:{respelt()}" for function in nccl.FUNCTIONS)
    assert verdict(respelt()) == verdict(each) == verdict(",".join(names))


@given(st.sets(st.sampled_from(nccl.ALGORITHMS)))
def test_an_exclusion_passes_silently_exactly_when_it_leaves_ring_and_nothing_unsafe(excluded):
    safe = "Ring" not in excluded and excluded >= {"Tree", "NVLS", "NVLSTree", "PAT"}
    assert (verdict("^" + ",".join(sorted(excluded))) == "ok") == safe


@given(st.text("RingTree,;:^ allreduce"))
def test_any_text_gets_a_verdict(value):
    assert verdict(value) in ("ok", "warning", "refused")


NVIDIA, MI300, RDNA4 = Machine(("sm_90",)), Machine(("gfx942",), rocm=True), Machine(("gfx1201",), rocm=True)


def found(name, env, machine=NVIDIA, guarantee=Guarantee.MODE):
    return [each for each in check_environment(env, guarantee, machine) if each.name == name]


@pytest.mark.parametrize(
    ("name", "value", "machine", "mode", "collectives"),
    [
        ("NCCL_PROTO", "^LL", NVIDIA, "warning", "warning"),
        ("NCCL_PROTO", "Simple;allreduce:ll128", NVIDIA, "warning", "warning"),
        ("NCCL_PROTO", "allreduce:Simple", NVIDIA, "ok", "ok"),
        ("NCCL_PROTO", "", NVIDIA, "ok", "ok"),
        ("RCCL_OVERRIDE_ALGO", "TREE", MI300, "refused", "ok"),
        ("RCCL_OVERRIDE_ALGO", "RING", MI300, "ok", "ok"),
        ("RCCL_OVERRIDE_ALGO", "TREE", NVIDIA, "ok", "ok"),
        ("RCCL_OVERRIDE_PROTO", "LL128", RDNA4, "refused", "refused"),
        ("RCCL_OVERRIDE_PROTO", "LL", RDNA4, "warning", "warning"),
        ("RCCL_OVERRIDE_PROTO", "LL", MI300, "ok", "ok"),
        ("RCCL_MSCCL_ENABLE", None, MI300, "warning", "ok"),
        ("RCCL_MSCCL_ENABLE", None, RDNA4, "ok", "ok"),
        ("RCCL_MSCCL_ENABLE", "0", MI300, "ok", "ok"),
        ("RCCL_MSCCLPP_ENABLE", "1", MI300, "warning", "ok"),
    ],
)
def test_what_overrides_the_librarys_own_choice_is_judged(name, value, machine, mode, collectives):
    env = {} if value is None else {name: value}
    guarantees = Guarantee.MODE, Guarantee.COLLECTIVES
    assert [found(name, env, machine, level)[0].verdict for level in guarantees] == [mode, collectives]


def test_a_tuner_that_is_loaded_by_default_gets_a_warning(tmp_path):
    name, env = "NCCL_TUNER_PLUGIN", {"LD_LIBRARY_PATH": f":{tmp_path}"}
    assert found(name, env)[0].verdict == "ok"
    (tmp_path / "libnccl-tuner.so").touch()
    assert f"{tmp_path}/libnccl-tuner.so is loaded" in str(found(name, env)[0])
    assert found(name, {**env, name: "none"})[0].verdict == "ok"


def test_the_conf_file_in_the_accounts_home_is_checked_when_home_points_elsewhere(tmp_path, monkeypatch):
    (account := tmp_path / "account").mkdir()
    monkeypatch.setattr(nccl_conf, "account_home", lambda: str(account))
    (account / ".nccl.conf").write_text("NCCL_ALGO=Ring,Tree\n")
    assert [each.verdict for each in found("NCCL_ALGO", {"HOME": str(tmp_path)})] == ["refused"]
    (tmp_path / ".nccl.conf").write_text("NCCL_ALGO=Ring\n")
    assert [each.verdict for each in found("NCCL_ALGO", {"HOME": str(tmp_path)})] == ["ok", "warning"]
