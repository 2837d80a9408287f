"""The ranks of the PyTorch benchmark. One job holds every backend, and they take turns."""

import sys
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
import torch.testing._internal.distributed.fake_pg

from bench.harness.jobs import COLLECTIVES, NEW_GROUP, SIZES
from bench.harness.page import ROOT
from bench.pytorch.report import FUNCTIONAL
from bench.pytorch.timing import Call, checked_call, sample, take_turns, write_report

sys.path.append(str(ROOT / "examples/pytorch"))
import ddp

SMALL_SIZES = [size for size in SIZES if size <= 4 << 10]


def new_groups(rounds: int) -> dict[str, list[float]]:
    """A new group and its first all-reduce. Destroying it is not timed."""
    made, data = [], torch.zeros(16)

    def call(backend: str) -> None:
        made.append(dist.new_group(backend=backend))
        dist.all_reduce(data, group=made[-1])

    samples: dict[str, list[float]] = {"shoal": [], "gloo": []}
    for _ in range(rounds):
        for backend, times in samples.items():
            times.append(sample(partial(call, backend), 10))
            while made:
                dist.destroy_process_group(made.pop())
    return samples


def functional_all_reduce(size: int, group: Any, check: bool) -> Call:
    """The form that DTensor uses, which returns a new tensor, and the wait for it."""
    wholes = [(torch.arange(size // 4) + 7 * each).float() for each in range(dist.get_world_size())]
    own = wholes[dist.get_rank()]

    def call() -> Any:
        return functional.all_reduce(own, "sum", group).wait()

    if check and not torch.equal(call(), sum(wholes)):
        raise SystemExit(f"{dist.get_backend(group)} gave a wrong {FUNCTIONAL} of {size} bytes")
    return call


def measure(rounds: int) -> Any:
    real = {backend: dist.new_group(backend=backend) for backend in ("shoal", "gloo")}
    with_fake = real | {"fake": dist.new_group(backend="fake")}
    cells = []
    for collective in COLLECTIVES:
        for size in SIZES:
            groups = with_fake if size in SMALL_SIZES else real
            calls = {n: checked_call(collective, size, g, n in real) for n, g in groups.items()}
            cells.append((collective, size, take_turns(calls, rounds)))
    for size in SMALL_SIZES:
        calls = {n: functional_all_reduce(size, g, n in real) for n, g in with_fake.items()}
        cells.append((FUNCTIONAL, size, take_turns(calls, rounds)))

    steps: dict[str, Call] = {name: ddp.Trainer(group).step for name, group in real.items()}
    cells.append(("ddp", 0, take_turns(steps, rounds, least=5)))
    cells.append((NEW_GROUP, 64, new_groups(rounds)))
    return cells


if __name__ == "__main__":
    write_report(measure)
