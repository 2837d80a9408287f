"""Sums a replica's gradient over the ranks once, however many operators used the replica.

Each use sends its gradient to one shared node of the graph. Autograd adds them up there, and the
node then makes one collective. Its output is a placeholder, which has the replica's shape and no
memory, so that the graph keeps no activation alive. A weight's gradient joins a bucket there.
"""

import weakref
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction

from shoal._tensor import buckets, collectives

if TYPE_CHECKING:
    from shoal._layouts import Mesh
    from shoal._tensor.redistribution import Redistributor

# The uses own the placeholders, so an entry lasts as long as a graph that needs it.
_placeholders: weakref.WeakValueDictionary[tuple[Any, ...], Tensor] = weakref.WeakValueDictionary()
# The checksum of the last batch on each mesh. Gradients from different batches are never summed.
batch_tags: dict["Mesh", int] = {}
_WEIGHT = "shoal.weight"
_current_pass = torch._C._current_graph_task_id


def is_weight(local: Tensor) -> bool:
    """Whether the tensor derives from leaves by torch's own operators, as `w.T` and `1 + w` do.
    No collective of the backward pass then waits for its gradient."""
    if (start := local.grad_fn) is None:
        return True
    nodes, seen = [start], {start}
    for node in nodes:
        if isinstance(node, BackwardCFunction):
            return False
        if _WEIGHT not in node.metadata:
            earlier = {each for each, _ in node.next_functions if each is not None} - seen
            nodes += earlier
            seen |= earlier
    start.metadata[_WEIGHT] = True
    return True


class _SumGradient(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(ctx: Any, local: Tensor, move: "Redistributor", origin: Any, wait: Any) -> Tensor:
        # The key holds the id of `origin`, which must not be reused meanwhile.
        ctx.move, ctx.origin, ctx.wait, ctx.tags = move, origin[0], wait, {}
        return buckets.placeholder_for(local)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        tag = hash(ctx.tags.pop(_current_pass()))
        if ctx.wait is not None:
            ctx.wait.finish = None
            ctx.wait._set_sequence_nr(ctx._sequence_nr())
            # A bucket's sum cannot be differentiated again.
            if not torch.is_grad_enabled():
                collectives.refuse_batches(gradient)
                return buckets.defer(gradient, ctx.move, tag, ctx.wait), None, None, None
        return ctx.move.move_gradient(gradient, tag), None, None, None


class _Use(torch.autograd.Function):  # type: ignore[misc]
    """Gives the values of `boxed[0]`, and sends their gradient to the placeholder."""

    @staticmethod
    def forward(ctx: Any, placeholder: Tensor, boxed: tuple[Tensor], tag: int) -> Tensor:
        ctx.placeholder, ctx.tag = placeholder, tag
        return boxed[0].detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        tags, task = ctx.placeholder.grad_fn.tags, _current_pass()
        tags[task] = tags.get(task, 0) + ctx.tag
        return gradient.to_dense(), None, None


def _new_placeholder(local: Tensor, move: "Redistributor", origin: Any, weight: bool) -> Tensor:
    if len(move.summed_ranks) == 1 or local.is_complex() or not (weight or is_weight(local)):
        return _SumGradient.apply(local, move, (origin,), None)
    buckets.reserve_priorities()
    waiting = buckets.Wait.apply(local)
    return _SumGradient.apply(waiting, move, (origin,), waiting.grad_fn)


def use_replica(local: Tensor, move: "Redistributor", tag: int, weight: bool = False) -> Tensor:
    """Returns the same values, whose gradient will be summed over `move.summed_axes`. `weight` says
    that it may be summed in a bucket, though `is_weight` may not see that."""
    # A write in place gives a tensor another place in the graph, and so another key. What a
    # checkpoint recomputes must not share nodes with the pass that is running.
    origin = local.grad_fn or local
    kind = local.dtype, local.device, move.source.compact, move.summed_axes
    # `swap_tensors` gives a leaf another tensor, and keeps its id.
    place = (id(origin), local.output_nr) if local.grad_fn else local._cdata
    key = place, _current_pass(), *kind
    placeholder = _placeholders.get(key)
    if placeholder is None:
        placeholder = _placeholders[key] = _new_placeholder(local, move, origin, weight)
    tag += batch_tags.get(move.source.mesh, 0) if batch_tags else 0
    used = _Use.apply(placeholder, (local,), tag)
    # One rank may find a node that an older graph has kept alive, where the others make a new one.
    # Its turn in the backward pass must not depend on that.
    placeholder.grad_fn._set_sequence_nr(used.grad_fn._sequence_nr())
    return used
