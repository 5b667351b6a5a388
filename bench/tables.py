"""Measurements, the ratios between them, and their text."""

import statistics
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

OURS, COPY = "ours", "copy"
SCALES = {"ms": 1e3, "µs": 1e6, "MB": 1e-6}  # from seconds and bytes
LARGE_BYTES = 50e6


class Ratio(NamedTuple):
    """The least of the columns `above`, over the column `below`."""

    label: str
    above: Sequence[str]
    below: str = OURS
    is_gain: bool = True  # whether more is better
    least_bytes: float = 0  # rows with smaller tensors stay out of the summary


@dataclass
class Row:
    label: str
    values: dict[str, float]
    size: int = 0  # of one tensor, in bytes
    wrong: dict[str, float] = field(default_factory=dict)  # peers that missed float64, and how far

    def ratio(self, ratio: Ratio) -> float:
        return min(self.values[name] for name in ratio.above) / self.values[ratio.below]


class Summary(NamedTuple):
    label: str
    mean: float
    worst: float
    worst_row: str


@dataclass
class Table:
    suite: str
    title: str
    rows: list[Row]
    ratios: list[Ratio]
    unit: str = "ms"
    notes: list[str] = field(default_factory=list)

    @staticmethod
    def from_json(data: dict[str, Any]) -> "Table":
        rows, ratios = [Row(**row) for row in data["rows"]], [Ratio(*r) for r in data["ratios"]]
        return Table(data["suite"], data["title"], rows, ratios, data["unit"], data["notes"])

    def summaries(self) -> list[Summary]:
        """Each ratio's geometric mean and worst case."""
        found = []
        for ratio in self.ratios:
            rows = [row for row in self.rows if row.size >= ratio.least_bytes]
            if pairs := [(row.ratio(ratio), row.label) for row in rows]:
                mean = statistics.geometric_mean(value for value, _ in pairs)
                worst = min(pairs) if ratio.is_gain else max(pairs)
                scope = f", from {ratio.least_bytes / 1e6:.0f} MB" if ratio.least_bytes else ""
                found.append(Summary(ratio.label + scope, mean, *worst))
        return found


def figure(value: float, unit: str) -> str:
    value *= SCALES[unit]
    return f"{value:.0f}" if value >= 100 else f"{value:#.3g}" if value >= 0.1 else f"{value:.3f}"


def markdown(lines: Sequence[Sequence[str]], text_columns: int = 1) -> str:
    """A table that is aligned as plain text too. Numbers follow the `text_columns`."""
    widths = [max(3, *map(len, column)) for column in zip(*lines, strict=True)]
    rule = ["-" * (width - 1) + "-:"[k >= text_columns] for k, width in enumerate(widths)]

    def line(cells: Sequence[str]) -> str:
        aligned = (f"{c:{'<>'[k >= text_columns]}{widths[k]}}" for k, c in enumerate(cells))
        return f"| {' | '.join(aligned)} |"

    return "\n".join(map(line, [lines[0], rule, *lines[1:]]))


def format_table(table: Table) -> str:
    columns = list(table.rows[0].values)
    lines = [["", *columns, *(ratio.label for ratio in table.ratios)]]
    notes = list(table.notes)
    for row in table.rows:
        cells = ["!" * (c in row.wrong) + figure(row.values[c], table.unit) for c in columns]
        lines.append([row.label, *cells, *(f"{row.ratio(ratio):.2f}×" for ratio in table.ratios)])
    for column in columns:
        if errors := [row.wrong[column] for row in table.rows if column in row.wrong]:
            notes.append(f"!: {column} missed float64, by up to {max(errors):.0e}; it still counts")
    for s in table.summaries():
        notes.append(
            f"{s.label}: geometric mean {s.mean:.2f}×, worst {s.worst:.2f}× ({s.worst_row})"
        )
    heading = f"### {table.suite}: {table.title} ({table.unit})"
    return "\n".join([heading, "", markdown(lines), "", *(f"- {note}" for note in notes), ""])
