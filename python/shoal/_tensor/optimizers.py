"""Lays each tensor of an optimiser's state out as its parameter, so that a step moves no weight.

State that is made by `zeros_like` is so already. But Adafactor makes its factors from bare shapes,
and a loaded state has whatever layout it was saved in.
"""

import functools
import importlib
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from shoal._layouts import Layout
from shoal._tensor.dynamo import skip_all_frames
from shoal._tensor.spec import CACHED, Spec, replicated
from shoal._tensor.tensor import DistTensor, distribute

_ADAFACTORS = {"torch.optim.Adafactor", "transformers.optimization.Adafactor"}
# The dimension that each of their factors averages over.
_FACTORS = {"row_var": -1, "col_var": -2, "exp_avg_sq_row": -1, "exp_avg_sq_col": -2}


@functools.lru_cache(CACHED)
def _layout_of_factor(spec: Spec, averaged: int, shape: tuple[int, ...]) -> Layout | None:
    lengths, dimensions = list(spec.shape), list(spec.dimensions)
    if len(lengths) < 2:
        return None
    if len(shape) == len(lengths):
        lengths[averaged], dimensions[averaged] = 1, ([], [], [])
    else:
        del lengths[averaged], dimensions[averaged]
    if tuple(lengths) != shape:
        return None
    return replicated(shape, spec.mesh, spec.rank).with_dimensions(*dimensions).layout


def _placed(name: Any, value: Any, parameter: Tensor) -> Any:
    is_distributed = type(value) is DistTensor
    if type(parameter) is not DistTensor:
        return value.full() if is_distributed and value.ndim else value
    spec = parameter._spec
    if is_distributed and value._spec.compact is spec.compact:
        return value
    if not isinstance(value, Tensor) or not value.ndim or value.layout != torch.strided:
        return value
    layout = spec.without_partial.layout if value.shape == spec.shape else None
    if name in _FACTORS:
        layout = _layout_of_factor(spec, _FACTORS[name], tuple(value.shape))
    if layout is None:
        return value
    if is_distributed and value._spec.mesh == spec.mesh:
        return value.redistribute(layout)
    return distribute(value.full() if is_distributed else value, layout)


class _NewState(dict[Any, Any]):
    """A parameter's state during its first step."""

    parameter: Tensor

    def __setitem__(self, name: Any, value: Any) -> None:
        super().__setitem__(name, _placed(name, value, self.parameter))


def place_state(optimizer: Optimizer) -> None:
    for parameter, state in optimizer.state.items():
        if isinstance(parameter, Tensor) and isinstance(state, dict):
            for name, value in state.items():
                if (placed := _placed(name, value, parameter)) is not value:
                    state[name] = placed


def begin_step(optimizer: Optimizer) -> None:
    # A step that failed did not come to its last hook.
    end_step(optimizer)
    place_state(optimizer)
    # Another optimiser might go on to use the very tensor that it has stored.
    if not any(f"{x.__module__}.{x.__name__}" in _ADAFACTORS for x in type(optimizer).__mro__):
        return
    for group in optimizer.param_groups:
        for each in group["params"]:
            if type(each) is DistTensor and not optimizer.state.get(each):
                state = optimizer.state[each] = _NewState()
                state.parameter = each


def end_step(optimizer: Optimizer) -> None:
    for parameter in [key for key, state in optimizer.state.items() if type(state) is _NewState]:
        if state := dict(optimizer.state.pop(parameter)):
            optimizer.state[parameter] = state


@skip_all_frames
def _before_step(optimizer: Optimizer, *_: Any) -> None:
    """An optimiser with sharded state calls `begin_step` later, once it has its stand-ins."""
    if not torch.compiler.is_compiling() and not hasattr(optimizer.step, "_shards_state"):
        begin_step(optimizer)


@skip_all_frames
def _after_step(optimizer: Optimizer, *_: Any) -> None:
    if not torch.compiler.is_compiling():
        end_step(optimizer)


def _gathering_once(orthogonalize: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """Each of Muon's iterations multiplies the whole update by itself, and so would gather it."""

    @functools.wraps(orthogonalize)
    def call(update: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        # The iterations work in bfloat16 anyway.
        whole = update.bfloat16().full() if type(update) is DistTensor else update
        return orthogonalize(whole, *args, **kwargs)

    return call


def install() -> None:
    register_optimizer_step_pre_hook(_before_step)
    register_optimizer_step_post_hook(_after_step)
    muon: Any = importlib.import_module(torch.optim.Muon.step.__module__)
    if hasattr(muon, "_zeropower_via_newtonschulz"):
        muon._zeropower_via_newtonschulz = _gathering_once(muon._zeropower_via_newtonschulz)
