"""Finds the MPIs to compare with, and builds a driver for each."""

import os
import shutil
import subprocess
import sys
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from bench.harness.jobs import Contender
from bench.harness.page import BUILD, ROOT

HOME = Path(os.environ.get("SHOAL_PEERS", Path.home() / ".cache/shoal/peers"))
PACKAGES = {"openmpi": ["openmpi", "ucx", "ucc"], "mpich": ["mpich"]}
ENVIRONMENT = {
    "UCX_TLS": "sm,self",
    "OMPI_ALLOW_RUN_AS_ROOT": "1",
    "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
}
OB1 = "--mca pml ob1 --mca btl self,sm"
UCX = "--mca pml ucx --mca pml_ucx_tls any --mca pml_ucx_devices any"
UCC = "--mca coll_ucc_enable 1 --mca coll_ucc_priority 100"


@dataclass(frozen=True)
class Mpi:
    """One installation, and the driver built against it."""

    prefix: Path
    driver: Path

    def contender(self, name: str, ranks: int, flags: str) -> Contender:
        launcher = str(self.prefix / "bin/mpirun")
        command = [launcher, "-n", str(ranks), *flags.split(), str(self.driver)]
        return Contender(name, command, ENVIRONMENT)


@cache
def find(name: str, program: str) -> Mpi | None:
    """Builds bench/`program`/mpi.cpp, after installing the MPI with micromamba if it is missing."""
    prefix = HOME / name
    if not (prefix / "bin/mpirun").exists():
        command = ["micromamba", "create", "-qy", "-p", str(prefix), "-c", "conda-forge"]
        command += PACKAGES[name]
        if not shutil.which("micromamba"):
            print(f"Skipping {name}. To get it: {' '.join(command)}", file=sys.stderr)
            return None
        print(f"Installing {name} into {prefix}", file=sys.stderr)
        subprocess.run(command, check=True)
    driver = BUILD / f"bin/{program}_{name}"
    source = ROOT / "bench" / program / "mpi.cpp"
    flags = f"-std=c++20 -O3 -I{prefix}/include -L{prefix}/lib -Wl,-rpath,{prefix}/lib -lmpi"
    if program != "grid":  # The others borrow Shoal's kernels.
        flags += f" -I{ROOT}/include -L{BUILD}/lib -Wl,-rpath,{BUILD}/lib -lshoal"
    subprocess.run(["c++", str(source), "-o", str(driver), *flags.split()], check=True)
    return Mpi(prefix, driver)


def with_a_core_each(ranks: int, program: str) -> list[Contender]:
    found = []
    if mpi := find("openmpi", program):
        found.append(mpi.contender("Open MPI", ranks, f"--bind-to core {OB1}"))
        found.append(mpi.contender("Open MPI + UCX", ranks, f"--bind-to core {UCX}"))
        found.append(mpi.contender("UCC", ranks, f"--bind-to core {UCX} {UCC}"))
    if mpi := find("mpich", program):
        found.append(mpi.contender("MPICH", ranks, "-bind-to core"))
    return found


def with_too_few_cores(ranks: int, program: str) -> list[Contender]:
    """Only Open MPI can yield. The others spin through whole time slices."""
    flags = f"--oversubscribe --bind-to none --mca mpi_yield_when_idle 1 {OB1}"
    return [mpi.contender("Open MPI", ranks, flags)] if (mpi := find("openmpi", program)) else []


def on_tcp(ranks: int) -> list[Contender]:
    flags = "--bind-to core --mca pml ob1 --mca btl self,tcp --mca btl_tcp_if_include lo"
    return [mpi.contender("Open MPI", ranks, flags)] if (mpi := find("openmpi", "grid")) else []


def on_two_hosts(first: str, second: str) -> list[Contender]:
    """Two ranks in each of two network namespaces, with too few cores."""
    if not (mpi := find("openmpi", "grid")):
        return []
    agent = Path(__file__).parent / "enter_host.sh"
    flags = (
        f"--host 10.77.0.1:2,10.77.0.2:2 --prtemca plm_ssh_agent {agent} "
        "--oversubscribe --bind-to none --mca mpi_yield_when_idle 1 "
        "--mca pml ob1 --mca btl self,sm,tcp --mca btl_tcp_if_include net0"
    )
    command = ["ip", "netns", "exec", first, *mpi.contender("Open MPI", 4, flags).command]
    return [Contender("Open MPI", command, ENVIRONMENT | {"SECOND_HOST": second})]
