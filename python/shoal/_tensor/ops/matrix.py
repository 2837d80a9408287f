"""Handlers for matrix products, embeddings and attention."""

import cmath
import contextlib
import types
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

from shoal._tensor.dispatch import Function, handles
from shoal._tensor.planning import (
    LocalPlan,
    output_at_any_length,
    padded,
    prepare,
    prepare_arithmetic,
)
from shoal._tensor.random import synchronized_rng
from shoal._tensor.spec import Spec, check_indices, local_indices
from shoal._tensor.tensor import DistTensor, local_of, wrap


def _product(rule: str, func: Function, tensors: list[Tensor], **scales: Any) -> DistTensor:
    call, parts = prepare_arithmetic(rule, tensors)
    if call.output.partial_axes and _casts_to_half(func, parts):
        # As for operands of float16, the parts of the sum must not overflow.
        parts = [
            (part if spec.partial_axes else part.half()).float()
            for part, spec in zip(parts, call.inputs, strict=True)
        ]
        with torch.autocast(parts[0].device.type, enabled=False):
            return wrap(func(*parts, **scales), call.output.with_upcast(True))
    return wrap(func(*parts, **scales), call.output)


def _casts_to_half(func: Function, parts: list[Tensor]) -> bool:
    device = parts[0].device.type
    if device == "meta" or not torch.is_autocast_enabled(device):
        return False
    if torch.get_autocast_dtype(device) != torch.float16:
        return False
    return bool(func(*(each.new_zeros([1] * each.ndim) for each in parts)).dtype == torch.float16)


@handles("matmul __matmul__ mm bmm mv dot")
def _matmul(func: Function, input: Tensor, *args: Tensor, **kwargs: Tensor) -> Any:
    operands = [input, *args, *kwargs.values()]
    if not all(isinstance(each, Tensor) for each in operands):
        return NotImplemented
    return _product("matmul", func, operands)


@handles("__rmatmul__")
def _reflected_matmul(func: Function, input: Tensor, other: Tensor) -> Any:
    return _matmul(torch.matmul, other, input)


@handles("linear")
def _linear(
    func: Function, input: Tensor, weight: Tensor, bias: Tensor | None = None
) -> DistTensor:
    return _product("linear", func, [x for x in (input, weight, bias) if x is not None])


@handles("addmm")
def _addmm(func: Function, input: Tensor, mat1: Tensor, mat2: Tensor, **scales: Any) -> Any:
    if not all(isinstance(x, int | float | complex) and cmath.isfinite(x) for x in scales.values()):
        return NotImplemented
    return _product("addmm", func, [input, mat1, mat2], **scales)


@handles("embedding", functional)
def _embedding(
    func: Function, input: Tensor, weight: Tensor, padding_idx: int | None = None, **options: Any
) -> Any:
    if options.get("max_norm") or options.get("scale_grad_by_freq") or options.get("sparse"):
        return NotImplemented
    call, (table, index) = prepare("embedding", [weight, input])
    if call.masked_dimension is None:
        return wrap(func(index, table, padding_idx), call.output)
    spec, rows = call.inputs[0], weight.shape[0]
    check_indices(index, rows, "an index of embedding")
    if padding_idx is not None:
        check_indices(torch.tensor(padding_idx + rows * (padding_idx < 0)), rows, "padding_idx")
        own = int(local_indices(spec, 0, torch.tensor(padding_idx % rows)))
        padding_idx = None if own < 0 else own
    index = local_indices(spec, 0, index)
    found = func(index.clamp(min=0), padded(table, [0], 0), padding_idx)
    return wrap(found.masked_fill((index < 0).unsqueeze(-1), 0), call.output)


@contextlib.contextmanager
def _shared_dropout(call: LocalPlan, device: torch.device) -> Iterator[None]:
    """Dropout applies to the attention weights, which all shards of the values must share."""
    query, key, value, *mask = call.inputs
    weights = query, key, *mask
    shared = set(value.sharded_axes).difference(*(each.sharded_axes for each in weights))
    # torch chooses a kernel by the local shapes, and each kernel draws in its own way.
    kernels = sdpa_kernel(SDPBackend.MATH) if shared else contextlib.nullcontext()
    with kernels, synchronized_rng(device, *weights):
        yield


def _parts_groups(query: Tensor, key: Tensor) -> bool:
    """Whether each rank has all the key heads, and some of the query heads that share each."""
    if type(query) is not DistTensor or min(query.ndim, key.ndim) < 3 or key.shape[-3] < 2:
        return False
    _, segments, _ = query._spec.layout._core.dimensions()[-3]
    if type(key) is DistTensor and key._spec.axes[-3]:
        return False
    return list(segments) == [query.shape[-3] // key.shape[-3]] * key.shape[-3]


def _for_each_head(shared: Tensor, query: Tensor) -> Tensor:
    *batch, heads, length, width = shared.shape
    repeated = shared.unsqueeze(-3).expand(*batch, heads, query.shape[-3] // heads, length, width)
    return repeated.flatten(-4, -3)


@handles("multi_head_attention_forward", functional)
def _multi_head_attention(func: Function, *args: Any, **kwargs: Any) -> Any:
    """Runs torch's own code, whose operators have rules, without the check that led here."""
    names = func.__globals__ | {"has_torch_function": lambda tensors: False}
    return types.FunctionType(func.__code__, names, argdefs=func.__defaults__)(*args, **kwargs)


def _as_query(output: Spec, query: Tensor) -> Spec:
    """torch's fused kernels order the result's dimensions in memory as the query's are."""
    if type(query) is DistTensor and query._spec.strides and query.shape == output.shape:
        return output.strided_like(query._spec.dense.meta)
    return output


@handles("scaled_dot_product_attention")
def _attention(
    func: Function,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> DistTensor:
    if enable_gqa and _parts_groups(query, key):
        key, value, enable_gqa = _for_each_head(key, query), _for_each_head(value, query), False
    tensors = [each for each in (query, key, value, attn_mask) if each is not None]
    flags = {"is_causal": is_causal, "enable_gqa": enable_gqa}
    rule, is_plain = "scaled_dot_product_attention", attn_mask is None and not dropout_p
    is_plain = is_plain and key.shape[-2:-1] == value.shape[-2:-1]
    if is_plain and (output := output_at_any_length(rule, tensors, -2, 1, **flags)):
        return wrap(func(*map(local_of, tensors), scale=scale, **flags), _as_query(output, query))
    call, parts = prepare(rule, tensors, **flags)
    output = _as_query(call.output, query)
    with _shared_dropout(call, parts[0].device) if dropout_p else contextlib.nullcontext():
        if 0 not in call.output.local_shape:
            return wrap(func(*parts, dropout_p=dropout_p, scale=scale, **flags), output)
    # torch's kernels fail without heads, or leave the inputs out of the graph.
    nothing = sum(each.flatten()[:0] for each in parts)
    dtype, device = parts[0].dtype, parts[0].device.type
    if device != "meta" and torch.is_autocast_enabled(device) and dtype != torch.float64:
        dtype = torch.get_autocast_dtype(device)
    return wrap(torch.as_tensor(nothing).to(dtype).view(output.local_shape), output)
