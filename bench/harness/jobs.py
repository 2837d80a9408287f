"""Benchmark jobs that stay alive side by side and take turns, so that all meet the same noise."""

import os
import socket
import statistics
import struct
import subprocess
import sys
import tempfile
from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path

# In the order of grid::Collective in grid/driver.hpp.
COLLECTIVES = ("all_reduce", "all_gather", "reduce_scatter", "all_to_all", "broadcast")
NEW_GROUP = "new_group"
OPERATIONS = (*COLLECTIVES, NEW_GROUP)
SIZES = (64, 4 << 10, 64 << 10, 1 << 20, 16 << 20, 64 << 20)
SECONDS_PER_SAMPLE = 0.004
TIMEOUT_SECONDS = 120
# As SampleRequest and Reply in worker.hpp.
REQUEST, REPLY = struct.Struct("qqq"), struct.Struct("dq")

Cell = tuple[str, int]
Samples = dict[Cell, dict[str, list[float]]]


@dataclass(frozen=True)
class Contender:
    """A library and the command that starts its ranks."""

    name: str
    command: Sequence[str]
    environment: dict[str, str] = field(default_factory=dict)
    operations: Sequence[str] = OPERATIONS


class Job:
    """The running ranks of one contender."""

    def __init__(self, contender: Contender, ranks: int, stack: ExitStack) -> None:
        self.name = contender.name
        self._operations = contender.operations
        path = str(Path(stack.enter_context(tempfile.TemporaryDirectory())) / "requests")
        listener = stack.enter_context(socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET))
        listener.settimeout(TIMEOUT_SECONDS)
        listener.bind(path)
        listener.listen(ranks)
        self._process = subprocess.Popen(
            [*contender.command, path],
            env=os.environ | contender.environment,
            stdin=subprocess.DEVNULL,
        )
        stack.callback(self._stop)
        self._connections = [stack.enter_context(listener.accept()[0]) for _ in range(ranks)]
        for connection in self._connections:
            connection.settimeout(TIMEOUT_SECONDS)

    def _stop(self) -> None:
        try:
            self._process.wait(10)
        except subprocess.TimeoutExpired:
            self._process.terminate()

    def sample(self, cell: Cell, calls: int) -> float:
        """The slowest rank's mean time, in seconds."""
        for connection in self._connections:
            connection.send(REQUEST.pack(self._operations.index(cell[0]), cell[1], calls))
        replies = [REPLY.unpack(connection.recv(REPLY.size)) for connection in self._connections]
        if wrong := sum(reply[1] for reply in replies):
            raise RuntimeError(f"{self.name} gave {wrong} wrong elements in {cell}")
        return float(max(reply[0] for reply in replies))


def measure(
    contenders: Sequence[Contender], ranks: int, cells: Iterable[Cell], rounds: int, calls: int = 0
) -> Samples:
    """One sample per contender, cell and round. Within a cell, all make as many calls.

    That number is `calls`, or else what a trial finds to fill a sample.
    """
    samples: Samples = {cell: {each.name: [] for each in contenders} for cell in cells}
    with ExitStack() as stack:
        jobs = [Job(each, ranks, stack) for each in contenders]
        counts = dict.fromkeys(samples, calls)
        for cell in samples if calls == 0 else ():
            trial = 50 if cell[1] <= 64 << 10 else 1
            typical = statistics.median(job.sample(cell, trial) for job in jobs)
            counts[cell] = max(2, min(4000, round(SECONDS_PER_SAMPLE / typical)))
        for turn in range(rounds):
            if sys.stderr.isatty():
                print(f"\r{ranks} ranks: round {turn + 1} of {rounds}\r", end="", file=sys.stderr)
            first = turn % len(jobs)
            for cell, times in samples.items():
                for job in jobs[first:] + jobs[:first]:
                    times[job.name].append(job.sample(cell, counts[cell]))
    return samples
