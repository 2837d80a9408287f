"""The ways to dispatch and combine with PyTorch's own operators and collectives.

Each returns the rows in expert order and their weighted sum, with experts that change nothing.
"""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.functional import embedding_bag

from bench.pytorch.timing import all_gather, reduce_scatter


class NewTensors:
    """Lets PyTorch allocate, as programs do. On a CPU, a large tensor then gets new pages."""

    def rows(self, slot: int, count: int, like: Tensor) -> Tensor:
        return like.new_empty(count, like.size(1))


class KeptBuffers(NewTensors):
    """Reuses a buffer for each slot, which spares a recipe the page faults."""

    def __init__(self) -> None:
        self._buffers: dict[int, Tensor] = {}

    def rows(self, slot: int, count: int, like: Tensor) -> Tensor:
        if slot not in self._buffers or len(self._buffers[slot]) < count:
            self._buffers[slot] = super().rows(slot, count, like)
        return self._buffers[slot][:count]


def _inverse(order: Tensor) -> Tensor:
    return torch.empty_like(order).scatter_(0, order, torch.arange(len(order)))


def by_all_to_all(
    x: Tensor, ids: Tensor, weights: Tensor, experts: int, memory: NewTensors, group: Any = None
) -> tuple[Tensor, Tensor]:
    """The steps of Megatron's and torchtitan's dispatchers."""
    ranks = dist.get_world_size(group)

    def select(rows: Tensor, index: Tensor, slot: int) -> Tensor:
        return torch.index_select(rows, 0, index, out=memory.rows(slot, len(index), x))

    def all_to_all(rows: Tensor, received: list[int], sent: list[int], slot: int) -> Tensor:
        out = memory.rows(slot, sum(received), x)
        dist.all_to_all_single(out, rows, received, sent, group=group)
        return out

    order = ids.flatten().argsort(stable=True)
    counts = torch.bincount(ids.flatten(), minlength=experts)
    arriving = torch.empty_like(counts)
    dist.all_to_all_single(arriving, counts, group=group)
    sent, received = (each.view(ranks, -1).sum(1).tolist() for each in (counts, arriving))
    local_ids = torch.arange(experts // ranks).repeat(ranks).repeat_interleave(arriving)
    by_expert = local_ids.argsort(stable=True)
    rows = select(all_to_all(select(x, order // ids.size(1), 0), received, sent, 1), by_expert, 2)

    returned = all_to_all(select(rows, _inverse(by_expert), 1), sent, received, 0)
    # This unsorts, weighs and sums in one pass, where those dispatchers take two or three.
    places, factors = _inverse(order).view_as(ids), weights.to(x.dtype)
    return rows, embedding_bag(places, returned, mode="sum", per_sample_weights=factors)


def by_all_gather(
    x: Tensor, ids: Tensor, weights: Tensor, experts: int, memory: NewTensors
) -> tuple[Tensor, Tensor]:
    """Every rank gets every token. All ranks need as many, and partial sums are rounded."""
    rank, ranks = dist.get_rank(), dist.get_world_size()
    tokens, top_k = ranks * len(x), ids.size(1)
    every_x, every_id = memory.rows(0, tokens, x), ids.new_empty(tokens, top_k)
    every_weight = weights.new_empty(tokens, top_k)
    for whole, part in ((every_x, x), (every_id, ids), (every_weight, weights)):
        all_gather(whole, part)
    is_local = every_id // (experts // ranks) == rank
    chosen = is_local.flatten().nonzero()[:, 0]
    order = every_id.take(chosen).argsort(stable=True)
    sources = chosen[order] // top_k
    rows = torch.index_select(every_x, 0, sources, out=memory.rows(2, len(sources), x))

    counts, factors = is_local.sum(1), every_weight.take(chosen).to(x.dtype)
    starts = counts.cumsum(0) - counts
    sums = embedding_bag(_inverse(order), rows, starts, mode="sum", per_sample_weights=factors)
    y = memory.rows(1, len(x), x)
    reduce_scatter(y, sums)
    return rows, y
