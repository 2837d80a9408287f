"""The ranks of the PyTorch benchmark. One job holds every backend, and they take turns."""

import argparse
import json
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torch.testing._internal.distributed.fake_pg
from jobs import COLLECTIVES, NEW_GROUP, SIZES

sys.path.append(str(Path(__file__).resolve().parent.parent / "examples/pytorch"))
import ddp
import decode

SECONDS_PER_SAMPLE = 0.02
TOKENS = 32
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


def decoders(groups: dict[str, Any]) -> dict[str, Call]:
    from transformers import AutoModelForCausalLM, AutoTokenizer

    whole = AutoModelForCausalLM.from_pretrained(decode.MODEL)
    prompt = AutoTokenizer.from_pretrained(decode.MODEL).encode("A shoal of fish moves")
    weights, heads = whole.transformer.state_dict(), whole.config.n_head
    calls: dict[str, Call] = {
        name: partial(decode.Gpt2(weights, heads, group).generate, prompt, TOKENS)
        for name, group in groups.items()
    }
    if calls["shoal"]() != calls["gloo"]():
        raise SystemExit("the backends gave different tokens")
    return calls


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rounds", type=int)
    parser.add_argument("report", type=Path)
    arguments = parser.parse_args()
    rounds = arguments.rounds

    dist.init_process_group("shoal")
    real = {backend: dist.new_group(backend=backend) for backend in ("shoal", "gloo")}
    with_fake = real | {"fake": dist.new_group(backend="fake")}
    cells = []
    for collective in COLLECTIVES:
        for size in SIZES:
            groups = with_fake if size <= 4 << 10 else real
            calls = {n: checked_call(collective, size, g, n in real) for n, g in groups.items()}
            cells.append((collective, size, take_turns(calls, rounds)))

    steps: dict[str, Call] = {name: ddp.Trainer(group).step for name, group in real.items()}
    cells.append(("ddp", 0, take_turns(steps, rounds, least=5)))
    cells.append(("decode", TOKENS, take_turns(decoders(real), rounds, least=1)))
    cells.append((NEW_GROUP, 64, new_groups(rounds)))
    if dist.get_rank() == 0:
        arguments.report.write_text(json.dumps({"version": torch.__version__, "cells": cells}))
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
