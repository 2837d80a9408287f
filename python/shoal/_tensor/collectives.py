"""A DistTensor's collectives: `shoal.ops` on Shoal's backend, and torch.distributed on any other.

`ranks` is always ascending, and includes the caller. Buffers are flat and dense.

A program does not see these calls, so they must never pair up with its own. On Shoal's backend they
share its groups but carry a `tag`, which makes any wrong pairing a mismatch error on every rank.
Other backends have no tags, so there they run on groups of their own.
"""

import abc
import contextlib
import hashlib
import itertools
import time
import weakref
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import ReduceOp
from torch.distributed import distributed_c10d as c10d

from shoal import ops
from shoal._layouts import LayoutError, Mesh
from shoal._tensor.spec import Spec
from shoal._tensor.tags import tag_of

Ranks = tuple[int, ...]

_OPS = {"sum": ReduceOp.SUM, "prod": ReduceOp.PRODUCT, "min": ReduceOp.MIN, "max": ReduceOp.MAX}
# PyTorch is renaming these, and the old names then cost a warning on every call.
_RENAMED = hasattr(dist, "all_gather_single")
ALL_GATHER = "all_gather_single" if _RENAMED else "all_gather_into_tensor"
REDUCE_SCATTER = "reduce_scatter_single" if _RENAMED else "reduce_scatter_tensor"

# Gloo and NCCL do not take every type, so the others are sent as a type of equal size.
_TYPE_OF_SIZE = {1: torch.uint8, 2: torch.float16, 4: torch.float32, 8: torch.float64}
_SENDABLE = {*_TYPE_OF_SIZE.values(), torch.bfloat16, torch.int32, torch.int64, torch.complex128}

ONE_BATCH = (
    "A parallelized model takes the same whole batch on every rank, and splits it itself. To pass "
    "each rank's own samples, wrap them as DistTensor(local, layout, whole_shape). For "
    "transformers' Trainer, call shoal.prepare_trainer(trainer)."
)
ADVICE = (
    "A DistTensor made this call. All ranks of its mesh must make the same calls on the same "
    f"tensors, which goes for item(), bool(), formatting and torch.save too. {ONE_BATCH}"
)
_FAILED = tag_of("failed")
_purpose = ContextVar("shoal.groups", default="")


class DryRun(abc.ABC):
    """While one is current, the thread plays a mesh's rank at `position`, and sends nothing."""

    def __init__(self, position: int) -> None:
        self.position = position
        self.assumed_values = False  # Whether the program read a value that only a real run has.

    @abc.abstractmethod
    def __call__(self, name: str, ranks: Ranks, size: int) -> None:
        """Notes a collective, and the bytes that this rank would receive in it."""

    @abc.abstractmethod
    def note_bucket(self, ranks: Ranks, size: int) -> None:
        """Notes the all-reduce of a bucket of gradients."""

    @abc.abstractmethod
    def note_gathering(self, operator: str) -> None:
        """Notes that an operator has no rule, and so gathers its inputs."""


current_dry_run: ContextVar[DryRun | None] = ContextVar("shoal.dry_run", default=None)


class _WorldState:
    """State that lasts as long as the default process group."""

    def __init__(self, world: Any) -> None:
        self.world = weakref.ref(world)
        # PyTorch owns the groups, and destroys them with the default one.
        self.groups: weakref.WeakValueDictionary[tuple[Ranks, str], Any]
        self.groups = weakref.WeakValueDictionary()
        self.meshes_with_groups: set[tuple[Mesh, str]] = set()
        self.tensor_counts: dict[tuple[Mesh, int], int] = {}
        backends = [world._get_backend(device) for device in world._device_types]
        # TORCH_DISTRIBUTED_DEBUG=DETAIL wraps them.
        backends = [getattr(each, "wrapped_pg", each) for each in backends]
        setters = [getattr(each, "set_collective_tag", None) for each in backends]
        self.set_tag: Callable[[int], None] | None = setters[0] if all(setters or [0]) else None
        self._device = world._device_types[0] if self.set_tag else None
        # Unlike the count of reconfigurations, this is the same on a rank that has joined later.
        self.name: str = backends[0].label()["name"] if self.set_tag else ""
        self.rank: int = world.rank()
        self.members = self.current_members(world)

    def current_members(self, world: Any) -> object:
        """Changes when `reconfigure` gives the group other members, or numbers them afresh."""
        if self._device is None:
            return world.rank(), world.size()
        return getattr(world._get_backend(self._device), "generation", 0)


_states: list[_WorldState] = []


def _world_state() -> _WorldState:
    world = c10d._get_default_group()
    state = _states[0] if _states else None
    if not state or state.world() is not world or state.members != state.current_members(world):
        _states[:] = [_WorldState(world)]
    return _states[0]


def compares_tags() -> bool:
    return _world_state().set_tag is not None


def new_tag(spec: Spec) -> int:
    """Tags a tensor that derives from no DistTensor, by counting those of its shape and layout."""
    if not dist.is_initialized() or current_dry_run.get():
        return 0
    tensor_counts, key = _world_state().tensor_counts, (spec.mesh, spec.tag % 1024)
    tensor_counts[key] = tensor_counts.get(key, 0) + 1
    return hash((spec.tag, tensor_counts[key]))


@contextlib.contextmanager
def separate_groups(purpose: str) -> Iterator[None]:
    """Runs this block's collectives on groups of their own, as they have no order among others."""
    token = _purpose.set(f"{_purpose.get()}{purpose} ")
    try:
        yield
    finally:
        _purpose.reset(token)


def own_rank(mesh: Mesh) -> int:
    if dry_run := current_dry_run.get():
        return mesh.ranks[dry_run.position]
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
    state, purpose = _world_state(), _purpose.get()
    world: Any = state.world()
    if state.set_tag and not purpose and len(ranks) == world.size():
        return world
    group = state.groups.get((ranks, purpose))
    if group is None or group not in c10d._world.pg_map:
        try:
            group = state.groups[ranks, purpose] = _new_group(world, ranks, purpose)
        except (AttributeError, TypeError) as error:
            raise RuntimeError(
                f"Shoal cannot make a group of the ranks {ranks}, since PyTorch "
                f"{torch.__version__} has changed the private function that does it. Upgrade "
                "Shoal, or use its backend and a mesh with one axis over all ranks"
            ) from error
    return group


def _new_group(world: Any, ranks: Ranks, purpose: str) -> Any:
    """Only the members take part. `new_group` cannot do this: it names a group by how many each
    rank has made, so ranks that have made different groups would never meet."""
    backend, store = c10d._world.pg_map[world]
    timeout = c10d._get_default_timeout(backend)
    with contextlib.suppress(AttributeError, IndexError):
        timeout = world._get_backend(world._device_types[0]).options._timeout
    key = repr((ranks, purpose, _world_state().name))
    name = f"shoal-{hashlib.sha256(key.encode()).hexdigest()[:16]}"
    group, _ = c10d._new_process_group_helper(
        len(ranks), ranks.index(world.rank()), list(ranks), backend, store, name, timeout=timeout
    )
    c10d._world.pg_group_ranks[group] = {rank: index for index, rank in enumerate(ranks)}
    return group


def _tagged(tag: int, call: Callable[..., Any], *arguments: Any, **named: Any) -> Any:
    """Makes a call with a tag. Its group must come from `group_of`."""
    if not (set_tag := _states[0].set_tag):
        return call(*arguments, **named)
    set_tag(tag % 0x7FFFFFFF + 1)
    try:
        return call(*arguments, **named)
    except dist.DistError as error:
        raise type(error)(f"{error}\n{ADVICE}") from None
    finally:
        set_tag(0)


def _groups_of(spec: Spec) -> list[Ranks]:
    """Every group of the mesh in which a peer could wait for this rank."""
    axes = range(len(spec.mesh.shape))
    subsets = (each for count in axes for each in itertools.combinations(axes, count + 1))
    groups = dict.fromkeys(tuple(sorted(spec.group(each))) for each in subsets)
    return [ranks for ranks in groups if len(ranks) > 1]


def _start_probe(ranks: Ranks, device: torch.device, tag: int) -> Any:
    """Starts a tiny collective that matches only one with the same tag."""
    where = "cpu" if device.type == "meta" else device
    return _tagged(tag, group_of(ranks).allreduce, [torch.zeros(1, device=where)])


def ensure_groups(spec: Spec, device: torch.device) -> None:
    """Precedes each collective. Making a group waits for its members, and no mismatch can end
    that wait. So all ranks first agree, in the whole mesh's group, to make all the others."""
    if spec.alone or current_dry_run.get():
        return
    state, key = _world_state(), (spec.mesh, _purpose.get())
    if spec.rank != state.rank:
        report_failure(spec, device)
        raise LayoutError(
            f"this DistTensor holds the part of rank {spec.rank}, but the process has since become "
            f"rank {state.rank}. Distribute or load the tensor again"
        )
    if len(spec.mesh.shape) > 1 and state.set_tag and key not in state.meshes_with_groups:
        tag = tag_of("connect", str(spec.mesh))
        _tagged(tag, _start_probe(tuple(sorted(spec.mesh.ranks)), device, tag).wait)
        for ranks in _groups_of(spec):
            group_of(ranks)
        state.meshes_with_groups.add(key)


def check_all_ranks_call(spec: Spec, device: torch.device, tag: int) -> None:
    """Raises unless all ranks of the mesh make this call, with this tag. A tagged collective of all
    ranks checks that itself, and the caller must make one next."""
    if spec.alone or device.type == "meta" or current_dry_run.get():
        return
    if not _world_state().set_tag:
        with separate_groups("check"):
            group = group_of(ranks := tuple(sorted(spec.mesh.ranks)))
        tags = torch.tensor([tag >> 1, -(tag >> 1)], device=device)
        options = dist.AllreduceOptions()
        options.reduceOp = ReduceOp.MAX
        group.allreduce([tags], options).wait()
        if tags.sum():
            raise dist.DistBackendError(
                f"a mismatch among the ranks {ranks}: they read or save different DistTensors. "
                "All must make the same calls on the same tensors."
            )
    elif len(spec.mesh.shape) > 1:
        ensure_groups(spec, device)
        # A peer may be waiting in any of the groups, and only that one would fail.
        works, pause = [_start_probe(ranks, device, tag) for ranks in _groups_of(spec)], 0.0
        while len(works) > 1:
            if done := next((each for each in works if each.is_completed()), None):
                works.remove(done)
                _tagged(tag, done.wait)
            else:
                time.sleep(pause)
                pause = min(pause + 1e-6, 1e-3)
        _tagged(tag, works[0].wait)


def report_failure(spec: Spec, device: torch.device) -> None:
    """Reports an error that other ranks may not have met, without waiting. If all ranks met it,
    their reports match and the job can go on. Otherwise the peers' next collective fails."""
    if not dist.is_initialized() or device.type == "meta" or current_dry_run.get():
        return
    state = _world_state()
    for ranks in _groups_of(spec):
        # Making a group would wait for the peers, and a group that has failed needs no report.
        if (ranks, "") in state.groups or (state.set_tag and len(ranks) == dist.get_world_size()):
            with contextlib.suppress(RuntimeError):
                if state.set_tag:
                    _start_probe(ranks, device, _FAILED)
                else:
                    dist.barrier(group_of(ranks), async_op=True)


def refuse_batches(data: Tensor) -> None:
    if torch._C._functorch.is_legacy_batchedtensor(data):
        raise LayoutError(
            "batched gradients (is_grads_batched, vectorize=True) cannot pass through a DistTensor"
        )


def _sendable(data: Tensor) -> Tensor:
    return data if data.dtype in _SENDABLE else data.view(_TYPE_OF_SIZE[data.itemsize])


def _drops_nan(data: Tensor, op: str) -> bool:
    """Gloo's extremes keep or lose a NaN according to which rank holds it."""
    return op in ("min", "max") and data.is_floating_point()


def _flipped(bits: Tensor) -> Tensor:
    """Turns the bits of floats into integers of the same order, and back."""
    return torch.where(bits < 0, bits ^ torch.iinfo(bits.dtype).max, bits)


def _as_keys(data: Tensor, op: str) -> Tensor:
    """Integers whose extreme is that of the floats, or a NaN."""
    bits = data.view(torch.int64) if data.itemsize == 8 else data.float().view(torch.int32)
    return _flipped(bits).masked_fill_(data.isnan(), getattr(torch.iinfo(bits.dtype), op))


def _from_keys(keys: Tensor) -> Tensor:
    return _flipped(keys).view(_TYPE_OF_SIZE[keys.itemsize])


def all_reduce(data: Tensor, op: str, ranks: Ranks, tag: int) -> Tensor:
    """Returns a new row-major tensor. `data` may have any shape and strides."""
    if len(ranks) > 1 and (dry_run := current_dry_run.get()):
        dry_run("all_reduce", ranks, _all_reduce_bytes(data, ranks))
    elif len(ranks) > 1 and _world_state().set_tag:
        dense = data.resolve_conj().resolve_neg().contiguous()
        return _tagged(tag, ops.all_reduce, dense, group_of(ranks), op=op)
    elif len(ranks) > 1 and _drops_nan(data, op):
        return _from_keys(all_reduce(_as_keys(data, op), op, ranks, tag)).to(data.dtype)
    total = data.clone(memory_format=torch.contiguous_format)
    if len(ranks) > 1 and not dry_run:
        dist.all_reduce(total.view(-1), _OPS[op], group_of(ranks))
    return total


def _all_reduce_bytes(data: Tensor, ranks: Ranks) -> int:
    return int(2 * (len(ranks) - 1) * -(-data.numel() // len(ranks)) * data.itemsize)


def start_sum(data: Tensor, ranks: Ranks, tag: int) -> Callable[[], object]:
    """Starts an all-reduce in place, and returns the function that waits for it."""
    if dry_run := current_dry_run.get():
        dry_run.note_bucket(ranks, _all_reduce_bytes(data, ranks))
        return lambda: None
    work = _tagged(tag, group_of(ranks).allreduce, [data])
    return lambda: _tagged(tag, work.wait)


def all_gather(part: Tensor, ranks: Ranks, tag: int) -> Tensor:
    if len(ranks) == 1:
        return part.clone()
    if dry_run := current_dry_run.get():
        dry_run("all_gather", ranks, (len(ranks) - 1) * part.nbytes)
        return part.repeat(len(ranks))
    if _world_state().set_tag:
        return _tagged(tag, ops.all_gather, part, group_of(ranks))
    whole = part.new_empty(len(ranks) * len(part))
    getattr(dist, ALL_GATHER)(_sendable(whole), _sendable(part), group_of(ranks))
    return whole


def reduce_scatter(whole: Tensor, op: str, ranks: Ranks, tag: int) -> Tensor:
    if len(ranks) == 1:
        return whole.clone()
    if dry_run := current_dry_run.get():
        dry_run("reduce_scatter", ranks, (len(ranks) - 1) * whole.nbytes // len(ranks))
        return whole[: len(whole) // len(ranks)].clone()
    if _world_state().set_tag:
        return _tagged(tag, ops.reduce_scatter, whole, group_of(ranks), op=op)
    if _drops_nan(whole, op):
        return _from_keys(reduce_scatter(_as_keys(whole, op), op, ranks, tag)).to(whole.dtype)
    part = whole.new_empty(len(whole) // len(ranks))
    getattr(dist, REDUCE_SCATTER)(part, whole, _OPS[op], group_of(ranks))
    return part


def all_to_all(
    data: Tensor, sent: list[int], received: list[int], ranks: Ranks, rank: int, tag: int
) -> Tensor:
    out = data.new_empty(sum(received))
    if dry_run := current_dry_run.get():
        dry_run("all_to_all", ranks, (len(out) - received[ranks.index(rank)]) * out.itemsize)
        return out.zero_()
    buffers = _sendable(out), _sendable(data)
    _tagged(tag, dist.all_to_all_single, *buffers, received, sent, group_of(ranks))
    return out
