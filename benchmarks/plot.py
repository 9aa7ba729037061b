"""Draws docs/performance.png from the tables of docs/performance.md that have a Lead column."""

from collections.abc import Iterator
from itertools import groupby
from pathlib import Path

from matplotlib.figure import Figure

PAGE = Path(__file__).parents[1] / "docs" / "performance.md"
AHEAD, BEHIND = "#2b7a68", "#b5523b"


def leads(page: str) -> Iterator[tuple[str, float]]:
    for is_table, lines in groupby(page.splitlines(), lambda line: line.startswith("|")):
        rows = [[cell.strip() for cell in line.strip("|").split("|")] for line in lines]
        if is_table and "Lead" in rows[0]:
            column = rows[0].index("Lead")
            yield from ((row[0], float(row[column].removesuffix("x"))) for row in rows[2:])


def main() -> None:
    cases, ratios = zip(*leads(PAGE.read_text()), strict=True)
    figure = Figure(figsize=(9, 0.8 + 0.28 * len(cases)), layout="constrained")
    axes = figure.subplots()
    colours = [AHEAD if ratio >= 1 else BEHIND for ratio in ratios]
    bars = axes.barh(cases, [ratio - 1 for ratio in ratios], left=1, color=colours)
    axes.bar_label(bars, [f"{ratio:g}x" for ratio in ratios], padding=4)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set_xscale("log", base=2)
    axes.set_xlim(min(ratios) / 1.6, max(ratios) * 1.6)
    axes.xaxis.set_major_formatter("{x:g}x")
    axes.set_xlabel("Layaway's lead over llama-server; below 1x it loses")
    axes.set_ylim(len(cases) - 0.4, -0.6)
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(PAGE.with_suffix(".png"), dpi=110)


if __name__ == "__main__":
    main()
