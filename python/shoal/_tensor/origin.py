"""Copies that stand where torch gives a view, and the notice of changes to their sources."""

import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from shoal._layouts import LayoutError
from shoal._tensor import wire


class _Writes:
    count = 0


# By storage. Version counters miss the writes through `.data`, and those in inference mode.
_watched: weakref.WeakValueDictionary[int, _Writes] = weakref.WeakValueDictionary()


def note_write(local: Tensor) -> None:
    if _watched and (writes := _watched.get(torch._C._storage_id(local))):
        writes.count += 1


class Watch:
    """Tells whether a local tensor has changed in place."""

    def __init__(self, local: Tensor) -> None:
        self._local = local
        self._writes = _watched.setdefault(torch._C._storage_id(local), _Writes())
        self.reset()

    def _state(self) -> tuple[int, int]:
        return self._writes.count, 0 if self._local.is_inference() else self._local._version

    def reset(self) -> None:
        self._seen = self._state()

    def changed(self) -> bool:
        return self._state() != self._seen


class Origin:
    """The DistTensor that a view would share memory with, had it not taken a copy to make.

    `restore` gives the base's local values from the copy's; without it, writes are refused.
    `alone` says that other ranks may hold true views, and so would not refuse.
    """

    def __init__(
        self, op: str, base: Any, restore: Callable[[], Tensor] | None = None, alone: bool = False
    ) -> None:
        self._op, self._base, self._restore, self._alone = op, base, restore, alone
        self._watch = Watch(base._local)

    def check_read(self) -> None:
        if self._base._origin:
            self._base._origin.check_read()
        if self._watch.changed():
            if self._alone:
                wire.report_failure(self._base._spec, self._base._local.device)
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
        if self._base._origin:
            self._base._origin.check_write()

    def write_back(self, written: Tensor) -> None:
        """Follows each write to the copy, or to `written`, a view of it."""
        assert self._restore
        local = self._base._local
        with torch.set_grad_enabled(torch.is_grad_enabled() and written.requires_grad):
            local.copy_(self._restore())
        note_write(local)
        self._watch.reset()
        if self._base._origin:
            self._base._origin.write_back(local)

    def __deepcopy__(self, memo: object) -> None:
        """A deep copy of a view has no source."""
        self.check_read()
