"""`Split`: how mesh axes divide one dimension of a parameter."""

import math
from collections.abc import Mapping
from typing import NamedTuple

from torch import nn

from shoal._layouts import Layout, Mesh
from shoal._parallel.model_plan import ModelPlan

Axes = tuple[str, ...]


class Split(NamedTuple):
    """The dimension consists of `segments`. Each has its number of `units`, which are equal pieces
    that stay whole, such as groups of heads. Without them, a segment may be cut anywhere."""

    dim: int
    segments: tuple[int, ...]
    units: tuple[int, ...] = ()


Splits = dict[str, Split]  # By the parameter's name, which for a tied one is its first.


def size_of(mesh: Mesh, axes: Axes) -> int:
    return math.prod(mesh.shape[mesh.names.index(axis)] for axis in axes)


def _unit_cuts(units: int, shards: int) -> list[int]:
    """The first unit of each shard but the first. These are chunks, unless a shard would then be
    empty for no reason."""
    chunk = -(-units // shards)
    if chunk * (shards - 1) < units:
        return [shard * chunk for shard in range(1, shards)]
    each, extra = divmod(units, shards)
    return [shard * each + min(shard, extra) for shard in range(1, shards)]


def _cuts(split: Split, mesh: Mesh, axes: Axes) -> list[int]:
    """Empty where the default chunks are the same."""
    cuts, chunks, start, shards = [], [], 0, size_of(mesh, axes)
    for length, units in zip(split.segments, split.units or split.segments, strict=True):
        cuts += [start + unit * length // max(units, 1) for unit in _unit_cuts(units, shards)]
        chunks += [start + min(x * -(-length // shards), length) for x in range(1, shards)]
        start += length
    # Over several axes, the default cuts each chunk again.
    nested = len(axes) > 1 and any(length % shards for length in split.segments)
    return [] if cuts == chunks and not nested else cuts


def _layout(mesh: Mesh, ndim: int, splits: Mapping[Axes, Split]) -> Layout:
    dims: list[Axes] = [()] * ndim
    cuts, segments = {}, {}
    for axes, split in splits.items():
        dims[split.dim], cuts[split.dim] = axes, _cuts(split, mesh, axes)
        segments[split.dim] = split.segments if len(split.segments) > 1 else ()
    return mesh.layout(*dims, cuts=cuts, segments=segments)


def plan_of(model: nn.Module, mesh: Mesh, by_axes: Mapping[Axes, Splits], data: Axes) -> ModelPlan:
    """No two sets of axes may split the same dimension of a parameter."""
    layouts = {}
    for name, parameter in model.named_parameters():
        if own := {axes: splits[name] for axes, splits in by_axes.items() if name in splits}:
            layouts[id(parameter)] = _layout(mesh, parameter.ndim, own)
    named = model.named_parameters(remove_duplicate=False)
    return ModelPlan(mesh, {name: layouts[id(x)] for name, x in named if id(x) in layouts}, data)
