"""Runs a test on the ranks of a job that `shoal.init()` starts."""

import contextlib
import functools
import inspect
import os
import signal
import sys
import threading
import time
import uuid

import pytest
import shoal
from ranks import fork, statuses


def run_ranks(body, size, killed=()):
    """Runs `body` in `size` processes with a launcher's variables."""
    job = {"WORLD_SIZE": str(size), "SHOAL_TOKEN": uuid.uuid4().hex, "SHOAL_TIMEOUT": "30"}

    def run_rank(rank):
        os.environ.update(job, RANK=str(rank))
        body()

    pids = [fork(functools.partial(run_rank, rank)) for rank in range(size)]
    assert statuses(pids, 60) == [-signal.SIGKILL if rank in killed else 0 for rank in range(size)]


def in_world(*sizes, **options):
    """Makes a test the body of one job of each size. Its first parameter gets the communicator."""

    def decorate(test):
        @functools.wraps(test)
        def run(**arguments):
            for size in sizes:
                run_ranks(lambda: test(shoal.init(), **arguments), size, **options)

        _world, *fixtures = inspect.signature(test).parameters.values()
        run.__signature__ = inspect.Signature(fixtures)
        return run

    return decorate


@contextlib.contextmanager
def fails(code, match=None):
    with pytest.raises(shoal.Error, match=match) as caught:
        yield caught
    assert caught.value.code == code, caught.value


def interrupt(call):
    """Checks that Ctrl-C ends `call`. Its sender cannot run until the call releases the GIL."""
    is_calling = threading.Event()

    def press():
        is_calling.wait()
        time.sleep(0.03)
        os.kill(os.getpid(), signal.SIGINT)

    signal.signal(signal.SIGINT, signal.default_int_handler)
    sys.setswitchinterval(60)
    threading.Thread(target=press).start()
    with pytest.raises(KeyboardInterrupt):
        is_calling.set()
        call()
