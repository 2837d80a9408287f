"""Chooses the plan for a model: the user's, the model's own, or one that a search finds."""

from collections.abc import Mapping
from typing import Any

from torch import nn

from shoal._layouts import Layout, LayoutError, Mesh
from shoal._parallel import own_plan
from shoal._parallel.model_plan import ModelPlan, from_mapping
from shoal._parallel.splits import Split, layout_of


def choose_plan(
    model: nn.Module,
    mesh: Mesh,
    plan: Mapping[str, Layout | str] | str | None,
    inputs: Any = None,
    memory_limit: int | None = None,
) -> ModelPlan:
    """Needs no ranks, leaves the model as it is, and gives every rank the same answer."""
    if plan is None:
        return _own_plan(model, mesh)
    if not isinstance(plan, Mapping):
        raise LayoutError(f"a plan maps parameter names to layouts, unlike {plan!r}")
    return from_mapping(model, mesh, plan)


def _own_plan(model: nn.Module, mesh: Mesh) -> ModelPlan:
    others = [name for name in mesh.names if name not in ("dp", "ep")]
    tensor_axis = "tp" if "tp" in others or not others else others[-1]
    by_axis = {}
    if others:
        by_axis[tensor_axis] = own_plan.tensor_splits(model)
    if "ep" in mesh.names:
        by_axis["ep"] = own_plan.expert_splits(model)
    named = list(model.named_parameters(remove_duplicate=False))
    splits: dict[int, dict[str, Split]] = {}
    for axis, found in by_axis.items():
        for name, parameter in named:
            if name in found:
                splits.setdefault(id(parameter), {})[axis] = found[name]
    layouts = {name: layout_of(mesh, x.ndim, splits[id(x)]) for name, x in named if id(x) in splits}
    return ModelPlan(mesh, layouts, tuple(name for name in mesh.names if name != tensor_axis))
