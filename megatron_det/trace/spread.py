"""A map of modules by steps, which shows a difference spreading."""

import dataclasses
from collections.abc import Iterable, Sequence

import numpy as np

from megatron_det.trace.format import Kind
from megatron_det.trace.matching import Columns, Match


@dataclasses.dataclass(frozen=True)
class Spread:
    modules: list[str]
    """Each row's name, in execution order. A row includes the modules inside it that have no row."""
    steps: list[tuple[int, int]]
    """Each column's first and last step."""
    compared: list[list[int]]
    differing: list[list[int]]
    origin_cell: tuple[int, int] | None


def measure(
    matches: Iterable[Match],
    steps: Sequence[int],
    columns: Columns,
    origin: tuple[str, int] | None,
    max_rows: int,
    max_columns: int,
) -> Spread:
    """`origin` is its module and step."""
    labels = [label for label in columns.labels if label.kind < Kind.COLLECTIVE_INPUT]
    labels.sort(key=lambda label: (label.kind != Kind.CALL, label.stage))
    names, row_of = _rows(list(dict.fromkeys(label.module for label in labels)), max_rows)
    rows = np.array([row_of.get(label.module, 0) for label in columns.labels], int)
    width = max(-(-len(steps) // max_columns), 1)
    spans = [(part[0], part[-1]) for part in (steps[i : i + width] for i in range(0, len(steps), width))]
    column_of = {step: index // width for index, step in enumerate(steps)}

    compared, differing = np.zeros((2, len(names), len(spans)), int)
    for found in matches:
        a, b = found.a, found.b
        for counts, side, marked in (
            (compared, b, b.compared & ((columns.kind[b.label] != Kind.CALL) | b.differs)),
            (differing, b, b.differs),
            (compared, a, a.differs),
            (differing, a, a.differs),
        ):
            numbers = side.label[marked & ~columns.is_collective[side.label]]
            counts[:, column_of[found.step]] += np.bincount(rows[numbers], minlength=len(names))
    cell = (row_of[origin[0]], column_of[origin[1]]) if origin and origin[0] in row_of else None
    return Spread(names, spans, compared.tolist(), differing.tolist(), cell)


def _rows(modules: list[str], limit: int) -> tuple[list[str], dict[str, int]]:
    """Merge modules into their parents until they fit. Rather than lose most rows, merge neighbours."""

    def cut(depth: int) -> dict[str, str]:
        return {module: ".".join(module.split(".")[:depth]) for module in modules}

    depth = max((module.count(".") + 1 for module in modules), default=1)
    while (
        depth > 1 and len(set(cut(depth).values())) > limit and len(set(cut(depth - 1).values())) * 8 >= limit
    ):
        depth -= 1
    parents = cut(depth)
    names = list(dict.fromkeys(parents.values()))
    height = max(-(-len(names) // limit), 1)
    row_of = {name: index // height for index, name in enumerate(names)}
    groups = (names[i : i + height] for i in range(0, len(names), height))
    titles = [
        group[0] if len(group) == 1 else f"{group[0] or 'the model'} to {group[-1]}" for group in groups
    ]
    return titles, {module: row_of[parent] for module, parent in parents.items()}
