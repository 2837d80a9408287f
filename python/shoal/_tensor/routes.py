"""Runs the library's redistributions on torch tensors, forward and backward."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from shoal import _core
from shoal._tensor import wire
from shoal._tensor.spec import CACHED, Spec

Box = list[tuple[int, int]]
_COMBINE = {"sum": torch.add, "prod": torch.mul, "min": torch.minimum, "max": torch.maximum}


def identity(op: str, dtype: torch.dtype) -> float:
    """The value that a reduction leaves others unchanged by."""
    if op in ("sum", "prod"):
        return int(op == "prod")
    if dtype.is_floating_point:
        return -math.inf if op == "max" else math.inf
    if dtype == torch.bool:
        return op == "min"
    return int(torch.iinfo(dtype).min if op == "max" else torch.iinfo(dtype).max)


def _count(boxes: Sequence[Box]) -> int:
    return sum(math.prod(stop - start for start, stop in box) for box in boxes)


class _Message:
    """Boxes of a local tensor, end to end."""

    def __init__(self, boxes: list[Box], shape: Sequence[int]) -> None:
        self.shape = tuple(shape)
        self.slices = [tuple(slice(*interval) for interval in box) for box in boxes]
        self._counts = [_count([box]) for box in boxes]
        self._is_whole = self._is_row_major(boxes)

    def _is_row_major(self, boxes: list[Box]) -> bool:
        """Whether the message is just the tensor's own memory."""
        reached = 0
        for box, count in zip(boxes, self._counts, strict=True):
            first = last = 0
            for (start, stop), length in zip(box, self.shape, strict=True):
                first, last = first * length + start, last * length + stop - 1
            if (first, last) != (reached, reached + count - 1):
                return False
            reached += count
        return reached == math.prod(self.shape)

    def pack(self, local: Tensor) -> Tensor:
        if self._is_whole:
            return local.resolve_conj().resolve_neg().contiguous().view(-1)
        flat = local.new_empty(sum(self._counts))
        for where, part in zip(self.slices, flat.split_with_sizes(self._counts), strict=True):
            source = local[where]
            part.view(source.shape).copy_(source)
        return flat

    def blank(self, like: Tensor, fill: str | None) -> Tensor:
        """What no box covers is the identity of the operator `fill`."""
        local = like.new_empty(self.shape)
        return local.fill_(identity(fill, like.dtype)) if fill and not self._is_whole else local

    def unpack(self, flat: Tensor, fill: str | None) -> Tensor:
        if self._is_whole:
            return flat.resize_(self.shape)
        local = self.blank(flat, fill)
        for where, part in zip(self.slices, flat.split_with_sizes(self._counts), strict=True):
            target = local[where]
            target.copy_(part.view(target.shape))
        return local


class _Step:
    def __init__(
        self,
        spec: Spec,
        collective: str,
        transfers: list[tuple[int, list[Box], list[Box]]],
        source: _core.TensorSpec,
        target: _core.TensorSpec,
        fills: bool,
    ) -> None:
        peers, sends, receives = zip(*sorted(transfers), strict=True)
        self.collective, self._ranks, self._spec, rank = collective, peers, spec, spec.rank
        self._op = source.layout().partial_op()
        self._fill = target.layout().partial_op() if fills else None
        self._sent, self._received = list(map(_count, sends)), list(map(_count, receives))
        if collective in ("all_gather", "all_reduce"):
            sends = sends[:1]
        if "reduce" in collective:
            receives = receives[:1]
        self._out = _Message([box for each in sends for box in each], source.local_shape(rank))
        self._in = _Message([box for each in receives for box in each], target.local_shape(rank))

    def run(self, local: Tensor, tag: int) -> Tensor:
        """The result shares no memory with `local`."""
        if not self.collective:
            return self._copy(local)
        wire.connect(self._spec, local.device)
        if self.collective == "all_reduce":
            total = local.clone(memory_format=torch.contiguous_format)
            wire.all_reduce(total.view(-1), self._op, self._ranks, tag)
            return total
        return self._in.unpack(self._exchange(self._out.pack(local), tag), self._fill)

    def _copy(self, local: Tensor) -> Tensor:
        out = self._in.blank(local, self._fill)
        for source, target in zip(self._out.slices, self._in.slices, strict=True):
            out[target].copy_(local[source])
        return out

    def _exchange(self, data: Tensor, tag: int) -> Tensor:
        if self.collective == "all_gather":
            return wire.all_gather(data, self._ranks, tag)
        if self.collective == "reduce_scatter":
            return wire.reduce_scatter(data, self._op, self._ranks, tag)
        # This is the only uneven collective that every backend has.
        data = wire.all_to_all(data, self._sent, self._received, self._ranks, tag)
        if self.collective == "reduce_scatter_v":
            return functools.reduce(_COMBINE[self._op], data.split_with_sizes(self._received))
        return data


@functools.lru_cache(CACHED)
def _steps(source: Spec, target: Spec) -> list[_Step]:
    found = _core.steps(source.core, target.layout._core, source.rank)
    return [_Step(source, *step) for step in found]


class Route:
    """From one layout to another. If the ranks along the `varying` axes use a replica in different
    ways, each finds only a part of its gradient, and the way back sums those."""

    def __init__(self, source: Spec, target: Spec, varying: Sequence[int] = ()) -> None:
        self.source, self.target = source, target
        self.steps = _steps(source, target)
        self.communicates = any(step.collective for step in self.steps)
        self._summed = sorted({*varying} - {*target.sharded_axes, *target.partial_axes})
        self._moves = bool(self.steps or self._summed)
        self.copies = bool(self.steps) or source.wide != target.wide
        self.direct = not self._moves and not self.copies

    @functools.cached_property
    def _back(self) -> tuple[list[_Step], list[_Step]]:
        """The way of a gradient, and of the gradient of that, whose partial values are sums."""
        source, target = (
            each.partial_over(each.partial_axes) for each in (self.source, self.target)
        )
        back = _steps(self.target.partial_over(self._summed), self.source.settled)
        return back, _steps(source, target)

    def run(self, local: Tensor, tag: int = 0) -> Tensor:
        """Returns `local` itself if nothing has to change. `tag` names the tensor or the call."""
        if self.direct:
            return local
        tag = hash((tag, self.source.tag, self.target.tag))
        if self.target.wide:
            local = local.float()
        if self._moves and local.requires_grad and torch.is_grad_enabled():
            local = Travel.apply(local, self.steps, *self._back, tag)
        else:
            local = _follow(self.steps, local, tag)
        return local.half() if self.source.wide and not self.target.wide else local


def _follow(steps: list[Any], local: Tensor, tag: int) -> Tensor:
    for step in steps:
        local = step.run(local, tag)
    return local


class Travel(torch.autograd.Function):  # type: ignore[misc]
    """Follows the steps `there`. Derivatives of odd order go `back`, and of even order `again`."""

    @staticmethod
    def forward(ctx: Any, local: Tensor, there: Any, back: Any, again: Any, tag: int) -> Tensor:
        ctx.way = back, again, back, tag + 1
        return _follow(there, local, tag)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        wire.refuse_batches(gradient)
        # Only a dense gradient can travel, and a sparse embedding's is not.
        return Travel.apply(gradient.to_dense(), *ctx.way), None, None, None, None


def as_replica(gradient: Tensor, of: Spec) -> Tensor:
    """Takes the local gradient of a partial tensor out of autograd's hands. There each rank uses it
    in its own way, so the gradient of that gradient is a partial sum; outside it is replicated."""
    if not (of.partial_axes and gradient.requires_grad and torch.is_grad_enabled()):
        return gradient
    return Travel.apply(gradient, [], _steps(of.settled, of.partial_over(of.partial_axes)), [], 0)


def from_replica(gradient: Tensor, of: Spec) -> Tensor:
    """The inverse of `as_replica`."""
    if not (of.partial_axes and gradient.requires_grad and torch.is_grad_enabled()):
        return gradient
    return Route(of.settled, of.settled, of.partial_axes).run(gradient)


@functools.lru_cache(CACHED)
def route(source: Spec, target: Spec) -> Route:
    return Route(source, target)
