"""Gradient-accumulation fusion, where Megatron (0.16 to 0.21) loses a term. Such a run repeats, and is wrong."""

import sys
from typing import Any

from megatron_det.compat.classes import is_a
from megatron_det.compat.patches import Patches


def install(patches: Patches) -> None:
    _tie_the_embedding_of_mtp(patches)
    _unfuse_what_fsdp_overwrites(patches)


def _tie_the_embedding_of_mtp(patches: Patches) -> None:
    """DDP drops the `grad` of a weight that a fused layer has used, unless the weight has `zero_out_wgrad`.

    Megatron sets that only without a pipeline. But on MTP's stage too, one weight is embedding and output layer.
    There Megatron also gives the output layer a weight that nothing uses, with which no checkpoint can be saved.
    """
    from megatron.core.models.common.language_module.language_module import LanguageModule

    @patches.around(LanguageModule, "setup_embeddings_and_output_layer")
    def marking(set_up: Any, self: Any) -> None:
        set_up(self)
        if self.share_embeddings_and_output_weights and getattr(self, "mtp_process", False):
            self.shared_embedding_or_output_weight().zero_out_wgrad = True
            if self.post_process:
                self.output_layer.weight = None


def _unfuse_what_fsdp_overwrites(patches: Patches) -> None:
    """Under Megatron-FSDP a fused layer overwrites `main_grad`, and any other gradient of its weight is dropped.

    That is right only for a weight that each microbatch uses once, and whose gradient is then sent to its shards.
    """
    if (fsdp := sys.modules.get("megatron.core.distributed.fsdp.src.megatron_fsdp.megatron_fsdp")) is None:
        return

    @patches.around(fsdp.MegatronFSDP, "__init__")
    def unfusing(wrap: Any, self: Any, *args: Any, **kwargs: Any) -> None:
        wrap(self, *args, **kwargs)
        modules = list(self.module.modules())
        reused = [inner for module in modules for part in _reused(module) for inner in part.modules()]
        for module in (*filter(_accumulates_in_place, modules), *reused):
            for switch in ("gradient_accumulation_fusion", "fuse_wgrad_accumulation"):
                if vars(module).get(switch):
                    setattr(module, switch, False)


def _accumulates_in_place(module: Any) -> bool:
    weights = (getattr(each, "orig_param", each) for each in module.parameters(recurse=False))
    return any(hasattr(weight, "_gbuf") and not weight._gbuf.is_data_distributed for weight in weights)


def _reused(root: Any) -> list[Any]:
    """The parts of a language model whose weights get several gradients in one backward pass."""
    if not (is_a(root, "LanguageModule") and hasattr(root, "output_layer")):
        return []
    if getattr(root, "mtp_process", False):
        repeats = getattr(root.config, "mtp_use_repeated_layer", False) and root.config.mtp_num_layers > 1
        return [root.output_layer, root.mtp] if repeats else [root.output_layer]
    is_tied = root.share_embeddings_and_output_weights and root.pre_process
    return [root.output_layer] if is_tied or root.config.mtp_num_layers else []
