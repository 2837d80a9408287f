"""Times and checks calls through torch.distributed, in the ranks of any benchmark that uses it."""

import json
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

SECONDS_PER_SAMPLE = 0.02
Call = Callable[[], object]

# PyTorch is renaming these, and the old names then cost a warning on every call.
all_gather = getattr(dist, "all_gather_single", dist.all_gather_into_tensor)
reduce_scatter = getattr(dist, "reduce_scatter_single", dist.reduce_scatter_tensor)


def sample(call: Call, count: int) -> float:
    """The slowest rank's mean, of calls made back to back."""
    call()
    dist.barrier()
    start = time.perf_counter()
    for _ in range(count):
        call()
    mean = torch.tensor((time.perf_counter() - start) / count, dtype=torch.float64)
    dist.all_reduce(mean, dist.ReduceOp.MAX)
    return float(mean.item())


def take_turns(calls: dict[str, Call], rounds: int, least: int = 2) -> dict[str, list[float]]:
    counts = {name: round(SECONDS_PER_SAMPLE / sample(call, 2)) for name, call in calls.items()}
    samples: dict[str, list[float]] = {name: [] for name in calls}
    for turn in range(rounds):
        for name in list(calls)[:: -1 if turn % 2 else 1]:
            samples[name].append(sample(calls[name], max(least, counts[name])))
    return samples


def checked_call(collective: str, size: int, group: Any, check: bool, device: Any = "cpu") -> Call:
    rank, ranks = dist.get_rank(), dist.get_world_size()
    count = size // 4
    wholes = [(torch.arange(count) % 1000 + 7 * each).float() for each in range(ranks)]
    own, out = wholes[rank].to(device, copy=True), torch.zeros(count, device=device)
    if collective == "all_reduce":
        call, out, expected = partial(dist.all_reduce, own), own, sum(wholes)
    elif collective == "broadcast":
        call, out, expected = partial(dist.broadcast, own, 0), own, wholes[0]
    elif collective == "all_gather":
        call = partial(all_gather, out, own[: count // ranks])
        expected = torch.cat([whole[: count // ranks] for whole in wholes])
    elif collective == "reduce_scatter":
        out, expected = out[: count // ranks], sum(whole.chunk(ranks)[rank] for whole in wholes)
        call = partial(reduce_scatter, out, own)
    else:
        call = partial(dist.all_to_all_single, out, own)
        expected = torch.cat([whole.chunk(ranks)[rank] for whole in wholes])
    call(group=group)
    if check and not torch.equal(out.cpu(), expected):
        raise SystemExit(f"{dist.get_backend(group)} gave a wrong {collective} of {size} bytes")
    # Sums in place would grow to infinity.
    own.zero_()
    return partial(call, group=group)


def write_report(measure: Callable[[int], Any]) -> None:
    """The main function of ranks that `run_ranks` starts. `measure` takes the number of rounds."""
    rounds, report = sys.argv[1:]
    dist.init_process_group("shoal")
    cells = measure(int(rounds))
    if dist.get_rank() == 0:
        Path(report).write_text(json.dumps({"version": torch.__version__, "cells": cells}))
    dist.destroy_process_group()
