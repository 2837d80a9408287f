"""Finds a plan that meets a limit on each rank's memory, as `memory.py` counts it."""

import bisect
import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

from torch import nn

from shoal._layouts import LayoutError, Mesh
from shoal._parallel.inputs import Inputs, describe_inputs
from shoal._parallel.memory import Memory, memory_of, state_bytes
from shoal._parallel.model_plan import ModelPlan
from shoal._parallel.splits import Axes, Split, Splits, plan_of, size_of


class Candidate(NamedTuple):
    """`splits` has an entry, perhaps empty, for the axes that are not in `data_axes`."""

    splits: dict[Axes, Splits]
    data_axes: Axes


def _refuse(limit: int, least: Memory, inputs: Inputs, what: str) -> LayoutError:
    return LayoutError(
        f"{what} {least.total} bytes on a rank, and memory_limit is {limit}. Of these, "
        f"{least.parameters} are parameters, {least.gradients} gradients, {least.optimizer} the "
        f"optimiser's state, and {least.activations} activations for the inputs "
        f"{describe_inputs(inputs)}. Use more ranks, a smaller batch as `inputs=`, or parameters "
        "that do not require gradients"
    )


def check_fits(model: nn.Module, plan: ModelPlan, inputs: Inputs, limit: int) -> None:
    if (memory := memory_of(model, plan, inputs)).total > limit:
        raise _refuse(limit, memory, inputs, "the plan does not fit: it needs")


class _Variants:
    """A candidate, and the plans that also shard its first few other matrices. Each of those costs
    collectives, so the largest come first."""

    def __init__(self, model: nn.Module, mesh: Mesh, base: Candidate, inputs: Inputs) -> None:
        self._model, self._mesh, self._base, self._inputs = model, mesh, base, inputs
        self._extra: list[tuple[Axes, str, Split]] = []
        self.plan, self.memory = functools.cache(self._plan), functools.cache(self._memory)
        other_data = tuple(axis for axis in base.data_axes if (axis,) not in base.splits)
        groups = [axes for axes in (*base.splits, other_data) if size_of(mesh, axes) > 1]
        matrices = [(name, x) for name, x in model.named_parameters() if x.ndim > 1]
        for name, matrix in sorted(matrices, key=lambda each: -each[1].nbytes):
            used = {splits[name].dim for splits in base.splits.values() if name in splits}
            # Convolutions and stacked experts run well only when sharded by their first dimension.
            free = [dim for dim in ((0, 1) if matrix.ndim == 2 else (0,)) if dim not in used]
            unused = (axes for axes in groups if name not in base.splits.get(axes, {}))
            for axes, dim in zip(unused, free, strict=False):
                self._extra.append((axes, name, Split(dim, (matrix.shape[dim],))))
        self.most = len(self._extra)

    def _plan(self, count: int) -> ModelPlan:
        splits = {axes: dict(each) for axes, each in self._base.splits.items()}
        for axes, name, split in self._extra[:count]:
            splits.setdefault(axes, {})[name] = split
        return plan_of(self._model, self._mesh, splits, self._base.data_axes)

    def _memory(self, count: int) -> Memory:
        return memory_of(self._model, self.plan(count), self._inputs)

    def state(self, count: int) -> int:
        """A lower bound on the memory, which needs no dry run."""
        return state_bytes(self._model, self.plan(count))

    def fits(self, count: int, limit: int) -> bool:
        return self.state(count) <= limit and self.memory(count).total <= limit

    def fewest_that_fit(self, limit: int) -> int | None:
        """Dry runs are slow, so each one's activations are taken as the guess for the next."""
        count, activations = 0, 0
        while count < self.most:
            # The step grows, so that a limit that cannot be met takes few dry runs.
            later = range(min(count + 1 + count // 4, self.most), self.most)
            enough = bisect.bisect(later, False, key=lambda x: self.state(x) + activations <= limit)
            count = later.start + enough
            if self.fits(count, limit):
                return count
            if count < self.most:
                activations = self.memory(count).activations
        return None


def fitting_plan(
    model: nn.Module, mesh: Mesh, candidates: Sequence[Candidate], inputs: Inputs, limit: int
) -> ModelPlan:
    """The candidates come with the cheapest first."""
    variants = [_Variants(model, mesh, each, inputs) for each in candidates]
    for each in variants:
        if each.fits(0, limit):
            return each.plan(0)
    for each in variants:
        if (count := each.fewest_that_fit(limit)) is not None:
            return each.plan(count)
    # Any limit is tried with these plans, so the figure that is reported can be met.
    least, total = Memory(), math.inf
    for each in variants:
        for count in (each.most, 0):
            if each.state(count) < total and each.memory(count).total < total:
                least, total = each.memory(count), each.memory(count).total
    raise _refuse(limit, least, inputs, "no plan fits: the least that Shoal found is")
