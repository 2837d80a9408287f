"""Starts the real `shoal` command, whose path CTest passes in TEST_SHOAL."""

import contextlib
import os
import pty
import select
import signal
import subprocess
import tempfile
import time
import unittest
from collections.abc import Callable
from pathlib import Path
from typing import Any

SHOAL = os.environ["TEST_SHOAL"]
# Only a hang takes this long.
TIMEOUT_SECONDS = 60


def environment(**extra: str) -> dict[str, str]:
    """The caller's environment without what a launcher or a user of Shoal may have set."""
    prefixes = ("SHOAL_", "MASTER_", "RANK", "WORLD_", "LOCAL_", "OMPI_", "PMI", "SLURM_", "HWLOC_")
    return {k: v for k, v in os.environ.items() if not k.startswith(prefixes)} | extra


def shoal(*arguments: object, **options: Any) -> subprocess.CompletedProcess[str]:
    defaults = {
        "env": environment(),
        "input": "",
        "capture_output": True,
        "timeout": TIMEOUT_SECONDS,
    }
    return subprocess.run([SHOAL, *map(str, arguments)], text=True, **(defaults | options))


def state_of(pid: int) -> str:
    """The process's state letter, or X once it is gone."""
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0]
    except (FileNotFoundError, ProcessLookupError):
        return "X"


def is_alive(pid: int) -> bool:
    return state_of(pid) not in "ZX"


class Terminal:
    """`shoal` in the foreground of a terminal of its own."""

    def __init__(self, *arguments: object) -> None:
        self.pid, self.keyboard = pty.fork()
        if self.pid == 0:
            signal.signal(signal.SIGINT, signal.SIG_DFL)
            os.execve(SHOAL, [SHOAL, *map(str, arguments)], environment())
        self.screen = ""

    def type(self, keys: str) -> None:
        os.write(self.keyboard, keys.encode())

    def read_until(self, done: Callable[[str], bool]) -> None:
        with contextlib.suppress(OSError):  # How a terminal says that its programs have ended.
            while (
                not done(self.screen) and select.select([self.keyboard], [], [], TIMEOUT_SECONDS)[0]
            ):
                self.screen += os.read(self.keyboard, 4096).decode()

    def wait(self) -> int:
        self.read_until(lambda _: False)
        os.close(self.keyboard)
        return os.waitstatus_to_exitcode(os.waitpid(self.pid, 0)[1])


class CommandTest(unittest.TestCase):
    def folder(self) -> Path:
        folder = tempfile.TemporaryDirectory()
        self.addCleanup(folder.cleanup)
        return Path(folder.name)

    def start(self, *arguments: object, **options: Any) -> subprocess.Popen[str]:
        job = subprocess.Popen(
            [SHOAL, *map(str, arguments)],
            env=environment(),
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
            **options,
        )
        self.addCleanup(job.__exit__, None, None, None)
        self.addCleanup(job.kill)
        return job

    def succeed(self, *arguments: object, **options: Any) -> str:
        result = shoal(*arguments, **options)
        self.assertEqual((result.returncode, result.stderr), (0, ""), result.stdout[-2000:])
        return result.stdout

    def assert_refused(self, arguments: str, *phrases: str, **options: Any) -> None:
        with self.subTest(arguments):
            result = shoal(*arguments.split(), **options)
            self.assertEqual((result.returncode, result.stdout), (2, ""), result.stderr)
            self.assertEqual(len(result.stderr.splitlines()), 1, result.stderr)
            for phrase in phrases:
                self.assertIn(phrase, result.stderr)

    def assert_soon(self, condition: Callable[[], bool]) -> None:
        deadline = time.monotonic() + TIMEOUT_SECONDS
        while not condition():
            self.assertLess(time.monotonic(), deadline)
            time.sleep(0.005)
