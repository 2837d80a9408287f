"""Routes the methods of PyTorch's futures through the adapter.

The adapter must know when a callback is attached, since that is where the callback's calls belong
in the order of calls, and it makes waits end on Ctrl-C. Other futures behave as before.
"""

import functools
import threading
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch
import torch.distributed as dist

from shoal.pytorch._callback_code import identity, named_calls

# PyTorch stores a callback's exception in a future, as a RuntimeError, which would swallow Ctrl-C.
_interrupts: list[KeyboardInterrupt] = []


def _raise_interrupt() -> None:
    if _interrupts and threading.current_thread() is threading.main_thread():
        raise _interrupts.pop()


def install(adapter: ModuleType) -> None:
    core: Any = torch._C
    for name in ("then", "add_done_callback"):
        setattr(core.Future, name, _attaching(adapter, getattr(core.Future, name)))
    core.Future.wait = _waiting(adapter, core.Future.wait)
    core._collect_all = _collecting(adapter, core._collect_all)
    vars(dist)["_register_comm_hook"] = _hooking(adapter, vars(dist)["_register_comm_hook"])


def _attaching(adapter: ModuleType, method: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(method)
    def attach(future: Any, callback: Any) -> Any:
        if not callable(callback):
            return method(future, callback)

        def call(_trigger: Any) -> Any:
            # The future is complete, so this only makes the current streams wait for its results.
            adapter.wait(future)
            try:
                return callback(future)
            except KeyboardInterrupt as interrupt:
                if threading.current_thread() is threading.main_thread():
                    _interrupts[:] = [interrupt]
                raise

        derived = adapter.attach(method, future, call, identity(callback), *named_calls(callback))
        _raise_interrupt()
        return derived

    return attach


def _waiting(adapter: ModuleType, method: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(method)
    def wait(future: Any) -> Any:
        if not future.done():
            adapter.wait(future)
        _raise_interrupt()
        return method(future)

    return wait


def _collecting(adapter: ModuleType, function: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(function)
    def collect_all(futures: Any) -> Any:
        joined = function(futures)
        adapter.track_joined(joined, list(futures))
        return joined

    return collect_all


def _hooking(adapter: ModuleType, function: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(function)
    def register(reducer: Any, state: Any, comm_hook: Any) -> Any:
        def hook(state: Any, bucket: Any) -> Any:
            adapter.set_in_hook(True)
            try:
                future = comm_hook(state, bucket)
            finally:
                adapter.set_in_hook(False)
            if isinstance(future, torch._C.Future):
                adapter.wait_after_backward(future)
            return future

        return function(reducer, state, hook)

    return register
