"""`shoal.stragglers`, for a communicator or a process group."""

import dataclasses
from typing import Any


@dataclasses.dataclass(frozen=True)
class Straggler:
    """A rank that keeps arriving after the others."""

    rank: int  # In the group.
    collective: str  # The kind of call in which it has cost the most time.
    share: float  # The fraction of the recent calls of that kind in which it was last.
    lateness: float  # In seconds: the median, over the calls in which it was last.
    text: str

    def __str__(self) -> str:
        return self.text


def stragglers(group: Any = None) -> list[Straggler]:
    """The stragglers in the group's last 127 collectives, the worst first.

    `group` is a `shoal.Communicator`, or a process group on Shoal's backend: by default PyTorch's
    default group. It is not a collective. It waits for up to 2 s if another host does not answer.
    """
    source = group if hasattr(group, "_stragglers") else _backend(group)
    return [Straggler(*fields) for fields in source._stragglers()]


def _backend(group: Any) -> Any:
    expected = "stragglers: `group` must be a shoal.Communicator or a process group of this rank"
    if group is not None and not hasattr(group, "_get_backend"):
        raise TypeError(f"{expected}, not {group!r}.")
    import torch.distributed as dist

    from shoal.pytorch import _backend_of

    if group is None and (group := dist.group.WORLD) is None:
        raise ValueError(f"{expected}, since PyTorch has no default group.")
    if (backend := _backend_of(group)) is None:
        raise ValueError(f'stragglers: the group\'s backend is "{group.name()}", not "shoal".')
    return backend
