"""Calls match as if each future had been complete when its callback was attached."""

import functools
import itertools
import random
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from ranks import eventually, on_ranks, store_barrier
from values import rank_and_size

SHORT_TIMEOUT = timedelta(seconds=0.6)


def start(value, group=None):
    """The future of a sum of `value` from each rank. All such calls look alike to Shoal."""
    return dist.all_reduce(torch.tensor([value]), group=group, async_op=True).get_future()


def check_sum(value, group=None):
    dist.all_reduce(data := torch.tensor([value]), group=group)
    assert data.item() == value * dist.get_world_size(group)


def check_future(future, value):
    assert future.wait()[0].item() == value * dist.get_world_size()


def random_program(choose, labels, depth=0):
    """A list of steps, each with a label, two numbers for its choices, and perhaps a callback."""
    kinds = ["async", "async", "sync", "sparse", "ring", "wait", "collect"]
    kinds += ["then", "then", "then", "done", "promise"] if depth < 3 else []
    program = []
    for _ in range(choose.randint(0, 4) if depth else 14):
        kind = choose.choice(kinds)
        has_callback = kind in ("then", "done", "promise")
        callback = random_program(choose, labels, depth + 1) if has_callback else None
        program.append((kind, next(labels), choose.randrange(60), choose.randrange(60), callback))
    return program


class Interpreter:
    """Every call carries its label, and must meet the same label from every other rank."""

    def __init__(self, groups, seed, is_reference):
        self.groups, self.is_reference = groups, is_reference
        self.delays = random.Random(f"{seed} {dist.get_rank()}")
        self.results, self.callbacks = [], []

    def run(self, program, futures):
        rank, size = rank_and_size()
        futures = list(futures)
        for kind, label, first, second, callback in program:
            if self.delays.random() < 0.2:
                time.sleep(self.delays.random() / 200)
            group = self.groups[first % len(self.groups)]
            some = [futures[each % len(futures)] for each in (first, second) if futures]
            data = torch.tensor([label, label**2])
            if kind == "ring":
                works = [dist.irecv(data := 0 * data, (rank - 1) % size, group)]
                works += [
                    dist.isend(size * torch.tensor([label, label**2]), (rank + 1) % size, group)
                ]
                self.results.append((label, data, works))
            elif kind in ("async", "sync", "sparse") or not futures:
                data = data.to_sparse() if kind == "sparse" else data
                work = dist.all_reduce(data, group=group, async_op=kind != "sync")
                self.results.append((label, data, [work] if work else []))
                futures += [work.get_future()] if work else []
            elif kind == "wait":
                some[0].wait()
            elif kind == "collect":
                futures.append(torch.futures.collect_all(some))
            else:
                futures += self.attach(kind, some[0], callback, tuple(futures))

    def attach(self, kind, future, program, futures):
        if self.is_reference:
            future.wait()
        self.callbacks.append(ended := torch.futures.Future())

        def callback(completed):
            try:
                assert completed.done()
                self.run(program, futures)
            except Exception as error:
                ended.set_exception(error)
            else:
                ended.set_result(None)

        if kind == "then":
            return [future.then(callback)]
        future.add_done_callback(callback)
        return [ended] if kind == "promise" else []

    def check(self):
        for ended in self.callbacks:
            ended.wait()
        size = dist.get_world_size()
        for label, data, works in self.results:
            assert all(work.wait() for work in works)
            assert data.to_dense().tolist() == [size * label, size * label**2]


@on_ranks(3)
def test_random_programs_match_a_rank_that_completes_each_future_first():
    groups = [None, dist.new_group()]
    for seed in range(40):
        interpreter = Interpreter(groups, seed, is_reference=dist.get_rank() == seed % 4)
        interpreter.run(random_program(random.Random(seed), itertools.count(1)), [])
        interpreter.check()


@on_ranks(2)
def test_later_calls_queue_without_blocking_and_read_their_inputs_in_turn():
    if dist.get_rank() == 1:
        store_barrier("queued")
    strided, scaled = torch.zeros(3, 2)[:, 0], torch.zeros(2)

    def callback(_future):
        check_sum(2)
        strided.fill_(5)
        scaled.fill_(7)

    first = start(1).then(callback)
    works = [
        dist.all_reduce(strided, async_op=True),
        dist.all_reduce(scaled, dist._make_nccl_premul_sum(2.0), async_op=True),
    ]
    with dist._coalescing_manager(device=torch.device("cpu"), async_ops=True) as manager:
        dist.broadcast(data := torch.tensor([dist.get_rank()]), 1, async_op=True)
    barrier = dist.barrier(async_op=True)
    if dist.get_rank() == 0:
        assert not any(work.is_completed() for work in [*works, *manager.works, barrier])
        with pytest.raises(dist.DistBackendError, match="The call goes on"):
            works[0].wait(timedelta(milliseconds=10))
        with pytest.raises(dist.DistBackendError, match="ranks are 0 to 1"):
            dist.group.WORLD.send([data], 2, 0)
        store_barrier("queued")
    barrier.wait()
    assert (strided.tolist(), scaled.tolist(), data.item()) == ([10] * 3, [28] * 2, 1)
    manager.wait()
    first.wait()


@on_ranks(2)
def test_a_sparse_sum_does_not_block_its_caller():
    groups = [dist.new_group(), dist.new_group()]
    tensors = [torch.tensor([0.0, index + 1]).to_sparse() for index in range(2)]
    order = [0, 1] if dist.get_rank() else [1, 0]
    works = [dist.all_reduce(tensors[each], group=groups[each], async_op=True) for each in order]
    check_future(start(3, groups[0]), 3)
    assert all(work.wait() for work in works)
    assert [each.to_dense().tolist() for each in tensors] == [[0, 2], [0, 4]]


@on_ranks(2)
def test_a_callback_that_raises_or_whose_call_fails_holds_nothing_up():
    group = dist.new_group()
    if dist.get_rank() == 1:
        store_barrier("attached")
    raised = start(1).then(lambda _: 1 / 0)
    failed = start(2, group).then(lambda _: dist.barrier(group))
    queued, later = start(3, group), start(4)
    if dist.get_rank() == 0:
        group.abort()
        store_barrier("attached")
    check_future(later, 4)
    for future, words in ((raised, "ZeroDivision"), (failed, "aborted"), (queued, "aborted")):
        with pytest.raises(RuntimeError, match=words):
            future.wait()


@on_ranks(2)
def test_a_call_behind_a_callback_that_never_returns_times_out():
    group, release = dist.new_group(), threading.Event()
    group.set_timeout(SHORT_TIMEOUT)
    store_barrier("made")
    if dist.get_rank() == 0:
        stuck = start(1, group).then(lambda _: release.wait())
        store_barrier("attached")
        with pytest.raises(dist.DistBackendError, match="behind an earlier future's callback"):
            check_sum(2, group)
        release.set()
        stuck.wait()
    else:
        store_barrier("attached")
        start(1, group).wait()
    store_barrier("timed out")


@on_ranks(2)
def test_a_callback_on_an_open_receive_stops_nothing():
    rank, _ = rank_and_size()
    dist.group.WORLD.set_timeout(timedelta(seconds=3))
    for step in range(20):
        inbox = torch.zeros(1)
        arrived = dist.irecv(inbox, 1 - rank).get_future().then(lambda done: done.value()[0].item())
        check_sum(step)
        dist.send(torch.tensor([step + 0.5]), 1 - rank)
        assert arrived.wait() == step + 0.5


@on_ranks(2)
def test_a_callback_may_listen_for_messages_without_end():
    inbox, received = torch.zeros(1, dtype=torch.int64), []

    def listen(done=None):
        received.extend(done.value()[0].tolist() if done else [])
        dist.irecv(inbox, 1).get_future().add_done_callback(listen)

    if dist.get_rank() == 0:
        listen()
    for step in range(300 * dist.get_rank()):
        dist.send(torch.tensor([step]), 0)
    if dist.get_rank() == 0:
        eventually(lambda: received == list(range(300)))
    store_barrier("received")


@on_ranks(2)
def test_groups_used_in_opposite_orders_complete_despite_callbacks():
    groups = [dist.new_group(), dist.new_group()]
    for group in groups:
        group.set_timeout(timedelta(seconds=3))
    for step in range(10):
        order = [0, 1] if dist.get_rank() else [1, 0]
        futures = {
            each: start(step + each, groups[each]).then(lambda f: f.value()) for each in order
        }
        for each, future in futures.items():
            check_future(future, step + each)


@on_ranks(2)
def test_a_callbacks_call_is_refused_once_it_has_been_overtaken():
    group = dist.new_group()
    store_barrier("made")
    if dist.get_rank() == 0:
        group.set_timeout(SHORT_TIMEOUT)
        unnamed = [check_sum]
        late = start(1).then(lambda _: unnamed[0](2, group))
        dist.broadcast(torch.ones(1), 0, group)
        store_barrier("overtaken")
        with pytest.raises(RuntimeError, match="after later calls had overtaken it"):
            late.wait()
    else:
        store_barrier("overtaken")
        start(1).wait()
    store_barrier("refused")


class Hook:
    def __init__(self, group):
        self.group = group

    def __call__(self, _future):
        self.reduce()

    def reduce(self):
        self.group.allreduce([data := torch.tensor([2])]).wait()
        assert data.item() == 4


@pytest.mark.parametrize("form", ["lambda", "object", "partial", "ran at once before"])
@on_ranks(3)
def test_a_late_rank_outside_a_callbacks_group_pairs_no_calls_wrongly(form):
    pair, rank, unnamed = dist.new_group([0, 1]), dist.get_rank(), [check_sum]
    callback = {
        "lambda": lambda _: check_sum(2, pair),
        "object": Hook(pair),
        "partial": functools.partial(lambda call, _: call(2, pair), check_sum),
        "ran at once before": lambda _: unnamed[0](2, pair),
    }[form]
    if rank < 2 and form == "ran at once before":
        (done := torch.futures.Future()).set_result(None)
        done.then(callback).wait()
    store_barrier("made")
    if rank == 2:
        time.sleep(1.1)
        return dist.reduce(torch.ones(1), 0)
    # Calls would overtake a callback after half of this.
    pair.set_timeout(timedelta(seconds=1.6))
    first = dist.reduce(torch.ones(1), 0, async_op=True).get_future().then(callback)
    check_sum(100, pair)
    first.wait()


@on_ranks(2)
def test_a_send_stays_behind_that_of_a_callback_however_late_the_peer():
    store_barrier("started")
    if dist.get_rank() == 0:
        (group := dist.new_group()).set_timeout(SHORT_TIMEOUT)
        start(1).then(lambda _: dist.send(torch.tensor([1]), 1, group))
        sent = dist.isend(torch.tensor([2]), 1, group)
        store_barrier("received")
        sent.wait()
    else:
        group = dist.new_group()
        time.sleep(1)
        start(1).wait()
        for expected in (1, 2):
            dist.recv(found := torch.tensor([0]), 0, group)
            assert found.item() == expected
        store_barrier("received")


@on_ranks(2)
def test_a_wait_for_the_future_of_a_receive_times_out():
    group = dist.new_group()
    store_barrier("made")
    if dist.get_rank() == 0:
        group.set_timeout(SHORT_TIMEOUT)
        with pytest.raises(RuntimeError, match="timed out"):
            dist.irecv(torch.ones(1), 1, group).get_future().then(lambda f: f.value()).wait()
    store_barrier("timed out")


@on_ranks(1)
def test_overlapping_barriers_do_not_hold_each_other():
    before = dist.barrier(async_op=True)
    for _ in range(200_000):
        work = dist.barrier(async_op=True)
        before.wait()
        before = work
    # A chain of them would overflow the stack here.
    del work, before
    check_sum(1)


@on_ranks(2)
def test_a_callback_that_has_called_on_a_group_is_never_overtaken_there():
    group = dist.new_group()
    for delay in (0, 1):
        if dist.get_rank() == 1:
            store_barrier(f"attached {delay}")
            time.sleep(delay)
        first = start(1).then(lambda _: check_sum(2, group))
        second = start(3, group)
        if dist.get_rank() == 0:
            store_barrier(f"attached {delay}")
        check_future(second, 3)
        first.wait()
        if dist.get_rank() == 0:
            group.set_timeout(timedelta(seconds=1.5))


@on_ranks(2)
def test_threads_with_their_own_groups_do_not_wait_for_each_others_callbacks():
    groups = [dist.new_group(), dist.new_group()]

    def begin(index):
        return start(index, groups[index]).then(lambda _: check_sum(index + 2, groups[index]))

    with ThreadPoolExecutor(1) as one, ThreadPoolExecutor(1) as other:
        if dist.get_rank() == 0:
            futures = [one.submit(begin, 0).result(), other.submit(begin, 1).result()]
            store_barrier("begun")
            torch.futures.wait_all(futures)
        else:
            store_barrier("begun")
            begin(1).wait()
            begin(0).wait()


@on_ranks(2)
def test_destroying_a_group_lets_its_callbacks_make_their_calls():
    if dist.get_rank() == 1:
        store_barrier("attached")
        time.sleep(0.2)
    future = start(1).then(lambda _: start(2).wait()).then(lambda _: start(3).wait())
    later = start(4)
    if dist.get_rank() == 0:
        store_barrier("attached")
    dist.destroy_process_group()
    assert (future.wait()[0].item(), later.wait()[0].item()) == (6, 8)
