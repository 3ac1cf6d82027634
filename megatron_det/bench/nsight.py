"""Reading the CSV of `nsys stats --report nvtx_sum --format csv`. Nothing here imports torch."""

import csv
import io
import math
import re
from collections.abc import Iterator, Sequence

from megatron_det.bench.leaderboard import STEP, Costs, add_up, leaderboard
from megatron_det.bench.plan import DEFAULT
from megatron_det.bench.summary import DEFAULT_LIMIT, Ratio, Row
from megatron_det.errors import InputError
from megatron_det.files import read_text

_LIMIT = 512 << 20
_EXPORT = "Write it with `nsys stats --report nvtx_sum --format csv REPORT.nsys-rep`."
_SECONDS = {"ns": 1e-9, "us": 1e-6, "μs": 1e-6, "ms": 1e-3, "s": 1.0}
_TOTAL = re.compile(rf"total time ?\(({'|'.join(_SECONDS)})(?:ec(?:onds?)?)?\)")
# torch's emit_nvtx numbers every call of an op, and can add its shapes.
_CALL_DETAILS = re.compile(r", *(?:seq|op_id|sizes|input_op_ids) *=.*", re.S)
_OUR_LABEL = re.compile(r"\[(\S+) (\S+)\] (.*)", re.S)


def read_ranges(path: str) -> Costs:
    """Each range's total, over all of its calls, threads and processes."""
    text = read_text(path, limit=_LIMIT)
    for delimiter in ",;\t":
        try:
            if costs := add_up(_rows(path, text, delimiter)):
                return costs
        except csv.Error as error:
            raise InputError(f"{path} is not a CSV file ({error}). {_EXPORT}") from None
    raise InputError(
        f'{path} has no rows under "Total Time (ns)", "Instances" and "Range" columns. {_EXPORT}'
    )


def _rows(path: str, text: str, delimiter: str) -> Iterator[tuple[str, str, float, int]]:
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
    for cells in reader:  # nsys writes its progress above the header
        header = [cell.strip().casefold() for cell in cells]
        total = next(filter(None, map(_TOTAL.fullmatch, header)), None)
        if total and "instances" in header and "range" in header:
            break
    else:
        return
    columns = [header.index(name) for name in (total[0], "instances", "range")]
    for cells in reader:
        cells = [cell.strip() for cell in cells]
        if cells and cells[0].startswith(("Processing [", "Generating ", "NOTICE:")):  # the next report
            return
        if not any(cells) or [cell.casefold() for cell in cells] == header:
            continue
        place = f"{path}, line {reader.line_num}"
        if len(cells) <= max(columns) or any(cells[len(header) :]):
            raise InputError(f"{place} has {len(cells)} cells, and the header {len(header)}. {_EXPORT}")
        time, calls, name = (cells[column] for column in columns)
        name = _CALL_DETAILS.sub("", name).removeprefix(":")  # the default domain has no name
        kind = "op" if "::" in name or name.startswith(("NCCL:", "RCCL:")) else "range"
        yield kind, name, _number(time, place) * _SECONDS[total[1]], round(_number(calls, place))


def _number(text: str, place: str) -> float:
    if re.fullmatch(r"(\d+|[1-9]\d{0,2}(,\d{3})+)(\.\d*)?([eE][-+]?\d+)?", text):
        value = float(text.replace(",", ""))
        if math.isfinite(value):
            return value
    raise InputError(f"{place}: {text!r} is not a number such as 1234.5. {_EXPORT}")


def compare_reports(paths: Sequence[str], step_range: str | None, limit: float | None, top: int) -> list[Row]:
    """Default mode's report against the others, or the variants within the one report of a `bench step`.

    The gate looks at the mean time of `step_range`. If that is not named, nor a `limit` given, it may be absent.
    """
    recipes = _by_label(paths[0]) if len(paths) == 1 else {"": _by_file(paths)}
    rows, key = [], ("range", step_range or STEP)
    for recipe, variants in recipes.items():
        default = variants.pop(DEFAULT)
        for name, costs in variants.items():
            base, time = (_mean(each, key) for each in (default, costs))
            ratio = holds = None
            if base and time:
                ratio = Ratio(time / base)
                holds = None if name.endswith("+portable-cpu") else ratio.value <= (limit or DEFAULT_LIMIT)
            elif step_range or limit:
                raise InputError(
                    f"{name if base else paths[0]} has no range named {key[1]!r}, so there is no step time to "
                    "gate. Name the range around a step with --step-range."
                )
            rows.append(Row(recipe, name, time, base, ratio, holds, leaderboard(default, costs, top)))
    return rows


def _mean(costs: Costs, key: tuple[str, str]) -> float | None:
    cost = costs.get(key)
    return cost.seconds / cost.calls if cost and cost.calls else None


def _by_file(paths: Sequence[str]) -> dict[str, Costs]:
    others = {f"./{path}" if path == DEFAULT else path: read_ranges(path) for path in paths[1:]}
    return {DEFAULT: read_ranges(paths[0]), **others}


def _by_label(path: str) -> dict[str, dict[str, Costs]]:
    recipes: dict[str, dict[str, Costs]] = {}
    for (kind, name), cost in read_ranges(path).items():
        if label := _OUR_LABEL.fullmatch(name):
            recipes.setdefault(label[1], {}).setdefault(label[2], {})[kind, label[3]] = cost
    if not recipes or any(DEFAULT not in variants or len(variants) < 2 for variants in recipes.values()):
        raise InputError(
            f"{path} is not the report of a whole `bench step`, so it has nothing to compare with. "
            "Give two files: default mode's, then the deterministic run's."
        )
    return recipes
