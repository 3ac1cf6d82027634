"""The layouts that `verify --layouts` takes, and the request that puts a job on each."""

import argparse
import dataclasses
import math
import re
from collections.abc import Sequence

from megatron_det.errors import InputError
from megatron_det.invariance.reference import CURRENT, ReferenceLayout, normalise
from megatron_det.runtime.request_variable import Request
from megatron_det.trainer import arguments
from megatron_det.verify.launches import Recipe, take_flags

_SIZES = {
    "pp": "pipeline_model_parallel_size",
    "tp": "tensor_model_parallel_size",
    "ep": "expert_model_parallel_size",
    "cp": "context_parallel_size",
}
_VIRTUAL = (
    "num_layers_per_virtual_pipeline_stage",
    "num_virtual_stages_per_pipeline_rank",
    "virtual_pipeline_model_parallel_size",
)


@dataclasses.dataclass(frozen=True)
class Layout:
    """`tp` and `ep` are None in the form DPxPP, which leaves them to the job's flags. So is a `cp` that none names."""

    name: str = dataclasses.field(compare=False)
    dp: int
    pp: int
    tp: int | None = None
    ep: int | None = None
    cp: int | None = None


def parse(text: str) -> list[Layout]:
    layouts = [_parse_one(part.strip().lower()) for part in text.split(",")]
    if any(each and each.cp for each in layouts):
        layouts = [each and dataclasses.replace(each, cp=each.cp or 1) for each in layouts]
    if None in layouts or len(set(layouts)) < max(len(layouts), 2):
        raise InputError(
            f"{text!r} is not two or more different layouts. Name the axes dp, tp, pp, cp and ep, as in "
            "dp1,tp4,dp2-tp2,pp2-ep2, or give DPxPP, as in 1x1,3x1,2x2"
        )
    return [layout for layout in layouts if layout]


def _parse_one(text: str) -> Layout | None:
    if found := re.fullmatch(r"([1-9]\d{0,5})\s*[x\u00d7]\s*([1-9]\d{0,5})", text):
        return Layout(f"{int(found[1])}x{int(found[2])}", int(found[1]), int(found[2]))
    parts = [re.fullmatch(r"\s*(dp|tp|pp|cp|ep)([1-9]\d{0,5})\s*", part) for part in text.split("-")]
    sizes = {part[1]: int(part[2]) for part in parts if part}
    if len(sizes) < len(parts):
        return None
    name = "-".join(f"{axis}{size}" for axis, size in sizes.items())
    dp = max(sizes.get("dp", 1), sizes.get("ep", 1) // math.gcd(sizes.get("ep", 1), sizes.get("cp", 1)))
    return Layout(name, **{"pp": 1, "tp": 1, "ep": 1, **sizes, "dp": dp})


def launches(recipe: Recipe, layouts: Sequence[Layout]) -> list[tuple[Recipe, int]]:
    """For each layout, the recipe on it and its number of ranks. All of them have one reference layout."""
    flags = {axis: "--" + name.replace("_", "-") for axis, name in _SIZES.items()}
    given, _ = take_flags(recipe.flags, "--reference-layout", *flags.values())
    own = {axis: int(text) if (text := given[flag] or "").isdecimal() else 1 for axis, flag in flags.items()}
    largest = {axis: max(getattr(layout, axis) or own[axis] for layout in layouts) for axis in ("tp", "ep")}
    cp = max(layout.cp or 0 for layout in layouts) or None
    reference = given["--reference-layout"]
    if reference is None and (cp or any((layout.tp or 1) > 1 for layout in layouts)):
        reference = str(ReferenceLayout(tp=largest["tp"], cp=cp))
    elif reference is not None and normalise(reference) == CURRENT:
        reference = str(
            ReferenceLayout(
                dp=max(layout.dp for layout in layouts), cp=cp, tp=largest["tp"], ep=largest["ep"]
            )
        )
    more = ["--reference-layout", reference] if reference else []

    found = []
    for layout in layouts:
        chosen = {axis: size for axis in _SIZES if (size := getattr(layout, axis, None))}
        settings: dict[str, int | None] = {_SIZES[axis]: size for axis, size in chosen.items()}
        settings |= dict.fromkeys(_VIRTUAL if layout.pp == 1 else ())
        ranks = layout.dp * math.prod((own | chosen)[axis] for axis in ("pp", "tp", "cp"))
        if recipe.script is None:  # refuse before any layout has run
            if (cp or 1) > 1:
                raise InputError("--layouts: the built-in trainer has no context parallelism. Name a script.")
            args = arguments.parse_arguments([*recipe.flags, *more])
            arguments.complete(argparse.Namespace(**vars(args) | settings), ranks)
        request = Request(flags=more, layout=settings, data_parallel_size=layout.dp)
        found.append((dataclasses.replace(recipe, request=request), ranks))
    return found
