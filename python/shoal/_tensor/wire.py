"""Collectives among some ranks, through torch.distributed and so on any backend.

`ranks` is always ascending, and includes the caller. Buffers are flat and dense.
"""

import contextlib
import hashlib
import weakref
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import distributed_c10d as c10d

from shoal._layouts import LayoutError, Mesh

Ranks = tuple[int, ...]

_OPS = {"sum": "SUM", "prod": "PRODUCT", "min": "MIN", "max": "MAX"}
# PyTorch is renaming these, and the old names then cost a warning on every call.
_RENAMED = hasattr(dist, "all_gather_single")
ALL_GATHER = "all_gather_single" if _RENAMED else "all_gather_into_tensor"
REDUCE_SCATTER = "reduce_scatter_single" if _RENAMED else "reduce_scatter_tensor"

# Gloo and NCCL do not take every type, so the others travel as one of their size.
_CARRIERS = {1: torch.uint8, 2: torch.float16, 4: torch.float32, 8: torch.float64}
_COMMON = {*_CARRIERS.values(), torch.bfloat16, torch.int32, torch.int64, torch.complex128}

# PyTorch owns the groups, and destroys them with the default one.
_groups: weakref.WeakValueDictionary[Ranks, Any] = weakref.WeakValueDictionary()


def own_rank(mesh: Mesh) -> int:
    if not dist.is_initialized():
        if mesh.ranks == (0,):
            return 0
        raise LayoutError(
            "a DistTensor needs the default process group. "
            'Call `torch.distributed.init_process_group("shoal")` first'
        )
    if max(mesh.ranks) >= (size := dist.get_world_size()):
        raise LayoutError(f"{mesh!r} has rank {max(mesh.ranks)}, but the job has {size} ranks")
    return int(dist.get_rank())


def group_of(ranks: Ranks) -> Any:
    world = c10d._get_default_group()
    if len(ranks) == world.size():
        return world
    group = _groups.get(ranks)
    if group is None or group not in c10d._world.pg_map:
        try:
            group = _groups[ranks] = _new_group(world, ranks)
        except (AttributeError, TypeError) as error:
            raise RuntimeError(
                f"Shoal cannot make a group of the ranks {ranks}, since PyTorch "
                f"{torch.__version__} has changed the private function that does it. Upgrade "
                "Shoal, or use a mesh with one axis over all ranks"
            ) from error
    return group


def _new_group(world: Any, ranks: Ranks) -> Any:
    """Only the members take part. `new_group` cannot do this: it names a group by how many each
    rank has made, so ranks with different pasts would wait for each other in vain."""
    backend, store = c10d._world.pg_map[world]
    timeout = c10d._get_default_timeout(backend)
    with contextlib.suppress(AttributeError, IndexError):
        timeout = world._get_backend(world._device_types[0]).options._timeout
    name = f"shoal-{hashlib.sha256(repr(ranks).encode()).hexdigest()[:16]}"
    group, _ = c10d._new_process_group_helper(
        len(ranks), ranks.index(world.rank()), list(ranks), backend, store, name, timeout=timeout
    )
    c10d._world.pg_group_ranks[group] = {rank: index for index, rank in enumerate(ranks)}
    return group


def _carried(data: Tensor) -> Tensor:
    return data if data.dtype in _COMMON else data.view(_CARRIERS[data.itemsize])


def _drops_nan(data: Tensor, op: str) -> bool:
    """Gloo's extremes keep or lose a NaN according to which rank holds it."""
    return op in ("min", "max") and data.is_floating_point() and dist.get_backend() != "shoal"


def _flipped(bits: Tensor) -> Tensor:
    """Turns the bits of floats into integers of the same order, and back."""
    return torch.where(bits < 0, bits ^ torch.iinfo(bits.dtype).max, bits)


def _as_keys(data: Tensor, op: str) -> Tensor:
    """Integers whose extreme is that of the floats, or a NaN."""
    bits = data.view(torch.int64) if data.itemsize == 8 else data.float().view(torch.int32)
    return _flipped(bits).masked_fill_(data.isnan(), getattr(torch.iinfo(bits.dtype), op))


def _from_keys(keys: Tensor) -> Tensor:
    return _flipped(keys).view(_CARRIERS[keys.itemsize])


def all_reduce(data: Tensor, op: str, ranks: Ranks) -> None:
    if len(ranks) == 1:
        return
    if _drops_nan(data, op):
        all_reduce(keys := _as_keys(data, op), op, ranks)
        data.copy_(_from_keys(keys))
    else:
        dist.all_reduce(data, getattr(dist.ReduceOp, _OPS[op]), group_of(ranks))


def all_gather(part: Tensor, ranks: Ranks) -> Tensor:
    whole = part.new_empty(len(ranks) * len(part))
    if len(ranks) == 1:
        return whole.copy_(part)
    getattr(dist, ALL_GATHER)(_carried(whole), _carried(part), group_of(ranks))
    return whole


def reduce_scatter(whole: Tensor, op: str, ranks: Ranks) -> Tensor:
    if len(ranks) == 1:
        return whole.clone()
    if _drops_nan(whole, op):
        return _from_keys(reduce_scatter(_as_keys(whole, op), op, ranks)).to(whole.dtype)
    part = whole.new_empty(len(whole) // len(ranks))
    getattr(dist, REDUCE_SCATTER)(part, whole, getattr(dist.ReduceOp, _OPS[op]), group_of(ranks))
    return part


def all_to_all(data: Tensor, sent: list[int], received: list[int], ranks: Ranks) -> Tensor:
    out = data.new_empty(sum(received))
    dist.all_to_all_single(_carried(out), _carried(data), received, sent, group_of(ranks))
    return out
