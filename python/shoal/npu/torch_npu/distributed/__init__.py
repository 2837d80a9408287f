"""The backend "hccl", and the calls that torch_npu adds to `torch.distributed`."""

from typing import Any

import torch
import torch.distributed as dist

from torch_npu.distributed._backend import is_hccl_available, register
from torch_npu.distributed._names import _group_named
from torch_npu.distributed.distributed_c10d import (
    all_gather_into_tensor_uneven,
    reduce_scatter_tensor_uneven,
)

__all__ = [
    "_group_named",
    "_make_hccl_premul_sum",
    "all_gather_into_tensor_uneven",
    "is_hccl_available",
    "reduce_scatter_tensor_uneven",
    "register",
]


def _make_hccl_premul_sum(factor: float | torch.Tensor) -> dist.ReduceOp:
    """A sum of each rank's input times its `factor`, which may be a tensor of one element."""
    return dist._make_nccl_premul_sum(factor if torch.is_tensor(factor) else float(factor))


def __getattr__(name: str) -> Any:
    if name.startswith("_") or not hasattr(dist, name):
        raise AttributeError(f"Shoal's stand-in for {__name__} has no attribute {name!r}")
    return getattr(dist, name)
