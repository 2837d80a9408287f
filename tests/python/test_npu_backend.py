"""The backend "hccl" of the torch_npu stand-in. Only forked ranks import it, as it is global."""

import contextlib
import ctypes
import os
import sys
import threading

import pytest
import shoal
import torch
import torch._dynamo  # Once here, and not in every rank.
import torch.distributed as dist
from npus import on_npus, start_npu
from ranks import eventually, run_job, store_barrier
from torch.distributed import ReduceOp
from values import (
    all_gather_single,
    assert_same,
    noise,
    rank_and_size,
    reduce_scatter_single,
    reduced,
)

LOG_LINE = "Create sub hccl comm by hcclCreateSubCommConfig success"
ARITHMETIC = [ReduceOp.SUM, ReduceOp.AVG, ReduceOp.PRODUCT, ReduceOp.MIN, ReduceOp.MAX]


def fails(words):
    return pytest.raises(RuntimeError, match=words)


def backend_of(group=None):
    return (group or dist.group.WORLD)._get_backend(torch.device("npu"))


def hccl_class():
    return sys.modules["torch_npu"]._C._distributed_c10d.ProcessGroupHCCL


def named(name):
    options = hccl_class().Options()
    options.hccl_config = {"group_name": name, "hccl_buffer_size": 200}
    return options


def inputs(*shape, dtype=torch.float32):
    """Every rank's tensor on the CPU, and a copy of this rank's on its npu."""
    rank, size = rank_and_size()
    everyones = [noise(each, *shape, dtype=dtype) for each in range(size)]
    return everyones, everyones[rank].npu()


def check_sums(group=None):
    ranks = dist.get_process_group_ranks(group or dist.group.WORLD)
    everyones, own = inputs(5)
    dist.all_reduce(own, group=group)
    assert_same(own, reduced([everyones[rank] for rank in ranks]))


@pytest.mark.parametrize("async_op", [False, True])
@on_npus(3)
def test_every_collective_gives_the_references_result(async_op):
    rank, size = rank_and_size()

    def call(function, *arguments, **named):
        work = function(*arguments, **named, async_op=async_op)
        assert work.wait() if async_op else work is None

    for dtype in (torch.float32, torch.bfloat16, torch.int64):
        for columns in (2, 3000):
            everyones, own = inputs(size, columns, dtype=dtype)
            total, stacked = reduced(everyones), torch.stack(everyones)
            for op in ARITHMETIC:
                call(dist.all_reduce, data := own.clone(), op)
                assert_same(data, reduced(everyones, op))
            call(dist.reduce, data := own.clone(), 1)
            assert_same(data, total if rank == 1 else own)
            call(dist.broadcast, data := own.clone(), 2)
            assert_same(data, everyones[2])
            call(dist.all_gather, parts := [torch.zeros_like(own) for _ in everyones], own)
            assert_same(parts, everyones)
            call(all_gather_single, whole := own.new_zeros(size * size, columns), own)
            assert_same(whole, torch.cat(everyones))
            parts = [torch.zeros_like(own) for _ in everyones] if rank == 1 else None
            call(dist.gather, own, parts, 1)
            assert_same(parts or [], everyones if rank == 1 else [])
            call(dist.scatter, row := own.new_zeros(columns), list(own) if rank == 1 else None, 1)
            assert_same(row, everyones[1][rank])
            call(dist.reduce_scatter, row := own.new_zeros(columns), [r.clone() for r in own])
            assert_same(row, total[rank])
            call(reduce_scatter_single, row := own.new_zeros(1, columns), own)
            assert_same(row[0], total[rank])
            call(dist.all_to_all_single, data := torch.zeros_like(own), own)
            assert_same(data, stacked[:, rank])
            call(dist.all_to_all, rows := [own.new_zeros(columns) for _ in own], list(own))
            assert_same(rows, list(stacked[:, rank]))
            call(dist.all_reduce, (data := own.clone())[:, ::2])
            expected = everyones[rank].clone()
            expected[:, ::2] = total[:, ::2]
            assert_same(data, expected)
    call(dist.barrier, device_ids=[rank + 1])


@on_npus(3)
def test_sends_and_objects_arrive():
    rank, size = rank_and_size()
    ahead, behind = (rank + 1) % size, (rank - 1) % size
    everyones, own = inputs(40, 500)
    work = dist.isend(own.t(), ahead, tag=3)
    dist.recv(data := own.new_zeros(500, 40), behind, tag=3)
    work.wait()
    assert_same(data, everyones[behind].t())
    data = torch.zeros_like(own)
    pair = [dist.P2POp(dist.irecv, data, ahead), dist.P2POp(dist.isend, own, behind)]
    for work in dist.batch_isend_irecv(pair):
        work.wait()
    assert_same(data, everyones[ahead])

    dist.all_gather_object(objects := [None] * size, {"rank": "x" * rank})
    assert objects == [{"rank": "x" * each} for each in range(size)]
    dist.broadcast_object_list(objects := [rank, own], 1)
    assert objects[0] == 1
    assert_same(objects[1], everyones[1])
    dist.scatter_object_list(objects := [None], ["a", "b", "c"], 2)
    assert objects == ["abc"[rank]]


@pytest.mark.parametrize("backend", ["hccl", "shoal"])
@pytest.mark.usefixtures("first_use")
def test_a_call_uses_the_tensors_own_memory(backend):
    def body():
        rank = dist.get_rank()
        data = torch.full([100_000], 1.0, device="npu")
        if rank == 1:
            store_barrier("started")
        work = dist.broadcast(data, 1, async_op=True) if rank == 0 else None
        if rank == 0:
            store_barrier("started")
            # A staged result would reach the tensor only when somebody finished the Work.
            memory = (ctypes.c_float * len(data)).from_address(data.data_ptr())
            eventually(lambda: memory[0] == memory[-1] == 2)
            work.wait()
        else:
            dist.broadcast(data * 2, 1)

    run_job(body, 2, backend, prepare=start_npu)


@pytest.mark.parametrize("backend", ["hccl", "shoal"])
@pytest.mark.usefixtures("first_use")
def test_shoals_own_calls_take_npu_tensors(backend):
    def body():
        rank = dist.get_rank()
        torch.npu.set_device(rank + 1)
        everyones, own = inputs(4, 6)
        total = reduced(everyones)
        assert_same(shoal.ops.all_reduce_(own.clone()), total)
        assert_same(shoal.ops.all_gather(own, dim=1), torch.cat(everyones, 1))
        assert_same(shoal.ops.reduce_scatter(own), total.chunk(2)[rank])
        assert_same(shoal.fused.all_gather_add(own, own.new_ones(8, 6)), torch.cat(everyones) + 1)
        normed, summed = shoal.fused.all_reduce_add_rms_norm(own, own, own.new_ones(6))
        assert_same(summed, total + everyones[rank])
        torch.testing.assert_close(normed.cpu(), torch.rms_norm(summed.cpu(), [6], eps=1e-6))
        result = shoal.ops.all_reduce(own.requires_grad_())
        assert result.device == normed.device == own.device
        result.backward(own.detach())
        assert_same(own.grad, total)

    run_job(body, 2, backend, prepare=start_npu)


@on_npus(2)
def test_dispatch_and_combine_copy_no_tokens():
    rank, (everyones, own) = dist.get_rank(), inputs(4, 16)
    ids = torch.full([4, 1], 1 - rank, dtype=torch.int32, device="npu")
    weights, out = own.new_ones(4, 1), torch.empty_like(own)
    with torch.profiler.profile(record_shapes=True) as profile:
        rows, _, routing = shoal.moe.dispatch(own, ids, 2)
        shoal.moe.combine(rows, routing, weights, out=out)
    assert "shoal:dispatch" in {event.name for event in profile.events()}
    copied = [event.input_shapes[0] for event in profile.events() if event.name == "aten::copy_"]
    assert copied == [[1]], "only the counts"
    assert rows.device == own.device
    assert_same([rows, out], [everyones[1 - rank], own])


@on_npus(2)
def test_a_callback_runs_on_its_ranks_device_and_may_make_calls():
    everyones, own = inputs(7)

    def again(future):
        assert dist.get_rank() == 1 or threading.current_thread() is not threading.main_thread()
        data = future.value()[0] + torch.zeros(7, device="npu")
        dist.all_reduce(data)
        return data

    if dist.get_rank() == 1:
        store_barrier("attached")
    future = dist.all_reduce(own, async_op=True).get_future().then(again)
    if dist.get_rank() == 0:
        store_barrier("attached")
    assert_same(future.wait(), 2 * reduced(everyones))


@pytest.mark.parametrize(
    ("backend", "is_bound"),
    [
        (None, False),
        (None, True),
        ("hccl", True),
        ("cpu:gloo,npu:hccl", False),
        ("cpu:shoal,npu:hccl", False),
        ("npu:hccl,cpu:shoal", True),
    ],
)
@on_npus(2)
def test_each_way_to_start_gives_npu_tensors_to_hccl(backend, is_bound, tmp_path):
    rank = dist.get_rank()
    dist.destroy_process_group()
    device = torch.device("npu", rank + 1) if is_bound else None
    dist.init_process_group(backend, f"file://{tmp_path}/store", None, 2, rank, device_id=device)
    assert dist.Backend.HCCL == dist.get_default_backend_for_device("npu") == "hccl"
    assert dist.is_hccl_available() and dist.is_backend_available("hccl")
    mesh = dist.init_device_mesh("npu", (1, 2), mesh_dim_names=("outer", "inner"))
    groups = [dist.group.WORLD, dist.new_group(), mesh.get_group("inner"), mesh.get_group("outer")]
    # Older versions of PyTorch split only groups that have a backend for CUDA.
    if is_bound and torch.__version__ >= (2, 14):
        groups.append(dist.split_group(split_ranks=[[0], [1]], pg_options=named("alone")))
        assert backend_of(groups[-1]).get_hccl_comm_name(rank) == "alone"
    for group in groups:
        assert type(backend_of(group)) is hccl_class()
        check_sums(group)
    if backend and "cpu" in backend:
        dist.all_reduce(on_cpu := torch.ones(1))
        assert on_cpu == 2
    else:
        with fails("No backend type associated with device type cpu"):
            dist.all_reduce(torch.ones(1))
    dist.barrier()
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1).npu())
    model(torch.full([1, 1], 2.0 * rank + 1, device="npu")).sum().backward()
    assert model.module.weight.grad.item() == 2


@pytest.mark.parametrize("chip", ["", "Ascend910B3"])
@pytest.mark.usefixtures("first_use")
def test_uint8_and_bool_reduce_as_if_widened(chip, monkeypatch):
    def body():
        for dtype in (torch.uint8, torch.bool):
            everyones, own = inputs(200, dtype=dtype)
            for op in ARITHMETIC:
                expected = reduced([each.int() for each in everyones], op).to(dtype)
                dist.all_reduce(data := own.clone(), op)
                assert_same(data, expected, op)
                dist.reduce(data := own.clone(), 0, op)
                assert_same(data, own if dist.get_rank() else expected, op)
        wide = torch.ones(3, dtype=torch.float64, device="npu")
        with fails(f"{chip}.* cannot reduce float64") if chip else contextlib.nullcontext():
            dist.all_reduce(wide)

    monkeypatch.setenv("SHOAL_SOC", chip)
    run_job(body, 3, "hccl", prepare=start_npu)


@on_npus(2)
def test_what_torch_npu_refuses_is_refused_before_anything_is_sent():
    import torch_npu

    data = torch.ones(4, 2, dtype=torch.int32, device="npu")
    internal = torch_npu.npu_format_cast(torch.ones(4, 2, device="npu"), 29)
    offset = "^For a tensor of internal format, it's storage_offset must be 0"
    splits = "^Split sizes doesn't match total dim 0 size"
    uneven = torch_npu.distributed
    refusals = [
        ("BAND", lambda: dist.all_reduce(data, ReduceOp.BAND)),
        ("BOR", lambda: dist.reduce(data, 0, ReduceOp.BOR)),
        ("BXOR", lambda: dist.reduce_scatter(data, [data + 1, data + 2], ReduceOp.BXOR)),
        ("BXOR", lambda: reduce_scatter_single(data[:2].clone(), data, ReduceOp.BXOR)),
        ("any source", lambda: dist.recv(data)),
        ("only npu tensors", lambda: backend_of().allreduce([data.cpu()])),
        ("one device", lambda: all_gather_single(data, data[:2].to("npu:5"))),
        (splits, lambda: dist.all_to_all_single(data + 1, data, [2, 2], [1, 2])),
        (splits, lambda: dist.all_to_all_single(data + 1, data, [2, 3], [2, 2])),
        (splits, lambda: dist.all_to_all_single(data[:3] + 1, data[:3])),
        (offset, lambda: dist.all_reduce(internal[1:])),
        (offset, lambda: dist.send(internal[1:], 1)),
        (offset, lambda: all_gather_single(internal[2:], data[0:1].float())),
        (offset, lambda: shoal.ops.all_reduce_(internal[1:])),
        ("do not divide 4 rows", lambda: uneven.all_gather_into_tensor_uneven(data, data, [4, 1])),
        ("this rank 2 elements", lambda: uneven.reduce_scatter_tensor_uneven(data, data, [1, 3])),
    ]
    for words, call in refusals if dist.get_rank() == 0 else []:
        with fails(words):
            call()
    check_sums()
    dist.all_reduce(internal[:2])
    assert internal[:, 0].tolist() == [2, 2, 1, 1]


@on_npus(2)
def test_a_reduce_scatter_list_is_cut_or_padded_to_fit():
    rank, size = rank_and_size()
    for length, each, own_count in [(3, 4, 6), (5, 4, 3), (1, 7, 5), (2, 3, 4), (2, 5, 4)]:
        everyones, own = inputs(length, each)
        flat = torch.cat([reduced(everyones).flatten(), torch.zeros(size * own_count)])
        for parts in (list(own), [row.clone() for row in own]):
            dist.reduce_scatter(part := own.new_full([own_count], 99), parts)
            assert_same(part, flat.split(own_count)[rank])
    everyones, own = inputs(5)
    dist.reduce_scatter(part := own.new_zeros(2 + rank), list(own.split([2, 3])))
    assert_same(part, reduced(everyones).split([2, 3])[rank])


@on_npus(3)
def test_the_uneven_calls_count_rows():
    from torch_npu import distributed

    rank = dist.get_rank()
    everyones, own = inputs(6, 4)
    for sizes in ([1, 0, 5], None):
        rows = sizes or [2, 2, 2]
        part = own.new_zeros(rows[rank], 4)
        assert distributed.reduce_scatter_tensor_uneven(part, own, sizes, ReduceOp.MAX) is None
        assert_same(part, reduced(everyones, ReduceOp.MAX).split(rows)[rank])
        whole = torch.zeros_like(own)
        distributed.all_gather_into_tensor_uneven(whole, part, sizes, async_op=True).wait()
        assert_same(whole, reduced(everyones, ReduceOp.MAX))
    expected = reduced([each * (number + 1) for number, each in enumerate(everyones)])
    for factor in (rank + 1, torch.tensor([rank + 1.0], device="npu")):
        dist.all_reduce(data := own.clone(), distributed._make_hccl_premul_sum(factor))
        assert_same(data, expected)


@on_npus(2)
def test_a_group_is_found_by_its_name_while_it_lives():
    from torch_npu.distributed import _group_named

    rank, world = dist.get_rank(), dist.group.WORLD
    group, own = dist.new_group(), dist.new_group(pg_options=named("experts"))
    assert backend_of(own).options.hccl_config == named("experts").hccl_config
    assert backend_of(group).get_hccl_comm_name(rank, init_comm=False) == ""
    check_sums(group)
    name = backend_of(group).get_hccl_comm_name(rank, init_comm=False)
    assert backend_of(own).get_hccl_comm_name(rank) == "experts"
    assert backend_of(own).get_hccl_comm_name(rank, False) == "experts"
    names = [name, "experts", backend_of().get_hccl_comm_name(rank)]
    assert [_group_named(each) for each in names] == [group, own, world]

    twin = dist.new_group(pg_options=named("experts"))
    with fails('2 groups of this rank have the name "experts"'):
        backend_of(twin).get_hccl_comm_name(rank)
    dist.destroy_process_group(own)
    assert _group_named("experts") is twin
    dist.destroy_process_group(group)
    with fails(f'no group of this rank has the name "{name}"'):
        _group_named(name)


@pytest.mark.parametrize(
    ("level", "setting", "parent", "lines"),
    [
        (20, "1", "works", 2),
        (30, "1", "works", 0),
        (20, "0", "works", 0),
        (20, "1", "failed", 0),
    ],
)
@pytest.mark.usefixtures("first_use")
def test_only_a_derived_group_logs_that_it_is(level, setting, parent, lines, monkeypatch, capfd):
    def body():
        import torch_npu

        torch_npu._C._logging._LogContext.GetInstance().setLogs({"torch.distributed": level})
        check_sums()
        if parent == "failed":
            store_barrier("summed")
            backend_of().abort()
        group = dist.new_group([0, 2])
        store_barrier("made")
        os.write(2, b"first call\n")
        store_barrier("marked")
        for _ in range(0 if dist.get_rank() == 1 else 2):
            check_sums(group)

    monkeypatch.setenv("ROOTINFO_SUBCOMM_ENABLE", setting)
    run_job(body, 3, "hccl", prepare=start_npu)
    before, _, after = capfd.readouterr().err.rpartition("first call")
    assert (before.count(LOG_LINE), after.count(LOG_LINE)) == (0, lines)
    assert ("falls back on a full start" in before) == (parent == "failed")


def add_to_gathered_in_c(name, part, addend, result):
    """Returns the status of aclnnAllGatherAdd, on float16 tensors."""
    library = ctypes.CDLL(str(shoal._PREFIX / "ascend/lib64/libopapi.so"))
    library.aclCreateTensor.restype = pointer = ctypes.c_void_p
    number = ctypes.c_int64

    def described(tensor):
        shape, strides = ((number * tensor.dim())(*n) for n in (tensor.shape, tensor.stride()))
        dim, data, float16, plain = number(tensor.dim()), pointer(tensor.data_ptr()), 1, 2
        made = library.aclCreateTensor(
            shape, dim, float16, strides, number(0), plain, shape, dim, data
        )
        return pointer(made)

    a, b, c = map(described, (part, addend, result))
    workspace, executor = ctypes.c_uint64(), pointer()
    outputs = ctypes.byref(workspace), ctypes.byref(executor)
    prepare = library.aclnnAllGatherAddGetWorkspaceSize
    stream = pointer(torch.npu.current_stream().npu_stream)
    status = prepare(a, b, name.encode(), number(2), c, None, *outputs)
    return status or library.aclnnAllGatherAdd(None, workspace, executor, stream)


@on_npus(2)
def test_a_groups_name_works_in_c_between_pytorchs_calls():
    rank, group = dist.get_rank(), dist.new_group()
    name = backend_of(group).get_hccl_comm_name(rank)
    everyones, own = inputs(3, 8, dtype=torch.float16)
    result, data = own.new_zeros(6, 8), own.clone()
    # The two kinds of call start in different orders on the two ranks.
    work = dist.all_reduce(data, group=group, async_op=True) if rank == 0 else None
    assert add_to_gathered_in_c(name, own, torch.ones_like(result), result) == 0
    work.wait() if work else dist.all_reduce(data, group=group)
    assert_same([result, data], [torch.cat(everyones) + 1, reduced(everyones)])
    dist.destroy_process_group(group)
    assert add_to_gathered_in_c(name, own, torch.ones_like(result), result) != 0
