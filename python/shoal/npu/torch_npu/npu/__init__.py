"""`torch.npu`, which mirrors `torch.cuda`."""

from collections.abc import Callable
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any, TypeAlias

import torch

from torch_npu._acl import finish_device, use_device
from torch_npu._device import index_of
from torch_npu.npu import amp, memory, random, streams
from torch_npu.npu._tensor_types import TENSOR_TYPES
from torch_npu.npu.memory import *  # noqa: F403
from torch_npu.npu.random import *  # noqa: F403
from torch_npu.npu.streams import *  # noqa: F403

__all__ = [
    "amp",
    "config",
    "conv",
    "current_device",
    "device",
    "device_count",
    "device_of",
    "get_amp_supported_dtype",
    "get_device_name",
    "get_device_properties",
    "init",
    "is_available",
    "is_bf16_supported",
    "is_current_stream_capturing",
    "is_initialized",
    "is_jit_compile_false",
    "matmul",
    "set_compile_mode",
    "set_device",
    "set_option",
    "synchronize",
    *memory.__all__,
    *random.__all__,
    *streams.__all__,
    *TENSOR_TYPES,
]

globals().update(TENSOR_TYPES)
# Without it, activation checkpointing would not save the random state.
_initialized = True
Device: TypeAlias = torch.device | str | int | None

# These tune the chip's kernels, and so change nothing here.
config = SimpleNamespace(allow_internal_format=True, jit_compile=False, options={})
conv = SimpleNamespace(allow_hf32=True)
matmul = SimpleNamespace(allow_hf32=False)


def set_compile_mode(jit_compile: bool = False) -> None:
    config.jit_compile = jit_compile


def set_option(options: dict[str, Any]) -> None:
    config.options |= options


def is_jit_compile_false() -> bool:
    return not config.jit_compile


def is_available() -> bool:
    return True


def is_initialized() -> bool:
    return True


def init() -> None:
    """The device is ready once `torch_npu` has been imported. This gives it to ACL too."""
    use_device(current_device())


def _lazy_call(call: Callable[[], object], **_options: object) -> None:
    call()


def __getattr__(name: str) -> Any:
    if name == "default_generators":
        return random._generators()
    raise AttributeError(f"Shoal's stand-in for torch.npu has no attribute {name!r}")


def _is_in_bad_fork() -> bool:
    return False


def is_current_stream_capturing() -> bool:
    return False


def is_bf16_supported(including_emulation: bool = False) -> bool:
    return True


def get_amp_supported_dtype() -> list[torch.dtype]:
    return [torch.float16, torch.bfloat16]


def device_count() -> int:
    return int(torch._C._accelerator_hooks_device_count())


def current_device() -> int:
    return index_of(None)


def set_device(device: Device) -> None:
    index = index_of(device)
    torch.accelerator.set_device_index(index)
    use_device(index)


def synchronize(device: Device = None) -> None:
    """An operator has ended when its call returns. So this waits for collectives and ACL."""
    torch.accelerator.synchronize(index_of(device))
    finish_device(index_of(device))


class device:
    """Makes a device current, inside a `with`."""

    def __init__(self, device: Device) -> None:
        self.idx = index_of(device)

    def __enter__(self) -> None:
        self.prev_idx = current_device()
        set_device(self.idx)

    def __exit__(self, *_error: object) -> None:
        set_device(self.prev_idx)


class device_of(device):
    def __init__(self, tensor: Any) -> None:
        super().__init__(tensor.device if tensor.device.type == "npu" else None)


@dataclass(frozen=True)
class _DeviceProperties:
    name: str
    total_memory: int


def get_device_name(device: Device = None) -> str:
    from shoal._core import soc_name

    index_of(device)
    return soc_name()


def get_device_properties(device: Device = None) -> _DeviceProperties:
    return _DeviceProperties(get_device_name(device), memory.mem_get_info(device)[1])
