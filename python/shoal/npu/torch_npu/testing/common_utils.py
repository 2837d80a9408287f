"""Random inputs, and decorators that skip a test."""

import re
import unittest
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

import torch_npu

__all__ = ["SkipIfNotGteCANNVersion", "SupportedDevices", "create_common_tensor"]


def create_common_tensor(
    item: Sequence[Any], minValue: float, maxValue: float, device: Any = None
) -> tuple[Tensor, Tensor]:
    """The same uniform values on the CPU and on npu:0. `item` is [dtype, format or -1, shape]."""
    dtype, npu_format, shape = item
    on_cpu = torch.from_numpy(
        np.asarray(np.random.uniform(minValue, maxValue, shape)).astype(dtype)
    )
    on_npu = on_cpu.to("npu:0" if device is None else device)
    return on_cpu, on_npu if npu_format == -1 else torch_npu.npu_format_cast(on_npu, npu_format)


def SupportedDevices(supported_devices: Sequence[str]) -> Any:
    """Skips a test unless the chip's name starts with one of these."""
    name = torch.npu.get_device_name(0)
    reason = f"it runs on {', '.join(supported_devices)}, not on {name}"
    return unittest.skipUnless(name.startswith(tuple(supported_devices)), reason)


def _release(version: str) -> tuple[int, ...]:
    """Orders 8.2.0 < 8.3.RC1 < 8.3.RC2 < 8.3.0."""
    fields = re.findall(r"(RC)?(\d+)", version.upper())[:3]
    numbers = [int(number) - (1000 if candidate else 0) for candidate, number in fields]
    return (*numbers, 0, 0, 0)[:3]


def SkipIfNotGteCANNVersion(base_version: str) -> Any:
    """Skips a test if `torch.version.cann` is older."""
    is_recent = _release(torch.version.cann) >= _release(base_version)
    return unittest.skipUnless(is_recent, f"it needs CANN {base_version}, not {torch.version.cann}")
