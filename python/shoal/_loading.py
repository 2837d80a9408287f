"""Lets `torch.load` open a saved DistTensor with `weights_only`, which is its default."""

import functools
from importlib import import_module
from typing import Any

_SAVED_NAMES = "shoal.Mesh", "shoal.Layout", "shoal._tensor.tensor._unpickle"


def _call(path: str, *arguments: Any) -> Any:
    module, _, name = path.rpartition(".")
    return getattr(import_module(module), name)(*arguments)


@functools.cache
def allow_loading() -> None:
    """Registers the names that saved files refer to. Each is imported only when a file uses it."""
    from torch.serialization import add_safe_globals

    add_safe_globals([(functools.partial(_call, path), path) for path in _SAVED_NAMES])
