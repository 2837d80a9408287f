"""Tags: numbers that identify a tensor or a call equally on all ranks, with no communication.

Each collective carries one, so ranks that mean different tensors get a mismatch error and not each
other's data. A tensor's tag is derived from the call that made it. So a call that one rank makes
alone, as for a debugging print, changes only the tags of later results of that same call.
"""

import functools
import zlib
from typing import Any

import torch

# Maps OWN to a tensor's tag, and each call's tag to how often that call has used the tensor.
TagState = dict[int, int]
OWN = -1
UNKNOWN: TagState = {OWN: 0}
_MAX_COUNTS = 4093
_SAMPLES = 32


def tag_of(*parts: object) -> int:
    """Python's own hash of a string differs between processes."""
    return zlib.crc32(repr(parts).encode())


@functools.lru_cache(4096)
def function_tag(func: Any) -> int:
    name = getattr(func, "__name__", "")
    return tag_of(func.__self__.__name__ if name == "__get__" else name)


def argument_tag(value: Any) -> int:
    """Leaves out fractions and plain floats' values, which ranks may round differently."""
    if isinstance(value, torch.Tensor):
        if tags := getattr(value, "_tags", None):
            return int(tags[OWN])
        exact = type(value) is torch.Tensor and value.is_cpu and value.layout == torch.strided
        if not exact or value.is_floating_point() or value.is_complex():
            return hash(value.shape)
        return hash((value.shape, *value.flatten()[:: value.numel() // _SAMPLES + 1].tolist()))
    if isinstance(value, int) or (isinstance(value, float) and value.is_integer()):
        # Python gives -1 the hash of -2.
        return hash(2 * value)
    if isinstance(value, slice):
        value = value.start, value.stop, value.step
    if isinstance(value, tuple | list):
        return hash(tuple(map(argument_tag, value)))
    return 0


def derive_tags(source: Any, tag: int, counted: bool) -> TagState:
    """Tags the result of a call on `source`. `counted` tells repeated calls apart."""
    tags = source._tags
    if not counted:
        return {OWN: hash((tags[OWN], tag))}
    if tags is UNKNOWN:
        tags = source._tags = dict(UNKNOWN)
    key = tag % _MAX_COUNTS
    count = tags[key] = tags.get(key, 0) + 1
    return {OWN: hash((tags[OWN], tag, count))}
