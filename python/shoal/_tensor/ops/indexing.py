"""Rules for operators that pick, place, repeat or pad elements, and for indexing by tensors."""

import numbers
import operator
from typing import Any

import torch
from torch import Tensor

from shoal._tensor.calls import Call, covers
from shoal._tensor.local_call import LocalCall
from shoal._tensor.ops.products import has_finite_scales
from shoal._tensor.ops.views import sizes_of
from shoal._tensor.tensor import DistTensor, local_of

_ALL = slice(None)


@covers("gather index_select")
@covers("scatter scatter_add scatter_reduce", in_place=True)
@covers("index_add index_copy index_fill index_reduce", in_place=True)
def _along_dim(call: Call) -> Any:
    if call["sparse_grad"] or not has_finite_scales(call):
        return NotImplemented
    if call.name == "index_select" and not call["index"].ndim:
        call = call.replace(index=call["index"][None])
    return LocalCall(call, {"dim": call["dim"]}).run()


@covers("flip roll repeat tile pad constant_pad_nd")
def _by_lists(call: Call) -> Any:
    if len(call.operands) > 1:
        return NotImplemented
    listed = {name: sizes_of(call[name]) for name in ("dims", "repeats", "pad")}
    # The amounts may be tensors, as when a model computes them.
    call = call.replace(**{name: each for name, each in listed.items() if name == "pad" and each})
    return LocalCall(call, listed).run()


@covers("repeat_interleave")
def _repeat_interleave(call: Call) -> Any:
    input, repeats, dim = call["input"], call["repeats"], call["dim"]
    if input is None or not -input.ndim <= (dim or 0) < input.ndim:
        return NotImplemented
    if dim is None:
        return input.flatten().repeat_interleave(repeats, 0, output_size=call["output_size"])
    if isinstance(repeats, Tensor):
        names = ["v" if each == dim % input.ndim else f"d{each}" for each in range(input.ndim)]
        after = " ".join("1" if each == "v" else each for each in names)
        return LocalCall(
            call, {"rule": f"{' '.join(names)}, {'r' * repeats.ndim} -> {after}"}
        ).run()
    if call["output_size"] not in (None, input.shape[dim] * repeats):
        return NotImplemented
    return LocalCall(call.replace(output_size=None), {"dim": dim, "repeats": repeats}).run()


def _as_entry(entry: Any, input: Tensor) -> Any:
    """A basic index, or a tensor with dimensions, or else NotImplemented."""
    if isinstance(entry, list) and all(type(each) is int for each in entry):
        return torch.tensor(entry, dtype=torch.long, device=input.device)
    if not isinstance(entry, Tensor):
        is_basic = type(entry) in (int, slice, type(None), type(...))
        return entry if is_basic else NotImplemented
    is_mask = entry.dtype == torch.bool
    if not is_mask and entry.dtype not in (torch.int32, torch.int64):
        return NotImplemented
    if entry.ndim and not is_mask:
        return entry
    # The values of a mask or a scalar decide the result's shape or memory.
    if type(entry) is DistTensor:
        entry = local_of(entry) if entry._spec.replicated else None
    if entry is None or entry.is_meta or (is_mask and not entry.ndim):
        return NotImplemented
    return entry if is_mask else operator.index(entry)


def _separate(input: Tensor, index: Any) -> tuple[Tensor, dict[int, Tensor]] | None:
    """Applies the basic part of an index. Also gives the index tensors, by the view's dimension."""
    given = index if type(index) is tuple else [index]
    if not any(isinstance(each, Tensor | list) for each in given):
        return None
    entries = [_as_entry(each, input) for each in given]
    if any(each is NotImplemented for each in entries) or sum(x is ... for x in entries) > 1:
        return None

    def width(entry: Any) -> int:
        is_mask = isinstance(entry, Tensor) and entry.dtype == torch.bool
        return entry.ndim if is_mask else int(entry is not None and entry is not ...)

    if (spare := input.ndim - sum(map(width, entries))) < 0:
        return None
    basic: list[Any] = []
    tensors: dict[int, Tensor] = {}
    masks = {}
    for entry in entries:
        dim = sum(type(each) is not int for each in basic)
        if not isinstance(entry, Tensor):
            basic += [_ALL] * spare if entry is ... else [entry]
            continue
        basic += [_ALL] * width(entry)
        if entry.dtype == torch.bool:
            masks[dim] = entry.shape
            tensors.update(enumerate(entry.nonzero().unbind(1), dim))
        else:
            tensors[dim] = entry
    view = input if all(each == _ALL for each in basic) else input[tuple(basic)]
    fits = all(view.shape[dim : dim + len(shape)] == shape for dim, shape in masks.items())
    return (view, tensors) if fits else None


def _key(dims: list[int], indices: Any) -> tuple[Any, ...]:
    given = dict(zip(dims, indices, strict=True))
    return tuple(given.get(dim, _ALL) for dim in range(dims[-1] + 1))


def _picked(ndim: int, dims: list[int], block: list[str]) -> list[str]:
    """The dimensions of a selection. The indices' come first unless they index adjacent ones."""
    names = [f"d{dim}" for dim in range(ndim) if dim not in dims]
    at = dims[0] if dims[-1] - dims[0] < len(dims) else 0
    return names[:at] + block + names[at:]


def _inputs(view: Tensor, indices: dict[int, Tensor]) -> tuple[str, str]:
    names = " ".join(f"d{dim}" for dim in range(view.ndim))
    return names, names + ", ..." * len(indices)


@covers("__getitem__")
def _get_item(call: Call) -> Any:
    if not (separated := _separate(*call.args)):
        return NotImplemented
    view, indices = separated
    if not indices:
        return view
    dims, tensors = list(indices), [view, *indices.values()]
    if not any(type(each) is DistTensor for each in tensors):
        return view[_key(dims, tensors[1:])]
    rule = f"{_inputs(view, indices)[1]} -> {' '.join(_picked(view.ndim, dims, ['...']))}; moves: 0"
    masked = next((x for x in dims if type(view) is DistTensor and view._spec.axes[x]), dims[0])
    return LocalCall(
        call,
        {"rule": f"{rule}; d{masked}: sum, masked by offset"},
        "index",
        tensors,
        lambda part, *given: part[_key(dims, given)],
        index=1 + dims.index(masked),
        wraps=True,
    ).run()


def _put(call: Call, view: Tensor, indices: dict[int, Tensor], value: Tensor, put: Any) -> Any:
    dims, block = list(indices), max(each.ndim for each in indices.values())
    picked = _picked(view.ndim, dims, [f"i{each}" for each in range(block)])
    picked = (["1"] * value.ndim + picked)[len(picked) :]
    lengths = {f"d{dim}": length for dim, length in enumerate(view.shape)}
    given = " ".join(
        "1" if length == 1 != lengths.get(name) else name
        for name, length in zip(picked, value.shape, strict=True)
    )
    names, inputs = _inputs(view, indices)
    rule = f"{inputs}, {given} -> {names}" + "".join(f"; d{dim}: whole" for dim in dims)
    return LocalCall(call, {"rule": rule}, "index_put", [view, *indices.values(), value], put).run()


@covers("__setitem__")
def _set_item(call: Call) -> Any:
    input, index, value = call.args
    if isinstance(value, numbers.Number):
        is_mask = isinstance(index, Tensor) and index.dtype == torch.bool
        if is_mask and index.shape == input.shape[: index.ndim]:
            input.masked_fill_(index[(..., *[None] * (input.ndim - index.ndim))], value)
            return None
        value = torch.tensor(value, dtype=input.dtype, device=input.device)
    if not isinstance(value, Tensor) or not (separated := _separate(input, index)):
        return NotImplemented
    view, indices = separated
    if not indices or getattr(view, "_view_source", None):
        return NotImplemented

    def put(part: Tensor, *rest: Tensor) -> Tensor:
        part[_key(list(indices), rest[:-1])] = rest[-1]
        return part

    call.in_place = True
    return NotImplemented if _put(call, view, indices, value, put) is NotImplemented else None


@covers("index_put", in_place=True)
def _index_put(call: Call) -> Any:
    given = tuple(call["indices"])
    if not given or not all(isinstance(each, Tensor) and each.ndim for each in given):
        return NotImplemented
    if not (separated := _separate(call["input"], given)):
        return NotImplemented

    def put(part: Tensor, *rest: Tensor) -> Tensor:
        return call.on(part, rest[-1], indices=rest[:-1])

    return _put(call, *separated, call["values"], put)
