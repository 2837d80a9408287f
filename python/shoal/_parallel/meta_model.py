"""Copies a model's structure, without its weights."""

import copy
import functools
import inspect
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from shoal._layouts import LayoutError
from shoal._parallel.meta_tensors import stand_in

_HOOKS = "_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks"
_FRAMEWORKS = {"torch", "transformers", "peft"}


class _StandIns(TorchFunctionMode):  # type: ignore[misc]
    """Makes `deepcopy` give meta tensors."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is Tensor.__deepcopy__:
            return stand_in(args[0], keep_values=True)
        return func(*args, **kwargs or {})


def meta_copy(model: nn.Module) -> nn.Module:
    """A copy whose parameters and buffers have no memory. Tied ones stay tied. The copy of a
    parallelized model is whole again."""
    if not isinstance(model, nn.Module):
        raise LayoutError(f"a model must be a torch.nn.Module, not a {type(model).__name__}")
    modules = list(model.modules())
    if any(isinstance(each, torch.jit.ScriptModule) for each in modules):
        raise LayoutError("Shoal cannot look into a TorchScript module. Pass the original model")
    # A module's own way of copying itself might copy its weights, or refuse.
    memo: dict[int, Any] = {id(each): object.__new__(type(each)) for each in modules}
    for name, each in model.named_parameters():
        if nn.parameter.is_lazy(each):
            raise LayoutError(f"the parameter {name} has no shape yet. Call the model once first")
        memo[id(each)] = nn.Parameter(stand_in(each, keep_values=False), each.requires_grad)
    for each in model.buffers():
        memo[id(each)] = stand_in(each, keep_values=True)
    with _StandIns():
        for module in modules:
            state = {name: _copied(value, memo) for name, value in _own_state(module).items()}
            state.pop("_compiled_call_impl", None)
            if "_orig_mod" in module._modules:
                # What torch.compile returns calls the original module through a closure.
                state["forward"] = memo[id(module._orig_mod)].__call__
            vars(memo[id(module)]).update(state)
    return memo[id(model)]


def _function_of(value: Any) -> Any:
    return value.func if isinstance(value, functools.partial) else value


def _is_shoals(value: Any) -> bool:
    function = _function_of(value)
    function = function.__func__ if inspect.ismethod(function) else function
    origin = function if inspect.isfunction(function) else type(function)
    return str(origin.__module__).startswith("shoal._parallel.")


def _is_programs(hook: Any) -> bool:
    """An object is copied with the model. A function would note meta tensors in the program's own
    variables, unless it is part of a framework."""
    function = _function_of(hook)
    package = str(getattr(function, "__module__", "")).partition(".")[0]
    return inspect.isfunction(function) and package not in _FRAMEWORKS


def skips_hooks(model: nn.Module) -> bool:
    """Whether the copy lacks some of the program's hooks."""
    tables = (getattr(module, name) for module in model.modules() for name in _HOOKS)
    return any(_is_programs(hook) for each in tables for hook in each.values())


def _own_state(module: nn.Module) -> dict[str, Any]:
    """A module's attributes, without what `parallelize` added and the program's hooks."""
    state = {}
    for name, value in vars(module).items():
        while isinstance(value, functools.partial) and _is_shoals(value):
            value = getattr(value, "__wrapped__", value.func)
        if name in _HOOKS and value:
            kept = (x for x in value.items() if not (_is_shoals(x[1]) or _is_programs(x[1])))
            value = type(value)(kept)
        if not _is_shoals(value):
            state[name] = value
    return state


def _copied(value: Any, memo: dict[int, Any]) -> Any:
    """Shares what cannot be copied, such as a lock, a file or a process group."""
    if isinstance(value, dict | set) and not value:
        return value.copy()
    known = len(memo)
    try:
        return copy.deepcopy(value, memo)
    except Exception:
        while len(memo) > known:
            memo.popitem()
    if isinstance(value, dict):
        duplicate = memo[id(value)] = copy.copy(value)
        duplicate.update({key: _copied(each, memo) for key, each in value.items()})
        return duplicate
    if type(value) in (list, tuple):
        return type(value)(_copied(each, memo) for each in value)
    return value
