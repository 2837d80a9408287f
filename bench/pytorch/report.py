"""Shoal beside Gloo, and beside the backend that does nothing, through torch.distributed."""

import json
import os
import subprocess
import tempfile
from pathlib import Path
from typing import Any

from bench.harness.jobs import COLLECTIVES, NEW_GROUP, Samples
from bench.harness.page import ROOT, machine, publish
from bench.harness.results import Results, size_text, table, time_text

PYTHON = [str(ROOT / "dev"), "python"]
FUNCTIONAL = "functional all_reduce"


def functional_table(samples: Samples) -> str:
    """Sets the functional all-reduce beside the plain one, each against the fake backend's."""
    results, rows = Results(samples, ["fake"]), []
    for size in [size for name, size in samples if name == FUNCTIONAL]:
        for cell in (("all_reduce", size), (FUNCTIONAL, size)):
            times = [time_text(results.time(cell, name)) for name in ("gloo", "shoal", "fake")]
            over_fake = 1 / results.ratio(cell, "shoal")
            rows.append([f"{cell[0]} {size_text(size)}", *times, f"{over_fake:.2f}"])
    return table(["Cell", "Gloo's µs", "Shoal's µs", "Fake's µs", "Time over fake's"], rows)


def figures(version: str, samples: Samples) -> list[str]:
    results, limit = Results(samples, ["gloo"]), Results(samples, ["fake"])
    grid = [cell for cell in samples if cell[0] in COLLECTIVES]
    over_fake = {cell: 1 / limit.ratio(cell, "shoal") for cell in grid if "fake" in samples[cell]}
    rows = [
        [
            f"{cell[0]} {size_text(cell[1])}",
            *(time_text(results.time(cell, name)) for name in ("gloo", "shoal")),
            f"**{results.ratio(cell, 'shoal'):.1f}x**",
            results.spread(cell, "shoal"),
            f"{over_fake[cell]:.2f}" if cell in over_fake else "",
        ]
        for cell in grid
    ]
    cells = {cell[0]: cell for cell in samples}
    jobs = [
        [
            title,
            *(text(results.time(cells[key], name)) for name in ("gloo", "shoal")),
            f"**{results.ratio(cells[key], 'shoal'):.2f}x**",
            results.spread(cells[key], "shoal"),
        ]
        for key, (title, text) in {
            NEW_GROUP: ("`new_group` and its first all-reduce, µs", time_text),
            "ddp": ("A DDP step, ms", lambda seconds: f"{seconds * 1e3:.1f}"),
        }.items()
    ]
    intro = (
        f"{len(samples[grid[0]]['shoal'])} rounds on {machine()}, with PyTorch {version}. "
        f"Over Gloo, the geometric mean of the 30 cells is **{results.mean('shoal', grid):.1f}x** "
        f"and the worst cell {min(results.ratio(cell, 'shoal') for cell in grid):.1f}x. Up to "
        f"4 KiB, a call takes at most **{max(over_fake.values()):.2f}** times the fake backend's."
    )
    head = ["Cell", "Gloo's µs", "Shoal's µs", "Speed", "Quartiles", "Time over fake's"]
    whole_jobs = table(["", "Gloo", "Shoal", "Speed", "Quartiles"], jobs)
    return [intro, whole_jobs, table(head, rows), functional_table(samples)]


def run_ranks(module: str, rounds: int, *options: str) -> Any:
    """Runs the module as a job of two ranks, and returns what its `write_report` wrote."""
    with tempfile.TemporaryDirectory() as folder:
        report = Path(folder) / "report.json"
        job = ["-m", module, str(rounds), str(report)]
        variables = os.environ | {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"}
        launcher = [*PYTHON, "-m", "shoal", "run", *options, "-n", "2"]
        subprocess.run([*launcher, "python", *job], env=variables, check=True)
        return json.loads(report.read_text())


def backends(rounds: int) -> None:
    run = run_ranks("bench.pytorch.ranks", rounds)
    samples = {(name, size): times for name, size, times in run["cells"]}
    publish("pytorch", figures(run["version"], samples))
