"""Checkpoints of an Adam that has no state yet, or none for some parameters. This holds from 0.16 to 0.21."""

import copy
import inspect
from collections.abc import Callable
from typing import Any

import torch

from megatron_det.compat.classes import is_a
from megatron_det.compat.megatron import optimizers
from megatron_det.compat.patches import Patches


def install(patches: Patches) -> None:
    _resume_torch_adam(patches)
    _save_before_the_first_update(patches)
    _save_empty_fsdp_shards(patches)
    _save_padded_buckets_in_place(patches)
    _count_steps_of_empty_optimizers(patches)
    _count_steps_of_empty_groups(patches)
    _load_beside_empty_groups(patches)
    _load_remainders(patches)


def start(optimizer: Any) -> None:
    """Give an Adam that has no state the one that its first update would begin from."""
    if any(optimizer.state.values()) or not any(group["params"] for group in optimizer.param_groups):
        return
    if is_a(optimizer, "HybridDeviceOptimizer"):
        for part in optimizer.sub_optimizers:
            start(part)
        optimizer._sync_sub_optimizers_state_to_hdo()
        return
    for group in optimizer.param_groups:
        if isinstance(optimizer, torch.optim.Adam):
            for parameter in group["params"]:
                optimizer.state[parameter] = _first_state(parameter, group)
        elif is_a(optimizer, "FusedAdam"):
            zero = torch.zeros(1, dtype=torch.int, device="cuda") if optimizer.capturable else 0
            group.setdefault("step", zero)  # An optimizer with no parameters has a count, and no state.
            for parameter in group["params"]:
                if hasattr(optimizer, "store_param_remainders"):  # Transformer Engine's, and not Apex's
                    remainders = optimizer.store_param_remainders and parameter.dtype == torch.bfloat16
                    optimizer.initialize_state(parameter, remainders)
                else:
                    optimizer.state[parameter] = _zero_moments(parameter)


def forget_if_unused(optimizer: Any) -> None:
    """Drop the state that only a save or a load has made, so that a run is as it would be without them."""
    for inner in filter(None, map(optimizers.inner_optimizer, optimizers.unchained(optimizer))):
        parts = [inner, *getattr(inner, "sub_optimizers", ())]
        states = [state for part in parts for state in part.state.values() if state]
        groups = [group for part in parts for group in part.param_groups]
        if not states or any(each.get("step") for each in (*groups, *states)):
            continue
        if all(
            "exp_avg_sq" in each and not optimizers.local_values(each["exp_avg_sq"]).any() for each in states
        ):
            for part in parts:
                part.state.clear()
            for group in groups:
                group.pop("step", None)


def _zero_moments(parameter: torch.Tensor) -> dict[str, torch.Tensor]:
    return {name: torch.zeros_like(parameter) for name in ("exp_avg", "exp_avg_sq")}


def _first_state(parameter: torch.Tensor, group: dict[str, Any]) -> dict[str, torch.Tensor]:
    on_device = group.get("capturable") or group.get("fused")
    return {
        "step": torch.zeros((), device=parameter.device if on_device else "cpu"),
        **_zero_moments(parameter),
    }


def _resume_torch_adam(patches: Patches) -> None:
    """Without Transformer Engine or Apex, the distributed optimizer cannot resume.

    It cannot describe its state before the first step. Before 0.21, it takes each parameter's `step` from
    tensors that lack it, or that hold the value from before the load. And it loads one `step` tensor for all
    parameters, which Adam advances once for each of them. The last two diverge without a word.
    """
    from megatron.core.optimizer.distrib_optimizer import DistributedOptimizer

    @patches.around(DistributedOptimizer, "state_dict")
    def describe(state_dict: Any, self: Any) -> Any:
        if not self.ddp_config.use_megatron_fsdp and isinstance(self.optimizer, torch.optim.Adam):
            start(self.optimizer)
            if not self.optimizer.state:  # it has no parameter here, and Megatron insists on a count
                with Patches() as inside:
                    inside.set_item(self.optimizer.state, "none", {"step": torch.zeros(())})
                    return state_dict(self)
        return state_dict(self)

    @patches.around(DistributedOptimizer, "load_state_dict")
    def load(load_state_dict: Any, self: Any, *args: Any, **kwargs: Any) -> None:
        load_state_dict(self, *args, **kwargs)
        for state in self.optimizer.state.values():
            if torch.is_tensor(state.get("step")):
                state["step"] = state["step"].clone()

    @patches.around(DistributedOptimizer, "_set_main_param_and_optimizer_states")
    @torch.no_grad()  # in fp32, the main parameters are views of the model's
    def set_states(set_parameter_states: Any, self: Any, parameter: Any, tensors: dict[str, Any]) -> None:
        if isinstance(self.optimizer, torch.optim.Adam):
            tensors = {**tensors, "step": self._get_main_param_and_optimizer_states(parameter).get("step")}
        set_parameter_states(self, parameter, tensors)


def _save_before_the_first_update(patches: Patches) -> None:
    """If every step so far has overflowed, a checkpoint gets no moments, and every load asks for them."""
    from megatron.core.optimizer import optimizer as plain
    from megatron.core.optimizer.distrib_optimizer import DistributedOptimizer

    @patches.around(DistributedOptimizer, "get_parameter_state_dp_zero")  # for the `torch` format
    def with_state(describe: Callable[..., Any], self: Any, *args: Any, **kwargs: Any) -> Any:
        given = inspect.signature(describe).bind(self, *args, **kwargs).arguments
        if given.get("is_loading") or (inner := optimizers.inner_optimizer(self)) is None:
            return describe(self, *args, **kwargs)
        start(inner)
        described = describe(self, *args, **kwargs)
        if isinstance(inner, torch.optim.Adam) and inner.state and not isinstance(self, DistributedOptimizer):
            # 0.16 leaves out a count of 0, and torch loads no state without a count.
            described.get("optimizer", described)["state"].setdefault("common_step", torch.zeros(()))
        return described

    for kind in (plain.FP32Optimizer, plain.Float16OptimizerWithFloat16Params, DistributedOptimizer):
        patches.around(kind, "sharded_state_dict")(with_state)


def _save_empty_fsdp_shards(patches: Patches) -> None:
    """Megatron-FSDP makes a collective for each tensor of the state, and torch's Adam has none for an empty shard.

    So the ranks make different collectives, and a save or a load hangs.
    """
    from megatron.core.optimizer.distrib_optimizer import DistributedOptimizer

    @patches.around(DistributedOptimizer, "sharded_param_state_fsdp_dtensor")
    def with_empty_shards(describe: Any, self: Any, is_loading: bool = False) -> Any:
        described = describe(self, is_loading)
        for group in self.optimizer.param_groups if isinstance(self.optimizer, torch.optim.Adam) else ():
            for parameter in group["params"]:
                if not optimizers.local_values(parameter).numel():
                    # The count that is saved must come from a rank that has made the updates.
                    state = _first_state(parameter, group) if is_loading else _zero_moments(parameter)
                    described["state"][self._param_name(parameter)] = state
        return described


def _count_steps_of_empty_groups(patches: Patches) -> None:
    """Apex's FusedAdam, and Transformer Engine's up to 2.18, count no steps for a group that is empty on a rank.

    A checkpoint takes the counts from rank 0, so the ranks that do hold the group would resume at step 0.
    """
    from megatron.core.optimizer import Adam

    if issubclass(Adam, torch.optim.Adam):
        return

    @patches.around(Adam, "step")
    def counting(step: Any, self: Any, *args: Any, **kwargs: Any) -> Any:
        empty = [(group, group.get("step", 0) + 1) for group in self.param_groups if not group["params"]]
        loss = step(self, *args, **kwargs)
        for group, count in empty:  # A populated group's count is a tensor if the optimizer is capturable.
            group["step"] = copy.deepcopy(next((g["step"] for g in self.param_groups if g["params"]), count))
        return loss


def _load_beside_empty_groups(patches: Patches) -> None:
    """Main weights are saved as a list for each group. An empty list is set apart, and a load cannot merge it back."""
    from megatron.core.dist_checkpointing.mapping import LocalNonpersistentObject
    from megatron.core.optimizer.layer_wise_optimizer import LayerWiseDistributedOptimizer
    from megatron.core.optimizer.optimizer import Float16OptimizerWithFloat16Params as Optimizer

    key = "fp32_from_fp16_params"

    @patches.around(Optimizer, "sharded_state_dict")
    def by_index(describe: Any, self: Any, *args: Any, **kwargs: Any) -> Any:
        described = describe(self, *args, **kwargs)
        if not all(groups := described[key]) and not hasattr(self, "is_layer_wise"):
            populated = {index: group for index, group in enumerate(groups) if group}
            described[key] = populated or LocalNonpersistentObject(groups)
        return described

    @patches.around(LayerWiseDistributedOptimizer, "sharded_state_dict")
    def left_to_it(describe: Any, self: Any, *args: Any, **kwargs: Any) -> Any:
        with Patches() as inside:  # It does the same itself, and needs the lists for that.
            for link in self.chained_optimizers:
                inside.set(link, "is_layer_wise", True)
            return describe(self, *args, **kwargs)

    @patches.around(Optimizer, "load_state_dict")
    def as_lists(load: Any, self: Any, state_dict: dict[str, Any]) -> None:
        if isinstance(groups := state_dict.get(key), dict):
            state_dict[key] = [groups.get(index, []) for index in range(len(self.fp32_from_float16_groups))]
        load(self, state_dict)


def _count_steps_of_empty_optimizers(patches: Patches) -> None:
    """A checkpoint takes the experts' count from rank 0 too, whose stage may have no experts."""
    from megatron.core.optimizer.optimizer import ChainedOptimizer

    def with_the_largest_count(call: Callable[[], Any], given: dict[str, Any]) -> Any:
        described, links = call(), given["self"].chained_optimizers
        inner = [optimizers.inner_optimizer(link) for link in links]
        if (
            len(links) > 1
            and not given.get("is_loading")
            and all(isinstance(o, torch.optim.Adam) for o in inner)
        ):
            count = max(
                (float(state["step"]) for each in inner for state in each.state.values()), default=0.0
            )
            for index in (index for index, each in enumerate(inner) if not each.state):
                part = described[index].get("optimizer", described[index])
                part = getattr(part, "data", part)  # a ShardedObject, where each rank saves its own
                if "state" in part:
                    part["state"]["common_step"] = torch.tensor(count)
                for group in part["param_groups"] if "state" not in part else ():
                    group["step"] = count
        return described

    patches.wrap(ChainedOptimizer, "sharded_state_dict", with_the_largest_count)


def _save_padded_buckets_in_place(patches: Patches) -> None:
    """Before 0.21, a fully reshardable save drops each bucket's padding, and then cuts as if it were there."""
    from megatron.core.optimizer.distrib_optimizer import DistributedOptimizer

    def with_the_padding(call: Callable[[], Any], given: dict[str, Any]) -> Any:
        with Patches() as inside:
            for buffer in given["self"].buffers:
                for each in (buffer, *buffer.buckets):
                    inside.set(each, "numel_unpadded", each.grad_data.numel())
            return call()

    patches.wrap(DistributedOptimizer, "sharded_param_state_fully_reshardable", with_the_padding)


def _load_remainders(patches: Patches) -> None:
    """The precision-aware optimizer keeps 16 bits of each main weight, which most formats save as floats."""
    from megatron.core.optimizer.distrib_optimizer import DistributedOptimizer

    @patches.around(DistributedOptimizer, "_set_main_param_and_optimizer_states")
    def as_integers(set_states: Any, self: Any, parameter: Any, tensors: dict[str, Any]) -> None:
        is_kept = self.config.use_precision_aware_optimizer_no_fp8_or_ds_fp8
        has_remainders = getattr(self.optimizer, "store_param_remainders", False)
        if is_kept and has_remainders and parameter.dtype == torch.bfloat16:
            remainders = tensors["param"].to(torch.int16)
            if torch.equal(remainders, tensors["param"]):  # or they are whole weights, which it refuses
                tensors = {**tensors, "param": remainders}
        set_states(self, parameter, tensors)
