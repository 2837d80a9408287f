"""Reads a rank's part of a model from safetensors. The model itself is left as it is."""

import os
import warnings
from pathlib import Path

import torch
from torch import Tensor, nn

from shoal._layouts import Layout, LayoutError
from shoal._parallel import pretrained
from shoal._parallel.model_plan import ModelPlan
from shoal._parallel.replacement import check_replaceable
from shoal._parallel.sharding import named_tensors
from shoal._parallel.stored import Stored, open_checkpoint
from shoal._tensor import collectives
from shoal._tensor.serialization import _boxes
from shoal._tensor.spec import spec_of


class _Misfit(LayoutError):
    """The files are sound, but hold another model."""


def load(model: nn.Module, plan: ModelPlan, checkpoint: object) -> dict[str, Tensor]:
    """This rank's local values for the parameters and buffers that get any, by their names."""
    if not isinstance(checkpoint, str | os.PathLike | None):
        kind = type(checkpoint).__name__
        raise LayoutError(f"`checkpoint` is the path of a file or a folder, and not a {kind}")
    tensors, device = named_tensors(model), torch.get_default_device()
    device = torch.device("cpu") if device.type == "meta" else device
    empty = {name for name, each in tensors.items() if each.is_meta}
    found = pretrained.computed_buffers(model) if empty else {}
    found = {name: each.to(device) for name, each in found.items()}
    if checkpoint is not None:
        return found | _read(model, plan, Path(checkpoint), device)
    unloaded = all(each.is_meta for each in model.parameters())
    if unloaded and (origin := pretrained.origin_of(model)):
        try:
            return found | _read(model, plan, origin, device)
        except _Misfit as error:
            # A program may change a configuration, to train a model of its own.
            warnings.warn(f"shoal: the model stays on the meta device: {error}", stacklevel=3)
    return found


def _read(model: nn.Module, plan: ModelPlan, path: Path, device: torch.device) -> dict[str, Tensor]:
    names = {id(each): name for name, each in named_tensors(model).items()}
    wanted = {key: x for key, x in model.state_dict(keep_vars=True).items() if id(x) in names}
    parts: dict[str, Tensor] = {}
    corners: dict[str, tuple[str, Tensor]] = {}
    for key, stored in pretrained.converted(model, open_checkpoint(path), wanted):
        if (tensor := wanted.get(key)) is None:
            continue
        _check_fit(path, key, stored, tensor)
        name = names[id(tensor)]
        first, corner = corners.setdefault(name, (key, stored.corner(4)))
        if name not in parts:
            where = device if tensor.is_meta else tensor.device
            parts[name] = _read_part(stored, plan.layouts.get(name), tensor.dtype, where)
        elif not torch.equal(corner, stored.corner(4).to(corner.dtype)):
            raise _Misfit(f"{first} and {key} are tied in the model, but differ in {path}")
    # In a model that is partly on the meta device, the rest may be new, as a classifier's head is.
    partly_empty = any(each.is_meta for each in wanted.values())
    needed = [key for key, each in wanted.items() if each.is_meta or not partly_empty]
    if missing := [key for key in needed if names[id(wanted[key])] not in parts]:
        raise _Misfit(
            f"{path} lacks {len(missing)} of the model's tensors: {', '.join(missing[:4])}"
            f"{' and others' if missing[4:] else ''}. If they are new, make just those on a real "
            "device"
        )
    return parts


def _check_fit(path: Path, key: str, stored: Stored, tensor: Tensor) -> None:
    if stored.shape != tensor.shape:
        shapes = f"{tuple(stored.shape)} in {path}, but {tuple(tensor.shape)} in the model"
        raise _Misfit(f"{key} has the shape {shapes}")
    if isinstance(tensor, nn.Parameter):
        check_replaceable(key, tensor)
        # A quantised weight means nothing without its scales.
        if stored.dtype != tensor.dtype and not (
            stored.dtype.is_floating_point and stored.dtype.itemsize > 1
        ):
            raise _Misfit(f"{key} is of {stored.dtype} in {path}, but {tensor.dtype} in the model")


def _read_part(
    stored: Stored, layout: Layout | None, dtype: torch.dtype, device: torch.device
) -> Tensor:
    if layout is None:
        stored.read(
            part := torch.empty(stored.shape, dtype=dtype, device=device), [0] * stored.ndim
        )
        return part
    spec = spec_of(stored.shape, layout, collectives.own_rank(layout.mesh))
    part = torch.empty(spec.local_shape, dtype=dtype, device=device)
    for starts, where in _boxes(spec).items():
        stored.read(part[where], list(starts))
    return part
