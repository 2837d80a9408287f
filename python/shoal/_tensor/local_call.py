"""Runs an operator on the local tensors, as its rule allows.

A rule need not give the lengths of a result's unsharded dimensions, nor those that follow the ones
that it names, since the local result shows them. Its last output stands for all further results.
"""

import contextlib
import dataclasses
import functools
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_flatten, tree_leaves, tree_unflatten

from shoal import _core
from shoal._layouts import LayoutError, from_core
from shoal._plans import current_policy, policy
from shoal._tensor import collectives
from shoal._tensor.calls import Call, Function
from shoal._tensor.planning import (
    LocalPlan,
    PlannedCall,
    as_view,
    begin_write,
    end_write,
    extended,
    first_spec,
    padded,
    plan,
    plan_reading,
    redistributor_into,
)
from shoal._tensor.random import synchronized_rng
from shoal._tensor.spec import (
    CACHED,
    WHOLE,
    Spec,
    check_indices,
    local_indices,
    replicated,
    spec_of,
)
from shoal._tensor.tensor import DistTensor, unwrap, wrap

_aliases = torch._C._is_alias_of


def valid_values(part: Tensor, shape: list[int]) -> Tensor:
    """Zero is a valid index, and one is in the domain of most functions."""
    return part.new_full(shape, int(part.is_floating_point() or part.is_complex()))


@dataclasses.dataclass
class LocalCall:
    """`arguments` go to the rule named `op`, or hold a rule's text under "rule". `op`, `tensors`
    and `compute` are by default the call's own."""

    call: Call
    arguments: dict[str, Any]
    op: str = ""
    tensors: list[Tensor] = dataclasses.field(default_factory=list)
    compute: Function | None = None
    # Stands in for `compute` where the plan merges. It takes the `Merge` and the local tensor.
    merged: Function | None = None
    # Makes what stands in for an empty shard, unless the operator needs nothing.
    filler: Callable[[Tensor, list[int]], Tensor] | None = valid_values
    # The operand that indexes a masked dimension, and whether it may count from the end.
    index: int = 1
    wraps: bool = False
    reorders: bool = False  # Whether a result of row-major operands may not be row-major.
    is_product: bool = False  # Whether autocast lowers its precision.
    is_random: bool = False

    def run(self) -> Any:
        """Gives NotImplemented if the rule does not fit the call."""
        self.op, self.tensors = self.op or self.call.name, self.tensors or self.call.tensors
        if not any(type(each) is DistTensor for each in self.tensors):
            return NotImplemented
        if self.call.in_place:
            return self._run_in_place()
        if not (planned := self._plan(plan_reading)):
            return NotImplemented
        call, parts = planned[0], planned[0].move_inputs(planned[1])
        if call.merge and self.merged:
            return self._wrap(call, parts, self.merged(call.merge, *parts), call.outputs)
        own, parts, outputs = parts, self._prepared(call, parts), call.outputs
        if self.is_product and call.output.partial_axes and _autocasts_to_half(parts[0]):
            # As for operands of float16, the parts of the sum must not overflow.
            with torch.autocast(parts[0].device.type, enabled=False):
                results = self._compute(call, [each.half().float() for each in parts])
            outputs = [call.output.with_upcast(True)]
        else:
            results = self._compute(call, parts)
        if parts is not own and isinstance(results, Tensor) and _aliases(results, parts[0]):
            # A write to a view must reach the source's place in the graph, even if it is empty.
            parts, results = own, self._compute(call, own)
        return self._wrap(call, parts, results, outputs)

    def _plan(self, planner: Function) -> PlannedCall | None:
        try:
            planned: PlannedCall = planner(self.op, self.tensors, **self.arguments)
            return planned
        except LayoutError as refusal:
            try:
                with policy("auto"):
                    plan(self.op, self.tensors, **self.arguments)
            except LayoutError:
                return None
            raise refusal from None

    def _run_in_place(self) -> Any:
        target, *others = self.tensors
        if not (planned := self._plan(plan)):
            return NotImplemented
        (call, parts), (local, spec) = planned, begin_write(target, first_spec(self.tensors))
        is_larger = spec.shape.numel() > sum(each.shape.numel() for each in others)
        if spec.replicated and is_larger and current_policy.get() == "auto" and not self.is_random:
            # Gathering the other operands moves less than gathering the result would.
            wholes = [each.full() if type(each) is DistTensor else each for each in others]
            (self.compute or self.call.on)(local, *wholes)
            return end_write(target)
        back = redistributor_into(self.op, _fitted(call.output, spec.shape), spec)
        parts = self._prepared(call, call.move_inputs(parts))
        if parts[0] is local and back.direct:
            self._compute(call, parts)
        else:
            result = _trimmed(self._compute(call, [parts[0].clone(), *parts[1:]]), call.output)
            local.copy_(back.run(result, call.tag))
        return end_write(target)

    def _prepared(self, call: LocalPlan, parts: list[Tensor]) -> list[Tensor]:
        """Fills empty shards. Many kernels reject them, or leave an operand out of the graph, and
        the rank would then miss a collective of the backward pass."""
        if not self.filler or not any(0 in spec.local_shape for spec in call.inputs):
            return parts
        is_idle = bool(_empty_dims(call.output))
        filled = []
        for part, spec in zip(parts, call.inputs, strict=True):
            if not (dims := _empty_dims(spec)) and is_idle and part.requires_grad:
                # Zero times the slope at the filling might be NaN.
                part = torch.where(part.new_zeros((), dtype=torch.bool), part, part.detach())
            for dim in dims:
                shape = [*part.shape[:dim], spec.shape[dim], *part.shape[dim + 1 :]]
                neutral = int(bool(call.output.partial_axes) and call.output.partial_op == "min")
                filling = self.filler(part, shape) if is_idle else part.new_full(shape, neutral)
                part = extended(part, filling, dim)
            filled.append(part)
        return filled

    def _compute(self, call: LocalPlan, parts: list[Tensor]) -> Any:
        compute, device = self.compute or self.call.on, parts[0].device
        with synchronized_rng(device, call.output) if self.is_random else contextlib.nullcontext():
            try:
                if call.masked_dimension is None:
                    return compute(*parts)
                return self._look_up(compute, call.inputs[0], call.masked_dimension, parts)
            except ValueError as error:
                # The values that caused it may be this rank's alone.
                collectives.report_failure(call.output, device)
                raise error

    def _look_up(self, compute: Function, spec: Spec, dim: int, parts: list[Tensor]) -> Tensor:
        """Gives zeros for the indices that other ranks hold."""
        table, index, length = padded(parts[0], [dim], 0), parts[self.index], spec.shape[dim]
        if self.wraps:
            index = torch.where(index < 0, index + length, index)
        check_indices(index, length, "an index")
        own = local_indices(spec, dim, index)

        def pick(table: Tensor, index: Tensor) -> Tensor:
            return compute(table, *parts[1 : self.index], index, *parts[self.index + 1 :])

        flags = torch.arange(2, device=table.device).bool().view(2, *[1] * (table.ndim - dim - 1))
        flags = flags.expand(*table.shape[:dim], 2, *table.shape[dim + 1 :])
        return pick(table, own.clamp(min=0)).masked_fill(pick(flags, (own < 0).long()), 0)

    def _wrap(self, call: LocalPlan, parts: list[Tensor], results: Any, outputs: list[Spec]) -> Any:
        leaves, tree = ([results], None) if isinstance(results, Tensor) else tree_flatten(results)
        for number, result in enumerate(leaves):
            if not isinstance(result, Tensor):
                continue
            named = outputs[min(number, len(outputs) - 1)]
            # Some operators give a tensor of shape (0,) for a result that was not asked for.
            if (
                result.shape == (0,) != named.shape
                and self.filler
                and not _aliases(result, parts[0])
            ):
                leaves[number] = wrap(result, replicated((0,), named.mesh, named.rank))
                continue
            local = _trimmed(result, named)
            spec = _fitted(named, local.shape, local=True)
            leaves[number] = self._strided(local, spec, number, _aliases(result, parts[0]), call)
        return leaves[0] if tree is None else tree_unflatten(leaves, tree)

    def _strided(
        self, local: Tensor, spec: Spec, number: int, is_view: bool, call: LocalPlan
    ) -> Tensor:
        """Wraps a result with the strides that torch would give the whole."""
        base, beside = self.tensors[0], call.output
        sources = [unwrap(each, beside)[1] for each in self.tensors]
        if is_view or self.reorders or any(each.strides for each in sources):
            wholes = self._on_meta(sources)
            if (
                number < len(wholes)
                and getattr(whole := wholes[number], "shape", None) == spec.shape
            ):
                is_part = whole.untyped_storage().nbytes() != whole.nbytes
                spec = spec.strided_like(whole, is_view and (is_part or sources[0].is_slice))
        if not is_view or type(base) is not DistTensor:
            return wrap(local, spec)
        return as_view(
            self.op, local, spec, base, call.moves[0].copies or bool(base._spec.partial_axes)
        )

    def _on_meta(self, sources: list[Spec]) -> list[Any]:
        """The whole results with no memory, or none if the operator has no kernel for that."""
        options = [each for each in tree_leaves(self.call.values) if not isinstance(each, Tensor)]
        types = [each.dtype for each in self.tensors]
        kept = _kept_results(self.call.func, repr((options, self.arguments)), *sources, *types)
        if not kept:
            with (
                torch._C._DisableTorchDispatch(),
                torch._C.DisableTorchFunction(),
                warnings.catch_warnings(),
            ):
                warnings.simplefilter("ignore")
                wholes = [
                    torch.empty_strided(spec.shape, spec.meta.stride(), dtype=dtype, device="meta")
                    for spec, dtype in zip(sources, types, strict=True)
                ]
                try:
                    kept.append(tree_leaves((self.compute or self.call.on)(*wholes)))
                except Exception:
                    kept.append([])
        return kept[0]


@functools.lru_cache(CACHED)
def _kept_results(*key: Any) -> list[list[Any]]:
    return []


def _autocasts_to_half(part: Tensor) -> bool:
    device = part.device.type
    if device == "meta" or not part.is_floating_point() or part.dtype == torch.float64:
        return False
    return bool(
        torch.is_autocast_enabled(device) and torch.get_autocast_dtype(device) == torch.half
    )


def _empty_dims(spec: Spec) -> list[int]:
    return [dim for dim, length in enumerate(spec.local_shape) if not length and spec.shape[dim]]


def _trimmed(result: Tensor, spec: Spec) -> Tensor:
    """Drops what came of filling empty shards."""
    for dim in _empty_dims(spec):
        result = result.narrow(dim, 0, 0)
    return result


@functools.lru_cache(CACHED)
def _fitted(named: Spec, shape: tuple[int, ...], local: bool = False) -> Spec:
    """The spec of a result with this whole or local shape, of which a rule has `named` a part."""
    lengths, known = list(shape), named.local_shape if local else named.shape
    for dim, axes in enumerate(named.axes):
        if dim >= len(shape) or (axes and shape[dim] != known[dim]):
            raise LayoutError(f"a rule promises the shape {tuple(known)}, not {tuple(shape)}")
        lengths[dim] = named.shape[dim] if axes else shape[dim]
    dimensions = named.layout._core.dimensions() + [WHOLE] * (len(shape) - len(known))
    core = _core.Layout(named.mesh._core, dimensions, named.partial_axes, named.partial_op)
    return spec_of(tuple(lengths), from_core(named.mesh, core), named.rank).with_upcast(
        named.upcast
    )
