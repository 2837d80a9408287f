"""Shoal: fast collective communication.

Importing this package needs no PyTorch. `torch.distributed` finds the backend "shoal" by itself.
"""

from pathlib import Path

__all__ = ["PREFIX"]

PREFIX: Path = Path(__file__).resolve().parent
"""The installed tree: the command in `bin`, the C++ headers in `include`, and `lib`."""


def __getattr__(name: str) -> str:
    if name == "__version__":
        from importlib.metadata import version

        return version("shoal")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
