"""Shoal beside the MPIs in one host: the grid on any number of cores, and new groups."""

import json
import os
import statistics
import subprocess
from collections.abc import Sequence
from dataclasses import replace

from bench.harness import chart, mpis
from bench.harness.jobs import COLLECTIVES, NEW_GROUP, SIZES, Cell, Contender, measure
from bench.harness.page import BUILD, PAGE, machine, publish
from bench.harness.results import Results, size_text, table, time_text

GRID = [(collective, size) for collective in COLLECTIVES for size in SIZES]
HEAP, OWN, THREADS, YARDSTICK = "Shoal", "Shoal's buffers", "Threads", "Yardstick"
CROWDED_RANKS = 8


def shoal(name: str, ranks: int, *flags: str) -> Contender:
    launcher = [str(BUILD / "bin/shoal"), "run", "-n", str(ranks)]
    return Contender(name, [*launcher, str(BUILD / "bin/grid_shoal"), *flags])


def cores() -> int:
    return len(os.sched_getaffinity(0))


def mpi_rivals(ranks: int, program: str = "grid") -> list[Contender]:
    found = (mpis.with_too_few_cores if ranks > cores() else mpis.with_a_core_each)(ranks, program)
    if not found:
        raise SystemExit("There is no MPI to compare with. `shoal bench` times Shoal alone.")
    return found


def compare(ours: Sequence[Contender], ranks: int, cells: Sequence[Cell], rounds: int) -> Results:
    rivals = mpi_rivals(ranks)
    return Results(measure([*rivals, *ours], ranks, cells, rounds), [each.name for each in rivals])


def grid(rounds: int) -> None:
    ours = [
        shoal(HEAP, 2),
        shoal(OWN, 2, "--allocator"),
        Contender(THREADS, [str(BUILD / "bin/grid_shoal"), "--threads", "2"]),
        Contender(YARDSTICK, [str(BUILD / "bin/grid_yardstick")]),
    ]
    results = compare(ours, 2, GRID, rounds)
    names = [each.name for each in ours]
    all_reduce = GRID[: len(SIZES)]
    means = [
        ["All 30 cells", *(results.mean(name) for name in names)],
        ["all_reduce", *(results.mean(name, all_reduce) for name in names)],
        ["all_reduce, 64 KiB to 16 MiB", *(results.mean(name, all_reduce[2:5]) for name in names)],
        ["Worst cell", *(results.worst(name) for name in names)],
    ]
    summary = [[str(row[0]), *(f"{mean:.2f}x" for mean in row[1:])] for row in means]
    rows = [
        [
            f"{cell[0]} {size_text(cell[1])}",
            results.rival(cell),
            time_text(results.time(cell, results.rival(cell))),
            time_text(results.time(cell, HEAP)),
            f"**{results.ratio(cell, HEAP):.2f}x**",
            results.spread(cell, HEAP),
            *(f"{results.ratio(cell, name):.2f}x" for name in names[1:]),
        ]
        for cell in GRID
    ]
    title = f"Speed over the best MPI in each cell: 2 processes on {machine()}"
    chart.draw_grid(PAGE.parent / "grid.svg", results, [HEAP, OWN], title)
    head = ["Cell", "Best MPI", "Its µs", "Shoal's µs", HEAP, "Quartiles", *names[1:]]
    intro = f"{rounds} rounds on {machine()}, against {', '.join(results.rivals)}."
    publish("grid", [intro, table(["Geometric mean", *names], summary), table(head, rows)])


def ratios(results: Results, name: str = HEAP) -> str:
    """A table of the grid."""
    rows = [
        [collective, *(f"{results.ratio((collective, size), name):.2f}x" for size in SIZES)]
        for collective in COLLECTIVES
    ]
    return table(["", *map(size_text, SIZES)], rows)


def halves(rounds: int) -> None:
    def seconds(kind: str, size: int) -> float:
        arguments = f"bench all_reduce -n 2 -b {size} -e {size} -d {kind} --json"
        report = json.loads(subprocess.check_output([BUILD / "bin/shoal", *arguments.split()]))
        return float(report["results"][0]["out_of_place"]["time_us"])

    kinds, sizes = ("float32", "bfloat16", "float16"), SIZES[1:5]
    runs = {
        size: [[seconds(kind, size) for kind in kinds] for _ in range(rounds)] for size in sizes
    }
    rows = [
        [kind, *(f"{statistics.median(run[0] / run[at] for run in runs[s]):.0%}" for s in sizes)]
        for at, kind in enumerate(kinds[1:], 1)
    ]
    intro = f"{rounds} rounds on {machine()}."
    publish("halves", [intro, table(["", *map(size_text, sizes)], rows)])


def more_cores(rounds: int) -> None:
    paragraphs = []
    for ranks in (each for each in (4, 8, 16) if each <= cores()):
        ours = [shoal(HEAP, ranks), shoal(OWN, ranks, "--allocator")]
        results = compare(ours, ranks, GRID, rounds)
        means = f"**{results.mean(HEAP):.2f}x**, and {results.mean(OWN):.2f}x with Shoal's buffers"
        paragraphs += [f"{ranks} ranks, {rounds} rounds on {machine()}: {means}.", ratios(results)]
    if (threads := min(cores() // 2, 8)) > 1:
        pooled = replace(shoal("pooled", 2), environment={"SHOAL_THREADS": str(threads)})
        results = Results(measure([shoal(HEAP, 2), pooled], 2, GRID, rounds), [HEAP])
        intro = f"2 ranks with `SHOAL_THREADS={threads}`, over the same with one thread."
        paragraphs += [intro, ratios(results, "pooled")]
    publish("more-cores", paragraphs or [f"Not measured: the machine had {machine()}."])


def crowded(rounds: int) -> None:
    allowed = os.sched_getaffinity(0)
    os.sched_setaffinity(0, sorted(allowed)[:2])
    try:
        results = compare([shoal(HEAP, CROWDED_RANKS)], CROWDED_RANKS, GRID, rounds)
        where = machine()
    finally:
        os.sched_setaffinity(0, allowed)
    intro = f"{rounds} rounds on {where}. Geometric mean: **{results.mean(HEAP):.2f}x**."
    publish("crowded", [intro, ratios(results)])


def groups(rounds: int) -> None:
    cell = (NEW_GROUP, 64)
    ways = {"`subgroup`": [], "`split`": ["--split"], "Full start": ["--full-start"]}
    rows = []
    for ranks in (2, CROWDED_RANKS):
        ours = [shoal(name, ranks, *flags) for name, flags in ways.items()]
        results = compare(ours, ranks, [cell], rounds)
        times = [results.time(cell, name) for name in (*ways, results.rival(cell))]
        rows.append([str(ranks), *map(time_text, times), results.rival(cell)])
    head = ["Ranks", *ways, "`MPI_Comm_split`", "Best MPI"]
    publish("groups", [f"In µs. {rounds} rounds on {machine()}.", table(head, rows)])
