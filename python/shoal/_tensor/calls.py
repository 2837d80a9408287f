"""A plan of the library's, made ready for one rank and cached."""

import functools
import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from shoal._layouts import LayoutError, adopt, tensor_spec
from shoal._plans import current_policy, on_new_rule, plan_call
from shoal._tensor import partials, strides, wire
from shoal._tensor.origin import Origin, note_write
from shoal._tensor.routes import Route, route
from shoal._tensor.spec import CACHED, Spec, spec_of, type_name
from shoal._tensor.tags import OWN, derived, tag_of
from shoal._tensor.tensor import DistTensor, local_of, parts_of, wrap

# An operator may widen these, and partial sums that wrap or saturate do not survive that.
_NARROW = {torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32}


class Merge:
    """The all-gather of the summaries of rows that lie along `dims`."""

    def __init__(self, spec: Spec, dims: list[int], axes: list[int], count: int, size: int) -> None:
        self.spec, self.dims, self.count, self.summary_bytes = spec, dims, count, size
        self.axes, self.needed, self.tag = axes, bool(axes), 0
        self.shards = spec.group(axes)
        self.ranks = tuple(sorted(self.shards))
        self.position = self.shards.index(spec.rank)
        self._order = [self.ranks.index(rank) for rank in self.shards]
        # Of each shard of a row.
        self.lengths = [spec.row_length(dims, rank) for rank in self.shards]

    @property
    def length(self) -> int:
        return sum(self.lengths)

    def exchange(self, summary: Tensor) -> Tensor:
        """Every shard's summary, stacked in order."""
        wire.refuse_batches(summary)
        wire.connect(self.spec, summary.device)
        flat = wire.all_gather(summary.contiguous().view(-1), self.ranks, self.tag)
        stacked = flat.resize_(len(self.ranks), *summary.shape)
        return stacked if self.shards == self.ranks else stacked[self._order]

    def gather_as_is(self, summary: Tensor) -> Tensor:
        """The same, differentiably, where the shards go on to compute different things."""
        return _Gather.apply(summary, self, True)

    def gather(self, *fields: Tensor, varying: bool) -> tuple[Tensor, ...]:
        """The same for each of some fields, in float64, and differentiably. `varying` says that the
        shards go on to compute different things, and not replicas of one."""
        summary = torch.stack([field.double() for field in fields])
        return tuple(_Gather.apply(summary, self, varying).unbind(1))


class _Gather(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(ctx: Any, summary: Tensor, merge: Merge, varying: bool) -> Tensor:
        ctx.merge, ctx.varying = merge, varying
        return merge.exchange(summary)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return _Scatter.apply(gradient, ctx.merge, ctx.varying), None, None


class _Scatter(torch.autograd.Function):  # type: ignore[misc]
    """The transpose of `_Gather`."""

    @staticmethod
    def forward(ctx: Any, stacked: Tensor, merge: Merge, varying: bool) -> Tensor:
        wire.refuse_batches(stacked)
        ctx.merge, ctx.varying = merge, varying
        if not varying:
            return stacked[merge.position].clone()
        by_rank = stacked[[merge.shards.index(rank) for rank in merge.ranks]]
        own = wire.reduce_scatter(by_rank.contiguous().view(-1), "sum", merge.ranks, merge.tag)
        return own.resize_(stacked.shape[1:])

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return _Gather.apply(gradient, ctx.merge, ctx.varying), None, None


def _tagged(original: Any, tag: int) -> Any:
    twin = object.__new__(type(original))
    twin.__dict__ = original.__dict__ | {"tag": tag}
    return twin


class Call:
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
            [spec_of(tuple(each.shape()), adopt(mesh, each.layout()), self.rank) for each in side]
            for side in (facts["inputs"], facts["outputs"])
        )
        self.masked_dimension, self.divisor = facts["masked_dimension"], facts["divisor"]
        self.ranges = self.core.ranges(self.rank)
        self.rule, self.tag = rule, tag_of(rule, [spec.tag for spec in sources])
        self.inputs, outputs = partials.widen(rule, operands, self.inputs, self.outputs)
        named = dict(arguments)
        strided = [strides.of_output(rule, named, sources, each, self.ranges) for each in outputs]
        self.must_copy = None in strided
        self.outputs = [found or spec for found, spec in zip(strided, outputs, strict=True)]
        self.output = self.outputs[0] if self.outputs else sources[0]
        self.merges = [Merge(self.inputs[0], *merge) for merge in self.core.merges(self.rank)]
        self.merge = self.merges[0] if self.merges and self.merges[0].needed else None
        varying = [
            axis
            for spec in self.inputs + self.outputs
            for axis in spec.sharded_axes + spec.partial_axes
        ]
        self.routes = [Route(*ends, varying) for ends in zip(sources, self.inputs, strict=True)]
        self._factors = partials.factors_of(rule, self.inputs)
        self.direct = all(way.direct for way in self.routes) and not self._factors
        self.communicates = any(x.communicates for x in self.routes) or any(
            each.needed for each in self.merges
        )
        self.keeps_narrow_partial = any(
            dtype in _NARROW and source.partial_axes and target.partial_axes
            for (source, dtype), target in zip(operands, self.inputs, strict=True)
        )

    def on(self, tensors: Sequence[Tensor]) -> "Call":
        """The same plan, whose collectives match only those for the same tensors."""
        tag = hash((self.tag, *[x._lineage[OWN] for x in tensors if type(x) is DistTensor]))
        call: Call = _tagged(self, tag)
        call.merges = [_tagged(merge, tag) for merge in self.merges]
        call.merge = self.merge and call.merges[0]
        return call

    def bring(self, parts: list[Tensor]) -> list[Tensor]:
        """The local operands as the plan wants them."""
        if self.direct:
            return parts
        parts = [way.run(local, self.tag) for way, local in zip(self.routes, parts, strict=True)]
        if self._factors:
            summed, factor = self._factors
            spec = self.inputs[summed]
            parts[summed] = partials.fit_for(
                self.rule, parts[summed], spec, parts[factor], self.tag
            )
        return parts


_call = functools.lru_cache(CACHED)(Call)
on_new_rule.append(_call.cache_clear)


def first_spec(tensors: Sequence[Any]) -> Spec:
    return next(each._spec for each in tensors if type(each) is DistTensor)


def plan(rule: str, tensors: Sequence[Tensor], **arguments: Any) -> tuple[Call, list[Tensor]]:
    """The plan for a call, and its local operands as they lie now."""
    parts, operands = [], []
    for tensor in tensors:
        if type(tensor) is DistTensor:
            local, spec = local_of(tensor), tensor._spec
        else:
            local, spec = parts_of(tensor, first_spec(tensors))
        parts.append(local)
        operands.append((spec, local.dtype))
    for name, value in arguments.items():
        # A tensor hashes by identity, so its plan would outlive its value.
        if isinstance(value, Tensor):
            arguments[name] = operator.index(value)
    call = _call(rule, current_policy.get(), tuple(arguments.items()), *operands)
    return call.on(tensors) if call.communicates else call, parts


def prepare(rule: str, tensors: Sequence[Tensor], **arguments: Any) -> tuple[Call, list[Tensor]]:
    """The plan for a call, and its local operands as the plan wants them."""
    call, parts = plan(rule, tensors, **arguments)
    return call, call.bring(parts)


def settle(tensor: Tensor) -> Tensor:
    """Reduces what is partial, if the policy allows."""
    if type(tensor) is not DistTensor or not tensor._spec.partial_axes:
        return tensor
    call, (local,) = prepare("pointwise", [tensor])
    return wrap(local, call.output)


def prepare_arithmetic(
    rule: str, tensors: Sequence[Tensor], **arguments: Any
) -> tuple[Call, list[Tensor]]:
    """As `prepare`, for an operator whose result may have a wider type than an operand."""
    call, parts = plan(rule, tensors, **arguments)
    if call.keeps_narrow_partial:
        settled = [settle(each) if each.dtype in _NARROW else each for each in tensors]
        return prepare(rule, settled, **arguments)
    return call, call.bring(parts)


def as_view(op: str, local: Tensor, spec: Spec, base: DistTensor, copied: bool) -> DistTensor:
    """Wraps what torch promises to be a view of `base`."""
    view = wrap(local, spec)
    if copied or base._origin:
        view._origin = Origin(op, base) if copied else base._origin
    return view


def as_reshaped(op: str, copy: Tensor, spec: Spec, base: DistTensor, way: Route) -> DistTensor:
    """Wraps a copy of all of `base`, which came by `way`, where torch gives a view. Each write to
    it is then repeated in `base`."""
    back, tag = route(way.target, way.source), base._lineage[OWN]
    view = wrap(copy, spec)
    view._origin = Origin(
        op, base, lambda: back.run(copy.reshape(way.target.local_shape), tag), not way.copies
    )
    return view


def writable(tensor: Tensor, beside: Spec) -> tuple[Tensor, Spec]:
    """Comes before each write, and `written` after it."""
    if type(tensor) is DistTensor and tensor._origin:
        tensor._origin.check_write()
    return parts_of(tensor, beside)


def written(tensor: Tensor) -> Tensor:
    if type(tensor) is DistTensor:
        tensor._lineage = derived(tensor, 0, counted=False)
        note_write(tensor._local)
        if tensor._origin:
            tensor._origin.write_back(tensor._local)
    return tensor


def way_into(op: str, source: Spec, target: Spec) -> Route:
    """For a result that must be written into an existing tensor."""
    if source.shape != target.shape:
        raise LayoutError(
            f"{op} gives a tensor of {tuple(source.shape)}, "
            f"which cannot be written into one of {tuple(target.shape)}"
        )
    way = route(source, source.laid_out(target.layout).with_width(target.wide))
    if way.communicates and (policy := current_policy.get()) != "auto":
        raise LayoutError(
            f"{op} gives the layout [{source.layout}], but must write into [{target.layout}], and "
            f'the policy "{policy}" refuses to move a tensor. Do not work in place, or use "auto"'
        )
    return way


def overwrite(op: str, tensor: Tensor, value: DistTensor) -> Tensor:
    local, spec = writable(tensor, value._spec)
    local.copy_(way_into(op, value._spec, spec).run(local_of(value), value._lineage[OWN]))
    return written(tensor)


def needs_gradient(*parts: Tensor | None) -> bool:
    return torch.is_grad_enabled() and any(p is not None and p.requires_grad for p in parts)


def padded(local: Tensor, dims: Sequence[int], value: float) -> Tensor:
    """Gives one element to each of `dims` that has none. The result stays in the graph, so that a
    rank with an empty shard takes part in the backward pass."""
    for dim in dims:
        if not local.shape[dim]:
            shape = *local.shape[:dim], 1, *local.shape[dim + 1 :]
            local = torch.cat([local, local.new_full(shape, value)], dim)
    return local


def memory(local: Tensor | None) -> tuple[int, int, str]:
    """Of a dense host tensor, for the library's kernels."""
    if local is None:
        return 0, 0, "uint8"
    return local.data_ptr(), local.numel(), type_name(local.dtype)


def suits_kernels(local: Tensor) -> bool:
    return bool(local.is_cpu and local.dtype.is_floating_point and local.dtype.itemsize > 1)
