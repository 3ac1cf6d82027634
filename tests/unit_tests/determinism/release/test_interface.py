"""The released names, signatures, commands, flags and variables are still there. They may grow."""

import argparse
import json

import pytest
import torch

import megatron_det
from megatron_det import testing
from megatron_det.cli import main

from . import interface

RELEASED = json.loads((interface.DATA / "interface.json").read_text())
POSITIONAL = ("POSITIONAL_ONLY", "POSITIONAL_OR_KEYWORD", "VAR_POSITIONAL")


def broken_parameters(old, new):
    """The parameters that would make a call which suits `old` fail under `new`, or mean something else."""

    def by_name(parameters):  # A caller never spells the name of *args or **kwargs.
        return {
            p["kind"] if p["kind"].startswith("VAR_") else p["name"]: (place, p)
            for place, p in enumerate(parameters)
        }

    then, now = by_name(old), by_name(new)
    broken = [n for n, (_, p) in now.items() if n not in then and n != p["kind"] and "default" not in p]
    for name, (place, was) in then.items():
        new_place, current = now.get(name, (None, {}))
        if (
            current.get("kind") not in (was["kind"], "POSITIONAL_OR_KEYWORD")
            or (was["kind"] in POSITIONAL and new_place != place)
            or ("default" in was and current.get("default") != was["default"])
        ):
            broken.append(name)
    return broken


def broken_names(old, new):
    broken = [f"{name} is gone" for name in old if name not in new]
    for name in old.keys() & new.keys():
        if old[name] is not None and new[name] is None:
            broken.append(f"{name} has no signature")
        elif old[name] is not None:
            broken += [f"{name}: {parameter}" for parameter in broken_parameters(old[name], new[name])]
    return broken


def broken_flags(old, new):
    broken = [flag for flag, now in new.items() if now["required"] and not old.get(flag, {}).get("required")]
    for flag, was in old.items():
        now = new.get(flag)
        if (
            now is None
            or now["values"] not in (was["values"], *{1: "?", "+": "*"}.get(was["values"], ""))
            or (was["repeats"] and not now["repeats"])
            or not set(was["same_as"]) <= set(now["same_as"])
            or (now["choices"] and not (was["choices"] and set(was["choices"]) <= set(now["choices"])))
        ):
            broken.append(flag)
    return broken


def test_python_names_and_signatures():
    assert broken_names(RELEASED["python"], interface.python_names()) == []


@pytest.mark.parametrize("command", RELEASED["commands"])
def test_flags(command):
    assert broken_flags(RELEASED["commands"][command], interface.flags(command)) == []


def test_verify_takes_the_flags_of_pretrain(capsys, tmp_path):
    shared = """--deterministic-mode --deterministic-collectives --debug-deterministic-collective
        --layout-invariant --gradient-grid 40 --digest-interval 2 --trace --trace-steps 1:2 --trace-ranks 0
        --check-replicas 1 --audit-kernels --portable-cpu --num-layers 2"""
    with pytest.raises(SystemExit, match="2"):
        main(["verify", "--run-dir", str(tmp_path), *shared.split(), "--no-such-flag"])
    assert capsys.readouterr().err.endswith("unrecognized arguments: --no-such-flag\n")


def test_report_keys():
    now = interface.report_keys()
    gone = [(name, key) for name, keys in RELEASED["reports"].items() for key in keys if key not in now[name]]
    assert gone == []


def test_variables_are_still_named_in_the_source():
    assert set(RELEASED["variables"]) - interface.variables() == set()


def test_attributes_of_results_and_errors():
    assert megatron_det.DeterminismError(["a", "b"]).violations == ("a", "b")
    found = megatron_det.determinism.check(argparse.Namespace(), env={})
    assert found.findings and found.defaults["NCCL_ALGO"] == "Ring"
    with pytest.raises(testing.BitMismatch) as caught:
        testing.assert_same_bytes(torch.tensor([1.0, 1.0]), torch.tensor([1.0, 1 + 2**-23]))
    (difference,) = caught.value.differences
    assert (difference.name, difference.index, difference.count, difference.ulps) == ("value", (1,), 1, 1)
    four = (testing.poisoned_memory, testing.shifted_allocations, testing.delays, testing.competing_streams)
    assert set(four) <= set(testing.STRESSORS)


def test_the_plugins_options_and_markers(pytestconfig):
    # This session's own plugin, since a second one would register the same options.
    parsed = pytestconfig._parser.parse_known_args(["--replay-runs", "5", "--replay-stress"])
    assert (parsed.replay_runs, parsed.replay_stress) == (5, True)
    markers = {line.partition("(")[0]: line.partition(":")[0] for line in pytestconfig.getini("markers")}
    assert markers["gpu"].startswith("gpu(count=1")
    assert markers["ranks"].startswith("ranks(n, backend='gloo', env=None, timeout=300")


@pytest.mark.parametrize(
    ("new", "broken"),
    [
        (lambda a, b=1, *rest, c=2: 0, []),
        (lambda a=0, b=1, *others, d=3, c=2, **more: 0, []),
        (lambda a, *rest, c=2: 0, ["b", "VAR_POSITIONAL"]),
        (lambda x, b=1, *rest, c=2: 0, ["x", "a"]),
        (lambda b=1, a=0, *rest, c=2: 0, ["a", "b"]),
        (lambda a, b=1, d=3, *rest, c=2: 0, ["VAR_POSITIONAL"]),
        (lambda a, /, b=1, *rest, c=2: 0, ["a"]),
        (lambda a, b=2, *rest, c: 0, ["b", "c"]),
        (lambda a, b=1, *rest, c=2, d: 0, ["d"]),
    ],
)
def test_a_signature_may_grow_and_not_change(new, broken):
    old = interface.describe_function(lambda a, b=1, *rest, c=2: 0)
    found = broken_names({"f": old, "g": None}, {"f": interface.describe_function(new), "h": None})
    assert found == ["g is gone", *(f"f: {name}" for name in broken)]


@pytest.mark.parametrize(
    ("spellings", "options", "broken"),
    [
        ("-k --kind --sort", {"choices": "abc"}, []),
        ("-k --kind", {}, []),
        ("--kind", {"choices": "ab"}, ["-k", "--kind"]),
        ("-k --kind", {"choices": "a"}, ["-k", "--kind"]),
        ("-k --kind", {"action": "store_true"}, ["-k", "--kind"]),
        ("-k --kind", {"required": True}, ["-k", "--kind"]),
    ],
)
def test_a_flag_may_grow_and_not_change(spellings, options, broken):
    old, new = argparse.ArgumentParser(), argparse.ArgumentParser()
    old.add_argument("-k", "--kind", choices="ab")
    new.add_argument(*spellings.split(), **options)
    assert broken_flags(interface.describe_parser(old), interface.describe_parser(new)) == broken


@pytest.mark.parametrize(("name", "chosen"), [("native", "gloo"), ("fixed-order", "det_gloo")])
def test_the_backends_that_suit_the_machine(name, chosen):
    assert testing.run_on_ranks(torch.distributed.get_backend, 2, backend=name) == [chosen] * 2
