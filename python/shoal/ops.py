"""Blocking collectives on torch tensors, without the overhead of `torch.distributed`.

All ranks of the group make each call. The group's backend is Shoal, and by default it is the whole
job. `op` is "sum", "avg", "min", "max" or "prod". The calls compile, and sums and averages have
gradients.
"""

from collections.abc import Sequence
from typing import Any

import torch.distributed as dist
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from shoal._operators import check_tensor, operators, place_in
from shoal.pytorch import _adapter

__all__ = ["all_gather", "all_reduce", "all_reduce_", "reduce_scatter"]

_world = dist.distributed_c10d._world


def _dispatch(name: str, group: Any, tensor: Tensor, *arguments: Any) -> Tensor:
    check_tensor(name, "the input", tensor)
    if name != "all_gather" and not isinstance(op := arguments[-1], str):
        raise TypeError(f'{name}: op is a {type(op).__name__}, not a string such as "sum".')
    if any(isinstance(each, Tensor) for each in arguments):
        raise TypeError(f"{name}: dim and sizes take Python's numbers, not a tensor. Use tolist().")
    return getattr(operators, name)(tensor, *arguments, *place_in(name, group))


def _call(name: str, group: Any, tensor: Tensor, *arguments: Any) -> Tensor:
    if not is_dynamo_compiling():
        chosen = _world.default_pg if group is None else group
        result = None if chosen is None else getattr(_adapter(), name)(tensor, *arguments, chosen)
        if result is not None:
            return result
    return _dispatch(name, group, tensor, *arguments)


def _quantized(name: str, group: Any, tensor: Tensor, quantization: Any, op: str) -> Tensor:
    if not isinstance(quantization, str):
        raise TypeError(f'{name}: quantization is {quantization!r}, not "int8", "fp8" or None.')
    return _call(f"quantized_{name}", group, tensor, quantization, op)


def all_reduce_(
    tensor: Tensor,
    group: dist.ProcessGroup | None = None,
    *,
    op: str = "sum",
    quantization: str | None = None,
) -> Tensor:
    """Reduces all ranks' tensors in place, and returns the tensor.

    With a `quantization` of "int8" or "fp8", a sum or an average crosses between hosts in that
    form. That adds an error, which docs/clusters.md bounds.
    """
    if quantization is not None:
        return _quantized("all_reduce_", group, tensor, quantization, op)
    # `_call`, written out: its own cost would be a fifth of a small call's.
    if not is_dynamo_compiling():
        chosen = _world.default_pg if group is None else group
        if chosen is not None and _adapter().all_reduce_(tensor, op, chosen) is not None:
            return tensor
    return _dispatch("all_reduce_", group, tensor, op)


def all_reduce(
    tensor: Tensor,
    group: dist.ProcessGroup | None = None,
    *,
    op: str = "sum",
    quantization: str | None = None,
) -> Tensor:
    """The reduction of all ranks' tensors, as a new tensor. See `all_reduce_`."""
    if quantization is not None:
        return _quantized("all_reduce", group, tensor, quantization, op)
    return _call("all_reduce", group, tensor, op)


def all_gather(
    tensor: Tensor,
    group: dist.ProcessGroup | None = None,
    *,
    dim: int = 0,
    sizes: Sequence[int] | None = None,
) -> Tensor:
    """All ranks' tensors joined along `dim`. If their lengths there differ, `sizes` lists them."""
    return _call("all_gather", group, tensor, dim, sizes)


def reduce_scatter(
    tensor: Tensor,
    group: dist.ProcessGroup | None = None,
    *,
    dim: int = 0,
    sizes: Sequence[int] | None = None,
    op: str = "sum",
) -> Tensor:
    """This rank's part of the reduction, cut along `dim`: evenly, or into the lengths `sizes`."""
    return _call("reduce_scatter", group, tensor, dim, sizes, op)
