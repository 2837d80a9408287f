"""The gradients of dispatch and combine, each of which is made of the other.

They are collectives, so all ranks must compute the same ones, whatever their own tensors need. The
ranks therefore agree on that in the forward pass, and every rank then records the same nodes.

A call's `order` is 0 in the forward pass, and one more in each gradient of it. It is the call's
tag, so a gradient never pairs with a forward call of a rank that is ahead.

A gradient that is itself recorded takes every link that could lie behind it. Those that a combine's
gradient makes reach the dispatch's gradient as the gradient of its link.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from shoal.moe._agreement import agree
from shoal.moe._links import add_link, agree_on_links
from shoal.moe._routing import Routing
from shoal.pytorch import _adapter, _has_stand_in

# The flags of a combine: what needs a gradient, and whether there are weights.
_ROWS, _WEIGHTS, _IS_WEIGHTED = 1, 2, 4
# Rows are widened to float32 this many elements at a time, which stay in cache.
_PIECE = 1 << 18


def _anchor() -> Tensor:
    """An input that makes autograd record a node on a rank whose own inputs need no gradient."""
    return torch.empty(0, device="cpu", requires_grad=True)


class _Dispatch(torch.autograd.Function):  # type: ignore[misc]
    """Gives a history to rows that have arrived already."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, anchor: Tensor, routing: Routing, order: int, made: list[Tensor]
    ) -> tuple[Tensor, Tensor]:
        ctx.routing, ctx.order = routing, order
        # A checkpoint recomputes up to the last saved tensor, which must be past this on all ranks.
        ctx.save_for_backward(link := made[0].new_empty(0, dtype=torch.float32))
        return made[0].detach(), link

    @staticmethod
    def backward(ctx: Any, grad: Tensor, later_links: Tensor) -> tuple[Tensor | None, ...]:
        # This starts a checkpoint's recomputation, whose calls the peers may be in already.
        links = [*ctx.saved_tensors, later_links]
        return combine(grad, ctx.routing, ctx.order + 1, links), None, None, None, None


class _Combine(torch.autograd.Function):  # type: ignore[misc]
    """Gives a history to a sum that has arrived already."""

    @staticmethod
    def forward(
        ctx: Any,
        rows: Tensor,
        weights: Tensor | None,
        addend: Tensor | None,
        anchor: Tensor,
        routing: Routing,
        order: int,
        flags: int,
        made: list[Tensor],
        *links: Tensor,
    ) -> Tensor:
        ctx.routing, ctx.order, ctx.flags = routing, order, flags
        kept_rows = rows if flags & _WEIGHTS else None
        ctx.save_for_backward(kept_rows, weights if flags & _ROWS else None, anchor, *links)
        return made[0].detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        rows, weights, _, *links = ctx.saved_tensors
        routing, order, flags = ctx.routing, ctx.order + 1, ctx.flags
        made: list[Tensor] = []
        by_row = dispatch(grad, routing, order, made) if flags & (_ROWS | _WEIGHTS) else None
        by_weight = None
        if by_row is not None and flags & _WEIGHTS:
            by_weight = return_to_choices(_row_dots(by_row, rows), routing, order, links + made)
        if by_row is not None and flags & _ROWS and flags & _IS_WEIGHTED:
            if weights is None:
                weights = grad.new_ones(routing._shape)
            by_row = _scaled_rows(by_row, row_weights(weights, routing, order, made))
        by_link = torch.cat(made) if made else None
        grads = by_row, by_weight, grad, *[None] * 5, *[by_link] * len(links)
        needed = zip(grads, ctx.needs_input_grad, strict=True)
        return tuple(each if is_needed else None for each, is_needed in needed)


def _piece_rows(rows: Tensor) -> int:
    is_in_host_memory = rows.is_cpu or (rows.device.type == "npu" and _has_stand_in())
    return _PIECE // max(1, rows.size(1)) + 1 if is_in_host_memory else max(1, len(rows))


def _row_dots(left: Tensor, right: Tensor) -> Tensor:
    """In float32."""
    pairs = zip(left.split(_piece_rows(left)), right.split(_piece_rows(left)), strict=True)
    return torch.cat([(a.float() * b.float()).sum(1) for a, b in pairs])


def _scaled_rows(rows: Tensor, factors: Tensor) -> Tensor:
    """Each row times its float32 factor, rounded once. It may overwrite `rows`."""
    if torch.is_grad_enabled():
        return (rows * factors[:, None]).to(rows.dtype)
    length = _piece_rows(rows)
    for piece, its_factors in zip(rows.split(length), factors[:, None].split(length), strict=True):
        piece.mul_(its_factors)
    return rows


def row_weights(weights: Tensor, routing: Routing, order: int, made: list[Tensor]) -> Tensor:
    """Sends each row its own weight, in float32. That of a shared expert's row is 1."""
    of_token = dispatch(pad(weights.float(), (0, 1), value=1), routing, order, made)
    return of_token.gather(1, routing.origins[:, 2:].to(of_token.device))[:, 0]


def return_to_choices(values: Tensor, routing: Routing, order: int, links: list[Tensor]) -> Tensor:
    """The way back: each row's value goes to the place of its id. A masked id gets 0."""
    columns = routing.origins[:, 2:].to(values.device)
    zeros = values.new_zeros(len(values), routing._shape[-1] + 1)
    return combine(zeros.scatter(1, columns, values[:, None]), routing, order, links)[..., :-1]


def agree_on_dispatch(backend: Any, x: Tensor, routing: Routing | None) -> bool:
    """Whether any rank needs its tokens' gradient."""
    if routing is None:
        return agree("dispatch", backend, x.requires_grad) != 0
    return agree_on_links("dispatch", routing, x.requires_grad)[0] != 0


def agree_on_combine(
    routing: Routing, rows: Tensor, weights: Tensor | None
) -> tuple[int, list[Tensor]]:
    flags = _ROWS if rows.requires_grad else 0
    if weights is not None:
        flags |= _IS_WEIGHTED | (_WEIGHTS if weights.requires_grad else 0)
    return agree_on_links("combine", routing, flags, rows)


def record_dispatch(result: Tensor, x: Tensor, routing: Routing) -> Tensor:
    return add_link(routing, *_Dispatch.apply(x, _anchor(), routing._unlinked(), 0, [result]))


def record_combine(
    result: Tensor,
    rows: Tensor,
    weights: Tensor | None,
    addend: Tensor | None,
    routing: Routing,
    order: int,
    flags: int,
    links: list[Tensor],
) -> Tensor:
    if not flags & (_ROWS | _WEIGHTS) and (addend is None or not addend.requires_grad):
        return result
    # Autograd saves no tensor from inference mode, and would raise on this rank alone.
    rows, weights = (
        each.clone() if each is not None and each.is_inference() else each
        for each in (rows, weights)
    )
    kept = routing._unlinked(), order, flags, [result]
    return _Combine.apply(rows, weights, addend, _anchor(), *kept, *links)


def dispatch(x: Tensor, routing: Routing, order: int, made: list[Tensor]) -> Tensor:
    """A plain dispatch of tokens that fit the routing. If it is recorded, `made` gets its link."""
    backend = routing._backend
    is_recorded = torch.is_grad_enabled() and agree_on_dispatch(backend, x, None)
    rows, _ = _adapter().moe.dispatch(backend, routing._table, x, x.dtype, None, None, order)
    if is_recorded:
        rows, link = _Dispatch.apply(x, _anchor(), routing._unlinked(), order, [rows])
        made.append(link)
    return rows


def combine(rows: Tensor, routing: Routing, order: int, links: list[Tensor]) -> Tensor:
    """An unweighted combine of rows that fit the routing."""
    backend = routing._backend
    flags = agree("combine", backend, _ROWS * rows.requires_grad) if torch.is_grad_enabled() else 0
    shape = (*routing._shape[:-1], rows.size(1))
    total = _adapter().moe.combine(backend, routing._table, rows, None, None, None, shape, order)
    return record_combine(total, rows, None, None, routing, order, flags, links)
