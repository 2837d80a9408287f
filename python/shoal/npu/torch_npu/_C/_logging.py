"""The levels of torch_npu's native loggers. Only "torch.distributed" has messages here."""

import functools
import logging
from collections.abc import Mapping

from torch_npu._C._distributed_c10d import ProcessGroupHCCL


class _LogContext:
    @staticmethod
    @functools.cache
    def GetInstance() -> "_LogContext":
        return _LogContext()

    def setLogs(self, levels: Mapping[str, int]) -> None:
        """Replaces the levels of all loggers. One that is not named has its parent's."""
        level = levels.get("torch.distributed", levels.get("torch", logging.WARNING))
        ProcessGroupHCCL.set_logging(level <= logging.INFO)
