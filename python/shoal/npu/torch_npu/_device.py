"""Makes "npu" a device of PyTorch."""

import functools
import os
import sys
from importlib import import_module
from importlib.machinery import PathFinder
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType
from typing import Any

import torch


@functools.cache
def native() -> Any:
    """The device's part of the PyTorch adapter."""
    # Not through `shoal.pytorch`, which may itself be in the middle of importing torch.
    return import_module("shoal.pytorch._build").loaded().npu


def start(device_module: ModuleType) -> None:
    _check_installation()
    count = _device_count()
    torch.utils.rename_privateuse1_backend("npu")
    native().start(count)
    torch._register_device_module("npu", device_module)
    torch.utils.generate_methods_for_privateuse1_backend(for_storage=True)
    torch.version.cann = "9.0.0"


def _check_installation() -> None:
    for folder in sys.path:
        spec = PathFinder.find_spec("torch_npu", [folder])
        if spec and spec.origin and not Path(folder, "_torch_npu_autoload.py").exists():
            raise ImportError(
                f"The real torch_npu is installed, in {folder}, and Shoal's stand-in would hide "
                f"it. Uninstall it, or take {Path(__file__).parents[1]} off PYTHONPATH."
            )
    if find_spec("shoal") is None:
        raise ImportError("Shoal's stand-in for torch_npu needs the Python package shoal.")


def _device_count() -> int:
    text = os.environ.get("SHOAL_DEVICE_COUNT") or "8"
    if not (text.strip().isdecimal() and 1 <= int(text) <= 127):
        raise ValueError(f'SHOAL_DEVICE_COUNT is "{text}", but PyTorch takes 1 to 127 devices.')
    return int(text)


def index_of(device: torch.device | str | int | None) -> int:
    """None, -1 and a device with no index mean the current one."""
    if isinstance(device, str):
        device = torch.device(device)
    if isinstance(device, torch.device):
        if device.type != "npu":
            raise ValueError(f"Expected a npu device, but got: {device}")
        device = device.index
    if device is None or device < 0:
        return int(torch.accelerator.current_device_index())
    count = torch.accelerator.device_count()
    if device >= count:
        raise RuntimeError(
            f"there is no npu:{device}: the devices are 0 to {count - 1}. "
            "SHOAL_DEVICE_COUNT sets their number."
        )
    return int(device)
