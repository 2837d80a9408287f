"""Calls that programs make only because Gloo accepts them give what Gloo gives."""

import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from ranks import on_ranks, store_barrier
from torch.distributed import ReduceOp


def several(count):
    """They differ by rank and by position, and one is not contiguous."""
    values = torch.arange(count * 6).reshape(count, 2, 3) % 5 + dist.get_rank() + 1
    return [values[0].t().contiguous().t(), *(each.clone() for each in values[1:])]


@on_ranks(2)
def test_an_all_reduce_and_a_broadcast_take_several_tensors():
    ours, gloo = dist.group.WORLD, dist.new_group(backend="gloo")
    for name in ("SUM", "PRODUCT", "MIN", "MAX", "BAND", "BOR", "BXOR"):
        found, expected = several(3), [each.contiguous() for each in several(3)]
        ours.allreduce(found, getattr(ReduceOp, name)).wait()
        gloo.allreduce(expected, getattr(ReduceOp, name)).wait()
        assert torch.equal(torch.stack(found), torch.stack(expected))

    options = dist.BroadcastOptions()
    options.rootRank, options.rootTensor = 1, 2
    found = several(3)
    expected = found[2] + 1 - dist.get_rank()
    ours.broadcast(found, options).wait()
    assert torch.equal(torch.stack(found), expected.expand(3, 2, 3))
    if dist.get_rank() == 1:
        with pytest.raises(dist.DistBackendError, match="root tensor is 2, but there are 2"):
            ours.broadcast(several(2), options)


@on_ranks(2)
def test_bool_matches_uint8_unless_it_is_reduced():
    rank = dist.get_rank()
    dtype = [torch.bool, torch.uint8][rank]
    masks = torch.tensor([[1, 0, 1], [0, 1, 1]]).to(dtype)
    dist.broadcast(mask := masks[rank].clone(), 0)
    assert torch.equal(mask, masks[0])
    dist.all_gather(gathered := list(torch.zeros_like(masks)), masks[rank])
    assert torch.equal(torch.stack(gathered), masks)
    (dist.send if rank else dist.recv)(mask := masks[rank].clone(), 1 - rank)
    assert torch.equal(mask, masks[1])
    with pytest.raises(dist.DistBackendError, match="(?=.*x bool)(?=.*x uint8)"):
        dist.all_reduce(mask, ReduceOp.MAX)


@on_ranks(2)
def test_a_wait_may_be_longer_than_the_groups_timeout():
    rank, group = dist.get_rank(), dist.new_group()
    dist.barrier(group)
    if rank == 0:
        group.set_timeout(timedelta(seconds=0.2))
    data = torch.tensor([rank + 1])
    for call, expected in [
        (lambda: (dist.isend if rank else dist.irecv)(data, 1 - rank, group), 2),
        (lambda: dist.all_reduce(data, group=group, async_op=True), 4),
    ]:
        time.sleep(rank * 0.5)
        call().wait(timedelta(seconds=30))
        assert data.item() == expected
    if rank == 0:
        with pytest.raises(dist.DistBackendError, match=r"timed out after 0\.2 s"):
            dist.barrier(group)
    store_barrier("timed out")
