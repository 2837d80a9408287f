"""Collectives fused with arithmetic, on torch tensors and a process group of the backend "shoal".

Each call blocks, and all ranks of the group make it. Ranks' parts are joined or cut along
dimension 0. All have gradients, and compile.
"""

from typing import Any

import torch.distributed as dist
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from shoal._fusions import SHAPES, Checker
from shoal._operators import check_tensor, operators, place_in
from shoal.pytorch import _adapter

__all__ = [
    "all_gather_add",
    "all_gather_matmul",
    "all_reduce_add_rms_norm",
    "matmul_all_reduce",
    "matmul_reduce_scatter",
]

_OPTIONAL = {"bias", "out", "gather_out", "sum_out"}


def _unless_compiling(group: Any) -> Any:
    """The group or the default one, or None if the call is being traced."""
    return None if is_dynamo_compiling() else dist.group.WORLD if group is None else group


def _call(name: str, group: Any, given: dict[str, Any], **outs: Tensor | None) -> list[Any]:
    """Returns each result. That of `gather_out` may be None, unless the caller gave it."""
    input, arguments = given["input"], tuple(given.values())
    tensors = {
        role: each
        for role, each in (*given.items(), *outs.items())
        if role != "eps" and (each is not None or role not in _OPTIONAL)
    }
    chosen = _unless_compiling(group)
    backend = None if chosen is None else _adapter().direct_backend([*tensors.values()], chosen)
    if not backend:
        for role, each in tensors.items():
            check_tensor(name, role, each)
        place = place_in(name, group)
        first, *second = outs.values()
        if first is not None and second and second[0] is first:
            raise ValueError(f"{name}: the two outputs overlap.")
    call = Checker(name, input, backend.size() if backend else place[-1])
    results = []
    for (role, out), shape in zip(outs.items(), SHAPES[name](call, *arguments[1:]), strict=True):
        call.check(role, out, shape)
        needs_memory = backend and out is None and role != "gather_out"
        results.append(input.new_empty(shape) if needs_memory else out)

    if backend:
        getattr(backend, name)(*arguments, *(*results, None)[:2])
        return results
    values = getattr(operators, name)(*arguments, *place)
    pairs = zip(results, values if len(outs) > 1 else [values], strict=True)
    return [value if out is None else out.copy_(value) for out, value in pairs]


def all_gather_add(
    input: Tensor,
    other: Tensor,
    *,
    group: dist.ProcessGroup | None = None,
    out: Tensor | None = None,
    gather_out: Tensor | None = None,
) -> Tensor:
    """`all_gather(input) + other`. `gather_out` gets the all-gather, and `out` may be `other`."""
    given = {"input": input, "other": other}
    return _call("all_gather_add", group, given, out=out, gather_out=gather_out)[0]


def all_reduce_add_rms_norm(
    input: Tensor,
    residual: Tensor,
    weight: Tensor,
    eps: float = 1e-6,
    *,
    group: dist.ProcessGroup | None = None,
    out: Tensor | None = None,
    sum_out: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """`rms_norm(s) * weight` over the last dimension, and `s = all_reduce(input) + residual`.

    `out` and `sum_out` may each be `input` or `residual`.
    """
    if eps is None:
        raise TypeError("all_reduce_add_rms_norm: eps is None, not a number.")
    if (chosen := _unless_compiling(group)) is not None:
        try_norm = _adapter().ProcessGroupShoal.try_norm
        if results := try_norm(input, residual, weight, float(eps), out, sum_out, chosen):
            return results  # type: ignore[no-any-return]
    given = {"input": input, "residual": residual, "weight": weight, "eps": float(eps)}
    normed, total = _call("all_reduce_add_rms_norm", group, given, out=out, sum_out=sum_out)
    return normed, total


def all_gather_matmul(
    input: Tensor,
    other: Tensor,
    bias: Tensor | None = None,
    *,
    group: dist.ProcessGroup | None = None,
    out: Tensor | None = None,
    gather_out: Tensor | None = None,
) -> Tensor:
    """`all_gather(input) @ other + bias`. `gather_out` gets the all-gather."""
    given = {"input": input, "other": other, "bias": bias}
    return _call("all_gather_matmul", group, given, out=out, gather_out=gather_out)[0]


def matmul_reduce_scatter(
    input: Tensor,
    other: Tensor,
    bias: Tensor | None = None,
    *,
    group: dist.ProcessGroup | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """This rank's part of the sum of every rank's `input @ other + bias`."""
    given = {"input": input, "other": other, "bias": bias}
    return _call("matmul_reduce_scatter", group, given, out=out)[0]


def matmul_all_reduce(
    input: Tensor,
    other: Tensor,
    bias: Tensor | None = None,
    *,
    group: dist.ProcessGroup | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """The sum of every rank's `input @ other + bias`."""
    given = {"input": input, "other": other, "bias": bias}
    return _call("matmul_all_reduce", group, given, out=out)[0]
