"""A stand-in for torch_npu: the device "npu" and the backend "hccl", on the CPU."""

from typing import Any

import torch

from torch_npu import _C, _device, _kernels, _operators, _queues, distributed, npu
from torch_npu._formats import Format, get_npu_format, npu_format_cast, npu_format_cast_
from torch_npu._operators import *  # noqa: F403

__all__ = [
    "_C",
    "Format",
    "distributed",
    "get_npu_format",
    "npu",
    "npu_format_cast",
    "npu_format_cast_",
    *_operators.__all__,
]
# Each release of torch_npu has the version of the PyTorch that it is for.
__version__ = torch.__version__.partition("+")[0]

_device.start(npu)
_kernels.register()
_queues.install()
distributed.register()


class _MissingOperatorError(AttributeError, NotImplementedError):
    """An AttributeError, so that a program which looks for the operator takes its other path."""


def __getattr__(name: str) -> Any:
    if name.lstrip("_").startswith("npu_"):
        raise _MissingOperatorError(f"torch_npu.{name} is not implemented in Shoal's stand-in.")
    raise AttributeError(f"Shoal's stand-in for torch_npu has no attribute {name!r}")
