"""`ModelPlan`: where a model's parameters and its batch lie on a mesh."""

import difflib
import fnmatch
from collections.abc import Mapping
from dataclasses import dataclass

from torch import Tensor, nn

from shoal import _core
from shoal._layouts import Layout, LayoutError, Mesh, from_core, tensor_spec

# The names that say what an axis is for.
DATA_AXES = "dp", "ep", "data", "batch"
TENSOR_AXES = "tp", "mp", "tensor", "model"


@dataclass(frozen=True)
class ModelPlan:
    """`layouts` has the sharded parameters, a tied one under each of its names. The others stay
    plain tensors. The batch is split along `data_axes`."""

    mesh: Mesh
    layouts: dict[str, Layout]
    data_axes: tuple[str, ...] = ()


def from_mapping(model: nn.Module, mesh: Mesh, given: Mapping[str, Layout | str]) -> ModelPlan:
    """Reads a user's plan, whose keys are parameter names or patterns with `*`. A name overrides
    a pattern, and a later pattern an earlier one."""
    named = dict(model.named_parameters(remove_duplicate=False))
    by_name: dict[str, tuple[str, Layout | str]] = {}
    for key in sorted(given, key=lambda key: key in named):
        by_name |= dict.fromkeys(_matches(model, named, key), (key, given[key]))
    chosen: dict[int, tuple[str, Layout]] = {}
    for name, (key, value) in by_name.items():
        layout = _read_layout(mesh, key, value, name, named[name])
        first, theirs = chosen.setdefault(id(named[name]), (name, layout))
        if theirs != layout:
            raise LayoutError(
                f"{first} and {name} are one tied parameter, but the plan gives them the layouts "
                f"[{theirs}] and [{layout}]. Give both the same, or name only one"
            )
    for name, weight in named.items():
        bias = named.get(bias_name := f"{name.removesuffix('weight')}bias")
        if name.endswith("weight") and id(weight) in chosen and bias is not None:
            owner = model.get_submodule(name.rpartition(".")[0])
            if found := _bias_layout(owner, weight, bias, chosen[id(weight)][1]):
                chosen.setdefault(id(bias), (bias_name, found))
    layouts = {name: chosen[id(each)][1] for name, each in named.items() if id(each) in chosen}
    layouts = {name: layout for name, layout in layouts.items() if _axes_of(layout)}
    used = {mesh.names[axis] for each in layouts.values() for axis in _axes_of(each)}
    data_axes = (x for x in mesh.names if x in DATA_AXES or x not in {*used, *TENSOR_AXES})
    return ModelPlan(mesh, layouts, tuple(data_axes))


def _axes_of(layout: Layout) -> list[int]:
    return [axis for axes, _, _ in layout._core.dimensions() for axis in axes]


def _matches(model: nn.Module, named: dict[str, Tensor], key: object) -> list[str]:
    if not isinstance(key, str):
        raise LayoutError(f"a plan's keys are parameter names, and not a {type(key).__name__}")
    if found := [key] if key in named else [x for x in named if fnmatch.fnmatchcase(x, key)]:
        return found
    if inside := [x for x in named if fnmatch.fnmatchcase(x.rpartition(".")[0], key)]:
        advice = f"It names a module: write '{key}.{inside[0].rpartition('.')[2]}'"
    elif any(fnmatch.fnmatchcase(name, key) for name, _ in model.named_buffers()):
        advice = "It names a buffer, and buffers stay whole on every rank"
    elif any(fnmatch.fnmatchcase(name, f"*.{key}") for name in named):
        advice = f"A key must match the whole name: write '*.{key}'"
    elif nearest := difflib.get_close_matches(key, named, 1, cutoff=0):
        advice = f"The nearest name is '{nearest[0]}'"
    else:
        advice = "The model has none"
    raise LayoutError(f"the plan's key '{key}' matches no parameter. {advice}")


def _read_layout(mesh: Mesh, key: str, value: object, name: str, parameter: Tensor) -> Layout:
    try:
        layout = Layout(mesh, value) if isinstance(value, str) else value
        if not isinstance(layout, Layout):
            raise LayoutError(f"{value!r} is no layout. Make one with `mesh.layout(...)`")
        if layout.mesh != mesh:
            raise LayoutError(f"its layout is on {layout.mesh!r}, and not on {mesh!r}")
        if layout.partial:
            raise LayoutError(f"[{layout}] is partial, but a parameter is sharded or replicated")
        tensor_spec(parameter.shape, layout)
    except LayoutError as error:
        raise LayoutError(
            f"the plan's entry '{key}' does not suit {name}, of {tuple(parameter.shape)}: {error}"
        ) from None
    return layout


def _bias_layout(owner: nn.Module, weight: Tensor, bias: Tensor, layout: Layout) -> Layout | None:
    """A bias sharded as its weight's outputs are needs no collective for its gradient."""
    # transformers' Conv1D is a linear layer that stores its weight as (inputs, outputs).
    transposed = type(owner).__name__ == "Conv1D" or getattr(owner, "transposed", False)
    dim = 1 if transposed else 0
    if bias.ndim != 1 or weight.shape[dim : dim + 1] != bias.shape:
        return None
    outputs = layout._core.dimensions()[dim]
    return from_core(layout.mesh, _core.Layout(layout.mesh._core, [outputs], [], "sum"))
