"""Draws the two charts of docs/performance.md."""

from collections.abc import Sequence
from pathlib import Path

from matplotlib import rcParams
from matplotlib.figure import Figure

from bench.harness.jobs import COLLECTIVES, SIZES
from bench.harness.results import Results, size_text

COLOURS = ("#0b6fb8", "#8cc4ea")
LOSS, GREY = "#c8372d", "#e4e4e4"


def new_figure(width: float, height: float) -> Figure:
    # Text stays text and ids are fixed, so that the file is small and changes only with the data.
    rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "shoal", "font.size": 9})
    return Figure((width, height), layout="constrained")


def draw_grid(path: Path, results: Results, names: Sequence[str], title: str) -> None:
    """A panel for each collective, with bars that start at the best MPI's speed."""
    figure = new_figure(11, 3.8)
    panels = figure.subplots(1, len(COLLECTIVES), sharey=True)
    panels[0].set_yscale("log")
    marks = (0.25, 0.5, 1, 1.5, 2, 3, 4, 6, 8, 12, 16)
    for panel, collective in zip(panels, COLLECTIVES, strict=True):
        for i, name in enumerate(names):
            ratios = [results.ratio((collective, size), name) for size in SIZES]
            places = [column + 0.4 * (i - (len(names) - 1) / 2) for column in range(len(SIZES))]
            colours = [COLOURS[i] if ratio >= 1 else LOSS for ratio in ratios]
            panel.bar(places, [ratio - 1 for ratio in ratios], 0.37, 1, color=colours, zorder=2)
        panel.set_title(collective)
        panel.set_xticks(range(len(SIZES)), [size_text(size).replace(" ", "\n") for size in SIZES])
        panel.set_yticks(marks, [f"{mark}x" for mark in marks])
        panel.minorticks_off()
        panel.grid(axis="y", color=GREY)
        panel.axhline(1, color="#333", linewidth=1)
    every = [results.ratio(cell, name) for cell in results.samples for name in names]
    panels[0].set_ylim(min(0.8, min(every) / 1.15), max(every) * 1.15)
    labels = [f"{name}: {results.mean(name):.2f}x on average" for name in names]
    for label, colour in [*zip(labels, COLOURS, strict=False), ("slower than the best MPI", LOSS)]:
        panels[0].plot([], [], "s", color=colour, label=label)
    figure.legend(loc="outside lower center", ncols=3, frameon=False)
    figure.suptitle(title)
    figure.savefig(path, metadata={"Date": None})


def draw_rates(
    path: Path, groups: dict[str, tuple[int, list[float]]], names: Sequence[str]
) -> None:
    """A bar for each name, inside a grey one for the group's limit."""
    figure = new_figure(7, 1.2 * len(groups))
    for row, (title, (limit, rates)) in enumerate(groups.items(), 1):
        panel = figure.add_subplot(len(groups), 1, row, frameon=False, xticks=[])
        limits = panel.barh(names, limit, color=GREY)
        panel.barh(names, rates, color=[COLOURS[name != names[-1]] for name in names])
        panel.bar_label(limits, [f"{rate:.0f} Mbit/s" for rate in rates], padding=6)
        panel.set_title(title, loc="left")
        panel.invert_yaxis()
    figure.savefig(path, metadata={"Date": None})
