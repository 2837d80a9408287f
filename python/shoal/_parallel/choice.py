"""Chooses the plan for a model: the user's, the model's own, or one that a search finds."""

import contextlib
import itertools
import math
import numbers
from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from shoal._layouts import Layout, LayoutError, Mesh
from shoal._parallel import own_plan
from shoal._parallel.dataflow import trace_dataflow
from shoal._parallel.dry_run import example_inputs
from shoal._parallel.inputs import Inputs
from shoal._parallel.memory_limit import Candidate, check_fits, fitting_plan
from shoal._parallel.model_plan import DATA_AXES, TENSOR_AXES, ModelPlan, from_mapping
from shoal._parallel.search import Cost, TensorAxis
from shoal._parallel.splits import Axes, Splits, plan_of, size_of

# Seconds for a flop, a byte and a collective. They decide only what an unnamed axis is used for.
_PRICES = Cost(1e-12, 1e-10, 1e-5)


def choose_plan(
    model: nn.Module,
    mesh: Mesh,
    plan: Mapping[str, Layout | str] | str | None,
    inputs: Any = None,
    memory_limit: int | None = None,
) -> ModelPlan:
    """Needs no ranks, leaves the model as it is, and gives every rank the same answer."""
    limit = _checked_limit(memory_limit)
    if isinstance(plan, Mapping):
        given = from_mapping(model, mesh, plan)
        if limit:
            check_fits(model, given, example_inputs(model, inputs), limit)
        return given
    if plan is not None and not (isinstance(plan, str) and plan == "auto"):
        raise LayoutError(
            f'a plan is None, "auto" or a mapping from parameter names to layouts, not {plan!r}'
        )
    if all(name in DATA_AXES for name in mesh.names):
        candidates = [_candidate(model, mesh, (), {})]
    elif plan is None and own_plan.has_own_plan(model):
        candidates = [_from_own_plan(model, mesh, inputs)]
    else:
        candidates = _searched(model, mesh, example_inputs(model, inputs))
    if limit:
        return fitting_plan(model, mesh, candidates, example_inputs(model, inputs), limit)
    return plan_of(model, mesh, *candidates[0])


def _checked_limit(given: Any) -> int | None:
    if given is None:
        return None
    is_number = isinstance(given, numbers.Real) and not isinstance(given, bool)
    if not (is_number and 1 <= given < math.inf):
        raise LayoutError(f"memory_limit is a positive number of bytes for a rank, not {given!r}")
    return int(given)


def _candidate(model: nn.Module, mesh: Mesh, tensor_axes: Axes, splits: Splits) -> Candidate:
    by_axes = {tensor_axes: splits} if tensor_axes else {}
    if "ep" in mesh.names:
        by_axes["ep",] = own_plan.expert_splits(model)
    return Candidate(by_axes, tuple(name for name in mesh.names if name not in tensor_axes))


def _from_own_plan(model: nn.Module, mesh: Mesh, inputs: Any) -> Candidate:
    """The plan says which dimensions to shard, and the dataflow where to cut them and what else
    follows. A model that cannot run on meta tensors does without the dataflow."""
    others = [name for name in mesh.names if name not in DATA_AXES]
    last = max(reversed(others), key=lambda name: size_of(mesh, (name,)) > 1)
    axes = tuple(name for name in others if name in TENSOR_AXES) or (last,)
    wanted, required = own_plan.layer_splits(model), own_plan.usual_splits(model)
    flow = None
    with contextlib.suppress(LayoutError):
        flow = trace_dataflow(model, example_inputs(model, inputs), own_plan.experts(model))
    if flow is None:
        return _candidate(model, mesh, axes, wanted | required)
    splits, _ = TensorAxis(flow, size_of(mesh, axes)).choose(wanted, required, only=True)
    return _candidate(model, mesh, axes, splits)


def _searched(model: nn.Module, mesh: Mesh, inputs: Inputs) -> list[Candidate]:
    """One candidate for each way to use the axes whose names do not say, the quickest first."""
    flow = trace_dataflow(model, inputs, own_plan.experts(model))
    usual = own_plan.usual_splits(model)
    batch = next((len(x) for x in tree_leaves(inputs) if isinstance(x, Tensor) and x.ndim), 1) or 1
    free = [name for name in mesh.names if name not in (*DATA_AXES, *TENSOR_AXES)]
    timed = []
    for roles in itertools.product([False, True], repeat=len(free)):
        chosen = *TENSOR_AXES, *itertools.compress(free, roles)
        axes = tuple(name for name in mesh.names if name in chosen)
        axis = TensorAxis(flow, size_of(mesh, axes))
        splits: Splits = {}
        cost = Cost(axis.flops)
        if axes:
            splits, cost = axis.choose({}, axis.vocabulary() | usual, only=False)
        candidate = _candidate(model, mesh, axes, splits)
        timed.append((_seconds(model, mesh, candidate, cost, batch), candidate))
    return [candidate for _, candidate in sorted(timed, key=lambda each: each[0])]


def _seconds(model: nn.Module, mesh: Mesh, candidate: Candidate, cost: Cost, batch: int) -> float:
    """`cost` is that of the whole batch. The data axes divide it, and add the gradients' sums."""
    replicas = size_of(mesh, candidate.data_axes)
    share = math.ceil(batch / replicas) / batch
    gradients = sum(
        x.nbytes / math.prod(size_of(mesh, a) for a, s in candidate.splits.items() if name in s)
        for name, x in model.named_parameters()
        if x.requires_grad
    )
    moved = cost.bytes * share + 2 * gradients * (replicas - 1) / replicas
    return Cost(cost.flops * share, moved, cost.collectives + (replicas > 1)).at(_PRICES)
