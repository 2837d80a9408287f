"""PyTorch's interface to expert parallelism, `torch.distributed._token_switch`, on Shoal."""

from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import _token_switch as base

from shoal.moe import Routing, _gradients, combine, dispatch, route
from shoal.moe._agreement import backend_for, refuse
from shoal.moe._checks import check_choices
from shoal.moe._routing import experts_of

# An id that chooses no expert, and in the outputs one that is not this rank's.
_NO_EXPERT = -1


class _Handle(NamedTuple):
    routing: Routing
    local_ids: Tensor | None  # For each row of the flat layout.


class TokenSwitchShoal(base.TokenSwitch):  # type: ignore[misc]
    """It takes the arguments of `TokenSwitchNCCL`, but needs no limits for its buffers.

    In the layout "flat", a rank gets one row for each token that chose any of its experts, by
    source rank and then token. The row's ids are local, and those of other ranks' experts are -1,
    with a weight of 0. In "expert_major" the rows are `shoal.moe.dispatch`'s, each with one weight.
    """

    def __init__(
        self,
        process_group: dist.ProcessGroup | None,
        num_experts: int,
        max_dispatch_tokens_per_rank: int | None = None,
        max_recv_tokens_per_rank: int | None = None,
        max_token_bytes: int | None = None,
    ) -> None:
        self._backend = backend_for("TokenSwitchShoal", process_group)
        self._group, self._num_experts = process_group, num_experts
        self._limit = max_recv_tokens_per_rank
        self._most_rows = 0
        ranks = self._backend.size()
        self._ends = torch.tensor([experts_of(r, ranks, num_experts).stop for r in range(ranks)])

    @property
    def max_recv_tokens_per_rank(self) -> int:
        """The limit if one was given, and at least the rows of every routing so far."""
        return max(self._limit or 0, self._most_rows)

    # The gradient of the base class's combine sizes its buffers by this.
    _max_recv_tokens_per_rank = max_recv_tokens_per_rank

    def create_routing(
        self,
        topk_idx: Tensor,
        per_expert_token_counts: Tensor | None = None,
        *,
        layout: str = "flat",
    ) -> base.Routing:
        with torch.no_grad():
            try:
                check_choices("create_routing", topk_idx, None)
                if layout not in ("flat", "expert_major"):
                    raise ValueError(f'layout is {layout!r}, not "flat" or "expert_major".')
            except Exception:
                refuse("route", self._backend, None)
                raise
            by_expert = route(topk_idx, self._num_experts, self._group, mask=topk_idx != _NO_EXPERT)
            is_flat = layout == "flat"
            handle = self._by_rank(topk_idx, by_expert) if is_flat else _Handle(by_expert, None)
            if per_expert_token_counts is not None:
                per_expert_token_counts[: len(by_expert.counts)] = by_expert.counts
        self._most_rows = max(self._most_rows, handle.routing.num_rows)
        named = {"layout": layout} if hasattr(base.Routing, "layout") else {}
        return base.Routing(handle=handle, topk_idx=topk_idx, **named)

    def _by_rank(self, ids: Tensor, by_expert: Routing) -> _Handle:
        """Routes as if each rank had one expert, which a token chooses at most once."""
        ends = self._ends.to(ids.device)
        ranks = torch.bucketize(ids.contiguous(), ends, right=True).where(ids >= 0, _NO_EXPERT)
        is_repeat = (ranks[..., :, None] == ranks[..., None, :]).tril(-1).any(-1)
        routing = route(ranks, len(ends), self._group, mask=(ids >= 0) & ~is_repeat)
        # Each row of the other routing is one id of a token here, so the ids need not travel.
        rows, choices = routing.origins, by_expert.origins
        keys = [(each[:, 0] << 32) + each[:, 1] for each in (rows, choices)]
        local = torch.repeat_interleave(by_expert.counts)
        local_ids = local.new_full((len(rows), ids.size(-1)), _NO_EXPERT)
        local_ids[torch.searchsorted(*keys), choices[:, 2]] = local
        return _Handle(routing, local_ids)

    def _alloc_dispatch_outputs(
        self,
        routing: base.Routing,
        tokens: Tensor,
        topk_weights: Tensor,
        max_recv_tokens: int,
        H: int,
        K: int,
    ) -> tuple[Tensor, Tensor, Tensor | None]:
        rows = tokens.new_zeros(max_recv_tokens, H)
        if routing.handle.local_ids is None:
            return rows, topk_weights.new_zeros(max_recv_tokens), None
        ids = tokens.new_zeros(max_recv_tokens, K, dtype=torch.int64)
        return rows, topk_weights.new_zeros(max_recv_tokens, K), ids

    def _dispatch(
        self,
        routing: base.Routing,
        tokens: Tensor,
        topk_weights: Tensor,
        out_tokens: Tensor,
        out_topk_weights: Tensor | None,
        out_topk_idx: Tensor | None,
    ) -> None:
        own, local_ids = routing.handle
        with torch.no_grad():
            dispatch(tokens, own, out=out_tokens)
            weights, _, _ = dispatch(topk_weights.float(), own)
            if local_ids is None:
                weights = weights.gather(1, own.origins[:, 2:])
            else:
                weights = weights.where(local_ids != _NO_EXPERT, 0)
            if out_topk_weights is not None:
                # A PyTorch that knows only the flat layout makes room for all of a row's weights.
                is_vector = out_topk_weights.dim() == 1
                out_topk_weights[: len(weights)] = weights[:, 0] if is_vector else weights
            if out_topk_idx is not None and local_ids is not None:
                out_topk_idx[: len(local_ids)] = local_ids

    def _combine(self, routing: base.Routing, expert_tokens: Tensor, out_tokens: Tensor) -> None:
        own = routing.handle.routing
        with torch.no_grad():
            combine(expert_tokens[: own.num_rows], own, out=out_tokens)

    def _dispatch_backward(
        self,
        routing: base.Routing,
        grad_expert_tokens: Tensor,
        grad_recv_topk_weights: Tensor,
        out_tokens: Tensor,
    ) -> Tensor:
        """Writes the tokens' gradient and returns the weights', in a PyTorch that asks for both."""
        self._combine(routing, grad_expert_tokens, out_tokens)
        own, local_ids = routing.handle
        grad = grad_recv_topk_weights[: own.num_rows].float()
        with torch.no_grad():
            if local_ids is None:
                total = _gradients.return_to_choices(grad, own, 1, [])
            else:
                total = combine(grad.where(local_ids != _NO_EXPERT, 0), own)
        return total.to(grad_recv_topk_weights.dtype)
