"""A `unittest.TestCase` that compares tensors and arrays."""

import unittest
from collections.abc import Iterator, Mapping, Sequence
from numbers import Number
from typing import Any

import numpy as np
import torch
from torch import Tensor

__all__ = ["TestCase", "run_tests"]


def run_tests() -> None:
    """Runs the tests of the main module, and exits with their status."""
    unittest.main()


def _is_sequence(value: object) -> bool:
    return isinstance(value, Sequence) and not isinstance(value, str | bytes)


def _has_items(value: Any) -> bool:
    return _is_sequence(value) or (isinstance(value, Tensor | np.ndarray) and value.ndim > 0)


def _is_numeric(value: Any) -> bool:
    """Whether a tensor can hold it."""
    if isinstance(value, Number | np.ndarray | np.generic):
        return np.asarray(value).dtype.kind in "biufc"
    return isinstance(value, Tensor)


def _tensor(value: Any) -> Tensor:
    if not isinstance(value, Tensor):
        return torch.from_numpy(np.array(value))
    value = value.detach()
    # A DTensor's own operators would compare only this rank's part.
    value = value.full_tensor() if hasattr(value, "full_tensor") else value
    return value.cpu().to_dense()


def _is_integer(tensor: Tensor) -> bool:
    return not (tensor.is_floating_point() or tensor.is_complex())


def _widened(tensor: Tensor) -> Tensor:
    return tensor.to(torch.complex128 if tensor.is_complex() else torch.float64)


def _distance(x: Tensor, y: Tensor) -> Tensor:
    """|x - y| in float64. It is 0 between two NaNs, and infinite between one and a number."""
    wide_x, wide_y = _widened(x), _widened(y)
    distance = (wide_x - wide_y).abs().nan_to_num(torch.inf, torch.inf)
    if _is_integer(x) and _is_integer(y):
        # float64 cannot tell large neighbours apart.
        return distance.maximum((x.long() - y.long()).double().abs())
    return distance.masked_fill((wide_x == wide_y) | (wide_x.isnan() & wide_y.isnan()), 0)


def _worst(x: Tensor, y: Tensor, distance: Tensor) -> str:
    index = tuple(int(each) for each in torch.unravel_index(distance.argmax(), distance.shape))
    return f"{x[index].item()} != {y[index].item()} at {list(index)}"


class TestCase(unittest.TestCase):
    precision = 1e-5

    def _fail(self, reason: str, message: object) -> None:
        self.fail(f"{reason} : {message}" if message else reason)

    def _leaves(self, x: Any, y: Any, message: object) -> Iterator[tuple[Any, Any]]:
        """Pairs up the contents of two nested containers, which must have the same structure."""
        if isinstance(x, Mapping) and isinstance(y, Mapping):
            if x.keys() != y.keys():
                self._fail(f"the keys differ: {list(x)} != {list(y)}", message)
            pairs = [(x[key], y[key]) for key in x]
        elif (_is_sequence(x) or _is_sequence(y)) and _has_items(x) and _has_items(y):
            if len(x) != len(y):
                self._fail(f"the lengths differ: {len(x)} != {len(y)}", message)
            pairs = list(zip(x, y, strict=True))
        else:
            yield x, y
            return
        for pair in pairs:
            yield from self._leaves(*pair, message)

    def _tensors(self, x: Any, y: Any, message: object) -> Iterator[tuple[Tensor, Tensor]]:
        """Yields the pairs of numeric leaves, which must agree in shape. The rest must be equal."""
        for left, right in self._leaves(x, y, message):
            if not (_is_numeric(left) and _is_numeric(right)):
                if _is_numeric(left) or _is_numeric(right) or not np.all(left == right):
                    self._fail(f"{left!r} != {right!r}", message)
                continue
            has_number = isinstance(left, Number) or isinstance(right, Number)
            left, right = _tensor(left), _tensor(right)
            if has_number and left.numel() == right.numel():
                left, right = left.reshape(()), right.reshape(())
            if left.shape != right.shape:
                self._fail(f"the shapes differ: {list(left.shape)} != {list(right.shape)}", message)
            yield left, right

    def assertEqual(  # type: ignore[override]
        self, x: Any, y: Any, prec: Any = None, message: Any = "", *, msg: Any = None
    ) -> None:
        """No two elements may be more than `prec` apart. Their types and devices may differ."""
        if isinstance(prec, str):
            prec, message = None, prec
        prec, message = self.precision if prec is None else prec, msg or message
        for left, right in self._tensors(x, y, message):
            if ((distance := _distance(left, right)) > prec).any():
                self._fail(f"{_worst(left, right, distance)}, by more than {prec}", message)

    def assertNotEqual(  # type: ignore[override]
        self, x: Any, y: Any, prec: Any = None, message: Any = "", *, msg: Any = None
    ) -> None:
        try:
            self.assertEqual(x, y, prec)
        except self.failureException:
            return
        self._fail(f"{x!r} == {y!r}", prec if isinstance(prec, str) else msg or message)

    def assertRtolEqual(
        self, x: Any, y: Any, prec: float = 1e-4, prec16: float = 1e-3, message: Any = ""
    ) -> None:
        """At most a fraction `prec` of the elements may be more than `prec` apart, both absolutely
        and relatively. 16-bit floats use `prec16`. Shapes and types must be equal.
        """
        for left, right in self._tensors(x, y, message):
            if left.dtype != right.dtype:
                self._fail(f"the types differ: {left.dtype} != {right.dtype}", message)
            bound = prec16 if left.dtype in (torch.float16, torch.bfloat16) else prec
            distance = _distance(left, right)
            size = _widened(left).abs().maximum(_widened(right).abs()).nan_to_num(0, 0)
            misses = int((distance > bound * size.clamp(min=1)).sum())
            if misses > bound * left.numel():
                reason = f"{misses} of {left.numel()} elements differ by more than {bound}"
                self._fail(f"{reason}: {_worst(left, right, distance)}", message)
