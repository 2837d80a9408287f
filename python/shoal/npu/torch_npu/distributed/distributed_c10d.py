"""Collectives on one tensor, of whose rows the ranks have different numbers."""

from collections.abc import Sequence
from typing import Any

import torch.distributed as dist
from torch import Tensor
from torch.distributed import distributed_c10d as c10d

from torch_npu.distributed._names import hccl_backend_of


def reduce_scatter_tensor_uneven(
    output: Tensor,
    input: Tensor,
    input_split_sizes: Sequence[int] | None = None,
    op: Any = dist.ReduceOp.SUM,
    group: dist.ProcessGroup | None = None,
    async_op: bool = False,
) -> dist.Work | None:
    """Gives each rank its rows of the reduction. No sizes mean equal shares."""
    options = c10d.ReduceScatterOptions()
    options.reduceOp, options.asyncOp = op, async_op
    return _run("reduce_scatter_tensor_uneven", group, output, input, input_split_sizes, options)


def all_gather_into_tensor_uneven(
    output: Tensor,
    input: Tensor,
    output_split_sizes: Sequence[int] | None = None,
    group: dist.ProcessGroup | None = None,
    async_op: bool = False,
) -> dist.Work | None:
    """Joins all ranks' rows. No sizes mean equal shares."""
    options = c10d.AllgatherOptions()
    options.asyncOp = async_op
    return _run("all_gather_into_tensor_uneven", group, output, input, output_split_sizes, options)


def _run(
    call: str, group: Any, output: Tensor, input: Tensor, rows: Sequence[int] | None, options: Any
) -> dist.Work | None:
    c10d._check_single_tensor(output, "output")
    c10d._check_single_tensor(input, "input")
    if c10d._rank_not_in_group(group):
        c10d._warn_not_in_group(call)
        return None
    group = c10d._get_default_group() if group is None else group
    if (backend := hccl_backend_of(group)) is None:
        raise ValueError(f'{call} needs the backend "hccl", not "{dist.get_backend(group)}".')
    work = getattr(backend, call)(output, input, [] if rows is None else list(rows), options)
    return work if options.asyncOp else None
