"""The class of the backend "hccl"."""

from importlib import import_module
from typing import Any

__all__ = ["ProcessGroupHCCL"]

ProcessGroupHCCL: Any = import_module("shoal.pytorch._build").loaded().ProcessGroupHCCL
