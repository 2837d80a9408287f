"""Handlers for the operators on lists that optimisers use: `_foreach_*`, `_fused_*` and `_amp_*`.

Each runs once on the local tensors, wherever those of one position are sharded alike.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import _foreach_supported_types as optimizers_types
from torch.utils._foreach_utils import _foreach_supported_types as clippings_types

from shoal._plans import current_policy
from shoal._tensor import collectives
from shoal._tensor.dispatch import Function, handles
from shoal._tensor.ops.reductions import widened
from shoal._tensor.planning import end_write, needs_gradient
from shoal._tensor.spec import Spec, replicated
from shoal._tensor.tags import OWN, function_tag
from shoal._tensor.tensor import DistTensor, local_of, wrap

_POINTWISE = """
    abs acos add addcdiv addcmul asin atan ceil clamp_max clamp_min clone copy cos cosh div erf erfc
    exp expm1 floor frac lerp lgamma log log10 log1p log2 maximum minimum mul neg pow reciprocal
    round rsqrt sigmoid sign sin sinh sqrt sub tan tanh trunc zero
"""
_LISTS = list, tuple


def _is_simple(tensor: DistTensor) -> bool:
    """Whether its local tensor holds true values, in memory that a write should reach."""
    return not (tensor._spec.partial_axes or tensor._spec.upcast or tensor._view_source)


def _common_spec(operands: Sequence[Any]) -> Spec | bool:
    """The spec by which an elementwise call can run on the local tensors, with the first operand's
    shape. True if it has no DistTensor, and False if it cannot."""
    spec, others = None, []
    for each in operands:
        if type(each) is DistTensor:
            if not _is_simple(each):
                return False
            if spec is None and (each._spec.shape or each is operands[0]):
                spec = each._spec
            elif spec is None or each._spec.compact is not spec.compact:
                others.append(each)
        elif isinstance(each, Tensor):
            others.append(each)
    if spec is None:
        return not any(type(each) is DistTensor for each in others)
    for each in others:
        if type(each) is DistTensor and (each.ndim or each._spec.mesh != spec.mesh):
            return False
        # A scalar's gradient would have to be summed over the shards.
        if not spec.replicated and (each.ndim or each is operands[0] or needs_gradient(each)):
            return False
        if each.ndim and each.shape != spec.shape:
            return False
    return spec


def _local(value: Any) -> Any:
    if type(value) in _LISTS:
        return [local_of(each) if type(each) is DistTensor else each for each in value]
    return local_of(value) if type(value) is DistTensor else value


def _scalar(value: Any) -> Any:
    """A factor such as that of clipping applies to the plain tensors of a list too."""
    return value.full() if type(value) is DistTensor else value


def _one_by_one(method: str, row: Sequence[Any], kwargs: dict[str, Any]) -> Tensor:
    first, *rest = row
    if method.startswith("addc") and len(rest) == 3:
        kwargs = kwargs | {"value": rest.pop()}
    # As methods, these two take no number and have no form in place.
    method = method.replace("maximum", "clamp_min").replace("minimum", "clamp_max")
    tensor = first if isinstance(first, Tensor) else torch.tensor(first)
    return getattr(tensor, method)(*rest, **kwargs)


@handles(" ".join(f"_foreach_{x} _foreach_{x}_" for x in _POINTWISE.split()), torch)
def _pointwise(func: Function, *args: Any, **kwargs: Any) -> Any:
    method = func.__name__.removeprefix("_foreach_")
    lengths = {len(each) for each in args if type(each) in _LISTS}
    if len(lengths) != 1 or any(isinstance(x, (Tensor, *_LISTS)) for x in kwargs.values()):
        return NotImplemented
    (count,), args = lengths, tuple(map(_scalar, args))
    # A tensor with a dimension holds a number for each position.
    args = tuple(
        x.tolist() if isinstance(x, Tensor) and x.shape == (count,) and len(args) == 4 else x
        for x in args
    )
    rows = list(zip(*(x if type(x) in _LISTS else [x] * count for x in args), strict=True))
    specs = list(map(_common_spec, rows))
    # Positions may share a tensor, so their order counts.
    if not all(specs):
        results = [_one_by_one(method, row, kwargs) for row in rows]
        return results if method.endswith("_") else tuple(results)
    results = func(*map(_local, args), **kwargs)
    if method.endswith("_"):
        return list(map(end_write, args[0]))
    return tuple(
        result if spec is True else wrap(result, spec.dense)  # type: ignore[union-attr]
        for result, spec in zip(results, specs, strict=True)
    )


@handles("_foreach_max", torch)
def _max(func: Function, tensors: Sequence[Tensor]) -> tuple[Tensor, ...]:
    return tuple(each.amax() for each in tensors)


@handles("_foreach_mm", torch)
def _products(func: Function, lefts: Sequence[Tensor], rights: Sequence[Tensor]) -> Any:
    return tuple(left.mm(right) for left, right in zip(lefts, rights, strict=True))


def _reduce_over_shards(data: Tensor, op: str, specs: Sequence[Spec], tag: int) -> Tensor:
    """Reduces over every axis that shards any of the specs, which lie on one mesh."""
    ranks = tuple(sorted(specs[0].group(sorted({x for each in specs for x in each.sharded_axes}))))
    collectives.ensure_groups(specs[0], data.device)
    return collectives.all_reduce(data, op, ranks, hash((tag, *(each.tag for each in specs))))


def _sharded_norms(tensors: list[DistTensor], order: float, dtype: Any) -> list[Tensor]:
    """One all-reduce gives them all."""
    parts = [local_of(each) for each in tensors]
    specs, device = [each._spec for each in tensors], parts[0].device
    op = {math.inf: "max", -math.inf: "min"}.get(order, "sum")
    power = order if op == "sum" and order else 1
    # Of the replicas that meet in the all-reduce, only the first counts.
    axes = {axis for each in specs for axis in each.sharded_axes}
    first = {x: x.group(sorted(axes - x.varying_axes))[0] == x.rank for x in set(specs)}
    own = [index for index, part in enumerate(parts) if first[specs[index]] and part.numel()]
    terms = torch.full([len(parts)], math.inf if op == "min" else 0, dtype=torch.float64)
    terms = terms.to(device)
    if own:
        norms = [
            torch.linalg.vector_norm(widened(parts[x]), order, dtype=_wide(dtype)) for x in own
        ]
        terms[own] = torch.stack(norms).double() ** power
    tag = hash(tuple(each._tags[OWN] for each in tensors))
    totals = _reduce_over_shards(terms, op, specs, tag) ** (1 / power)
    spec = replicated((), specs[0].mesh, specs[0].rank)
    return [
        wrap(total.to((dtype or part.dtype).to_real(), copy=True), spec)
        for total, part in zip(totals.unbind(), parts, strict=True)
    ]


def _wide(dtype: Any) -> Any:
    return torch.float32 if dtype in (torch.float16, torch.bfloat16) else dtype


@handles("_foreach_norm", torch)
def _norm(
    func: Function, tensors: Sequence[Tensor], ord: float = 2, dtype: Any = None
) -> tuple[Tensor, ...]:
    batches: dict[Any, list[int]] = {}
    for index, each in enumerate(tensors if current_policy.get() != "strict" else ()):
        if type(each) is DistTensor and _is_simple(each) and not needs_gradient(each._local):
            inexact = each.dtype.is_floating_point or each.dtype.is_complex
            if inexact and each._spec.shape.numel():
                batches.setdefault((each._spec.mesh, each.device), []).append(index)
    found: dict[int, Tensor] = {}
    for indices in batches.values():
        norms = _sharded_norms([tensors[index] for index in indices], float(ord), dtype)
        found.update(zip(indices, norms, strict=True))
    return tuple(
        found[index] if index in found else torch.linalg.vector_norm(each, ord, dtype=dtype)
        for index, each in enumerate(tensors)
    )


@handles("_fused_adam_ _fused_adamw_ _fused_sgd_ _fused_adagrad_", torch)
def _fused_step(func: Function, *lists: Sequence[Tensor], **options: Any) -> Any:
    """A list is empty if an option leaves its state out. The steps' counts are scalars."""
    if not lists or any(type(each) not in _LISTS for each in lists):
        return NotImplemented
    used = [each for each in lists if each]
    if not all(map(_common_spec, zip(*used, strict=True))):
        return NotImplemented
    func(*map(_local, lists), **{name: _scalar(each) for name, each in options.items()})
    for tensors in used:
        for each in tensors:
            end_write(each)
    return None


@handles("_amp_foreach_non_finite_check_and_unscale_", torch)
def _unscale(func: Function, tensors: Sequence[Tensor], found: Tensor, factor: Tensor) -> Any:
    """An infinity in any shard must make all ranks skip the step."""
    sharded = [each for each in tensors if type(each) is DistTensor]
    if type(found) is DistTensor or not all(map(_is_simple, sharded)):
        return NotImplemented
    func(_local(tensors), found, _scalar(factor))
    meshes: dict[Any, list[Spec]] = {}
    for each in sharded:
        meshes.setdefault(end_write(each)._spec.mesh, []).append(each._spec)
    for specs in meshes.values():
        found.copy_(_reduce_over_shards(found, "max", specs, function_tag(func)))
    return None


# torch chooses the operators on lists only for the types that are named here.
optimizers_types.append(DistTensor)
clippings_types.append(DistTensor)
