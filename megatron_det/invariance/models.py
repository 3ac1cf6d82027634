"""Which of Megatron's models layout invariance covers, by the names of their classes."""

from collections.abc import Sequence

from megatron_det.errors import DeterminismError

COVERED = ("GPTModel", "HybridModel", "MambaModel")
_OTHERS = ("BertModel", "T5Model", "LLaVAModel", "MimoModel")


def check_class(names: Sequence[str]) -> None:
    """Refuse a model that is known not to be covered. `names` are those of its class and of the bases."""
    if set(names) & set(_OTHERS):
        raise not_covered(names[0])


def not_covered(name: str) -> DeterminismError:
    return DeterminismError(
        "Layout invariance covers language models with one decoder of TransformerLayers, such as GPTModel, "
        f"and got {name}. Use --deterministic-collectives instead."
    )
