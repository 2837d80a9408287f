"""`torch.npu.FloatTensor` and its kin."""

from typing import Any

import torch


class _TensorType(type):
    dtype: torch.dtype
    on_cpu: Any

    def __call__(cls, *arguments: Any, device: Any = None) -> Any:
        return cls.on_cpu(*arguments).to(device or "npu")

    def __instancecheck__(cls, value: object) -> bool:
        return isinstance(value, torch.Tensor) and value.type() == cls.__name__


def _like(on_cpu: Any) -> type:
    # `Tensor.type` reads the device and the dtype from a type's name.
    members = {"dtype": on_cpu.dtype, "on_cpu": on_cpu}
    return _TensorType(f"torch.npu.{on_cpu.__name__}", (), members)


_KINDS = ("BFloat16", "Bool", "Byte", "Char", "Double", "Float", "Half", "Int", "Long", "Short")
TENSOR_TYPES = {f"{kind}Tensor": _like(getattr(torch, f"{kind}Tensor")) for kind in _KINDS}
