"""Shards whole models."""

from collections.abc import Mapping
from typing import Any

from torch import nn

from shoal._layouts import Layout, Mesh
from shoal._parallel.choice import choose_plan
from shoal._parallel.sharding import apply_plan


def parallelize(
    model: nn.Module,
    mesh: Mesh,
    plan: Mapping[str, Layout] | str | None = None,
    *,
    inputs: Any = None,
    memory_limit: int | None = None,
) -> nn.Module:
    """Shards a model in place, and returns it. All ranks of the mesh must call this."""
    apply_plan(model, choose_plan(model, mesh, plan, inputs, memory_limit))
    return model
