"""Handlers for topk, argmax, max along a dimension, and sort. Ties go to the lowest index."""

import math
from typing import Any

import torch
from torch import Tensor

from shoal import _core
from shoal._tensor.dispatch import Function, handles
from shoal._tensor.ops.pointwise import elementwise
from shoal._tensor.ops.reductions import extremum
from shoal._tensor.planning import (
    LocalPlan,
    Merge,
    memory,
    needs_gradient,
    padded,
    prepare,
    suits_kernels,
)
from shoal._tensor.redistribution import Redistributor, identity
from shoal._tensor.spec import Spec, local_indices
from shoal._tensor.tensor import DistTensor, wrap

_NO_INDEX = torch.iinfo(torch.int64).max


def _stable_topk(rows: Tensor, k: int, largest: bool) -> Tensor:
    """The indices of the best `k` along the last dimension. `topk` breaks ties arbitrarily,
    and a stable sort is slow, so this sorts only if a tie could matter."""
    if rows.is_cpu and rows.dtype != torch.bool and k < rows.shape[-1]:
        values, indices = rows.topk(k + 1, largest=largest)
        if not ((values[..., 1:] == values[..., :-1]).any() or values.isnan().any()):
            return indices[..., :k]
    return rows.sort(dim=-1, descending=largest, stable=True).indices[..., :k]


def _candidates(
    merge: Merge, values: Tensor, indices: Tensor, worst: float
) -> tuple[Tensor, Tensor]:
    """All-gathers each shard's best values of each row with global indices, in index order."""
    indices = merge.spec.to_global(merge.dims, indices)
    rows, short = values.shape[:-1], merge.count - values.shape[-1]
    values = torch.cat([values, values.new_full((*rows, short), worst)], -1)
    indices = torch.cat([indices, indices.new_full((*rows, short), _NO_INDEX)], -1)
    fields = [each.contiguous().view(-1) for each in (indices, values)]
    sizes = [field.nbytes for field in fields]
    packed = torch.cat([field.view(torch.uint8) for field in fields])
    indices, values = (
        _from_bytes(part, field.dtype)
        .view(len(merge.shards), *rows, merge.count)
        .movedim(0, -2)
        .flatten(-2)
        for part, field in zip(merge.all_gather(packed).split(sizes, 1), fields, strict=True)
    )
    indices, order = indices.sort(-1)
    return values.gather(-1, order), indices


def _from_bytes(data: Tensor, dtype: torch.dtype) -> Tensor:
    aligned = data.new_empty(data.numel() // dtype.itemsize, dtype=dtype)
    aligned.view(torch.uint8).view(data.shape).copy_(data)
    return aligned


def _merged_topk(merge: Merge, local: Tensor, k: int, largest: bool) -> tuple[Tensor, Tensor]:
    (dim,) = merge.dims
    rows = local.movedim(dim, -1)
    best = _stable_topk(rows, min(k, rows.shape[-1]), largest)
    worst = identity("max" if largest else "min", local.dtype)
    worst = math.nan if worst == math.inf else worst
    values, indices = _candidates(merge, rows.gather(-1, best), best, worst)
    best = _stable_topk(values, k, largest)
    return values.gather(-1, best).movedim(-1, dim), indices.gather(-1, best).movedim(-1, dim)


def _native_topk(
    call: LocalPlan, merge: Merge, local: Tensor, largest: bool
) -> tuple[Tensor, Tensor]:
    local = local.contiguous()
    summary = local.new_empty(merge.summary_bytes, dtype=torch.uint8)
    _core.summarise_topk(call.core, call.rank, memory(local), largest, memory(summary))
    gathered = merge.all_gather(summary)
    values = local.new_empty(call.output.local_shape)
    indices = local.new_empty(call.output.local_shape, dtype=torch.int64)
    _core.finish_topk(
        call.core, call.rank, memory(gathered), largest, memory(values), memory(indices)
    )
    return values, indices


class _SelectedValues(torch.autograd.Function):  # type: ignore[misc]
    """The gradient of a value goes to the shard that holds it, with no communication."""

    @staticmethod
    def forward(
        ctx: Any, local: Tensor, values: Tensor, own: Tensor, merge: Merge, spec: Spec
    ) -> Tensor:
        ctx.save_for_backward(own)
        ctx.merge, ctx.shape, ctx.spec = merge, local.shape, spec
        return values.clone()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        (own,), (dim,), spec = ctx.saved_tensors, ctx.merge.dims, ctx.spec
        if needs_gradient(gradient):
            # Each shard uses different elements, so the next derivative must sum over the shards.
            move = Redistributor(spec, spec, ctx.merge.axes)
            gradient = move.run(gradient.reshape(spec.local_shape), ctx.merge.tag).view(own.shape)
        found = padded(gradient.new_zeros(ctx.shape), [dim], 0)
        found.scatter_add_(dim, own.clamp(min=0), gradient.masked_fill(own < 0, 0))
        return found.narrow(dim, 0, ctx.shape[dim]), None, None, None, None


def _differentiable(call: LocalPlan, local: Tensor, values: Tensor, indices: Tensor) -> Tensor:
    if not needs_gradient(local):
        return values
    merge = call.merges[0]
    own = local_indices(merge.spec, merge.dims[0], indices)
    return _SelectedValues.apply(local, values, own, merge, call.output)


def _pair(name: str, call: LocalPlan, values: Tensor, indices: Tensor) -> Any:
    both = wrap(values, call.outputs[0]), wrap(indices, call.outputs[1])
    return getattr(torch.return_types, name)(both)


@handles("topk")
def _topk(
    func: Function,
    input: DistTensor,
    k: int,
    dim: int | None = -1,
    largest: bool = True,
    sorted: bool = True,
) -> Any:
    """The result is always sorted, which `sorted=False` allows."""
    dim = -1 if dim is None else dim
    call, (local,) = prepare("topk", [input], k=k, dim=dim)
    if merge := call.merge:
        if suits_kernels(local):
            values, indices = _native_topk(call, merge, local, largest)
        else:
            values, indices = _merged_topk(merge, local.detach(), k, largest)
        return _pair("topk", call, _differentiable(call, local, values, indices), indices)
    if not local.shape:
        return _pair("topk", call, *func(local, k))
    indices = _stable_topk(local.detach().movedim(dim, -1), k, largest).movedim(-1, dim)
    return _pair("topk", call, local.gather(dim, indices), indices)


def _merged_extreme(op: str, merge: Merge, local: Tensor) -> tuple[Tensor, Tensor]:
    """Unlike in topk, NaN is the extreme at both ends. The row's dimensions are dropped."""
    count, best = len(merge.dims), getattr(torch, op)
    rows = local.detach().movedim(merge.dims, list(range(-count, 0))).flatten(-count)
    values, indices = best(rows, -1, True) if rows.shape[-1] else (rows, rows.long())
    values, indices = _candidates(merge, values, indices, identity(op, local.dtype))
    values, winner = best(values, -1, True)
    return values.squeeze(-1), indices.gather(-1, winner).squeeze(-1)


@handles("argmax argmin")
def _arg_extreme(
    func: Function, input: DistTensor, dim: int | None = None, keepdim: bool = False
) -> DistTensor:
    call, (local,) = prepare(func.__name__, [input], dim=dim, keepdim=keepdim)
    if not call.merge:
        return wrap(func(local, dim, keepdim), call.output)
    # As in topk, NaN is the largest value, which does not hold for argmin.
    if func.__name__ == "argmax" and len(call.merge.dims) == 1 and suits_kernels(local):
        _, indices = _native_topk(call, call.merge, local, True)
    else:
        _, indices = _merged_extreme(func.__name__.removeprefix("arg"), call.merge, local)
    return wrap(indices.reshape(call.output.local_shape), call.output)


@handles("max min")
def _extreme(
    func: Function, input: DistTensor, dim: Any = None, keepdim: bool = False, other: Any = None
) -> Any:
    op = func.__name__
    if isinstance(dim, Tensor) or other is not None:
        return elementwise("pointwise", func, input, dim if other is None else other)
    if dim is None:
        return extremum(getattr(torch, f"a{op}"), input)
    call, (local,) = prepare(op, [input], dim=dim, keepdim=keepdim)
    if not (merge := call.merge):
        return _pair(op, call, *func(local, dim, keepdim))
    values, indices = (each.unsqueeze(merge.dims[0]) for each in _merged_extreme(op, merge, local))
    values, shape = _differentiable(call, local, values, indices), call.output.local_shape
    return _pair(op, call, values.reshape(shape), indices.reshape(shape))


@handles("sort argsort")
def _sort(
    func: Function, input: DistTensor, dim: int = -1, descending: bool = False, stable: Any = None
) -> Any:
    call, (local,) = prepare(func.__name__, [input], dim=dim)
    values, indices = local.sort(dim=dim, descending=descending, stable=True)
    if func.__name__ == "argsort":
        return wrap(indices, call.output)
    return _pair("sort", call, values, indices)
