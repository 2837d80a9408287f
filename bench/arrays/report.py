"""`shoal.init()` beside mpi4py, on NumPy arrays."""

import shutil
import subprocess
import sys
from pathlib import Path

from bench.grid.one_host import GRID
from bench.harness import mpis
from bench.harness.jobs import Contender, measure
from bench.harness.page import ROOT, machine, publish
from bench.harness.results import Results, size_text, table, time_text

PYTHON = [str(ROOT / "dev"), "python"]
DRIVER = ["-m", "bench.arrays.ranks"]
SHOAL = "Shoal"
ONE_THREAD = {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
# For each MPI, its set-ups and their launcher's flags.
SET_UPS = {
    "openmpi": {
        "Open MPI": f"--bind-to core {mpis.OB1}",
        "Open MPI + UCX": f"--bind-to core {mpis.UCX}",
    },
    "mpich": {"MPICH": "-bind-to core"},
}


def printed(python: list[str], code: str) -> str:
    return subprocess.check_output([*python, "-c", code], text=True).strip()


def install(mpi: str, python_version: str) -> Path:
    """An environment with mpi4py on that MPI, and with the Python version that Shoal runs on."""
    prefix = mpis.HOME / f"mpi4py-{mpi}-{python_version}"
    if not (prefix / "bin/mpirun").exists():
        command = ["micromamba", "create", "-qy", "-p", str(prefix), "-c", "conda-forge"]
        command += [f"python={python_version}", "numpy", "mpi4py", mpi, "ucx"]
        if not shutil.which("micromamba"):
            raise SystemExit(f"There is no mpi4py to compare with. To get it: {' '.join(command)}")
        print(f"Installing mpi4py into {prefix}", file=sys.stderr)
        subprocess.run(command, check=True)
    return prefix


def figures(results: Results, rounds: int, versions: str) -> list[str]:
    small = [cell for cell in GRID if cell[1] <= 4 << 10]
    intro = (
        f"{rounds} rounds on {machine()}, with {versions}. The geometric mean of the "
        f"{len(GRID)} cells is **{results.mean(SHOAL):.2f}x**, that of the cells up to 4 KiB "
        f"**{results.mean(SHOAL, small):.2f}x**, and the worst cell {results.worst(SHOAL):.2f}x."
    )
    rows = [
        [
            f"{cell[0]} {size_text(cell[1])}",
            results.rival(cell),
            *(time_text(results.time(cell, name)) for name in (results.rival(cell), SHOAL)),
            f"**{results.ratio(cell, SHOAL):.2f}x**",
            results.spread(cell, SHOAL),
        ]
        for cell in GRID
    ]
    head = ["Cell", "Best MPI", "mpi4py's µs", "Shoal's µs", "Speed", "Quartiles"]
    return [intro, table(head, rows)]


def beside_mpi4py(rounds: int) -> None:
    version = printed(PYTHON, "import sysconfig; print(sysconfig.get_python_version())")
    rivals = []
    for mpi, set_ups in SET_UPS.items():
        programs = install(mpi, version) / "bin"
        python = str(programs / "python")
        for name, flags in set_ups.items():
            launcher = [str(programs / "mpirun"), "-n", "2", *flags.split()]
            command = [*launcher, python, *DRIVER, "mpi4py"]
            rivals.append(Contender(name, command, mpis.ENVIRONMENT | ONE_THREAD))
    launcher = [*PYTHON, "-m", "shoal", "run", "-n", "2"]
    ours = Contender(SHOAL, [*launcher, "python", *DRIVER, "shoal"], ONE_THREAD)
    results = Results(measure([*rivals, ours], 2, GRID, rounds), [each.name for each in rivals])
    mpi4py = printed([python], "import mpi4py; print(mpi4py.__version__)")
    publish("mpi4py", figures(results, rounds, f"Python {version} and mpi4py {mpi4py}"))
