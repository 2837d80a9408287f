"""Keeps the reduction of a partial tensor, so that it is made once however many use it."""

import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from shoal._tensor.aliasing import WriteTracker

_saving_hooks = torch._C._autograd._top_saved_tensors_default_hooks


def _region() -> Any:
    """Identifies the activation checkpoint that is being run or recomputed, if any."""
    hooks = _saving_hooks(True)
    return hooks and weakref.ref(hooks[0])


class Reduction:
    """`tensor` is the DistTensor that a partial one, whose local part is `part`, was reduced to.

    If an operator made it, later ones plan with it. A mere look at the values changes no layout.
    """

    def __init__(self, part: Tensor, tensor: Any, by_operator: bool) -> None:
        self.tensor, self.region, self.by_operator = tensor, _region(), by_operator
        self._trackers = WriteTracker(part), WriteTracker(tensor._local)
        self._part, self._origin = part, part.grad_fn

    def is_valid(self) -> bool:
        part, local = self._part, self.tensor._local
        if local.is_inference() and not torch.is_inference_mode_enabled():
            return False
        if part.grad_fn is not self._origin:
            return False
        if torch.is_grad_enabled() and part.requires_grad != local.requires_grad:
            return False
        return not any(each.changed() for each in self._trackers)

    def __deepcopy__(self, memo: object) -> None:
        """A copy of the partial tensor is reduced afresh."""


class ViewOf:
    """Says how a partial tensor derives from the partial DistTensor whose memory it shares."""

    def __init__(self, base: Any, view: Callable[[Any], Any]) -> None:
        self.base, self.view, self._address = base, view, torch._C._storage_id(base._local)

    def describes(self, local: Tensor) -> bool:
        """Assigning `.data` or detaching in place separates a view from its base."""
        base = self.base._local
        if not torch._C._storage_id(local) == torch._C._storage_id(base) == self._address:
            return False
        return bool(local.requires_grad == base.requires_grad == (local.grad_fn is not None))

    def __deepcopy__(self, memo: object) -> None:
        """A copy is no view."""


def find_reduction(tensor: Any, for_planning: bool) -> Any:
    """The reduced DistTensor that can stand for a partial one, or None.

    A checkpoint must recompute by the plans that it first ran by, so planning sees only the
    reductions that were made within it.
    """
    kept = tensor._reduction
    visible = kept and (not for_planning or (kept.by_operator and kept.region == _region()))
    if visible and kept.is_valid():
        return kept.tensor
    link = tensor._view_of
    if link and link.describes(tensor._local):
        base = find_reduction(link.base, for_planning)
        # A view of other shards could need a collective.
        if base is not None and base._spec.layout == link.base._spec.without_partial.layout:
            return link.view(base)
    return None
