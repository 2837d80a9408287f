"""Numbers that name a tensor or a call alike on all ranks, with no communication.

Each collective carries one, so ranks that mean different tensors get a mismatch error and not each
other's data. A tensor's number comes from the calls that made it, so a call that one rank makes
alone, as for a debugging print, does not renumber other tensors.
"""

import functools
import zlib
from typing import Any

# A tensor's number under the key OWN, and under a function's tag how often that has used it.
Lineage = dict[int, int]
OWN = -1
UNKNOWN: Lineage = {OWN: 0}


def tag_of(*parts: object) -> int:
    """Python's own hash of a string differs between processes."""
    return zlib.crc32(repr(parts).encode())


@functools.lru_cache(4096)
def function_tag(func: Any) -> int:
    name = getattr(func, "__name__", "")
    return tag_of(func.__self__.__name__ if name == "__get__" else name)


def derived(source: Any, tag: int, counted: bool) -> Lineage:
    """Of the result of a call on a DistTensor. `counted` tells repeated calls apart."""
    lineage = source._lineage
    if not counted:
        return {OWN: hash((lineage[OWN], tag))}
    if lineage is UNKNOWN:
        lineage = source._lineage = dict(UNKNOWN)
    count = lineage[tag] = lineage.get(tag, 0) + 1
    return {OWN: hash((lineage[OWN], tag, count))}
