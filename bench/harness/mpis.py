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
PACKAGES = {
    "openmpi": ["openmpi", "ucx", "ucc"],
    "mpich": ["mpich"],
    "intel": ["impi-rt", "impi-devel"],
}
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


def install(name: str, prefix: Path) -> bool:
    """Intel MPI comes from PyPI, which has it only for x86-64, and the others from conda-forge."""
    if name == "intel":
        command = [sys.executable, "-m", "pip", "install", "-q", "--ignore-installed", "--prefix"]
    else:
        command = ["micromamba", "create", "-qy", "-c", "conda-forge", "-p"]
    command += [str(prefix), *PACKAGES[name]]
    print(f"Installing {name} into {prefix}", file=sys.stderr)
    if shutil.which(command[0]) and subprocess.run(command, check=False).returncode == 0:
        return True
    print(f"Skipping {name}. To get it: {' '.join(command)}", file=sys.stderr)
    return False


@cache
def find(name: str, program: str) -> Mpi | None:
    """Builds bench/`program`/mpi.cpp, after installing the MPI if it is missing."""
    prefix = HOME / name
    if not (prefix / "bin/mpirun").exists() and not install(name, prefix):
        return None
    driver = BUILD / f"bin/{program}_{name}"
    source = ROOT / "bench" / program / "mpi.cpp"
    flags = f"-std=c++20 -O3 -I{prefix}/include -L{prefix}/lib -Wl,-rpath,{prefix}/lib -lmpi"
    if program != "grid":  # The others borrow Shoal's kernels.
        flags += f" -I{ROOT}/include -L{BUILD}/lib -Wl,-rpath,{BUILD}/lib -lshoal"
    subprocess.run(["c++", str(source), "-o", str(driver), *flags.split()], check=True)
    return Mpi(prefix, driver)


def intel(mpi: Mpi, ranks: int) -> Contender:
    flags = ["-launcher", "fork", "-localhost", "127.0.0.1", "-n", str(ranks)]
    environment = {
        "PATH": f"{mpi.prefix}/bin:{os.environ['PATH']}",
        "I_MPI_ROOT": str(mpi.prefix),
        "I_MPI_FABRICS": "shm",
        "I_MPI_HYDRA_IFACE": "lo",
        "I_MPI_PIN_PROCESSOR_LIST": ",".join(map(str, sorted(os.sched_getaffinity(0))[:ranks])),
    }
    command = [str(mpi.prefix / "bin/mpiexec"), *flags, str(mpi.driver)]
    return Contender("Intel MPI", command, environment)


def with_a_core_each(ranks: int, program: str) -> list[Contender]:
    found = []
    if mpi := find("openmpi", program):
        found.append(mpi.contender("Open MPI", ranks, f"--bind-to core {OB1}"))
        found.append(mpi.contender("Open MPI + UCX", ranks, f"--bind-to core {UCX}"))
        found.append(mpi.contender("UCC", ranks, f"--bind-to core {UCX} {UCC}"))
    if mpi := find("mpich", program):
        found.append(mpi.contender("MPICH", ranks, "-bind-to core"))
    if mpi := find("intel", program):
        found.append(intel(mpi, ranks))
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
