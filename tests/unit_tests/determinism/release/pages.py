"""The examples of the released pages. As a program, it prints those of a release's tree as JSON."""

import dataclasses
import json
import re
import sys
import textwrap
from pathlib import Path

DATA = Path(__file__).parent / "data"
RELEASES = ("34ea235", "1787275")


@dataclasses.dataclass(frozen=True)
class Example:
    name: str
    page: str
    language: str
    text: str


def examples(*languages):
    """Each once, under the first release that has it."""
    found = {}
    for release in RELEASES:
        for number, (page, language, text) in enumerate(
            json.loads((DATA / release / "pages.json").read_text())
        ):
            found.setdefault(text, Example(f"{release}-{Path(page).stem}-{number}", page, language, text))
    return [example for example in found.values() if not languages or example.language in languages]


def _blocks(tree):
    for page in [*sorted(tree.glob("*.md")), *sorted(tree.glob("docs/*.md"))]:
        for language, text in re.findall(r"^ *```(\w*)\n(.*?)^ *```", page.read_text(), re.S | re.M):
            if language not in ("", "text") or text.startswith("$ "):  # the others show output or a formula
                yield page.relative_to(tree).as_posix(), language, textwrap.dedent(text)


if __name__ == "__main__":
    print("[\n" + ",\n".join(map(json.dumps, _blocks(Path(sys.argv[1])))) + "\n]")
