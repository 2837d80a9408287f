"""Forks jobs that exit while other threads are in calls, and prints their statuses."""

import atexit
import contextlib
import os
import sys
import threading
import time

import torch
import torch.distributed as dist


class SlowToFree:
    """Keeps Python finalising while the peer's exit ends this rank's calls."""

    def __init__(self, seconds):
        self.seconds = seconds

    def __del__(self, sleep=time.sleep):
        sleep(self.seconds)


def start():
    return dist.all_reduce(torch.ones(1), async_op=True).get_future()


def repeat(call):
    def loop():
        with contextlib.suppress(RuntimeError):
            while True:
                call()

    threading.Thread(target=loop, daemon=True).start()


def block_in_callback(rank):
    blocked = threading.Event()

    def callback(_future):
        blocked.set()
        dist.recv(torch.ones(1), 1 - rank)

    if rank == 0:
        start().then(callback)
        store.set("attached", "")
        blocked.wait()
    else:
        store.wait(["attached"])
        start().wait()
        store.wait(["rank 0 has exited"])


def call_in_exit_handler(rank):
    def finish():
        if future.wait()[0].item() != 2:
            os._exit(1)

    time.sleep(0.2 * rank)
    future = start().then(lambda _: start().wait())
    handlers.append(finish)


JOBS = [
    lambda rank: repeat(lambda: dist.recv(torch.ones(1), 1 - rank)),
    lambda rank: repeat(lambda: dist.all_reduce(torch.ones(1))),
    lambda rank: repeat(lambda: start().then(lambda _: start().wait()).wait()),
    block_in_callback,
    call_in_exit_handler,
]
handlers = []
atexit.register(lambda: [handler() for handler in handlers])

for number, job in enumerate(JOBS):
    pids = []
    for rank in range(2):
        if pid := os.fork():
            pids.append(pid)
            continue
        store = dist.FileStore(f"{sys.argv[1]}/{number}", -1)
        dist.init_process_group("shoal", store=store, world_size=2, rank=rank)
        job(rank)
        time.sleep(0.05)
        sys.modules["model"] = type(sys)("model")
        sys.modules["model"].weights = SlowToFree(0.5 * rank)
        sys.exit(7)
    first = os.waitpid(pids[0], 0)[1]
    dist.FileStore(f"{sys.argv[1]}/{number}", -1).set("rank 0 has exited", "")
    print(*map(os.waitstatus_to_exitcode, (first, os.waitpid(pids[1], 0)[1])), flush=True)
