"""For tests that need several devices."""

import unittest
from typing import Any

import torch

__all__ = ["skipIfUnsupportMultiNPU"]


def skipIfUnsupportMultiNPU(npu_number_needed: int) -> Any:
    """Skips a test on fewer devices than that."""
    has_enough = torch.npu.device_count() >= npu_number_needed
    return unittest.skipUnless(has_enough, f"it needs {npu_number_needed} devices")
