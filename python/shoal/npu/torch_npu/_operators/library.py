"""Defines `torch.ops.npu`."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch

Function = TypeVar("Function", bound=Callable[..., Any])

_library = torch.library.Library("npu", "FRAGMENT")


def operator(function: Function) -> Function:
    """Registers a function under its own name. Its annotations give the schema."""
    _library.define(function.__name__ + torch.library.infer_schema(function, mutates_args=()))
    _library.impl(function.__name__, function, "CompositeImplicitAutograd")
    return function
