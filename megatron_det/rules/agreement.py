"""Ranks compare the settings that decide their bits."""

import hashlib
import json
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from megatron_det.compat import probes, started
from megatron_det.errors import DeterminismError
from megatron_det.guarantee import Guarantee
from megatron_det.rules.environment import numerics_environment
from megatron_det.rules.variables import triton_caches_autotuning
from megatron_det.text import name_ranks

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup

Settings = Mapping[str, object]


def launch_settings(env: Mapping[str, str], guarantee: Guarantee) -> dict[str, object]:
    """What must be equal on all ranks, apart from what deterministic mode pins."""
    import torch

    settings: dict[str, object] = {"the guarantee": guarantee.label, **numerics_environment(env)}
    for name in settings.keys() & {"NCCL_ALGO", "NCCL_PROTO"}:
        settings[name] = str(settings[name]).lower()
    if triton_caches_autotuning(env):
        settings["TRITON_CACHE_DIR"] = env.get("TRITON_CACHE_DIR")
    # Without the part after "+": Megatron asks git for it, which may not answer on every node.
    megatron = (probes.megatron_version() or "").partition("+")[0]
    versions = {"torch": str(torch.__version__), "megatron-core": megatron, **probes.library_versions()}
    settings.update({f"the version of {name}": version for name, version in versions.items()})
    for name in ("fp32_precision", "allow_bf16_reduced_precision_reduction"):
        settings[f"torch.backends.cuda.matmul.{name}"] = getattr(torch.backends.cuda.matmul, name, None)
    return settings


def pinned_settings() -> dict[str, object]:
    """The present state of what deterministic mode pins."""
    import torch

    return {
        "torch.get_num_threads()": torch.get_num_threads(),
        "torch.backends.cudnn.benchmark": torch.backends.cudnn.benchmark,
    }


def compare(settings: Settings, violations: Sequence[str], group: "ProcessGroup | None") -> None:
    """Raise the same `DeterminismError` on every rank of `group` if any has violations or differs.

    Ranks meet in the rendezvous store and not in a collective, which would create the very communicator
    whose settings are in question. The lowest rank decides, so the traffic is linear in the group's size.
    """
    import torch.distributed as dist

    me, ranks = dist.get_rank(), sorted(dist.get_process_group_ranks(group or dist.group.WORLD))
    members = hashlib.sha256(repr(ranks).encode()).hexdigest()[:16]
    root = dist.PrefixStore(f"megatron_det/settings/{members}", started.rendezvous_store())
    store: Any = dist.PrefixStore(str(root.add(f"calls/{me}", 1)), root)
    store.set(str(me), json.dumps([settings, list(violations)]))
    if me == ranks[0]:
        problems = _decide(store, ranks)
    else:
        try:
            store.wait(["problems"], 2 * store.timeout)
        except dist.DistError:
            raise DeterminismError(_absent(ranks[:1])) from None
        problems = json.loads(store.get("problems"))
        store.set(f"read/{me}", "")
    if problems:
        raise DeterminismError(problems)


def _decide(store: Any, ranks: list[int]) -> list[str]:
    import torch.distributed as dist

    keys, absent = [str(rank) for rank in ranks], []
    try:
        store.wait(keys)
    except dist.DistStoreError:
        absent = [rank for rank in ranks if not store.check([str(rank)])]
    if absent:
        problems = [_absent(absent)]
    else:
        problems = find_problems(dict(zip(ranks, map(json.loads, store.multi_get(keys)), strict=True)))
    store.set("problems", json.dumps(problems))
    # This process may host the store, and must not exit with it before the others have read.
    if problems and (readers := [f"read/{rank}" for rank in ranks[1:] if rank not in absent]):
        store.wait(readers)
    return problems


def find_problems(by_rank: Mapping[int, tuple[Settings, Sequence[str]]]) -> list[str]:
    """Each violation with the ranks that have it, then each setting with the ranks outside the majority."""
    offenders = defaultdict(list)
    for rank, (_, violations) in by_rank.items():
        for violation in violations:
            offenders[violation].append(rank)
    problems = [
        text if len(ranks) == len(by_rank) else f"On {name_ranks(ranks)}, {text}"
        for text, ranks in offenders.items()
    ]
    for name in sorted({name for settings, _ in by_rank.values() for name in settings}):
        holders = defaultdict(list)
        for rank, (settings, _) in by_rank.items():
            holders["unset" if settings.get(name) is None else repr(settings[name])].append(rank)
        (usual, majority), *others = sorted(holders.items(), key=lambda item: -len(item[1]))
        if others:
            odd = ", ".join(f"{value} on {name_ranks(ranks)}" for value, ranks in others)
            problems.append(
                f"Ranks differ: {name} is {odd}, but {usual} on {name_ranks(majority)}. The bits would depend "
                "on which rank runs where. Launch every rank with the same setting."
            )
    return problems


def _absent(ranks: list[int]) -> str:
    return f"Settings did not arrive from {name_ranks(ranks)} in time. Every rank must make this call."
