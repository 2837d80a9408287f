"""Emulates views: where torch gives a view but Shoal must copy, this keeps the two consistent."""

import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from shoal._layouts import LayoutError
from shoal._tensor import collectives


class _WriteCount:
    count = 0


# Keyed by storage. Version counters would miss writes through `.data` and in inference mode.
_write_counts: weakref.WeakValueDictionary[int, _WriteCount] = weakref.WeakValueDictionary()


def note_write(local: Tensor) -> None:
    if _write_counts and (writes := _write_counts.get(torch._C._storage_id(local))):
        writes.count += 1


def version_of(local: Tensor) -> int:
    return 0 if local.is_inference() else int(local._version)


class WriteTracker:
    """Tells whether a local tensor has changed in place."""

    def __init__(self, local: Tensor) -> None:
        self._local = local
        self._writes = _write_counts.setdefault(torch._C._storage_id(local), _WriteCount())
        self.reset()

    def reset(self) -> None:
        self._seen = self._writes.count, version_of(self._local)

    def changed(self) -> bool:
        return self._seen != (self._writes.count, version_of(self._local))


class ViewSource:
    """Links a copy that stands for a view to its base, the DistTensor that it should alias.

    `restore` computes the base's local values from the copy's. Without it, writes are refused.
    `alone` says that other ranks may hold true views, and so must be told if this one refuses.
    """

    def __init__(
        self, op: str, base: Any, restore: Callable[[], Tensor] | None = None, alone: bool = False
    ) -> None:
        self._op, self._base, self._restore, self._alone = op, base, restore, alone
        self._tracker = WriteTracker(base._local)

    def check_read(self) -> None:
        if self._base._view_source:
            self._base._view_source.check_read()
        if self._tracker.changed():
            if self._alone:
                collectives.report_failure(self._base._spec, self._base._local.device)
            raise LayoutError(
                f"this result of {self._op} is a copy and not a view, and its source has since "
                f"changed in place. Call {self._op} again, or clone its result first"
            )

    def check_write(self) -> None:
        if not self._restore:
            raise LayoutError(
                f"this result of {self._op} is a copy and not a view, so a change in place would "
                "not reach its source. Clone it first, or redistribute the source"
            )
        if self._base._view_source:
            self._base._view_source.check_write()

    def write_back(self, target: Tensor) -> None:
        """Repeats in the base a write to `target`, which is the copy or a view of it."""
        assert self._restore
        local = self._base._local
        with torch.set_grad_enabled(torch.is_grad_enabled() and target.requires_grad):
            local.copy_(self._restore())
        note_write(local)
        self._tracker.reset()
        if self._base._view_source:
            self._base._view_source.write_back(local)

    def __deepcopy__(self, memo: object) -> None:
        """A deep copy of a view has no source."""
        self.check_read()
