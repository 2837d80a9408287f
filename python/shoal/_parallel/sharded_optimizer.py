"""Shards an optimiser's state along a model's data axes, as ZeRO's first stage does.

During a step, each parameter is replaced by a DistTensor of its whole shape that is sharded along
these axes too. The optimiser then makes its state in that layout, and updates only this rank's
share. A few all-gathers bring the other shares.
"""

import functools
import itertools
import math
import types
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from shoal._layouts import LayoutError, Mesh
from shoal._parallel.data_parallel import splitter_of
from shoal._tensor import DistTensor, buckets, collectives, optimizers
from shoal._tensor.aliasing import WriteTracker
from shoal._tensor.planning import end_write
from shoal._tensor.spec import CACHED, Spec, replicated
from shoal._tensor.tags import OWN
from shoal._tensor.tensor import unwrap, wrap


class _Split(NamedTuple):
    """How the replicas of a local tensor share its dimension `dim`. `ranges` has each rank's start
    and length, in ascending order of the ranks."""

    spec: Spec
    dim: int
    ranges: dict[int, tuple[int, int]]

    def share(self, local: Tensor, rank: int) -> Tensor:
        return local.narrow(self.dim, *self.ranges[rank])


def _shards(spec: Spec, axes: Any) -> int:
    return int(math.prod(spec.mesh.shape[axis] for axis in axes))


@functools.lru_cache(CACHED)
def _split_of(spec: Spec, data_axes: tuple[int, ...]) -> _Split | None:
    """Takes the first of the dimensions that divide most evenly."""
    axes, dimensions = [x for x in data_axes if x not in spec.varying_axes], list(spec.dimensions)
    # Only chunks can be split again without changing which rank holds what.
    dims = [dim for dim, (_, *extents) in enumerate(dimensions) if not any(extents)]
    if not (axes and dims and spec.shape.numel()) or spec.partial_axes:
        return None

    def largest_share(dim: int) -> float:
        length: int = math.ceil(spec.shape[dim] / _shards(spec, spec.axes[dim]))
        return round(math.ceil(length / _shards(spec, axes)) * _shards(spec, axes) / length, 2)

    dim = min(dims, key=largest_share)
    dimensions[dim] = [*spec.axes[dim], *axes], [], []
    target, ranks = spec.with_dimensions(*dimensions), spec.group(axes)
    lengths = [target.core.local_shape(rank)[dim] for rank in ranks]
    ranges = zip(itertools.accumulate(lengths, initial=0), lengths, strict=False)
    return _Split(target, dim, dict(sorted(zip(ranks, ranges, strict=True))))


class _Share(NamedTuple):
    parameter: Tensor
    local: Tensor  # The parameter's, detached.
    split: _Split
    stand_in: DistTensor


def _all_gather(shares: list[_Share]) -> None:
    """The shares are split among the same ranks, and have one type."""
    first = shares[0]
    ranks, spec = tuple(first.split.ranges), first.split.spec
    targets = [[each.split.share(each.local, rank) for each in shares] for rank in ranks]
    counts = [[each.numel() for each in theirs] for theirs in targets]

    def unflatten(flat: Tensor, position: int) -> list[Tensor]:
        parts = flat[: sum(counts[position])].split_with_sizes(counts[position])
        return [x.view(like.shape) for x, like in zip(parts, targets[position], strict=True)]

    own, sent = ranks.index(spec.rank), first.local.new_empty(max(map(sum, counts)))
    updated = [each.stand_in._local for each in shares]
    torch._foreach_copy_(unflatten(sent, own), updated)
    sent[sum(counts[own]) :].zero_()
    collectives.ensure_groups(spec, sent.device)
    tag = hash(tuple(each.split.spec.tag for each in shares))
    gathered = collectives.all_gather(sent, ranks, tag).view(len(ranks), len(sent))
    for position, theirs in enumerate(targets):
        # A copy onto itself does nothing.
        sources = updated if position == own else unflatten(gathered[position], position)
        torch._foreach_copy_(theirs, sources)
    for each in shares:
        end_write(each.parameter)


class _Sharder:
    """Swaps an optimiser's parameters for their stand-ins, and back."""

    def __init__(self, mesh: Mesh, axes: tuple[str, ...]) -> None:
        self._mesh, self._axes = mesh, tuple(map(mesh.names.index, axes))
        self._shares: list[_Share] = []
        self._depth = 0  # The hooks run again where a step calls that of its base class.

    def _share_of(self, parameter: Tensor, beside: Spec) -> _Share | None:
        local, spec = unwrap(parameter, beside)
        gradient, split = (
            local.grad,
            spec.mesh == self._mesh and _split_of(spec.compact, self._axes),
        )
        if not split or (gradient is not None and gradient.is_sparse):
            return None
        # Fused kernels need dense tensors. An optimiser may change a gradient, and the replicas of
        # that must stay equal.
        own = split.share(local := local.detach(), spec.rank).contiguous()
        own = own.detach().requires_grad_(parameter.requires_grad)
        if gradient is not None:
            own.grad_dtype = gradient.dtype
            own.grad = split.share(gradient, spec.rank).clone(memory_format=torch.contiguous_format)
        stand_in = wrap(own, split.spec)
        stand_in._tags = {OWN: split.spec.tag}
        # A program may have marked its parameters for its optimiser.
        stand_in.__dict__.update(x for x in vars(parameter).items() if not x[0].startswith("_"))
        return _Share(parameter, local, split, stand_in)

    @torch.no_grad()  # type: ignore[misc]
    def swap_in(self, optimizer: Optimizer) -> None:
        beside = replicated((), self._mesh, collectives.own_rank(self._mesh))
        parameters = {id(x): x for group in optimizer.param_groups for x in group["params"]}
        shares = (self._share_of(each, beside) for each in parameters.values())
        self._shares = [each for each in shares if each]
        _replace(optimizer, {id(each.parameter): each.stand_in for each in self._shares})

    @torch.no_grad()  # type: ignore[misc]
    def swap_out(self, optimizer: Optimizer, gather: bool) -> None:
        shares, self._shares = self._shares, []
        _replace(optimizer, {id(each.stand_in): each.parameter for each in shares})
        waiting: dict[Any, tuple[list[_Share], int]] = {}
        for each in shares if gather else ():
            own, spec = each.stand_in._local, each.split.spec
            if own.grad is None and not own.requires_grad:
                continue
            key = *each.split.ranges, own.dtype, own.device
            bucket, size = waiting.pop(key, ([], 0))
            bucket.append(each)
            # The mean size of a share, unlike this rank's, is the same on all ranks.
            size += spec.shape.numel() * own.itemsize // _shards(spec, spec.sharded_axes)
            if size < buckets.MOST_BYTES:
                waiting[key] = bucket, size
            else:
                _all_gather(bucket)
        for bucket, _ in waiting.values():
            _all_gather(bucket)

    def place_state(self, optimizer: Optimizer) -> None:
        self.swap_in(optimizer)
        try:
            optimizers.place_state(optimizer)
        finally:
            self.swap_out(optimizer, gather=False)

    def step(self, optimizer: Optimizer, step: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        """Swaps in the innermost hooks, so that the program's see the true parameters."""
        before = optimizer.register_step_pre_hook(self._begin_step)
        after = optimizer.register_step_post_hook(self._end_step)
        optimizer._optimizer_step_post_hooks.move_to_end(after.id, last=False)
        try:
            with before, after:
                return step(*args, **kwargs)
        finally:
            if self._depth:
                self._depth = 0
                optimizers.end_step(optimizer)
                self.swap_out(optimizer, gather=False)

    def _begin_step(self, optimizer: Optimizer, args: Any, kwargs: Any) -> tuple[Any, Any]:
        self._depth += 1
        if self._depth > 1:
            return args, kwargs
        # The optimiser is the first argument.
        closure = args[1] if args[1:] else kwargs.get("closure")
        trackers: list[WriteTracker] = []

        def swap_in() -> None:
            self.swap_in(optimizer)
            trackers[:] = [WriteTracker(x.stand_in._local) for x in self._shares if closure]

        def evaluate() -> Any:
            """The model needs whole parameters. L-BFGS changes them between evaluations."""
            self.swap_out(optimizer, gather=any(each.changed() for each in trackers))
            loss = closure()
            swap_in()
            return loss

        swap_in()
        optimizers.begin_step(optimizer)
        if not callable(closure):
            return args, kwargs
        if args[1:]:
            return (args[0], evaluate, *args[2:]), kwargs
        return args, kwargs | {"closure": evaluate}

    def _end_step(self, optimizer: Optimizer, *_: Any) -> None:
        self._depth -= 1
        if not self._depth:
            optimizers.end_step(optimizer)
            self.swap_out(optimizer, gather=True)


def _replace(optimizer: Optimizer, new: dict[int, Tensor]) -> None:
    """Works in place, since an optimiser may hold these lists elsewhere too."""
    for group in optimizer.param_groups:
        group["params"][:] = [new.get(id(each), each) for each in group["params"]]
    state = [(new.get(id(key), key), value) for key, value in optimizer.state.items()]
    optimizer.state.clear()
    optimizer.state.update(state)


def shard_optimizer(optimizer: Optimizer, model: nn.Module) -> Optimizer:
    """Shards an optimiser's state along the data axes of a parallelized model, and returns the same
    optimiser. All ranks of the mesh must call this. Without data axes, it changes nothing."""
    if not isinstance(optimizer, Optimizer) or not isinstance(model, nn.Module):
        raise LayoutError(
            "shard_optimizer takes a torch.optim.Optimizer and then its model, not "
            f"{type(optimizer).__name__} and {type(model).__name__}"
        )
    if (splitter := splitter_of(model)) is None:
        raise LayoutError("this model lies on no mesh. Call shoal.parallelize first")
    if any(group.get("differentiable") for group in optimizer.param_groups):
        raise LayoutError("a differentiable optimiser's state cannot be sharded")
    if not splitter.axes or hasattr(optimizer.step, "_shards_state"):
        return optimizer
    sharder, inner = _Sharder(splitter.mesh, splitter.axes), optimizer.step

    @functools.wraps(inner)
    def step(self: Optimizer, *args: Any, **kwargs: Any) -> Any:
        return sharder.step(self, inner, args, kwargs)

    vars(step).update(_shards_state=True, __wrapped__=type(optimizer).step)
    sharder.place_state(optimizer)
    optimizer.register_load_state_dict_post_hook(sharder.place_state)
    # A method, since schedulers wrap the function of one.
    optimizer.step = types.MethodType(step, optimizer)
    return optimizer
