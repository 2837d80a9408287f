"""Runs the C++ library's redistribution plans on torch tensors, forward and backward."""

import functools
import math
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from shoal import _core
from shoal._tensor import collectives, gradients
from shoal._tensor.spec import CACHED, Spec
from shoal._tensor.tags import mix

Box = list[tuple[int, int]]
_COMBINE = {"sum": torch.add, "prod": torch.mul, "min": torch.minimum, "max": torch.maximum}


def identity(op: str, dtype: torch.dtype) -> float:
    """Returns the identity element of a reduction operator."""
    if op in ("sum", "prod"):
        return int(op == "prod")
    if dtype.is_floating_point:
        return -math.inf if op == "max" else math.inf
    if dtype == torch.bool:
        return op == "min"
    return int(torch.iinfo(dtype).min if op == "max" else torch.iinfo(dtype).max)


def _count(boxes: Sequence[Box]) -> int:
    return sum(math.prod(stop - start for start, stop in box) for box in boxes)


class _Packer:
    """Packs boxes of a local tensor end to end into a flat buffer, and unpacks them."""

    def __init__(self, boxes: list[Box], shape: Sequence[int]) -> None:
        self.shape = tuple(shape)
        self.slices = [tuple(slice(*interval) for interval in box) for box in boxes]
        self._counts = [_count([box]) for box in boxes]
        self._is_whole = self._is_row_major(boxes)

    def _is_row_major(self, boxes: list[Box]) -> bool:
        """Whether the flat buffer would equal the tensor's own memory."""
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

    def allocate(self, like: Tensor, fill: str | None) -> Tensor:
        """Allocates a local tensor. What no box covers gets the identity of the operator `fill`."""
        local = like.new_empty(self.shape)
        return local.fill_(identity(fill, like.dtype)) if fill and not self._is_whole else local

    def unpack(self, flat: Tensor, fill: str | None) -> Tensor:
        if self._is_whole:
            return flat.resize_(self.shape)
        local = self.allocate(flat, fill)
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
        self._out = _Packer([box for each in sends for box in each], source.local_shape(rank))
        self._in = _Packer([box for each in receives for box in each], target.local_shape(rank))

    def run(self, local: Tensor, tag: int) -> Tensor:
        """The result shares no memory with `local`."""
        if not self.collective:
            return self._copy(local)
        collectives.ensure_groups(self._spec, local.device)
        if self.collective == "all_reduce":
            return collectives.all_reduce(local, self._op, self._ranks, tag)
        return self._in.unpack(self._communicate(self._out.pack(local), tag), self._fill)

    def _copy(self, local: Tensor) -> Tensor:
        out = self._in.allocate(local, self._fill)
        for source, target in zip(self._out.slices, self._in.slices, strict=True):
            out[target].copy_(local[source])
        return out

    def _communicate(self, data: Tensor, tag: int) -> Tensor:
        if self.collective == "all_gather":
            return collectives.all_gather(data, self._ranks, tag)
        if self.collective == "reduce_scatter":
            return collectives.reduce_scatter(data, self._op, self._ranks, tag)
        # This is the only uneven collective that every backend has.
        counts = self._sent, self._received
        data = collectives.all_to_all(data, *counts, self._ranks, self._spec.rank, tag)
        if self.collective == "reduce_scatter_v":
            return functools.reduce(_COMBINE[self._op], data.split_with_sizes(self._received))
        return data


@functools.lru_cache(CACHED)
def _steps(source: Spec, target: Spec) -> list[_Step]:
    found = _core.steps(source.core, target.layout._core, source.rank)
    return [_Step(source, *step) for step in found]


class Redistributor:
    """Moves a tensor between two layouts. If the ranks along the `varying` axes use a replica in
    different ways, each finds only a part of its gradient, and the backward pass sums those."""

    runs = 0  # Rises with each move, merge or read, so that a caller can tell whether any happened.

    def __init__(self, source: Spec, target: Spec, varying: Iterable[int] = ()) -> None:
        self.source, self.target = source, target
        self.steps = [] if source.layout == target.layout else _steps(source, target)
        self.communicates = any(step.collective for step in self.steps)
        self.summed_axes = tuple(sorted({*varying} - target.varying_axes))
        self._moves = bool(self.steps or self.summed_axes)
        self.copies = bool(self.steps) or source.upcast != target.upcast
        self.direct = not self._moves and not self.copies

    @functools.cached_property
    def summed_ranks(self) -> tuple[int, ...]:
        return tuple(sorted(self.target.group(self.summed_axes)))

    @functools.cached_property
    def _halves(self) -> "tuple[Redistributor, Redistributor] | None":
        """The move and the sum of the gradient apart, if that costs no more. A bias that is sliced
        or made partial can then have its gradient summed in a bucket."""
        if (
            self.communicates
            or not self.summed_axes
            or self.source.varying_axes & {*self.summed_axes}
        ):
            return None
        target = self.target
        return Redistributor(self.source, target), Redistributor(target, target, self.summed_axes)

    @functools.cached_property
    def tag(self) -> int:
        return mix(self.source.tag, self.target.tag)

    @functools.cached_property
    def _backward_steps(self) -> tuple[list[_Step], list[_Step]]:
        """The steps for a gradient, and for its gradient, in which all partial values are sums."""
        source, target = (
            each.partial_over(each.partial_axes) for each in (self.source, self.target)
        )
        back = _steps(self.target.partial_over(self.summed_axes), self.source.without_partial)
        return back, _steps(source, target)

    def run(self, local: Tensor, tag: int = 0) -> Tensor:
        """Returns `local` itself if nothing has to change. `tag` names the tensor or the call."""
        if self.direct:
            return local
        differentiable = self._moves and local.requires_grad and torch.is_grad_enabled()
        if not (differentiable or self.copies):
            return local
        Redistributor.runs += 1
        tag = mix(tag, self.tag)
        if self.target.upcast:
            local = local.float()
        if not differentiable:
            local = _run_steps(self.steps, local, tag)
        elif self.steps and self._halves and gradients.is_weight(local):
            move, summing = self._halves
            local = Redistribute.apply(local, move.steps, *move._backward_steps, tag)
            local = gradients.use_replica(local, summing, tag, weight=True)
        elif self.steps:
            local = Redistribute.apply(local, self.steps, *self._backward_steps, tag)
        else:
            local = gradients.use_replica(local, self, tag)
        return local.half() if self.source.upcast and not self.target.upcast else local

    def move_gradient(self, gradient: Tensor, tag: int) -> Tensor:
        """The backward pass of `run`. It is differentiable."""
        odd, even = self._backward_steps
        collectives.refuse_batches(gradient)
        return Redistribute.apply(gradient.to_dense(), odd, even, odd, tag + 1)


def _run_steps(steps: list[Any], local: Tensor, tag: int) -> Tensor:
    for step in steps:
        local = step.run(local, tag)
    return local


class Redistribute(torch.autograd.Function):  # type: ignore[misc]
    """Runs `steps`. Derivatives of odd order run the steps `odd`, and of even order `even`."""

    @staticmethod
    def forward(ctx: Any, local: Tensor, steps: Any, odd: Any, even: Any, tag: int) -> Tensor:
        ctx.arguments = odd, even, odd, tag + 1
        return _run_steps(steps, local, tag)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        collectives.refuse_batches(gradient)
        # A sparse embedding gives a sparse gradient, but only dense ones can be sent.
        return Redistribute.apply(gradient.to_dense(), *ctx.arguments), None, None, None, None


def as_replica(gradient: Tensor, of: Spec) -> Tensor:
    """Hands a partial tensor's local gradient to the program. Inside autograd each rank uses it
    differently, so its own gradient is a partial sum. Outside, that gradient is replicated."""
    if not (of.partial_axes and gradient.requires_grad and torch.is_grad_enabled()):
        return gradient
    to_partial = _steps(of.without_partial, of.partial_over(of.partial_axes))
    return Redistribute.apply(gradient, [], to_partial, [], 0)


def from_replica(gradient: Tensor, of: Spec) -> Tensor:
    """The inverse of `as_replica`."""
    if not (of.partial_axes and gradient.requires_grad and torch.is_grad_enabled()):
        return gradient
    return Redistributor(of.without_partial, of.without_partial, of.partial_axes).run(gradient)


@functools.lru_cache(CACHED)
def redistributor(source: Spec, target: Spec) -> Redistributor:
    return Redistributor(source, target)
