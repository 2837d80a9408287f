"""The ranks of the benchmarks of dispatch and combine. One job holds every way, in turns."""

import sys
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from shoal import moe
from torch import Tensor

from bench.moe import recipes
from bench.pytorch.timing import take_turns, write_report

HIDDEN, TOP_K, EXPERTS = 7168, 8, 256
TOKENS = 8, 128, 1024
# A round of the largest cell takes seconds where ranks share cores, or a slow link.
FEW_ROUNDS = 3
Way = Callable[[], tuple[Tensor, Tensor]]


def inputs_of(rank: int, tokens: int) -> tuple[Tensor, Tensor, Tensor]:
    """Every expert is equally likely."""
    generator = torch.Generator().manual_seed(rank)
    ids = torch.rand(tokens, EXPERTS, generator=generator).topk(TOP_K).indices
    weights = torch.rand(tokens, TOP_K, generator=generator)
    return torch.randn(tokens, HIDDEN, generator=generator).bfloat16(), ids, weights


def on_shoal(x: Tensor, ids: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
    rows, _, routing = moe.dispatch(x, ids, EXPERTS)
    return rows, moe.combine(rows, routing, weights)


def check(ways: dict[str, Way], tokens: int) -> int:
    """Compares every way's rows and sums with the definition. Returns the number of rows."""
    rank, ranks = dist.get_rank(), dist.get_world_size()
    xs, ids, weights = zip(*(inputs_of(each, tokens) for each in range(ranks)), strict=True)
    every_x, every_id = torch.cat(xs), torch.cat(ids)
    own = range(rank * EXPERTS // ranks, (rank + 1) * EXPERTS // ranks)
    sources = [(every_id == expert).nonzero()[:, 0] for expert in own]
    total = xs[rank].float() * weights[rank].sum(1, keepdim=True)
    for name, way in ways.items():
        rows, y = way()
        parts = zip(rows.split([len(each) for each in sources]), sources, strict=True)
        has_rows = all(torch.equal(part, every_x[source]) for part, source in parts)
        if not has_rows or not torch.allclose(y.float(), total, rtol=0.02, atol=0):
            raise SystemExit(f"{name} gave a wrong result for {tokens} tokens")
    return sum(map(len, sources))


def measure(names: list[str], rounds: int) -> Any:
    gloo, cells = dist.new_group(backend="gloo"), []
    for tokens in TOKENS:
        x, ids, weights = inputs_of(dist.get_rank(), tokens)
        given, kept = (x, ids, weights, EXPERTS), recipes.KeptBuffers()
        every_way: dict[str, Way] = {
            "shoal": partial(on_shoal, x, ids, weights),
            "usual": partial(recipes.by_all_to_all, *given, recipes.NewTensors()),
            "kept": partial(recipes.by_all_to_all, *given, kept),
            "gloo": partial(recipes.by_all_to_all, *given, kept, gloo),
            "gather": partial(recipes.by_all_gather, *given, kept),
        }
        ways = {name: way for name, way in every_way.items() if name in names}
        written = check(ways, tokens) + tokens
        if "copy" in names:
            source, target = (kept.rows(slot, written, x).fill_(1) for slot in (0, 1))
            ways["copy"] = partial(target.copy_, source)
        is_slow = tokens == TOKENS[-1] and dist.get_world_size() > 2
        samples = take_turns(dict(ways), min(rounds, FEW_ROUNDS) if is_slow else rounds, least=1)
        cells.append((tokens, samples))
    return cells


if __name__ == "__main__":
    with torch.no_grad():
        write_report(partial(measure, sys.argv.pop(1).split(",")))
