"""What a Work and a backend tell a program: outcomes, durations, options, and that they failed."""

import pickle
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from ranks import JOB_TIMEOUT, eventually, on_ranks, store_barrier
from torch._C._distributed_c10d import WorkResult, _dump_fr_trace

BRIEF = timedelta(seconds=0.1)


def backend_of(group):
    return group._get_backend(torch.device("cpu"))


def outcome_of(work):
    return WorkResult(work.get_future_result().wait())


def blocking_barrier(group, timeout=None):
    options = dist.BarrierOptions()
    options.asyncOp = False
    if timeout:
        options.timeout = timeout
    return group.barrier(options)


@on_ranks(2)
def test_the_result_future_tells_success_from_a_timeout_and_an_error():
    rank, slow, mismatched = dist.get_rank(), dist.new_group(), dist.new_group()
    assert outcome_of(blocking_barrier(slow)) == WorkResult.SUCCESS
    if rank == 1:
        store_barrier("pending")
    future = dist.all_reduce(data := torch.tensor([rank + 1]), async_op=True).get_future_result()
    if rank == 0:
        assert not future.done()
        store_barrier("pending")
    eventually(future.done)
    assert (WorkResult(future.value()), data.item()) == (WorkResult.SUCCESS, 3)

    work = dist.all_reduce(torch.ones(rank + 1), group=mismatched, async_op=True)
    assert outcome_of(work) == WorkResult.COMM_ERROR
    if rank == 0:
        slow.set_timeout(BRIEF)
        assert outcome_of(dist.barrier(slow, async_op=True)) == WorkResult.TIMEOUT
    store_barrier("timed out")


@on_ranks(2)
def test_a_duration_lasts_until_the_call_ends_and_not_until_the_wait():
    world = dist.group.WORLD
    with pytest.raises(RuntimeError, match="_enable_collectives_timing first"):
        blocking_barrier(world)._get_duration()
    world._enable_collectives_timing()
    if dist.get_rank() == 1:
        store_barrier("pending")
        time.sleep(0.1)
    began = time.monotonic()
    work = dist.barrier(async_op=True)
    if dist.get_rank() == 0:
        with pytest.raises(RuntimeError, match="has not completed"):
            work._get_duration()
        store_barrier("pending")
    # This ends after that barrier, and does not wait for its Work.
    dist.all_reduce(torch.ones(1))
    longest = (time.monotonic() - began) * 1000
    time.sleep(0.4)
    work.wait()
    assert (0 if dist.get_rank() else 100) < work._get_duration() < longest + 300
    assert pickle.loads(_dump_fr_trace())["entries"][1]["duration_ms"] == work._get_duration()
    assert blocking_barrier(world)._get_duration() > 0


@on_ranks(3)
def test_the_options_are_filled_in_and_live():
    name, world = dist.group.WORLD.group_name, backend_of(dist.group.WORLD).options
    assert (world.group_name, world.global_ranks_in_group) == (name, [])
    assert (world.backend, world._timeout) == ("shoal", JOB_TIMEOUT)
    groups = [dist.new_group([0, 2]) for _ in range(2)]
    if dist.get_rank() == 0:
        first, second = map(backend_of, groups)
        options = first.options
        assert (options.group_name, options.global_ranks_in_group) == (groups[0].group_name, [0, 2])
        first._set_default_timeout(BRIEF)
        with pytest.raises(dist.DistBackendError, match="timeout"):
            first._set_default_timeout(timedelta(seconds=-1))
        assert options._timeout == BRIEF
        second.options._timeout = BRIEF
        for group in groups:
            with pytest.raises(dist.DistBackendError, match=r"timed out after 0\.1 s"):
                dist.barrier(group)
    store_barrier("timed out")
    split = dist.group.WORLD.split_group([0, 1, 2], timeout=2 * JOB_TIMEOUT, group_name="all")
    options = backend_of(split).options
    assert (options.group_name, options.global_ranks_in_group) == ("all", [0, 1, 2])
    assert (world.group_name, world._timeout) == (name, JOB_TIMEOUT)


@pytest.mark.skipif(not hasattr(dist.Work, "timeout"), reason="this PyTorch's Work has no timeout")
@on_ranks(2)
def test_a_work_reports_the_timeout_that_applies():
    world = dist.group.WORLD
    assert dist.barrier(async_op=True).timeout == JOB_TIMEOUT
    for timeout in (JOB_TIMEOUT / 2, JOB_TIMEOUT * 2):
        assert blocking_barrier(world, timeout).timeout == timeout


@pytest.mark.skipif(
    not hasattr(dist.ProcessGroup, "register_abort_hook"), reason="this PyTorch has no abort hooks"
)
@pytest.mark.parametrize("is_async", [False, True])
@on_ranks(2)
def test_abort_hooks_run_once_before_the_error_is_raised(is_async):
    group, seen = dist.new_group(), []

    def dump():
        seen.append(pickle.loads(_dump_fr_trace(onlyActive=True))["entries"][-1]["input_sizes"])

    for key, hook in enumerate([lambda: 1 / 0, lambda: seen.append("removed"), dump]):
        group.register_abort_hook(key, hook)
    group.unregister_abort_hook(1)
    with pytest.raises(dist.DistBackendError, match="the root is rank 2"):
        group.broadcast(torch.ones(1), 2)
    dist.barrier(group)
    assert seen == []
    size = dist.get_rank() + 1
    for _ in range(2):
        with pytest.raises(dist.DistBackendError, match="2 x float32"):
            dist.all_reduce(torch.ones(size), group=group, async_op=is_async).wait()
        assert seen == [[[size]]]


@on_ranks(2)
def test_a_callback_may_wait_for_an_outcome_that_is_asked_for_later():
    if dist.get_rank() == 1:
        store_barrier("asked")
    work = dist.all_reduce(torch.ones(4), async_op=True)
    seen = work.get_future().then(lambda _: work.get_future_result().wait())
    outcome = work.get_future_result()
    if dist.get_rank() == 0:
        store_barrier("asked")
    assert WorkResult(outcome.wait()) == WorkResult(seen.wait()) == WorkResult.SUCCESS


@on_ranks(2)
def test_the_end_of_one_long_wait_does_not_shorten_another():
    group = dist.new_group(timeout=timedelta(seconds=0.2))
    data = [torch.ones(4), torch.ones(4)]
    if dist.get_rank() == 0:
        works = [dist.all_reduce(each, group=group, async_op=True) for each in data]
        with ThreadPoolExecutor(2) as pool:
            assert all(pool.map(lambda work: work.wait(JOB_TIMEOUT), works))
    else:
        for each in data:
            time.sleep(0.5)
            dist.all_reduce(each, group=group, async_op=True).wait(JOB_TIMEOUT)
    assert torch.cat(data).tolist() == [2] * 8
