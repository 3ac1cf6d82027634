"""Fill the generated blocks of the docs from the tables in the code.

A block lies between `<!-- generated: NAME -->` and `<!-- end generated -->`, and `BLOCKS` has its renderer.
"""

import argparse
import re
import sys
import textwrap
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

from megatron_det.files import read_text, write_atomically
from megatron_det.guarantee import Guarantee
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


BLOCKS: dict[str, Callable[[], str]] = {
    "features": features,
    "refusals": refusals,
    "variables": variables,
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
