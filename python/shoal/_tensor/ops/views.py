"""Handlers that only rearrange elements: reshapes, transposes, slices and concatenation."""

import functools
import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from shoal._tensor.dispatch import Function, handles
from shoal._tensor.ops.grouped import index_stacked, select_stacked, stays_in_place
from shoal._tensor.planning import (
    LocalPlan,
    as_reshaped,
    as_view,
    output_at_any_length,
    prepare,
    prepare_arithmetic,
)
from shoal._tensor.tensor import DistTensor, local_of, wrap


def sizes_of(given: Any) -> Any:
    """Normalises an integer, a sequence of them or None, for use in a cache key."""
    if isinstance(given, list | tuple):
        return tuple(map(operator.index, given))
    return None if given is None else operator.index(given)


def _variadic(args: Sequence[Any], kwargs: dict[str, Any]) -> tuple[int, ...]:
    """Methods take `f(2, 3)`, `f((2, 3))` and `f(shape=(2, 3))`."""
    (first, *_) = args = args or [each for name, each in kwargs.items() if name != "implicit"]
    return tuple(map(operator.index, first if isinstance(first, list | tuple) else args))


def _view(op: str, call: LocalPlan, local: Tensor, base: DistTensor, output: int = 0) -> DistTensor:
    return as_view(op, local, call.outputs[output], base, call.moves[0].copies)


def _reshaped(rule: str, input: DistTensor, **arguments: Any) -> DistTensor:
    """The result acts as a view wherever the whole tensor's strides allow one."""
    call, (local,) = prepare(rule, [input], **arguments)
    spec, move = call.output, call.moves[0]
    if call.must_copy and rule in ("reshape", "flatten"):
        copy = local if move.copies else local.clone(memory_format=torch.contiguous_format)
        return wrap(copy.reshape(spec.local_shape), spec)
    shaped = local.reshape(spec.local_shape)
    if not move.copies and torch._C._is_alias_of(shaped, local):
        return as_view(rule, shaped, spec, input, False)
    return as_reshaped(rule, shaped, spec, input, move)


@handles("reshape")
def _reshape(func: Function, input: DistTensor, *args: Any, **kwargs: Any) -> DistTensor:
    return _reshaped("reshape", input, shape=_variadic(args, kwargs))


@handles("view")
def _view_shape(func: Function, input: DistTensor, *args: Any, **kwargs: Any) -> Any:
    if any(isinstance(each, torch.dtype) for each in (*args, *kwargs.values())):
        return NotImplemented
    return _reshaped("view", input, shape=_variadic(args, kwargs))


@handles("view_as reshape_as expand_as")
def _shaped_as(func: Function, input: Tensor, other: Tensor) -> Tensor:
    return getattr(input, func.__name__.removesuffix("_as"))(other.shape)


@handles("ravel")
def _ravel(func: Function, input: DistTensor) -> Tensor:
    return input.contiguous().flatten()


@handles("flatten")
def _flatten(
    func: Function, input: DistTensor, start_dim: int = 0, end_dim: int = -1
) -> DistTensor:
    return _reshaped("flatten", input, start_dim=start_dim, end_dim=end_dim)


@handles("unflatten")
def _unflatten(func: Function, input: DistTensor, dim: int, sizes: Sequence[int]) -> DistTensor:
    return _reshaped("unflatten", input, dim=dim, sizes=sizes_of(sizes))


@handles("squeeze")
def _squeeze(func: Function, input: DistTensor, *dims: Any, dim: Any = None) -> DistTensor:
    return _reshaped("squeeze", input, dim=_variadic(dims, {}) if dims else sizes_of(dim))


@handles("unsqueeze")
def _unsqueeze(func: Function, input: DistTensor, dim: int) -> DistTensor:
    return _reshaped("unsqueeze", input, dim=dim)


@handles("expand broadcast_to")
def _expand(func: Function, input: DistTensor, *args: Any, **kwargs: Any) -> DistTensor:
    call, (local,) = prepare("expand", [input], size=_variadic(args, kwargs))
    return _view("expand", call, local.expand(call.output.local_shape), input)


@handles("permute")
def _permute(func: Function, input: DistTensor, *args: Any, **kwargs: Any) -> DistTensor:
    dims = _variadic(args, kwargs)
    call, (local,) = prepare("permute", [input], dims=dims)
    return _view("permute", call, local.permute(dims), input)


@handles("transpose swapdims swapaxes t T mT movedim moveaxis")
def _reorder(func: Function, input: DistTensor, *args: Any, **kwargs: Any) -> DistTensor:
    # A tensor whose lengths number its dimensions shows where each one goes.
    numbered = torch.empty(tuple(range(len(input.shape))), device="meta")
    return _permute(func, input, func(numbered, *args, **kwargs).shape)


def _pieces(rule: str, input: DistTensor, **arguments: Any) -> tuple[DistTensor, ...]:
    call, (local,) = prepare(rule, [input], **arguments)
    if not call.ranges:
        return ()
    lengths = [stop - start for _, start, stop, _ in call.ranges]
    pieces = local.split_with_sizes(lengths, call.ranges[0][0])
    return tuple(_view(rule, call, piece, input, index) for index, piece in enumerate(pieces))


@handles("split split_with_sizes")
def _split(func: Function, input: DistTensor, *args: Any, dim: int = 0, **kwargs: Any) -> Any:
    sizes, *rest = *args, *kwargs.values()
    dim = rest[0] if rest else dim
    return _pieces("split", input, split_size_or_sections=sizes_of(sizes), dim=dim)


@handles("chunk")
def _chunk(func: Function, input: DistTensor, chunks: int, dim: int = 0) -> Any:
    return _pieces("chunk", input, chunks=chunks, dim=dim)


def _sliced(rule: str, input: DistTensor, **arguments: Any) -> DistTensor:
    call, (local,) = prepare(rule, [input], **arguments)
    ((dim, start, stop, step),) = call.ranges
    return _view(rule, call, local[(slice(None),) * dim + (slice(start, stop, step),)], input)


@handles("narrow")
def _narrow(func: Function, input: DistTensor, dim: int, start: int, length: int) -> DistTensor:
    return _sliced("narrow", input, dim=dim, start=sizes_of(start), length=length)


@handles("select")
def _select(func: Function, input: DistTensor, dim: int, index: int) -> DistTensor:
    if -len(input.shape) <= dim < len(input.shape):
        if not -input.shape[dim] <= index < (length := input.shape[dim]):
            raise IndexError(f"index {index} is out of bounds for dimension {dim} of size {length}")
        if stays_in_place(input, dim):
            return select_stacked(input, index % length)
        if input._spec.axes[dim]:
            # Slicing first means that only the chosen slice is sent.
            input, index = _sliced("narrow", input, dim=dim, start=index % length, length=1), 0
    call, (local,) = prepare("select", [input], dim=dim, index=index)
    if input.shape[dim] == 1 and call.moves[0].copies:
        return as_reshaped("select", local.select(dim, index), call.output, input, call.moves[0])
    return _view("select", call, local.select(dim, index), input)


@handles("unbind")
def _unbind(func: Function, input: DistTensor, dim: int = 0) -> tuple[DistTensor, ...]:
    if stays_in_place(input, dim):
        return tuple(select_stacked(input, index) for index in range(input.shape[0]))
    call, (local,) = prepare("unbind", [input], dim=dim)
    pieces = local.unbind(dim)
    return tuple(_view("unbind", call, piece, input, index) for index, piece in enumerate(pieces))


def _basic_index(input: Tensor, index: Any) -> list[Any] | None:
    """Expands a basic index to one entry for each dimension. Returns None for an advanced one."""
    entries = list(index) if isinstance(index, tuple) else [index]
    basic = int, slice, type(None), type(...)
    if not isinstance(input, DistTensor) or any(type(each) not in basic for each in entries):
        return None
    missing = len(input.shape) - sum(type(each) in (int, slice) for each in entries)
    if missing < 0:
        raise IndexError(f"too many indices for a tensor of {len(input.shape)} dimensions")
    if entries.count(...) > 1:
        return None
    at = entries.index(...) if ... in entries else len(entries)
    return entries[:at] + [slice(None)] * missing + entries[at + 1 :]


@handles("__getitem__")
def _get_item(func: Function, input: DistTensor, index: Any) -> Any:
    if (entries := _basic_index(input, index)) is None:
        return index_stacked(input, index)
    if all(entry == slice(None) for entry in entries):
        local = local_of(input)
        return as_view("index", local.view_as(local), input._spec, input, copied=False)
    # Slices are free, and leave less for an integer on a sharded dimension to move.
    for dim, entry in enumerate(each for each in entries if each is not None):
        if isinstance(entry, slice) and entry != slice(None):
            start, end, step = map(sizes_of, (entry.start, entry.stop, entry.step))
            input = _sliced("slice", input, dim=dim, start=start, end=end, step=step)
    dim = 0
    for entry in entries:
        if isinstance(entry, int):
            input = _select(func, input, dim, entry)
        else:
            input, dim = _unsqueeze(func, input, dim) if entry is None else input, dim + 1
    return input


@handles("__setitem__")
def _set_item(func: Function, input: DistTensor, index: Any, value: Any) -> Any:
    entries = _basic_index(input, index)
    if entries is None or not isinstance(value, Tensor | float | int):
        return NotImplemented
    # An integer on a sharded dimension would move data, but a slice of length one does not.
    ones = [dim for dim, entry in enumerate(entries) if isinstance(entry, int)]
    for entry, length in zip((e for e in entries if e is not None), input.shape, strict=True):
        if isinstance(entry, int) and not -length <= entry < length:
            raise IndexError(f"index {entry} is out of bounds for a dimension of size {length}")
    slices = (slice(each, each + 1 or None) if isinstance(each, int) else each for each in entries)
    target = _get_item(func, input, tuple(slices))
    if target._view_source:
        return NotImplemented
    if not isinstance(value, Tensor):
        target.fill_(value)
        return None
    # `x[0] += 1` ends by copying a view onto itself, with strides that torch takes for a clash.
    if isinstance(value, DistTensor) and torch._C._is_alias_of(value._local, input._local):
        value = value.clone()
    kept = len(entries) - len(ones)
    while value.ndim > kept and value.shape[0] == 1:
        value = value.squeeze(0)
    value = value[(None,) * (kept - value.ndim)]
    target.copy_(functools.reduce(torch.unsqueeze, ones, value))
    return None


@handles("cat concat concatenate")
def _cat(func: Function, tensors: Sequence[Tensor], dim: int = 0) -> Any:
    # torch lets a tensor of shape (0,) join any other, as empty caches do. Only its type counts.
    if 0 < len(kept := [each for each in tensors if each.shape != (0,)]) < len(tensors):
        dtype = functools.reduce(torch.promote_types, (each.dtype for each in tensors))
        tensors = [each.to(dtype) for each in kept]
    if not any(isinstance(each, DistTensor) for each in tensors):
        return torch.cat(tensors, dim)
    if type(dim) is int and (joined := output_at_any_length("cat", tensors, dim, 0, dim=dim)):
        length = sum(each.shape[dim] for each in tensors)
        return wrap(torch.cat(list(map(local_of, tensors)), dim), joined.resized(dim, length))
    call, parts = prepare_arithmetic("cat", tensors, dim=dim)
    if any(each.shape == (0,) for each in parts):
        # cat would give an empty shard of a vector a gradient that is not in the graph.
        return wrap(torch.cat([each.unsqueeze(0) for each in parts], 1).squeeze(0), call.output)
    return wrap(torch.cat(parts, dim), call.output)


@handles("stack")
def _stack(func: Function, tensors: Sequence[Tensor], dim: int = 0) -> DistTensor:
    call, parts = prepare_arithmetic("stack", tensors, dim=dim)
    return wrap(torch.stack(parts, dim), call.output)


@handles("tril triu")
def _triangle(func: Function, input: DistTensor, diagonal: int = 0) -> DistTensor:
    call, (local,) = prepare(func.__name__, [input])
    return wrap(func(local, diagonal), call.output)
