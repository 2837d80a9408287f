"""Splits a model's batch along its data axes.

Splitting any tensor that all ranks hold keeps its values, so what is split decides only the cost.
"""

import copy
import ctypes
import dataclasses
import inspect
import zlib
from collections.abc import Iterator, Mapping, MutableMapping
from typing import Any

import torch
from torch import Tensor, nn

from shoal._layouts import LayoutError, Mesh
from shoal._parallel import calls
from shoal._parallel.model_plan import ModelPlan
from shoal._tensor import DistTensor, collectives, distribute, gradients
from shoal._tensor.spec import replicated
from shoal._tensor.tags import OWN

_BITS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_COLUMNS = 1021  # A prime, so that the period of an input's rows is rarely a multiple of it.


def checksum(tensor: Tensor) -> int:
    """Covers every element. A large tensor is first summed on its device, by rows and columns."""
    if tensor.is_meta or not tensor.numel():
        return hash(tensor.shape)
    flat = tensor.detach().resolve_conj().resolve_neg().flatten().contiguous()
    bits = flat.view(_BITS[min(flat.itemsize, 8)])
    if len(bits) > 16 * _COLUMNS:
        grid, rest = bits.tensor_split([len(bits) // _COLUMNS * _COLUMNS])
        sums = (grid.view(-1, _COLUMNS).sum(dim, dtype=bits.dtype) for dim in (0, 1))
        bits = torch.cat([*sums, rest])
    bits = bits.cpu()
    return hash((tensor.shape, zlib.crc32(ctypes.string_at(bits.data_ptr(), bits.nbytes))))


def _items(value: Any) -> list[tuple[Any, Any]]:
    """The keys and members of the containers that batches come in."""
    if isinstance(value, Mapping):
        return list(value.items())
    if isinstance(value, tuple | list):
        return list(enumerate(value))
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return list(getattr(value, "__dict__", {}).items())
    return []


def _tensors(value: Any) -> Iterator[Tensor]:
    if isinstance(value, Tensor) and value.layout == torch.strided and not value.is_nested:
        yield value
    for _, member in _items(value):
        yield from _tensors(member)


def _replaced(value: Any, old: Tensor, new: Tensor) -> Any:
    """Copies the containers that hold `old`, since they are the caller's."""
    if value is old:
        return new
    members = {key: (member, _replaced(member, old, new)) for key, member in _items(value)}
    changed = {key: after for key, (before, after) in members.items() if after is not before}
    if not changed:
        return value
    if isinstance(value, tuple):
        return getattr(value, "_make", type(value))(after for _, after in members.values())
    if isinstance(value, Mapping) and not isinstance(value, MutableMapping):
        return {**value, **changed}
    duplicate = copy.copy(value)
    for key, after in changed.items():
        (duplicate if isinstance(value, Mapping | list) else vars(duplicate))[key] = after
    return duplicate


def _main_input(module: nn.Module, args: Any, kwargs: dict[str, Any]) -> Tensor | None:
    """The tensor that transformers calls the main one, or else the first that `forward` takes."""
    names = getattr(module, "main_input_name", ""), "inputs_embeds"
    candidates = [args[:1], *map(kwargs.get, names), args[1:]]
    found = next((each for each in _tensors(candidates) if each.ndim), None)
    if found is None and kwargs:
        declared = [*inspect.signature(module.forward).parameters, *sorted(kwargs)]
        found = next((x for x in _tensors([*map(kwargs.get, declared)]) if x.ndim), None)
    return found


class BatchSplitter:
    """Splits the inputs of a model, and of its parts that may get a batch of their own."""

    def __init__(self, mesh: Mesh, axes: tuple[str, ...]) -> None:
        self.mesh, self.axes = mesh, axes
        self._size: int | None = None  # Of the last batch.
        self._running = False

    def run(self, module: nn.Module, forward: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        # A checkpoint may hold the whole model, whose batch need not be the last one.
        if self._running or (self._is_within_model() and splitter_of(module) is not self):
            args, kwargs = self.split_again(module, args, kwargs)
            return forward(*args, **kwargs)
        if (main := _main_input(module, args, kwargs)) is None:
            return forward(*args, **kwargs)
        self._size, part = main.shape[0], self._split(main)
        if not collectives.current_dry_run.get():
            plain = [x for x in _tensors((args, kwargs)) if not isinstance(x, DistTensor)]
            # A sum, so that the order of keywords does not matter.
            gradients.batch_tags[self.mesh] = hash(sum(map(checksum, plain)))
        self._require_equal_batches(part)
        args, kwargs = self._arguments_with(part, main, args, kwargs)
        self._running = True
        try:
            return forward(*args, **kwargs)
        finally:
            self._running = False

    def split_again(self, module: nn.Module, args: Any, kwargs: dict[str, Any]) -> Any:
        """Splits a second batch, such as token types or a decoder's ids. If it stayed whole, the
        gradient of its embeddings would have to be gathered."""
        main = _main_input(module, args, kwargs) if self._is_within_model() else None
        if main is None or main.ndim < 2 or main.shape[0] != self._size:
            return args, kwargs
        return self._arguments_with(self._split(main), main, args, kwargs)

    def _is_within_model(self) -> bool:
        """An activation checkpoint runs a part again during the backward pass."""
        return self._running or torch._C._current_graph_task_id() != -1

    def _split(self, tensor: Tensor) -> Tensor:
        # All ranks run a single sample as quickly as one, and then have no gradients to sum.
        if tensor.shape[0] < 2:
            return tensor
        if isinstance(tensor, DistTensor):
            if not tensor._spec.replicated or tensor._spec.mesh != self.mesh:
                return tensor
            tensor = tensor.local
        return distribute(tensor, self.mesh.layout(self.axes, *[None] * (tensor.ndim - 1)))

    def _arguments_with(self, part: Any, main: Tensor, args: Any, kwargs: dict[str, Any]) -> Any:
        if part is main:
            return args, kwargs
        part._tags = {OWN: hash((part._spec.tag, gradients.batch_tags.get(self.mesh, 0)))}
        return _replaced((args, kwargs), main, part)

    def _require_equal_batches(self, main: Tensor) -> None:
        """Shoal's backend compares the checksum within the collectives that a split batch needs
        anyway. Otherwise this takes a collective of its own."""
        dry_run = collectives.current_dry_run.get()
        if isinstance(main, DistTensor) and (dry_run or collectives.compares_tags()):
            return
        spec = replicated((), self.mesh, collectives.own_rank(self.mesh))
        ranks = tuple(sorted(spec.group([self.mesh.names.index(name) for name in self.axes])))
        tag = gradients.batch_tags.get(self.mesh, 0) >> 1
        collectives.ensure_groups(spec, main.device)
        own = torch.tensor([tag, -tag], device=main.device)
        extremes = collectives.all_reduce(own, "max", ranks, 0)
        if not (dry_run or main.is_meta) and extremes.sum():
            raise LayoutError(f"the ranks {ranks} passed different inputs. {collectives.ONE_BATCH}")


def _forward(
    module: nn.Module, original: Any, splitter: BatchSplitter, /, *args: Any, **kwargs: Any
) -> Any:
    run = torch.compiler.disable(splitter.run) if torch.compiler.is_compiling() else splitter.run
    # A model that one process has unpickled is whole.
    if not calls.has_ranks(splitter.mesh):
        return original(*args, **kwargs)
    return run(module, original, args, kwargs)


def install(model: nn.Module, plan: ModelPlan) -> None:
    """`forward` is overridden, and not hooked, since wrappers such as PEFT's call it directly."""
    lengths = dict(zip(plan.mesh.names, plan.mesh.shape, strict=True))
    splitter = BatchSplitter(plan.mesh, tuple(x for x in plan.data_axes if lengths[x] > 1))
    model._shoal_batch_splitter = splitter
    if not splitter.axes:
        return
    for name, module in model.named_modules():
        if module is model or hasattr(module, "main_input_name"):
            calls.override(module, "forward", _forward, splitter)
        # An embedding within a list of layers holds relative positions, which all samples share.
        elif isinstance(module, nn.Embedding) and not any(map(str.isdigit, name.split("."))):
            module.register_forward_pre_hook(splitter.split_again, with_kwargs=True)


def splitter_of(model: nn.Module) -> BatchSplitter | None:
    """The model may have been wrapped in another module since it was parallelized."""
    found = (vars(each).get("_shoal_batch_splitter") for each in model.modules())
    return next(filter(None, found), None)
