"""Tags: numbers that identify a tensor or a call equally on all ranks, with no communication.

Each collective carries one, so ranks that mean different tensors get a mismatch error and not each
other's data. A tensor's tag is derived from the call that made it. So a call that one rank makes
alone, as for a debugging print, changes only the tags of later results of that same call.
"""

import functools
import zlib
from typing import Any, NamedTuple

import torch

# Maps OWN to a tensor's tag, and each call's tag to how often that call has used the tensor.
TagState = dict[int, int]
OWN = -1
UNKNOWN: TagState = {OWN: 0}
MAX_COUNTS = 4093
_SAMPLES = 32
_MASK = (1 << 60) - 1
_CLONES = {torch.clone, torch.Tensor.clone}
_SAME_VALUES = {
    getattr(torch.Tensor, name) for name in "to view reshape transpose permute __getitem__".split()
}


def tag_of(*parts: object) -> int:
    """Python's own hash of a string differs between processes."""
    return zlib.crc32(repr(parts).encode())


@functools.lru_cache(4096)
def function_tag(func: Any) -> int:
    name = getattr(func, "__name__", "")
    return tag_of(func.__self__.__name__ if name == "__get__" else name)


def mix(tag: int, other: int) -> int:
    """Combines two tags. Unlike `hash`, it is easy to repeat in C++."""
    product = (tag * 0x9E3779B97F4A7C15 + other) & _MASK
    return product ^ (product >> 29)


def _argument_tag(value: Any, operands: list[Any]) -> int:
    """Collects the DistTensors in `operands`. Leaves out fractions and plain floats' values, which
    ranks may round differently, and the values of masks, which take long to read."""
    if isinstance(value, torch.Tensor):
        if hasattr(value, "_tags"):
            operands.append(value)
            return 1
        exact = type(value) is torch.Tensor and value.is_cpu and value.layout == torch.strided
        if (
            not exact
            or value.is_floating_point()
            or value.is_complex()
            or value.dtype == torch.bool
        ):
            return hash(value.shape)
        return hash((value.shape, *value.flatten()[:: value.numel() // _SAMPLES + 1].tolist()))
    if isinstance(value, int) or (isinstance(value, float) and value.is_integer()):
        # Python gives -1 the hash of -2.
        return hash(2 * value)
    if isinstance(value, slice):
        value = value.start, value.stop, value.step
    if isinstance(value, tuple | list):
        return hash(tuple([_argument_tag(each, operands) for each in value]))
    return _argument_tag(list(value.values()), operands) if isinstance(value, dict) else 0


class CallTag(NamedTuple):
    """`tag` covers all of a call but its DistTensors. `counted` tells repeated calls apart."""

    tag: int
    operands: list[Any]
    counted: bool


def call_tag(func: Any, args: Any, kwargs: Any) -> CallTag:
    operands: list[Any] = []
    others = _argument_tag((*args, *kwargs.values()) if kwargs else args, operands)
    # Repeating a view, or a call with no other argument, gives equal values and may give an equal
    # tag. Clones are the exception, since they are made to be changed.
    counted = func not in _SAME_VALUES if len(args) > 1 or kwargs else func in _CLONES
    tag = hash((function_tag(func), others, torch.is_grad_enabled()))
    return CallTag(tag & _MASK, operands, counted)


def result_tags(tag: int, operands: list[Any], counted: bool) -> TagState:
    """The adapter's call_cache.cpp computes the same."""
    for each in operands:
        tag = mix(tag, each._tags[OWN])
    if not counted:
        return {OWN: tag}
    if (counts := operands[0]._tags) is UNKNOWN:
        counts = operands[0]._tags = dict(UNKNOWN)
    slot = tag % MAX_COUNTS
    count = counts[slot] = counts.get(slot, 0) + 1
    return {OWN: mix(tag, count)}


def derive_tags(source: Any, tag: int, counted: bool) -> TagState:
    """Tags the result of a call on `source`."""
    return result_tags(tag, [source], counted)
