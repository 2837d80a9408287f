"""Handlers for reductions, whose results are partial, and for cumsum."""

import functools
from typing import Any

import torch
from torch import Tensor

from shoal._plans import policy
from shoal._tensor.dispatch import Function, handles
from shoal._tensor.ops.views import sizes_of
from shoal._tensor.planning import needs_gradient, padded, prepare_arithmetic
from shoal._tensor.redistribution import as_replica, from_replica, identity
from shoal._tensor.spec import Spec
from shoal._tensor.tensor import DistTensor, distribute, local_of, wrap


def dims_of(dim: Any, tensor: Tensor) -> list[int]:
    """The dimensions that a reduction covers, once a plan has accepted them."""
    count = len(tensor.shape)
    given = [dim] if isinstance(dim, int) else dim or range(count)
    return sorted(each % count for each in given) if count else []


def widened(local: Tensor) -> Tensor:
    """Upcasts 16-bit floats, since torch too does their arithmetic in 32 bits."""
    return local.float() if local.dtype in (torch.float16, torch.bfloat16) else local


@handles("sum mean")
def _sum(
    func: Function, input: DistTensor, dim: Any = None, keepdim: bool = False, dtype: Any = None
) -> DistTensor:
    dim, input = sizes_of(dim), input if dtype is None else input.to(dtype)
    call, (local,) = prepare_arithmetic(func.__name__, [input], dim=dim, keepdim=keepdim)
    if call.divisor is None or not (local.is_floating_point() or local.is_complex()):
        return wrap(func(local, dim, keepdim, dtype=dtype and local.dtype), call.output)
    return wrap((widened(local).sum(dim, keepdim) / call.divisor).to(local.dtype), call.output)


class _PartialReduction(torch.autograd.Function):  # type: ignore[misc]
    """The gradient of a partial maximum, minimum or product depends on what other ranks hold."""

    @staticmethod
    def forward(
        ctx: Any, local: Tensor, reduce: Function, slope: Function, source: Spec, target: Spec
    ) -> Tensor:
        ctx.save_for_backward(local)
        ctx.slope, ctx.source, ctx.target = slope, source, target
        return reduce(local)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        source, target = ctx.source.with_upcast(False), ctx.target.with_upcast(False)
        input, gradient = wrap(ctx.saved_tensors[0], source), as_replica(gradient, target)
        with policy("auto"):
            found = ctx.slope(input, wrap(gradient, target.without_partial))
        local = local_of(found.redistribute(source.without_partial.layout))
        return from_replica(local, source), None, None, None, None


def _partial(
    rule: str, input: DistTensor, dim: Any, keepdim: bool, reduce: Function, slope: Function
) -> DistTensor:
    call, (local,) = prepare_arithmetic(rule, [input], dim=dim, keepdim=keepdim)
    if call.output.partial_axes and needs_gradient(local):
        result = _PartialReduction.apply(local, reduce, slope, call.inputs[0], call.output)
        return wrap(result, call.output)
    return wrap(reduce(local), call.output)


@handles("amax amin")
def extremum(func: Function, input: DistTensor, dim: Any = (), keepdim: bool = False) -> DistTensor:
    dim = sizes_of(() if dim is None else dim)

    def reduce(local: Tensor) -> Tensor:
        empty = [each for each in dims_of(dim, local) if input.shape[each]]
        return func(padded(local, empty, identity(func.__name__[1:], local.dtype)), dim, keepdim)

    def slope(x: Tensor, gradient: Tensor) -> Tensor:
        """Equal extremes share the gradient."""
        x = x.detach()
        hits = ((x == func(x, dim, True)) | x.isnan()).to(gradient.dtype)
        if len(gradient.shape) != len(x.shape):
            gradient = functools.reduce(torch.unsqueeze, dims_of(dim, x), gradient)
        return hits * (gradient / hits.sum(dim, True))

    return _partial(func.__name__, input, None if dim == () else dim, keepdim, reduce, slope)


@handles("prod")
def _prod(
    func: Function, input: DistTensor, dim: Any = None, keepdim: bool = False, dtype: Any = None
) -> DistTensor:
    input = input if dtype is None else input.to(dtype)
    along = () if dim is None else (dim, keepdim)

    def reduce(local: Tensor) -> Tensor:
        return local.prod(*along, dtype=dtype and local.dtype)

    def slope(x: DistTensor, gradient: DistTensor) -> Tensor:
        """Zeros make this delicate, so torch differentiates the whole."""
        whole, seed, again = x.full(), gradient.full(), torch.is_grad_enabled()
        with torch.enable_grad():
            result = reduce(whole.requires_grad_())
            (found,) = torch.autograd.grad(result, whole, seed, create_graph=again)
        return distribute(found, x._spec.without_partial.layout)

    return _partial("prod", input, dim, keepdim, reduce, slope)


@handles("cumsum")
def _cumsum(func: Function, input: DistTensor, dim: int, dtype: Any = None) -> Any:
    input = input if dtype is None else input.to(dtype)
    if input.is_complex():
        return NotImplemented
    call, (local,) = prepare_arithmetic("cumsum", [input], dim=dim)
    if not (merge := call.merge):
        return wrap(func(local, dim, dtype=dtype and local.dtype), call.output)
    if local.is_floating_point():
        (totals,) = merge.gather(local.sum(dim, True, dtype=torch.float64), varying=True)
        sums, dtype = widened(local).cumsum(dim), local.dtype
    else:
        totals, sums = merge.all_gather(local.sum(dim, True)), local.cumsum(dim)
    before = totals[: merge.position].sum(0).to(sums.dtype)
    return wrap((sums + before).to(dtype or sums.dtype), call.output)
