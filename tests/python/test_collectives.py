"""Every collective gives every rank the right result, for every type, operator and layout."""

import itertools
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from ranks import eventually, on_ranks, run_job
from torch.distributed import ReduceOp
from values import (
    COMPLEX,
    FLOAT8,
    FLOATS,
    INTEGERS,
    all_gather_single,
    assert_same,
    noise,
    operators_for,
    rank_and_size,
    reduce_scatter_single,
    reduced,
)

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning")


def blocking(call, *arguments, **options):
    assert call(*arguments, **options) is None


def asynchronous(call, *arguments, **options):
    assert call(*arguments, **options, async_op=True).wait()


def by_future(call, *arguments, **options):
    call(*arguments, **options, async_op=True).get_future().wait()


WAYS = [blocking, asynchronous, by_future]


def check_reductions(way, dtype, op, shape, lay=torch.clone):
    """`lay` copies a tensor into the layout under test."""
    rank, size = rank_and_size()
    note = (way.__name__, dtype, op, shape)
    wholes = [noise(each, size * shape[0], *shape[1:], dtype=dtype) for each in range(size)]
    own, total = wholes[rank], reduced(wholes, op)
    part = total.tensor_split(size)[rank]

    way(dist.all_reduce, data := lay(own), op)
    assert_same(data, total, note)
    way(dist.reduce, data := lay(own), size - 1, op)
    assert_same(data, total if rank == size - 1 else own, note)
    way(reduce_scatter_single, out := lay(noise(9, *shape, dtype=dtype)), data := lay(own), op)
    assert_same([out, data], [part, own], note)
    parts = [lay(each) for each in own.tensor_split(size)]
    way(dist.reduce_scatter, out := lay(noise(9, *shape, dtype=dtype)), parts, op)
    assert_same([out, *parts], [part, *own.tensor_split(size)], note)


def check_moves(way, dtype, shape, lay=torch.clone):
    rank, size = rank_and_size()
    note, root = (way.__name__, dtype, shape), size - 1
    wholes = [noise(each, size * shape[0], *shape[1:], dtype=dtype) for each in range(size)]
    parts = [each.tensor_split(size) for each in wholes]
    firsts, mine = [each[0] for each in parts], [each[rank] for each in parts]

    def blank(times=1):
        return lay(noise(9, times * shape[0], *shape[1:], dtype=dtype))

    way(dist.broadcast, data := lay(wholes[rank]), root)
    assert_same(data, wholes[root], note)
    way(dist.all_gather, outs := [blank() for _ in parts], lay(firsts[rank]))
    assert_same(outs, firsts, note)
    way(all_gather_single, out := blank(size), lay(firsts[rank]))
    assert_same(out.tensor_split(size), firsts, note)
    outs = [blank() for _ in parts] if rank == root else None
    way(dist.gather, lay(firsts[rank]), outs, root)
    if outs:
        assert_same(outs, firsts, note)
    if hasattr(dist, "gather_single"):
        way(dist.gather_single, lay(firsts[rank]), out := blank(size) if outs else None, root)
        assert_same(out.tensor_split(size) if outs else [], outs or [], note)
    way(dist.scatter, out := blank(), [lay(each) for each in parts[root]] if outs else None, root)
    assert_same(out, parts[root][rank], note)
    way(dist.all_to_all_single, out := blank(size), lay(wholes[rank]))
    assert_same(out.tensor_split(size), mine, note)
    way(dist.all_to_all, outs := [blank() for _ in parts], [lay(each) for each in parts[rank]])
    assert_same(outs, mine, note)
    if size > 1:
        receive = dist.irecv(out := blank(), (rank - 1) % size)
        dist.send(lay(firsts[rank]), (rank + 1) % size)
        receive.wait()
        assert_same(out, firsts[rank - 1], note)


@on_ranks(1, 2, 3)
def test_every_type_with_arithmetic_reduces_with_every_operator():
    ways = itertools.cycle(WAYS)
    for dtype in [*INTEGERS, *FLOATS, *COMPLEX, torch.bool]:
        for op in operators_for(dtype):
            check_reductions(next(ways), dtype, op, (5, 3))


@on_ranks(1, 2, 3)
def test_every_type_moves():
    for dtype in [*INTEGERS, *FLOATS, *COMPLEX, *FLOAT8, torch.bool]:
        for way in WAYS:
            check_moves(way, dtype, (5, 3))


@on_ranks(3)
def test_empty_and_large_tensors():
    for shape in [(0,), (2, 0), (1,)]:
        for way in WAYS:
            check_reductions(way, torch.int32, ReduceOp.SUM, shape)
            check_moves(way, torch.int32, shape)
    for way in WAYS:
        data = torch.arange(3_000_001) * (dist.get_rank() + 1)
        way(dist.all_reduce, data)
        assert torch.equal(data, torch.arange(3_000_001) * 6)
    dist.all_reduce(scalar := torch.tensor(dist.get_rank() + 0.5))
    assert scalar.item() == 4.5


LAYOUTS = [
    lambda n, c, h, w: ((n, c, h, w), lambda base: base),
    lambda n, c, h, w: ((n, c, h, w, 2), lambda base: base[..., 0]),
    lambda n, c, h, w: ((w, h, c, n), lambda base: base.permute(3, 2, 1, 0)),
    lambda n, c, h, w: ((2 * n + 1, c, h, w), lambda base: base[1::2]),
    lambda n, c, h, w: ((n, h, w, c), lambda base: base.permute(0, 3, 1, 2)),  # Channels last.
    lambda n, c, h, w: ((n + 1, c, h, w), lambda base: base[1:]),
]


@on_ranks(3)
def test_strided_tensors_get_the_logical_result_and_keep_their_gaps():
    # Each tensor has the next layout, and each rank is at another place in the list.
    layouts = itertools.islice(itertools.cycle(LAYOUTS), dist.get_rank(), None)
    laid = []

    def lay(tensor):
        shape, view_of = next(layouts)(*tensor.shape)
        base = noise(len(laid), *shape, dtype=tensor.dtype)
        laid.append((base, base.clone(), view_of))
        return view_of(base).copy_(tensor)

    for way in WAYS:
        for dtype in (torch.float32, torch.uint16, torch.complex64):
            check_reductions(way, dtype, ReduceOp.SUM, (2, 3, 4, 2), lay)
            check_moves(way, dtype, (2, 3, 4, 2), lay)
        check_moves(way, torch.float8_e5m2, (2, 3, 4, 2), lay)
    for base, before, view_of in laid:
        view_of(before).copy_(view_of(base))
        assert_same(base, before)


@on_ranks(2)
def test_views_parameters_and_inference_tensors():
    rank, size = rank_and_size()
    values = [noise(each, 4, 3, dtype=torch.complex64) for each in range(size)]
    for way in WAYS:
        out = torch.empty(8, 3, dtype=torch.complex64)
        way(all_gather_single, out, values[rank].real[:1].expand(4, 3).to(torch.complex64))
        assert_same(out.real, torch.cat([each.real[:1].expand(4, 3) for each in values]))
        way(all_gather_single, out := torch.empty(8), torch.tensor(rank + 1.0).expand(4))
        assert out.tolist() == [1] * 4 + [2] * 4
        way(reduce_scatter_single, out := values[0][:2].clone(), values[rank].conj())
        assert torch.equal(out, sum(values).conj()[2 * rank : 2 * rank + 2])

        way(dist.all_reduce, parameter := torch.nn.Parameter(noise(rank, 4, 3).t()))
        assert_same(parameter, reduced([noise(each, 4, 3).t() for each in range(size)]))
        with torch.inference_mode():
            work = dist.all_reduce(data := noise(rank, 4, 3).t(), async_op=True)
        work.wait()
        assert_same(data, parameter)


@on_ranks(2, 3)
def test_in_place_and_overlapping_buffers():
    rank, size = rank_and_size()
    wholes = [noise(each, size * 6) for each in range(size)]
    own = slice(6 * rank, 6 * rank + 6)
    for way, part in itertools.product(WAYS, [own, slice(0, 6), slice(1, 7)]):
        way(all_gather_single, data := wholes[rank].clone(), data[part])
        starts = [6 * each if part is own else part.start for each in range(size)]
        expected = torch.cat([whole[at : at + 6] for whole, at in zip(wholes, starts, strict=True)])
        assert_same(data, expected)
        way(dist.all_gather, list((data := wholes[rank].clone()).split(6)), data[part])
        assert_same(data, expected)
        data = wholes[rank].clone()
        way(reduce_scatter_single, data[part], data)
        assert_same(data[part], reduced(wholes)[own])
        way(dist.all_to_all_single, data := wholes[rank].clone(), data)
        assert_same(data, torch.cat([whole[own] for whole in wholes]))


@on_ranks(2, 3)
def test_uneven_splits():
    rank, size = rank_and_size()
    ranks = range(size)
    for way, dtype in zip(WAYS, [torch.float64, torch.complex64, torch.uint64], strict=True):
        # Some blocks are empty, and those of rank 0 are all alike.
        rows = [[2 if i == 0 else (i * j + i) % 4 for j in ranks] for i in ranks]
        blocks = [[noise([i, j], rows[i][j], 2, dtype=dtype) for j in ranks] for i in ranks]
        mine = [each[rank] for each in blocks]
        way(dist.all_to_all, outs := [torch.empty_like(each) for each in mine], blocks[rank])
        assert_same(outs, mine)
        out = torch.empty_like(torch.cat(mine))
        sizes = [len(each) for each in mine]
        way(
            dist.all_to_all_single,
            out,
            torch.cat(blocks[rank]),
            sizes,
            rows[rank] if rank else None,
        )
        assert_same(out.split(sizes), mine)

        parts = [[noise([i, j], 2 * j, 3, dtype=dtype) for j in ranks] for i in ranks]
        way(dist.all_gather, outs := [torch.empty_like(each) for each in parts[0]], parts[0][rank])
        assert_same(outs, parts[0])
        way(dist.reduce_scatter, out := torch.empty_like(parts[0][rank]), parts[rank])
        assert_same(out, reduced([each[rank] for each in parts]))


@on_ranks(3)
def test_premul_sum_scales_each_input_by_its_own_factor():
    rank, size = rank_and_size()
    wholes = [noise(each, 12) for each in range(size)]
    total = sum(whole * (each + 0.5) for each, whole in enumerate(wholes))
    for way, factor in zip(WAYS, [rank + 0.5, torch.tensor([rank + 0.5]), rank + 0.5], strict=True):
        op = dist._make_nccl_premul_sum(factor)
        way(dist.all_reduce, data := wholes[rank].clone(), op)
        assert torch.equal(data, total)
        way(dist.reduce, data := wholes[rank].clone(), 1, op)
        assert torch.equal(data, total if rank == 1 else wholes[rank])
        way(reduce_scatter_single, out := torch.empty(4), data := wholes[rank].clone(), op)
        assert torch.equal(out, total.split(4)[rank]) and torch.equal(data, wholes[rank])


@on_ranks(2, 3)
def test_coalesced_forms():
    rank, size = rank_and_size()
    small = [((2 * size,), torch.float32), ((size, 0), torch.float32), ((size, 5), torch.float32)]
    for kinds in (small, small[:1], [*small, ((size * 9000,), torch.int64)]):
        every = [
            [noise([each, i], *shape, dtype=dtype) for i, (shape, dtype) in enumerate(kinds)]
            for each in range(size)
        ]
        by_tensor = list(zip(*every, strict=True))
        totals = [reduced(tensors) for tensors in by_tensor]
        for is_async in (False, True):
            with dist._coalescing_manager(async_ops=is_async) as manager:
                for tensor in (data := [each.clone() for each in every[rank]]):
                    dist.all_reduce(tensor)
            manager.wait()
            assert_same(data, totals)

            outs = [torch.empty_like(torch.cat(tensors)) for tensors in by_tensor]
            with dist._coalescing_manager(async_ops=is_async) as manager:
                for out, tensor in zip(outs, every[rank], strict=True):
                    all_gather_single(out, tensor)
            manager.wait()
            assert_same(outs, [torch.cat(tensors) for tensors in by_tensor])

            parts = [total.tensor_split(size)[rank] for total in totals]
            outs = [torch.empty_like(part) for part in parts]
            with dist._coalescing_manager(async_ops=is_async) as manager:
                for out, tensor in zip(outs, every[rank], strict=True):
                    reduce_scatter_single(out, tensor)
            manager.wait()
            assert_same(outs, parts)

    every = [[noise([each, i], i + 1, 2) for i in range(3)] for each in range(size)]
    outs = [[torch.empty_like(tensor) for tensor in tensors] for tensors in every]
    dist.all_gather_coalesced(outs, every[rank])
    assert_same(outs, every)


@on_ranks(1, 3)
def test_sparse_tensors_are_summed():
    rank, size = rank_and_size()

    def sparse(each):
        # Rank 1 has no entries, and the others have one index twice.
        indices = torch.tensor([[0, 2 + each, 0], [1, each, 1]])[:, : 0 if each == 1 else 3]
        values = noise(each, indices.shape[1], 4)
        return torch.sparse_coo_tensor(indices, values, (6, 3, 4), check_invariants=True)

    for way in WAYS:
        way(dist.all_reduce, data := sparse(rank))
        assert torch.equal(data.to_dense(), sum(sparse(each).to_dense() for each in range(size)))


@on_ranks(3)
def test_object_collectives():
    rank, size = rank_and_size()
    objects = [{"rank": each, "text": "x" * 1000 * each} for each in range(size)]
    dist.all_gather_object(found := [None] * size, objects[rank])
    assert found == objects
    dist.gather_object(objects[rank], found := [None] * size if rank == 1 else None, dst=1)
    assert found == (objects if rank == 1 else None)
    dist.scatter_object_list(found := [None], objects if rank == 2 else None, src=2)
    assert found == [objects[rank]]
    dist.broadcast_object_list(found := objects[:] if rank == 1 else [None] * size, src=1)
    assert found == objects
    if rank == 2:
        dist.send_object_list(objects, dst=0)
    elif rank == 0:
        assert dist.recv_object_list(found := [None] * size, src=2) == 2
        assert found == objects


@pytest.mark.usefixtures("first_use")
def test_large_calls_stay_within_the_programs_threads(monkeypatch):
    def workers():
        return sum(
            task.read_text() == "shoal-worker\n" for task in Path("/proc/self").glob("task/*/comm")
        )

    def body():
        # Made first, since PyTorch's own threads do not survive the fork.
        torch.set_num_threads(1)
        data = torch.ones(1 << 20)
        for threads in (1, 3):
            torch.set_num_threads(threads)
            dist.all_reduce(data)
            eventually(lambda threads=threads: workers() == threads - 1)
        torch.set_num_threads(1)
        assert torch.equal(data, torch.full_like(data, 4))

    monkeypatch.setenv("SHOAL_THREADS", "8")
    run_job(body, 2)
