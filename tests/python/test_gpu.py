"""Tensors on a GPU that all ranks share, through the host and with SHOAL_DEVICE=cuda.

The same bodies run on a real GPU, if there is one, and on a stand-in.
"""

import ctypes
import itertools
import os
import signal
import threading
from datetime import timedelta

import pytest
import shoal
import shoal.fused
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
from gpus import RealGpu, StandIn
from ranks import eventually, run_job, store_barrier
from test_collectives import LAYOUTS, WAYS, check_moves, check_reductions
from test_jobs import batches, network, own_share, train
from test_moe import check_device
from torch.distributed import DistBackendError, ReduceOp
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.functional import cross_entropy, layer_norm, rms_norm
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close
from values import (
    all_gather_single,
    assert_same,
    noise,
    rank_and_size,
    reduce_scatter_single,
    reduced,
)

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning")


@pytest.fixture(scope="module", params=["stand-in", "real"])
def gpu(request, first_use, tmp_path_factory):
    return RealGpu() if request.param == "real" else StandIn(tmp_path_factory.mktemp("stand-in"))


@pytest.fixture(params=["cpu", "cuda"])
def run(request, gpu, monkeypatch):
    """Runs a job on one of the two paths."""
    monkeypatch.setenv("SHOAL_DEVICE", request.param)

    def start(body, size, **options):
        run_job(body, size, gpu.backend, prepare=gpu.start, **options)

    return start


def is_direct():
    return os.environ["SHOAL_DEVICE"] == "cuda"


def check_every_call(gpu):
    layouts = itertools.islice(itertools.cycle(LAYOUTS), dist.get_rank(), None)

    def plain(tensor):
        return tensor.to(gpu.device)

    def strided(tensor):
        shape, view_of = next(layouts)(*tensor.shape)
        return view_of(torch.empty(shape, dtype=tensor.dtype, device=gpu.device)).copy_(tensor)

    kinds = [
        (torch.bfloat16, ReduceOp.AVG),
        (torch.int64, ReduceOp.MAX),
        (torch.complex64, ReduceOp.SUM),
    ]
    for way, (dtype, op) in zip(WAYS, kinds, strict=True):
        for lay, shape in [(plain, (5, 3)), (plain, (0,)), (strided, (2, 3, 4, 2))]:
            check_reductions(way, dtype, op, shape, lay)
            check_moves(way, dtype, shape, lay)
    check_moves(WAYS[1], torch.float8_e5m2, (2, 3, 4, 2), strided)


def check_other_forms(gpu):
    rank, size = rank_and_size()
    wholes = [noise(each, 6 * size) for each in range(size)]
    total, own = reduced(wholes), slice(6 * rank, 6 * rank + 6)

    def mine():
        return wholes[rank].to(gpu.device)

    for way in WAYS:
        # In place, as FSDP2 does, and overlapping.
        way(all_gather_single, data := mine(), data[own])
        assert_same(data, torch.cat([each.split(6)[i] for i, each in enumerate(wholes)]))
        way(all_gather_single, data := mine(), data[1:7])
        assert_same(data, torch.cat([each[1:7] for each in wholes]))
        way(reduce_scatter_single, (data := mine())[own], data, dist._make_nccl_premul_sum(0.5))
        assert_same(data[own], total[own] / 2)
        # Rank i gets i + 1 elements of every rank.
        splits, start = list(range(1, size + 1)), rank * (rank + 1) // 2
        out = torch.empty(size * (rank + 1), device=gpu.device)
        way(dist.all_to_all_single, out, mine()[: sum(splits)], [rank + 1] * size, splits)
        assert_same(out, torch.cat([each[start : start + rank + 1] for each in wholes]))

    for is_async in (False, True):
        with dist._coalescing_manager(async_ops=is_async) as manager:
            for tensor in (tensors := [mine(), mine()[::2]]):
                dist.all_reduce(tensor)
        manager.wait()
        assert_same(tensors, [total, total[::2]])
    assert_same(functional.all_reduce(mine(), "sum", dist.group.WORLD).wait(), total)

    out = torch.empty(2 * len(total), device=gpu.device)[::2]
    with dist._coalescing_manager(device=gpu.device, async_ops=True) as manager:
        dist.isend(mine(), (rank + 1) % size)
        dist.irecv(out, (rank - 1) % size)
    manager.wait()
    assert_same(out, wholes[rank - 1])
    if rank == 0:
        assert dist.recv(out, tag=3) == 1
        assert_same(out, wholes[1])
    elif rank == 1:
        dist.send(mine(), 0, tag=3)

    pair = dist.new_group([0, size - 1])
    if rank in (0, size - 1):
        dist.all_reduce(data := mine(), group=pair)
        assert_same(data, wholes[0] + wholes[-1])
    with pytest.raises(DistBackendError, match="must be on one device"):
        all_gather_single(torch.empty(size), mine()[:1])
    if gpu.device.type == "cuda":
        dist.all_reduce(data := mine().to_sparse())
        assert torch.equal(data.to_dense().cpu(), total)


def check_fused_calls(gpu):
    rank, size = rank_and_size()
    inputs, other = [noise(each, 3, 8) for each in range(size)], noise([rank, 1], 3 * size, 8)
    own, weight = inputs[rank].to(gpu.device), noise(7, 8)
    out = shoal.fused.all_gather_add(own, other.to(gpu.device))
    assert_same(out, torch.cat(inputs) + other)
    out, total = shoal.fused.all_reduce_add_rms_norm(own, own.clone(), weight.to(gpu.device))
    assert_same(total, sum(inputs) + inputs[rank])
    assert_close(out.cpu(), rms_norm(total.cpu(), (8,), weight, 1e-6))
    if is_direct():
        with pytest.raises(DistBackendError, match="only on the CPU"):
            shoal.fused.matmul_all_reduce(own, own.t())


def test_every_call_gives_the_result_of_the_cpu(gpu, run):
    run(lambda: (check_every_call(gpu), check_other_forms(gpu), check_fused_calls(gpu)), 3)


def test_experts_get_a_devices_tokens_through_the_host(gpu, run):
    run(lambda: check_device(gpu.device), 3)


def test_every_call_works_between_hosts(gpu, run, monkeypatch):
    monkeypatch.setenv("SHOAL_TRANSPORT", "tcp")
    run(lambda: check_other_forms(gpu), 2)


def check_stream_order(gpu):
    """One rank's stream is late in writing the input, and each reads the output on another."""
    rank, size = rank_and_size()
    total = reduced([noise(each, 40, 30) for each in range(size)])
    fresh = noise(rank, 40, 30).to(gpu.device)
    writer, reader = torch.Stream(gpu.device), torch.Stream(gpu.device)

    def by_callback(work):
        return work.get_future().then(lambda done: done.value()[0].clone()).wait()

    def by_future(work):
        return work.get_future().wait()[0].clone()

    def by_wait(work):
        return work.wait() and data.clone()

    def by_polling(work):
        eventually(work.is_completed)
        return data.clone()

    ways = itertools.product([None, by_wait, by_future, by_callback, by_polling], [1, 2])
    for turn, (way, stride) in enumerate(ways):
        data = torch.zeros(40, 30 * stride, device=gpu.device)[:, ::stride]
        torch.accelerator.synchronize()
        with writer:
            if rank == turn // 2 % size:
                gpu.hold_stream(30)
            data.copy_(fresh)
            work = dist.all_reduce(data, async_op=way is not None)
        with reader if way else writer:
            assert_same(way(work) if way else data.clone(), total, (way, stride))


def check_freed_memory(gpu):
    """Rank 0 frees its input and fills new tensors while the call still waits for rank 1."""
    rank, size = rank_and_size()
    parts = [noise(each, 1000) for each in range(size)]
    junk = torch.full((2000,), 99.0).to(gpu.device)
    for stride in (1, 2):
        out = torch.empty(size * 1000, device=gpu.device)
        data = torch.empty(1000 * stride, device=gpu.device)[::stride].copy_(parts[rank])
        torch.accelerator.synchronize()
        if rank == 1:
            gpu.hold_stream(100)
        work = all_gather_single(out, data, async_op=True)
        del data
        with torch.Stream(gpu.device):
            work.wait()
        others = [junk[:count].clone() for count in (1000, 1000, 2000)]
        work.wait()
        assert_same(
            [out, *others], [torch.cat(parts), *(junk[:n].cpu() for n in (1000, 1000, 2000))]
        )


def check_freed_output(gpu):
    """A new tensor may get the memory of an output to which another stream still delivers."""
    junk = torch.full((6000,), 99.0).to(gpu.device)
    for _ in range(5):
        work = dist.all_reduce(junk.clone()[::2], async_op=True)
        with torch.Stream(gpu.device):
            work.wait()
        del work
        other = junk.clone()
        torch.accelerator.synchronize()
        assert_same(other, junk.cpu())


def check_order_of_calls(gpu):
    rank, size = rank_and_size()
    data = torch.ones(100).to(gpu.device)
    if rank == 1:
        gpu.hold_stream(30)
    work = dist.all_reduce(data, async_op=True)
    dist.barrier()
    with torch.Stream(gpu.device):
        assert data.cpu().tolist() == [size] * 100
    assert work.is_completed()

    # What the stream writes before the call must not land on its result.
    received = torch.full((100,), float(rank)).to(gpu.device)
    if rank == 1:
        gpu.hold_stream(30)
        received.copy_(data)
    dist.broadcast(received, 0, async_op=True).wait()
    assert received.cpu().tolist() == [0] * 100

    # Rank 1 has not made the call, so neither the call nor the wait's limit may wait for it.
    if rank == 0:
        work = dist.all_reduce(data, async_op=True)
        assert not work.is_completed()
        with pytest.raises(DistBackendError, match="The call goes on"):
            work.wait(timedelta(milliseconds=10))
    store_barrier("started")
    if rank != 0:
        work = dist.all_reduce(data, async_op=True)
    work.wait()
    assert data.cpu().tolist() == [size**2] * 100


def test_streams_and_the_allocator_are_respected(gpu, run, monkeypatch, capfd):
    monkeypatch.setenv("SHOAL_LOG", "info")
    checks = check_stream_order, check_freed_memory, check_freed_output, check_order_of_calls
    run(lambda: [check(gpu) for check in checks], 2)
    assert capfd.readouterr().err.count("stay there" if is_direct() else "through host memory") == 2


def test_a_mismatch_a_timeout_and_a_killed_rank_are_named(gpu, run):
    def body():
        rank, _ = rank_and_size()
        data = torch.ones(100).to(gpu.device)
        first, second = dist.new_group(), dist.new_group(timeout=timedelta(milliseconds=200))
        with pytest.raises(DistBackendError, match=r"99 x float32"):
            dist.all_reduce(data[: 100 - rank], group=first, async_op=True).get_future().wait()
        if rank == 0:
            with pytest.raises(DistBackendError, match=r"timeout.*waiting for rank 1"):
                dist.all_reduce(data, group=second)
        dist.all_reduce(data)
        dist.barrier()
        store_barrier("all done")
        if rank == 1:
            os.kill(os.getpid(), signal.SIGKILL)
        with pytest.raises(DistBackendError, match="rank 1 died"):
            dist.all_reduce(data)
        assert data.cpu().tolist() == [2] * 100

    run(body, 2, killed=[1])


def test_a_call_that_ends_during_a_graph_capture_does_not_break_it(gpu, run):
    def body():
        driver, global_mode = ctypes.CDLL("libcuda.so.1"), 0
        stream, graph, has_ended = ctypes.c_void_p(), ctypes.c_void_p(), threading.Event()
        data = torch.ones(100).to(gpu.device)
        if dist.get_rank() == 0:
            future = dist.all_reduce(data, async_op=True).get_future()
            future.add_done_callback(lambda _: has_ended.set())
            assert driver.cuStreamCreateWithPriority(ctypes.byref(stream), 1, 0) == 0
            assert driver.cuStreamBeginCapture_v2(stream, global_mode) == 0
            store_barrier("capturing")
            assert has_ended.wait(60)
            assert driver.cuStreamEndCapture(stream, ctypes.byref(graph)) == 0
            future.wait()
        else:
            store_barrier("capturing")
            dist.all_reduce(data)
        assert data.cpu().tolist() == [2] * 100

    run(body, 2)


def check_training(gpu):
    inputs = torch.cat([batches(), batches().flip(1) / 2], 1)
    expected = train(network(), inputs)
    shares = [own_share(batch).to(gpu.device) for batch in inputs]

    def check(model):
        assert_close([each.cpu() for each in train(model, shares)], expected)

    model = network()
    # Rank 0's parameters must replace these.
    model[0].weight.data += dist.get_rank()
    check(DistributedDataParallel(model.to(gpu.device), bucket_cap_mb=0.0001))

    model = network().to(gpu.device)
    mesh = init_device_mesh(gpu.device.type, (dist.get_world_size(),))
    for part in (model[0], model[2], model):
        fully_shard(part, mesh=mesh)
    check(model)


def check_distributed_tensors(gpu):
    size = dist.get_world_size()
    mesh = shoal.Mesh((size // 2, 2), ("dp", "tp"))
    torch.manual_seed(4)
    wholes = [torch.randn(shape, dtype=torch.float64) for shape in [(9, 6), (6, 10), (10, 7)]]
    layouts = [mesh.layout("dp", None), mesh.layout(None, "tp"), mesh.layout("tp", None)]
    labels = torch.arange(9) % 7

    def model(x, first, second, labels):
        hidden = layer_norm(x @ first, (10,)).tanh()
        best, places = hidden.topk(3)
        loss = cross_entropy(hidden @ second, labels) + best.softmax(0).square().sum()
        loss.backward()
        return [loss, places, x.grad, first.grad, second.grad]

    pairs = zip(wholes, layouts, strict=True)
    parts = [shoal.distribute(x.to(gpu.device), layout).requires_grad_() for x, layout in pairs]
    found = model(*parts, shoal.distribute(labels.to(gpu.device), mesh.layout("dp")))
    found.append(parts[0].redistribute(mesh.layout("tp", "dp")))
    assert all(each.local.device == gpu.device for each in found)
    expected = model(*(each.requires_grad_() for each in wholes), labels)
    assert_close([each.full().cpu() for each in found], [*expected, wholes[0]])


@pytest.mark.parametrize("size", [2, 4, 8])
def test_training_gives_the_result_of_one_process(gpu, run, size):
    run(lambda: (check_training(gpu), check_distributed_tensors(gpu)), size)


@pytest.mark.usefixtures("first_use")
def test_a_misspelt_device_is_refused(monkeypatch):
    def body():
        with pytest.raises(DistBackendError, match=r'"gpu" is not a valid SHOAL_DEVICE.*cpu, cuda'):
            dist.new_group(backend="shoal")

    monkeypatch.setenv("SHOAL_DEVICE", "gpu")
    run_job(body, 1, "gloo")
