"""Communication hooks for DistributedDataParallel, which quantise gradients between hosts.

`model.register_comm_hook(group, hook)` takes the model's process group, or None for the whole job.
Gradients are averaged, as without a hook. Those that are sparse or float64 are not quantised.
"""

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.futures import Future

from shoal._operators import backend_named, place_in
from shoal.pytorch import _adapter

__all__ = ["fp8_compress_hook", "int8_compress_hook"]

_QUANTIZED_TYPES = (torch.float32, torch.bfloat16, torch.float16)


def _average(
    quantization: str, group: dist.ProcessGroup | None, bucket: dist.GradBucket
) -> Future[Tensor]:
    backend = backend_named(*place_in(f"{quantization}_compress_hook", group))
    gradients = bucket.buffer()
    if gradients.is_sparse or gradients.dtype not in _QUANTIZED_TYPES:
        return allreduce_hook(group, bucket)
    work = _adapter().start_quantized_average(backend, gradients, quantization)
    return work.get_future().then(lambda done: done.value()[0])


def int8_compress_hook(group: dist.ProcessGroup | None, bucket: dist.GradBucket) -> Future[Tensor]:
    """Starts to average the bucket, which crosses between hosts as int8."""
    return _average("int8", group, bucket)


def fp8_compress_hook(group: dist.ProcessGroup | None, bucket: dist.GradBucket) -> Future[Tensor]:
    """Starts to average the bucket, which crosses between hosts as fp8."""
    return _average("fp8", group, bucket)
