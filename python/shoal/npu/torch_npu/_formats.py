"""The chip's layouts of memory. Here a format only marks a storage, which keeps its bytes."""

import enum

from torch import Tensor

from torch_npu._device import native


class Format(enum.IntEnum):
    NCHW = 0
    NHWC = 1
    ND = 2
    NC1HWC0 = 3
    FRACTAL_Z = 4
    FRACTAL_NZ = 29


def get_npu_format(tensor: Tensor) -> Format:
    """A view has the format of its storage."""
    return Format(native().format_of(_checked("get_npu_format", tensor)))


def npu_format_cast(tensor: Tensor, acl_format: int) -> Tensor:
    """The tensor itself if it has that format, and otherwise a copy."""
    if get_npu_format(_checked("npu_format_cast", tensor)) == acl_format:
        return tensor
    return npu_format_cast_(tensor.clone(), acl_format)


def npu_format_cast_(tensor: Tensor, acl_format: int) -> Tensor:
    native().set_format(_checked("npu_format_cast_", tensor), Format(acl_format))
    return tensor


def _checked(call: str, tensor: Tensor) -> Tensor:
    if tensor.device.type != "npu":
        raise RuntimeError(f"{call}: the tensor is on {tensor.device}, but must be on an npu.")
    return tensor
