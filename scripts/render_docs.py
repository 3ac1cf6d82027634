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
from megatron_det.collectives.settings import Settings
from megatron_det.files import read_text, write_atomically
from megatron_det.guarantee import Guarantee
from megatron_det.kernels import manifest, records
from megatron_det.kernels.entry import Entry
from megatron_det.kernels.entry import Status as KernelStatus
from megatron_det.kernels.families import FAMILIES
from megatron_det.rules.features import FEATURES, Status
from megatron_det.rules.traps import TRAPS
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
    return table(
        ["Feature", *(f"`{level.flag}`" for level in Guarantee if level)],
        (
            [sentence_case(row.name), *(f"**{s}**" if s is Status.REFUSED else s for s in row.statuses)]
            for row in FEATURES
        ),
    )


def refusals() -> str:
    return table(
        ["Feature", "Recognised by", "Why", "Fix"],
        (
            [sentence_case(row.name), code(row.when.names), row.reason, flags_as_code(row.fix)]
            for row in FEATURES
            if Status.REFUSED in row.statuses
        ),
    )


def traps() -> str:
    return table(
        ["Setting", "Recognised by", "Why", "Fix"],
        (
            [
                sentence_case(row.name),
                code(row.when.names),
                row.reason,
                flags_as_code(row.fix),
            ]
            for row in TRAPS
        ),
    )


def flags_as_code(text: str) -> str:
    return re.sub(r"--[\w-]+", r"`\g<0>`", text)


def variables() -> str:
    return table(
        ["Variable", "Accepted", "Default", "Why", "Too late for the default once"],
        (
            [
                code([rule.name]),
                rule.accepts,
                f"`{rule.default}` {rule.default_note}".strip() if rule.default else "",
                rule.reason,
                rule.deadline.event if rule.deadline else "",
            ]
            for rule in RULES
        ),
    )


def kernel_counts() -> str:
    def row(name: str, entries: Iterable[Entry]) -> list[str]:
        statuses = [manifest.status(entry) for entry in entries]
        return [name, *(str(statuses.count(status)) for status in KernelStatus), str(len(statuses))]

    rows = [row(f"[{family.name}](#{family.name})", family.entries.values()) for family in FAMILIES]
    return table(
        ["Family", *map(sentence_case, KernelStatus), "All"], [*rows, row("All", manifest.entries())]
    )


def gpu_runs() -> str:
    rows = [[*map(str, run["platform"].values()), str(len(run["passed"]))] for run in records.gpu_runs()]
    return table(["Device", "torch", "Triton", "megatron-core", "Cases passed"], rows) if rows else "None."


def kernel_catalog() -> str:
    """Kernels of one file that are alike in every other column share a row."""
    sections = []
    for family in FAMILIES:
        alike: dict[tuple[str, ...], list[str]] = {}
        for entry in sorted(family.entries.values(), key=lambda entry: entry.source):
            releases = manifest.releases_of(entry)
            only = f"Only in {', '.join(releases)}." if 0 < len(releases) < len(records.releases()) else ""
            columns = (
                code([entry.source.removeprefix("megatron/core/")]),
                manifest.status(entry),
                entry.needs if entry.cases else "",
                f"{manifest.remark(entry)} {only}".strip(),
            )
            alike.setdefault(columns, []).append(entry.name)
        rows = ([source, code(names), *rest] for (source, *rest), names in alike.items())
        header = ["Source", "Kernels", "Status", "Its cases need", "Remark"]
        sections.append(f"## {family.name}\n\n{family.summary}\n\n{table(header, rows)}")
    return "\n\n".join(sections)


def sum_costs() -> str:
    """An fp32 all-reduce of Megatron's default bucket, on nodes of 8."""

    def size(count: float) -> str:
        power = int(math.log2(max(count, 1))) // 10
        return f"{count / 1024**power:.4g} {('B', 'KiB', 'MiB', 'GiB', 'TiB')[power]}"

    def column(ranks: int) -> dict[str, str]:
        count, nodes = max(40_000_000, 1_000_000 * ranks), [rank // 8 for rank in range(ranks)]
        radices, share = schedule.radices_for(nodes), count // ranks
        sent = schedule.bytes_sent(0, radices, count, 4, 4, gather=True)
        widths = schedule.rounds_for(radices, share, 4, 4, Settings().scratch_bytes).widths
        shards = [math.prod(radices[index + 1 :]) for index in range(len(radices))]
        ring = 2 * (ranks - 1) * share * 4
        return {
            "Bucket": size(4 * count),
            "Ranks at each level": ", ".join(map(str, radices)),
            "Peers of a rank (a ring has 2)": str(len(sent)),
            "Message at each level": ", ".join(size(4 * n * w) for n, w in zip(shards, widths, strict=True)),
            "Message at each level, gathering back": ", ".join(size(4 * n * share) for n in shards),
            "A ring's shard, which NCCL cuts further": size(4 * share),
            "Bytes from a rank": size(sum(sent.values())),
            "Bytes from a rank, ring": size(ring),
            "Bytes out of a node": size(8 * sum(n for peer, n in sent.items() if nodes[peer])),
            "Bytes out of a node, ring": size(ring),
            "Bytes out of a node, one level": size(8 * 2 * (ranks - 8) * share * 4),
        }

    columns = {f"{ranks:,} ranks": column(ranks) for ranks in (16, 512, 4096)}
    rows = ([name, *(cells[name] for cells in columns.values())] for name in columns["16 ranks"])
    return table(["", *columns], rows)


BLOCKS: dict[str, Callable[[], str]] = {
    "features": features,
    "refusals": refusals,
    "traps": traps,
    "variables": variables,
    "kernel-counts": kernel_counts,
    "gpu-runs": gpu_runs,
    "sum-costs": sum_costs,
    "kernel-catalog": kernel_catalog,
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
