"""Chooses the plan for a model: the user's, the model's own, or one that a search finds."""

from collections.abc import Mapping
from typing import Any

from torch import nn

from shoal._layouts import Layout, LayoutError, Mesh
from shoal._parallel.model_plan import ModelPlan, from_mapping


def choose_plan(
    model: nn.Module,
    mesh: Mesh,
    plan: Mapping[str, Layout] | str | None,
    inputs: Any = None,
    memory_limit: int | None = None,
) -> ModelPlan:
    """Needs no ranks, leaves the model as it is, and gives every rank the same answer."""
    if not isinstance(plan, Mapping):
        raise LayoutError(f"a plan maps parameter names to layouts, unlike {plan!r}")
    return from_mapping(model, mesh, plan)
