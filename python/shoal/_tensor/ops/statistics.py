"""Rules for variances, norms and other reductions, which also run along sharded dimensions."""

import math
from typing import Any

import torch
from torch import Tensor

from shoal._tensor.calls import Call, covers
from shoal._tensor.local_call import LocalCall
from shoal._tensor.ops.families import reducing, wrapped_dims
from shoal._tensor.ops.reductions import widened
from shoal._tensor.ops.views import sizes_of
from shoal._tensor.planning import Merge, needs_gradient
from shoal._tensor.tensor import DistTensor


def _row_arguments(call: Call) -> dict[str, Any]:
    return {"dim": sizes_of(call["dim"]), "keepdim": bool(call["keepdim"])}


def _spans_shards(call: Call) -> bool:
    input = call.tensors[0]
    dims = wrapped_dims(call["dim"], input.ndim) or ()
    return type(input) is DistTensor and any(input._spec.axes[dim] for dim in dims)


def _shaped(call: Call, merge: Merge, rows: Tensor, dtype: torch.dtype) -> Tensor:
    return (rows if call["keepdim"] else rows.squeeze(merge.dims)).to(dtype, copy=True)


def _power(base: Tensor, exponent: float) -> Tensor:
    """At zero the slope may be infinite, but torch takes that of a norm or deviation to be zero."""
    zero = base == 0
    return base.masked_fill(zero, 1).pow(exponent).masked_fill(zero, 0)


@covers("any all count_nonzero")
def _truth(call: Call) -> Any:
    arguments = _row_arguments(call)
    if arguments["dim"] == () and call.name != "count_nonzero":
        return NotImplemented
    return LocalCall(call, arguments).run()


@covers("nansum nanmean")
def _without_nan(call: Call) -> Any:
    input = call["input"]
    if not (_spans_shards(call) and input.is_floating_point()):
        return reducing(call)
    missing, along = input.isnan(), (call["dim"], call["keepdim"])
    total = input.masked_fill(missing, 0).sum(*along, dtype=call["dtype"])
    return total if call.name == "nansum" else total / missing.logical_not().sum(*along)


@covers("aminmax")
def _both_extremes(call: Call) -> Any:
    input = call["input"]
    if not _spans_shards(call) or needs_gradient(input):
        return reducing(call)
    along = () if call["dim"] is None else call["dim"], call["keepdim"]
    return torch.return_types.aminmax((input.amin(*along), input.amax(*along)))


def _moments(merge: Merge, local: Tensor) -> tuple[Tensor, Tensor]:
    """Each whole row's mean and sum of squared deviations, in float64."""
    wide, count = widened(local), max(merge.lengths[merge.position], 1)
    # Deviations from a rough mean lose nothing where the mean is large and the variance small.
    rough = (wide.detach().sum(merge.dims, True, dtype=torch.float64) / count).to(wide.dtype)
    rough = rough.nan_to_num(0, 0, 0)
    deviations = wide - rough
    rest = deviations.sum(merge.dims, True).double() / count
    squares = deviations.square().sum(merge.dims, True).double() - count * rest.square()
    means, squares = merge.gather(rough + rest, squares, varying=False)
    counts = means.new_tensor(merge.lengths).view(-1, *[1] * wide.ndim)
    mean = (counts * means).sum(0) / merge.length
    total = (squares + counts * (means - mean).square()).sum(0)
    # Rounding may leave it a little below zero, where it must still have its derivatives.
    return mean, total - total.detach().clamp(max=0)


@covers("var std var_mean std_mean")
def _variance(call: Call) -> Any:
    if not call["input"].is_floating_point():
        return reducing(call)
    correction = (
        int(call["unbiased"] is not False) if call["correction"] is None else call["correction"]
    )

    def merged(merge: Merge, local: Tensor) -> Any:
        mean, squares = _moments(merge, local)
        spread = squares / max(merge.length - correction, 0)
        spread = _power(spread, 0.5) if call.name.startswith("std") else spread
        spread, mean = (_shaped(call, merge, each, local.dtype) for each in (spread, mean))
        return (spread, mean) if call.name.endswith("mean") else spread

    return LocalCall(call, _row_arguments(call), merged=merged).run()


def _vector_norm(call: Call, order: Any) -> Any:
    input, dtype = call.tensors[0], call["dtype"]
    if len(call.operands) > 1 or not isinstance(order, int | float):
        return NotImplemented
    if not (input.is_floating_point() or input.is_complex()) or not input.shape.numel():
        return reducing(call)
    if dtype and (dtype.is_complex != input.is_complex() or dtype.itemsize < input.itemsize):
        return reducing(call)
    real = (dtype or input.dtype).to_real()
    if order in (0, 1, math.inf, -math.inf) and _spans_shards(call):
        sizes = input.to(dtype or input.dtype).abs()
        if order == 0:
            # Unlike a comparison, this stays in the graph, with a slope of zero.
            sizes = sizes.nan_to_num(1).sign()
        reduce = torch.sum if order in (0, 1) else torch.amax if order > 0 else torch.amin
        return reduce(sizes, () if call["dim"] is None else call["dim"], bool(call["keepdim"]))

    def merged(merge: Merge, local: Tensor) -> Tensor:
        wide = widened(local.to(dtype or local.dtype))
        if not needs_gradient(wide):
            powers = torch.linalg.vector_norm(wide, order, merge.dims, True).double() ** order
        elif order == 2:
            powers = (wide * wide.conj()).real.sum(merge.dims, True)
        else:
            powers = _power(wide.abs(), order).sum(merge.dims, True)
        (powers,) = merge.gather(powers, varying=False)
        return _shaped(call, merge, _power(powers.sum(0), 1 / order), real)

    return LocalCall(
        call, _row_arguments(call) | {"ord": order}, "vector_norm", merged=merged
    ).run()


@covers("norm linalg_norm linalg_matrix_norm linalg_vector_norm")
def _norm(call: Call) -> Any:
    order = call["p"] if call.name == "norm" else call["ord"]
    count = len(wrapped_dims(call["dim"], call.tensors[0].ndim) or ())
    of_vectors = call.name in ("norm", "linalg_vector_norm") or (call.name, count) == (
        "linalg_norm",
        1,
    )
    if order is None or (order == "fro" and (count == 2 or call.name == "norm")):
        return _vector_norm(call, 2) if count <= 2 or call["dim"] is None else reducing(call)
    return _vector_norm(call, order) if of_vectors and order != "nuc" else reducing(call)
