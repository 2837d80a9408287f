"""Lets a tensor on a multiprocessing queue outlive the rank that put it there.

PyTorch's receiver fetches a descriptor from the sender, which fails once that has exited. So a
child process writes the bytes to a file, which the receiver reads and removes. Its parent removes,
as it exits, the files that nobody read. An npu's memory always travels in this way.
"""

import ctypes
import glob
import multiprocessing
import os
import tempfile
from contextlib import suppress
from multiprocessing import context, reduction, util
from typing import Any

import torch
from torch import UntypedStorage
from torch.multiprocessing.reductions import reduce_storage

# What multiprocessing calls to rebuild an object, and the arguments.
Reduced = tuple[Any, tuple[Any, ...]]

_FOLDER = "/dev/shm"


def _prefix(owner: int | None) -> str:
    # Containers may share the folder, and each numbers its own processes.
    return f"shoal-queued-{os.stat('/proc/self/ns/pid').st_ino}-{owner}-"


def _bytes_of(storage: UntypedStorage) -> Any:
    return (ctypes.c_char * storage.nbytes()).from_address(storage.data_ptr())


def _write(storage: UntypedStorage) -> str:
    parent = multiprocessing.parent_process()
    owner = parent.pid if parent and parent.is_alive() else os.getpid()
    descriptor, path = tempfile.mkstemp(prefix=_prefix(owner), dir=_FOLDER)
    with open(descriptor, "wb") as file:
        file.write(_bytes_of(storage))
    return path


def _rebuild(path: str, device: torch.device, shared: Reduced | None) -> UntypedStorage:
    with open(path, "rb") as file:
        os.unlink(path)
        if shared is not None:
            # These mean that the sender has exited, so the copy will do.
            with suppress(OSError, EOFError, RuntimeError):
                return shared[0](*shared[1])
        storage = UntypedStorage(os.fstat(file.fileno()).st_size, device=device)
        file.readinto(_bytes_of(storage))
    return storage


def _may_exit_first() -> bool:
    """Whether this process may be gone when the receiver unpickles what it is pickling."""
    is_starting_a_child = context.get_spawning_popen() is not None
    is_loader = torch.utils.data.get_worker_info() is not None
    return multiprocessing.parent_process() is not None and not (is_starting_a_child or is_loader)


def _reduce(storage: UntypedStorage) -> Any:
    device, shared = storage.device, None
    if device.type != "npu" and not (device.type == "cpu" and _may_exit_first()):
        return reduce_storage(storage)
    if device.type == "cpu" and storage.is_shared():
        # Sharing needs a thread, which a process that is exiting cannot start.
        with suppress(RuntimeError, OSError):
            shared = None if util.is_exiting() else reduce_storage(storage)
    return _rebuild, (_write(storage), device, shared)


def _remove_unread() -> None:
    with suppress(OSError):
        for path in glob.glob(f"{_FOLDER}/{_prefix(os.getpid())}*"):
            os.unlink(path)


def _remove_unread_at_exit(_: object = None) -> None:
    # A negative priority runs after the children have been joined.
    util.Finalize(None, _remove_unread, exitpriority=-100)


def install() -> None:
    reduction.register(UntypedStorage, _reduce)
    _remove_unread_at_exit()
    # A child process starts without its parent's finalizers.
    util.register_after_fork(_remove_unread, _remove_unread_at_exit)
