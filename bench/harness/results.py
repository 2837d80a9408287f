"""Turns samples into ratios and Markdown tables."""

import statistics
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from bench.harness.jobs import Cell, Samples


def size_text(size: int) -> str:
    for shift, unit in ((20, "MiB"), (10, "KiB")):
        if size >= 1 << shift:
            return f"{size >> shift} {unit}"
    return f"{size} B"


def time_text(seconds: float) -> str:
    """In microseconds, to about three digits."""
    micro = seconds * 1e6
    return f"{micro:,.{2 if micro < 10 else 1 if micro < 100 else 0}f}"


def table(head: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [head, ["---"] + ["---:"] * (len(head) - 1), *rows]
    return "\n".join("| " + " | ".join(line) + " |" for line in lines)


@dataclass(frozen=True)
class Results:
    """One interleaved run. In each cell, the rival is the quickest of `rivals`."""

    samples: Samples
    rivals: Sequence[str]

    def time(self, cell: Cell, name: str) -> float:
        return statistics.median(self.samples[cell][name])

    def rival(self, cell: Cell) -> str:
        return min(self.rivals, key=lambda name: self.time(cell, name))

    def ratio(self, cell: Cell, name: str) -> float:
        return self.time(cell, self.rival(cell)) / self.time(cell, name)

    def spread(self, cell: Cell, name: str) -> str:
        """The quartiles of the ratio, taken round by round."""
        times = self.samples[cell]
        ratios = [a / b for a, b in zip(times[self.rival(cell)], times[name], strict=True)]
        low, _, high = statistics.quantiles(ratios, n=4, method="inclusive")
        return f"{low:.2f} to {high:.2f}"

    def mean(self, name: str, cells: Iterable[Cell] | None = None) -> float:
        chosen = self.samples if cells is None else cells
        return statistics.geometric_mean(self.ratio(cell, name) for cell in chosen)

    def worst(self, name: str) -> float:
        return min(self.ratio(cell, name) for cell in self.samples)
