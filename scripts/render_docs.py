"""Fill the generated blocks of the docs from the tables in the code.

A block lies between `<!-- generated: NAME -->` and `<!-- end generated -->`, and `BLOCKS` has its renderer.
"""

import argparse
import math
import re
import sys
import textwrap
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

from megatron_det.collectives import schedule
from megatron_det.files import read_text, write_atomically
from megatron_det.guarantee import Guarantee
from megatron_det.kernels import manifest, records
from megatron_det.kernels.entry import Status as KernelStatus
from megatron_det.rules.features import FEATURES, Status
from megatron_det.rules.variables import OBSERVED, RULES

DOCS = Path(__file__).resolve().parents[1] / "docs"

_BLOCK = re.compile(r"(<!-- generated: (\S+) -->\n).*?(<!-- end generated -->)", re.DOTALL)


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join("| " + " | ".join(cell.replace("|", r"\|") for cell in line) + " |" for line in lines)


def code(names: Iterable[str]) -> str:
    return ", ".join(f"`{name}`" for name in names)


def sentence_case(text: str) -> str:
    return text if re.match(r"\w+\d", text) else text[0].upper() + text[1:]


def features() -> str:
    """Features that have the same statuses share a row."""
    alike: dict[tuple[Status, ...], list[str]] = {}
    for row in sorted(FEATURES, key=lambda row: [list(Status).index(status) for status in row.statuses]):
        alike.setdefault(row.statuses, []).append(row.name)
    return table(
        ["Features", *(f"`{level.flag}`" for level in Guarantee if level)],
        (
            [sentence_case("; ".join(names)), *(f"**{s}**" if s is Status.REFUSED else s for s in statuses)]
            for statuses, names in alike.items()
        ),
    )


def refusals() -> str:
    refused = (row for row in FEATURES if Status.REFUSED in row.statuses)
    return table(["Feature", "Why"], ([sentence_case(row.name), row.reason] for row in refused))


def variables() -> str:
    return table(
        ["Variable", "Accepted", "Default", "Why"],
        (
            [
                code([rule.name]),
                rule.accepts,
                f"`{rule.default}` {rule.default_note}".strip() if rule.default else "",
                rule.reason,
            ]
            for rule in RULES
        ),
    )


def kernel_counts() -> str:
    statuses = [manifest.status(entry) for entry in manifest.entries()]
    return table(["Status", "Kernels"], ([status, str(statuses.count(status))] for status in KernelStatus))


def gpu_runs() -> str:
    rows = [[*map(str, run["platform"].values()), str(len(run["passed"]))] for run in records.gpu_runs()]
    return table(["Device", "torch", "Triton", "megatron-core", "Cases passed"], rows) if rows else "None."


def sum_costs() -> str:
    """An fp32 all-reduce of Megatron's default bucket, on nodes of 8."""

    def size(count: float) -> str:
        power = int(math.log2(max(count, 1))) // 10
        return f"{count / 1024**power:.4g} {('B', 'KiB', 'MiB', 'GiB', 'TiB')[power]}"

    def column(ranks: int) -> dict[str, str]:
        count, nodes = max(40_000_000, 1_000_000 * ranks), [rank // 8 for rank in range(ranks)]
        radices, share = schedule.radices_for(nodes), count // ranks
        sent = schedule.bytes_sent(0, radices, count, 4, 4, gather=True)
        ring = 2 * (ranks - 1) * share * 4
        return {
            "Bucket": size(4 * count),
            "Ranks at each level": ", ".join(map(str, radices)),
            "Peers of a rank (a ring has 2)": str(len(sent)),
            "Bytes out of a node": size(8 * sum(n for peer, n in sent.items() if nodes[peer])),
            "Bytes out of a node, ring": size(ring),
        }

    columns = {f"{ranks:,} ranks": column(ranks) for ranks in (16, 512, 4096)}
    rows = ([name, *(cells[name] for cells in columns.values())] for name in columns["16 ranks"])
    return table(["", *columns], rows)


BLOCKS: dict[str, Callable[[], str]] = {
    "features": features,
    "refusals": refusals,
    "variables": variables,
    "kernel-counts": kernel_counts,
    "gpu-runs": gpu_runs,
    "sum-costs": sum_costs,
    "observed-variables": lambda: textwrap.fill(code(OBSERVED) + ".", 110),
}


def render(page: str) -> str:
    def fill(match: re.Match[str]) -> str:
        if match[2] not in BLOCKS:
            sys.exit(f"There is no block named {match[2]!r}. Add it to BLOCKS in {__file__}.")
        return f"{match[1]}{BLOCKS[match[2]]()}\n{match[3]}"

    return _BLOCK.sub(fill, page)


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", nargs="?", type=Path, default=DOCS)
    parser.add_argument("--check", action="store_true", help="change nothing, and exit 1 if a page is stale")
    args = parser.parse_args(argv)
    stale = False
    for path in sorted(args.folder.glob("*.md")):
        page = read_text(path)
        if (fresh := render(page)) == page:
            continue
        if args.check:
            stale = True
            print(f"{path} is stale. Run `python scripts/render_docs.py`.")
        else:
            write_atomically(path, fresh)
            print(f"wrote {path}")
    return int(stale)


if __name__ == "__main__":
    sys.exit(main())
