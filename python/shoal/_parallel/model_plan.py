"""`ModelPlan`: where a model's parameters and its batch lie on a mesh."""

import fnmatch
from collections.abc import Mapping
from dataclasses import dataclass

from torch import nn

from shoal._layouts import Layout, Mesh


@dataclass(frozen=True)
class ModelPlan:
    """`layouts` has the sharded parameters, a tied one under each of its names. The others stay
    plain tensors. The batch is split along `data_axes`."""

    mesh: Mesh
    layouts: dict[str, Layout]
    data_axes: tuple[str, ...] = ()


def from_mapping(model: nn.Module, mesh: Mesh, given: Mapping[str, Layout]) -> ModelPlan:
    """Reads a user's plan, whose keys are parameter names or patterns with `*`."""
    named = list(model.named_parameters(remove_duplicate=False))
    chosen = {
        id(parameter): layout
        for pattern, layout in given.items()
        for name, parameter in named
        if fnmatch.fnmatchcase(name, pattern)
    }
    layouts = {name: chosen[id(parameter)] for name, parameter in named if id(parameter) in chosen}
    used = {
        axis for each in layouts.values() for axes, _, _ in each._core.dimensions() for axis in axes
    }
    data_axes = (name for axis, name in enumerate(mesh.names) if axis not in used and name != "tp")
    return ModelPlan(mesh, layouts, tuple(data_axes))
