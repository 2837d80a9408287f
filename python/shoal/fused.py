"""Collectives fused with arithmetic, on torch tensors and a process group of the backend "shoal".

Each call blocks, and all ranks of the group make it. Ranks' parts are joined or cut along
dimension 0. None is differentiable.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from shoal.pytorch import _backend_of

__all__ = [
    "all_gather_add",
    "all_gather_matmul",
    "all_reduce_add_rms_norm",
    "matmul_all_reduce",
    "matmul_reduce_scatter",
]

_FLOATS = (torch.float16, torch.bfloat16, torch.float32)


class _Checker:
    """Checks a call's tensors against its input, before anything is sent."""

    def __init__(self, name: str, input: Tensor, group: Any, any_type: bool = False) -> None:
        self._name, self._input = name, input
        self.check("input", input, input.shape)
        if not any_type and input.dtype not in _FLOATS:
            raise self.refusal(f"the input is {input.dtype}, not float16, bfloat16 or float32")
        if not dist.is_initialized():
            raise self.refusal('call torch.distributed.init_process_group("shoal") first')
        if dist.get_rank(group) < 0:
            raise self.refusal("this rank is not in the group")
        self.backend: Any = _backend_of(group or dist.group.WORLD)
        if self.backend is None:
            raise self.refusal(f'the group\'s backend is "{dist.get_backend(group)}", not "shoal"')
        self.ranks: int = dist.get_world_size(group)

    def refusal(self, reason: str) -> ValueError:
        return ValueError(f"{self._name}: {reason}.")

    def check(self, role: str, tensor: Tensor | None, shape: Sequence[int]) -> None:
        if tensor is None:
            return
        if type(tensor) not in (Tensor, torch.nn.Parameter):
            raise self.refusal(f"{role} is a {type(tensor).__name__}, not a plain tensor")
        if tensor.shape != tuple(shape):
            raise self.refusal(f"{role} has shape {tuple(tensor.shape)}, but needs {tuple(shape)}")
        if tensor.dtype != self._input.dtype:
            raise self.refusal(f"the input is {self._input.dtype}, but {role} is {tensor.dtype}")
        if tensor.requires_grad and torch.is_grad_enabled():
            raise self.refusal(
                f"{role} requires a gradient, and there is none. Use torch.no_grad()"
            )

    def output(self, out: Tensor | None, shape: Sequence[int]) -> Tensor:
        self.check("out", out, shape)
        return self._input.new_empty(shape) if out is None else out

    def gathered_shape(self) -> tuple[int, ...]:
        first, *rest = self._input.shape or (1,)
        return (first * self.ranks, *rest)

    def multiply(
        self,
        method: Callable[..., None],
        leading: Sequence[int],
        other: Tensor,
        bias: Tensor | None,
        out: Tensor | None,
        gather_out: Tensor | None = None,
    ) -> Tensor:
        if self._input.dim() < 2 or other.dim() != 2:
            dimensions = f"{self._input.dim()} and {other.dim()}"
            raise self.refusal(f"it takes 2 or more dimensions times 2, not {dimensions}")
        self.check("other", other, (self._input.shape[-1], other.shape[1]))
        self.check("bias", bias, other.shape[1:])
        out = self.output(out, (*leading, other.shape[1]))
        transposed = not other.is_contiguous()
        method(self._input, other.t() if transposed else other, transposed, bias, out, gather_out)
        return out


def all_gather_add(
    input: Tensor,
    other: Tensor,
    *,
    group: dist.ProcessGroup | None = None,
    out: Tensor | None = None,
    gather_out: Tensor | None = None,
) -> Tensor:
    """`all_gather(input) + other`. `gather_out` gets the all-gather, and `out` may be `other`."""
    call = _Checker("all_gather_add", input, group, any_type=True)
    call.check("other", other, call.gathered_shape())
    call.check("gather_out", gather_out, call.gathered_shape())
    out = call.output(out, call.gathered_shape())
    call.backend.all_gather_add(input, other, out, gather_out)
    return out


def all_reduce_add_rms_norm(
    input: Tensor,
    residual: Tensor,
    weight: Tensor,
    eps: float = 1e-6,
    *,
    group: dist.ProcessGroup | None = None,
    out: Tensor | None = None,
    sum_out: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """`rms_norm(s) * weight` over the last dimension, and `s = all_reduce(input) + residual`.

    `out` and `sum_out` may each be `input` or `residual`.
    """
    call = _Checker("all_reduce_add_rms_norm", input, group)
    call.check("residual", residual, input.shape)
    call.check("weight", weight, input.shape[-1:])
    call.check("sum_out", sum_out, input.shape)
    total, out = call.output(sum_out, input.shape), call.output(out, input.shape)
    call.backend.all_reduce_add_rms_norm(input, residual, weight, eps, out, total)
    return out, total


def all_gather_matmul(
    input: Tensor,
    other: Tensor,
    bias: Tensor | None = None,
    *,
    group: dist.ProcessGroup | None = None,
    out: Tensor | None = None,
    gather_out: Tensor | None = None,
) -> Tensor:
    """`all_gather(input) @ other + bias`. `gather_out` gets the all-gather."""
    call = _Checker("all_gather_matmul", input, group)
    call.check("gather_out", gather_out, call.gathered_shape())
    leading = call.gathered_shape()[:-1]
    return call.multiply(call.backend.all_gather_matmul, leading, other, bias, out, gather_out)


def matmul_reduce_scatter(
    input: Tensor,
    other: Tensor,
    bias: Tensor | None = None,
    *,
    group: dist.ProcessGroup | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """This rank's part of the sum of every rank's `input @ other + bias`."""
    call = _Checker("matmul_reduce_scatter", input, group)
    first, *rest = input.shape[:-1] or (0,)
    if first % call.ranks != 0:
        raise call.refusal(f"dimension 0, of {first}, does not divide among {call.ranks} ranks")
    leading = first // call.ranks, *rest
    return call.multiply(call.backend.matmul_reduce_scatter, leading, other, bias, out)


def matmul_all_reduce(
    input: Tensor,
    other: Tensor,
    bias: Tensor | None = None,
    *,
    group: dist.ProcessGroup | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """The sum of every rank's `input @ other + bias`."""
    call = _Checker("matmul_all_reduce", input, group)
    return call.multiply(call.backend.matmul_all_reduce, input.shape[:-1], other, bias, out)
