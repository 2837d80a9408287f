"""The gradients of dispatch and combine, each of which is made of the other.

They are collectives, so all ranks must compute the same ones, whatever their own tensors need. The
ranks therefore agree on that in the forward pass, and every rank then records the same nodes.

A call's `order` is 0 in the forward pass, and one more in each gradient of it. It is the call's
tag, so a gradient never pairs with a forward call of a rank that is ahead.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from shoal.moe._agreement import agree
from shoal.moe._routing import Routing
from shoal.pytorch import _adapter, _has_stand_in

# The flags of a combine: what needs a gradient, whether there are weights, and then a bit for each
# of the routing's links.
_ROWS, _WEIGHTS, _IS_WEIGHTED, _FIRST_LINK = 1, 2, 4, 8
_MAX_LINKS = 16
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
        ctx.save_for_backward(anchor)
        return made[0].detach(), made[0].new_empty(0)

    @staticmethod
    def backward(ctx: Any, grad: Tensor, _link: Tensor) -> tuple[Tensor | None, ...]:
        # This starts a checkpoint's recomputation, whose calls the peers may be in already.
        _ = ctx.saved_tensors
        return combine(grad, ctx.routing, ctx.order + 1), None, None, None, None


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
        ctx.save_for_backward(kept_rows, weights if flags & _ROWS else None, anchor)
        return made[0].detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        rows, weights, _ = ctx.saved_tensors
        routing, order, flags = ctx.routing, ctx.order + 1, ctx.flags
        by_row = dispatch(grad, routing, order) if flags & (_ROWS | _WEIGHTS) else None
        by_weight = None
        if by_row is not None and flags & _WEIGHTS:
            by_weight = return_to_choices(_row_dots(by_row, rows), routing, order)
        if by_row is not None and flags & _ROWS and flags & _IS_WEIGHTED:
            if weights is None:
                weights = grad.new_ones(routing._shape)
            by_row = _scaled_rows(by_row, row_weights(weights, routing, order))
        grads = by_row, by_weight, grad
        needed = zip(grads, ctx.needs_input_grad, strict=False)
        others = [None] * (len(ctx.needs_input_grad) - len(grads))
        return (*(each if is_needed else None for each, is_needed in needed), *others)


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


def row_weights(weights: Tensor, routing: Routing, order: int) -> Tensor:
    """Sends each row its own weight, in float32. That of a shared expert's row is 1."""
    of_token = dispatch(pad(weights.float(), (0, 1), value=1), routing, order)
    return of_token.gather(1, routing.origins[:, 2:].to(of_token.device))[:, 0]


def return_to_choices(values: Tensor, routing: Routing, order: int) -> Tensor:
    """The way back: each row's value goes to the place of its id. A masked id gets 0."""
    columns = routing.origins[:, 2:].to(values.device)
    zeros = values.new_zeros(len(values), routing._shape[-1] + 1)
    return combine(zeros.scatter(1, columns, values[:, None]), routing, order)[..., :-1]


def _links_behind(rows: Tensor, links: tuple[Tensor, ...]) -> int:
    """The flags of the links from whose dispatches the rows were computed."""
    bits = {link.grad_fn: _FIRST_LINK << index for index, link in enumerate(links)}
    oldest = min(node._sequence_nr() for node in bits)
    found, seen, stack = 0, set(), [rows.grad_fn]
    while stack and bits:
        node = stack.pop()
        if node is not None and node not in seen and node._sequence_nr() >= oldest:
            seen.add(node)
            found |= bits.pop(node, 0)
            stack.extend(each for each, _ in node.next_functions)
    return found


def agree_on_dispatch(backend: Any, x: Tensor) -> bool:
    """Whether any rank needs its tokens' gradient."""
    return agree("dispatch", backend, x.requires_grad) != 0


def agree_on_combine(routing: Routing, rows: Tensor, weights: Tensor | None) -> int:
    flags = _ROWS if rows.requires_grad else 0
    if flags and routing._links:
        flags |= _links_behind(rows, routing._links)
    if weights is not None:
        flags |= _IS_WEIGHTED | (_WEIGHTS if weights.requires_grad else 0)
    return agree("combine", routing._backend, flags)


def record_dispatch(result: Tensor, x: Tensor, routing: Routing, order: int) -> Tensor:
    rows, link = _Dispatch.apply(x, _anchor(), routing._unlinked(), order, [result])
    if order == 0:
        routing._links = (link, *routing._links)[:_MAX_LINKS]
    return rows


def record_combine(
    result: Tensor,
    rows: Tensor,
    weights: Tensor | None,
    addend: Tensor | None,
    routing: Routing,
    order: int,
    flags: int,
) -> Tensor:
    if not flags & (_ROWS | _WEIGHTS) and (addend is None or not addend.requires_grad):
        return result
    # A rank whose experts got nothing may never have touched its rows. If a peer's backward pass
    # will reach a dispatch from here, the link makes this rank's reach it too.
    links = [link for index, link in enumerate(routing._links) if flags & _FIRST_LINK << index]
    kept = routing._unlinked(), order, flags, [result]
    return _Combine.apply(rows, weights, addend, _anchor(), *kept, *links)


def dispatch(x: Tensor, routing: Routing, order: int) -> Tensor:
    """A plain dispatch of tokens that fit the routing."""
    backend = routing._backend
    is_recorded = torch.is_grad_enabled() and agree_on_dispatch(backend, x)
    rows, _ = _adapter().moe.dispatch(backend, routing._table, x, x.dtype, None, None, order)
    return record_dispatch(rows, x, routing, order) if is_recorded else rows


def combine(rows: Tensor, routing: Routing, order: int) -> Tensor:
    """An unweighted combine of rows that fit the routing."""
    flags = agree_on_combine(routing, rows, None) if torch.is_grad_enabled() else 0
    shape = (*routing._shape[:-1], rows.size(1))
    total = _adapter().moe.combine(
        routing._backend, routing._table, rows, None, None, None, shape, order
    )
    return record_combine(total, rows, None, None, routing, order, flags)
