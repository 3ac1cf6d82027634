"""`megatron-det doctor`: every rule, checked against this machine."""

import os
import sys
from collections.abc import Sequence
from typing import Any

from megatron_det.cli import DIFFERS, HOLDS
from megatron_det.cli.output import parser_for, print_json, print_table
from megatron_det.compat import extensions, probes, stack
from megatron_det.determinism import check
from megatron_det.errors import DeterminismError
from megatron_det.guarantee import add_determinism_args
from megatron_det.launch import launcher
from megatron_det.rules import agreement
from megatron_det.rules.machine import Machine
from megatron_det.rules.report import Report, Verdict

_TITLES = {"transformer_engine": "Transformer Engine", "apex": "Apex", "triton": "Triton", "nccl": "NCCL"}

_DESCRIPTION = """\
Check every rule against this machine. On several ranks, also compare their settings and check the
summation order of the fixed-order backend."""

_EPILOG = """\
Exit status: 0 the guarantee can run here, 1 it would be refused.

Example:
  megatron-det doctor --deterministic-collectives"""


def main(argv: Sequence[str]) -> int:
    parser = parser_for("doctor", _DESCRIPTION, _EPILOG)
    parser.add_argument("--nproc", type=int, metavar="N", help="start N local ranks")
    args = add_determinism_args(parser).parse_args(argv)
    report = check(args)
    if launcher.world_size(args.nproc) == 1:
        return _conclude(_describe(report), args.json)
    os.environ.update(report.defaults)
    # gloo, so that the ranks can still meet and report when NCCL's settings are the problem.
    return launcher.run_job(_on_every_rank, (report, args.json), args.nproc, backend="gloo")


def _describe(report: Report) -> dict[str, Any]:
    import torch

    from megatron_det.numerics import host_loops

    versions = {"torch": str(torch.__version__), "megatron-core": probes.megatron_version()}
    lacks_apex = stack.gpu_in_use() and not extensions.fused_accumulation_is_installed()
    # Without a GPU, a Transformer Engine that has no stand-ins is never loaded.
    is_loaded = stack.gpu_in_use() or stack.uses_stand_ins()
    engine = extensions.engine_problem(stand_ins=stack.uses_stand_ins()) if is_loaded else None
    return {
        "guarantee": report.guarantee.label,
        "rules": [
            {"name": f.name, "value": f.value, "source": f.source, "verdict": f.verdict, "reason": f.text}
            for f in report.findings
        ],
        "libraries": {**versions, **probes.library_versions()},
        "c_loops": bool(host_loops()),
        "chips": Machine.detect(os.environ).chips,
        "warnings": report.messages(Verdict.WARNING) + [extensions.FUSION_NEEDS_APEX] * lacks_apex,
        "problems": [*report.messages(Verdict.REFUSED), *filter(None, [engine])],
    }


def _on_every_rank(report: Report, as_json: bool) -> int:
    import torch.distributed as dist

    from megatron_det.collectives import check_order
    from megatron_det.collectives.backends import fixed_order_backend
    from megatron_det.runtime.placement import native_backend

    result: dict[str, Any] = {**_describe(report), "ranks": dist.get_world_size(), "order": None}
    # Nodes with different numbers of GPUs for each rank could choose different backends, and then hang.
    backend = fixed_order_backend(native_backend())
    settings = {**agreement.launch_settings(os.environ, report.guarantee), "the backend": backend}
    try:
        agreement.compare(settings, result["problems"], None)
    except DeterminismError as error:
        result["problems"] = list(error.violations)
    else:
        order = check_order(dist.new_group(backend=backend), stack.device())
        result["order"] = {"backend": backend, "holds": order.holds, "verdict": str(order)}
        result["problems"] = list(order.failures)
    if dist.get_rank() == 0:
        _conclude(result, as_json)
    dist.barrier()  # A launcher ends every rank as soon as one exits with an error.
    return DIFFERS if result["problems"] else HOLDS


def _conclude(result: dict[str, Any], as_json: bool) -> int:
    holds = not result["problems"]
    if as_json:
        print_json({"holds": holds, **result})
    else:
        _print(result)
    sys.stdout.flush()
    return HOLDS if holds else DIFFERS


def _print(result: dict[str, Any]) -> None:
    def shown(value: str | None) -> str:
        return "-" if value is None else value if value and value.isprintable() else repr(value)

    rules = [
        (rule["name"], shown(rule["value"]), rule["source"], rule["verdict"]) for rule in result["rules"]
    ]
    print_table(("variable", "value", "from", "verdict"), rules)
    print()
    rows = [(_TITLES.get(name, name), version or "absent") for name, version in result["libraries"].items()]
    rows.append(("C loops", "in use" if result["c_loops"] else "absent: install again with a C compiler"))
    print_table(("component", "found"), [*rows, ("GPUs", " ".join(result["chips"]) or "none")])
    print()
    if result.get("order"):
        print(f"The {result['ranks']} ranks have the same settings.")
        print(f"{result['order']['backend']}: {result['order']['verdict']}")
    elif "ranks" in result:
        print("The summation order was not checked, because of the problems below.")
    for label, messages in (("warning", result["warnings"]), ("problem", result["problems"])):
        for message in messages:
            print(f"{label}: {message}")
    print(f"--{result['guarantee']} {'would be refused' if result['problems'] else 'can run'} here.")
