"""Joins each combine to the dispatches that its rows came from, alike on all ranks.

A rank whose experts got nothing may never have touched its rows. If a peer's backward pass will
reach a dispatch from a combine, this rank's must reach it too. So a dispatch has a second, empty
result, its link, which the combine takes as an input.
"""

import weakref
from collections import deque
from typing import Any

import torch
from torch import Tensor

from shoal.moe._agreement import agree
from shoal.moe._routing import Routing

_FLAG_BITS, _WORD_BITS = 3, 30


class _Marker:
    """It lives as long as a dispatch's rows, or anything computed from them."""


class _Mark(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(ctx: Any, rows: Tensor, marker: _Marker) -> Tensor:
        ctx.rows_marker = marker
        return rows.detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return grad, None


def add_link(routing: Routing, rows: Tensor, link: Tensor) -> Tensor:
    """Returns the rows for the caller."""
    marker = _Marker()
    routing._links.append((link, weakref.ref(marker)))
    return _Mark.apply(rows, marker)


def _markers_behind(rows: Tensor, wanted: set[object]) -> set[object]:
    found: set[object] = set()
    seen, queue = {None}, deque([rows.grad_fn])
    while queue and len(found) < len(wanted):
        if (node := queue.popleft()) in seen:
            continue
        seen.add(node)
        if (marker := getattr(node, "rows_marker", None)) in wanted:
            found.add(marker)
        else:
            queue.extend(each for each, _ in node.next_functions)
    return found


def agree_on_links(
    call: str, routing: Routing, flags: int, rows: Tensor | None = None
) -> tuple[int, list[Tensor]]:
    """The union of all ranks' flags, and the links of the dispatches behind any rank's rows.

    It drops the links whose rows are gone on all ranks, since a link keeps its graph alive.
    """
    markers = [reference() for _, reference in routing._links]
    alive: set[object] = set(markers) - {None}
    behind = set() if rows is None else _markers_behind(rows, alive)
    places = range(_FLAG_BITS, _FLAG_BITS + 2 * len(markers), 2)
    for place, marker in zip(places, markers, strict=True):
        flags |= ((marker in alive) | (marker in behind) << 1) << place
    union = 0
    for start in range(0, places.stop, _WORD_BITS):
        union |= agree(call, routing._backend, (flags >> start) % (1 << _WORD_BITS)) << start
    states = [(each, union >> place) for each, place in zip(routing._links, places, strict=True)]
    routing._links = [each for each, state in states if state & 1]
    return union % (1 << _FLAG_BITS), [link for (link, _), state in states if state & 2]
