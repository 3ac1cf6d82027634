"""Megatron's `ProcessGroupCollection`, with gloo and fixed-order groups beside the native ones."""

import dataclasses
import datetime
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Self

import torch.distributed as dist

from megatron_det.compat import stack
from megatron_det.compat.megatron import parallel_state
from megatron_det.compat.megatron.parallel_state import GLOO_FIELDS, ranks_of
from megatron_det.compat.megatron.rank_grid import OPTION_NAMES, Layout
from megatron_det.compat.torch import c10d
from megatron_det.cpu import startup
from megatron_det.errors import DeterminismWarning, InputError

startup.prepare()

from megatron.core import process_groups_config  # noqa: E402

# Each gloo field mirrors the first of these that the collection has.
_MIRRORED = {
    "intra_dp_cp_gloo": ("intra_dp_cp", "dp_cp", "dp"),
    "intra_expt_dp_gloo": ("intra_expt_dp", "expt_dp"),
}
# Megatron makes no group of their own for these, unless a feature gives them other ranks.
_ALIASES = {
    "intra_dp_cp": "dp_cp",
    "intra_expt_dp": "expt_dp",
    "dp_gtp_remat": "dp",
    "dp_cp_gtp_remat": "dp_cp",
    "expt_dp_gtp_remat": "expt_dp",
    "tp_ep_pp_with_egtp_remat": "tp_ep_pp",
}


class _Builder:
    """Creates groups, once for each role and set of ranks. Every rank makes the same calls.

    On NCCL, a communicator runs one operation at a time, so fields that Megatron keeps apart stay apart.
    """

    def __init__(self, timeout: datetime.timedelta | None, nccl_options: Mapping[str, Any] | None) -> None:
        if not dist.is_initialized():
            raise InputError(
                "There is no default group yet. Call torch.distributed.init_process_group first."
            )
        self._timeout, self._options = timeout, dict(nccl_options or {})
        if unknown := self._options.keys() - OPTION_NAMES.keys() - set(OPTION_NAMES.values()):
            raise InputError(
                f"nccl_options names no such group: {sorted(unknown)}. Use {sorted(OPTION_NAMES)}."
            )
        default = str(dist.get_backend())
        self._nccl = "nccl" in default or (default == "undefined" and stack.gpu_in_use())
        native = "nccl" if self._nccl else "gloo"
        self._backends = {
            "native": native if "det_" in default else None,
            "gloo": "gloo",
            "deterministic": f"det_{native}",
        }
        self.groups: dict[tuple[str, tuple[int, ...], str], Any] = {}

    def group(self, role: str, name: str, ranks: Sequence[int], like: Any = None) -> Any:
        """The group, or None on a rank outside it. If it is given no options, it takes those of `like`."""
        options, apart = None, ""
        if self._nccl and role != "gloo":
            options, alias = self._options_for(name), _ALIASES.get(name, name)
            apart = alias if options is self._options_for(alias) else name
            if options is None and like is not None and "nccl" in dist.get_backend(like):
                options = c10d.nccl_options_of(like)
        key = (role, tuple(ranks), apart)
        if key not in self.groups:
            if role == "deterministic":
                from megatron_det.collectives import register_backends

                register_backends()
            keep_order: Any = {} if list(ranks) == sorted(ranks) else {"sort_ranks": False}
            group = dist.new_group(
                list(ranks),
                timeout=self._timeout,
                backend=self._backends[role],
                pg_options=options,
                group_desc=f"{name}_{role}",
                **keep_order,
            )
            self.groups[key] = group if dist.get_rank() in ranks else None
        return self.groups[key]

    def _options_for(self, name: str) -> Any:
        return self._options.get(name, self._options.get(OPTION_NAMES.get(name, name)))

    def own(self, role: str, name: str, rank_sets: Sequence[Sequence[int]]) -> Any:
        """Create every group of `rank_sets`, and return this rank's."""
        groups = [self.group(role, name, ranks) for ranks in rank_sets]
        return next((group for group in groups if group is not None), None)

    def finish(self) -> None:
        """gloo lets a rank go on while a peer is still connecting. Destroying the group then would fail that peer."""
        # A barrier on NCCL would create a communicator for all ranks, which the job may never need.
        if self.groups and not self._nccl:
            dist.barrier()


def _map_groups(value: Any, function: Callable[[Any], Any]) -> Any:
    """A field holds a group, None, or a list or dict of groups."""
    if isinstance(value, list):
        return [_map_groups(item, function) for item in value]
    if isinstance(value, dict):
        return {key: _map_groups(item, function) for key, item in value.items()}
    return None if value is None or value == dist.GroupMember.NON_GROUP_MEMBER else function(value)


@dataclasses.dataclass(init=False, repr=False, eq=False)
class ProcessGroupCollection(process_groups_config.ProcessGroupCollection):
    """The groups of one rank, accepted wherever Megatron's collection is.

    The usual fields are native groups. `intra_dp_cp_gloo` and `intra_expt_dp_gloo` are gloo groups, or None.
    `deterministic` is a collection with the same fields and ranks on the fixed-order backend, or None.
    """

    # Slots, because Megatron takes whatever is in vars() for a group.
    __slots__ = ("_built", "_vpp", "deterministic")

    intra_dp_cp_gloo: dist.ProcessGroup | None = dataclasses.field(init=False, default=None)
    intra_expt_dp_gloo: dist.ProcessGroup | None = dataclasses.field(init=False, default=None)

    def __init__(self, *, deterministic: "ProcessGroupCollection | None" = None, **groups: Any) -> None:
        super().__init__(**groups)
        self.deterministic = deterministic
        self._built: list[Any] = []
        self._vpp: int | None = None
        self.check_twins()

    @classmethod
    def from_layout(
        cls,
        *,
        tp: int = 1,
        pp: int = 1,
        vpp: int | None = None,
        cp: int = 1,
        ep: int = 1,
        etp: int | None = None,
        gloo: bool = False,
        deterministic: bool = False,
        order: str = "tp-cp-ep-dp-pp",
        timeout: datetime.timedelta | None = None,
        nccl_options: Mapping[str, Any] | None = None,
    ) -> Self:
        """Build the groups that Megatron would, and make them current. Every rank calls this.

        Data parallelism takes the ranks that are left. `nccl_options` maps a field's name, or its name in
        Megatron's NCCL options file, to `ProcessGroupNCCL.Options`.
        """
        builder = _Builder(timeout, nccl_options)
        vpp = None if vpp == 1 else vpp
        layout = Layout(
            world_size=dist.get_world_size(), tp=tp, pp=pp, vpp=vpp, cp=cp, ep=ep, etp=etp, order=order
        )
        rank_sets = layout.rank_sets()
        absent = dict.fromkeys(field.name for field in dataclasses.fields(cls))
        if gloo:
            absent |= {name: builder.own("gloo", name, rank_sets[_MIRRORED[name][0]]) for name in GLOO_FIELDS}

        def build(role: str) -> dict[str, Any]:
            return absent | {name: builder.own(role, name, sets) for name, sets in rank_sets.items()}

        return cls._assemble(builder, build("native"), build("deterministic") if deterministic else None, vpp)

    @classmethod
    def from_existing(
        cls,
        collection: Any,
        *,
        gloo: bool = False,
        deterministic: bool = False,
        timeout: datetime.timedelta | None = None,
        nccl_options: Mapping[str, Any] | None = None,
    ) -> Self:
        """The groups of `collection`, plus the gloo and fixed-order ones asked for. Every rank calls this."""
        builder = _Builder(timeout, nccl_options)
        groups = {name: vars(collection)[name] for name in cls._names() if name in vars(collection)}

        def build_like(role: str, originals: dict[str, Any]) -> dict[str, Any]:
            # A rank knows only its own groups, and torch has every rank create every group, in one order.
            mine: dict[tuple[str, tuple[int, ...]], Any] = {}
            for name, value in originals.items():
                _map_groups(value, lambda g, name=name: mine.setdefault((name, tuple(ranks_of(g))), g))  # type: ignore[misc,arg-type]
            everyone = c10d.gather_objects(list(mine))
            built = {
                key: builder.group(role, key[0], key[1], mine.get(key))
                for key in sorted(set().union(*everyone))
            }
            return {
                name: _map_groups(value, lambda g, name=name: built[name, tuple(ranks_of(g))])  # type: ignore[misc,arg-type]
                for name, value in originals.items()
            }

        if gloo:
            missing = [name for name in GLOO_FIELDS if groups.get(name) is None]
            groups |= build_like("gloo", {name: _mirrored(groups, name) for name in missing})
        fixed_order = None
        if (present := getattr(collection, "deterministic", None)) is not None:
            fixed_order = groups | {k: v for k, v in vars(present).items() if k not in GLOO_FIELDS}
        elif deterministic:
            fixed_order = groups | build_like(
                "deterministic", {k: v for k, v in groups.items() if k not in GLOO_FIELDS}
            )
        return cls._assemble(builder, groups, fixed_order, getattr(collection, "_vpp", None))

    @classmethod
    def use_mpu_process_groups(cls, required_pgs: list[str] | None = None) -> Self:
        """Adopt the groups of an initialised `parallel_state`. `from_existing` adds the other kinds."""
        if not parallel_state.initialized():
            raise InputError(
                "parallel_state has no groups. Call initialize_model_parallel, or use from_layout."
            )
        return cls(**parallel_state.read(required_pgs))

    @classmethod
    def _names(cls) -> list[str]:
        return [field.name for field in dataclasses.fields(cls)]

    @classmethod
    def _assemble(
        cls, builder: _Builder, groups: dict[str, Any], fixed_order: dict[str, Any] | None, vpp: int | None
    ) -> Self:
        builder.finish()
        deterministic = None if fixed_order is None else cls(**fixed_order)
        collection = cls(deterministic=deterministic, **groups)
        collection._built = [group for group in builder.groups.values() if group is not None]
        collection._vpp = vpp
        if deterministic is not None:
            deterministic._vpp = vpp
        if parallel_state.holds_another_layout(groups):
            warnings.warn(
                "parallel_state holds another layout, and Megatron still reads it in places. "
                "Call make_current() on the collection that you train with.",
                DeterminismWarning,
                stacklevel=3,
            )
        else:
            (deterministic or collection).make_current()
        return collection

    def make_current(self) -> None:
        """Point the globals that Megatron still reads at this collection's groups."""
        parallel_state.fill(self, dict(vars(self)), self._vpp)

    def check_twins(self) -> None:
        """Raise unless each gloo and fixed-order group has the ranks of the matching native group."""
        groups = vars(self)
        pairs = [(name, groups[name], _mirrored(groups, name)) for name in GLOO_FIELDS if groups.get(name)]
        if self.deterministic is not None:
            fixed = vars(self.deterministic)
            pairs += [(f"deterministic.{name}", fixed.get(name), groups.get(name)) for name in groups | fixed]
        for name, other, native in pairs:
            found, expected = _map_groups(other, ranks_of), _map_groups(native, ranks_of)
            if found != expected:
                raise InputError(
                    f"{name} has ranks {found}, but the matching native group has {expected}. "
                    "Build it from the same ranks, or let from_existing build it."
                )

    def destroy(self) -> None:
        """Destroy the groups that this collection built, and put Megatron's globals back as they were."""
        parallel_state.release(self)
        parallel_state.release(self.deterministic)
        while self._built:
            group = self._built.pop()
            if dist.is_initialized() and group in dist.distributed_c10d._world.pg_map:
                dist.destroy_process_group(group)


def _mirrored(groups: Mapping[str, Any], gloo_name: str) -> Any:
    return next((groups[name] for name in _MIRRORED[gloo_name] if groups.get(name) is not None), None)
