"""Statistics of the device's memory. Freed memory goes back at once, so none is only reserved."""

from typing import Any

import torch

from torch_npu._device import index_of

__all__ = [
    "empty_cache",
    "max_memory_allocated",
    "max_memory_reserved",
    "mem_get_info",
    "memory_allocated",
    "memory_reserved",
    "memory_stats",
    "memory_summary",
    "reset_accumulated_memory_stats",
    "reset_max_memory_allocated",
    "reset_peak_memory_stats",
]


def _on_device(name: str) -> Any:
    def call(device: torch.device | str | int | None = None) -> Any:
        return getattr(torch.accelerator, name)(index_of(device))

    return call


empty_cache = torch.accelerator.empty_cache
max_memory_allocated = _on_device("max_memory_allocated")
max_memory_reserved = _on_device("max_memory_reserved")
mem_get_info = _on_device("get_memory_info")
memory_allocated = _on_device("memory_allocated")
memory_reserved = _on_device("memory_reserved")
memory_stats = _on_device("memory_stats")
reset_accumulated_memory_stats = _on_device("reset_accumulated_memory_stats")
reset_max_memory_allocated = reset_peak_memory_stats = _on_device("reset_peak_memory_stats")


def memory_summary(device: Any = None, abbreviated: bool = False) -> str:
    now, most = memory_allocated(device), max_memory_allocated(device)
    return f"npu:{index_of(device)} has {now} bytes allocated, and has had at most {most}."
