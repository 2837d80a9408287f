"""Keeps the reduction of a partial tensor, so that it is made once however many use it.

Only values are shared between a tensor, its views and its detached aliases. Each of them has its
own place in the graph, so its hooks see its gradient, and none keeps another's graph alive.
"""

import contextlib
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import _disable_current_modes, _get_current_dispatch_mode_stack

from shoal._tensor.aliasing import WriteTracker
from shoal._tensor.redistribution import Redistributor, redistributor
from shoal._tensor.spec import Spec

Values = tuple[Tensor, Spec]  # This rank's part of a reduced tensor.

_MOST_VIEWS_OF_VIEWS = 32
_saving_hooks = torch._C._autograd._top_saved_tensors_default_hooks


def _region() -> Any:
    """Identifies the activation checkpoint that is being run or recomputed, if any."""
    if not (hooks := _saving_hooks(True)):
        return None
    try:
        return weakref.ref(hooks[0])
    except TypeError:
        return hooks[0]


def _in_selective_checkpoint() -> bool:
    modes = _get_current_dispatch_mode_stack()
    return any(type(each).__module__ == "torch.utils.checkpoint" for each in modes)


def _bits(part: Tensor) -> Tensor:
    dense = part.resolve_conj().resolve_neg().clone(memory_format=torch.contiguous_format)
    return dense.as_strided([dense.numel()], [1]).view(torch.uint8)


class _Memory:
    """What is known of the storage of partial values."""

    def __init__(self) -> None:
        self.is_exposed = False  # Whether the program has held it as a plain tensor.
        self.is_given = False  # Whether the program made it.
        self.kept: weakref.WeakSet[_Kept] = weakref.WeakSet()

    @staticmethod
    def of(part: Tensor) -> "_Memory":
        attributes = vars(part.untyped_storage())
        memory: _Memory = attributes.get("_shoal") or attributes.setdefault("_shoal", _Memory())
        return memory


def expose(part: Tensor, given: bool = False) -> None:
    """Notes that the program holds partial values as a plain tensor. No counter sees its writes
    through `.data`, NumPy or a collective, or in inference mode, so the bits are compared."""
    memory = _Memory.of(part)
    memory.is_given |= given
    if not memory.is_exposed:
        memory.is_exposed = True
        for each in memory.kept:
            each.copy_bits()


def is_given(part: Tensor) -> bool:
    return _Memory.of(part).is_given


class _Kept:
    """`regions` are those in which an operator has used the values, and later ones plan with them.
    A mere look at the values changes no layout."""

    def __init__(self, part: Tensor, values: Values) -> None:
        self.values, self.made_in = values, _region()
        self.regions: list[Any] = []
        self._part, self._bits = part, None
        self._trackers = WriteTracker(part), WriteTracker(values[0])
        memory = _Memory.of(part)
        memory.kept.add(self)
        if memory.is_exposed:
            self.copy_bits()

    def copy_bits(self) -> None:
        if not self._part.is_meta:
            with _disable_current_modes():
                self._bits = _bits(self._part)

    def is_usable(self) -> bool:
        if self.values[0].is_inference() and not torch.is_inference_mode_enabled():
            return False
        # It replays saved results by counting calls, so it must make the same ones both times.
        if self.made_in != _region() and _in_selective_checkpoint():
            return False
        if any(each.changed() for each in self._trackers):
            return False
        if self._bits is None:
            return True
        with _disable_current_modes():
            return torch.equal(self._bits, _bits(self._part))

    def plan_with(self) -> None:
        region = _region()
        ended = (x for x in self.regions if isinstance(x, weakref.ref) and x() is None)
        for each in [*ended, region]:
            with contextlib.suppress(ValueError):
                self.regions.remove(each)
        self.regions.append(region)


class Reduction:
    """A partial tensor's values, and their reduction once it is made. If the tensor is a view,
    `view` derives its reduction from that of `base`."""

    def __init__(
        self,
        local: Tensor,
        spec: Spec,
        base: "Reduction | None" = None,
        view: Callable[[Tensor, Spec], Values] | None = None,
    ) -> None:
        self._part, self._spec, self._view = local.detach(), spec, view
        self._base = base if base and base._depth < _MOST_VIEWS_OF_VIEWS else None
        self._depth: int = self._base._depth + 1 if self._base else 0
        self._kept: _Kept | None = None

    def describes(self, local: Tensor, spec: Spec) -> bool:
        """Assigning `.data` gives a tensor other memory."""
        ours, theirs = (
            (torch._C._storage_id(x), x.storage_offset(), x.stride()) for x in (self._part, local)
        )
        return spec is self._spec and ours == theirs

    def find(self, for_planning: bool) -> Values | None:
        """A checkpoint must recompute by the plans that it first ran by, so planning sees only the
        reductions that operators have used within it."""
        kept = self._kept
        if kept and (not for_planning or _region() in kept.regions) and kept.is_usable():
            return kept.values
        found = self._base and self._base.find(for_planning)
        return self._viewed(found) if found else None

    def _viewed(self, values: Values) -> Values | None:
        assert self._base and self._view
        base = self._base._spec
        # A view of other shards could need a collective.
        if values[1].layout != base.reduced.layout:
            return None
        with torch.no_grad():
            return self._view(values[0], base.reduced.strided_like(base.meta, base.is_slice))

    def reduce(self, target: Spec, tag: int, by_operator: bool) -> Values:
        base, found = self._base, None
        covers_base = base and base._spec.shape.numel() == self._spec.shape.numel()
        if base and covers_base and target.layout == self._spec.reduced.layout:
            of_base = base.reduce(base._spec.reduced, tag, by_operator)
            found = self.find(for_planning=False)
            found = found if found and found[1].layout == target.layout else self._viewed(of_base)
        found = found or self.find(for_planning=False)
        if not found or found[1].layout != target.layout:
            found = redistributor(self._spec, target.compact).run(self._part, tag), target.compact
            self._kept = None
        if not self._kept or self._kept.values is not found:
            self._kept = _Kept(self._part, found)
        if by_operator:
            self._kept.plan_with()
        return found

    def __deepcopy__(self, memo: object) -> None:
        """A copy of the partial tensor is reduced afresh."""


class _Reduced(torch.autograd.Function):  # type: ignore[misc]
    """Gives `boxed[0]` as the result of `move`, which has been made already."""

    @staticmethod
    def forward(
        ctx: Any, local: Tensor, boxed: tuple[Tensor], move: Redistributor, tag: int
    ) -> Any:
        ctx.move, ctx.tag, ctx.dtype = move, tag, local.dtype
        return boxed[0].detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        return ctx.move.move_gradient(gradient.to(ctx.dtype), ctx.tag), None, None, None


class InGraph:
    """A reduction as a function of one partial tensor. Its users share the way back."""

    def __init__(self, local: Tensor, spec: Spec, values: Values, tag: int) -> None:
        move = redistributor(spec, values[1].compact)
        tag = hash((tag, spec.tag, values[1].tag))
        self.result = _Reduced.apply(local, (values[0],), move, tag)
        self._local, self._origin, self._node = local, local.grad_fn, self.result.grad_fn

    def describes(self, local: Tensor, values: Values) -> bool:
        unmoved = local is self._local and local.grad_fn is self._origin
        return (
            unmoved
            and self.result.grad_fn is self._node
            and (torch._C._is_alias_of(self.result, values[0]))
        )

    def __deepcopy__(self, memo: object) -> None:
        """A copy is in no graph."""
