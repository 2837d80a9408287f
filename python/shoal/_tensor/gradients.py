"""Sums a replica's gradient over the ranks once, however many operators used the replica.

Each use sends its gradient to one shared node of the graph. Autograd adds them up there, and the
node then makes one collective. Its output is a placeholder, which has the replica's shape and no
memory, so that the graph keeps no activation alive.
"""

import weakref
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

if TYPE_CHECKING:
    from shoal._tensor.redistribution import Redistributor

# The uses own the placeholders, so an entry lasts as long as a graph that needs it.
_placeholders: weakref.WeakValueDictionary[tuple[Any, ...], Tensor] = weakref.WeakValueDictionary()


def placeholder_for(local: Tensor) -> Tensor:
    return local.new_empty(()).expand(local.shape)


class _SumGradient(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(ctx: Any, local: Tensor, move: "Redistributor") -> Tensor:
        # The key holds this object's id, which must not be reused meanwhile.
        ctx.move, ctx.origin = move, local.grad_fn or local
        return placeholder_for(local)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return ctx.move.move_gradient(gradient, ctx.tag), None


class Use(torch.autograd.Function):  # type: ignore[misc]
    """Gives the values of `boxed[0]`, and sends their gradient to the placeholder."""

    @staticmethod
    def forward(ctx: Any, placeholder: Tensor, boxed: tuple[Tensor]) -> Tensor:
        ctx.placeholder = placeholder
        return boxed[0].detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return gradient.to_dense(), None


def use_replica(local: Tensor, move: "Redistributor", tag: int) -> Tensor:
    """Returns the same values, whose gradient will be summed over `move.summed_axes`."""
    # A write in place gives a tensor another place in the graph, and so another key.
    origin = local.grad_fn or local
    kind = local.dtype, local.device, move.source.compact, move.summed_axes
    key = id(origin), local.output_nr, *kind
    placeholder = _placeholders.get(key)
    if placeholder is None:
        placeholder = _placeholders[key] = _SumGradient.apply(local, move)
    used = Use.apply(placeholder, (local,))
    # One rank may find a node that an older graph has kept alive, where the others make a new one.
    # Its tag and its turn in the backward pass must not depend on that.
    node = placeholder.grad_fn
    node.tag = tag
    node._set_sequence_nr(used.grad_fn._sequence_nr())
    return used
