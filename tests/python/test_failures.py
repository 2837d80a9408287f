"""Bad arguments change nothing, and failures arrive as PyTorch's errors with Shoal's words."""

import os
import signal
import threading
import time
from datetime import timedelta

import pytest
import shoal
import torch
import torch.distributed as dist
from ranks import JOB_TIMEOUT, fork, on_ranks, run_job, statuses, store_barrier
from torch.distributed import ReduceOp
from values import all_gather_single, reduce_scatter_single

SHORT_TIMEOUT = timedelta(seconds=0.5)
SUCCESS, TIMEOUT, COMM_ERROR, REMOTE_ERROR = range(4)


def fails(words):
    return pytest.raises(dist.DistBackendError, match=words)


def error_of(group):
    return group._get_backend(torch.device("cpu")).get_error()


def check_works(group=None):
    dist.all_reduce(data := torch.tensor([dist.get_rank(group) + 1]), group=group)
    assert data.item() == sum(range(dist.get_world_size(group) + 1))


def reductions(dtype):
    def ones(count):
        return torch.ones(count).to(dtype)

    return [
        lambda: dist.all_reduce(ones(2)),
        lambda: dist.reduce(ones(2), 0),
        lambda: dist.reduce_scatter(ones(1), [ones(1), ones(1)]),
        lambda: reduce_scatter_single(ones(1), ones(2)),
    ]


@on_ranks(2)
def test_a_bad_argument_is_refused_before_anything_is_sent():
    world, ones, pair = dist.group.WORLD, torch.ones, torch.ones(2)
    float8, premul = pair.to(torch.float8_e4m3fn), dist._make_nccl_premul_sum(2.0)
    freed = ones(2)
    freed.untyped_storage().resize_(0)
    refusals = [
        *(("float8_e5m2 can be moved but not reduced", c) for c in reductions(torch.float8_e5m2)),
        ("float8_e4m3fn", lambda: world.allreduce_coalesced([pair, float8])),
        ("bit_and is not defined for float32", lambda: dist.all_reduce(pair, ReduceOp.BAND)),
        ("avg is not defined for bool", lambda: dist.all_reduce(pair.bool(), ReduceOp.AVG)),
        ("max is not defined for complex64", lambda: world.reduce(pair.cfloat(), 0, ReduceOp.MAX)),
        ("PREMUL_SUM is not defined for int32", lambda: dist.all_reduce(pair.int(), premul)),
        ("only be summed", lambda: dist.all_reduce(pair.to_sparse(), ReduceOp.MAX)),
        ("one tensor, not 2", lambda: world.reduce([pair, pair], dist.ReduceOptions())),
        ("one tensor from each rank", lambda: world.allreduce([pair, pair], ReduceOp.AVG)),
        ("one shape", lambda: world.allreduce([pair, ones(3)])),
        ("both float32 and int32", lambda: world.broadcast([pair, pair.int()])),
        ("expanded", lambda: dist.all_reduce(ones(1).expand(3))),
        ("storage has been freed", lambda: dist.all_reduce(freed)),
        ("the root is rank 2", lambda: world.broadcast(pair, 2)),
        ("the whole has 5", lambda: all_gather_single(ones(5), pair)),
        ("the whole has 3", lambda: reduce_scatter_single(pair, ones(3))),
        ("int32 and float32", lambda: all_gather_single(ones(4).int(), pair)),
        ("3 tensors, but there are 2", lambda: dist.all_gather([ones(2)] * 3, pair)),
        ("differ in size", lambda: dist.gather(pair, [ones(1), ones(3)], 0)),
        ("differ in size", lambda: dist.scatter(pair, [ones(1), ones(3)], 0)),
        ("do not divide 3 rows", lambda: dist.all_to_all_single(ones(3, 2), ones(3, 2))),
        (r"\[3, -1\]", lambda: dist.all_to_all_single(ones(2), pair, [1, 1], [3, -1])),
        ("the tag is -1", lambda: dist.isend(pair, 1, tag=-1)),
        ("the destination is rank 2", lambda: world.send([pair], 2, 0)),
        ("there is no rank -1", lambda: world.recv([pair], -1, 0)),
    ]
    # On one rank alone: had it sent anything, the next call would not match.
    for words, call in refusals if dist.get_rank() == 0 else []:
        with fails(words):
            call()
    check_works()
    assert error_of(world) == SUCCESS


@pytest.mark.usefixtures("first_use")
@pytest.mark.parametrize("chip", ["Ascend910B", "Ascend910_93", "Ascend950"])
def test_a_chips_limits_are_enforced(chip, monkeypatch):
    def body():
        for name in ("uint64", "float64", "uint16", "int64", "bfloat16"):
            dtype = getattr(torch, name)
            refused = ["uint16"] if chip == "Ascend950" else ["uint64", "float64", "uint16"]
            for call in reductions(dtype):
                if name not in refused:
                    call()
                elif dist.get_rank() == 0:
                    with fails(f"{chip}.* cannot reduce {name}"):
                        call()
            dist.broadcast(torch.ones(2).to(dtype), 0)
        # torch_npu widens these two, but not to scatter them.
        for dtype in (torch.uint8, torch.bool):
            dist.all_reduce(torch.ones(2).to(dtype))
            dist.reduce(torch.ones(2).to(dtype), 0)
            shoal.ops.all_reduce(torch.ones(2).to(dtype))
            with fails(f"{chip}.* cannot reduce"):
                shoal.ops.reduce_scatter(torch.ones(2).to(dtype))
        check_works()

    monkeypatch.setenv("SHOAL_SOC", chip)
    run_job(body, 2)


@pytest.mark.usefixtures("first_use")
@pytest.mark.parametrize(
    ("name", "valid"),
    [("SHOAL_SOC", "Ascend950"), ("SHOAL_TIMEOUT", "seconds"), ("SHOAL_ALGORITHM", "ring")],
)
def test_a_misspelt_setting_is_refused_with_what_is_valid(name, valid, monkeypatch):
    def body():
        with fails(f"wrong.*{name}.*{valid}"):
            dist.init_process_group("shoal", store=dist.HashStore(), world_size=1, rank=0)

    monkeypatch.setenv(name, "wrong")
    assert statuses([fork(body)]) == [0]


@on_ranks(2)
def test_a_mismatch_is_named_by_a_call_a_work_and_a_future():
    data = torch.ones(1000 + dist.get_rank())
    groups = [dist.new_group() for _ in range(3)]
    words = r"(?=.*1000 x float32)(?=.*1001 x float32)"
    with fails(words):
        dist.all_reduce(data, group=groups[0])
    work = dist.all_reduce(data, group=groups[1], async_op=True)
    with fails(words):
        work.wait()
    assert work.is_completed()
    with fails(words):
        dist.all_reduce(data, group=groups[2], async_op=True).get_future().wait()
    assert error_of(groups[0]) == COMM_ERROR
    with fails("differ in shape"):
        dist.all_reduce(data.to_sparse())
    check_works()


@on_ranks(2)
def test_each_kind_of_timeout_fails_its_group():
    # A brief timeout also bounds the making of a group.
    store_barrier("started")
    os.environ["SHOAL_TIMEOUT"] = str(SHORT_TIMEOUT.total_seconds())
    by_variable = dist.new_group()
    del os.environ["SHOAL_TIMEOUT"]
    store_barrier("made")
    own, changed, by_call = (
        dist.new_group(timeout=SHORT_TIMEOUT),
        dist.new_group(),
        dist.new_group(),
    )
    changed.set_timeout(SHORT_TIMEOUT)
    options = dist.BarrierOptions()
    options.timeout = SHORT_TIMEOUT
    calls = {
        by_variable: lambda: dist.barrier(by_variable),
        own: lambda: dist.recv(torch.ones(1), 1, own),
        changed: lambda: dist.all_reduce(torch.ones(1), group=changed),
        by_call: lambda: by_call.barrier(options).wait(),
    }
    for group, call in calls.items() if dist.get_rank() == 0 else []:
        with fails("rank 0.* timed out after 0.5 s"):
            call()
        assert error_of(group) == TIMEOUT
    store_barrier("timed out")
    check_works()


@on_ranks(2)
def test_a_timeout_can_be_lengthened_for_a_group_or_a_call():
    changed, by_call = dist.new_group(), dist.new_group()
    for group in (changed, by_call):
        group.set_timeout(SHORT_TIMEOUT)
    changed.set_timeout(JOB_TIMEOUT)
    options = dist.BarrierOptions()
    options.timeout, options.asyncOp = JOB_TIMEOUT, False
    for call in (lambda: dist.barrier(changed), lambda: by_call.barrier(options)):
        time.sleep(dist.get_rank() * 2 * SHORT_TIMEOUT.total_seconds())
        call()
    if dist.get_rank() == 0:
        with fails("timed out after 0.5 s"):
            dist.barrier(by_call)
    store_barrier("timed out")


@on_ranks(2)
def test_a_wait_that_times_out_leaves_the_call_running():
    if dist.get_rank() == 1:
        store_barrier("timed out")
    work = dist.all_reduce(data := torch.tensor([dist.get_rank() + 1]), async_op=True)
    if dist.get_rank() == 0:
        with fails("timed out after 0.05 s"):
            work.wait(timedelta(milliseconds=50))
        store_barrier("timed out")
    work.wait()
    assert data.item() == 3


@on_ranks(2)
def test_abort_frees_a_blocked_thread_and_spares_other_groups():
    group = dist.new_group()
    store_barrier("made")
    if dist.get_rank() == 0:
        future = dist.barrier(group, async_op=True).get_future()
        threading.Timer(0.1, group.abort).start()
        with fails("rank 0.* aborted"):
            dist.all_reduce(torch.ones(1), group=group)
        with fails("rank 0.* aborted"):
            future.wait()
    check_works()
    dist.distributed_c10d._abort_process_group()


@on_ranks(3, killed=[1])
def test_survivors_name_the_killed_rank_and_shrink():
    check_works()
    store_barrier("checked")
    if dist.get_rank() == 1:
        os.kill(os.getpid(), signal.SIGKILL)
    with fails("rank 1"):
        dist.all_reduce(torch.ones(1 << 20))
    assert error_of(dist.group.WORLD) == REMOTE_ERROR
    old_rank = dist.get_rank()
    dist.shrink_group([1])
    assert (dist.get_rank(), dist.get_world_size()) == (old_rank // 2, 2)
    check_works()
    check_works(dist.new_group())


@on_ranks(3)
def test_a_living_rank_can_be_left_out():
    if dist.get_rank() != 0:
        check_works(dist.shrink_group([0], shrink_flags=dist.distributed_c10d.SHRINK_ABORT))


@on_ranks(2)
def test_destroying_a_group_finishes_collectives_and_drops_receives():
    rank = dist.get_rank()
    if rank == 0:
        receive = dist.irecv(torch.ones(1), 1)
    store_barrier("posted")
    held = dist.all_reduce(data := torch.full((1 << 20,), rank + 1.0), async_op=True)
    dist.destroy_process_group()
    assert data.unique().tolist() == [3] and held.is_completed()
    if rank == 0:
        with fails("cancelled"):
            receive.wait()


@on_ranks(3)
def test_a_monitored_barrier_names_the_absent_ranks():
    # Before PyTorch 2.14, `dist.monitored_barrier` refuses all but Gloo. This is what it calls.
    groups = [dist.new_group() for _ in range(2)]
    groups[0].monitored_barrier(timedelta(seconds=60))
    if dist.get_rank() == 0:
        with fails("Ranks 1, 2 failed to pass"):
            groups[0].monitored_barrier(SHORT_TIMEOUT, wait_all_ranks=True)
    store_barrier("first")
    if dist.get_rank() != 1:
        with fails("Rank 2 successfully" if dist.get_rank() else "Rank 1 failed to pass"):
            groups[1].monitored_barrier(SHORT_TIMEOUT)
    store_barrier("second")


@on_ranks(2)
def test_a_forked_child_cannot_use_or_harm_the_group():
    def child():
        with fails("parent of this forked process"):
            dist.barrier()
        held.clear()

    held = [dist.irecv(out := torch.zeros(1), 1 - dist.get_rank())]
    assert statuses([fork(child)]) == [0]
    dist.send(torch.ones(1), 1 - dist.get_rank())
    held[0].wait()
    assert out.item() == 1
