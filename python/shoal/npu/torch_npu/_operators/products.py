"""The matrix products: three that are `shoal.fused`'s, and one of int8 on a single device.

`comm_turn` and `comm_mode` choose how the chip moves the data, so they change nothing here.
"""

import re
from typing import Any

import torch
from torch import Tensor

from torch_npu._operators.checks import FLOATS, HALVES, Checker, enforces_chip
from torch_npu._operators.library import operator

# A sum of this many products of two int8 values is exact in float32.
_EXACT_TERMS = 1024


def _check_factors(check: Checker, x1: Tensor, x2: Tensor, *x1_dimensions: int) -> None:
    check.dtype("x1", x1, *(HALVES if enforces_chip() else FLOATS), torch.int8)
    check.dimensions("x1", x1, *x1_dimensions)
    check.dimensions("x2", x2, 2)


def _group_of(check: Checker, hcom: str, world_size: int) -> Any:
    group = check.group("hcom", hcom)
    if world_size != group.size():
        raise check.refusal(f"world_size is {world_size}, but the group has {group.size()} ranks")
    return group


def _signed(scale: Tensor | None) -> Tensor | None:
    return scale.view(torch.int64) if scale is not None and scale.dtype == torch.uint64 else scale


def _fused(check: Checker, name: str, roles: dict[str, str], *given: Any, **named: Any) -> Tensor:
    """Calls `shoal.fused`. `roles` has the caller's name for each argument that an error cites."""
    # Not at the top: that module imports torch, whose import may be what loads this one.
    from shoal import fused

    try:
        return getattr(fused, name)(*given, **named)
    except ValueError as error:
        roles = {name: check.name, "the input": "x1", "input": "x1", "other": "x2"} | roles
        pattern = rf"\b({'|'.join(roles)})\b"
        raise RuntimeError(re.sub(pattern, lambda word: roles[word[0]], str(error))) from None


def _scaled_by_row_and_column(
    check: Checker,
    name: str,
    x1_scale: Tensor | None,
    x2_scale: Tensor | None,
    *given: Any,
    **named: Any,
) -> Tensor:
    roles = {"row_scale": "x1_scale", "column_scale": "x2_scale", "out_dtype": "output_dtype"}
    return _fused(
        check, name, roles, *given, row_scale=x1_scale, column_scale=_signed(x2_scale), **named
    )


def _dequantized_by_groups(
    check: Checker, x2: Tensor, scale: Tensor | None, offset: Tensor | None, group_size: int
) -> Tensor:
    """Each run of `group_size` rows has its own row of `scale` and of `offset`."""
    if group_size < 0 or scale is None or x2.dtype != torch.int8:
        raise check.refusal("antiquant_group_size needs a count, an int8 x2 and an antiquant_scale")
    shape = -(-x2.size(0) // group_size), x2.size(1)
    check.shape("antiquant_scale", scale, shape)
    check.shape("antiquant_offset", offset, shape)
    groups = torch.arange(x2.size(0), device=x2.device) // group_size
    return (x2.float() if offset is None else x2.float() + offset[groups]) * scale[groups]


@operator
def npu_mm_all_reduce_base(
    x1: Tensor,
    x2: Tensor,
    hcom: str,
    *,
    reduce_op: str = "sum",
    bias: Tensor | None = None,
    antiquant_scale: Tensor | None = None,
    antiquant_offset: Tensor | None = None,
    x3: Tensor | None = None,
    dequant_scale: Tensor | None = None,
    pertoken_scale: Tensor | None = None,
    comm_quant_scale_1: Tensor | None = None,
    comm_quant_scale_2: Tensor | None = None,
    antiquant_group_size: int = 0,
    comm_turn: int = 0,
    comm_mode: str | None = None,
) -> Tensor:
    """The sum of every rank's `x1 @ x2 + bias + x3`."""
    check = Checker("npu_mm_all_reduce_base")
    check.on_one_npu(
        {"x1": x1, "x2": x2},
        bias=bias,
        antiquant_scale=antiquant_scale,
        antiquant_offset=antiquant_offset,
        x3=x3,
        dequant_scale=dequant_scale,
        pertoken_scale=pertoken_scale,
    )
    check.absent(comm_quant_scale_1=comm_quant_scale_1, comm_quant_scale_2=comm_quant_scale_2)
    check.one_of("reduce_op", reduce_op, "sum")
    _check_factors(check, x1, x2, 2, 3)
    dtype = None
    if x1.dtype == torch.int8:
        if dequant_scale is None:
            raise check.refusal("x1 is int8, so it needs a dequant_scale")
        dtype = torch.bfloat16 if dequant_scale.dtype == torch.bfloat16 else torch.float16
    if antiquant_group_size:
        check.dtype("x1", x1, *FLOATS)
        scales = antiquant_scale, antiquant_offset
        x2 = _dequantized_by_groups(check, x2, *scales, antiquant_group_size).to(x1.dtype)
        antiquant_scale = antiquant_offset = None
    return _fused(
        check,
        "matmul_all_reduce",
        {"addend": "x3", "row_scale": "pertoken_scale", "column_scale": "dequant_scale"},
        x1,
        x2,
        bias,
        addend=x3,
        row_scale=pertoken_scale,
        column_scale=_signed(dequant_scale),
        antiquant_scale=antiquant_scale,
        antiquant_offset=antiquant_offset,
        out_dtype=dtype,
        group=check.group("hcom", hcom),
    )


@operator
def npu_all_gather_base_mm(
    x1: Tensor,
    x2: Tensor,
    hcom: str,
    world_size: int,
    *,
    bias: Tensor | None = None,
    x1_scale: Tensor | None = None,
    x2_scale: Tensor | None = None,
    gather_index: int = 0,
    gather_output: bool = True,
    comm_turn: int = 0,
    output_dtype: torch.dtype | None = None,
    comm_mode: str | None = None,
) -> tuple[Tensor, Tensor]:
    """`all_gather(x1) @ x2 + bias`, and the all-gather, which is empty without `gather_output`."""
    check = Checker("npu_all_gather_base_mm")
    check.on_one_npu({"x1": x1, "x2": x2}, bias=bias, x1_scale=x1_scale, x2_scale=x2_scale)
    check.one_of("gather_index", gather_index, 0)
    _check_factors(check, x1, x2, 2)
    group = _group_of(check, hcom, world_size)
    gathered = x1.new_empty((world_size * x1.size(0), x1.size(1)) if gather_output else (0,))
    product = _scaled_by_row_and_column(
        check,
        "all_gather_matmul",
        x1_scale,
        x2_scale,
        x1,
        x2,
        bias,
        out_dtype=output_dtype,
        group=group,
        gather_out=gathered if gather_output else None,
    )
    return product, gathered


@operator
def npu_mm_reduce_scatter_base(
    x1: Tensor,
    x2: Tensor,
    hcom: str,
    world_size: int,
    *,
    reduce_op: str = "sum",
    bias: Tensor | None = None,
    x1_scale: Tensor | None = None,
    x2_scale: Tensor | None = None,
    comm_turn: int = 0,
    output_dtype: torch.dtype | None = None,
    comm_mode: str | None = None,
) -> Tensor:
    """This rank's rows of the sum of every rank's `x1 @ x2 + bias`."""
    check = Checker("npu_mm_reduce_scatter_base")
    check.on_one_npu({"x1": x1, "x2": x2}, bias=bias, x1_scale=x1_scale, x2_scale=x2_scale)
    check.one_of("reduce_op", reduce_op, "sum")
    _check_factors(check, x1, x2, 2)
    group = _group_of(check, hcom, world_size)
    return _scaled_by_row_and_column(
        check,
        "matmul_reduce_scatter",
        x1_scale,
        x2_scale,
        x1,
        x2,
        bias,
        out_dtype=output_dtype,
        group=group,
    )


def _exact_product(x1: Tensor, x2: Tensor) -> Tensor:
    """In int32. PyTorch's own product of integers is many times slower than that of floats."""
    pairs = zip(x1.split(_EXACT_TERMS, -1), x2.split(_EXACT_TERMS, -2), strict=True)
    with torch.autocast("npu", enabled=False):
        return sum((left.float() @ right.float()).int() for left, right in pairs)


@operator
def npu_quant_matmul(
    x1: Tensor,
    x2: Tensor,
    scale: Tensor,
    *,
    offset: Tensor | None = None,
    pertoken_scale: Tensor | None = None,
    bias: Tensor | None = None,
    output_dtype: torch.dtype | None = None,
) -> Tensor:
    """`(x1 @ x2 + bias) * pertoken_scale * scale` of int8 matrices, or of batches of them."""
    check = Checker("npu_quant_matmul")
    check.on_one_npu({"x1": x1, "x2": x2, "scale": scale}, pertoken_scale=pertoken_scale, bias=bias)
    check.absent(offset=offset)
    for role, factor in (("x1", x1), ("x2", x2)):
        check.dtype(role, factor, torch.int8)
        check.dimensions(role, factor, 2, 3, 4, 5, 6)
    rows, columns = tuple(x1.shape[:-1]), x2.size(-1)
    check.shape("x2", x2, (*x2.shape[:-2], x1.size(-1), columns))
    check.dtype("scale", scale, *FLOATS, torch.int64, torch.uint64)
    check.shape("scale", scale, (columns,), (1, columns), (1,), ())
    check.dtype("pertoken_scale", pertoken_scale, torch.float32)
    check.shape("pertoken_scale", pertoken_scale, rows[-1:], rows, (*rows, 1), (1,))
    check.dtype("bias", bias, torch.int32, *FLOATS)
    check.one_of("output_dtype", output_dtype, None, *FLOATS)

    total = _exact_product(x1, x2)
    if bias is not None:
        check.broadcasts("bias", bias, total.shape)
        total = total + (bias.float() if bias.is_floating_point() else bias)
    if not scale.is_floating_point():
        scale = scale.view(torch.int64).int().view(torch.float32)
    total = total.float() * scale
    if pertoken_scale is not None:
        is_column = pertoken_scale.dim() == x1.dim()
        total = total * (pertoken_scale if is_column else pertoken_scale[..., None])
    return total.to(output_dtype or torch.bfloat16)
