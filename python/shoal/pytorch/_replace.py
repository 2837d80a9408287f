"""Serves a job's requests for the backends that SHOAL_REPLACE names.

PyTorch builds such a group as if the job had asked for "shoal". The group then gets the requested
name back, since programs choose their device and their calls by it.
"""

import functools
import inspect
import os
import sys
import time
import weakref
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d

from shoal.pytorch import _adapter, register

_TITLES = {"gloo": "Gloo", "nccl": "NCCL"}
_group_names: weakref.WeakKeyDictionary[Any, str] = weakref.WeakKeyDictionary()


def _replaced_backends() -> tuple[str, ...]:
    names = os.environ.get("SHOAL_REPLACE", "").lower().replace(",", " ").split()
    for name in names:
        if name not in _TITLES:
            raise ValueError(
                f'SHOAL_REPLACE: Shoal cannot replace "{name}". Use gloo or gloo,nccl.'
            )
    return tuple(name for name in _TITLES if name in names)


def create_group(create: Callable[..., Any], *arguments: Any, **named: Any) -> Any:
    """Stands in for `create`, the function through which PyTorch makes every process group."""
    call = inspect.signature(create).bind(*arguments, **named)
    given, replaced = call.arguments, _replaced_backends()
    requested = given["backend"]
    config = c10d.BackendConfig(requested)
    by_device = config.get_device_backend_map()
    if not set(by_device.values()) & set(replaced):
        return create(*arguments, **named)

    register()
    _report_requested_names()
    if (dist.get_rank() if dist.is_initialized() else given["group_rank"]) == 0:
        _announce(replaced)
    starts_job = not dist.is_initialized() and not given.get("enable_reconfigure")
    if starts_job and by_device.get("cpu") == "gloo" and "gloo" in replaced:
        store = dist.PrefixStore(
            "cpu/", dist.PrefixStore(f"{given['group_name']}/", given["store"])
        )
        _check_next_rank(store, given["group_rank"], given["group_size"], given["timeout"])
    given["backend"] = served = ",".join(
        f"{device}:{'shoal' if name in replaced else name}" for device, name in by_device.items()
    )
    group, store = create(*call.args, **call.kwargs)
    # A rank outside the group gets none, and a tag may find a group that exists already.
    if c10d._world.pg_map.get(group, [None])[0] == served:
        _adapter().ProcessGroupShoal.take_shorter_messages()
        c10d._world.pg_map[group] = requested, store
        c10d._world.pg_backend_config[group] = str(config)
        _group_names[group] = "nccl" if "nccl" in by_device.values() else "gloo"
    return group, store


@functools.cache
def _announce(replaced: tuple[str, ...]) -> None:
    titles = " and ".join(_TITLES[name] for name in replaced)
    sys.stderr.write(f"shoal: serving this job's requests for {titles} (SHOAL_REPLACE).\n")


@functools.cache
def _report_requested_names() -> None:
    """A group calls every plug-in "custom", which ShardedTensor takes to mean a GPU."""

    def reporting(method: Callable[[Any], str]) -> Callable[[Any], str]:
        return functools.wraps(method)(lambda group: _group_names.get(group) or method(group))

    for name in ("name", "_get_backend_name"):
        setattr(dist.ProcessGroup, name, reporting(getattr(dist.ProcessGroup, name)))


def _check_next_rank(store: Any, rank: int, size: int, timeout: timedelta) -> None:
    """Ranks with and without the setting would wait for each other until the timeout.

    If there are both kinds, some rank that has it is followed by one that publishes Gloo's address.
    """
    store.set(f"replaced/{rank}", "")
    peer, deadline = (rank + 1) % size, time.monotonic() + timeout.total_seconds()
    while not store.check([f"replaced/{peer}"]):
        if store.check([f"0/{peer}"]):
            raise dist.DistBackendError(
                f"rank {rank} has SHOAL_REPLACE set, but rank {peer} is starting Gloo. "
                "Install Shoal and set the variable on every host."
            )
        if time.monotonic() > deadline:
            raise dist.DistBackendError(
                f"rank {peer} did not join the job within {timeout.total_seconds():g} s."
            )
        time.sleep(0.005)
