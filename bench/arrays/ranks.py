"""The grid on NumPy arrays, through Shoal or mpi4py, timed as grid/driver.hpp times it."""

import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from importlib import import_module
from typing import Any

from bench.harness.jobs import COLLECTIVES, SIZES
from bench.harness.worker import serve

# mpi4py's names for the same calls.
MPI_NAMES = {
    "all_reduce": "Allreduce",
    "all_gather": "Allgather",
    "reduce_scatter": "Reduce_scatter_block",
    "all_to_all": "Alltoall",
    "broadcast": "Bcast",
    "barrier": "Barrier",
}
np: Any = import_module("numpy")


@dataclass(frozen=True)
class Library:
    """A communicator, whose methods are called with no wrapper around them."""

    rank: int
    size: int
    calls: dict[str, Callable[..., object]]


def start(name: str) -> Library:
    if name == "shoal":
        world = import_module("shoal").init()
        return Library(world.rank, world.size, {each: getattr(world, each) for each in MPI_NAMES})
    # The cheapest level, so that no MPI pays for locks.
    import_module("mpi4py").rc.thread_level = "single"
    world = import_module("mpi4py.MPI").COMM_WORLD
    calls = {each: getattr(world, method) for each, method in MPI_NAMES.items()}
    return Library(world.rank, world.size, calls)


def expected(collective: str, library: Library, base: Any) -> Any:
    """Rank r's input is `base + 7 * r`."""
    ranks = range(library.size)
    parts = np.split(base, library.size)
    if collective == "broadcast":
        return base
    if collective in ("all_gather", "all_to_all"):
        part = parts[0 if collective == "all_gather" else library.rank]
        return np.concatenate([part + 7 * rank for rank in ranks])
    summed = base if collective == "all_reduce" else parts[library.rank]
    return summed * library.size + 7 * sum(ranks)


def sample(
    library: Library, arrays: list[Any], operation: int, size: int, calls: int
) -> tuple[float, int]:
    collective = COLLECTIVES[operation]
    base, data, out = (each[: size // 4] for each in arrays)
    part = len(base) // library.size
    data = data[:part] if collective == "all_gather" else data
    out = out[:part] if collective == "reduce_scatter" else out
    fresh, second = data, out
    if collective == "broadcast":
        fresh, data, second = out if library.rank == 0 else out[:0], out, 0
    source = base[: len(fresh)]

    call, barrier, clock = library.calls[collective], library.calls["barrier"], time.perf_counter
    spent = 0.0
    for number in reversed(range(calls + 1 + calls // 8)):
        np.add(source, 7 * library.rank + number, out=fresh)
        barrier()
        began = clock()
        call(data, second)
        ended = clock()
        spent += ended - began if number < calls else 0
    # No rank's check may take a core from a rank that is still being timed.
    barrier()
    return spent / calls, int(np.count_nonzero(out != expected(collective, library, base)))


def aligned(count: int) -> Any:
    """To 64 bytes, so that no library's arrays lie better by chance."""
    room = np.zeros(count + 16, np.float32)
    return room[-room.ctypes.data % 64 // 4 :][:count]


def main() -> None:
    library = start(sys.argv.pop(1))
    count = max(SIZES) // 4
    arrays = [aligned(count) for _ in range(3)]
    # Small integers, so that sums are exact in any order.
    arrays[0][:] = np.arange(count, dtype=np.int32) % 65536
    serve(partial(sample, library, arrays))


if __name__ == "__main__":
    main()
