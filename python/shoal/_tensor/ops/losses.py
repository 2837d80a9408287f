"""Rules for losses. A loss that is summed or averaged over sharded dimensions is partial."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from shoal._tensor.calls import Call, covers
from shoal._tensor.local_call import LocalCall
from shoal._tensor.ops.families import common_shape, trailing
from shoal._tensor.ops.reductions import widened
from shoal._tensor.planning import padded, plan_reading
from shoal._tensor.spec import check_indices, local_indices
from shoal._tensor.tensor import wrap

_REDUCTIONS = "none", "sum", "mean"
# How many trailing dimensions of each argument belong to one sample.
_OF_ROWS = {
    (1, 0): "multi_margin_loss",
    (1, 1, 0): "cosine_embedding_loss",
    (1, 1, 1): """multilabel_margin_loss multilabel_soft_margin_loss triplet_margin_loss
        triplet_margin_with_distance_loss""",
}


def _is_usual(call: Call, *more: str) -> bool:
    is_current = call["size_average"] is None and call["reduce"] is None
    return is_current and call["reduction"] in (*_REDUCTIONS, *more)


@covers(
    """binary_cross_entropy binary_cross_entropy_with_logits gaussian_nll_loss hinge_embedding_loss
    huber_loss kl_div l1_loss margin_ranking_loss mse_loss poisson_nll_loss smooth_l1_loss
    soft_margin_loss"""
)
def _of_elements(call: Call) -> Any:
    if not _is_usual(call, *["batchmean"] * (call.name == "kl_div")):
        return NotImplemented
    # The other losses' means divide by the sum of the weights.
    if call["weight"] is not None and not call.name.startswith("binary"):
        return NotImplemented
    # A variance with fewer dimensions lines up with the first ones.
    if isinstance(call["var"], Tensor) and call["var"].ndim != call["input"].ndim:
        return NotImplemented
    reduction = call["reduction"]
    divisor = (call["input"].shape or [1])[0] if reduction == "batchmean" else 1

    def compute(*parts: Tensor) -> Tensor:
        losses = call.on(*parts, reduction="none")
        if reduction == "none":
            return losses
        count = common_shape(call.tensors).numel() if reduction == "mean" else divisor
        return (widened(losses).sum() / count).to(losses.dtype)

    arguments = {"reduction": reduction.replace("batchmean", "sum")}
    return LocalCall(call, arguments, compute=compute, filler=None).run()


def _of_rows(counts: Sequence[int], call: Call) -> Any:
    if not _is_usual(call) or call["distance_function"] or call.tensors[0].ndim < 2:
        return NotImplemented
    losses, reduction = trailing(counts, call.replace(reduction="none")), call["reduction"]
    if losses is NotImplemented or reduction == "none":
        return losses
    return getattr(losses, reduction)()


for _counts, _names in _OF_ROWS.items():
    covers(_names)(functools.partial(_of_rows, _counts))


@covers("nll_loss")
def _nll_loss(call: Call) -> Any:
    input, target, reduction = call["input"], call["target"], call["reduction"]
    dim = min(1, input.ndim - 1)
    if not _is_usual(call) or target.dtype != torch.long or not input.is_floating_point():
        return NotImplemented
    if (
        not input.shape.numel()
        or dim < 0
        or target.shape != input.shape[:dim] + input.shape[dim + 1 :]
    ):
        return NotImplemented
    plan, parts = plan_reading("nll_loss", call.tensors, reduction=reduction)
    local, target, *given = plan.move_inputs(parts)
    ignored = target == call["ignore_index"]
    known = target.masked_fill(ignored, 0)
    check_indices(known, input.shape[dim], "a target of nll_loss")
    own = local_indices(plan.inputs[0], dim, known).masked_fill(ignored, -1)
    rows = padded(local, [dim], 0).movedim(dim, -1)
    losses = functional.nll_loss(
        rows.reshape(-1, rows.shape[-1]), own.flatten(), ignore_index=-1, reduction="none"
    ).view(own.shape)
    dtype = losses.dtype
    weights = (given[0][known] if given else torch.ones_like(losses)).masked_fill(ignored, 0)
    losses = losses * weights
    if reduction != "none":
        losses, weights = (each.sum(dtype=torch.float64) for each in (losses, weights))
    if reduction == "mean":
        if plan.merge:
            losses, weights = (x.sum() for x in plan.merge.gather(losses, weights, varying=False))
        losses = losses / weights
    return wrap(losses.to(dtype), plan.output)
