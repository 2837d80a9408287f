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
ORDERS = (*COLLECTIVES, NEW_GROUP)
SIZES = (64, 4 << 10, 64 << 10, 1 << 20, 16 << 20, 64 << 20)
SECONDS_PER_SAMPLE = 0.004
PATIENCE_SECONDS = 120

Cell = tuple[str, int]
Samples = dict[Cell, dict[str, list[float]]]


@dataclass(frozen=True)
class Contender:
    """A library and the command that starts its ranks."""

    name: str
    command: Sequence[str]
    environment: dict[str, str] = field(default_factory=dict)
    orders: Sequence[str] = ORDERS


class Job:
    """The running ranks of one contender."""

    def __init__(self, contender: Contender, ranks: int, stack: ExitStack) -> None:
        self.name = contender.name
        self._orders = contender.orders
        path = str(Path(stack.enter_context(tempfile.TemporaryDirectory())) / "orders")
        listener = stack.enter_context(socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET))
        listener.settimeout(PATIENCE_SECONDS)
        listener.bind(path)
        listener.listen(ranks)
        self._process = subprocess.Popen(
            [*contender.command, path],
            env=os.environ | contender.environment,
            stdin=subprocess.DEVNULL,
        )
        stack.callback(self._stop)
        self._lines = [stack.enter_context(listener.accept()[0]) for _ in range(ranks)]
        for line in self._lines:
            line.settimeout(PATIENCE_SECONDS)

    def _stop(self) -> None:
        try:
            self._process.wait(10)
        except subprocess.TimeoutExpired:
            self._process.terminate()

    def sample(self, cell: Cell, calls: int) -> float:
        """The slowest rank's mean time, in seconds."""
        for line in self._lines:
            line.send(struct.pack("qqq", self._orders.index(cell[0]), cell[1], calls))
        replies = [struct.unpack("dq", line.recv(16)) for line in self._lines]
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
