"""Streams and events. An operator has ended when its call returns, so nothing ever waits."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch

from torch_npu._acl import use_device
from torch_npu._device import index_of

__all__ = ["Event", "Stream", "current_stream", "default_stream", "set_stream", "stream"]


class _EventType(type):
    def __instancecheck__(cls, value: object) -> bool:
        return isinstance(value, torch.Event) and value.device.type == "npu"


class Event(metaclass=_EventType):
    """Makes a plain `torch.Event`, since PyTorch's streams take no subclass."""

    def __new__(
        cls, enable_timing: bool = False, blocking: bool = False, interprocess: bool = False
    ) -> Any:
        if interprocess:
            raise NotImplementedError("Shoal's npu has no events between processes.")
        return torch.Event("npu", enable_timing=enable_timing, blocking=blocking)


class Stream(torch.Stream):  # type: ignore[misc]
    def __new__(cls, device: Any = None, priority: int = 0, **identity: int) -> Any:
        if identity:
            return super().__new__(cls, **identity)
        return super().__new__(cls, torch.device("npu", index_of(device)), priority=priority)

    @property
    def npu_stream(self) -> int:
        """To the C interfaces this is the null stream, on which a call blocks."""
        use_device(index_of(None))
        return 0


def _with_id(stream_id: int, device: Any) -> Stream:
    kind = int(torch._C._autograd.DeviceType.PrivateUse1)
    return Stream(stream_id=stream_id, device_index=index_of(device), device_type=kind)


def current_stream(device: Any = None) -> Stream:
    return _with_id(torch.accelerator.current_stream(index_of(device)).stream_id, device)


def default_stream(device: Any = None) -> Stream:
    return _with_id(0, device)


def set_stream(stream: torch.Stream | None) -> None:
    if stream is not None:
        torch.accelerator.set_stream(stream)


@contextlib.contextmanager
def stream(stream: torch.Stream | None) -> Iterator[None]:
    """Makes a stream and its device current, inside a `with`."""
    earlier = [] if stream is None else [current_stream(stream.device), current_stream()]
    set_stream(stream)
    try:
        yield
    finally:
        for each in earlier:
            set_stream(each)
