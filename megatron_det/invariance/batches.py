"""Which settings a layout-invariant run can have. Nothing here imports torch."""

from megatron_det.errors import DeterminismError

DEFAULT_GRID = 48
_LISTED = 40


def check_grid(grid: int) -> None:
    if not -60 <= grid <= 120:
        raise DeterminismError(
            f"--gradient-grid is {grid}. Give an exponent from -60 to 120; the default is {DEFAULT_GRID}."
        )


def check_data_parallel_size(size: int, microbatches: int, *, multiple: int | None = None) -> None:
    """Every rank needs a microbatch. With `multiple`, they all need the same number, and a multiple of that."""
    if multiple is None:
        if size > microbatches:
            raise DeterminismError(
                f"{size} data-parallel ranks cannot share {microbatches} microbatches. Sizes 1 to {microbatches} work."
            )
    elif microbatches % (size * multiple):
        working = [n for n in range(1, microbatches + 1) if microbatches % (n * multiple) == 0][-_LISTED:]
        needs = (
            "Megatron's training loop needs"
            if multiple == 1
            else f"Virtual stages need a multiple of {multiple}, and"
        )
        raise DeterminismError(
            f"{needs} the same number of microbatches on every rank, and {size} data-parallel ranks cannot share "
            f"{microbatches} so. Data-parallel sizes that work: {', '.join(map(str, working)) or 'none'}."
        )
