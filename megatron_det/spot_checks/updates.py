"""Making a slice of a rank's optimizer step again. With the distributed optimizer, no other rank makes that step."""

import collections
import inspect
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from megatron_det.compat.patches import Patches
from megatron_det.model_state.shards import Shard

_TENSORS, _ELEMENTS = 16, 4096
_ELEMENTWISE = ("Adam", "AdamW", "FusedAdam", "SGD", "FusedSGD")
_PLAIN = (bool, int, float, str, tuple, type(None), Tensor)

Slice = dict[str, Any]
"""Its module, its optimizer's class and group, and its values before and after the step."""


def can_be_repeated(optimizer: Any) -> bool:
    """The precision-aware optimizer scales its state by whole tensors, and keeps gradients elsewhere."""
    is_special = getattr(optimizer, "use_decoupled_grad", False) or getattr(
        optimizer, "master_weights", False
    )
    return type(optimizer).__name__ in _ELEMENTWISE and not is_special


class Updates:
    """While `is_due`, it keeps slices of each step. They move on through the rank's shards from check to check."""

    def __init__(self, shards: Sequence[Shard], patches: Patches) -> None:
        self.is_due, self._turn = False, 0
        self._shards = [each for each in shards if each.numel and can_be_repeated(each.optimizer)]
        self._optimizers = {type(each.optimizer).__name__: each.optimizer for each in self._shards}
        self._kept: dict[Shard, tuple[slice, Slice]] = {}
        for optimizer in {each.optimizer for each in self._shards}:
            patches.keep(optimizer.register_step_pre_hook(self._before))

    def _before(self, optimizer: Any, *_: object) -> None:
        if not self.is_due or hasattr(optimizer, "grad_scale"):  # a GradScaler's, for a fused step
            return
        groups = {main: group for group in optimizer.param_groups for main in group["params"]}
        for count in range(self._turn * _TENSORS, self._turn * _TENSORS + min(_TENSORS, len(self._shards))):
            sweep, index = divmod(count, len(self._shards))
            shard, main = self._shards[index], self._shards[index].main
            if main is None or shard.optimizer is not optimizer or main.grad is None or main.grad.is_sparse:
                continue
            # It starts at a multiple of any vector's width, so a kernel treats its elements as in the whole tensor.
            start = sweep % -(-main.numel() // _ELEMENTS) * _ELEMENTS
            window = slice(start, start + _ELEMENTS)
            self._kept[shard] = (
                window,
                {
                    "module": shard.of.name.rpartition(".")[0],
                    "kind": type(optimizer).__name__,
                    "group": {k: _own(v) for k, v in groups[main].items() if isinstance(v, _PLAIN)},
                    "gradient": main.grad.detach().reshape(-1)[window].clone(),
                    "before": _values(optimizer, main, window),
                },
            )

    def take(self) -> list[Slice]:
        """Those of the step that has just ended."""
        kept, self._kept, self._turn = self._kept, {}, self._turn + bool(self._kept)
        return [
            its | {"after": _values(shard.optimizer, shard.main, window)}
            for shard, (window, its) in kept.items()
        ]

    def first_unlike(self, slices: list[Slice]) -> str | None:
        """The module of the first slice for which this rank's optimizer gives other bits."""
        for each in slices:
            if own := self._optimizers.get(each["kind"]):
                found = _stepped(own, each)
                if any(
                    not torch.equal(_bytes(value), _bytes(found[name]))
                    for name, value in each["after"].items()
                ):
                    return each["module"]
        return None


def _own(value: Any) -> Any:
    return value.clone() if isinstance(value, Tensor) else value


def _values(optimizer: Any, main: Any, window: slice) -> dict[str, Tensor]:
    held = {"": main, **{k: v for k, v in optimizer.state.get(main, {}).items() if isinstance(v, Tensor)}}
    return {k: (v if k == "step" else v.detach().reshape(-1)[window]).clone() for k, v in held.items()}


def _bytes(tensor: Tensor) -> Tensor:
    return tensor.cpu().reshape(-1).view(torch.uint8)


def _stepped(own: Any, its: Slice) -> dict[str, Tensor]:
    """By a twin of the rank's own optimizer, past torch's hooks, since this is no step of the program's."""
    device = next(main for group in own.param_groups for main in group["params"]).device
    group = {name: _own(value) for name, value in its["group"].items()}
    stays = () if group.get("fused") or group.get("capturable") else ("step",)  # on the host
    state = {
        name: value.clone() if name in stays else value.to(device, copy=True)
        for name, value in its["before"].items()
    }
    main = state.pop("")
    main.grad = its["gradient"].to(device, copy=True)
    twin = object.__new__(type(own))
    vars(twin).update(
        vars(own),
        param_groups=[group | {"params": [main]}],
        state=collections.defaultdict(dict, {main: state}),
    )
    step, hooked = type(own).step, torch.optim.Optimizer.profile_hook_step(print).__code__
    inspect.unwrap(step, stop=lambda each: each.__code__ is not hooked)(twin)
    return _values(twin, main, slice(None))
