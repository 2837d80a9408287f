"""The optimiser that transformers' `optim="adamw_torch_npu_fused"` asks for."""

from typing import Any

import torch

__all__ = ["NpuFusedAdamW"]


def _check_devices(optimizer: Any, *_: Any) -> None:
    for group in optimizer.param_groups:
        for parameter in group["params"]:
            if parameter.device.type != "npu":
                raise RuntimeError(f"NpuFusedAdamW: a parameter is on {parameter.device}, not npu.")


class NpuFusedAdamW(torch.optim.AdamW):  # type: ignore[misc]
    """PyTorch's AdamW, for parameters on an npu."""

    def __init__(self, *arguments: Any, **named: Any) -> None:
        super().__init__(*arguments, **named)
        self.register_step_pre_hook(_check_devices)
