"""Gives a model the parameters and hooks that a plan asks for."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from shoal._layouts import LayoutError
from shoal._parallel import calls, data_parallel, experts, states
from shoal._parallel.model_plan import ModelPlan
from shoal._parallel.replacement import check_replaceable, in_layout, replace
from shoal._tensor import DistTensor


def named_tensors(model: nn.Module) -> dict[str, Tensor]:
    """The parameters and buffers, a tied one under its first name."""
    return dict(model.named_parameters()) | dict(model.named_buffers())


def _memory_of(tensor: Tensor) -> tuple[Any, ...]:
    """Equal for parameters that are tied by their memory, as `a.data = b.data` leaves them."""
    if tensor.is_meta or not tensor.numel():
        return (id(tensor),)
    return tensor.device, tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride()


def check_unsharded(model: nn.Module) -> None:
    for name, tensor in named_tensors(model).items():
        if isinstance(tensor, DistTensor) or hasattr(tensor, "placements"):
            raise LayoutError(f"{name} is sharded already. A model can be parallelized only once")
        if nn.parameter.is_lazy(tensor):
            raise LayoutError(f"{name} has no shape yet. Run the lazy module once beforehand")
    if any(map(calls.is_installed, model.modules())):
        raise LayoutError("this model is parallelized already, and can be so only once")


def check_plan(model: nn.Module, plan: ModelPlan) -> None:
    """Raises where `apply_plan` would fail halfway, or break a tie."""
    torch.clear_autocast_cache()
    seen: dict[tuple[Any, ...], str] = {}
    for name, parameter in model.named_parameters():
        if name in plan.layouts:
            check_replaceable(name, parameter)
        if type(parameter) is nn.Parameter and parameter.layout == torch.strided:
            first = seen.setdefault(_memory_of(parameter), name)
            if plan.layouts.get(first) != plan.layouts.get(name):
                raise LayoutError(
                    f"{first} and {name} share their memory, but the plan gives them different "
                    "layouts. Give both the same, or clone one"
                )


def apply_plan(
    model: nn.Module, plan: ModelPlan, values: Callable[[str, Tensor], Tensor] = lambda _, x: x
) -> None:
    """`values` gives what a parameter or buffer is to hold. This itself sends nothing, so it also
    serves a dry run. Each whole parameter is freed before the next is sharded."""
    tensors = named_tensors(model)
    memory = {name: _memory_of(each) for name, each in tensors.items() if name in plan.layouts}
    parts: dict[tuple[Any, ...], Tensor] = {}
    with torch.inference_mode(False), torch.no_grad():
        for name, tensor in tensors.items():
            if name in plan.layouts:
                if memory[name] not in parts:
                    parts[memory[name]] = in_layout(values(name, tensor), plan.layouts[name])
                replace(tensor, parts[memory[name]])
            elif (found := values(name, tensor)) is not tensor:
                states.fill(model, tensor, found)
    states.install(model, plan)
    # Both replace a module's `forward`, and the experts' must be the inner one.
    experts.install(model, plan)
    calls.install(model, plan)
    data_parallel.install(model, plan)
