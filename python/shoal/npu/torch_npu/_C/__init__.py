"""The parts of torch_npu's extension module that programs name."""

from torch_npu._C import _distributed_c10d, _logging

__all__ = ["_distributed_c10d", "_logging"]
