"""Keeps `torch.compile` out of the code that Shoal puts around torch's own."""

from collections.abc import Callable
from types import CodeType
from typing import Any, TypeVar

import torch

Function = TypeVar("Function", bound=Callable[..., Any])
# Importing torch._dynamo itself would take seconds.
_frames = torch._C._dynamo.eval_frame


def _skip(code: CodeType, callees: Any) -> None:
    strategy = _frames._FrameExecStrategy(_frames._FrameAction.SKIP, callees)
    _frames.set_code_exec_strategy(code, strategy)
    # Comprehensions and inner functions have code of their own.
    for each in code.co_consts:
        if isinstance(each, CodeType):
            _skip(each, callees)


def skip_frame(function: Function) -> Function:
    """The function is never compiled by itself. Those that it calls still are."""
    _skip(function.__code__, _frames._FrameAction.DEFAULT)
    return function


def skip_all_frames(function: Function) -> Function:
    """As `skip_frame`, and nor are those that it calls."""
    _skip(function.__code__, _frames._FrameAction.SKIP)
    return function
