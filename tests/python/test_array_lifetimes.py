"""`shoal.init()`'s communicator under failures, signals, threads, forks and Python's exit."""

import os
import pickle
import shutil
import signal
import sys
import threading
import time
import weakref

import numpy as np
import pytest
import shoal
from array_jobs import fails, in_world, interrupt, run_ranks
from numpy.testing import assert_array_equal
from ranks import ROOT, command, eventually, fork, statuses, torchrun

HEAT = ROOT / "examples/heat.py"


@in_world(2)
def test_a_mismatch_fails_every_rank(world):
    with fails("mismatch", "rank 1 passed 5 x float64") as caught:
        world.all_reduce(np.ones(4 + world.rank))
    copy = pickle.loads(pickle.dumps(caught.value))
    assert (type(copy), copy.code, str(copy)) == (shoal.Error, "mismatch", str(caught.value))
    world.shrink().barrier()


@in_world(3, killed=[1])
def test_the_survivors_go_on(world):
    world.barrier()
    if world.rank == 1:
        os.kill(os.getpid(), signal.SIGKILL)
    data = bytearray(4)
    handle = world.async_.all_reduce(data)
    with fails("peer_died", "rank 1"):
        handle.wait()
    data.clear()  # The failed call has let go of it.
    total = np.array(world.rank + 1)
    world.shrink().all_reduce(total)
    assert total == 4


@in_world(2)
def test_a_wait_ends_at_the_timeout(world):
    given, changed = world.subgroup([0, 1], timeout=0.05), world.subgroup([0, 1])
    changed.set_timeout(0.05)
    for group in (given, changed) if world.rank == 0 else ():
        with fails("timeout", "0.05 s"):
            group.barrier()
    world.barrier()


@in_world(1)
def test_a_pending_call_pins_its_arrays(world):
    data, values = bytearray(2), np.zeros(2)
    handles = [world.async_.recv(data), world.async_.recv(values, tag=1)]
    assert not handles[0].test() and not handles[0].wait(0.01) and handles[0].source is None
    with pytest.raises(BufferError):
        data.clear()
    with pytest.raises(ValueError, match="resize"):
        values.resize(1000)
    world.send(b"ab", 0)
    assert handles[0].wait() and not handles[0].cancel() and handles[1].cancel()
    data += b"c"
    values.resize(1000)
    assert data == b"abc"
    with fails("cancelled"):
        handles[1].wait()


@in_world(2)
def test_a_dropped_call_completes_and_then_frees_its_arrays(world):
    data, out = np.arange(100_000.0) + world.rank, np.zeros((100_000, 2))
    alive = weakref.ref(data)
    if world.rank == 1:
        world.recv(bytearray())
    world.async_.all_reduce(data, out[:, 1])
    del data
    if world.rank == 0:
        assert alive() is not None
        world.send(b"", 1)
    world.barrier()
    assert_array_equal(out[:, 1], 2 * np.arange(100_000.0) + 1)
    alone = world.subgroup([world.rank])
    eventually(lambda: alone.barrier() or alive() is None)


@in_world(1)
def test_dropping_a_communicator_ends_its_dropped_calls(world):
    group, data = world.subgroup([0]), bytearray(2)
    group.async_.recv(data)
    with pytest.raises(BufferError):
        data.clear()
    del group
    data.clear()
    handle = world.async_.recv(data)
    world.finalize()
    with fails("cancelled"):
        handle.test()


@in_world(2)
def test_threads_block_side_by_side(world):
    """Each rank starts its threads in another order, which would deadlock under the GIL."""
    groups = [world.subgroup([0, 1]) for _ in range(3)]
    sums = np.zeros((3, 50))

    def work(index):
        for step in range(50):
            groups[index].all_reduce(np.array(step + index + 0.5), sums[index, step, ...])

    threads = [threading.Thread(target=work, args=[index]) for index in range(3)]
    for thread in threads[:: 1 - 2 * world.rank]:
        thread.start()
    for thread in threads:
        thread.join()
    assert_array_equal(sums, 2 * (np.arange(50) + np.arange(3)[:, None]) + 1)
    alone = world.subgroup([world.rank])
    threading.Timer(0.03, alone.abort).start()
    with fails("aborted"):
        alone.recv(bytearray(1))


@pytest.mark.parametrize("blocks", [True, False])
@in_world(2)
def test_ctrl_c_ends_a_wait_and_tells_the_peers(world, blocks):
    if world.rank == 0:
        interrupt(world.barrier if blocks else world.async_.barrier().wait)
    with fails("aborted", "rank 0 .* interrupted"):
        world.recv(bytearray(1), 1 - world.rank)
    world.shrink().barrier()


def test_ctrl_c_ends_a_start():
    def start_alone():
        os.environ["WORLD_SIZE"] = "2"
        interrupt(shoal.init)

    run_ranks(start_alone, 1)


@in_world(1)
def test_a_signal_handler_may_make_calls_and_return(world):
    signal.signal(signal.SIGALRM, lambda *_: world.send(b"ok", 0))
    signal.setitimer(signal.ITIMER_REAL, 0.03)
    data = bytearray(2)
    world.recv(data)
    assert data == b"ok"


@in_world(2)
def test_a_child_cannot_harm_its_parents_calls(world):
    data = np.zeros(4)
    handles = [world.async_.recv(data[::2], 1 - world.rank)]

    def child():
        for call in (world.barrier, world.async_.barrier, world.abort, handles[0].wait):
            with fails("forked"):
                call()
        handles.clear()

    assert statuses([fork(child)]) == [0]
    world.send(np.full(2, world.rank + 1.0), 1 - world.rank)
    handles[0].wait()
    assert_array_equal(data, [2 - world.rank, 0] * 2)
    world.barrier()


EXIT = """
import array, sys, threading, time, shoal
assert not {"numpy", "torch"} & set(sys.modules)
world = shoal.init()
def repeat(call):
    while True:
        call(array.array("f", [1]))
def wait(call):
    try:
        call(bytearray(1))
    except shoal.Error:
        pass
busy, idle = world.subgroup([world.rank]), world.subgroup([0, 1])
for work in (
    (repeat, busy.all_reduce),
    (repeat, lambda data: busy.async_.all_reduce(data).wait()),
    (wait, idle.recv),
):
    threading.Thread(target=work[0], args=work[1:], daemon=True).start()
kept = world.async_.recv(bytearray(1), tag=1)
world.async_.recv(bytearray(1), tag=2)
world.barrier()
class Slow:
    def __del__(self, sleep=time.sleep):
        sleep(0.05)
slow = sys.slow = Slow()
"""


def test_python_exits_with_calls_under_way():
    job = command("shoal", "run", "-n", "2", sys.executable, "-c", EXIT, limit=60)
    assert job.stderr == ""


def heat_report():
    heat = np.zeros(24)
    heat[0] = 100
    for _ in range(100):
        heat = (np.roll(heat, 1) + 2 * heat + np.roll(heat, -1)) / 4
    return f"hottest {heat.max():.3f}, coldest {heat.min():.3f}, total 100.000\n"


def test_the_example_runs_alone_and_under_each_launcher():
    """A rank that missed its launcher would be a job of one, and print the line again."""
    assert command(sys.executable, HEAT).stdout == heat_report()
    assert command("shoal", "run", "-n", "5", sys.executable, HEAT).stdout == heat_report()
    assert torchrun(HEAT).stdout == heat_report()


def test_the_example_runs_under_mpirun():
    if not (mpirun := shutil.which("mpirun.mpich")):
        pytest.skip("MPICH is not installed")
    launcher = [mpirun, "-launcher", "fork", "-localhost", "127.0.0.1", "-n", "2"]
    assert command(*launcher, sys.executable, HEAT).stdout == heat_report()


BESIDE_THE_BACKEND = """
import os, sys, torch, torch.distributed as dist, shoal
from array_jobs import interrupt
# The two ranks load the two modules in opposite orders.
if os.environ["RANK"] == "0":
    shoal.Communicator
dist.init_process_group("shoal")
assert ("shoal._core" in sys.modules) == (os.environ["RANK"] == "0")
world = shoal.init()
data = torch.tensor([world.rank + 1.0])
dist.all_reduce(data)
world.all_reduce(data)
assert data.item() == 6
groups = [dist.new_group([0, 1]) for _ in range(2)]
alone = world.subgroup([world.rank])
interrupt(lambda: alone.recv(data))
for rank, group in enumerate(groups):
    if rank == world.rank:
        interrupt(lambda: dist.all_reduce(data, group=group))
    world.barrier()
"""


@pytest.mark.usefixtures("first_use")
def test_ctrl_c_reaches_both_this_and_the_pytorch_backend():
    variables = os.environ | {"SHOAL_TIMEOUT": "30"}
    program = [sys.executable, "-c", BESIDE_THE_BACKEND]
    command(
        "shoal", "run", "-n", "2", *program, env=variables, cwd=ROOT / "tests/python", limit=120
    )


@pytest.mark.parametrize("step", [1, 2, -3])
@in_world(2)
def test_a_collective_finds_an_unfinished_ones_result(world, step):
    data, whole = np.ones(6)[::step], np.zeros(4 * abs(step))[::step]
    if world.rank == 1:
        time.sleep(0.02)
    handles = [world.async_.all_reduce(data), world.async_.all_reduce(data)]
    world.all_reduce(data)
    for value, offsets in ((1.0, [0, 1]), (2.0, [2, 3])):
        handles.append(world.async_.all_gather_v(np.array([value]), whole, [1, 1], offsets))
    assert all(handle.wait() for handle in handles)
    assert_array_equal(data, 8)
    assert_array_equal(whole, [1, 1, 2, 2])
