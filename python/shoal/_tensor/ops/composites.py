"""Operators that are written in terms of others, whose rules then apply."""

import functools
import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from shoal._tensor.calls import RULES, Call, Function, covers
from shoal._tensor.ops.families import common_shape, trailing
from shoal._tensor.planning import needs_gradient, overwrite
from shoal._tensor.tensor import DistTensor


def _at_least(ndim: int, x: Tensor) -> Tensor:
    while x.ndim < ndim:
        x = x.unsqueeze(0 if x.ndim < 2 else 2)
    return x


def _joined(ndim: int, dim: int, tensors: Sequence[Tensor]) -> Tensor:
    return torch.cat([_at_least(ndim, each) for each in tensors], dim)


def _slice(x: Tensor, dim: int, start: Any, end: Any, step: Any = None) -> Tensor:
    return x[(*[slice(None)] * range(x.ndim)[dim], slice(start, end, step))]


def _tensor_split(x: Tensor, given: Any, dim: int, evenly: bool = False) -> Any:
    if not -x.ndim <= dim < x.ndim or (isinstance(given, Tensor) and given.dtype != torch.long):
        return NotImplemented
    given = given.tolist() if isinstance(given, Tensor) else given
    if isinstance(given, int):
        if given < 1 or (evenly and x.shape[dim] % given):
            return NotImplemented
        size, longer = divmod(x.shape[dim], given)
        given = [each * size + min(each, longer) for each in range(1, given)]
    bounds = itertools.pairwise([0, *given, None])
    return tuple(_slice(x, dim, start, end) for start, end in bounds)


def _sum_to_size(x: Tensor, size: Any) -> Any:
    size = [size] if isinstance(size, int) else size
    padded = [1] * (x.ndim - len(size)) + list(size)
    if len(size) > x.ndim or any(a not in (1, b) for a, b in zip(padded, x.shape, strict=True)):
        return NotImplemented
    ahead = x.ndim - len(size)
    dims = [dim for dim in range(x.ndim) if dim < ahead or padded[dim] != x.shape[dim]]
    return x.sum(dims, True).reshape(size) if dims else x


def _kron(a: Tensor, b: Tensor) -> Tensor:
    ndim = max(a.ndim, b.ndim)
    a, b = (each[(None,) * (ndim - each.ndim)] for each in (a, b))
    shape = [ours * theirs for ours, theirs in zip(a.shape, b.shape, strict=True)]
    return (a[(slice(None), None) * ndim] * b[(None, slice(None)) * ndim]).reshape(shape)


def _diagonal_copy(x: Tensor, offset: int = 0) -> Any:
    """Each rank picks the elements that it holds."""
    if x.ndim != 2:
        return NotImplemented
    start = max(-offset, 0)
    stop = max(min(x.shape[0], x.shape[1] - offset), start)
    rows = torch.arange(start, stop, device=x.device)
    return x[rows, rows + offset]


def _diagonal_matrix(x: Tensor, offset: int) -> Any:
    if offset:
        return NotImplemented
    chosen = torch.eye(x.numel(), dtype=torch.bool, device=x.device)
    return torch.where(chosen, x.flatten()[:, None], x.new_zeros(()))


def _prelu(x: Tensor, weight: Tensor) -> Any:
    channels = x.shape[1] if x.ndim > 1 else 1
    if weight.ndim > 1 or weight.numel() not in (1, channels) or weight.dtype != x.dtype:
        return NotImplemented
    slopes = weight.reshape([-1, *[1] * (x.ndim - 2)] if x.ndim > 1 else [])
    return torch.where(x > 0, x, slopes * x)


def _take(x: Tensor, index: Tensor) -> Any:
    if index.dtype != torch.long:
        return NotImplemented
    return x.flatten()[index] if index.ndim else x.flatten()[index[None]].squeeze(0)


def _normalize(x: Tensor, p: float, dim: Any, eps: float, out: None) -> Tensor:
    return x / x.norm(p, dim, keepdim=True).clamp_min(eps)


# Each takes the values of all the operator's parameters, in order.
_DEFINITIONS: dict[str, Function] = {
    "H": lambda x: x.t().conj() if x.ndim == 2 else NotImplemented,
    "adjoint mH": lambda x: x.mT.conj() if x.ndim > 1 else NotImplemented,
    "alias_copy": lambda x: x.clone(memory_format=torch.contiguous_format),
    "allclose": lambda *given: bool(torch.isclose(*given).all()),
    "column_stack": lambda xs: torch.cat([x if x.ndim > 1 else x.reshape(-1, 1) for x in xs], 1),
    "diag": lambda x, offset: (_diagonal_matrix if x.ndim == 1 else _diagonal_copy)(x, offset),
    "diagflat": _diagonal_matrix,
    "dist": lambda a, b, p: torch.linalg.vector_norm(a - b, p),
    "dsplit": lambda x, given: _tensor_split(x, given, 2, evenly=True),
    "dstack": functools.partial(_joined, 3, 2),
    "equal": lambda a, b: a.shape == b.shape and bool((a == b).all()),
    "fliplr": lambda x: x.flip(1) if x.ndim > 1 else NotImplemented,
    "flipud": lambda x: x.flip(0) if x.ndim else NotImplemented,
    "hsplit": lambda x, given: _tensor_split(x, given, int(x.ndim > 1), evenly=True),
    "hstack": lambda tensors: _joined(1, int(tensors[0].ndim > 1), tensors),
    "kron": _kron,
    "msort": lambda x: x.sort(0).values,
    "normalize": _normalize,
    "prelu": _prelu,
    "row_stack vstack": functools.partial(_joined, 2, 0),
    "slice": _slice,
    "softmin": lambda x, dim, _, dtype: torch.nn.functional.softmax(-x, dim, dtype=dtype),
    "sum_to_size": _sum_to_size,
    "take": _take,
    "tensor_split": _tensor_split,
    "trace": lambda x: _diagonal_copy(x).sum() if x.ndim == 2 else NotImplemented,
    "unsafe_chunk": torch.chunk,
    "unsafe_split unsafe_split_with_sizes": torch.split,
    "vdot": lambda a, b: torch.dot(a.conj(), b),
    "vsplit": lambda x, given: _tensor_split(x, given, 0, True) if x.ndim > 1 else NotImplemented,
}


def _by_definition(definition: Function, call: Call) -> Any:
    return definition(*call.values.values())


for _names, _definition in _DEFINITIONS.items():
    covers(_names)(functools.partial(_by_definition, _definition))


@covers("real conj conj_physical")
def _same_if_real(call: Call) -> Any:
    return trailing((0,), call) if call["input"].is_complex() else call["input"]


@covers("atleast_1d atleast_2d atleast_3d")
def _at_least_each(call: Call) -> Any:
    found = tuple(_at_least(int(call.name[-2]), each) for each in tree_leaves(call.args))
    return found[0] if len(call.args) == 1 and isinstance(call.args[0], Tensor) else found


@covers("broadcast_tensors")
def _broadcast_tensors(call: Call) -> Any:
    tensors = tree_leaves(call.args)
    shape = common_shape(tensors)
    return tuple(each.expand(shape) for each in tensors)


def _grids(vectors: list[Tensor]) -> list[Tensor]:
    shape = [each.numel() for each in vectors]
    return [
        each.reshape([-1 if dim == own else 1 for dim in range(len(shape))]).expand(shape)
        for own, each in enumerate(vectors)
    ]


def _are_vectors(tensors: list[Tensor], least: int) -> bool:
    return all(least <= x.ndim <= 1 and x.numel() and x.dtype == tensors[0].dtype for x in tensors)


@covers("meshgrid")
def _meshgrid(call: Call) -> Any:
    vectors = tree_leaves(call.args)
    if not _are_vectors(vectors, 0) or call["indexing"] not in (None, "ij", "xy"):
        return NotImplemented
    order = list(range(len(vectors)))
    order[:2] = order[:2][:: -1 if call["indexing"] == "xy" else 1]
    grids = _grids([vectors[each] for each in order])
    return tuple(grids[each] for each in order)


@covers("cartesian_prod")
def _cartesian_prod(call: Call) -> Any:
    if not _are_vectors(vectors := tree_leaves(call.args), 1):
        return NotImplemented
    return torch.stack(_grids(vectors), -1).flatten(0, -2) if len(vectors) > 1 else vectors[0]


@covers("block_diag")
def _block_diag(call: Call) -> Any:
    blocks = [_at_least(2, each) for each in tree_leaves(call.args)]
    if any(each.ndim > 2 or not each.numel() for each in blocks):
        return NotImplemented
    bounds = list(itertools.accumulate((each.shape[1] for each in blocks), initial=0))
    margins = [(start, bounds[-1] - stop) for start, stop in itertools.pairwise(bounds)]
    return torch.cat(list(map(torch.constant_pad_nd, blocks, margins)))


@covers("linalg_multi_dot")
def _multi_dot(call: Call) -> Any:
    """Multiplies first the neighbours that share the longest dimension."""
    chain = list(call["tensors"])
    if (
        len(chain) < 2
        or any(x.ndim not in (1, 2) for x in chain)
        or any(x.ndim == 1 for x in chain[1:-1])
    ):
        return NotImplemented
    while len(chain) > 1:
        at = max(range(len(chain) - 1), key=lambda each: chain[each].shape[-1])
        chain[at : at + 2] = [chain[at] @ chain[at + 1]]
    return chain[0]


@covers("addmm_ cumsum_ tril_ triu_")
def _in_place(call: Call) -> Any:
    input, *rest = call.args
    # The backward pass may need the values that are about to be overwritten.
    source = input.clone() if needs_gradient(*call.tensors) else input
    with torch.autocast("cpu" if input.is_meta else input.device.type, enabled=False):
        result = getattr(source, call.name)(*rest, **call.kwargs)
    return (
        overwrite(call.name, input, result) if type(result) is DistTensor else input.copy_(result)
    )


@covers("narrow_copy")
def _copy_of_view(call: Call) -> Any:
    method = getattr(Tensor, call.name.removesuffix("_copy"), None)
    if not call.name.endswith("_copy") or method is None or not call.args or "strided" in call.name:
        return NotImplemented
    views = method(*call.args, **call.kwargs)
    return tree_map_only(Tensor, lambda x: x.clone(memory_format=torch.contiguous_format), views)


RULES[torch.Tag.view_copy] = _copy_of_view
