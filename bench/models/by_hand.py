"""Megatron's tensor parallelism for transformers' Llama, written by hand on `shoal.ops`."""

from typing import Any

import torch
import torch.distributed as dist
from shoal import ops
from torch import Tensor, nn
from torch.nn import functional


class _SumForward(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        return ops.all_reduce(x)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        return gradient


class _SumBackward(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        return x

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        return ops.all_reduce(gradient)


def _summed(x: Tensor) -> Tensor:
    return _SumForward.apply(x) if x.requires_grad else ops.all_reduce_(x)


def _part(weight: Tensor, dim: int) -> nn.Parameter:
    own = weight.detach().chunk(dist.get_world_size(), dim)[dist.get_rank()]
    return nn.Parameter(own.clone(memory_format=torch.contiguous_format))


class _RowLinear(nn.Module):  # type: ignore[misc]
    def __init__(self, whole: nn.Linear) -> None:
        super().__init__()
        self.weight = _part(whole.weight, 1)

    def forward(self, x: Tensor) -> Tensor:
        return _summed(functional.linear(x, self.weight))


class _Embedding(nn.Module):  # type: ignore[misc]
    def __init__(self, whole: nn.Embedding) -> None:
        super().__init__()
        self.weight = _part(whole.weight, 0)

    def forward(self, ids: Tensor) -> Tensor:
        own, held = _own_ids(ids, len(self.weight))
        return _summed(functional.embedding(own, self.weight) * held.unsqueeze(-1))


def _own_ids(ids: Tensor, count: int) -> tuple[Tensor, Tensor]:
    own = ids - dist.get_rank() * count
    return own.clamp(0, count - 1), (own >= 0) & (own < count)


def _sum_gradient_of_output(norm: nn.Module) -> None:
    # Unlike a hook, this leaves the module's call on its quick path.
    inner = norm.forward
    norm.forward = lambda x: _SumBackward.apply(inner(x)) if x.requires_grad else inner(x)


def shard(model: Any) -> Any:
    """The heads and the vocabulary must divide evenly, and the head must be tied."""
    body = model.model
    body.embed_tokens = _Embedding(body.embed_tokens)
    model.lm_head.weight = body.embed_tokens.weight
    _sum_gradient_of_output(body.norm)
    for layer in body.layers:
        attention, mlp = layer.self_attn, layer.mlp
        for each in (attention.q_proj, attention.k_proj, attention.v_proj):
            each.weight = _part(each.weight, 0)
        for each in (mlp.gate_proj, mlp.up_proj):
            each.weight = _part(each.weight, 0)
        attention.o_proj, mlp.down_proj = _RowLinear(attention.o_proj), _RowLinear(mlp.down_proj)
        _sum_gradient_of_output(layer.input_layernorm)
        _sum_gradient_of_output(layer.post_attention_layernorm)
    return model


class _CrossEntropy(torch.autograd.Function):  # type: ignore[misc]
    """The mean loss of logits that are sharded by vocabulary."""

    @staticmethod
    def forward(ctx: Any, logits: Tensor, targets: Tensor) -> Tensor:
        own, held = _own_ids(targets.unsqueeze(1), logits.shape[1])
        powers = logits - ops.all_reduce_(logits.amax(1, True), op="max")
        picked = powers.gather(1, own) * held
        total, picked = ops.all_reduce_(torch.stack([powers.exp_().sum(1, True), picked]))
        ctx.save_for_backward(powers.div_(total).scatter_add_(1, own, -held.float()))
        return (total.log() - picked).mean()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        (slope,) = ctx.saved_tensors
        return slope.mul_(gradient / len(slope)), None


cross_entropy = _CrossEntropy.apply


def argmax(logits: Tensor) -> Tensor:
    """Of one row that is sharded by vocabulary."""
    value, index = logits.max(-1)
    index += dist.get_rank() * logits.shape[-1]
    best = ops.all_gather(torch.stack([value.double(), index.double()], 1))
    return best[best[:, 0].argmax(), 1].long().view(1)
