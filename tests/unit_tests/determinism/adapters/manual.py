"""The commands that the manual gives for each trainer."""

import re
from pathlib import Path

PAGE = Path(__file__).parents[4] / "docs/adopting.md"


def recipe(trainer):
    (line,) = re.findall(rf"^.* run (?:-m )?{trainer}[./].*\$ARGS.*", PAGE.read_text(), re.M)
    return line
