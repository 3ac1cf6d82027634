"""Which settings a layout-invariant run can have. Nothing here imports torch."""

from megatron_det.errors import DeterminismError
from megatron_det.invariance.reference import Launch, ReferenceLayout

DEFAULT_GRID = 48
_LISTED = 40


def check_grid(grid: int) -> None:
    if not -60 <= grid <= 120:
        raise DeterminismError(
            f"--gradient-grid is {grid}. Give an exponent from -60 to 120; the default is {DEFAULT_GRID}."
        )


def check_virtual_stages(reference: ReferenceLayout, launch: Launch, stages: int) -> None:
    """Each call of the interleaved schedule needs a multiple of `stages` microbatches."""
    placement, total = reference.placement(launch), launch.microbatches
    if not placement.is_in_lockstep:
        return check_data_parallel_size(launch.dp, total, multiple=stages, reference=reference)
    for slot in range(0, launch.cp * launch.dp, placement.team):
        if (rounds := sum(map(len, placement.share(slot, total, placement.whole.dp)))) % stages:
            raise DeterminismError(
                f"Virtual stages need a multiple of {stages} microbatches on every rank, and at these sizes some "
                f"have {rounds}. Use fewer data-parallel ranks, or no virtual stages."
            )


def check_data_parallel_size(
    size: int, microbatches: int, *, multiple: int | None = None, reference: ReferenceLayout | None = None
) -> None:
    """Every rank needs a microbatch. With `multiple`, the number that each rank has must be a multiple of that."""
    if multiple is None:
        if size > microbatches:
            raise DeterminismError(
                f"{size} data-parallel ranks cannot share {microbatches} microbatches. Sizes 1 to {microbatches} work."
            )
        return
    layout = reference or ReferenceLayout()

    def works(ranks: int) -> bool:
        if microbatches % (multiple if layout.dp and multiple > 1 else ranks * multiple):
            return False
        return not any(
            sum(map(len, layout.share(rank, ranks, microbatches))) % multiple for rank in range(ranks)
        )

    if not works(size):
        working = [n for n in range(1, (layout.dp or microbatches) + 1) if works(n)][-_LISTED:]
        needs = (
            "Megatron's training loop needs the same number of"
            if multiple == 1
            else f"Virtual stages need a multiple of {multiple}"
        )
        raise DeterminismError(
            f"{needs} microbatches on every rank, and {size} data-parallel ranks cannot share "
            f"{microbatches} so. Data-parallel sizes that work: {', '.join(map(str, working)) or 'none'}."
        )
