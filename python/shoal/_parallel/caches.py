"""Shards transformers' static caches. They allocate plain tensors, so each new key and value would
be gathered, and every rank would hold all the heads."""

import functools
from typing import Any

from torch import Tensor

from shoal._tensor import DistTensor, distribute

_POSITIONS = 2  # The dimensions are samples, heads, positions and features.


def shard_static_caches(arguments: dict[str, Any]) -> None:
    """Prepares the empty cache among a call's arguments, if there is one."""
    cache = arguments.get("cache", arguments.get("past_key_values"))
    for layer in getattr(getattr(cache, "self_attention_cache", cache), "layers", ()):
        if hasattr(layer, "max_cache_len") and not getattr(layer, "is_initialized", True):
            layer.lazy_initialization = functools.partial(_allocate, layer)


def _allocate(layer: Any, keys: Tensor, values: Tensor) -> None:
    del layer.lazy_initialization
    layer.lazy_initialization(keys, values)
    for name, first in ("keys", keys), ("values", values):
        if isinstance(first, DistTensor) and not first._spec.axes[_POSITIONS]:
            layout = first._spec.without_partial.layout
            setattr(layer, name, distribute(getattr(layer, name), layout))
