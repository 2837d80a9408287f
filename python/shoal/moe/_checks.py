"""Checks what the library cannot see in a flat buffer: types of objects, and shapes."""

import operator
from typing import Any, NoReturn

import torch
from torch import Size, Tensor

from shoal import _operators
from shoal.moe._routing import Placement

_ROW_TYPES = torch.bfloat16, torch.float16, torch.float32
_ID_TYPES = torch.int64, torch.int32
_FORMATS = {"int8": torch.int8, "fp8": torch.float8_e4m3fn}


def check_tensor(call: str, role: str, tensor: Any) -> None:
    _operators.check_tensor(call, role, tensor)
    if tensor.is_meta:
        raise ValueError(f"{call}: {role} is on the meta device, and so has no values.")


def _refuse_shape(call: str, role: str, tensor: Tensor, *needed: object) -> NoReturn:
    words = ", ".join(map(str, needed))
    raise ValueError(f"{call}: {role} has shape {tuple(tensor.shape)}, but needs ({words}).")


def _check_floats(call: str, role: str, tensor: Any, shape: tuple[int, ...]) -> None:
    check_tensor(call, role, tensor)
    if not tensor.is_floating_point():
        raise ValueError(f"{call}: {role} is {tensor.dtype}, not of a floating-point type.")
    if tensor.shape != shape:
        _refuse_shape(call, role, tensor, *shape)


def _check_rows(call: str, role: str, rows: Any, leading: tuple[int, ...]) -> None:
    check_tensor(call, role, rows)
    if rows.dtype not in _ROW_TYPES:
        raise ValueError(f"{call}: {role} is {rows.dtype}, not float16, bfloat16 or float32.")
    if not (shape := rows.shape) or shape[:-1] != leading:
        _refuse_shape(call, role, rows, *leading, "hidden")


def _check_out(call: str, out: Any, dtype: torch.dtype) -> None:
    check_tensor(call, "out", out)
    if out.dtype != dtype:
        raise ValueError(f"{call}: out is {out.dtype}, but the result is {dtype}.")
    if out.requires_grad and torch.is_grad_enabled():
        raise ValueError(f"{call}: out requires a gradient, so it cannot be overwritten.")
    if out.is_inference() and not torch.is_inference_mode_enabled():
        raise ValueError(f"{call}: out is from inference mode, so it cannot be overwritten.")
    if out.numel() and any(
        size > 1 and not step for size, step in zip(out.shape, out.stride(), strict=True)
    ):
        raise ValueError(f"{call}: out is expanded: its elements share memory.")


def placement_of(
    call: str, num_experts: Any, shared_ranks: Any, shared_experts: Any = 1
) -> Placement:
    try:
        placement = (
            operator.index(num_experts),
            operator.index(shared_ranks),
            operator.index(shared_experts),
        )
    except TypeError:
        placement = -1, -1, -1
    # A negative number has the high bits too.
    if (placement[0] | placement[1] | placement[2]) >> 31:
        raise ValueError(
            f"{call}: num_experts, shared_ranks and shared_experts are {num_experts!r}, "
            f"{shared_ranks!r} and {shared_experts!r}, but must be counts."
        )
    if placement[2] > 1 and not placement[1]:
        raise ValueError(f"{call}: shared_experts is {shared_experts}, but shared_ranks is 0.")
    return placement


def check_choices(call: str, ids: Any, mask: Any) -> Size:
    """Returns the ids' shape."""
    check_tensor(call, "expert_ids", ids)
    if ids.dtype not in _ID_TYPES:
        raise ValueError(f"{call}: expert_ids is {ids.dtype}, not int32 or int64.")
    if not (shape := ids.shape):
        _refuse_shape(call, "expert_ids", ids, "...", "top_k")
    if mask is not None:
        check_tensor(call, "mask", mask)
        if mask.dtype != torch.bool or mask.shape not in (shape, shape[:-1]):
            raise ValueError(
                f"{call}: mask is {mask.dtype} of shape {tuple(mask.shape)}, "
                f"but needs bool of {tuple(shape[:-1])} or {tuple(shape)}."
            )
    return shape


def check_dispatch(
    x: Any, ids: Size, placement: Placement, quantize: Any, smoothing: Any, out: Any
) -> torch.dtype:
    """Returns the rows' type."""
    _check_rows("dispatch", "x", x, ids[:-1])
    if quantize is None:
        dtype = x.dtype
        if smoothing is not None:
            raise ValueError("dispatch: smoothing needs quantize.")
    else:
        if (dtype := _FORMATS.get(quantize)) is None:
            raise ValueError(f'dispatch: quantize is {quantize!r}, not "int8" or "fp8".')
        if x.requires_grad and torch.is_grad_enabled():
            raise ValueError("dispatch: quantised rows have no gradient. Detach x.")
        if smoothing is not None:
            count, shared_ranks, shared = placement
            shape = count + (shared if shared_ranks else 0), x.size(-1)
            _check_floats("dispatch", "smoothing", smoothing, shape)
    if out is not None:
        _check_out("dispatch", out, dtype)
        if out.shape[1:] != x.shape[-1:]:
            _refuse_shape("dispatch", "out", out, "rows", x.size(-1))
    return dtype


def check_combine(
    rows: Any, num_rows: int, ids: Size, weights: Any, addend: Any, out: Any
) -> tuple[int, ...]:
    """Returns the result's shape."""
    _check_rows("combine", "expert_rows", rows, (num_rows,))
    shape = (*ids[:-1], rows.shape[1])
    if weights is not None:
        _check_floats("combine", "weights", weights, ids)
    if addend is not None:
        _check_floats("combine", "addend", addend, shape)
    if out is not None:
        _check_out("combine", out, rows.dtype)
        if out.shape != shape:
            _refuse_shape("combine", "out", out, *shape)
    return shape
