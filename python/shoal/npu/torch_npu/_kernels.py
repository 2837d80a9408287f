"""Operators that PyTorch's modules call on any accelerator, and that the CPU has no kernel for:
those of SyncBatchNorm, and the cells of LSTM and GRU."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

_library = torch.library.Library("aten", "IMPL")


def _wide(tensor: Tensor) -> Tensor:
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def _all_but_channels(input: Tensor) -> list[int]:
    return [0, *range(2, input.dim())]


def _by_channel(values: Tensor, input: Tensor) -> Tensor:
    return values.view(-1, *[1] * (input.dim() - 2))


def batch_norm_stats(input: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    variance, mean = torch.var_mean(_wide(input), _all_but_channels(input), correction=0)
    return mean, (variance + eps).rsqrt()


def batch_norm_gather_stats_with_counts(
    input: Tensor,
    means: Tensor,
    inverse_deviations: Tensor,
    running_mean: Tensor | None,
    running_variance: Tensor | None,
    momentum: float,
    eps: float,
    counts: Tensor,
) -> tuple[Tensor, Tensor]:
    counts = counts.to(means.dtype)[:, None]
    total = counts.sum()
    mean = (means * counts).sum(0) / total
    variances = inverse_deviations.pow(-2) - eps + (means - mean).square()
    # A rank with no samples sends zeros.
    squares = torch.where(counts > 0, variances * counts, 0).sum(0)
    for running, value in (running_mean, mean), (running_variance, squares / (total - 1)):
        if running is not None:
            running.copy_((1 - momentum) * running + momentum * value)
    return mean, (squares / total + eps).rsqrt()


def batch_norm_elemt(
    input: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    mean: Tensor,
    inverse_deviation: Tensor,
    eps: float,
) -> Tensor:
    scale = inverse_deviation if weight is None else inverse_deviation * weight
    result = (input - _by_channel(mean, input)) * _by_channel(scale, input)
    return (result if bias is None else result + _by_channel(bias, input)).to(input.dtype)


def batch_norm_backward_reduce(
    gradient: Tensor,
    input: Tensor,
    mean: Tensor,
    inverse_deviation: Tensor,
    weight: Tensor | None,
    *_wanted: bool,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    dims, gradient = _all_but_channels(input), _wide(gradient)
    total = gradient.sum(dims)
    moment = (gradient * (input - _by_channel(mean, input))).sum(dims)
    dtype = total.dtype if weight is None else weight.dtype
    return total, moment, (moment * inverse_deviation).to(dtype), total.to(dtype, copy=True)


def batch_norm_backward_elemt(
    gradient: Tensor,
    input: Tensor,
    mean: Tensor,
    inverse_deviation: Tensor,
    weight: Tensor | None,
    total: Tensor,
    moment: Tensor,
    counts: Tensor,
) -> Tensor:
    count = counts.sum()
    slope = _by_channel(inverse_deviation.square() * moment / count, input)
    centred = gradient - _by_channel(total / count, input)
    centred -= (input - _by_channel(mean, input)) * slope
    scale = inverse_deviation if weight is None else inverse_deviation * weight
    return (centred * _by_channel(scale, input)).to(input.dtype)


def _plus(gates: Tensor, bias: Tensor | None) -> Tensor:
    return gates if bias is None else gates + bias


def _thnn_fused_lstm_cell(
    input_gates: Tensor,
    hidden_gates: Tensor,
    cell: Tensor,
    input_bias: Tensor | None = None,
    hidden_bias: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    gates = _plus(input_gates, input_bias) + _plus(hidden_gates, hidden_bias)
    admit, forget, candidate, emit = gates.chunk(4, 1)
    cell = forget.sigmoid() * cell + admit.sigmoid() * candidate.tanh()
    return emit.sigmoid() * cell.tanh(), cell, gates


def _thnn_fused_gru_cell(
    input_gates: Tensor,
    hidden_gates: Tensor,
    hidden: Tensor,
    input_bias: Tensor | None = None,
    hidden_bias: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    from_input = _plus(input_gates, input_bias).chunk(3, 1)
    from_hidden = _plus(hidden_gates, hidden_bias).chunk(3, 1)
    reset, update = ((from_input[i] + from_hidden[i]).sigmoid() for i in range(2))
    candidate = (from_input[2] + reset * from_hidden[2]).tanh()
    return candidate + update * (hidden - candidate), update


def register() -> None:
    batch_norm: tuple[Callable[..., Any], ...] = (
        batch_norm_stats,
        batch_norm_gather_stats_with_counts,
        batch_norm_elemt,
        batch_norm_backward_reduce,
        batch_norm_backward_elemt,
    )
    cells: tuple[Callable[..., Any], ...] = (_thnn_fused_lstm_cell, _thnn_fused_gru_cell)
    for kernel in batch_norm + cells:
        _library.impl(kernel.__name__, kernel, "PrivateUse1")
    # Autograd then follows their steps, in place of a fused backward pass.
    for kernel in cells:
        _library.impl(kernel.__name__, kernel, "AutogradPrivateUse1")
