"""Keeps the Ascend C interfaces of this process in step with the device, for ctypes clients."""

import ctypes
import functools


@functools.cache
def _library() -> ctypes.CDLL:
    from shoal import _PREFIX

    return ctypes.CDLL(str(_PREFIX / "ascend/lib64/libshoal_ascend.so"))


def use_device(index: int) -> None:
    """Threads then need no aclrtSetDevice, and a call on the null stream blocks."""
    _library().shoal_use_device(index)


def finish_device(index: int) -> None:
    """Waits for the work that clients have put on the device's ACL streams."""
    _library().shoal_finish_device(index)
