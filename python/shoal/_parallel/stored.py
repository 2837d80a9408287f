"""Reads boxes of the tensors in safetensors files, and no other bytes.

The safetensors package maps a file, and a shard of columns then touches every page of its tensor.
"""

import ctypes
import functools
import itertools
import json
import math
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from shoal._layouts import LayoutError

_TYPES = {
    **{"F64": torch.float64, "F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16},
    **{"I64": torch.int64, "I32": torch.int32, "I16": torch.int16, "I8": torch.int8},
    **{"U64": torch.uint64, "U32": torch.uint32, "U16": torch.uint16, "U8": torch.uint8},
    **{"BOOL": torch.bool, "C64": torch.complex64},
    **{"F8_E4M3": torch.float8_e4m3fn, "F8_E5M2": torch.float8_e5m2},
}
_STAGING_BYTES = 1 << 19
_LONGEST_HEADER = 100_000_000  # The format's own limit.
INDEX, SINGLE = "model.safetensors.index.json", "model.safetensors"

Starts = list[int]


class Stored:
    """A tensor that is yet to be read. `read(out, starts)` fills `out` with the box that starts
    there. Joining, splitting and transposing give another `Stored`, and read nothing."""

    def __init__(
        self, shape: Sequence[int], dtype: torch.dtype, read: Callable[[Tensor, Starts], None]
    ) -> None:
        self.shape, self.ndim, self.dtype, self.read = torch.Size(shape), len(shape), dtype, read

    @staticmethod
    def of(tensor: Tensor) -> "Stored":
        def read(out: Tensor, starts: Starts) -> None:
            box = (slice(at, at + length) for at, length in zip(starts, out.shape, strict=True))
            out.copy_(tensor[tuple(box)])

        return Stored(tensor.shape, tensor.dtype, read)

    def corner(self, longest: int | None = None) -> Tensor:
        """Reads the first elements of each dimension, or all of them."""
        shape = [min(length, longest or length) for length in self.shape]
        self.read(out := torch.empty(shape, dtype=self.dtype, device="cpu"), [0] * self.ndim)
        return out

    def contiguous(self) -> "Stored":
        return self

    def transpose(self, dim0: int, dim1: int) -> "Stored":
        def swapped(values: Sequence[int]) -> list[int]:
            found = list(values)
            found[dim0], found[dim1] = values[dim1], values[dim0]
            return found

        def read(out: Tensor, starts: Starts) -> None:
            self.read(out.transpose(dim0, dim1), swapped(starts))

        return Stored(swapped(self.shape), self.dtype, read)

    def unsqueeze(self, dim: int) -> "Stored":
        dim %= self.ndim + 1

        def read(out: Tensor, starts: Starts) -> None:
            self.read(out.select(dim, 0), starts[:dim] + starts[dim + 1 :])

        return Stored([*self.shape[:dim], 1, *self.shape[dim:]], self.dtype, read)

    def narrow(self, dim: int, start: int, length: int) -> "Stored":
        def read(out: Tensor, starts: Starts) -> None:
            self.read(out, _with(starts, dim, starts[dim] + start))

        return Stored(_with(self.shape, dim, length), self.dtype, read)

    def split(self, sizes: Sequence[int], dim: int = 0) -> list["Stored"]:
        if sum(sizes) != self.shape[dim]:
            raise LayoutError(f"a tensor of {tuple(self.shape)} has no parts of {sizes}")
        ends = itertools.accumulate(sizes)
        return [self.narrow(dim, end - size, size) for size, end in zip(sizes, ends, strict=True)]

    def chunk(self, chunks: int, dim: int = 0) -> list["Stored"]:
        length = self.shape[dim]
        size = -(-length // chunks)
        return self.split([min(size, length - start) for start in range(0, length, size)], dim)

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        method = {torch.cat: _cat, torch.stack: _stack}.get(func) or getattr(cls, func.__name__)
        return method(*args, **kwargs or {})


def _with(values: Sequence[int], dim: int, value: int) -> list[int]:
    (found := list(values))[dim] = value
    return found


def _cat(parts: Sequence[Stored], dim: int = 0) -> Stored:
    if len({tuple(_with(part.shape, dim, 0)) for part in parts}) > 1:
        raise LayoutError(f"tensors of {sorted({tuple(x.shape) for x in parts})} cannot be joined")

    def read(out: Tensor, starts: Starts) -> None:
        start = starts[dim]
        for part in parts:
            first, end = max(start, 0), min(start + out.shape[dim], part.shape[dim])
            if first < end:
                part.read(out.narrow(dim, first - start, end - first), _with(starts, dim, first))
            start -= part.shape[dim]

    length = sum(part.shape[dim] for part in parts)
    return Stored(_with(parts[0].shape, dim, length), parts[0].dtype, read)


def _stack(parts: Sequence[Stored], dim: int = 0) -> Stored:
    return _cat([part.unsqueeze(dim) for part in parts], dim)


def _read_box(
    path: Path, offset: int, shape: list[int], staging: Tensor, out: Tensor, starts: Starts
) -> None:
    """`staging` has the file's type. What needs converting or reordering passes through it."""
    if not out.numel():
        return
    if out.is_cpu and out.dtype == staging.dtype and out.is_contiguous():
        _read_runs(path, offset, shape, out, starts)
    elif out.numel() <= len(staging):
        staged = staging[: out.numel()].view(out.shape)
        _read_runs(path, offset, shape, staged, starts)
        out.copy_(staged)
    else:
        dim = next(dim for dim, length in enumerate(out.shape) if length > 1)
        first, second = out.chunk(2, dim)
        later = _with(starts, dim, starts[dim] + first.shape[dim])
        _read_box(path, offset, shape, staging, first, starts)
        _read_box(path, offset, shape, staging, second, later)


def _read_runs(path: Path, offset: int, shape: list[int], out: Tensor, starts: Starts) -> None:
    """Reads each run of elements that is contiguous in the file straight into its place."""
    strides = [out.itemsize * math.prod(shape[dim + 1 :]) for dim in range(len(shape))]
    outer = max((dim for dim, length in enumerate(shape) if out.shape[dim] < length), default=0)
    offset += sum(start * stride for start, stride in zip(starts, strides, strict=True))
    steps = [range(0, out.shape[dim] * strides[dim], strides[dim]) for dim in range(outer)]
    size = out.itemsize * math.prod(out.shape[outer:])
    memory = memoryview((ctypes.c_ubyte * out.nbytes).from_address(out.data_ptr()))
    with path.open("rb", buffering=0) as file:
        for index, step in enumerate(itertools.product(*steps)):
            left, position = memory[index * size : (index + 1) * size], offset + sum(step)
            while left:
                if not (count := os.preadv(file.fileno(), [left], position)):
                    raise LayoutError(f"{path} was cut short while it was being read")
                left, position = left[count:], position + count


def _open_file(path: Path, staging: Tensor) -> dict[str, Stored]:
    found, size = {}, path.stat().st_size
    try:
        with path.open("rb") as file:
            length = int.from_bytes(file.read(8), "little")
            if length > min(size - 8, _LONGEST_HEADER):
                raise ValueError("it has no complete header")
            header = json.loads(file.read(length))
        header.pop("__metadata__", None)
        for key, entry in header.items():
            (begin, end), shape = entry["data_offsets"], entry["shape"]
            if (dtype := _TYPES.get(entry["dtype"])) is None:
                raise ValueError(f"{key} has the unknown type {entry['dtype']}")
            if min([begin, *shape]) < 0 or end - begin != math.prod(shape) * dtype.itemsize:
                raise ValueError(f"the shape of {key} does not agree with its bytes")
            if 8 + length + end > size:
                raise ValueError(f"it is truncated, and ends before {key} does")
            read = functools.partial(
                _read_box, path, 8 + length + begin, shape, staging.view(dtype)
            )
            found[key] = Stored(shape, dtype, read)
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise LayoutError(f"{path} cannot be read as safetensors: {error}") from None
    return found


def open_checkpoint(path: Path) -> dict[str, Stored]:
    """`path` is a safetensors file, an index of such files, or a folder that has either."""
    if path.is_dir():
        found = [path / name for name in (SINGLE, INDEX) if (path / name).exists()]
        if not found:
            raise LayoutError(f"the folder {path} has neither {SINGLE} nor {INDEX}")
        path = found[0]
    files = [path]
    if path.suffix == ".json" and path.is_file():
        try:
            names = json.loads(path.read_bytes())["weight_map"].values()
            files = sorted({path.parent / name for name in names})
        except (ValueError, KeyError, TypeError, AttributeError):
            raise LayoutError(f"{path} is no index of safetensors files") from None
    if absent := [each for each in files if not each.is_file()]:
        raise LayoutError(f"the checkpoint's file {absent[0]} does not exist")
    # One buffer for all, since many short-lived ones would leave gaps between the weights.
    staging = torch.empty(_STAGING_BYTES, dtype=torch.uint8, device="cpu")
    return {key: stored for file in files for key, stored in _open_file(file, staging).items()}
