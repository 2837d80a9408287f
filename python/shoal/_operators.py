"""Defines `torch.ops.shoal`, through which autograd, `torch.compile` and modes see our calls.

Every operator ends with the group's name, this rank and the number of ranks. Shapes and gradients
depend on the last two, so as arguments they keep ranks from sharing a cached compilation.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch._library.effects import EffectType
from torch.autograd import forward_ad

from shoal.pytorch import _backend_of

Place = tuple[str, int, int]

library = torch.library.Library("shoal", "DEF")
operators = torch.ops.shoal


def place_in(call: str, group: Any) -> Place:
    """The arguments by which an operator finds the group."""
    if not dist.is_initialized():
        raise ValueError(f'{call}: call torch.distributed.init_process_group("shoal") first.')
    group = dist.group.WORLD if group is None else group
    if isinstance(group, int) and group == dist.GroupMember.NON_GROUP_MEMBER:
        raise ValueError(f"{call}: this rank is not in the group.")
    if not isinstance(group, dist.ProcessGroup):
        raise TypeError(f"{call}: group is a {type(group).__name__}, not a ProcessGroup.")
    return group.group_name, group.rank(), group.size()


def backend_named(name: str, rank: int, ranks: int) -> Any:
    group = dist.distributed_c10d._resolve_process_group(name)
    if (backend := _backend_of(group)) is None:
        raise ValueError(f'the group\'s backend is "{dist.get_backend(group)}", not "shoal".')
    if (rank, ranks) != (group.rank(), group.size()):
        raise ValueError(
            f"the call was traced for rank {rank} of {ranks}, "
            f"but this is rank {group.rank()} of {group.size()}. "
            "After reconfigure, call torch.compiler.reset() on all ranks."
        )
    return backend


def check_tensor(call: str, role: str, tensor: Any) -> None:
    if not isinstance(tensor, Tensor):
        raise TypeError(f"{call}: {role} is a {type(tensor).__name__}, not a tensor.")
    if tensor.layout != torch.strided or tensor.is_nested:
        raise ValueError(f"{call}: {role} is not dense.")
    # PyTorch would drop the tangent without a word.
    if forward_ad._current_level >= 0 and forward_ad.unpack_dual(tensor).tangent is not None:
        raise NotImplementedError(f"{call} has no forward-mode derivative.")


def register(
    name: str,
    shape: Callable[..., Any],
    gradient: Callable[..., Sequence[Tensor | None]],
    saved: Callable[[Any, Any], Sequence[Tensor | None]] = lambda inputs, output: (),
) -> None:
    """`gradient` gets the context and the results' gradients, and gives the leading inputs'."""

    def set_up(ctx: Any, inputs: Any, output: Any) -> None:
        ctx.arguments = [each for each in inputs if not isinstance(each, Tensor)]
        ctx.shape = inputs[0].shape
        ctx.save_for_backward(*saved(inputs, output))

    def backward(ctx: Any, *grads: Tensor) -> tuple[Any, ...]:
        for grad in grads:
            check_tensor(name, "the gradient", grad)
        # A compiler traces this under the forward pass's autocast, which the call itself ignores.
        with torch.autocast(grads[0].device.type, enabled=False):
            results = gradient(ctx, *grads)
        return (*results, *[None] * (len(ctx.needs_input_grad) - len(results)))

    qualified = f"shoal::{name}"
    torch.library.register_fake(qualified, shape, lib=library)
    torch.library.register_autograd(qualified, backward, setup_context=set_up, lib=library)
    # Ranks match calls by order, so a compiler may not move, merge, repeat or drop one.
    library._register_effectful_op(qualified, EffectType.ORDERED)


def _linear(op: str) -> str:
    if op not in ("sum", "avg"):
        raise NotImplementedError(f'a reduction by "{op}" has no gradient. Detach its input.')
    return op


def _resized(input: Tensor, dim: int, length: int) -> Tensor:
    shape = list(input.shape)
    shape[dim] = length
    return input.new_empty(shape)


def _alike(input: Tensor, *rest: Any) -> Tensor:
    return input.new_empty(input.shape)


def _gathered(
    input: Tensor, dim: int, sizes: Any, group: str, rank: int, ranks: int, tag: int = 0
) -> Tensor:
    return _resized(input, dim, input.size(dim) * ranks if sizes is None else sum(sizes))


def _scattered(
    input: Tensor, dim: int, sizes: Any, op: str, group: str, rank: int, ranks: int, tag: int = 0
) -> Tensor:
    return _resized(input, dim, input.size(dim) // ranks if sizes is None else sizes[rank])


# A gradient's call has the next tag, so it never pairs with a forward call of a rank that is ahead.
def _all_reduce_gradient(ctx: Any, grad: Tensor) -> tuple[Tensor]:
    op, *place, tag = ctx.arguments
    return (operators.all_reduce(grad, _linear(op), *place, tag + 1),)


# Rounding has no useful derivative, so this is the plain call's gradient, sent in the same form.
def _quantized_all_reduce_gradient(ctx: Any, grad: Tensor) -> tuple[Tensor]:
    *arguments, tag = ctx.arguments
    return (operators.quantized_all_reduce(grad, *arguments, tag + 1),)


def _all_gather_gradient(ctx: Any, grad: Tensor) -> tuple[Tensor]:
    dim, sizes, *place, tag = ctx.arguments
    return (operators.reduce_scatter(grad, dim, sizes, "sum", *place, tag + 1),)


def _reduce_scatter_gradient(ctx: Any, grad: Tensor) -> tuple[Tensor]:
    dim, sizes, op, group, rank, ranks, tag = ctx.arguments
    share = grad / ranks if _linear(op) == "avg" else grad
    return (operators.all_gather(share, dim, sizes, group, rank, ranks, tag + 1),)


PLACE = "str group, int rank, int ranks"
_PARTS = "Tensor input, int dim, SymInt[]? sizes"
_QUANTIZED = f"input, str quantization, str op, {PLACE}"
# The adapter has these four's kernels.
library.define(f"all_reduce(Tensor input, str op, {PLACE}, int tag=0) -> Tensor")
library.define(f"quantized_all_reduce(Tensor {_QUANTIZED}, int tag=0) -> Tensor")
library.define(f"all_gather({_PARTS}, {PLACE}, int tag=0) -> Tensor")
library.define(f"reduce_scatter({_PARTS}, str op, {PLACE}, int tag=0) -> Tensor")
register("all_reduce", _alike, _all_reduce_gradient)
register("quantized_all_reduce", _alike, _quantized_all_reduce_gradient)
register("all_gather", _gathered, _all_gather_gradient)
register("reduce_scatter", _scattered, _reduce_scatter_gradient)

# An operator that keeps its order may not write to its input. A compiler removes this copy.
library.define(f"all_reduce_(Tensor(a!) input, str op, {PLACE}) -> Tensor(a!)")
library.impl(
    "all_reduce_",
    lambda input, *rest: input.copy_(operators.all_reduce(input, *rest)),
    "CompositeImplicitAutograd",
)
library.define(f"quantized_all_reduce_(Tensor(a!) {_QUANTIZED}) -> Tensor(a!)")
library.impl(
    "quantized_all_reduce_",
    lambda input, *rest: input.copy_(operators.quantized_all_reduce(input, *rest)),
    "CompositeImplicitAutograd",
)
