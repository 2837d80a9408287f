"""Rules for einsum and the products that are written with it, and for convolutions."""

import cmath
import string
from typing import Any

import torch
from torch import Tensor

from shoal._tensor.calls import Call, covers
from shoal._tensor.local_call import LocalCall


def has_finite_scales(call: Call) -> bool:
    """A rank scales zeros where it holds no part of a sum, and infinity would make them NaN."""
    return all(cmath.isfinite(call[name] or 0) for name in ("alpha", "beta"))


@covers("einsum")
def _einsum(call: Call) -> Any:
    equation, *operands = call.args
    if len(operands) == 1 and isinstance(operands[0], list | tuple):
        operands = list(operands[0])
    if not isinstance(equation, str) or not all(isinstance(each, Tensor) for each in operands):
        return NotImplemented
    # Whether torch widens such integers depends on the local shapes.
    if not all(x.is_floating_point() or x.is_complex() or x.dtype == torch.long for x in operands):
        return NotImplemented

    def compute(*parts: Tensor) -> Tensor:
        return torch.einsum(equation, *parts)

    options: dict[str, Any] = {"reorders": True, "is_product": len(operands) > 1}
    return LocalCall(
        call, {"equation": equation}, tensors=operands, compute=compute, **options
    ).run()


def _contract(a: Tensor, b: Tensor, ours: list[int], theirs: list[int]) -> Any:
    letters = list(string.ascii_letters)
    if a.ndim + b.ndim > len(letters) or a.dtype != b.dtype or len(ours) != len(theirs):
        return NotImplemented
    if not (a.is_floating_point() or a.is_complex() or a.dtype == torch.long):
        return NotImplemented
    left, right = letters[: a.ndim], letters[a.ndim : a.ndim + b.ndim]
    for own, other in zip(ours, theirs, strict=True):
        right[other] = left[own]
    kept = [each for each in left + right if (each in left) != (each in right)]
    if len(kept) != a.ndim + b.ndim - 2 * len(ours):
        return NotImplemented
    return torch.einsum(f"{''.join(left)},{''.join(right)}->{''.join(kept)}", a, b)


@covers("tensordot")
def _tensordot(call: Call) -> Any:
    a, b, dims = call["a"], call["b"], call["dims"]
    if isinstance(dims, int) and 0 <= dims <= min(a.ndim, b.ndim):
        dims = range(-dims, 0), range(dims)
    return _contract(a, b, *map(list, dims)) if isinstance(dims, list | tuple) else NotImplemented


@covers("inner")
def _inner(call: Call) -> Any:
    a, b = call.tensors
    if not (a.ndim and b.ndim):
        return a * b
    return _contract(a, b, [-1], [-1]) if a.shape[-1] == b.shape[-1] else NotImplemented


@covers("addbmm addmv baddbmm", in_place=True)
def _added_product(call: Call) -> Any:
    if not has_finite_scales(call) or call["out_dtype"]:
        return NotImplemented
    return LocalCall(call, {}, is_product=not call.in_place).run()


@covers("outer ger")
def _outer(call: Call) -> Any:
    return LocalCall(call, {}).run()


@covers("addr", in_place=True)
def _addr(call: Call) -> Any:
    input, left, right = call.tensors
    if not call.in_place and left.ndim == right.ndim == 1:
        call = call.replace(input=input.expand(*left.shape, *right.shape))
    return LocalCall(call, {"rule": "m n, m, n -> m n"}).run()


@covers("cdist")
def _cdist(call: Call) -> Any:
    return LocalCall(call, {"rule": "... p m, ... r m -> ... p r"}).run()


@covers("conv1d conv2d conv3d conv_transpose1d conv_transpose2d conv_transpose3d")
def _convolution(call: Call) -> Any:
    def compute(input: Tensor, weight: Tensor, *bias: Tensor) -> Tensor:
        groups = call["groups"]
        if groups > 1 and len(weight):
            groups = groups * len(weight) // call["weight"].shape[0]
        return call.on(input, weight, *bias, groups=groups)

    names = "stride", "padding", "dilation", "output_padding", "groups"
    arguments = {x: tuple(call[x]) if isinstance(call[x], list) else call[x] for x in names}
    return LocalCall(call, arguments, compute=compute, is_product=True).run()
