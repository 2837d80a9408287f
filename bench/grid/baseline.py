"""This checkout beside an earlier commit, in one run, to show what a change has cost."""

import statistics
import subprocess
from pathlib import Path

from bench.harness.jobs import COLLECTIVES, SIZES, Contender, measure
from bench.harness.page import ROOT
from bench.harness.results import size_text, table

# Where a job's memory happens to lie changes its speed, so each side has several.
JOBS = 4
BENCHMARKS = "grid", "pytorch"


def check_out(commit: str) -> Path:
    name = subprocess.check_output(["git", "rev-parse", "--short", commit], cwd=ROOT, text=True)
    folder = ROOT / "build/baselines" / name.strip()
    if not folder.exists():
        subprocess.run(["git", "clone", "-qn", ROOT, folder], check=True)
        subprocess.run(["git", "checkout", "-q", name.strip()], cwd=folder, check=True)
    return folder


def grid_command(root: Path) -> list[str]:
    build = root / "build/release"
    if root != ROOT:
        subprocess.run(["cmake", "--preset", "release"], cwd=root, check=True, capture_output=True)
        targets = ["--target", "shoal_cli", "grid_shoal"]
        subprocess.run(["cmake", "--build", build, *targets], check=True, capture_output=True)
    return [str(build / "bin/shoal"), "run", "-n", "2", str(build / "bin/grid_shoal")]


def pytorch_command(root: Path) -> list[str]:
    find = "import sys, shoal.pytorch as p; p._adapter(); print(sys.executable, sys.path[1])"
    python, site = subprocess.check_output([root / "dev", "python", "-c", find], text=True).split()
    launcher = ["env", f"PYTHONPATH={site}", "OMP_NUM_THREADS=1", python, "-m", "shoal", "run"]
    return [*launcher, "-n", "2", python, "-m", "bench.grid.pytorch"]


def compare(benchmark: str, commit: str, rounds: int) -> None:
    command_of = grid_command if benchmark == "grid" else pytorch_command
    commands = {"then": command_of(check_out(commit)), "now": command_of(ROOT)}
    jobs = [Contender(f"{side} {job}", commands[side]) for job in range(JOBS) for side in commands]
    # Every job keeps its buffers, and the largest sizes only time the memory bus.
    sizes = SIZES if benchmark == "grid" else SIZES[:-1]
    samples = measure(jobs, 2, [(each, size) for each in COLLECTIVES for size in sizes], rounds)

    def time(cell: tuple[str, int], side: str, chosen: range = range(JOBS)) -> float:
        medians = (statistics.median(samples[cell][f"{side} {job}"]) for job in chosen)
        return statistics.geometric_mean(medians)

    speed = {cell: time(cell, "then") / time(cell, "now") for cell in samples}
    halves = range(JOBS // 2), range(JOBS // 2, JOBS)
    noise = [time(cell, "then", halves[0]) / time(cell, "then", halves[1]) for cell in samples]
    rows = [[each, *(f"{speed[each, size]:.2f}x" for size in sizes)] for each in COLLECTIVES]
    print(table([f"{benchmark}: speed over {commit}", *map(size_text, sizes)], rows))
    print(
        f"Geometric mean: {statistics.geometric_mean(speed.values()):.3f}x. Half of that commit's "
        f"jobs over its other half: {statistics.geometric_mean(noise):.3f}x, with cells from "
        f"{min(noise):.2f}x to {max(noise):.2f}x.\n"
    )
