"""Handlers for stacked weights, which hold a matrix for each expert of a mixture.

The weights stay where they are. If they are sharded by expert, a rank gives zeros for the experts
that it lacks, and so the result is a partial sum.
"""

from typing import Any

import torch
from torch import Tensor

from shoal._plans import current_policy
from shoal._tensor.aliasing import ViewSource
from shoal._tensor.dispatch import OPERATORS, Function, handles
from shoal._tensor.ops.pointwise import _like
from shoal._tensor.planning import (
    begin_write,
    end_write,
    first_spec,
    padded,
    reduce_partial,
)
from shoal._tensor.redistribution import Redistributor, redistributor
from shoal._tensor.spec import WHOLE, Spec, check_indices, local_indices, replicated
from shoal._tensor.tags import OWN
from shoal._tensor.tensor import DistTensor, local_of, unwrap, wrap


def suits_grouped_kernel(weights: Tensor) -> bool:
    """torch's kernel needs the rows of its operands and gradients to be multiples of 16 bytes."""
    return bool(weights.numel()) and not any(n * weights.itemsize % 16 for n in weights.shape[1:])


def multiply_groups(rows: Tensor, weights: Tensor, offs: Tensor) -> Tensor:
    """`grouped_mm` for matrices of any size. Rows after the last offset give zeros."""
    with torch.autocast("cpu" if rows.is_meta else rows.device.type, enabled=False):
        if rows.is_meta or not len(weights):
            # The result stays in the graph, so that this rank takes part in the backward pass.
            return rows @ weights[:1].sum(0)
        *groups, rest = rows.tensor_split(offs.tolist())
        products = [group @ each for group, each in zip(groups, weights.unbind(), strict=True)]
    return torch.cat([*products, rest.new_zeros(len(rest), weights.shape[2])])


def _multiply_own(
    func: Function, rows: Tensor, weights: Tensor, offs: Tensor, spec: Spec
) -> Tensor:
    def multiply(rows: Tensor, weights: Tensor, offs: Tensor) -> Tensor:
        if rows.is_meta or not len(rows) or not suits_grouped_kernel(weights):
            return multiply_groups(rows, weights, offs)
        is_dense = weights.is_contiguous() or weights.mT.is_contiguous()
        return func(rows.contiguous(), weights if is_dense else weights.contiguous(), offs=offs)

    if not spec.axes[0] or rows.is_meta:
        return multiply(rows, weights, offs)
    bounds, intervals = [0, *offs.tolist()], spec.intervals[0] or [(0, 0)]
    products = []
    for (start, stop), own in zip(
        intervals, weights.split([stop - start for start, stop in intervals]), strict=True
    ):
        first, last = bounds[start], bounds[stop]
        product = multiply(rows[first:last], own, offs[start:stop] - first)
        products.append(torch.nn.functional.pad(product, (0, 0, first, len(rows) - last)))
    return sum(products[1:], products[0])


@handles("_grouped_mm", torch)
def _grouped_mm(
    func: Function, input: Tensor, mat2: Tensor, offs: Any = None, *more: Any, **options: Any
) -> Any:
    """Rows that are sorted by expert, times stacked weights. `offs` ends each expert's rows."""
    if offs is None or (input.ndim, mat2.ndim) != (2, 3) or input.dtype != mat2.dtype:
        return NotImplemented
    if any(each is not None for each in (*more, *options.values())):
        return NotImplemented
    if offs.shape != mat2.shape[:1] or input.shape[1] != mat2.shape[1]:
        raise RuntimeError(
            f"grouped_mm cannot multiply {tuple(input.shape)} by {tuple(mat2.shape)} with "
            f"offsets of {tuple(offs.shape)}"
        )
    beside = first_spec(operands := [reduce_partial(each) for each in (input, mat2, offs)])
    parts, (x, stacked, ends) = zip(*(unwrap(each, beside) for each in operands), strict=True)
    _, inner, columns = stacked.dimensions
    tokens = x.dimensions[0] if set(x.axes[0]).isdisjoint(stacked.sharded_axes) else WHOLE
    output = replicated((x.shape[0], stacked.shape[2]), x.mesh, x.rank)
    output = output.with_dimensions(tokens, columns, partial=stacked.axes[0] + stacked.axes[1])
    targets = x.with_dimensions(tokens, inner), stacked.compact, ends.whole
    pairs = zip((x, stacked, ends), targets, strict=True)
    moves = [Redistributor(*pair, output.varying_axes) for pair in pairs]
    if current_policy.get() != "auto" and any(move.communicates for move in moves):
        return NotImplemented
    tag = hash(tuple(each._tags[OWN] for each in operands if type(each) is DistTensor))
    rows, weights, offs = (move.run(part, tag) for move, part in zip(moves, parts, strict=True))
    if tokens is not WHOLE:
        held = [offs.clamp(start, stop) - start for start, stop in x.intervals[0]]
        offs = sum(held, torch.zeros_like(offs))
    if output.partial_axes and rows.dtype == torch.float16:
        rows, weights, output = rows.float(), weights.float(), output.with_upcast(True)
    product = wrap(_multiply_own(func, rows, weights, offs, stacked), output)
    product._is_grouped = True
    return product


OPERATORS["transformers.grouped_mm_fallback"] = _grouped_mm


@handles("empty_like")
def _empty_like(func: Function, input: DistTensor, *args: Any, **kwargs: Any) -> Any:
    """A grouped product's rows are copied back into the tokens' order. If they stay partial there,
    each token's rows are summed before they are reduced."""
    if args or kwargs or not (input._is_grouped and input._spec.partial_axes):
        return _like(func, input, *args, **kwargs)
    return wrap(torch.zeros_like(local_of(input)), input._spec)


@handles("index_copy_")
def _copy_parts(func: Function, input: Tensor, *args: Any, **kwargs: Any) -> Any:
    """Copies rows between partial tensors of one layout."""
    if kwargs or len(args) != 3 or not type(input) is type(args[2]) is DistTensor:
        return NotImplemented
    dim, index, source = args
    if type(index) is not Tensor or source._spec is not input._spec or dim != 0:
        return NotImplemented
    if not input._spec.partial_axes or not input.ndim or input._spec.axes[0]:
        return NotImplemented
    func(begin_write(input, input._spec)[0], dim, index, local_of(source))
    return end_write(input)


@handles("index_add_")
def _add_rows(func: Function, input: Tensor, *args: Any, **kwargs: Any) -> Any:
    """Adds an expert's rows to a plain tensor, which can hold no partial sum."""
    if kwargs or len(args) != 3 or DistTensor in (type(input), type(args[1])):
        return NotImplemented
    dim, index, source = args
    if current_policy.get() != "auto" or source._spec.sharded_axes:
        return NotImplemented
    return func(input, dim, index, source.full())


def select_stacked(stacked: DistTensor, index: int) -> DistTensor:
    """`stacked[index]` along a sharded dimension, as a partial sum that is zero on other ranks."""
    local, spec, held, row = local_of(stacked), stacked._spec, 0, None
    for start, stop in spec.intervals[0]:
        if start <= index < stop:
            part = local[row := held + index - start]
            break
        held += stop - start
    else:
        part = local[:0].sum(0, dtype=local.dtype)
    output = replicated(spec.shape[1:], spec.mesh, spec.rank)
    output = output.with_dimensions(*spec.dimensions[1:], partial=spec.axes[0])

    def restore() -> Tensor:
        """A write, as to an embedding's padding row, may have left terms on any rank."""
        total = redistributor(output, output.reduced).run(part.clone(), stacked._tags[OWN])
        part.copy_(torch.zeros_like(total) if row is None else total)
        return local

    view = wrap(part, output)
    view._view_source = ViewSource("select", stacked, restore)
    return view


def index_stacked(stacked: Any, index: Any) -> Any:
    """The same for a tensor of indices, which is made whole so that the matrices need not be."""
    if type(stacked) is not DistTensor or stacked.ndim < 3 or not stays_in_place(stacked, 0):
        return NotImplemented
    if not isinstance(index, Tensor) or index.dtype not in (torch.int32, torch.int64):
        return NotImplemented
    if not index.ndim or current_policy.get() != "auto":
        return NotImplemented
    spec, index = stacked._spec, index.full() if type(index) is DistTensor else index
    index = torch.where(index < 0, index + spec.shape[0], index)
    check_indices(index, spec.shape[0], "an index")
    own = local_indices(spec, 0, index)
    found = padded(local_of(stacked), [0], 0)[own.clamp(min=0)]
    found = found.masked_fill((own < 0).view(*own.shape, *[1] * (stacked.ndim - 1)), 0)
    output = replicated((*index.shape, *spec.shape[1:]), spec.mesh, spec.rank)
    dimensions = *[WHOLE] * index.ndim, *spec.dimensions[1:]
    return wrap(found, output.with_dimensions(*dimensions, partial=spec.axes[0]))


def stays_in_place(tensor: DistTensor, dim: int) -> bool:
    """Whether it is a stack of a parallelized model's weights, whose slices along `dim` must not
    be sent."""
    spec = tensor._spec
    is_stack = tensor._reduces_products and len(spec.shape) > 1 and dim in (0, -len(spec.shape))
    return bool(is_stack and spec.axes[0] and not spec.partial_axes)


@handles("histc")
def _histogram(
    func: Function, input: DistTensor, bins: int = 100, min: float = 0, max: float = 0
) -> Any:
    """Counts each expert's tokens. Without a range, the bins would depend on all shards."""
    if min == max or input.dtype.itemsize < 4 or input._spec.partial_axes:
        return NotImplemented
    local, spec = local_of(input), input._spec
    counts = local.new_empty(bins) if local.is_meta else func(local, bins, min, max)
    return wrap(counts, replicated((bins,), spec.mesh, spec.rank).partial_over(spec.sharded_axes))
