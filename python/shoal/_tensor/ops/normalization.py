"""Handlers that need a few statistics of each whole row: norms, softmax and cross-entropy."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from shoal import _core
from shoal._tensor.dispatch import Function, handles
from shoal._tensor.ops.reductions import widened
from shoal._tensor.ops.views import sizes_of
from shoal._tensor.planning import (
    LocalPlan,
    Merge,
    memory,
    padded,
    plan_reading,
    prepare,
    suits_kernels,
)
from shoal._tensor.spec import check_indices, local_indices
from shoal._tensor.tensor import DistTensor, wrap

_TARGET = "a target of cross_entropy"


def _prepare_norm(
    rule: str, normalized_shape: Any, *tensors: Tensor | None
) -> tuple[LocalPlan, list[Any]]:
    shape = sizes_of([normalized_shape] if isinstance(normalized_shape, int) else normalized_shape)
    call, parts = prepare(rule, [x for x in tensors if x is not None], normalized_shape=shape)
    supply = iter(parts)
    return call, [shape] + [None if each is None else next(supply) for each in tensors]


def _affine(normal: Tensor, weight: Tensor | None, bias: Tensor | None = None) -> Tensor:
    scaled = normal if weight is None else normal * weight
    return scaled if bias is None else scaled + bias


def _moments(merge: Merge, wide: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    """Each whole row's mean and 1/sqrt(variance + eps), in float64."""
    # Deviations from a rough mean lose nothing where the mean is large and the variance small.
    count = max(merge.lengths[merge.position], 1)
    rough = (wide.sum(merge.dims, True, dtype=torch.float64) / count).to(wide.dtype)
    deviations = wide - rough
    rest = deviations.sum(merge.dims, True).double() / count
    squares = deviations.square().sum(merge.dims, True).double() - count * rest.square()
    means, squares = merge.all_gather(torch.stack([rough + rest, squares])).unbind(1)
    counts = means.new_tensor(merge.lengths).view(-1, *[1] * wide.ndim)
    mean = (counts * means).sum(0) / merge.length
    variance = (squares + counts * (means - mean).square()).sum(0) / merge.length
    return mean, (variance.clamp(min=0) + eps).rsqrt()


def _normal(wide: Tensor, mean: Tensor, scale: Tensor) -> Tensor:
    rough = mean.to(wide.dtype)
    return (wide - rough).sub_((mean - rough).to(wide.dtype)).mul_(scale.to(wide.dtype))


def _differentiable_normal(
    merge: Merge, wide: Tensor, mean: Tensor, eps: float
) -> tuple[Tensor, Tensor]:
    """The normalised rows, and their scales. `mean` is only a constant to measure from."""
    deviations = wide - mean.to(wide.dtype)
    sums = (each.sum(merge.dims, True) for each in (deviations, deviations.square()))
    rest, squares = (each.sum(0) / merge.length for each in merge.gather(*sums, varying=True))
    scale = (squares - rest.square() + eps).rsqrt()
    return (deviations - rest.to(wide.dtype)) * scale.to(wide.dtype), scale


def _native_layer_norm(call: LocalPlan, eps: float, *parts: Tensor | None) -> tuple[Tensor, ...]:
    """Returns the result, and the two tensors that `_moments` would."""
    merge = call.merges[0]
    dense: list[Any] = [None if each is None else each.contiguous() for each in parts]
    local, weight, bias = map(memory, dense)
    summary = dense[0].new_empty(merge.summary_bytes, dtype=torch.uint8)
    _core.summarise_layer_norm(call.core, call.rank, local, memory(summary))
    gathered, out = merge.all_gather(summary), torch.empty_like(dense[0])
    rows = *out.shape[: merge.dims[0]], *[1] * len(merge.dims)
    moments = out.new_empty((*rows, 2), dtype=torch.float64)
    results = memory(out), memory(moments)
    _core.finish_layer_norm(
        call.core, call.rank, memory(gathered), local, weight, bias, eps, *results
    )
    return out, *moments.unbind(-1)


class _LayerNorm(torch.autograd.Function):  # type: ignore[misc]
    """Layer norm along sharded dimensions. Each pass all-gathers two numbers for each row."""

    @staticmethod
    def forward(ctx: Any, call: LocalPlan, eps: float, *parts: Any) -> Tensor:
        (local, weight, bias), ctx.merge, ctx.eps = parts, call.merges[0], eps
        if all(each is None or suits_kernels(each) for each in parts):
            out, mean, scale = _native_layer_norm(call, eps, *parts)
        else:
            mean, scale = _moments(ctx.merge, wide := widened(local), eps)
            out = _affine(_normal(wide, mean, scale), weight, bias).to(local.dtype)
        ctx.save_for_backward(local, weight, mean, scale)
        return out

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        (local, weight, mean, scale), merge = ctx.saved_tensors, ctx.merge
        gradient, wide = widened(gradient), widened(local)
        if torch.is_grad_enabled():
            # This gradient may be differentiated, and the saved moments would count as constants.
            normal, scale = _differentiable_normal(merge, wide, mean, ctx.eps)
        else:
            normal = _normal(wide, mean, scale)
        row_shape = local.shape[merge.dims[0] :]
        _, _, for_input, for_weight, for_bias = ctx.needs_input_grad
        found = [
            None,
            (gradient * normal).sum_to_size(row_shape) if for_weight else None,
            gradient.sum_to_size(row_shape) if for_bias else None,
        ]
        if for_input:
            slope = _affine(gradient, weight)
            sums = torch.stack([x.sum(merge.dims, True) for x in (slope, slope * normal)])
            shift, stretch = merge.gather_tensor(sums).sum(0) / merge.length
            centred, scale = (slope - shift).sub_(normal * stretch), scale.to(slope.dtype)
            found[0] = centred * scale if torch.is_grad_enabled() else centred.mul_(scale)
        return None, None, *found


@handles("layer_norm")
def _layer_norm(
    func: Function,
    input: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    cudnn_enable: bool = True,
) -> DistTensor:
    call, (shape, *parts) = _prepare_norm("layer_norm", normalized_shape, input, weight, bias)
    local, weight, bias = parts
    if not call.merge:
        return wrap(func(local, shape, weight, bias, eps), call.output)
    _require_floats("layer_norm", local)
    return wrap(_LayerNorm.apply(call, eps, *parts), call.output)


@handles("rms_norm")
def _rms_norm(
    func: Function,
    input: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None = None,
    eps: float | None = None,
) -> DistTensor:
    call, (shape, local, weight) = _prepare_norm("rms_norm", normalized_shape, input, weight)
    if not (merge := call.merge):
        return wrap(func(local, shape, weight, eps), call.output)
    _require_floats("rms_norm", local)
    wide = widened(local)
    (squares,) = merge.gather(wide.square().sum(merge.dims, True), varying=True)
    eps = torch.finfo(wide.dtype).eps if eps is None else eps
    scale = (squares.sum(0) / merge.length + eps).rsqrt().to(wide.dtype)
    return wrap(_affine(wide * scale, weight).to(local.dtype), call.output)


def _require_floats(op: str, local: Tensor) -> None:
    if not local.is_floating_point():
        raise TypeError(f"{op} along a sharded dimension takes real floats, not {local.dtype}")


def _finite(peak: Tensor) -> Tensor:
    return peak.masked_fill(peak.isinf(), 0)


def _exponentials(merge: Merge, wide: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Returns the maximum, exp(x - maximum) and its sum, for this rank's shard of each row."""
    peak = padded(wide.detach(), merge.dims, -math.inf).amax(merge.dims, True)
    powers = (wide - _finite(peak)).exp_()
    return peak, powers, powers.sum(merge.dims, True)


def _total(peaks: Tensor, sums: Tensor, peak: Tensor) -> Tensor:
    """The sum of exp(x - peak) over a whole row."""
    return (sums * (peaks.detach() - peak).exp()).sum(0)


@handles("softmax log_softmax")
def _softmax(
    func: Function, input: DistTensor, dim: int | None = None, dtype: Any = None, **_: Any
) -> DistTensor:
    if dim is None:
        dim = 0 if len(input.shape) in (0, 1, 3) else 1
    rule = "log_softmax" if "log" in func.__name__ else "softmax"
    call, (local,) = prepare(rule, [input if dtype is None else input.to(dtype)], dim=dim)
    if not (merge := call.merge):
        return wrap(func(local, dim), call.output)
    _require_floats(rule, local)
    wide = widened(local)
    own_peak, powers, own_sum = _exponentials(merge, wide)
    peaks, sums = merge.gather(own_peak, own_sum, varying=True)
    peak = peaks.detach().amax(0)
    total = _total(peaks, sums, peak)
    if rule == "softmax":
        result = powers * ((own_peak - peak).exp() / total).to(wide.dtype)
    else:
        result = wide - peak.to(wide.dtype) - total.log().to(wide.dtype)
    return wrap(result.to(local.dtype), call.output)


@handles("logsumexp")
def _logsumexp(func: Function, input: DistTensor, dim: Any, keepdim: bool = False) -> Any:
    if input.is_complex():
        return NotImplemented
    call, (local,) = prepare("logsumexp", [input], dim=sizes_of(dim), keepdim=keepdim)
    if not (merge := call.merge):
        return wrap(func(local, dim, keepdim), call.output)
    local = local if local.is_floating_point() else local.to(torch.get_default_dtype())
    own_peak, _, own_sum = _exponentials(merge, widened(local))
    peaks, sums = merge.gather(own_peak, own_sum, varying=False)
    peak = _finite(peaks.detach().amax(0))
    result = _total(peaks, sums, peak).log() + peak
    return wrap(result.to(local.dtype).reshape(call.output.local_shape), call.output)


def _merged_losses(
    merge: Merge, logits: Tensor, target: Tensor, weight: Tensor, smoothing: float
) -> Tensor:
    """Returns each row's loss in float64. `weight` is unsharded, and every target is valid."""
    (dim,), wide = merge.dims, widened(logits)
    own = local_indices(merge.spec, dim, target.unsqueeze(dim))
    picked = padded(wide, [dim], 0).gather(dim, own.clamp(min=0)).masked_fill(own < 0, 0)
    weighted = torch.zeros_like(picked)
    if smoothing:
        classes = merge.spec.to_global([dim], torch.arange(wide.shape[dim], device=wide.device))
        factors = weight[classes].view(-1, *[1] * (wide.ndim - dim - 1))
        weighted = (wide * factors).sum(dim, True, dtype=torch.float64)
    own_peak, _, own_sum = _exponentials(merge, wide)
    fields = merge.gather(own_peak, own_sum, picked, weighted, varying=False)
    peaks, sums, picked, weighted = (each.squeeze(dim + 1) for each in fields)
    peak = peaks.detach().amax(0)
    logarithm = _total(peaks, sums, peak).log()
    losses = (peak - picked.sum(0) + logarithm) * weight[target]
    if not smoothing:
        return losses
    spread = ((peak + logarithm) * weight.double().sum() - weighted.sum(0)) / merge.length
    return (1 - smoothing) * losses + smoothing * spread


def _against_probabilities(
    input: Tensor, target: Tensor, weight: Tensor | None, reduction: str, smoothing: float
) -> Tensor:
    dim = min(1, len(input.shape) - 1)
    terms = input.log_softmax(dim) * (target * (1 - smoothing) + smoothing / input.shape[dim])
    if weight is not None:
        terms = terms * weight.view(-1, *[1] * (len(input.shape) - dim - 1))
    losses = -terms.sum(dim)
    return losses if reduction == "none" else getattr(losses, reduction)()


@handles("cross_entropy")
def _cross_entropy(
    func: Function,
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    size_average: bool | None = None,
    ignore_index: int = -100,
    reduce: bool | None = None,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
) -> Any:
    usual = size_average is None and reduce is None and 0 <= label_smoothing <= 1
    if not usual or reduction not in ("none", "sum", "mean"):
        return NotImplemented
    if target.is_floating_point():
        if target.shape != input.shape:
            return NotImplemented
        return _against_probabilities(input, target, weight, reduction, label_smoothing)
    tensors = [each for each in (input, target, weight) if each is not None]
    call, parts = plan_reading("cross_entropy", tensors, reduction=reduction)
    classes = input.shape[min(1, len(input.shape) - 1)]
    if call.moves[1].source.replicated and call.moves[1].steps:
        # Checked while every rank still has every target, so that all of them raise.
        whole = parts[1].long()
        check_indices(whole.masked_fill(whole == ignore_index, 0), classes, _TARGET)
    logits, target, *given = call.move_inputs(parts)
    weight = given[0] if given else logits.new_ones(classes)
    ignored = target == ignore_index
    known, dtype = target.long().masked_fill(ignored, 0), logits.dtype
    if call.merge:
        _require_floats("cross_entropy", logits)
        check_indices(known, classes, _TARGET)
        losses = _merged_losses(call.merge, logits, known, weight, label_smoothing)
        losses = losses.masked_fill(ignored, 0)
        if not logits.is_meta and torch.is_autocast_enabled(logits.device.type):
            dtype = widened(logits).dtype
    else:
        options = {"ignore_index": ignore_index, "label_smoothing": label_smoothing}
        losses = func(logits, target, *given, reduction="none", **options)
        dtype = losses.dtype
    if reduction != "none":
        losses = losses.sum(dtype=torch.float64)
    if reduction == "mean":
        weights = weight[known].masked_fill(ignored, 0).sum(dtype=torch.float64)
        if call.merges[1:] and (batch := call.merges[1]).needed:
            losses, weights = (x.sum() for x in batch.gather(losses, weights, varying=False))
        losses = losses / weights
    return wrap(losses.to(dtype), call.output)
