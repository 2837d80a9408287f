"""Checks an operator's arguments. Like torch_npu's, a refusal is a RuntimeError."""

import os
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

HALVES = torch.float16, torch.bfloat16
FLOATS = *HALVES, torch.float32


def enforces_chip() -> bool:
    return bool(os.environ.get("SHOAL_SOC"))


def _either(choices: Sequence[object]) -> str:
    *others, last = (repr(each).removeprefix("torch.") for each in choices)
    return f"{', '.join(others)} or {last}" if others else last


class Checker:
    """Its methods skip a tensor that is None."""

    def __init__(self, name: str) -> None:
        self.name = name

    def refusal(self, reason: str) -> RuntimeError:
        return RuntimeError(f"{self.name}: {reason}.")

    def lack(self, what: str) -> NotImplementedError:
        return NotImplementedError(f"{self.name}: Shoal does not implement {what}.")

    def absent(self, **unimplemented: object) -> None:
        for role, value in unimplemented.items():
            if value is not None:
                raise self.lack(role)

    def on_one_npu(self, required: dict[str, Any], **optional: Any) -> None:
        given = required | {role: each for role, each in optional.items() if each is not None}
        first = next(iter(given))
        for role, tensor in given.items():
            if not isinstance(tensor, Tensor):
                raise self.refusal(f"{role} is a {type(tensor).__name__}, not a tensor")
            if tensor.device.type != "npu":
                raise self.refusal(f"{role} is on {tensor.device}, but must be on an npu")
            if tensor.device != given[first].device:
                raise self.refusal(
                    "Expected all tensors to be on the same device, but "
                    f"{first} is on {given[first].device} and {role} on {tensor.device}"
                )

    def one_of(self, role: str, value: object, *choices: object) -> None:
        if value not in choices:
            raise self.refusal(f"{role} is {value!r}, but must be {_either(choices)}")

    def dtype(self, role: str, tensor: Tensor | None, *dtypes: torch.dtype) -> None:
        if tensor is not None:
            self.one_of(role, tensor.dtype, *dtypes)

    def shape(self, role: str, tensor: Tensor | None, *shapes: tuple[int, ...]) -> None:
        if tensor is not None and tuple(tensor.shape) not in shapes:
            raise self.refusal(
                f"{role} has shape {tuple(tensor.shape)}, but needs {_either(shapes)}"
            )

    def dimensions(self, role: str, tensor: Tensor, *counts: int) -> None:
        if tensor.dim() not in counts:
            raise self.refusal(f"{role} has {tensor.dim()} dimensions, but needs {_either(counts)}")

    def broadcasts(self, role: str, tensor: Tensor, shape: Sequence[int]) -> None:
        pairs = zip(tensor.shape[::-1], shape[::-1], strict=False)
        if tensor.dim() > len(shape) or any(own not in (1, other) for own, other in pairs):
            raise self.refusal(
                f"{role} has shape {tuple(tensor.shape)}, "
                f"which does not broadcast to {tuple(shape)}"
            )

    def group(self, role: str, name: str) -> Any:
        """The process group whose `get_hccl_comm_name` is `name`."""
        from torch_npu.distributed import _group_named

        if not isinstance(name, str):
            raise self.refusal(f"{role} is a {type(name).__name__}, not a group's name")
        return _group_named(name)
