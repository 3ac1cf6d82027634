"""Which ranks form each of Megatron's groups, from Megatron's own rank generator."""

import dataclasses

from megatron_det.errors import InputError

# Field: its axes, and its name in Megatron's NCCL options file.
_DENSE = {
    "tp": ("tp", "tp"),
    "pp": ("pp", "pp"),
    "cp": ("cp", "cp"),
    "dp": ("dp", "dp"),
    "mp": ("tp-pp", "mp"),
    "tp_cp": ("tp-cp", "tp_cp"),
    "dp_cp": ("dp-cp", "dp_cp"),
    "intra_dp_cp": ("dp-cp", "dp_cp"),
    "tp_dp_cp": ("tp-dp-cp", "tp_dp_cp"),
    "dp_gtp_remat": ("dp", "dp"),
    "dp_cp_gtp_remat": ("dp-cp", "dp_cp"),
    "gtp_remat": ("ep", "gtp_remat"),  # one rank each
    "expt_gtp_remat": ("ep", "expt_gtp_remat"),
}
_EXPERT = {
    "ep": ("ep", "ep"),
    "expt_tp": ("tp", "ep_tp"),
    "tp_ep": ("tp-ep", "tp_ep_mp"),
    "tp_ep_pp": ("tp-ep-pp", "tp_ep_pp"),
    "expt_dp": ("dp", "ep_dp"),
    "intra_expt_dp": ("dp", "ep_dp"),
    "intra_dist_opt": ("tp-ep-dp-pp", "intra_dist_opt_instance"),
    "expt_dp_gtp_remat": ("dp", "ep_dp"),
    "tp_ep_pp_with_egtp_remat": ("tp-ep-pp", "tp_ep_pp"),
}

OPTION_NAMES = {
    **{name: option for name, (_, option) in (_DENSE | _EXPERT).items()},
    "embd": "embd",
    "pos_embd": "pos_embd",
}


@dataclasses.dataclass(frozen=True, kw_only=True)
class Layout:
    """A parallel layout that fits its number of ranks. Building one does not import torch."""

    world_size: int
    tp: int = 1
    pp: int = 1
    vpp: int | None = None
    cp: int = 1
    ep: int = 1
    etp: int | None = None
    order: str = "tp-cp-ep-dp-pp"

    def __post_init__(self) -> None:
        for name in ("tp", "pp", "vpp", "cp", "ep", "etp"):
            size = getattr(self, name)
            if size is not None and (not isinstance(size, int) or size < 1):
                raise InputError(f"{name.upper()} is {size!r}. Give a whole number, 1 or more.")
        for product, sizes in (
            (self.tp * self.pp * self.cp, f"TP {self.tp} x PP {self.pp} x CP {self.cp}"),
            (self.expert_tp * self.ep * self.pp, f"expert TP {self.expert_tp} x EP {self.ep} x PP {self.pp}"),
        ):
            if self.world_size % product:
                raise InputError(
                    f"{sizes} needs a multiple of {product} ranks, and the job has {self.world_size}. "
                    "Change the layout or the number of ranks."
                )
        if self.vpp is not None and self.pp == 1:
            raise InputError("Virtual pipeline stages need a pipeline. Set PP to 2 or more, or drop VPP.")
        axes = self.order.lower().split("-")
        needed = {"dp"} | {name for name in ("tp", "cp", "ep", "pp") if getattr(self, name) > 1}
        if len(set(axes)) < len(axes) or not needed <= set(axes) <= {"tp", "cp", "ep", "dp", "pp"}:
            raise InputError(f"The rank order {self.order!r} must name each axis once, as in tp-cp-ep-dp-pp.")

    @property
    def expert_tp(self) -> int:
        return self.etp or self.tp

    @property
    def dp(self) -> int:
        return self.world_size // (self.tp * self.pp * self.cp)

    def rank_sets(self) -> dict[str, list[list[int]]]:
        """For each field of the installed Megatron's collection, the ranks of every such group."""
        from megatron.core import parallel_state
        from megatron.core.process_groups_config import ProcessGroupCollection

        expert_dp = self.world_size // (self.expert_tp * self.ep * self.pp)
        generator, order = parallel_state.RankGenerator, self.order.lower()
        dense = generator(tp=self.tp, ep=1, dp=self.dp, pp=self.pp, cp=self.cp, order=order)
        expert = generator(tp=self.expert_tp, ep=self.ep, dp=expert_dp, pp=self.pp, cp=1, order=order)
        pipelines = dense.get_ranks("pp")
        if pipelines != expert.get_ranks("pp"):
            raise InputError(
                f"In the rank order {self.order}, experts and dense layers fall on different pipelines. "
                "Use an order that ends in pp."
            )
        sets = {
            **{name: dense.get_ranks(axes) for name, (axes, _) in _DENSE.items()},
            **{name: expert.get_ranks(axes) for name, (axes, _) in _EXPERT.items()},
            "embd": [parallel_state.default_embedding_ranks(ranks) for ranks in pipelines],
            "pos_embd": [parallel_state.default_position_embedding_ranks(ranks) for ranks in pipelines],
        }
        known = {field.name for field in dataclasses.fields(ProcessGroupCollection)}
        return {name: ranks for name, ranks in sets.items() if name in known}
