"""`--audit-kernels`: what one step dispatched on every rank, held against the manifest."""

import contextlib
import textwrap
from collections import Counter
from collections.abc import Iterator

import torch.distributed as dist

from megatron_det.compat import stack
from megatron_det.compat.torch import c10d
from megatron_det.errors import DeterminismError
from megatron_det.kernels import activity, audit


@contextlib.contextmanager
def audited() -> Iterator[None]:
    """Every rank enters. Rank 0 prints the list, and every rank raises if any ran what it must not."""
    with activity.watching() as seen:
        yield
    by_rank = c10d.gather_objects(audit.dispatched(seen))
    found: Counter[audit.Dispatched] = sum(by_rank, Counter())
    if dist.get_rank() == 0:
        print(_listing(found), flush=True)
    if failures := sorted(what for what in found if what.fails):
        lines = [
            f"\n  - {what.name} is {what.status} (first on rank "
            f"{next(rank for rank, own in enumerate(by_rank) if what in own)}). {what.remark}".rstrip()
            for what in failures
        ]
        raise DeterminismError(
            f"--audit-kernels: the step ran kernels that are not known to repeat:{''.join(lines)}\n"
            "Turn off the feature that uses a refused one. Register any other, with its test, in a kernels.toml "
            "beside or above its source."
        )


def _listing(found: Counter[audit.Dispatched]) -> str:
    plain = sorted(what.name for what in found if what.status == audit.TORCHS_OWN)
    lines = ["Kernel audit: calls in one step, over all ranks", f"{'calls':>7}  {'status':<19}kernel"]
    lines += [
        f"{found[what]:>7}  {what.status:<19}{what.name}" for what in sorted(found) if what.name not in plain
    ]
    lines.append(textwrap.fill(f"Other operators of torch: {', '.join(plain)}", 110, subsequent_indent="  "))
    if not stack.gpu_in_use():
        lines.append("This was a CPU: on a GPU, the same step may dispatch other kernels.")
    return "\n".join(lines)
