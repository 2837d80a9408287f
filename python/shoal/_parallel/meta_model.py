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


def _is_shoals(value: Any) -> bool:
    function = value.func if isinstance(value, functools.partial) else value
    function = getattr(function, "__func__", function)
    origin = function if inspect.isfunction(function) else type(function)
    return str(origin.__module__).startswith("shoal._parallel.")


def _own_state(module: nn.Module) -> dict[str, Any]:
    """A module's attributes, without the hooks and the overrides that `parallelize` added."""
    state = {}
    for name, value in vars(module).items():
        while isinstance(value, functools.partial) and _is_shoals(value):
            value = getattr(value, "__wrapped__", value.func)
        if name.endswith("_hooks") and isinstance(value, dict) and value:
            hooks = value.items()
            value = type(value)(x for x in hooks if not _is_shoals(getattr(x[1], "hook", x[1])))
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
