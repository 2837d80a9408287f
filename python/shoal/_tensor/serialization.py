"""Saves and loads a DistTensor: pickles, torch.distributed.checkpoint and safetensors."""

import contextlib
import itertools
import math
import sys
import threading
import traceback
import weakref
from multiprocessing.reduction import ForkingPickler
from types import FrameType
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from shoal._layouts import Layout, LayoutError
from shoal._tensor import collectives
from shoal._tensor.aliasing import WriteTracker
from shoal._tensor.dispatch import Function, handles
from shoal._tensor.planning import begin_write, end_write
from shoal._tensor.redistribution import identity, redistributor
from shoal._tensor.spec import Spec, spec_of
from shoal._tensor.tags import tag_of
from shoal._tensor.tensor import DistTensor, local_of, read_whole, wrap

_PART, _ALL_PARTS = 1, 2  # The versions of the pickle format.
# These modules take a null address to mean that a tensor wraps others, which they then copy.
_STAGERS = "torch.distributed._state_dict_utils", "torch.distributed.checkpoint."
# These modules only read, and take a tensor to be one array at its address.
_EXPORTERS = "safetensors.", "huggingface_hub.serialization."


def _boxes(spec: Spec) -> dict[torch.Size, tuple[slice, ...]]:
    """Where each box that a rank holds starts in the whole, and where it lies in the local."""
    if not math.prod(spec.shape):
        return {}
    sides = []
    for intervals in spec.intervals:
        ends = itertools.accumulate(stop - start for start, stop in intervals)
        sides.append(
            [
                (start, slice(end - (stop - start), end))
                for (start, stop), end in zip(intervals, ends, strict=True)
                if stop > start
            ]
        )
    return {
        torch.Size(start for start, _ in box): tuple(where for _, where in box)
        for box in itertools.product(*sides)
    }


def _holds_the_values(spec: Spec) -> bool:
    """When whole values become partial, one rank keeps them and the others hold the identity."""
    return spec.group(spec.partial_axes)[0] == spec.rank


def _pickle(tensor: DistTensor, protocol: int) -> tuple[Any, ...]:
    """Saves each rank's part as a tensor of its own. Loading then copies nothing, which torch's old
    format needs, since it fills the tensors only after it has unpickled them."""
    spec, local = tensor._spec, local_of(tensor)
    with torch.no_grad():
        whole = read_whole(tensor)
    found = {} if spec.partial_axes or spec.upcast else {repr(spec.intervals): local}
    parts = []
    for rank in spec.mesh.ranks:
        theirs = spec_of(spec.shape, spec.without_partial.layout, rank)
        if (key := repr(theirs.intervals)) not in found:
            part = redistributor(theirs.whole, theirs).run(whole.detach())
            found[key] = part.requires_grad_(local.requires_grad)
        parts.append(found[key])
    is_parameter = hasattr(tensor, "_is_param")
    return _unpickle, (_ALL_PARTS, parts, spec.layout, tuple(spec.shape), is_parameter)


def _pickle_for_a_child(tensor: DistTensor) -> tuple[Any, ...]:
    """multiprocessing shares this rank's memory, as with the process that writes a checkpoint."""
    spec, is_parameter = tensor._spec, hasattr(tensor, "_is_param")
    parts = local_of(tensor), spec.layout, tuple(spec.shape), spec.rank, is_parameter, spec.upcast
    return _unpickle, (_PART, *parts)


def _unpickle(version: int, *parts: Any) -> Tensor:
    if version not in (_PART, _ALL_PARTS):
        raise LayoutError(f"this DistTensor was saved in format {version}, by a newer Shoal")
    return _from_one_part(*parts) if version == _PART else _from_all_parts(*parts)


# Saved files call it `shoal._tensor.tensor._unpickle`, which is therefore part of their format.
_unpickle.__module__ = "shoal._tensor.tensor"
vars(sys.modules[_unpickle.__module__])["_unpickle"] = _unpickle


def _checked(local: Tensor, spec: Spec, is_parameter: bool) -> DistTensor:
    if local.shape != spec.local_shape:
        raise LayoutError(f"a saved part has {tuple(local.shape)}, and not {spec.local_shape}")
    tensor = wrap(local, spec)
    if is_parameter:
        tensor._is_param = True
    return tensor


def _from_one_part(
    local: Tensor, layout: Layout, shape: Any, rank: int, is_parameter: bool, upcast: bool = False
) -> DistTensor:
    spec = spec_of(tuple(shape), layout, collectives.own_rank(layout.mesh))
    if spec.intervals != spec_of(spec.shape, layout, rank).intervals or (
        layout.partial and rank != spec.rank
    ):
        raise LayoutError(f"rank {spec.rank} cannot load the part that rank {rank} saved")
    return _checked(local, spec.with_upcast(upcast), is_parameter)


def _from_all_parts(parts: list[Tensor], layout: Layout, shape: Any, is_parameter: bool) -> Tensor:
    ranks = layout.mesh.ranks
    rank, size = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
    if rank in ranks and max(ranks) < size:
        spec, local = spec_of(tuple(shape), layout, rank), parts[ranks.index(rank)]
        if not _holds_the_values(spec):
            nothing = identity(spec.partial_op, local.dtype)
            local = torch.full_like(local, nothing, requires_grad=local.requires_grad)
        return _checked(local, spec, is_parameter)
    if hasattr(parts[0].untyped_storage(), "_torch_load_uninitialized"):
        raise LayoutError(f"a file in torch's old format loads only on {layout.mesh!r}")
    whole = parts[0].new_empty(shape)
    for rank, part in zip(ranks, parts, strict=True):
        for starts, where in _boxes(spec_of(tuple(shape), layout, rank)).items():
            box = part.detach()[where]
            whole[tuple(slice(s, s + n) for s, n in zip(starts, box.shape, strict=True))] = box
    whole.requires_grad_(parts[0].requires_grad)
    return torch.nn.Parameter(whole, whole.requires_grad) if is_parameter else whole


class _Gathered:
    """Values that took a collective to gather, kept because a writer asks for them repeatedly."""

    def __init__(self, values: Tensor, spec: Spec, local: Tensor) -> None:
        self.values, self.spec, self.tracker, self.used = values, spec, WriteTracker(local), False


# Keyed by the DistTensor's id. A writer's stack frame owns them, so they go when it returns.
_kept: weakref.WeakValueDictionary[int, _Gathered] = weakref.WeakValueDictionary()


def _keep(tensor: DistTensor, kept: _Gathered, owner: FrameType) -> None:
    # The frame holds the tensor too, so that its id is not reused.
    owner.f_locals.setdefault("_shoal_kept", {})[id(tensor)] = tensor, kept
    _kept[id(tensor)] = kept


def _frames_in(modules: str | tuple[str, ...]) -> list[FrameType]:
    """The frames of this thread that run in these modules, the outermost last."""
    frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
    return [each for each in frames if each.f_globals.get("__name__", "").startswith(modules)]


def _chunks(spec: Spec) -> list[Any]:
    from torch.distributed.checkpoint.metadata import ChunkStorageMetadata

    if not math.prod(spec.shape):
        return [ChunkStorageMetadata(torch.Size([0] * len(spec.shape)), spec.shape)]
    return [
        ChunkStorageMetadata(starts, torch.Size(each.stop - each.start for each in where))
        for starts, where in _boxes(spec).items()
    ]


def _planning_group(frames: list[FrameType]) -> Any:
    """The group whose plans a checkpoint joins, or None if this rank plans alone. PyTorch does not
    tell a tensor that, and does not check that a lone rank's chunks cover the whole."""
    for variables in (
        each.f_locals for each in frames if each.f_code.co_name == "_save_state_dict"
    ):
        if getattr(variables.get("distW"), "use_dist", False):
            joins = variables.get("use_collectives", True)
            return (variables["distW"].group or dist.group.WORLD) if joins else None
    return None


def _leave_default_group(frames: list[FrameType], spec: Spec) -> None:
    """By default `async_save` exchanges its plans in the default group, from a thread of its own.
    They would race with the model's collectives, so this moves them to another group."""
    if spec.replicated or len(spec.mesh.ranks) < dist.get_world_size():
        return
    for frame in (each for each in frames if each.f_code.co_name == "_save_state_dict"):
        if (exchange := frame.f_locals["distW"]).group in (None, dist.group.WORLD):
            with collectives.separate_groups("checkpoint plans"):
                exchange.group = collectives.group_of(tuple(sorted(spec.mesh.ranks)))


def _write_items(tensor: DistTensor, name: str, _: object) -> list[Any]:
    """Replicas offer the same chunks, and the planner has one of them write each."""
    from torch.distributed.checkpoint import metadata, planner

    source, local = tensor._spec, local_of(tensor).detach()
    frames = _frames_in("torch.distributed.checkpoint.") or [sys._getframe(1)]
    group = _planning_group(frames)
    is_joint = group is not None and {*source.mesh.ranks} <= {*dist.get_process_group_ranks(group)}
    spec = source.without_partial.with_upcast(False) if is_joint else source.whole
    # `async_save` plans in a thread of its own, while the program goes on with its collectives.
    in_background = threading.current_thread() is not threading.main_thread()
    if in_background and is_joint:
        _leave_default_group(frames, source)
    purpose = f"checkpoint {group.group_name if is_joint else ''}"
    with collectives.separate_groups(purpose) if in_background else contextlib.nullcontext():
        if not (is_joint or source.replicated):
            collectives.check_all_ranks_call(source, local.device, tag_of("checkpoint", name))
        values = redistributor(source, spec).run(local, tag_of(name))
    if values is local:
        _kept.pop(id(tensor), None)
    else:
        _keep(tensor, _Gathered(values, spec, local), frames[-1])
    properties = metadata.TensorProperties.create_from_tensor(values)
    return [
        planner.WriteItem(
            metadata.MetadataIndex(name, chunk.offsets),
            planner.WriteItemType.SHARD,
            tensor_data=planner.TensorWriteData(chunk, properties, spec.shape),
        )
        for chunk in _chunks(spec)
    ]


def _chunks_to_load(tensor: DistTensor) -> list[Any]:
    if tensor._view_source:
        raise LayoutError("a checkpoint cannot be loaded into a copy that stands for a view")
    local, spec = begin_write(tensor, tensor._spec)
    _kept.pop(id(end_write(tensor)), None)
    if _holds_the_values(spec):
        return _chunks(spec)
    local.detach().fill_(identity(spec.partial_op, local.dtype))
    return []


def _chunk_at(tensor: DistTensor, index: Any) -> Tensor:
    kept = _kept.get(id(tensor))
    local, spec = (kept.values, kept.spec) if kept else (tensor._local.detach(), tensor._spec)
    if not math.prod(tensor.shape):
        return local.view(tensor.shape)
    return local[_boxes(spec)[index.offset]]


DistTensor.__reduce_ex__ = _pickle  # type: ignore[method-assign, assignment]
DistTensor.__create_write_items__ = _write_items
DistTensor.__create_chunk_list__ = _chunks_to_load
DistTensor.__get_tensor_shard__ = _chunk_at
ForkingPickler.register(DistTensor, _pickle_for_a_child)


def _caller() -> str:
    """The module that made the torch call which is being handled."""
    frame: Any = sys._getframe(1)
    while frame.f_back and frame.f_globals.get("__name__", "").startswith("shoal._tensor"):
        frame = frame.f_back
    return str(frame.f_globals.get("__name__", ""))


def staging_buffer(like: Tensor, device: Any) -> DistTensor | None:
    """If a checkpoint's stager called `new_empty`, returns the DistTensor that it will fill in."""
    if not isinstance(like, DistTensor) or not _caller().startswith(_STAGERS):
        return None
    return wrap(like._local.new_empty(0, device=device), like._spec)


@handles("data_ptr const_data_ptr untyped_storage storage _typed_storage __dlpack__", Tensor)
def _memory(func: Function, tensor: DistTensor, *args: Any, **kwargs: Any) -> Any:
    """Callers pair this memory with the whole shape, and so would read past a shard's end."""
    spec, local, caller = tensor._spec, local_of(tensor), _caller()
    if func is Tensor.data_ptr and caller.startswith(_STAGERS):
        return 0
    if spec.replicated and not (tensor._view_source or spec.upcast) and spec.has_strides_of(local):
        return func(local, *args, **kwargs)
    if not caller.startswith(_EXPORTERS):
        raise LayoutError(
            f"{func.__name__} needs one array, but this DistTensor [{spec.layout}] has none. Use "
            "`.local` for this rank's part, or `.full()`"
        )
    # All ranks ask for the storage, but perhaps only the one that writes asks for the address.
    kept = _kept.get(id(tensor))
    if not kept or kept.used or kept.tracker.changed():
        with torch.no_grad():
            whole = read_whole(tensor).detach().clone(memory_format=torch.contiguous_format)
        kept = _Gathered(whole, spec.whole, local)
        _keep(tensor, kept, _frames_in((*_EXPORTERS, "transformers.modeling_utils"))[-1])
    kept.used = func is Tensor.data_ptr
    return func(kept.values, *args, **kwargs)
