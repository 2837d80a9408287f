"""Runs a test on several ranks. They are forked, since importing PyTorch takes seconds."""

import ctypes.util
import functools
import os
import signal
import subprocess
import sys
import tempfile
import time
import traceback
from datetime import timedelta
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]
EXAMPLES = ROOT / "examples/pytorch"
JOB_TIMEOUT = timedelta(seconds=60)


def need_onednn():
    """Skips the test without it, except in CI."""
    if not (ctypes.util.find_library("dnnl") or {"SHOAL_ONEDNN", "CI"} & set(os.environ)):
        pytest.skip("the matrix fusions need oneDNN (libdnnl-dev)")


def command(*words, status=0, limit=300, **options):
    result = subprocess.run(
        [str(word) for word in words], capture_output=True, text=True, timeout=limit, **options
    )
    assert result.returncode == status, result.stdout + result.stderr
    return result


def torchrun(*words, **options):
    """Runs a program on two ranks, which meet on loopback."""
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    local = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    return command(*launcher, *local, *words, **options)


def fork(body):
    """The process id of a child that runs `body`, and exits with 1 if that raises."""
    sys.stdout.flush()
    if pid := os.fork():
        return pid
    status = 1
    try:
        body()
        status = 0
    except SystemExit as request:
        status = request.code or 0
    except BaseException:
        traceback.print_exc()
    finally:
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(status)


def statuses(pids, limit=240):
    """Waits for the children. Kills those that outlast `limit` seconds, or a failure by three."""
    deadline = time.monotonic() + limit
    found = {}
    while left := [pid for pid in pids if pid not in found]:
        time.sleep(0.002)
        for pid in left:
            if time.monotonic() > deadline:
                os.kill(pid, signal.SIGKILL)
            ended, status = os.waitpid(pid, os.WNOHANG)
            if ended:
                found[pid] = os.waitstatus_to_exitcode(status)
            if found.get(pid) == 1:
                deadline = min(deadline, time.monotonic() + 3)
    return [found[pid] for pid in pids]


def run_job(body, size, backend="shoal", killed=(), timeout=JOB_TIMEOUT, prepare=lambda: None):
    """Runs `body` in each rank of a new default group. The `killed` ranks must kill themselves."""
    import torch.distributed as dist

    def run_rank(rank, store):
        prepare()
        dist.init_process_group(backend, store, timeout, size, rank)
        body()
        if dist.is_initialized():
            dist.destroy_process_group()

    with tempfile.TemporaryDirectory() as folder:
        pids = [
            fork(functools.partial(run_rank, rank, f"file://{folder}/store"))
            for rank in range(size)
        ]
        assert statuses(pids) == [-signal.SIGKILL if rank in killed else 0 for rank in range(size)]


def on_ranks(*sizes, **options):
    """Makes a test the body of one job of each size."""

    def decorate(test):
        @pytest.mark.usefixtures("first_use")
        @functools.wraps(test)
        def run(**arguments):
            for size in sizes:
                run_job(functools.partial(test, **arguments), size, **options)

        return run

    return decorate


def store_barrier(name):
    """A barrier through the store, which works when Shoal has failed or must not be driven."""
    import torch.distributed as dist

    store = dist.distributed_c10d._get_default_store()
    store.set(f"{name}/{dist.get_rank()}", "")
    store.wait([f"{name}/{rank}" for rank in range(dist.get_world_size())])


def eventually(condition, limit=30):
    deadline = time.monotonic() + limit
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.001)
