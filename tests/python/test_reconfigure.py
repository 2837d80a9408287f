"""`reconfigure` gives a group new members: after a failure, to let one join, or to drop one."""

import functools
import json
import os
import re
import runpy
import signal
import sys
import time
from datetime import timedelta

import pytest
import shoal
import torch
import torch.distributed as dist
from ranks import EXAMPLES, JOB_TIMEOUT, command, fork, on_ranks, statuses, store_barrier

pytestmark = [
    pytest.mark.skipif(not hasattr(dist, "_reconfigure"), reason="this PyTorch cannot reconfigure"),
    pytest.mark.usefixtures("first_use"),
]


def fails(words):
    return pytest.raises(dist.DistBackendError, match=words)


def handles_of(uuid, name, members):
    store = dist.distributed_c10d._get_default_store()
    store.set(f"{uuid}/{name}", dist._get_reconfigure_handle())
    return [store.get(f"{uuid}/{each}").decode() for each in members]


def check_members(name, members):
    assert (dist.get_rank(), dist.get_world_size()) == (members.index(name), len(members))
    for group in (dist.group.WORLD, dist.new_group(list(range(len(members))))):
        gathered = [torch.tensor(-1) for _ in members]
        dist.all_gather(gathered, torch.tensor(name), group)
        assert torch.stack(gathered).tolist() == members
    assert dist.group.WORLD._get_sequence_number_for_group() == 1


def test_a_killed_rank_is_replaced_and_training_ends_with_the_same_weights(tmp_path):
    program = EXAMPLES / "replace_rank.py"
    job = command(sys.executable, program, "--save", tmp_path / "replaced")
    assert job.stdout.count("training from step") == 2 and "rank 1" in job.stdout
    # The survivors may learn of the death while they are still in the step before.
    assert re.search("training from step [78]", job.stdout)

    supervise = runpy.run_path(str(program))["supervise"]
    for name, victim, step in [("undisturbed", 1, -1), ("first rank", 0, 13)]:
        assert statuses([fork(functools.partial(supervise, victim, step, tmp_path / name))]) == [0]
    expected = torch.load(tmp_path / "undisturbed")
    for name in ("replaced", "first rank"):
        torch.testing.assert_close(torch.load(tmp_path / name), expected, rtol=0, atol=0)


def test_a_working_group_grows_is_reordered_and_shrinks(tmp_path):
    def body(name):
        store = dist.FileStore(str(tmp_path / "store"))
        dist.init_process_group("shoal", None, JOB_TIMEOUT, 3, name, store, enable_reconfigure=True)
        assert dist._supports_reconfigure()
        with fails("Call reconfigure first"):
            dist.barrier()
        for uuid, members in enumerate([[0, 1], [2, 0, 1], [0, 1, 2], [1, 2]]):
            if name in members:
                handles = handles_of(uuid, name, members)
                # A set keeps the order of the ranks with which the members were created.
                dist._reconfigure(uuid, set(handles) if uuid == 2 else handles).wait()
                check_members(name, members)
        dist.destroy_process_group()

    assert statuses([fork(functools.partial(body, name)) for name in range(3)]) == [0, 0, 0]


@on_ranks(2)
def test_bad_arguments_change_nothing_and_an_absent_member_times_out():
    rank = dist.get_rank()
    handles = handles_of(0, rank, [0, 1])
    for words, given in [
        ("not the handle of a Shoal group", [handles[rank], "gloo:1:-1:0:"]),
        ("listed twice", [*handles, handles[0]]),
        ("own handle is not listed", [handles[1 - rank]]),
    ]:
        with fails(words):
            dist._reconfigure(1, given)
    dist.barrier()
    # Each takes itself for rank 0.
    with fails("(?i)timeout|timed out"):
        dist._reconfigure(1, handles[:: 1 - 2 * rank], timeout=timedelta(seconds=0.2))
    with fails("Call reconfigure first"):
        dist.barrier()
    with fails("uuid 1 has been used"):
        dist._reconfigure(1, handles)
    dist._reconfigure(2, handles)
    check_members(rank, [0, 1])


@on_ranks(2)
def test_abort_hooks_and_the_recorder_follow_the_group():
    rank, failures = dist.get_rank(), []
    dist.group.WORLD.register_abort_hook(0, lambda: failures.append(uuid))
    for uuid in (5, 6):
        dist._reconfigure(uuid, handles_of(uuid, rank, [0, 1]))
        with fails("2 x float32"):
            dist.all_reduce(torch.ones(rank + 1))
    assert failures == [5, 6]
    calls = json.loads(torch._C._distributed_c10d._dump_fr_trace_json())["entries"]
    found = [(each["process_group"][0], each["collective_seq_id"]) for each in calls]
    assert found == [(f"{dist.group.WORLD.group_name}@{uuid}", 1) for uuid in (5, 6)]


@on_ranks(3, killed=[2])
def test_old_calls_and_their_callbacks_never_reach_the_new_members():
    rank, outcomes = dist.get_rank(), []
    store_barrier("started")
    if rank == 2:
        store_barrier("attached")
        os.kill(os.getpid(), signal.SIGKILL)

    def late(_future):
        time.sleep(0.3)
        with pytest.raises(dist.DistBackendError):
            dist.all_reduce(torch.ones(7))
        outcomes.append("refused")

    works = [dist.all_reduce(torch.ones(3), async_op=True), dist.irecv(torch.ones(1), 1 - rank)]
    if rank == 0:
        works[0].get_future().then(late)
        works.append(dist.barrier(async_op=True))
    store_barrier("attached")
    dist._reconfigure(0, handles_of(0, rank, [0, 1]))
    assert outcomes == ["refused"] * (rank == 0)
    for work in works:
        with pytest.raises(dist.DistBackendError):
            work.wait()
    check_members(rank, [0, 1])


@on_ranks(2)
def test_a_queued_call_does_not_take_the_place_of_a_slow_callbacks():
    rank, handles = dist.get_rank(), handles_of(1, dist.get_rank(), [0, 1])
    first, second, third = torch.ones(4), torch.full([4], 10.0), torch.full([4], 1000.0)

    def callback(_):
        time.sleep(0.3 if rank == 0 else 0)
        dist.all_reduce(second)

    if rank == 1:
        store_barrier("attached")
    future = dist.all_reduce(first, async_op=True).get_future().then(callback)
    queued = dist.all_reduce(third, async_op=True)
    if rank == 0:
        store_barrier("attached")
    dist._reconfigure(uuid=1, handles=handles).wait()
    future.wait()
    queued.wait()
    assert (second.tolist(), third.tolist()) == ([20] * 4, [2000] * 4)


@on_ranks(4)
def test_distributed_tensors_follow_the_new_numbering():
    whole, layout = torch.arange(4.0), shoal.Mesh((2, 2), ("dp", "tp")).layout("tp")
    old = shoal.distribute(whole, layout)
    assert torch.equal(old.full(), whole)
    dist._reconfigure(uuid=1, handles=handles_of(1, dist.get_rank(), [1, 0, 3, 2])).wait()
    assert torch.equal(shoal.distribute(whole, layout).full(), whole)
    with pytest.raises(shoal.LayoutError, match="has since become rank"):
        old.full()
    store_barrier("refused")
