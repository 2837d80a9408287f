"""Gives DeepSpeed's inference `shoal.ops`, since it bypasses the group's backend on a CPU."""

import functools
from typing import Any

import torch
import torch.distributed as dist
from deepspeed.comm import ReduceOp
from deepspeed.comm.torch import TorchBackend

from shoal import ops

_CPU = torch.device("cpu")


@torch.compiler.assume_constant_result  # type: ignore[misc]
def _is_shoal(group_name: str) -> bool:
    group = dist.distributed_c10d._resolve_process_group(group_name)
    return bool(group._get_backend(_CPU).name() == "shoal")


@functools.cache
def install() -> None:
    original = TorchBackend.inference_all_reduce

    def inference_all_reduce(self: Any, tensor: torch.Tensor, op: Any, group: Any = None) -> Any:
        if not tensor.is_cpu or not _is_shoal((group or dist.group.WORLD).group_name):
            return original(self, tensor, op, group)
        # DeepSpeed passes a gradient through unchanged, where `shoal.ops` would sum it.
        if op != ReduceOp.SUM or (tensor.requires_grad and torch.is_grad_enabled()):
            self.all_reduce(tensor, op, group)
            return tensor
        return ops.all_reduce_(tensor, group)

    TorchBackend.inference_all_reduce = inference_all_reduce
