"""The backend "shoal" of `torch.distributed`. PyTorch imports this when a job asks for it."""

import atexit
import functools
import os
import sys
import weakref
import zlib
from collections import Counter
from collections.abc import Callable
from importlib import import_module
from types import ModuleType
from typing import Any

import torch
import torch.distributed as dist

from shoal.pytorch import _build as build
from shoal.pytorch import _futures

__all__ = ["register"]

# For each default group, how many groups this rank has joined with each set of ranks. The counts
# start afresh with each generation of the default group, whose new members have made none.
_groups_made: weakref.WeakKeyDictionary[Any, Counter[tuple[int, frozenset[int]]]]
_groups_made = weakref.WeakKeyDictionary()


def register() -> None:
    """Registers "shoal" with PyTorch. Needed only if the package's entry points are missing."""
    if "SHOAL" not in dist.Backend._plugins:
        # Parts of PyTorch use a GPU whenever a plug-in names one. Counting does not start CUDA.
        devices = ["cpu", "cuda"] if torch.cuda.device_count() else ["cpu"]
        devices += ["npu"] if _has_stand_in() else []
        dist.Backend.register_backend("shoal", _create, extended_api=True, devices=devices)


def _has_stand_in() -> bool:
    """Whether "npu" and "hccl" are those of our stand-in for torch_npu."""
    return "torch_npu.distributed._backend" in sys.modules


class _AfterExitHandlers:
    """An exit handler that acts after all others, which may still make calls or await callbacks.

    Python releases the handlers when it has run them all, and only then begins to finalise.
    """

    def __init__(self, action: Callable[[], None]) -> None:
        self._action, self._is_exiting = action, False

    def __call__(self) -> None:
        self._is_exiting = True

    def __del__(self) -> None:
        if self._is_exiting:
            self._action()


@functools.cache
def _adapter() -> ModuleType:
    module = build.loaded()
    _futures.install(module)
    _correct_shrunk_groups(module.ProcessGroupShoal)
    _correct_setting_timeouts()
    atexit.register(_AfterExitHandlers(module.prepare_for_exit))
    atexit.register(_finish_gpu_calls)
    return module


def _correct_shrunk_groups(backend_class: type[Any]) -> None:
    """PyTorch labels every shrunk group as Gloo's or NCCL's, and DDP then crashes in a cast."""
    c10d = vars(dist.distributed_c10d)
    if not (create := c10d.get("_create_shrunk_process_group")):
        return

    @functools.wraps(create)
    def create_group(backend: Any, *arguments: Any, **named: Any) -> Any:
        group = create(backend, *arguments, **named)
        if isinstance(backend, backend_class):
            custom = dist.ProcessGroup.BackendType.CUSTOM
            for device in dist.Backend.backend_capability[backend.name()]:
                group._register_backend(torch.device(device), custom, backend)
            group._set_default_backend(custom)
        return group

    c10d["_create_shrunk_process_group"] = create_group


def _correct_setting_timeouts() -> None:
    """A PyTorch without `set_timeout` has a private form, which ignores every plug-in's groups."""
    c10d = vars(dist.distributed_c10d)
    if "set_timeout" in c10d:
        return
    original = c10d["_set_pg_timeout"]

    @functools.wraps(original)
    def set_timeout(timeout: Any, group: Any = None) -> None:
        chosen = dist.group.WORLD if group is None else group
        if isinstance(chosen, dist.ProcessGroup) and _backend_of(chosen):
            chosen.set_timeout(timeout)
        else:
            original(timeout, group)

    c10d["_set_pg_timeout"] = set_timeout


def _finish_gpu_calls() -> None:
    """Other ranks' streams may still need this process's memory, or a kernel that it launched."""
    if os.environ.get("SHOAL_DEVICE") == "cuda" and torch.cuda.is_initialized():
        torch.cuda.synchronize()


def _backend_of(group: Any) -> Any:
    """Returns a process group's backend if that is Shoal, and otherwise None."""
    for device in group._device_types:
        backend = group._get_backend(device)
        # TORCH_DISTRIBUTED_DEBUG=DETAIL wraps it.
        backend = getattr(backend, "wrapped_pg", backend)
        if _is_shoal(backend):
            return backend
    return None


def _is_shoal(backend: Any) -> bool:
    name: str = backend.name()
    return name == "shoal" or (name == "hccl" and _has_stand_in())


def _create(group: Any, _options: object, class_name: str = "ProcessGroupShoal") -> Any:
    adapter = _adapter()
    # Importing this is what makes the flight recorder's dumps use the adapter.
    import_module("shoal.pytorch._recorder").start(adapter)
    if "deepspeed.comm" in sys.modules:
        import_module("shoal.pytorch._deepspeed").install()
    backend = _connect(getattr(adapter, class_name), group)
    backend.options.group_name = group.group_id
    backend.options.global_ranks_in_group = group.global_ranks_in_group
    return backend


def _connect(backends: Any, group: Any) -> Any:
    ranks, place = group.global_ranks_in_group, (group.store, group.group_rank, group.group_size)
    name = f"group {group.group_id}" if ranks else "world"
    if getattr(group, "enable_reconfigure", False):
        backend = backends.without_members(*place, name, group.timeout)
        backend.options.enable_reconfigure = True
        return backend
    if not ranks:
        return backends.start(*place, name, group.timeout)
    world = dist.group.WORLD
    if (parent := _backend_of(world)) is None and os.environ.get("SHOAL_REPLACE"):
        # A Gloo group beside NCCL's default one is usual, so it starts as Gloo's would, unwarned.
        return backends.start(*place, name, group.timeout)
    # The group's own name and store can differ between its members.
    store = dist.distributed_c10d._get_default_store()
    if group.group_id.startswith("shoal-"):
        # Another thread may create a DistTensor's groups in any order, so they are not counted.
        number = -zlib.crc32(group.group_id.encode()) // 2
    else:
        made = _groups_made.setdefault(world, Counter())
        key = parent.generation if parent else 0, frozenset(ranks)
        number = made[key] = made[key] + 1
    own_rank = ranks[group.group_rank]
    return backends.derive(parent, store, ranks, own_rank, number, group.timeout)
