"""Sums weights' gradients in buckets, while the backward pass goes on.

A gradient joins a bucket as soon as it is complete, and a full bucket starts its all-reduce. So the
order of the backward pass, which is the same on all ranks, decides what a bucket holds. The node
that waits for a sum has a lower priority than any other, and so runs when nothing else can.
Whatever follows it in the graph, as hooks and accumulation do, sees the true gradient.
"""

import math
import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from shoal._tensor import collectives

if TYPE_CHECKING:
    from shoal._tensor.redistribution import Redistributor

# Each bucket is twice as large as the one before, so that a small model's sums start early too.
FIRST_BYTES, MOST_BYTES = 1 << 20, 25 << 20
# Autograd runs the ready node with the highest sequence number. Those below this are for waiting.
_PRIORITIES = 4096


def placeholder_for(tensor: Tensor) -> Tensor:
    """It has the tensor's shape, and no memory to speak of."""
    # Anomaly detection looks for NaN in it.
    make = torch.zeros if torch.is_anomaly_enabled() else torch.empty
    # Whether one is made depends on older graphs, and a selective checkpoint counts operators.
    with torch._C._DisableTorchDispatch():
        return make((), dtype=tensor.dtype, device=tensor.device).expand(tensor.shape)


def reserve_priorities() -> None:
    """Uses up this thread's lowest sequence numbers."""
    if (missing := _PRIORITIES - torch._C._autograd._get_sequence_nr()) > 0:
        with (
            torch.inference_mode(False),
            torch.enable_grad(),
            torch._C.DisableTorchFunction(),
            torch._C._DisableTorchDispatch(),
        ):
            leaf = torch.empty(1, device="cpu", requires_grad=True)
            for _ in range(missing):
                leaf.t()


class _Bucket:
    """Gradients of one type, which are summed over the same ranks."""

    def __init__(self, move: "Redistributor", capacity: int) -> None:
        self._move, self.room, self._tag = move, capacity, 0
        self._gradients: list[Tensor] = []
        self._sums: dict[int, Tensor] = {}
        self._wait: Callable[[], object] | None = None

    def add(self, gradient: Tensor, move: "Redistributor", tag: int) -> int:
        # The mean size of a shard, unlike this rank's, is the same on all ranks.
        spec = move.source
        shards = math.prod(spec.mesh.shape[axis] for axis in spec.sharded_axes)
        self.room -= spec.shape.numel() * gradient.itemsize // shards
        self._tag = hash((self._tag, tag))
        self._gradients.append(gradient)
        return len(self._gradients) - 1

    def start(self) -> None:
        gradients, self._gradients = self._gradients, []
        flat = gradients[0].new_empty(sum(counts := [each.numel() for each in gradients]))
        parts = zip(flat.split_with_sizes(counts), gradients, strict=True)
        # With `.data`, each has a version counter of its own.
        sums = [part.view(gradient.shape).data for part, gradient in parts]
        torch._foreach_copy_(sums, gradients)
        self._sums = dict(enumerate(sums))
        collectives.ensure_groups(self._move.source, flat.device)
        self._wait = collectives.start_sum(flat, self._move.summed_ranks, self._tag)

    def take(self, index: int) -> Tensor:
        """Keeps no reference to the sum, so that autograd need not copy it into `.grad`."""
        if self._wait:
            self._wait()
            self._wait = None
        return self._sums.pop(index)


class _Pass:
    """The buckets of one backward pass."""

    def __init__(self) -> None:
        self._open: dict[tuple[Any, ...], _Bucket] = {}
        self._capacity, self.priority = FIRST_BYTES, _PRIORITIES

    def add(self, gradient: Tensor, move: "Redistributor", tag: int) -> Callable[[], Tensor]:
        key = move.source.mesh, move.summed_axes, gradient.dtype, gradient.device
        if key not in self._open:
            self._open[key] = _Bucket(move, self._capacity)
        bucket = self._open[key]
        index = bucket.add(gradient, move, tag)
        if bucket.room <= 0:
            self._open.pop(key).start()
            self._capacity = min(2 * self._capacity, MOST_BYTES)

        def finish() -> Tensor:
            while self._open:
                self._open.pop(next(iter(self._open))).start()
            return bucket.take(index)

        return finish


# The waiting nodes own these. A reentrant checkpoint runs a pass within another.
_passes: weakref.WeakValueDictionary[int, _Pass] = weakref.WeakValueDictionary()


class Wait(torch.autograd.Function):  # type: ignore[misc]
    """Stands between a weight and the node that calls `defer` with the weight's gradient."""

    @staticmethod
    def forward(ctx: Any, local: Tensor) -> Tensor:
        ctx.finish = None
        return local.detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        finish, ctx.finish = ctx.finish, None
        return finish() if finish else gradient


def defer(gradient: Tensor, move: "Redistributor", tag: int, wait: Any) -> Tensor:
    """Makes `wait`, a node of `Wait`, give the gradient's sum. Returns a placeholder to pass it."""
    task = torch._C._current_graph_task_id()
    if (state := _passes.get(task)) is None:
        state = _passes[task] = _Pass()
    wait.finish = state.add(gradient, move, tag)
    # Ties would be broken by the shape of a heap, which may differ between ranks. With no number
    # left, the node keeps its own, and so does not wait for the end of the pass.
    if state.priority:
        state.priority -= 1
        wait._set_sequence_nr(state.priority)
    return placeholder_for(gradient)


reserve_priorities()
