"""Shoal: fast collective communication, and distributed tensors.

The names in `__all__` work without PyTorch, and the others need it. `torch.distributed` finds the
backend "shoal" by itself.
"""

import sys
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from shoal._core import Communicator, Error, Handle, init
    from shoal._layouts import Layout, LayoutError, Mesh
    from shoal._parallel import parallelize as parallelize
    from shoal._parallel.explanation import explain as explain
    from shoal._parallel.sharded_optimizer import shard_optimizer as shard_optimizer
    from shoal._parallel.trainer import prepare_trainer as prepare_trainer
    from shoal._plans import Plan, infer, policy, register_rule
    from shoal._stragglers import Straggler, stragglers
    from shoal._tensor import DistTensor as DistTensor
    from shoal._tensor import distribute as distribute

# Names that need PyTorch are left out, so that `import *` works without it.
__all__ = [
    "Communicator",
    "Error",
    "Handle",
    "Layout",
    "LayoutError",
    "Mesh",
    "Plan",
    "Straggler",
    "infer",
    "init",
    "policy",
    "register_rule",
    "stragglers",
]

# What CMake installed: `bin`, `include` and `lib`. In an editable install the package has two
# folders, and these are not in the one that holds this file.
_PREFIX = Path(max(__path__, key=lambda folder: Path(folder, "bin").is_dir())).resolve()

# Each name's module is imported on first use, so that the command and the backend start quickly.
_LAZY_NAMES = {
    **dict.fromkeys(("Communicator", "Error", "Handle", "init"), "shoal._core"),
    **dict.fromkeys(("Layout", "LayoutError", "Mesh"), "shoal._layouts"),
    **dict.fromkeys(("Plan", "infer", "policy", "register_rule"), "shoal._plans"),
    **dict.fromkeys(("Straggler", "stragglers"), "shoal._stragglers"),
    **dict.fromkeys(("DistTensor", "distribute"), "shoal._tensor"),
    "parallelize": "shoal._parallel",
    "shard_optimizer": "shoal._parallel.sharded_optimizer",
    "explain": "shoal._parallel.explanation",
    "prepare_trainer": "shoal._parallel.trainer",
}

if "torch.serialization" in sys.modules:
    import_module("shoal._loading").allow_loading()


def __getattr__(name: str) -> Any:
    if name in _LAZY_NAMES:
        return globals().setdefault(name, getattr(import_module(_LAZY_NAMES[name]), name))
    if name in ("ddp", "fused", "moe", "ops"):
        return import_module(f"shoal.{name}")
    if name == "__version__":
        from importlib.metadata import version

        return version("shoal")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*_LAZY_NAMES, "ddp", "fused", "moe", "ops", "__version__"})
