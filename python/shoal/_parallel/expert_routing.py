"""Brings tokens and the experts that they chose together, where those lie along mesh axes."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from shoal import moe
from shoal._parallel.local_experts import LocalExperts
from shoal._tensor import collectives
from shoal._tensor.spec import Spec

_FLAG_BYTES = 8


def can_dispatch(dtype: torch.dtype) -> bool:
    """`shoal.moe` needs Shoal's backend, and floats of at most 32 bits."""
    if dtype == torch.float64:
        return False
    if collectives.current_dry_run.get() or not torch.distributed.is_initialized():
        return True
    return collectives._world_state().set_tag is not None


class Router:
    """Sends tokens to their experts among the ranks along `axes`, which may be none. Experts that
    lie on other ranks are left out, so the result is a partial sum if there are any."""

    def __init__(self, experts: Spec, tokens: Spec, axes: Sequence[int]) -> None:
        self._tokens, self._count = tokens, experts.shape[0]
        self._ranks = tuple(sorted(experts.group(axes)))
        self._position = self._ranks.index(experts.rank)
        held = [
            [each for interval in experts.core.intervals(0, rank) for each in range(*interval)]
            for rank in self._ranks
        ]
        self._held = [len(each) for each in held]
        # `shoal.moe` spreads experts evenly, and a layout need not. So each rank gets equally many
        # slots, and its experts take the first. An id one past the last expert chooses none.
        self._slots_per_rank = max(1, *self._held)
        slots = [-1] * (self._count + 1)
        for position, own in enumerate(held):
            for slot, expert in enumerate(own, position * self._slots_per_rank):
                slots[expert] = slot
        self._slots = torch.tensor(slots, device="cpu")

    def run(self, experts: LocalExperts, x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        if len(self._ranks) == 1 and self._held[0] == self._count:
            return experts(x, ids, weights)
        if x.is_meta:
            return self._estimate(experts, x, weights)
        slots = self._slots.to(ids.device)[ids]
        if len(self._ranks) == 1:
            chosen = tokens, _ = (slots >= 0).nonzero(as_tuple=True)
            rows = experts(x[tokens], slots[chosen][:, None], weights[chosen][:, None])
            return rows.new_zeros(*ids.shape, x.shape[1]).index_put(chosen, rows).sum(1)
        collectives.ensure_groups(self._tokens, x.device)
        group, count = collectives.group_of(self._ranks), self._slots_per_rank * len(self._ranks)
        rows, counts, routing = moe.dispatch(x, slots, count, group, mask=slots >= 0)
        own = torch.repeat_interleave(counts, output_size=len(rows))[:, None]
        return moe.combine(experts(rows, own, rows.new_ones(own.shape)), routing, weights)

    def _estimate(self, experts: LocalExperts, x: Tensor, weights: Tensor) -> Tensor:
        """For meta tensors: the work and the traffic if all experts are equally likely."""
        top_k, count = min(weights.shape[1], self._count), self._count
        tokens = [self._tokens.core.local_shape(rank)[0] for rank in self._ranks]
        # A token crosses to a rank once, however many of its experts live there.
        reached = [1 - math.comb(count - n, top_k) / math.comb(count, top_k) for n in self._held]
        own = self._position
        arriving = (sum(tokens) - tokens[own]) * reached[own]
        returning = tokens[own] * (sum(reached) - reached[own])

        def dispatch(row_bytes: int) -> tuple[str, int]:
            return "dispatch", round(arriving * row_bytes)

        def combine(length: int) -> tuple[str, int]:
            return "combine", round(returning * length * torch.float32.itemsize)

        there, back = dispatch(x.shape[1] * x.itemsize), combine(x.shape[1])
        agree = [("all_reduce", _FLAG_BYTES)] * torch.is_grad_enabled()
        by_weight = [combine(top_k + 1)] * weights.requires_grad
        row_weights = dispatch((top_k + 1) * torch.float32.itemsize)
        shape = round(sum(tokens) * top_k * self._held[own] / count), x.shape[1]
        rows = _Exchange.apply(shape, self._ranks, [*agree, there], [back], x)
        rows = experts(rows, rows.new_empty(len(rows), 1).long(), rows.new_empty(len(rows), 1))
        calls = [*agree, back], [there, *by_weight, row_weights]
        return _Exchange.apply(x.shape, self._ranks, *calls, rows, weights)


class _Exchange(torch.autograd.Function):  # type: ignore[misc]
    """Gives a meta tensor of `shape`, and lists the collectives of each pass in a dry run."""

    @staticmethod
    def forward(ctx: Any, shape: Any, ranks: Any, calls: Any, later: Any, *given: Tensor) -> Tensor:
        ctx.ranks, ctx.calls, ctx.given = ranks, later, [(x.shape, x.dtype) for x in given]
        _record(ranks, calls)
        return given[0].new_empty(shape)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        _record(ctx.ranks, ctx.calls)
        return *[None] * 4, *(gradient.new_empty(shape, dtype=dtype) for shape, dtype in ctx.given)


def _record(ranks: tuple[int, ...], calls: list[tuple[str, int]]) -> None:
    if len(ranks) > 1 and (record := collectives.current_dry_run.get()):
        for name, size in calls:
            record(name, ranks, size)
