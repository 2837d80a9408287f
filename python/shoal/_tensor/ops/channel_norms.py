"""Rules for batch, instance and group norms, whose inputs have a batch and channels."""

from typing import Any

import torch
from torch import Tensor

from shoal._tensor.calls import Call, covers
from shoal._tensor.local_call import LocalCall
from shoal._tensor.ops.families import trailing
from shoal._tensor.ops.reductions import widened
from shoal._tensor.planning import begin_write, end_write
from shoal._tensor.tensor import DistTensor


@covers("group_norm")
def _group_norm(call: Call) -> Any:
    if "cudnn_enabled" not in call.values:
        # The functional form refuses a batch of one with one value for each group, as in a shard.
        call.func = torch.group_norm
    return trailing((-1,), call)


@covers("native_group_norm")
def _native_group_norm(call: Call) -> Any:
    def compute(input: Tensor, *rest: Tensor) -> Any:
        return call.on(input.contiguous(), *rest, N=len(input))

    is_usual = call["input"].shape[:1] == (call["N"],)
    return trailing((-1,), call, compute=compute) if is_usual else NotImplemented


@covers("native_layer_norm")
def _native_layer_norm(call: Call) -> Any:
    return trailing((len(call["normalized_shape"]),), call)


@covers("native_batch_norm _native_batch_norm_legit _batch_norm_with_update")
def _by_channel(call: Call) -> Any:
    """Running statistics are updated where they lie, so they must be sharded as the channels."""
    input = call["input"]
    if type(input) is not DistTensor or input.ndim < 2 or input._spec.partial_axes:
        return NotImplemented
    spec = input._spec
    running = [each for each in (call["running_mean"], call["running_var"]) if each is not None]
    sharded = [each for each in call.tensors[1:] if type(each) is DistTensor]
    alike = {id(x) for x in sharded if x._spec.dimensions == [spec.dimensions[1]]}
    if spec.sharded_axes != spec.axes[1] or any(each._spec.partial_axes for each in sharded):
        return NotImplemented
    if not alike.issuperset([*map(id, running), *(id(x) for x in sharded if x._spec.sharded_axes)]):
        return NotImplemented
    for each in running:
        begin_write(each, spec)
    names = " ".join(f"d{dim}" for dim in range(input.ndim))
    results = LocalCall(
        call, {"rule": f"{names}{', d1' * len(call.operands[1:])} -> {names}, d1"}
    ).run()
    for each in running:
        end_write(each)
    return results


@covers("instance_norm")
def _instance_norm(call: Call) -> Any:
    is_updating = call["use_input_stats"] and call["running_mean"] is not None
    return _by_channel(call) if is_updating else trailing((-1,), call)


@covers("batch_norm")
def _batch_norm(call: Call) -> Any:
    input, weight, bias = call["input"], call["weight"], call["bias"]
    running = call["running_mean"], call["running_var"]
    given = [each for each in (weight, bias, *running) if each is not None]
    if (
        input.ndim < 2
        or not input.is_floating_point()
        or (running[0] is None) != (running[1] is None)
    ):
        return NotImplemented
    if any(each.shape != input.shape[1:2] for each in given) or not input.shape.numel():
        return NotImplemented
    if not call["training"]:
        names = " ".join(f"d{dim}" for dim in range(input.ndim))
        return LocalCall(call, {"rule": f"{names}{', d1' * len(given)} -> {names}"}).run()
    if (count := input.shape.numel() // input.shape[1]) < 2:
        return NotImplemented
    wide, shape = widened(input), (-1, *[1] * (input.ndim - 2))
    variance, mean = torch.var_mean(wide, [0, *range(2, input.ndim)], correction=0)
    if running[0] is not None:
        for kept, found in zip(running, (mean, variance * (count / (count - 1))), strict=True):
            kept.data.lerp_(found.detach().to(kept.dtype), call["momentum"])
    scale = (variance + call["eps"]).rsqrt()
    result = (wide - mean.view(shape)) * (scale if weight is None else scale * weight).view(shape)
    return (result if bias is None else result + bias.view(shape)).to(input.dtype)
