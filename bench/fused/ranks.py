"""The ranks that time the bfloat16 fusions beside PyTorch's product and Shoal's collective."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from shoal import fused, ops
from torch import Tensor

from bench.pytorch.timing import SECONDS_PER_SAMPLE, sample, write_report

ROWS = 1, 4, 16, 64, 256, 2048
# Without bfloat16 instructions, PyTorch's product is several times slower in the second layout.
SIDES = {"weight.t()": 1024, "weight": 384}
SECONDS_PER_CELL = 3
Multiply = Callable[[Tensor], Tensor]
Calls = dict[str, Callable[[], Tensor]]

PAIRS: dict[str, Callable[[Multiply, Tensor], Tensor]] = {
    "all_gather_matmul": lambda multiply, left: multiply(ops.all_gather(left)),
    "matmul_reduce_scatter": lambda multiply, left: ops.reduce_scatter(multiply(left)),
    "matmul_all_reduce": lambda multiply, left: ops.all_reduce_(multiply(left)),
}


def calls_of(name: str, layout: str, rows: int) -> Calls:
    """`rows` are those of each rank's product."""
    side, ranks = SIDES[layout], dist.get_world_size()
    if name != "matmul_all_reduce":
        rows = max(rows, ranks)
    torch.manual_seed(dist.get_rank())
    left = torch.randn(rows // ranks if name == "all_gather_matmul" else rows, side).bfloat16()
    weight = (torch.randn(side, side) / side**0.5).bfloat16()
    right = weight if layout == "weight" else weight.t()
    wide = right.float()
    return {
        "fused": partial(getattr(fused, name), left, right),
        "bfloat16": partial(PAIRS[name], lambda x: torch.mm(x, right), left),
        "float32": partial(PAIRS[name], lambda x: torch.mm(x.float(), wide).bfloat16(), left),
    }


def take_turns(calls: Calls, rounds: int) -> dict[str, list[float]]:
    """A slow cell gets fewer rounds. All ranks see the same times, and so agree on how many."""
    first = {way: sample(call, 1) for way, call in calls.items()}
    counts = {way: max(1, round(SECONDS_PER_SAMPLE / time)) for way, time in first.items()}
    per_round = sum(time * (counts[way] + 1) for way, time in first.items())
    samples: dict[str, list[float]] = {way: [] for way in calls}
    for turn in range(min(rounds, max(3, int(SECONDS_PER_CELL / per_round)))):
        for way in list(calls)[:: -1 if turn % 2 else 1]:
            samples[way].append(sample(calls[way], counts[way]))
    return samples


def measure(rounds: int) -> Any:
    cells = []
    for layout in SIDES:
        for rows in ROWS:
            for name in PAIRS:
                calls = calls_of(name, layout, rows)
                if not torch.allclose(calls["fused"](), calls["float32"](), rtol=0.02, atol=0.04):
                    raise SystemExit(f"{name} gave a wrong product of {rows} rows")
                cells.append((name, layout, rows, take_turns(calls, rounds)))
    return cells


if __name__ == "__main__":
    write_report(measure)
