"""Wraps functions and classes, so that they get the npu where their caller names CUDA."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch


def device(value: Any) -> Any:
    """Also looks into a list of devices. What names no CUDA device is returned as it is."""
    if isinstance(value, str):
        is_cuda = value.partition(":")[0] == "cuda"
        return "npu" + value.removeprefix("cuda") if is_cuda else value
    if isinstance(value, torch.device):
        return torch.device("npu", value.index) if value.type == "cuda" else value
    return type(value)(map(device, value)) if type(value) in (list, tuple) else value


def backend(name: Any) -> Any:
    """Takes "nccl", and lists such as "cpu:gloo,cuda:nccl"."""
    if not isinstance(name, str):
        return name
    return name.lower().replace("cuda:", "npu:").replace("nccl", "hccl")


def with_device_keyword(function: Callable[..., Any]) -> Callable[..., Any]:
    """For factories, whose other arguments may be long lists."""

    @functools.wraps(function)
    def call(*arguments: Any, **named: Any) -> Any:
        if "device" in named:
            named["device"] = device(named["device"])
        return function(*arguments, **named)

    return call


def with_any_device(function: Callable[..., Any]) -> Callable[..., Any]:
    """For a function whose strings are all devices."""

    @functools.wraps(function, updated=())
    def call(*arguments: Any, **named: Any) -> Any:
        return function(
            *map(device, arguments), **{key: device(each) for key, each in named.items()}
        )

    return call


def with_parameters(function: Callable[..., Any], **rules: Callable[[Any], Any]) -> Any:
    """Applies each rule to the argument of that name, or to its default."""
    signature = inspect.signature(function)
    places = {name: index for index, name in enumerate(signature.parameters) if name in rules}

    @functools.wraps(function)
    def call(*arguments: Any, **named: Any) -> Any:
        given = list(arguments)
        for name, index in places.items():
            default = signature.parameters[name].default
            if index < len(given):
                given[index] = rules[name](given[index])
            elif name in named or isinstance(default, str):
                named[name] = rules[name](named.get(name, default))
        return function(*given, **named)

    return call


def class_with_any_device(original: Any) -> Any:
    """A class that makes instances of `original`, and that `isinstance` takes for it."""
    make = with_any_device(original)

    class Translating(type(original)):  # type: ignore[misc]
        def __call__(cls, *arguments: Any, **named: Any) -> Any:
            return (make if cls is wrapper else super().__call__)(*arguments, **named)

        def __instancecheck__(cls, value: object) -> bool:
            return isinstance(value, original) if cls is wrapper else cls in type(value).__mro__

    wrapper = Translating(original.__name__, (original,), {})
    return wrapper
