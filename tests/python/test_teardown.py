"""Ranks that are interrupted, exit, destroy their groups or shrink them."""

import os
import signal
import sys
import threading
import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from ranks import ROOT, command, eventually, fork, on_ranks, statuses, store_barrier
from torch.distributed.algorithms.ddp_comm_hooks import powerSGD_hook
from torch.nn.parallel import DistributedDataParallel


def fails(words):
    return pytest.raises(dist.DistBackendError, match=words)


def start(group=None):
    return dist.all_reduce(torch.ones(1), group=group, async_op=True)


def signal_soon(handler=signal.default_int_handler):
    signal.signal(signal.SIGINT, handler)
    threading.Timer(0.15, os.kill, (os.getpid(), signal.SIGINT)).start()


def backward(has_hook):
    model = DistributedDataParallel(torch.nn.Linear(8, 8))
    if has_hook:
        model.register_comm_hook(powerSGD_hook.PowerSGDState(None), powerSGD_hook.powerSGD_hook)
    loss = model(torch.ones(8)).sum()
    # The model's hooks go when it does.
    return lambda model=model: loss.backward()


def behind_a_callback():
    start().get_future().then(lambda _: None)
    dist.barrier()


def in_a_callback():
    (done := torch.futures.Future()).set_result(None)
    done.then(lambda _: dist.barrier()).wait()


def destroy():
    start()
    dist.destroy_process_group()


# Every rank makes the wait, but only rank 0 calls it.
WAITS = {
    "call": lambda: dist.barrier,
    "recv": lambda: lambda: dist.recv(torch.ones(1), 1),
    "work": lambda: lambda: start().wait(),
    "future": lambda: lambda: start().get_future().wait(),
    "derived": lambda: lambda: torch.futures.wait_all([start().get_future().then(print)]),
    "sparse": lambda: lambda: dist.all_reduce(torch.ones(1).to_sparse(), async_op=True).wait(),
    "queued": lambda: behind_a_callback,
    "callback": lambda: in_a_callback,
    "backward": lambda: backward(has_hook=False),
    "hook": lambda: backward(has_hook=True),
    "new_group": lambda: dist.new_group,
    "destroy": lambda: destroy,
}


@pytest.mark.parametrize("name", WAITS)
@on_ranks(2)
def test_ctrl_c_ends_a_wait_and_the_peers_are_told(name):
    wait = WAITS[name]()
    store_barrier("ready")
    if dist.get_rank() == 0:
        signal_soon()
        with pytest.raises(KeyboardInterrupt):
            wait()
    store_barrier("interrupted")
    if dist.get_rank() == 1:
        with fails("rank 0.* interrupted"):
            dist.recv(torch.ones(1), 0)
    store_barrier("told")


@pytest.mark.usefixtures("first_use")
@pytest.mark.parametrize("rank", [0, 1])
def test_ctrl_c_ends_a_start(rank, tmp_path):
    def body():
        signal_soon()
        with pytest.raises(KeyboardInterrupt):
            dist.init_process_group("shoal", f"file://{tmp_path}/store", world_size=2, rank=rank)

    assert statuses([fork(body)], limit=30) == [0]


@pytest.mark.parametrize("name", ["call", "future", "queued", "backward"])
@on_ranks(2)
def test_a_handler_that_does_not_raise_runs_and_fails_nothing(name):
    wait = WAITS[name]()
    if dist.get_rank() == 0:
        signal_soon(lambda *_: store_barrier("handled"))
    else:
        store_barrier("handled")
    wait()
    assert start().get_future().wait()[0].item() == 2


@pytest.mark.usefixtures("first_use")
def test_a_program_keeps_its_exit_status_while_other_threads_are_in_calls(tmp_path):
    result = command(sys.executable, ROOT / "tests/python/programs/daemon_threads.py", tmp_path)
    assert result.stdout.split() == ["7"] * 10, result.stderr


@pytest.mark.parametrize("has_callback", [False, True])
@on_ranks(2)
def test_a_rank_that_destroys_after_an_error_frees_a_peer_in_another_group(has_callback):
    store, group = dist.distributed_c10d._get_default_store(), dist.new_group()
    if dist.get_rank() == 0:
        future = start(group).get_future()
        if has_callback:
            future.then(lambda done: done.value())
        dist.destroy_process_group()
        store.set("destroyed", "")
    else:
        with fails("rank 0.* (destroy|left)"):
            dist.barrier()
        store.wait(["destroyed"], timedelta(seconds=20))


@on_ranks(2)
def test_a_listening_thread_is_not_failed_by_the_end_of_another_group():
    group, stop = dist.new_group(), torch.zeros(1)
    if dist.get_rank() == 0:
        start(group)
        dist.destroy_process_group(group)
        return dist.send(torch.ones(1), 1)
    (listener := threading.Thread(target=dist.recv, args=(stop, 0))).start()
    time.sleep(0.5)
    assert start(group).get_future().wait()[0].item() == 2
    listener.join()
    assert stop.item() == 1


@on_ranks(3)
def test_destroying_a_group_cancels_only_its_unused_receive():
    group, rank = dist.new_group(), dist.get_rank()
    if rank == 0:
        unused = dist.irecv(torch.ones(1), 1, group)
        dist.send(torch.tensor([5.0]), 2, group)
        dist.destroy_process_group(group)
        with fails("cancelled"):
            unused.wait()
    store_barrier("destroyed")
    if rank == 1:
        dist.send(torch.full((1 << 20,), 6.0), 2, group)
    if rank == 2:
        dist.recv(small := torch.zeros(1), 0, group)
        dist.recv(large := torch.zeros(1 << 20), 1, group)
        assert (small.item(), large.unique().item()) == (5, 6)


@on_ranks(2)
def test_open_transfers_never_time_out():
    rank = dist.get_rank()
    tensors = [torch.full((1 << 20,), float(rank)) for _ in range(8)]
    store_barrier("started")
    if rank == 0:
        dist.group.WORLD.set_timeout(timedelta(seconds=0.3))
        works = [(dist.isend, dist.irecv)[i % 2](each, 1, tag=i) for i, each in enumerate(tensors)]
        futures = [work.get_future() for work in works[4:6]]
        del works[4:]
        for _ in range(100):
            assert not any(work.is_completed() for work in works[:2])
            time.sleep(0.01)
        dist.group.WORLD.set_timeout(timedelta(seconds=60))
    store_barrier("idled")
    if rank == 0:
        assert all(each.wait() for each in works + futures)
    else:
        for i, each in enumerate(tensors):
            (dist.recv, dist.send)[i % 2](each, 0, tag=i)
    eventually(lambda: [each.unique().tolist() for each in tensors] == [[0], [1]] * 4)
    store_barrier("received")


@on_ranks(2)
def test_many_dropped_transfers_need_few_threads():
    cells = torch.arange(20_000) * dist.get_rank()
    if dist.get_rank() == 1:
        store_barrier("posted")
    for cell in cells.split(1):
        (dist.irecv, dist.isend)[dist.get_rank()](cell, 1 - dist.get_rank())
    if dist.get_rank() == 0:
        store_barrier("posted")
    threads = []

    def has_arrived():
        threads.append(len(os.listdir("/proc/self/task")))
        return cells[-1] != 0

    eventually(has_arrived)
    dist.barrier()
    assert torch.equal(cells, torch.arange(20_000)) and max(threads) < 50


@on_ranks(4, killed=[3])
def test_a_job_with_row_and_column_groups_shrinks_after_a_death():
    rank = dist.get_rank()
    row, _ = dist.new_subgroups_by_enumeration([[0, 1], [2, 3]])
    column, _ = dist.new_subgroups_by_enumeration([[0, 2], [1, 3]])
    store_barrier("made")
    with pytest.raises(dist.DistBackendError) as caught:
        for step in range(100):
            if (rank, step) == (3, 5):
                os.kill(os.getpid(), signal.SIGKILL)
            for group in (row, column):
                dist.all_reduce(torch.ones(1), group=group)
    assert "timed out" not in str(caught.value)
    dist.shrink_group([3])
    model = DistributedDataParallel(torch.nn.Linear(1, 1))
    model(torch.tensor([float(rank)])).sum().backward()
    assert model.module.weight.grad.item() == pytest.approx(1)


@on_ranks(3)
def test_a_shrink_does_not_wait_for_a_call_that_awaits_the_excluded_rank():
    store = dist.distributed_c10d._get_default_store()
    if dist.get_rank() == 2:
        store.wait(["shrunk"], timedelta(seconds=30))
        return
    pending = start()
    dist.shrink_group([2])
    assert start().get_future().wait()[0].item() == 2
    store.set("shrunk", "")
    with fails("aborted"):
        pending.wait()
