"""Gives a parameter other values, or another layout, while it stays the same object.

Ties, optimisers and any other references to the parameter then hold.
"""

from typing import Any

import torch
from torch import Tensor, nn

from shoal._layouts import Layout, LayoutError
from shoal._tensor import DistTensor, distribute

# What a DistTensor keeps for itself. Other attributes are the program's.
_STATE = {*DistTensor.__annotations__, "_is_param"}


def in_layout(values: Tensor, layout: Layout | None) -> Tensor:
    """Plain or distributed values in a layout, or as a plain tensor. They may not be copied."""
    values = values.detach()
    if isinstance(values, DistTensor):
        if layout is not None and values.sharding.mesh == layout.mesh:
            return values.redistribute(layout)
        values = values.full()
    return values if layout is None else distribute(values, layout)


def layout_of(tensor: Tensor) -> Layout | None:
    return tensor.sharding if isinstance(tensor, DistTensor) else None


def check_replaceable(name: str, parameter: Tensor) -> None:
    if type(parameter) is not nn.Parameter or parameter.layout != torch.strided:
        raise LayoutError(
            f"{name} cannot be sharded or loaded, since it is a {type(parameter).__name__} "
            f"({parameter.layout}) and not a dense nn.Parameter"
        )
    try:
        torch._C._swap_tensor_impl(parameter, parameter)
    except RuntimeError:
        raise LayoutError(
            f"PyTorch holds a weak reference to {name}, as autocast and DDP do, so it cannot be "
            "sharded in place. Call `parallelize` before anything else uses the model"
        ) from None


def replace(parameter: Tensor, values: Tensor) -> None:
    """The parameter takes the memory and the type of `values`. It keeps its attributes and hooks.
    A graph that was recorded earlier keeps the old values."""
    new = nn.Parameter(values.detach(), parameter.requires_grad)
    was_plain, gradient = not isinstance(parameter, DistTensor), parameter.grad
    old = parameter if was_plain else parameter._local
    hooks, late_hooks = old._backward_hooks, old._post_accumulate_grad_hooks
    attributes = {key: x for key, x in vars(parameter).items() if key not in _STATE}
    # torch.utils.swap_tensors would refuse a parameter that an earlier result still refers to.
    torch._C._swap_tensor_impl(parameter, new)
    parameter.__class__, new.__class__ = new.__class__, parameter.__class__
    parameter.__dict__, new.__dict__ = attributes | new.__dict__, {}
    if isinstance(parameter, DistTensor):
        parameter._reduces_products = True
    if gradient is not None and not gradient.is_meta:
        gradient = gradient.to(parameter.device, parameter.dtype)
        parameter.grad = in_layout(gradient, layout_of(parameter))
    if was_plain and isinstance(parameter, DistTensor):
        _forward_hooks(parameter, hooks, late_hooks)
        return
    leaf = parameter if was_plain else parameter._local
    if hooks:
        leaf._backward_hooks = hooks
    if late_hooks:
        leaf._post_accumulate_grad_hooks = late_hooks


def _forward_hooks(parameter: DistTensor, hooks: Any, late_hooks: Any) -> None:
    """Runs a plain tensor's hooks from their own dictionaries, so that their handles still work."""

    def run(gradient: Tensor) -> Tensor:
        for hook in list(hooks.values()):
            gradient = gradient if (changed := hook(gradient)) is None else changed
        return gradient

    def run_late(tensor: Tensor) -> None:
        for hook in list(late_hooks.values()):
            hook(tensor)

    # A frozen parameter may have hooks, but cannot be given any.
    learns = parameter.requires_grad
    if hooks:
        parameter.requires_grad_().register_hook(run)
    if late_hooks:
        parameter.requires_grad_().register_post_accumulate_grad_hook(run_late)
    parameter.requires_grad_(learns)
