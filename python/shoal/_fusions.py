"""The fused calls as operators: each one's checks, result shapes and gradient."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from shoal._operators import PLACE, backend_named, library, operators, register

Shape = tuple[int, ...]
Gradients = tuple[Tensor | None, ...]

_FLOATS = (torch.float16, torch.bfloat16, torch.float32)
# As in the gradients of the plain collectives.
_GRADIENT_TAG = 1


@dataclass
class Checker:
    """Checks a call's tensors against its input, before anything is sent."""

    name: str
    input: Tensor
    ranks: int

    def refusal(self, reason: str) -> ValueError:
        return ValueError(f"{self.name}: {reason}.")

    def check(self, role: str, tensor: Tensor | None, shape: Sequence[int]) -> None:
        if tensor is None:
            return
        if tensor.shape != tuple(shape):
            raise self.refusal(f"{role} has shape {tuple(tensor.shape)}, but needs {tuple(shape)}")
        if tensor.dtype != self.input.dtype:
            raise self.refusal(f"the input is {self.input.dtype}, but {role} is {tensor.dtype}")

    def check_floats(self) -> None:
        if self.input.dtype not in _FLOATS:
            raise self.refusal(f"the input is {self.input.dtype}, not float16, bfloat16 or float32")

    def gathered_shape(self) -> Shape:
        first, *rest = self.input.shape if self.input.dim() else (1,)
        return (first * self.ranks, *rest)

    def product_shape(self, other: Tensor, bias: Tensor | None) -> Shape:
        self.check_floats()
        if self.input.dim() < 2 or other.dim() != 2:
            dimensions = f"{self.input.dim()} and {other.dim()}"
            raise self.refusal(f"it takes 2 or more dimensions times 2, not {dimensions}")
        self.check("other", other, (self.input.shape[-1], other.shape[1]))
        self.check("bias", bias, other.shape[1:])
        return (*self.input.shape[:-1], other.shape[1])


def _all_gather_add_shapes(call: Checker, other: Tensor) -> list[Shape]:
    call.check("other", other, call.gathered_shape())
    return [call.gathered_shape()] * 2


def _norm_shapes(call: Checker, residual: Tensor, weight: Tensor, eps: float) -> list[Shape]:
    call.check_floats()
    call.check("residual", residual, call.input.shape)
    call.check("weight", weight, call.input.shape[-1:])
    return [tuple(call.input.shape)] * 2


def _all_gather_matmul_shapes(call: Checker, other: Tensor, bias: Tensor | None) -> list[Shape]:
    first, *rest = call.product_shape(other, bias)
    return [(first * call.ranks, *rest), call.gathered_shape()]


def _reduce_scatter_shapes(call: Checker, other: Tensor, bias: Tensor | None) -> list[Shape]:
    first, *rest = call.product_shape(other, bias)
    if first % call.ranks != 0:
        raise call.refusal(f"dimension 0, of {first}, does not divide among {call.ranks} ranks")
    return [(first // call.ranks, *rest)]


def _all_reduce_shapes(call: Checker, other: Tensor, bias: Tensor | None) -> list[Shape]:
    return [call.product_shape(other, bias)]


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
    """The gradients of this rank's own `left @ other + bias`."""
    left, other = ctx.saved_tensors
    needs, rows = ctx.needs_input_grad, grad.flatten(0, -2)
    return (
        grad @ other.t() if needs[0] else None,
        left.flatten(0, -2).t() @ rows if needs[1] else None,
        rows.sum(0) if needs[2] else None,
    )


def _all_gather_matmul_gradient(ctx: Any, grad: Tensor, gathered_grad: Tensor) -> Gradients:
    left, *rest = _product_gradient(ctx, grad)
    return None if left is None else _scattered(ctx, left + gathered_grad), *rest


def _reduce_scatter_gradient(ctx: Any, grad: Tensor) -> Gradients:
    whole = operators.all_gather(grad, 0, None, *ctx.arguments[-3:], _GRADIENT_TAG)
    return _product_gradient(ctx, whole)


def _all_reduce_gradient(ctx: Any, grad: Tensor) -> Gradients:
    return _product_gradient(ctx, _summed(ctx, grad))


# For each call, a function that checks the arguments after the input and gives the results' shapes.
SHAPES: dict[str, Callable[..., list[Shape]]] = {}


def _define(
    name: str,
    parameters: str,
    results: str,
    shapes: Callable[..., list[Shape]],
    gradient: Callable[..., Gradients],
    saved: Callable[[Any, Any], Sequence[Tensor]],
) -> None:
    def empty_results(input: Tensor, *arguments: Any) -> Any:
        *own, _group, _rank, ranks = arguments
        outs = tuple(input.new_empty(each) for each in shapes(Checker(name, input, ranks), *own))
        return outs if len(outs) > 1 else outs[0]

    def kernel(*arguments: Any) -> Any:
        outs = empty_results(*arguments)
        method = getattr(backend_named(*arguments[-3:]), name)
        method(*arguments[:-3], *(outs if isinstance(outs, tuple) else (outs, None)))
        return outs

    SHAPES[name] = shapes
    library.define(f"{name}(Tensor input, {parameters}, {PLACE}) -> {results}")
    library.impl(name, kernel, "CompositeExplicitAutograd")
    register(name, empty_results, gradient, saved)


_PAIR, _FACTORS = "(Tensor, Tensor)", "Tensor other, Tensor? bias"
_define(
    "all_gather_add",
    "Tensor other",
    _PAIR,
    _all_gather_add_shapes,
    _all_gather_add_gradient,
    lambda inputs, outs: (),
)
_define(
    "all_reduce_add_rms_norm",
    "Tensor residual, Tensor weight, float eps",
    _PAIR,
    _norm_shapes,
    _norm_gradient,
    lambda inputs, outs: (outs[1], inputs[2]),
)
_define(
    "all_gather_matmul",
    _FACTORS,
    _PAIR,
    _all_gather_matmul_shapes,
    _all_gather_matmul_gradient,
    lambda inputs, outs: (outs[1], inputs[1]),
)
_define(
    "matmul_reduce_scatter",
    _FACTORS,
    "Tensor",
    _reduce_scatter_shapes,
    _reduce_scatter_gradient,
    lambda inputs, outs: inputs[:2],
)
_define(
    "matmul_all_reduce",
    _FACTORS,
    "Tensor",
    _all_reduce_shapes,
    _all_reduce_gradient,
    lambda inputs, outs: inputs[:2],
)
