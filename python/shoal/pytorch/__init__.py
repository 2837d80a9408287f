"""The backend "shoal" of `torch.distributed`. PyTorch imports this when a job asks for it."""

import atexit
import contextlib
import functools
import os
from datetime import timedelta
from types import ModuleType
from typing import Any

import torch
import torch.distributed as dist

from shoal.pytorch import _build as build

__all__ = ["register"]


def register() -> None:
    """Makes "shoal" known to PyTorch. Only an installation without entry points needs to call."""
    if "SHOAL" not in dist.Backend._plugins:
        # Parts of PyTorch use a GPU whenever a plug-in names one. Counting does not start CUDA.
        devices = ["cpu", "cuda"] if torch.cuda.device_count() else ["cpu"]
        dist.Backend.register_backend("shoal", _create, extended_api=True, devices=devices)


@functools.cache
def _adapter() -> ModuleType:
    module = build.load()
    atexit.register(module.close_completers)
    atexit.register(_finish_gpu_calls)
    return module


def _finish_gpu_calls() -> None:
    """Other ranks' streams may still need this process's memory, or a kernel that it launched."""
    if os.environ.get("SHOAL_DEVICE") == "cuda" and torch.cuda.is_initialized():
        torch.cuda.synchronize()


def _timeout(given: timedelta) -> timedelta:
    """PyTorch always gives a timeout, so its default stands for none."""
    if given == dist.default_pg_timeout:
        # The library refuses a bad value, with a message that says what is valid.
        with contextlib.suppress(KeyError, ValueError, OverflowError):
            seconds = float(os.environ["SHOAL_TIMEOUT"])
            return timedelta(seconds=min(max(seconds, 0.001), 1e9))
    return given


def _backend_of(group: Any) -> Any:
    """A process group's backend, if that is Shoal."""
    for device in group._device_types:
        backend = group._get_backend(device)
        # TORCH_DISTRIBUTED_DEBUG=DETAIL wraps it.
        backend = getattr(backend, "wrapped_pg", backend)
        if backend.name() == "shoal":
            return backend
    return None


def _create(group: Any, _options: object) -> Any:
    backends = _adapter().ProcessGroupShoal
    timeout = _timeout(group.timeout)
    if ranks := group.global_ranks_in_group:
        name = f"group {group.group_id}"
        world = _backend_of(dist.group.WORLD)
        return backends.derive(world, group.store, ranks, ranks[group.group_rank], name, timeout)
    return backends.start(group.store, group.group_rank, group.group_size, "world", timeout)
