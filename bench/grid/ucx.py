"""Shoal beside Open MPI, both on the same UCX library and the same transport of it."""

import tempfile
from dataclasses import replace
from pathlib import Path

from bench.grid.one_host import HEAP, shoal
from bench.harness import mpis
from bench.harness.jobs import COLLECTIVES, SIZES, Cell, measure
from bench.harness.page import machine, publish
from bench.harness.results import Results, size_text, table, time_text

LARGE = [size for size in SIZES if size >= 1 << 20]
CELLS = [(collective, size) for collective in COLLECTIVES for size in LARGE]
TRANSPORTS = {"TCP": "tcp,self", "Shared memory": "sm,self"}
RIVAL = "Open MPI"
# More would take minutes, since Open MPI's large calls over TCP are slow.
MOST_ROUNDS = 9


def link_ucx(prefix: Path, folder: Path) -> None:
    """Lets Shoal load this installation's UCX, and none of its other libraries."""
    for name in ("libucp.so.0", "libuct.so.0", "libucs.so.0", "libucm.so.0", "ucx"):
        (folder / name).symlink_to((prefix / "lib" / name).resolve(strict=True))


def compare(mpi: mpis.Mpi, library: str, transports: str, rounds: int) -> Results:
    both = {"UCX_TLS": transports, "UCX_NET_DEVICES": "lo"}
    rival = mpi.contender(RIVAL, 2, f"--bind-to core {mpis.UCX}")
    contenders = [
        replace(rival, environment=rival.environment | both),
        replace(
            shoal(HEAP, 2),
            environment=both | {"SHOAL_TRANSPORT": "ucx", "LD_LIBRARY_PATH": library},
        ),
    ]
    return Results(measure(contenders, 2, CELLS, rounds), [RIVAL])


def beside_open_mpi(rounds: int) -> None:
    if not (mpi := mpis.find("openmpi", "grid")):
        return
    rounds = min(rounds, MOST_ROUNDS)
    version = next((mpi.prefix / "conda-meta").glob("ucx-[0-9]*")).name.split("-")[1]
    paragraphs = [f"{rounds} rounds on {machine()}, with UCX {version}."]
    with tempfile.TemporaryDirectory() as library:
        link_ucx(mpi.prefix, Path(library))
        for name, transports in TRANSPORTS.items():
            results = compare(mpi, library, transports, rounds)
            rows = [
                [collective, *(cell_text(results, (collective, size)) for size in LARGE)]
                for collective in COLLECTIVES
            ]
            paragraphs.append(table([name, *map(size_text, LARGE)], rows))
    publish("ucx", paragraphs)


def cell_text(results: Results, cell: Cell) -> str:
    return f"**{results.ratio(cell, HEAP):.2f}x** ({time_text(results.time(cell, HEAP))} µs)"
