"""Converts local tensors to and from PyTorch's DTensor. Importing that is slow, so load lazily."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard

from shoal._layouts import Layout, LayoutError, Mesh
from shoal._tensor import collectives
from shoal._tensor.redistribution import from_replica
from shoal._tensor.spec import Spec

_OPS = {"sum": "sum", "product": "prod", "min": "min", "max": "max"}


def _without_partial(placements: Sequence[Any]) -> list[Any]:
    return [Replicate() if each.is_partial() else each for each in placements]


def _with_a_layout(placements: tuple[Any, ...]) -> list[Any]:
    """The nearest placements that a layout can describe."""
    kinds = {type(each) for each in placements if not each.is_partial()}
    if not kinds <= {Shard, Replicate}:
        return [Replicate()] * len(placements)
    ops = {
        each.reduce_op if type(each) is Partial else "" for each in placements if each.is_partial()
    }
    return list(placements) if len(ops) < 2 and ops <= set(_OPS) else _without_partial(placements)


def take_apart(tensor: Any) -> tuple[Tensor, Layout, torch.Size]:
    """Returns a DTensor's local tensor, layout and shape."""
    if not isinstance(tensor, DTensor):
        raise LayoutError(f"a DTensor is needed, not {type(tensor).__name__}")
    grid = tensor.device_mesh
    names = grid.mesh_dim_names or [f"axis{axis}" for axis in range(grid.ndim)]
    mesh = Mesh(grid.shape, names, grid.mesh.flatten().tolist())
    placements = _with_a_layout(tensor.placements)
    if tuple(placements) != tensor.placements:
        tensor = tensor.redistribute(placements=placements)
    placed = dict(zip(names, placements, strict=True))
    partial = {name: _OPS[each.reduce_op] for name, each in placed.items() if each.is_partial()}
    layout = mesh.layout(
        *([name for name in names if placed[name].is_shard(dim)] for dim in range(tensor.ndim)),
        partial=list(partial),
        op=next(iter(partial.values()), "sum"),
    )
    return tensor.to_local(grad_placements=_without_partial(placements)), layout, tensor.shape


def device_mesh_for(spec: Spec, device_type: str, given: DeviceMesh | None) -> DeviceMesh:
    """Checks the given `DeviceMesh` against the tensor's mesh, or else makes one."""
    mesh = spec.mesh
    ranks = torch.tensor(mesh.ranks, dtype=torch.int).view(mesh.shape)
    if any((ranks.diff(dim=axis) < 0).any() for axis in range(ranks.ndim)):
        raise LayoutError(f"a DTensor needs ranks that ascend along each axis, unlike {mesh!r}")
    if given is not None:
        if given.mesh.tolist() != ranks.tolist():
            raise LayoutError(f"{given} does not have the ranks of {mesh!r}")
        return given
    groups = [
        dist.group.WORLD if len(members) == dist.get_world_size() else collectives.group_of(members)
        for members in (spec.group([axis]) for axis in range(ranks.ndim))
    ]
    if len(groups) == 1:
        return DeviceMesh.from_group(groups[0], device_type, mesh_dim_names=mesh.names)
    return DeviceMesh.from_group(groups, device_type, ranks, mesh_dim_names=mesh.names)


def nearest_layout(spec: Spec) -> Layout:
    """The nearest layout that placements can describe: no cuts or segments, and axes in order."""
    dimensions = ([spec.mesh.names[axis] for axis in sorted(axes)] for axes in spec.axes)
    return spec.mesh.layout(*dimensions, partial=spec.layout.partial, op=spec.partial_op)


def assemble(local: Tensor, spec: Spec, grid: DeviceMesh) -> Any:
    """Makes a DTensor. The layout must be one that `nearest_layout` gives."""
    placed = {axis: Shard(dim) for dim, axes in enumerate(spec.axes) for axis in axes}
    op = next(theirs for theirs, ours in _OPS.items() if ours == spec.partial_op)
    placed |= dict.fromkeys(spec.partial_axes, Partial(op))
    placements = [placed.get(axis, Replicate()) for axis in range(grid.ndim)]
    return _ToDTensor.apply(local, grid, placements, spec)


class _ToDTensor(torch.autograd.Function):  # type: ignore[misc]
    """What `from_local` does with the gradient of a partial tensor depends on PyTorch's version."""

    @staticmethod
    def forward(ctx: Any, local: Tensor, grid: Any, placements: list[Any], spec: Spec) -> Any:
        ctx.placements, ctx.spec, shape = _without_partial(placements), spec, spec.shape
        stride = torch.empty(shape, device="meta").stride()
        return DTensor.from_local(local.detach(), grid, placements, shape=shape, stride=stride)

    @staticmethod
    def backward(ctx: Any, gradient: Any) -> tuple[Tensor, None, None, None]:
        local = gradient.redistribute(placements=ctx.placements).to_local()
        return from_replica(local, ctx.spec), None, None, None
