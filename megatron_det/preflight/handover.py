"""What a script hands to `megatron.training.pretrain`, examined without building a model. For 0.16 to 0.21."""

import dataclasses
import importlib
from collections.abc import Mapping
from typing import Any, NoReturn

from megatron_det.compat.patches import Patches

_BUILDERS = {
    "megatron.training.models.gpt.GPTModelBuilder": "GPTModel",
    "megatron.training.models.hybrid.HybridModelBuilder": "HybridModel",
}
# Settings that no GPT script reads.
_OF_OTHER_MODELS = ("decoder_num_layers", "decoder_seq_length", "vision_pretraining")
_THEIR_FLAGS = ("--bert-", "--img-", "--patch-dim", "--vision-", "--mimo-")


@dataclasses.dataclass(frozen=True)
class Handover:
    configs: list[object]
    model: list[str]
    """The names of the model's class and of its bases. Empty if they are not known."""


class _Constructing(BaseException):
    """A model provider has come to its first module."""


def of_pretrain(given: Mapping[str, Any]) -> Handover:
    """From the arguments of a call to `pretrain`."""
    container, provider = given.get("cfg_container"), given.get("model_provider")
    if finalize := getattr(container, "finalize", None):
        finalize()
    model = getattr(container, "model", None)
    configs = [getattr(container, "ddp", None), getattr(container, "optimizer", None)]
    if provider is None:
        name = _BUILDERS.get(getattr(model, "builder", ""))
        names, config = [name] if name else [], getattr(model, "transformer", None)
    else:
        names, config = _first_module(provider, getattr(model, "transformer", None))
    return Handover([each for each in (config, *configs) if each is not None], names)


def of_arguments(args: Any, argv: list[str]) -> Handover:
    """What Megatron-LM's GPT and hybrid scripts make of validated arguments."""
    arguments = importlib.import_module("megatron.training.arguments")
    is_foreign = (
        any(getattr(args, name, None) for name in _OF_OTHER_MODELS)
        or any(word.startswith(_THEIR_FLAGS) for word in argv)
        or "Bert" in (args.tokenizer_type or "")
        or (args.vocab_file and not (args.merge_file or args.tokenizer_type))  # BERT's default tokenizer
    )
    name = "HybridModel" if getattr(args, "hybrid_layer_pattern", None) else "GPTModel"
    return Handover([arguments.core_transformer_config_from_args(args)], [] if is_foreign else [name])


def of_a_provider(model: Any) -> list[str]:
    """The class that Megatron-Bridge builds for its config's `model`, unless a subclass builds its own."""
    builds = type(model).provide.__qualname__ if hasattr(model, "provide") else type(model).__name__
    return [name for name in ("GPTModel", "HybridModel", "T5Model") if builds.startswith(name)]


def _first_module(provider: Any, config: Any) -> tuple[list[str], Any]:
    """Call `provider` as far as a constructor, which then allocates nothing."""
    from megatron.core.transformer.module import MegatronModule

    def stop(module: Any, config: Any = None, **_: Any) -> NoReturn:
        raise _Constructing([kind.__name__ for kind in type(module).__mro__], config)

    with Patches() as patches:
        patches.set(MegatronModule, "__init__", stop)
        try:
            provider(pre_process=True, post_process=True, **({"config": config} if config else {}))
        except _Constructing as found:
            return found.args[0], found.args[1]
    return [], config
