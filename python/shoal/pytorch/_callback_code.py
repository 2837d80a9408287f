"""Inspects a future's callback before it has run, to predict which kinds of call it makes."""

import contextlib
import functools
import inspect
import types
from collections.abc import Iterator
from typing import Any

import torch.distributed as dist

# Prefixes of the collectives' names, both as functions and as a process group's methods.
_COLLECTIVES = ("all", "barrier", "broadcast", "gather", "monitored_barrier", "reduce", "scatter")
_P2P = ("send", "recv", "isend", "irecv", "batch_isend_irecv")
_MAX_OBJECTS = 2000
_known: dict[int, tuple[bool, bool]] = {}


def identity(callback: Any) -> int:
    """Returns a number that is equal for callbacks that run the same code."""
    while isinstance(callback, functools.partial):
        callback = callback.func
    return hash(getattr(callback, "__code__", type(callback)))


def named_calls(callback: Any) -> tuple[bool, bool]:
    """Whether the code, or any that it reaches by name, names a collective, and a p2p call."""
    if (key := identity(callback)) not in _known:
        names = list(_calls_reached(callback))
        _known[key] = (
            any(each.startswith(_COLLECTIVES) for each in names),
            any(each.startswith(_P2P) for each in names),
        )
    return _known[key]


def _names_in(code: types.CodeType) -> frozenset[str]:
    nested = (_names_in(each) for each in code.co_consts if isinstance(each, types.CodeType))
    return frozenset(code.co_names).union(*nested)


def _calls_reached(callback: Any) -> Iterator[str]:
    # Each object comes with the names that the code which refers to it uses.
    pending: list[tuple[Any, frozenset[str]]] = [(callback, frozenset({"__call__"}))]
    seen: dict[tuple[int, frozenset[str]], Any] = {}
    while pending and len(seen) < _MAX_OBJECTS:
        value, names = pending.pop(0)
        if (id(value), names) in seen:
            continue
        seen[id(value), names] = value
        if issubclass(type(value), dist.ProcessGroup):
            yield from (name for name in names if hasattr(type(value), name))
        elif type(value) is types.FunctionType and value.__module__ == dist.all_reduce.__module__:
            yield value.__name__
        else:
            pending += _referred_to(value, names)


def _referred_to(value: Any, names: frozenset[str]) -> Iterator[tuple[Any, frozenset[str]]]:
    """Yields what `value` refers to. It runs none of the program's code, not even a property."""
    if type(value) is functools.partial:
        yield from ((each, names) for each in (value.func, *value.args, *value.keywords.values()))
    elif type(value) is types.MethodType:
        yield value.__func__, names
        if type(value.__func__) is types.FunctionType:
            yield value.__self__, _names_in(value.__func__.__code__)
    elif type(value) is types.FunctionType:
        used = _names_in(value.__code__)
        yield from ((value.__globals__[name], used) for name in used & value.__globals__.keys())
        yield from ((each, used) for each in value.__defaults__ or ())
        for cell in value.__closure__ or ():
            # The cell is empty if its variable has no value yet.
            with contextlib.suppress(ValueError):
                yield cell.cell_contents, used
    else:
        for name in names:
            found = inspect.getattr_static(value, name, None)
            is_method = type(found) is types.FunctionType and type(value) is not types.ModuleType
            if found is not None:
                yield (types.MethodType(found, value) if is_method else found), names
