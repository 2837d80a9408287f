"""Collectives fused with arithmetic, on torch tensors and a process group of the backend "shoal".

Each call blocks, and all ranks of the group make it. Ranks' parts are joined or cut along
dimension 0. All have gradients, and compile.

The types of `input` and `other` choose the form of a product:

    one float type  input @ other + bias + addend
    other is int8   input @ ((other + antiquant_offset) * antiquant_scale) + bias + addend
    both are int8   (input @ other + bias) * row_scale * column_scale + addend

`row_scale` has a value for each row of `input`, and the other scales and the offset one for each
column. Each may also be a single value. The result of two int8 matrices has the type `out_dtype`,
or else that of `out`, or else bfloat16. Scales, offsets and that form's bias have no gradient.
"""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from shoal._fusions import RESULTS, Checker, Product, run
from shoal._operators import check_tensor, operators, place_in
from shoal.pytorch import _adapter

__all__ = [
    "all_gather_add",
    "all_gather_matmul",
    "all_reduce_add_rms_norm",
    "matmul_all_reduce",
    "matmul_reduce_scatter",
]

_OPTIONAL = {*Product._fields[1:], "out", "gather_out", "sum_out"}


def _unless_compiling(group: Any) -> Any:
    """The group or the default one, or None if the call is being traced."""
    return None if is_dynamo_compiling() else dist.group.WORLD if group is None else group


def _call(name: str, group: Any, given: dict[str, Any], **outs: Tensor | None) -> list[Any]:
    """Returns each result. That of `gather_out` may be None, unless the caller gave it."""
    input, arguments = given["input"], tuple(given.values())
    tensors = {
        role: each
        for role, each in (*given.items(), *outs.items())
        if role not in ("eps", "out_dtype") and (each is not None or role not in _OPTIONAL)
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
    described = RESULTS[name](call, *arguments[1:])
    for (role, out), (shape, dtype) in zip(outs.items(), described, strict=True):
        call.check(role, out, shape, dtype)
        needs_memory = backend and out is None and role != "gather_out"
        results.append(input.new_empty(shape, dtype=dtype) if needs_memory else out)

    if backend:
        run(backend, name, arguments, results)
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


def _multiply(
    name: str,
    input: Tensor,
    other: Tensor,
    bias: Tensor | None,
    extras: tuple[Tensor | None, ...],
    dtype: torch.dtype | None,
    group: Any,
    **outs: Tensor | None,
) -> Tensor:
    chosen = _unless_compiling(group)
    if chosen is not None and all(each is None for each in (*extras, dtype, *outs.values())):
        attempt = getattr(_adapter().ProcessGroupShoal, f"try_{name}")
        if (result := attempt(input, other, bias, chosen)) is not None:
            return result
    if dtype is None:
        check_tensor(name, "input", input)
        of_int8 = outs["out"].dtype if isinstance(outs["out"], Tensor) else torch.bfloat16
        dtype = of_int8 if input.dtype == torch.int8 else input.dtype
    values = input, other, bias, *extras, dtype
    given = dict(zip(("input", *Product._fields), values, strict=True))
    return _call(name, group, given, **outs)[0]


def all_gather_matmul(
    input: Tensor,
    other: Tensor,
    bias: Tensor | None = None,
    *,
    addend: Tensor | None = None,
    row_scale: Tensor | None = None,
    column_scale: Tensor | None = None,
    antiquant_scale: Tensor | None = None,
    antiquant_offset: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    group: dist.ProcessGroup | None = None,
    out: Tensor | None = None,
    gather_out: Tensor | None = None,
) -> Tensor:
    """`all_gather(input) @ other + bias`. `gather_out` gets the all-gather.

    `row_scale` is for this rank's rows, and is gathered with them. `addend` is for all rows.
    """
    extras = addend, row_scale, column_scale, antiquant_scale, antiquant_offset
    return _multiply(
        "all_gather_matmul",
        input,
        other,
        bias,
        extras,
        out_dtype,
        group,
        out=out,
        gather_out=gather_out,
    )


def matmul_reduce_scatter(
    input: Tensor,
    other: Tensor,
    bias: Tensor | None = None,
    *,
    addend: Tensor | None = None,
    row_scale: Tensor | None = None,
    column_scale: Tensor | None = None,
    antiquant_scale: Tensor | None = None,
    antiquant_offset: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    group: dist.ProcessGroup | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """This rank's part of the sum of every rank's `input @ other + bias`."""
    extras = addend, row_scale, column_scale, antiquant_scale, antiquant_offset
    return _multiply("matmul_reduce_scatter", input, other, bias, extras, out_dtype, group, out=out)


def matmul_all_reduce(
    input: Tensor,
    other: Tensor,
    bias: Tensor | None = None,
    *,
    addend: Tensor | None = None,
    row_scale: Tensor | None = None,
    column_scale: Tensor | None = None,
    antiquant_scale: Tensor | None = None,
    antiquant_offset: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    group: dist.ProcessGroup | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """The sum of every rank's `input @ other + bias`."""
    extras = addend, row_scale, column_scale, antiquant_scale, antiquant_offset
    return _multiply("matmul_all_reduce", input, other, bias, extras, out_dtype, group, out=out)
