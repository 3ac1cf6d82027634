"""Plain output that survives a batch log, `grep` and an install with `--no-deps`."""

import argparse
import json
from collections.abc import Iterable, Sequence
from typing import Any

RAW = argparse.RawDescriptionHelpFormatter


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    cells = [list(header), *([str(cell) for cell in row] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for row in cells:
        print("  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip())


def parser_for(command: str, description: str, epilog: str, **options: Any) -> argparse.ArgumentParser:
    """For a command that has a report. One with a `usage` passes flags on, and so takes no abbreviation."""
    options = {"allow_abbrev": "usage" not in options, "formatter_class": RAW, **options}
    parser = argparse.ArgumentParser(
        f"megatron-det {command}", description=description, epilog=epilog, **options
    )
    parser.add_argument("--json", action="store_true", help="print the report as JSON")
    return parser


def print_report(report: Any, as_json: bool) -> None:
    print_json(report.to_json()) if as_json else print(report)


def print_json(report: object) -> None:
    print(json.dumps(report, indent=2))
