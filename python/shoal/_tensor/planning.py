"""The C++ library's plan for an operator call, specialised for one rank and cached."""

import functools
import math
import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from shoal._layouts import LayoutError, from_core, tensor_spec
from shoal._plans import current_policy, on_new_rule, plan_call, user_rules
from shoal._tensor import collectives, partials, strides
from shoal._tensor.aliasing import ViewSource, note_write
from shoal._tensor.redistribution import Redistributor, redistributor
from shoal._tensor.spec import CACHED, Spec, spec_of, type_name
from shoal._tensor.tags import OWN, derive_tags, tag_of
from shoal._tensor.tensor import DistTensor, find_reduction, local_of, reduce_once, unwrap, wrap

# An operator may promote these types, which would change a partial sum that wraps or saturates.
_NARROW = {torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32}
# The rules whose results may share their input's memory.
_VIEWS = {*strides.RESHAPES, *"expand permute split chunk narrow slice select unbind".split()}


class Merge:
    """All-gathers small per-row summaries, where the rows along `dims` span several shards."""

    def __init__(self, spec: Spec, dims: list[int], axes: list[int], count: int, size: int) -> None:
        self.spec, self.dims, self.count, self.summary_bytes = spec, dims, count, size
        self.axes, self.needed, self.tag = axes, bool(axes), 0
        self.shards = spec.group(axes)
        self.ranks = tuple(sorted(self.shards))
        self.position = self.shards.index(spec.rank)
        self._order = [self.ranks.index(rank) for rank in self.shards]
        shapes = map(spec.core.local_shape, self.shards)
        self.lengths = [math.prod(x[dim] for dim in dims) for x in shapes]  # Of a row, by shard.
        self.length = sum(self.lengths)

    def all_gather(self, summary: Tensor) -> Tensor:
        """Returns every shard's summary, stacked in the order of the shards."""
        collectives.refuse_batches(summary)
        collectives.ensure_groups(self.spec, summary.device)
        flat = collectives.all_gather(summary.contiguous().view(-1), self.ranks, self.tag)
        stacked = flat.resize_(len(self.ranks), *summary.shape)
        return stacked if self.shards == self.ranks else stacked[self._order]

    def gather_tensor(self, summary: Tensor) -> Tensor:
        """A differentiable `all_gather`, for shards that go on to compute different things."""
        return _Gather.apply(summary, self, True)

    def gather(self, *fields: Tensor, varying: bool) -> tuple[Tensor, ...]:
        """A differentiable `all_gather` of each field, in float64. `varying` says that the shards
        go on to compute different things, and not replicas of one result."""
        summary = torch.stack([field.double() for field in fields])
        return tuple(_Gather.apply(summary, self, varying).unbind(1))


class _Gather(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(ctx: Any, summary: Tensor, merge: Merge, varying: bool) -> Tensor:
        ctx.merge, ctx.varying = merge, varying
        return merge.all_gather(summary)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return _Scatter.apply(gradient, ctx.merge, ctx.varying), None, None


class _Scatter(torch.autograd.Function):  # type: ignore[misc]
    """The transpose of `_Gather`."""

    @staticmethod
    def forward(ctx: Any, stacked: Tensor, merge: Merge, varying: bool) -> Tensor:
        collectives.refuse_batches(stacked)
        ctx.merge, ctx.varying = merge, varying
        if not varying:
            return stacked[merge.position].clone()
        by_rank = stacked[[merge.shards.index(rank) for rank in merge.ranks]].contiguous().view(-1)
        own = collectives.reduce_scatter(by_rank, "sum", merge.ranks, merge.tag)
        return own.resize_(stacked.shape[1:])

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return _Gather.apply(gradient, ctx.merge, ctx.varying), None, None


def _tagged(original: Any, tag: int) -> Any:
    duplicate = object.__new__(type(original))
    duplicate.__dict__ = original.__dict__ | {"tag": tag}
    return duplicate


class LocalPlan:
    """How this rank redistributes a call's inputs, what it merges, and the outputs' specs."""

    def __init__(
        self,
        rule: str,
        policy: str,
        arguments: tuple[tuple[str, Any], ...],
        *operands: tuple[Spec, torch.dtype],
    ) -> None:
        sources = [spec for spec, _ in operands]
        mesh, self.rank = sources[0].mesh, sources[0].rank
        tensors = [tensor_spec(spec.shape, spec.layout, type_name(type)) for spec, type in operands]
        self.core = plan_call(rule, tensors, arguments, policy)
        facts = self.core.facts()
        self.inputs, self.outputs = (
            [spec_of(tuple(x.shape()), from_core(mesh, x.layout()), self.rank) for x in side]
            for side in (facts["inputs"], facts["outputs"])
        )
        self.masked_dimension, self.divisor = facts["masked_dimension"], facts["divisor"]
        self.ranges = self.core.ranges(self.rank)
        self.rule, self._sources = rule, sources
        self.inputs, outputs = partials.widen(rule, operands, self.inputs, self.outputs)
        named = dict(arguments)
        strided = [strides.of_output(rule, named, sources, each, self.ranges) for each in outputs]
        self.must_copy = None in strided
        self.outputs = [found or spec for found, spec in zip(strided, outputs, strict=True)]
        self.output = self.outputs[0] if self.outputs else sources[0]
        self.merges = [Merge(self.inputs[0], *merge) for merge in self.core.merges(self.rank)]
        self.merge = self.merges[0] if self.merges and self.merges[0].needed else None
        self.varying_axes = varying = {a for x in self.inputs + outputs for a in x.varying_axes}
        self.moves = [Redistributor(*x, varying) for x in zip(sources, self.inputs, strict=True)]
        self._factors = partials.factors_of(rule, self.inputs)
        self.direct = all(move.direct for move in self.moves) and not self._factors
        # The inputs that are reduced, and what is left to do with each after that.
        self.reduces = {
            index: Redistributor(move.target.compact, move.target, varying)
            for index, move in enumerate(self.moves)
            if move.communicates and move.source.partial_axes and not move.target.partial_axes
        }
        self.has_partial_inputs = any(source.partial_axes for source in sources)
        needs_merge = any(merge.needed for merge in self.merges)
        self.communicates = needs_merge or any(move.communicates for move in self.moves)
        self.keeps_narrow_partial = any(
            dtype in _NARROW and source.partial_axes and target.partial_axes
            for (source, dtype), target in zip(operands, self.inputs, strict=True)
        )

    @functools.cached_property
    def tag(self) -> int:
        return tag_of(self.rule, [spec.tag for spec in self._sources])

    def for_tensors(self, tensors: Sequence[Tensor]) -> "LocalPlan":
        """Returns a copy whose collectives match only those for the same tensors."""
        Redistributor.runs += 1
        tag = hash((self.tag, *[x._tags[OWN] for x in tensors if type(x) is DistTensor]))
        call: LocalPlan = _tagged(self, tag)
        call.merges = [_tagged(merge, tag) for merge in self.merges]
        call.merge = self.merge and call.merges[0]
        return call

    def move_inputs(self, parts: list[Tensor]) -> list[Tensor]:
        """Moves the local operands to the layouts that the plan needs."""
        if self.direct:
            return parts
        parts = [move.run(local, self.tag) for move, local in zip(self.moves, parts, strict=True)]
        if self._factors:
            summed, factor = self._factors
            spec = self.inputs[summed]
            parts[summed] = partials.guard_against_nan(
                self.rule, parts[summed], spec, parts[factor], self.tag
            )
        return parts


PlannedCall = tuple[LocalPlan, list[Tensor]]  # With the local operands.
_cached_plan = functools.lru_cache(CACHED)(LocalPlan)
on_new_rule.append(_cached_plan.cache_clear)


def first_spec(tensors: Sequence[Any]) -> Spec:
    return next(each._spec for each in tensors if type(each) is DistTensor)


def plan(rule: str, tensors: Sequence[Tensor], /, **arguments: Any) -> PlannedCall:
    """Returns the plan for a call, and its local operands in their present layouts."""
    parts, operands = [], []
    for tensor in tensors:
        if type(tensor) is DistTensor:
            local, spec = local_of(tensor), tensor._spec
        else:
            local, spec = unwrap(tensor, first_spec(tensors))
        parts.append(local)
        operands.append((spec, local.dtype))
    for name, value in arguments.items():
        # A tensor hashes by identity, so its plan would outlive its value.
        if isinstance(value, Tensor):
            arguments[name] = operator.index(value)
    call = _cached_plan(rule, current_policy.get(), tuple(arguments.items()), *operands)
    return call.for_tensors(tensors) if call.communicates else call, parts


def output_at_any_length(
    rule: str, tensors: Sequence[Tensor], dim: int, first: int, /, **arguments: Any
) -> Spec | None:
    """A decoder's cache grows with each token, and planning each length afresh would take long.

    This plans as if dimension `dim` had length 1 in `tensors[first:]`, and returns that result's
    spec. It returns None unless the dimension is whole, and the call can run on the local tensors.
    """
    operands = []
    for index, tensor in enumerate(tensors):
        if type(tensor) is not DistTensor or not -tensor.ndim <= dim < tensor.ndim:
            return None
        spec = tensor._spec
        if spec.axes[dim] or spec.partial_axes or spec.upcast or 0 in spec.local_shape:
            return None
        operands.append((spec if index < first else spec.resized(dim, 1), tensor._local.dtype))
    try:
        call = _cached_plan(rule, current_policy.get(), tuple(arguments.items()), *operands)
    except LayoutError:
        return None  # The true plan's error has the true lengths.
    return call.output if call.direct and not call.communicates and rule not in user_rules else None


def plan_reading(rule: str, tensors: Sequence[Tensor], /, **arguments: Any) -> PlannedCall:
    """As `plan`, for a call that neither writes to its operands nor returns views of them. It uses
    the reductions that earlier calls made of partial operands, and keeps those that it needs."""
    call, parts = plan(rule, tensors, **arguments)
    if not call.has_partial_inputs or current_policy.get() != "auto":
        return call, parts
    found = [find_reduction(x, True) if type(x) is DistTensor else None for x in tensors]
    operands = [x if kept is None else kept for x, kept in zip(tensors, found, strict=True)]
    if any(kept is not None for kept in found):
        call, parts = plan(rule, operands, **arguments)
    if not call.reduces:
        return call, parts
    # A plan that communicates is this call's own copy.
    call.moves = list(call.moves)
    for index, move in call.reduces.items():
        parts[index] = reduce_once(operands[index], move.source, by_operator=True)._local
        call.moves[index] = move
    return call, parts


def prepare(rule: str, tensors: Sequence[Tensor], **arguments: Any) -> PlannedCall:
    """Returns the plan for a call, and its local operands in the layouts that the plan needs."""
    call, parts = (plan if rule in _VIEWS else plan_reading)(rule, tensors, **arguments)
    return call, call.move_inputs(parts)


def reduce_partial(tensor: Tensor) -> Tensor:
    """Reduces a partial tensor, if the policy allows."""
    if type(tensor) is not DistTensor or not tensor._spec.partial_axes:
        return tensor
    call, (local,) = prepare("pointwise", [tensor])
    return wrap(local, call.output)


def prepare_arithmetic(rule: str, tensors: Sequence[Tensor], **arguments: Any) -> PlannedCall:
    """As `prepare`, for an operator whose result may have a wider type than an operand."""
    call, parts = plan_reading(rule, tensors, **arguments)
    if call.keeps_narrow_partial:
        reduced = [reduce_partial(each) if each.dtype in _NARROW else each for each in tensors]
        return prepare(rule, reduced, **arguments)
    return call, call.move_inputs(parts)


def as_view(op: str, local: Tensor, spec: Spec, base: DistTensor, copied: bool) -> DistTensor:
    """Wraps a result that in torch is a view of `base`. If it was `copied`, it is read-only."""
    view = wrap(local, spec)
    if copied or base._view_source:
        view._view_source = ViewSource(op, base) if copied else base._view_source
    return view


def as_reshaped(
    op: str, copy: Tensor, spec: Spec, base: DistTensor, move: Redistributor
) -> DistTensor:
    """Wraps a copy of all of `base`, made by `move`, where torch would give a view. Each write to
    the copy is then repeated in `base`."""
    back, tag = redistributor(move.target, move.source), base._tags[OWN]
    view = wrap(copy, spec)
    view._view_source = ViewSource(
        op, base, lambda: back.run(copy.reshape(move.target.local_shape), tag), not move.copies
    )
    return view


def begin_write(tensor: Tensor, beside: Spec) -> tuple[Tensor, Spec]:
    """Must precede each write in place, and `end_write` must follow it."""
    if type(tensor) is DistTensor and tensor._view_source:
        tensor._view_source.check_write()
    return unwrap(tensor, beside)


def end_write(tensor: Tensor) -> Tensor:
    if type(tensor) is DistTensor:
        tensor._tags = derive_tags(tensor, 0, counted=False)
        note_write(tensor._local)
        if tensor._view_source:
            tensor._view_source.write_back(tensor._local)
    return tensor


def redistributor_into(op: str, source: Spec, target: Spec) -> Redistributor:
    """Moves a result to the layout of the existing tensor that it will be written into."""
    if source.shape != target.shape:
        raise LayoutError(
            f"{op} gives a tensor of {tuple(source.shape)}, "
            f"which cannot be written into one of {tuple(target.shape)}"
        )
    move = redistributor(source, source.with_layout(target.layout).with_upcast(target.upcast))
    if move.communicates and (policy := current_policy.get()) != "auto":
        raise LayoutError(
            f"{op} gives the layout [{source.layout}], but must write into [{target.layout}], and "
            f'the policy "{policy}" refuses to move a tensor. Do not work in place, or use "auto"'
        )
    return move


def overwrite(op: str, tensor: Tensor, value: DistTensor) -> Tensor:
    local, spec = begin_write(tensor, value._spec)
    local.copy_(redistributor_into(op, value._spec, spec).run(local_of(value), value._tags[OWN]))
    return end_write(tensor)


def needs_gradient(*parts: Tensor | None) -> bool:
    return torch.is_grad_enabled() and any(p is not None and p.requires_grad for p in parts)


def extended(local: Tensor, more: Tensor, dim: int) -> Tensor:
    """As `cat`, but that would give a tensor of shape (0,) a gradient that is not in the graph."""
    return torch.cat([local.unsqueeze(0), more.unsqueeze(0)], dim + 1).squeeze(0)


def padded(local: Tensor, dims: Sequence[int], value: float) -> Tensor:
    """Gives one element to each of `dims` that has none. The result stays in the graph, so that a
    rank with an empty shard takes part in the backward pass."""
    for dim in dims:
        if not local.shape[dim]:
            shape = *local.shape[:dim], 1, *local.shape[dim + 1 :]
            local = extended(local, local.new_full(shape, value), dim)
    return local


def memory(local: Tensor | None) -> tuple[int, int, str]:
    """Describes a contiguous CPU tensor to the library's kernels."""
    if local is None:
        return 0, 0, "uint8"
    return local.data_ptr(), local.numel(), type_name(local.dtype)


def suits_kernels(local: Tensor) -> bool:
    is_float = local.dtype.is_floating_point and local.dtype.itemsize > 1
    return bool(local.is_cpu and is_float and not local.is_neg())
