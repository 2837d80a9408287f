"""Forks jobs that end with no clean-up, as Python does by itself, and prints their statuses."""

import os
import sys
import time

import torch
import torch.distributed as dist


def busy_callback(_future):
    for _ in range(20):
        time.sleep(0.005)


def run_rank(job, rank):
    dist.init_process_group("shoal", f"file://{sys.argv[1]}/{job}", world_size=2, rank=rank)
    dist.all_reduce(torch.ones(3))
    # Never matched, and the calls below end while Python shuts down, or not at all.
    dist.irecv(torch.ones(3), 1 - rank)
    for _ in range(job * 3):
        time.sleep(0.01 * rank)
        dist.all_reduce(torch.ones(1 << 20), async_op=True).get_future().then(busy_callback)
        dist.all_reduce(torch.ones(9, 9).t(), async_op=True)
    sys.exit()


for job in range(4):
    pids = []
    for rank in range(2):
        pids.append(os.fork() or run_rank(job, rank))
    print(*(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]) for pid in pids), flush=True)
