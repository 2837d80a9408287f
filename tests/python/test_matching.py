"""Ranks may spell one call in different ways."""

import pytest
import torch
import torch.distributed as dist
from ranks import on_ranks
from values import (
    all_gather_single,
    assert_same,
    noise,
    rank_and_size,
    reduce_scatter_single,
    reduced,
)


@on_ranks(3)
def test_even_splits_match_whether_stated_left_out_or_given_as_lists():
    rank, size = rank_and_size()
    data, out = noise(rank, 6, 5), torch.empty(6, 5)
    [
        lambda: dist.all_to_all_single(out, data),
        lambda: dist.all_to_all_single(out, data, [2] * size, [2] * size),
        lambda: dist.all_to_all(list(out.chunk(size)), list(data.chunk(size))),
    ][rank]()
    assert_same(out, torch.cat([noise(each, 6, 5).chunk(size)[rank] for each in range(size)]))


@on_ranks(2)
def test_lists_match_tensors():
    rank, size = rank_and_size()
    parts, whole, part = [noise(each, 4) for each in range(size)], torch.empty(8), torch.empty(2)
    if rank == 0:
        all_gather_single(whole, parts[rank])
        reduce_scatter_single(part, parts[rank])
    else:
        dist.all_gather(list(whole.chunk(size)), parts[rank])
        dist.reduce_scatter(part, list(parts[rank].chunk(size)))
    assert_same([whole, part], [torch.cat(parts), reduced(parts).chunk(size)[rank]])


@on_ranks(3)
def test_empty_tensors_match_whatever_their_types():
    rank, size = rank_and_size()
    empty = torch.empty(0, dtype=[torch.float32, torch.int64, torch.bool][rank])
    dist.all_reduce(empty)
    dist.reduce(empty, 1)
    dist.broadcast(empty, 1)
    dist.all_gather([empty] * size, empty)
    dist.reduce_scatter(empty, [empty] * size)
    dist.gather(empty, [empty] * size if rank == 0 else None, 0)
    dist.scatter(empty, [empty] * size if rank == 0 else None, 0)
    dist.all_to_all_single(empty, empty)
    dist.all_to_all([empty] * size, [empty] * size)
    dist.isend(empty, (rank + 1) % size).wait()
    dist.recv(empty, (rank - 1) % size)

    dist.group.WORLD.allreduce_coalesced([empty, data := torch.ones(2), torch.ones(3)]).wait()
    assert data.tolist() == [3, 3]


@on_ranks(3)
def test_a_rank_with_nothing_to_exchange_may_use_any_type():
    rank, _ = rank_and_size()
    data = torch.tensor([rank] * 2) if rank else torch.empty(0)
    rows = [0, 1, 1] if rank else [0, 0, 0]
    dist.all_to_all_single(out := torch.empty_like(data), data, rows, rows)
    assert out.tolist() == ([1, 2] if rank else [])


@on_ranks(2)
def test_parts_with_elements_must_agree_in_type_and_count():
    rank, _ = rank_and_size()
    data = torch.ones(2, dtype=[torch.float32, torch.int32][rank])
    with pytest.raises(dist.DistBackendError, match=r"(?=.*float32)(?=.*of int32)"):
        dist.all_to_all_single(torch.empty_like(data), data, group=dist.new_group())
    data = torch.ones(2 * rank)
    with pytest.raises(dist.DistBackendError, match=r"sends \d x float32 .* expects \d x float32"):
        dist.all_to_all_single(torch.empty_like(data), data)
