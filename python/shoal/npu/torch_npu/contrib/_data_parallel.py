"""The copies between devices that `nn.DataParallel` makes, which PyTorch has only for CUDA."""

from collections.abc import Sequence
from importlib import import_module

import torch
from torch import Tensor
from torch.nn.parallel import comm


def _moved(tensor: Tensor, index: int) -> Tensor:
    return tensor.to("cpu" if index == -1 else torch.device("npu", index))


def _scatter(
    tensor: Tensor, devices: Sequence[int], sizes: Sequence[int] | None, dim: int, _streams: object
) -> list[Tensor]:
    parts = tensor.chunk(len(devices), dim) if sizes is None else tensor.split(list(sizes), dim)
    return list(map(_moved, parts, devices))


def _gather(tensors: Sequence[Tensor], dim: int, destination: int) -> Tensor:
    return torch.cat([_moved(each, destination) for each in tensors], dim)


def _broadcast_coalesced(
    tensors: Sequence[Tensor], devices: Sequence[int], _buffer_size: int
) -> list[list[Tensor]]:
    return [[_moved(each, index) for each in tensors] for index in devices]


def _reduce_add(inputs: Sequence[Tensor], destination: int | None = None) -> Tensor:
    index = torch.npu.current_device() if destination is None else destination
    return sum(_moved(each, index) for each in inputs)


def install() -> None:
    for function in (_scatter, _gather, _broadcast_coalesced):
        setattr(torch._C, function.__name__, function)
    comm.reduce_add = _reduce_add
    # It would answer "cuda", now that `torch.cuda.is_available()`.
    for module in ("torch._utils", "torch.nn.parallel.data_parallel"):
        vars(import_module(module))["_get_available_device_type"] = lambda: "npu"
