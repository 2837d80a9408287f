"""A job of two ranks that makes errors cross between libshoal, the adapter, PyTorch and Python.

The argument, `shoal` or `torch`, says whose libraries load first. Prints which files it used.
"""

import json
import os
import re
import signal
import sys
import tempfile
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from importlib import import_module
from pathlib import Path
from typing import Any

import_module({"shoal": "shoal._core", "torch": "torch"}[sys.argv[1]])

import shoal  # noqa: E402
import shoal.pytorch  # noqa: E402
import torch  # noqa: E402
import torch.distributed as dist  # noqa: E402


@contextmanager
def raises(kind: type[BaseException], words: str = "") -> Iterator[None]:
    try:
        yield
    except kind as error:
        assert re.search(words, str(error)), error
    else:
        raise AssertionError(f"{kind.__name__} was not raised")


def sum_is_right(rank: int) -> None:
    data = torch.arange(100_000.0) + rank
    dist.all_reduce(data)
    assert torch.equal(data, 2 * torch.arange(100_000.0) + 1)


def mismatch_is_named(rank: int) -> None:
    data, words = torch.ones(1000 + rank), "(?=.*1000 x float32)(?=.*1001 x float32)"
    groups = [dist.new_group() for _ in range(3)]
    with raises(dist.DistBackendError, words):
        dist.all_reduce(data, group=groups[0])
    # These two travel as a std::exception_ptr.
    with raises(dist.DistBackendError, words):
        dist.all_reduce(data, group=groups[1], async_op=True).wait()
    with raises(dist.DistBackendError, words):
        dist.all_reduce(data, group=groups[2], async_op=True).get_future().wait()


def ctrl_c_interrupts(rank: int, store: Any) -> None:
    """Python's exception passes from the adapter, through libshoal's wait, and back."""
    group = dist.new_group()
    if rank == 0:
        signal.signal(signal.SIGINT, signal.default_int_handler)
        with raises(KeyboardInterrupt):
            threading.Timer(0.5, os.kill, (os.getpid(), signal.SIGINT)).start()
            dist.all_reduce(torch.ones(4), group=group)
        store.set("interrupted", "")
    else:
        store.wait(["interrupted"])


def run_rank(rank: int, folder: str) -> None:
    store = dist.FileStore(f"{folder}/store", 2)
    timeout = timedelta(seconds=60)
    dist.init_process_group("shoal", store=store, rank=rank, world_size=2, timeout=timeout)
    sum_is_right(rank)
    with raises(shoal.LayoutError, "absent"):
        shoal.Mesh((2,), ("dp",)).layout("absent")
    mismatch_is_named(rank)
    ctrl_c_interrupts(rank, store)
    sum_is_right(rank)
    if rank == 1:
        store.wait(["summed"])
        os.kill(os.getpid(), signal.SIGKILL)
    store.set("summed", "")
    with raises(dist.DistBackendError, "rank 1.* died"):
        dist.all_reduce(torch.ones(4))


def main() -> None:
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as folder:
        if (child := os.fork()) == 0:
            try:
                run_rank(1, folder)
            except BaseException:
                sys.excepthook(*sys.exc_info())
            os._exit(1)
        run_rank(0, folder)
        assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == -signal.SIGKILL
    used = {
        "adapter": shoal.pytorch._adapter().__file__,
        "libc": str(os.confstr("CS_GNU_LIBC_VERSION")).split()[-1],
        "libstdc++": sorted(set(re.findall(r"libstdc\+\+.*", Path("/proc/self/maps").read_text()))),
    }
    print(json.dumps(used))


main()
