"""Computes the strides that torch would give a whole result, which decide between view and copy.

The local tensors cannot decide that: a short shard may be contiguous where the whole is not.
"""

import functools
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from shoal._tensor.spec import Spec

RESHAPES = {"reshape", "view", "flatten", "unflatten", "squeeze", "unsqueeze"}
_POINTWISE = {"pointwise", "add", "sub", "mul", "div", "neg"}


def of_output(
    rule: str, arguments: dict[str, Any], sources: list[Spec], output: Spec, ranges: list[Any]
) -> Spec | None:
    """Returns `output` with its strides, or None for a reshape that must copy."""
    source = sources[0]
    if rule == "permute":
        return output.strided_like(source.meta.permute(arguments["dims"]), source.is_slice)
    if rule == "expand":
        return output.strided_like(source.meta.expand(output.shape), source.is_slice)
    if rule in RESHAPES:
        try:
            return output.strided_like(source.meta.view(output.shape), source.is_slice)
        except RuntimeError:
            return None
    if rule in ("select", "unbind"):
        strides = list(source.meta.stride())
        del strides[arguments["dim"]]
        return output.with_strides(strides, is_slice=True)
    if ranges and rule != "cat":
        (dim, _, _, step), strides = ranges[0], list(source.meta.stride())
        strides[dim] *= step
        return output.with_strides(strides, is_slice=True)
    if all(each.strides is None for each in sources):
        return output
    if rule in _POINTWISE:
        return output.with_strides(_of_pointwise([each.meta for each in sources], output.shape))
    if rule in ("to", "sort", "argsort"):
        return output.strided_like(source.dense.meta)
    return output


def _of_pointwise(operands: list[Tensor], shape: Sequence[int]) -> list[int]:
    """The first operand that tells two dimensions apart decides their order."""
    spread = [each.expand(shape).stride() for each in operands]

    def compare(first: int, second: int) -> int:
        for strides in spread:
            if strides[first] and strides[second] and strides[first] != strides[second]:
                return int(strides[first] - strides[second])
        return 0

    long = [dim for dim in reversed(range(len(shape))) if shape[dim] > 1]
    found, stride = [1] * len(shape), 1
    for dim in sorted(long, key=functools.cmp_to_key(compare)):
        found[dim], stride = stride, stride * shape[dim]
    return found
