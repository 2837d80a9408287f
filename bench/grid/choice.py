"""The automatic choice of algorithm in one host beside the forced ones, and a fit of its model."""

import json
import math
import os
import statistics
import subprocess
from collections.abc import Iterator, Sequence
from dataclasses import replace

from bench.grid.one_host import CROWDED_RANKS, GRID, cores, shoal
from bench.harness.jobs import Cell, measure
from bench.harness.page import BUILD, machine, publish
from bench.harness.results import Results, size_text, table

PARTS = ("waiting", "moving", "computing")
FORCED = ("mesh one-shot", "mesh two-shot", "mesh star", "ring", "rhd", "nhr")
AUTOMATIC = "automatic"
# The model is linear in its parts, so each time gives one equation in their factors.
Equation = tuple[Sequence[float], float]


def allowed(cell: Cell, ranks: int) -> dict[str, list[float]]:
    """The predicted parts of each algorithm that keeps the bits, by the name that forces it."""
    arguments = f"explain {cell[0]} --ranks {ranks} --bytes {cell[1]} --json".split()
    unfitted = os.environ | {"SHOAL_COSTS": "", "SHOAL_ALGORITHM": ""}
    answer = json.loads(subprocess.check_output([BUILD / "bin/shoal", *arguments], env=unfitted))
    return {
        FORCED[0] if each["algorithm"] == "mesh" else each["algorithm"]: [each[p] for p in PARTS]
        for each in answer["candidates"]
        if not each["excluded"]
    }


def misfit(equations: Sequence[Equation], factors: Sequence[float]) -> Iterator[float]:
    for parts, seconds in equations:
        yield sum(part * factor for part, factor in zip(parts, factors, strict=True)) / seconds - 1


def fit(equations: Sequence[Equation]) -> list[float]:
    """Positive factors with the least squared relative error, by coordinate descent."""
    factors = [1.0] * len(PARTS)
    for _ in range(500):
        for at in range(len(PARTS)):
            slopes = [parts[at] / seconds for parts, seconds in equations]
            pull = sum(a * b for a, b in zip(slopes, misfit(equations, factors), strict=True))
            factors[at] = max(0.05, factors[at] - pull / sum(slope**2 for slope in slopes))
    return factors


def choice(rounds: int) -> None:
    rows = []
    equations: list[Equation] = []
    for ranks in sorted({2, CROWDED_RANKS, *(each for each in (4, 16) if each <= cores())}):
        options = {cell: found for cell in GRID if len(found := allowed(cell, ranks)) > 1}
        ours = [
            replace(shoal(name, ranks), environment={"SHOAL_ALGORITHM": name}) for name in FORCED
        ]
        turns = rounds if ranks <= cores() else min(rounds, 7)
        samples = measure([shoal(AUTOMATIC, ranks), *ours], ranks, options, turns)
        losses = {}
        for cell, parts in options.items():
            results = Results(samples, list(parts))
            losses[cell] = (1 / results.ratio(cell, AUTOMATIC), results.rival(cell))
            if ranks <= cores():
                equations += [(parts[name], results.time(cell, name)) for name in parts]
        worst = max(losses, key=losses.__getitem__)
        mean = statistics.geometric_mean(loss for loss, _ in losses.values())
        within = sum(loss <= 1.1 for loss, _ in losses.values())
        where = f"{worst[0]} {size_text(worst[1])}, against {losses[worst][1]}"
        figures = [f"{mean:.2f}", f"{within} of {len(losses)}", f"**{losses[worst][0]:.2f}**"]
        rows.append([str(ranks), str(turns), *figures, where])
    factors = fit(equations)
    setting = ",".join(f"{part}={factor:.2f}" for part, factor in zip(PARTS, factors, strict=True))
    before, after = (
        math.hypot(*misfit(equations, each)) / math.sqrt(len(equations))
        for each in ([1] * len(PARTS), factors)
    )
    head = ["Ranks", "Rounds", "Geometric mean", "Cells within 10%", "Worst", "In"]
    fitted = (
        f"`SHOAL_COSTS={setting}` takes the model's RMS error from {before:.0%} to {after:.0%}."
    )
    publish("choice", [f"On {machine()}.", table(head, rows), fitted])
