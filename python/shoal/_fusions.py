"""The fused calls as operators: each one's checks, result shapes and gradient."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from shoal._operators import PLACE, backend_named, library, operators, register

Shape = tuple[int, ...]
Result = tuple[Shape, torch.dtype]
Gradients = tuple[Tensor | None, ...]

_FLOATS = (torch.float16, torch.bfloat16, torch.float32)
# As in the gradients of the plain collectives.
_GRADIENT_TAG = 1


def _either(dtypes: Sequence[torch.dtype]) -> str:
    *others, last = (str(each).removeprefix("torch.") for each in dtypes)
    return f"{', '.join(others)} or {last}" if others else last


@dataclass
class Checker:
    """Checks a call's tensors against its input, before anything is sent."""

    name: str
    input: Tensor
    ranks: int

    def refusal(self, reason: str) -> ValueError:
        return ValueError(f"{self.name}: {reason}.")

    def check(
        self, role: str, tensor: Tensor | None, shape: Sequence[int], *dtypes: torch.dtype
    ) -> None:
        """Without `dtypes`, it must have the input's."""
        if tensor is None:
            return
        if tensor.shape != tuple(shape):
            raise self.refusal(f"{role} has shape {tuple(tensor.shape)}, but needs {tuple(shape)}")
        if dtypes and dtypes != (self.input.dtype,):
            self.check_dtype(role, tensor.dtype, dtypes)
        elif tensor.dtype != self.input.dtype:
            raise self.refusal(f"the input is {self.input.dtype}, but {role} is {tensor.dtype}")

    def check_dtype(self, role: str, dtype: torch.dtype, allowed: Sequence[torch.dtype]) -> None:
        if dtype not in allowed:
            raise self.refusal(f"{role} is {dtype}, not {_either(allowed)}")

    def check_scale(
        self, role: str, scale: Tensor | None, shapes: Sequence[Shape], *dtypes: torch.dtype
    ) -> None:
        """It has one element, or one of `shapes`."""
        if scale is None:
            return
        if scale.numel() != 1 and all(scale.shape != shape for shape in shapes):
            needed = f"{shapes[0]} or one element"
            raise self.refusal(f"{role} has shape {tuple(scale.shape)}, but needs {needed}")
        self.check_dtype(role, scale.dtype, dtypes)

    def gathered_shape(self) -> Shape:
        first, *rest = self.input.shape if self.input.dim() else (1,)
        return (first * self.ranks, *rest)


class Product(NamedTuple):
    """A product's arguments after the input, in the order of its operator."""

    other: Tensor
    bias: Tensor | None
    addend: Tensor | None
    row_scale: Tensor | None
    column_scale: Tensor | None
    antiquant_scale: Tensor | None
    antiquant_offset: Tensor | None
    out_dtype: torch.dtype


def _all_gather_add_results(call: Checker, other: Tensor) -> list[Result]:
    call.check("other", other, call.gathered_shape())
    return [(call.gathered_shape(), call.input.dtype)] * 2


def _norm_results(call: Checker, residual: Tensor, weight: Tensor, eps: float) -> list[Result]:
    call.check_dtype("the input", call.input.dtype, _FLOATS)
    call.check("residual", residual, call.input.shape)
    call.check("weight", weight, call.input.shape[-1:])
    return [(tuple(call.input.shape), call.input.dtype)] * 2


def _check_int8_product(call: Checker, product: Product) -> None:
    rows, columns = tuple(call.input.shape[:-1]), product.other.shape[1]
    call.check("bias", product.bias, (columns,), torch.int32, *_FLOATS)
    row_shapes = [rows, (*rows, 1), (math.prod(rows),)]
    call.check_scale("row_scale", product.row_scale, row_shapes, torch.float32)
    column_shapes = [(columns,), (1, columns)]
    call.check_scale("column_scale", product.column_scale, column_shapes, *_FLOATS, torch.int64)
    call.check_dtype("out_dtype", product.out_dtype, _FLOATS)


def _check_float_product(call: Checker, product: Product) -> None:
    columns, dtype = product.other.shape[1], call.input.dtype
    call.check("bias", product.bias, (columns,))
    if product.row_scale is not None or product.column_scale is not None:
        raise call.refusal(f"row_scale and column_scale need an int8 input, not {dtype}")
    if product.out_dtype != dtype:
        raise call.refusal(f"out_dtype is {product.out_dtype}, but must be the input's {dtype}")
    if product.other.dtype == torch.int8 and product.antiquant_scale is None:
        raise call.refusal("only other is int8, so it needs an antiquant_scale")
    shapes = [(columns,), (1, columns)]
    call.check_scale("antiquant_scale", product.antiquant_scale, shapes, *_FLOATS)
    call.check_scale("antiquant_offset", product.antiquant_offset, shapes, *_FLOATS)


def _product_results(collective: str, call: Checker, *arguments: Any) -> list[Result]:
    input, product = call.input, Product(*arguments)
    other, dtype = product.other, product.out_dtype
    call.check_dtype("the input", input.dtype, (*_FLOATS, torch.int8))
    if input.dim() < 2 or other.dim() != 2:
        dimensions = f"{input.dim()} and {other.dim()}"
        raise call.refusal(f"it takes 2 or more dimensions times 2, not {dimensions}")
    is_antiquant = other.dtype == torch.int8 and input.dtype != torch.int8
    other_dtype = torch.int8 if is_antiquant else input.dtype
    call.check("other", other, (input.shape[-1], other.shape[1]), other_dtype)
    has_antiquant = product.antiquant_scale is not None or product.antiquant_offset is not None
    if has_antiquant and not is_antiquant:
        raise call.refusal("antiquant_scale and antiquant_offset need a float input and int8 other")
    (_check_int8_product if input.dtype == torch.int8 else _check_float_product)(call, product)

    first, rest = input.shape[0], (*input.shape[1:-1], other.shape[1])
    if collective == "all_gather":
        first = first * call.ranks
    call.check("addend", product.addend, (first, *rest), dtype)
    if collective == "all_gather":
        return [((first, *rest), dtype), (call.gathered_shape(), input.dtype)]
    if collective == "all_reduce":
        return [((first, *rest), dtype)]
    if first % call.ranks != 0:
        raise call.refusal(f"dimension 0, of {first}, does not divide among {call.ranks} ranks")
    return [((first // call.ranks, *rest), dtype)]


def _summed(ctx: Any, grad: Tensor) -> Tensor:
    return operators.all_reduce(grad, "sum", *ctx.arguments[-3:], _GRADIENT_TAG)


def _scattered(ctx: Any, grad: Tensor) -> Tensor:
    part = operators.reduce_scatter(grad, 0, None, "sum", *ctx.arguments[-3:], _GRADIENT_TAG)
    return part.reshape(ctx.shape)


def _all_gather_add_gradient(ctx: Any, grad: Tensor, gathered_grad: Tensor) -> Gradients:
    return _scattered(ctx, grad + gathered_grad) if ctx.needs_input_grad[0] else None, grad


def _norm_gradient(ctx: Any, grad: Tensor, total_grad: Tensor) -> Gradients:
    total, weight = ctx.saved_tensors
    scale = (total.float().square().mean(-1, keepdim=True) + ctx.arguments[0]).rsqrt()
    normed, weighted = total * scale, grad.float() * weight
    along = (weighted * normed).mean(-1, keepdim=True)
    own = (scale * (weighted - normed * along) + total_grad).to(total.dtype)
    summed = _summed(ctx, own) if ctx.needs_input_grad[0] else None
    return summed, own, (grad * normed).sum_to_size(weight.shape).to(weight.dtype)


def _product_gradient(ctx: Any, grad: Tensor) -> Gradients:
    """The gradients of this rank's own `left @ other + bias + addend`."""
    left, other, scale, offset = ctx.saved_tensors
    needs, rows = ctx.needs_input_grad, grad.flatten(0, -2)
    if any(needs[4:]) or (needs[2] and left.dtype == torch.int8):
        raise NotImplementedError(
            "a product has no gradient for a scale, an offset or the bias of two int8 matrices. "
            "Detach them."
        )
    if needs[0] and scale is not None:
        shifted = other.float() if offset is None else other.float() + offset.flatten()
        other = (shifted * scale.flatten()).to(grad.dtype)
    return (
        grad @ other.t() if needs[0] else None,
        left.flatten(0, -2).t() @ rows if needs[1] else None,
        rows.sum(0) if needs[2] else None,
        grad if needs[3] else None,
    )


def _all_gather_matmul_gradient(ctx: Any, grad: Tensor, gathered_grad: Tensor) -> Gradients:
    left, *rest = _product_gradient(ctx, grad)
    return None if left is None else _scattered(ctx, left + gathered_grad), *rest


def _reduce_scatter_gradient(ctx: Any, grad: Tensor) -> Gradients:
    whole = operators.all_gather(grad, 0, None, *ctx.arguments[-3:], _GRADIENT_TAG)
    return _product_gradient(ctx, whole)


def _all_reduce_gradient(ctx: Any, grad: Tensor) -> Gradients:
    return _product_gradient(ctx, _summed(ctx, grad))


# For each call, a function that checks the arguments after the input and describes the results.
RESULTS: dict[str, Callable[..., list[Result]]] = {}


def run(backend: Any, name: str, arguments: Sequence[Any], outs: Sequence[Tensor | None]) -> None:
    """Makes a checked call. The backend reads the result's type from its output."""
    given = (each for each in arguments if not isinstance(each, torch.dtype))
    getattr(backend, name)(*given, *(*outs, None)[:2])


def _define(
    name: str,
    parameters: str,
    returns: str,
    results: Callable[..., list[Result]],
    gradient: Callable[..., Gradients],
    saved: Callable[[Any, Any], Sequence[Tensor | None]],
) -> None:
    def empty_results(input: Tensor, *arguments: Any) -> Any:
        *own, _group, _rank, ranks = arguments
        described = results(Checker(name, input, ranks), *own)
        outs = tuple(input.new_empty(shape, dtype=dtype) for shape, dtype in described)
        return outs if len(outs) > 1 else outs[0]

    def kernel(*arguments: Any) -> Any:
        outs = empty_results(*arguments)
        backend = backend_named(*arguments[-3:])
        run(backend, name, arguments[:-3], outs if isinstance(outs, tuple) else (outs,))
        return outs

    RESULTS[name] = results
    library.define(f"{name}(Tensor input, {parameters}, {PLACE}) -> {returns}")
    library.impl(name, kernel, "CompositeExplicitAutograd")
    register(name, empty_results, gradient, saved)


_PAIR = "(Tensor, Tensor)"
_FACTORS = ", ".join(
    ["Tensor other", *(f"Tensor? {name}" for name in Product._fields[1:-1]), "ScalarType out_dtype"]
)
_define(
    "all_gather_add",
    "Tensor other",
    _PAIR,
    _all_gather_add_results,
    _all_gather_add_gradient,
    lambda inputs, outs: (),
)
_define(
    "all_reduce_add_rms_norm",
    "Tensor residual, Tensor weight, float eps",
    _PAIR,
    _norm_results,
    _norm_gradient,
    lambda inputs, outs: (outs[1], inputs[2]),
)
_define(
    "all_gather_matmul",
    _FACTORS,
    _PAIR,
    partial(_product_results, "all_gather"),
    _all_gather_matmul_gradient,
    lambda inputs, outs: (outs[1], inputs[1], *inputs[6:8]),
)
_define(
    "matmul_reduce_scatter",
    _FACTORS,
    "Tensor",
    partial(_product_results, "reduce_scatter"),
    _reduce_scatter_gradient,
    lambda inputs, outs: (*inputs[:2], *inputs[6:8]),
)
_define(
    "matmul_all_reduce",
    _FACTORS,
    "Tensor",
    partial(_product_results, "all_reduce"),
    _all_reduce_gradient,
    lambda inputs, outs: (*inputs[:2], *inputs[6:8]),
)
