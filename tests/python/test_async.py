"""Work, futures, sends and receives, and the profiler."""

import gc
import signal
import sys
import threading
import time
import weakref

import pytest
import torch
import torch.distributed as dist
from ranks import ROOT, command, eventually, on_ranks, store_barrier
from values import all_gather_single, assert_same, noise, rank_and_size, reduced


def late_on_rank_1(name, start):
    """Rank 0 has started the call, and made sure that it is pending, before rank 1 starts it."""
    if dist.get_rank() == 1:
        store_barrier(name)
    result = start()
    if dist.get_rank() == 0:
        store_barrier(name)
    return result


@on_ranks(2)
def test_a_call_completes_with_nobody_waiting():
    rank, size = rank_and_size()
    total = reduced([noise(each, 300, 40) for each in range(size)]).t()

    def start():
        work = dist.all_reduce(data, async_op=True)
        assert rank == 1 or not work.is_completed()
        return work

    data = noise(rank, 300, 40).t()
    eventually(late_on_rank_1("polled", start).is_completed)
    assert_same(data, total)

    data = noise(rank, 300, 40).t()
    future = late_on_rank_1("future", lambda: start().get_future())
    eventually(future.done)
    assert_same(future.value(), [total])
    assert future.value()[0].data_ptr() == data.data_ptr()

    data = noise(rank, 300, 40).t()
    late_on_rank_1("dropped", lambda: bool(start()))
    eventually(lambda: torch.equal(data, total))


@on_ranks(2)
def test_a_callback_runs_with_the_programs_signal_mask():
    """A process that it starts inherits the mask, and would otherwise ignore SIGTERM."""

    def blocked(_future=None):
        return sorted(signal.pthread_sigmask(signal.SIG_BLOCK, []))

    def start():
        return dist.all_reduce(torch.ones(3), async_op=True).get_future().then(blocked)

    future = late_on_rank_1("mask", start)
    eventually(future.done)
    assert future.value() == blocked()


@on_ranks(2)
def test_a_future_that_cannot_be_completed_does_not_end_the_process():
    def start():
        data = torch.ones(3)
        future = dist.all_reduce(data, async_op=True).get_future()
        if dist.get_rank() == 0:
            future.set_result([])
        return weakref.ref(data.untyped_storage())

    storage = late_on_rank_1("spoilt", start)
    eventually(lambda: storage() is None)
    assert dist.all_reduce(torch.ones(1), async_op=True).get_future().wait()[0].item() == 2


@on_ranks(2)
def test_a_barrier_finishes_all_earlier_collectives():
    for is_async in (False, True):
        data = noise(dist.get_rank(), 5, 4).t()
        held = dist.all_reduce(data, async_op=True)
        if work := dist.barrier(async_op=is_async):
            work.wait()
        assert_same(data, reduced([noise(0, 5, 4), noise(1, 5, 4)]).t())
        assert_same(held.result(), [data])


@on_ranks(2)
def test_tensors_are_kept_while_in_use_and_then_released():
    def start():
        data = torch.full((1 << 20,), dist.get_rank() + 1.0)
        all_gather_single(out, data, async_op=True)
        return weakref.ref(data.untyped_storage())

    out = torch.empty(2, 1 << 20)
    storage = late_on_rank_1("dropped", start)
    dist.barrier()
    assert out.sum(1).tolist() == [1 << 20, 2 << 20]
    eventually(lambda: storage() is None)

    work = all_gather_single(out, data := torch.ones(1 << 20), async_op=True)
    storage = weakref.ref(data.untyped_storage())
    work.wait()
    del data
    gc.collect()
    assert storage() is None


@on_ranks(3)
def test_many_calls_are_in_flight_together():
    rank, size = rank_and_size()
    tensors = [noise([rank, i], 1 + 997 * (i % 7)) for i in range(60)]
    works = [dist.broadcast(each, i % size, async_op=True) for i, each in enumerate(tensors)]
    futures = [work.get_future() for work in works[::2]]
    for work in reversed(works):
        work.wait()
    assert all(future.done() for future in futures)
    for i, tensor in enumerate(tensors):
        assert torch.equal(tensor, noise([i % size, i], len(tensor)))


@on_ranks(2)
def test_a_callback_may_make_calls_and_wait_for_their_futures():
    def again(depth):
        def callback(future):
            if depth == 0:
                return future.value()[0]
            later = late_on_rank_1(f"depth {depth}", lambda: start(future.value()[0], depth - 1))
            return later.wait()

        return callback

    def start(data, depth):
        return dist.all_reduce(data, async_op=True).get_future().then(again(depth))

    future = late_on_rank_1("first", lambda: start(torch.tensor([dist.get_rank() + 1.0]), 4))
    assert future.wait().item() == 3 * 2**4


@on_ranks(2)
def test_threads_use_their_own_groups_at_once():
    rank, _ = rank_and_size()
    groups, sums = [dist.new_group() for _ in range(3)], {}

    def work(index):
        total = 0
        for step in range(100):
            data = torch.tensor([step * (rank + 1) + index])
            call = dist.all_reduce(data, group=groups[index], async_op=step % 3 > 0)
            if call:
                (call if step % 3 == 1 else call.get_future()).wait()
            total += data.item()
        sums[index] = total

    threads = [threading.Thread(target=work, args=(index,)) for index in range(3)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert sums == {index: 3 * 4950 + 200 * index for index in range(3)}


@on_ranks(2)
def test_sends_never_block_and_tags_choose_the_message():
    rank, _ = rank_and_size()
    peer = 1 - rank
    sends = [dist.isend(torch.full((4 << 20,), 10.0 * rank + tag), peer, tag=tag) for tag in (1, 2)]
    store_barrier("sent")
    for tag in (2, 1):
        assert dist.recv(out := torch.empty(4 << 20), peer, tag=tag) == peer
        assert out.unique().tolist() == [10 * peer + tag]
    eventually(lambda: all(send.is_completed() for send in sends))


@on_ranks(3)
def test_a_receive_from_any_source_names_it():
    rank, _ = rank_and_size()
    if rank != 1:
        dist.send(noise(rank, 7), 1)
        return
    outs = [torch.empty(7), torch.empty(7)]
    sources = [dist.recv(out) for out in outs]
    assert sorted(sources) == [0, 2]
    assert_same(outs, [noise(source, 7) for source in sources])


@on_ranks(3)
def test_batched_and_coalesced_transfers():
    rank, size = rank_and_size()
    ahead, behind = (rank + 1) % size, (rank - 1) % size
    data, expected = noise(rank, 300, 400), noise(behind, 300, 400)

    out = torch.empty(400, 300).t()
    works = dist.batch_isend_irecv(
        [dist.P2POp(dist.isend, data, ahead), dist.P2POp(dist.irecv, out, behind)]
    )
    assert [work.wait() for work in works] == [True, True]
    assert torch.equal(out, expected)

    out = torch.empty(400, 300).t()
    with dist._coalescing_manager(device=torch.device("cpu"), async_ops=True) as manager:
        held = [dist.isend(data, ahead), dist.irecv(out, behind)]
    manager.wait()
    assert torch.equal(out, expected)
    assert all(work.is_completed() for work in held)


@on_ranks(2)
def test_the_profiler_sees_each_call_with_its_shapes():
    rank, _ = rank_and_size()
    with torch.profiler.profile(record_shapes=True) as profile:
        dist.all_reduce(torch.ones(2, 3))
        dist.broadcast(torch.ones(4), 0, async_op=True).wait()
        all_gather_single(torch.empty(10), torch.ones(5))
        (dist.send, dist.recv)[rank](torch.ones(6), 1 - rank)
    events = [each for each in profile.events() if each.name.startswith("shoal:")]
    assert [(each.name, each.input_shapes) for each in events] == [
        ("shoal:all_reduce", [[2, 3]]),
        ("shoal:broadcast", [[4]]),
        ("shoal:all_gather", [[5]]),
        (("shoal:send", "shoal:recv")[rank], [[6]]),
    ]


@pytest.mark.usefixtures("first_use")
def test_a_program_may_exit_with_calls_and_callbacks_in_flight(tmp_path):
    result = command(sys.executable, ROOT / "tests/python/programs/abrupt_exits.py", tmp_path)
    assert set(result.stdout.split()) == {"0"}, result.stderr


@on_ranks(2)
def test_the_later_of_two_results_that_go_through_copies_stays():
    rank, parts = dist.get_rank(), [torch.zeros(2), torch.zeros(2)]
    # Rank 0 is the first to make the first call, and the last to make the second.
    if rank == 1:
        store_barrier("first")
    works = [dist.all_gather(parts, torch.ones(2), async_op=True)]
    if rank == 0:
        store_barrier("first")
        store_barrier("second")
        time.sleep(0.05)
    works.append(dist.all_gather(parts, torch.full([2], 2.0), async_op=True))
    if rank == 1:
        store_barrier("second")
    for work in works:
        work.wait()
    assert torch.cat(parts).tolist() == [2] * 4


@on_ranks(2)
def test_a_tensors_data_may_be_replaced_while_its_call_runs():
    count = 1 << 20
    for step in 1, 2:
        part, whole = torch.ones(count), torch.zeros(2 * count * step)[::step]
        kept = whole.detach()
        if dist.get_rank() == 0:
            store_barrier(f"replaced {step}")
        work = dist.all_gather_into_tensor(whole, part, async_op=True)
        part.data = whole.data = torch.empty(0)
        others = [torch.full((count,), 7.0) for _ in range(3)]
        if dist.get_rank() == 1:
            store_barrier(f"replaced {step}")
        work.wait()
        assert kept.eq(1).all() and all(each.eq(7).all() for each in others)
