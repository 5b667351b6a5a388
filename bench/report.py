"""Turn the JSON files of `python -m bench --json DIR` into a Markdown table and an SVG chart."""

import argparse
import json
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from bench.tables import Row, Table, figure, markdown

MARKS = (("o", "#1f6fb5"), ("s", "#e08214"), ("^", "#2a9d6f"), ("D", "#7b52ab"))


class Measured(NamedTuple):
    framework: str
    machine: str
    command: str
    table: Table


def read(paths: Sequence[Path]) -> list[Measured]:
    found = []
    for path in paths:
        run = json.loads(path.read_text())
        context = (run["framework"], run["machine"], run["command"])
        found += [Measured(*context, Table.from_json(table)) for table in run["tables"]]
    return sorted(found, key=lambda m: (m.table.suite != "train", m.table.suite, m.framework))


def _results(table: Table) -> list[list[str]]:
    """Ratios are summarised over their rows. A table without any gives each row's values."""
    if table.ratios:
        return [
            [s.label, f"{s.mean:.2f}×", f"{s.worst:.2f}× ({s.worst_row})"]
            for s in table.summaries()
        ]

    def listed(row: Row) -> str:
        return ", ".join(f"{k} {figure(v, table.unit)} {table.unit}" for k, v in row.values.items())

    return [[row.label, listed(row), ""] for row in table.rows]


def summary(measured: Sequence[Measured]) -> str:
    lines = [["Measured", "Framework", "Figure", "Value or geometric mean", "Worst"]]
    for framework, _, _, table in measured:
        for index, cells in enumerate(_results(table)):
            lines.append([*(["", ""] if index else [table.title, framework]), *cells])
    runs = dict.fromkeys(f"- `{m.command}` on {m.machine}" for m in measured)
    key = (
        '"vs" is a peer\'s time over ours, so under 1× is a loss; "best" is the faster peer, shape '
        'by shape. "over" is our figure over the other, so less is better. \\* marks a process '
        "whose heap is retained."
    )
    return "\n".join([markdown(lines, text_columns=5), "", key, "", *runs, ""])


def _panel(axes: Any, labels: Sequence[str], measured: Measured) -> None:
    table = measured.table
    gains = [ratio for ratio in table.ratios if ratio.is_gain]
    for index, (ratio, (marker, colour)) in enumerate(zip(gains, MARKS, strict=False)):
        mean = next(s.mean for s in table.summaries() if s.label == ratio.label)
        name = ratio.label.replace("*", ", heap retained")
        shift = 0.16 * (index - (len(gains) - 1) / 2)
        points = [(row.ratio(ratio), labels.index(row.label) + shift) for row in table.rows]
        style = {"s": 20, "color": colour, "marker": marker, "label": f"{name}: {mean:.2f}×"}
        axes.scatter(*zip(*points, strict=True), **style)
    axes.set_title(f"{measured.framework}\n{table.title}", fontsize=9)
    axes.legend(loc="upper center", bbox_to_anchor=(0.5, 0), borderaxespad=2, frameon=False)


def chart(measured: Sequence[Measured], path: Path) -> None:
    """One panel for each table, one line for each shape. Losses fall in the red band."""
    import matplotlib
    from matplotlib.figure import Figure

    labels = list(dict.fromkeys(row.label for m in measured for row in m.table.rows))
    tables = [m.table for m in measured]
    gains = [row.ratio(r) for t in tables for r in t.ratios if r.is_gain for row in t.rows]
    low, high = min(0.5, min(gains) / 1.2), max(2, max(gains) * 1.2)
    ticks = [2.0**k for k in range(math.ceil(math.log2(low)), math.floor(math.log2(high)) + 1)]
    with matplotlib.rc_context({"font.size": 9, "svg.hashsalt": "bench"}):
        size = (1.2 + 3 * len(measured), 2.2 + 0.3 * len(labels))
        canvas = Figure(size, layout="constrained")
        panels = canvas.subplots(1, len(measured), sharey=True, squeeze=False)[0]
        for axes, each in zip(panels, measured, strict=True):
            axes.axvspan(low, 1, color="#f9dcd9", linewidth=0)
            axes.axvline(1, color="#b2342a", linewidth=1)
            _panel(axes, labels, each)
            axes.set(xscale="log", xlim=(low, high), ylim=(len(labels) - 0.5, -0.5), axisbelow=True)
            axes.set_xticks(ticks, [f"{tick:g}×" for tick in ticks])
            axes.set_yticks(range(len(labels)), labels)
            axes.minorticks_off()
            axes.grid(color="#e4e4e4")
        canvas.suptitle(
            "A peer's time over ours; red is a loss. Keys give geometric means.\n"
            + "; ".join(dict.fromkeys(m.machine for m in measured)),
            fontsize=10,
        )
        canvas.savefig(path, format="svg", metadata={"Date": None, "Creator": None})


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.report", description=__doc__)
    parser.add_argument("folder", type=Path, metavar="DIR", help="the table is printed")
    parser.add_argument("--chart", type=Path, metavar="FILE.svg", help="needs matplotlib")
    parser.add_argument("--suite", default="train", help="the one to chart (default: train)")
    arguments = parser.parse_args(argv)
    measured = read(sorted(arguments.folder.glob("*.json")))
    if not measured:
        parser.error(f"there are no JSON files in {arguments.folder}")
    if arguments.chart:
        chosen = [m for m in measured if m.table.suite == arguments.suite]
        chosen = [m for m in chosen if any(ratio.is_gain for ratio in m.table.ratios)]
        if not chosen:
            parser.error(f"no suite {arguments.suite!r} was measured against peers")
        chart(chosen, arguments.chart)
    print(summary(measured), end="")


if __name__ == "__main__":
    main()
