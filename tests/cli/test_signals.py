"""What the ranks of `shoal run` get when the launcher is signalled."""

import os
import signal
import subprocess
import sys
import time
from pathlib import Path

from command import TIMEOUT_SECONDS, CommandTest, Terminal

# Reports each signal that it gets. After the first it "saves" for argv[1] seconds times its rank.
RANK = """
import os, signal, sys, time
wanted = {signal.SIGINT, signal.SIGTERM, signal.SIGQUIT, signal.SIGHUP,
          signal.SIGUSR1, signal.SIGUSR2}
for each in wanted:
    signal.signal(each, lambda *_: None)
signal.pthread_sigmask(signal.SIG_BLOCK, wanted)
say = lambda text: os.write(1, f"{text}\\n".encode())
say(f"up {os.getppid()}")
say(signal.Signals(signal.sigwait(wanted)).name)
end = time.monotonic() + 0.3 + float(sys.argv[1]) * int(os.environ["RANK"])
while again := signal.sigtimedwait(wanted, max(end - time.monotonic(), 0)):
    say(signal.Signals(again.si_signo).name)
say("saved")
sys.exit(int(sys.argv[2]))
"""


def ranks(seconds: float = 0, status: int = 0) -> list[object]:
    return [sys.executable, "-S", "-c", RANK, seconds, status]


def in_a_group_of_its_own() -> None:
    os.setsid()
    for each in (signal.SIGINT, signal.SIGQUIT, signal.SIGHUP):
        signal.signal(each, signal.SIG_DFL)


def has_pending_sigint(pid: int) -> bool:
    mask = Path(f"/proc/{pid}/status").read_text().split("ShdPnd:")[1].split()[0]
    return bool(int(mask, 16) >> (signal.SIGINT - 1) & 1)


class Signals(CommandTest):
    def job(self, *command: object) -> subprocess.Popen[str]:
        job = self.start("run", "-n", 2, *command, preexec_fn=in_a_group_of_its_own)
        for _ in range(2):
            self.parent = int(job.stdout.readline().split()[1])
        return job

    def assert_saved(self, job: subprocess.Popen[str], sent: signal.Signals, status: int) -> None:
        self.assertEqual(job.wait(TIMEOUT_SECONDS), status)
        self.assertEqual(sorted(job.stdout.read().split()), [sent.name] * 2 + ["saved"] * 2)

    def test_ranks_get_the_launchers_signal_once(self) -> None:
        stopping = [signal.SIGINT, signal.SIGTERM, signal.SIGQUIT, signal.SIGHUP]
        for send in (os.kill, os.killpg):
            jobs = {
                each: self.job(*ranks()) for each in [*stopping, signal.SIGUSR1, signal.SIGUSR2]
            }
            for each, job in jobs.items():
                send(job.pid, each)
            for each, job in jobs.items():
                with self.subTest(send=send.__name__, signal=each.name):
                    self.assert_saved(job, each, 128 + each if each in stopping else 0)

    def test_ranks_get_a_signal_that_was_sent_to_their_parent(self) -> None:
        job = self.job(*ranks())
        # Or a signal for every process of that name would pass for one to the whole group.
        for name in ("comm", "cmdline"):
            self.assertNotIn("shoal", Path(f"/proc/{self.parent}/{name}").read_text())
        os.kill(self.parent, signal.SIGUSR1)
        self.assert_saved(job, signal.SIGUSR1, 0)

    def test_ranks_in_groups_of_their_own_get_the_groups_signal(self) -> None:
        job = self.job("setsid", *ranks())
        os.killpg(job.pid, signal.SIGINT)
        self.assert_saved(job, signal.SIGINT, 128 + signal.SIGINT)

    def test_ranks_may_save_for_longer_than_they_would_get_after_a_failure(self) -> None:
        wrapped = ["sh", "-c", '"$@"; echo too far', "sh"]
        cases = [
            (self.job(*ranks(4, 1)), signal.SIGINT, 128 + signal.SIGINT),
            (self.job(*ranks(4, 1)), signal.SIGTERM, 128 + signal.SIGTERM),
            (self.job(*ranks(4, 1)), signal.SIGUSR1, 1),
            (self.job(*wrapped, *ranks(4, 1)), signal.SIGINT, 128 + signal.SIGINT),
        ]
        for job, sent, _ in cases:
            job.send_signal(sent)
        for case in cases:
            self.assert_saved(*case)

    def test_ctrl_c_arrives_once_and_a_second_stops_the_ranks(self) -> None:
        terminal = Terminal("run", "-n", 2, *ranks(600))
        terminal.read_until(lambda screen: screen.count("up") == 2)
        terminal.type("\x03")
        terminal.read_until(lambda screen: "saved" in screen and screen.count("SIGINT") >= 2)
        self.assertEqual(terminal.screen.count("SIG"), 2)
        terminal.type("\x03")
        self.assertEqual(terminal.wait(), 128 + signal.SIGINT)
        self.assertEqual(terminal.screen.count("saved"), 1)

    def test_a_second_sigint_stops_the_ranks(self) -> None:
        for send in (os.kill, os.killpg):
            job = self.job(*ranks(600))
            send(job.pid, signal.SIGINT)
            self.assertEqual(job.stdout.readline(), "SIGINT\n")
            # A rank may be first to take the group's signal, and the kernel merges pending ones.
            while has_pending_sigint(job.pid) or has_pending_sigint(self.parent):
                time.sleep(0.001)
            send(job.pid, signal.SIGINT)
            self.assertEqual(job.wait(TIMEOUT_SECONDS), 128 + signal.SIGINT)

    def test_sigint_stops_a_background_job_that_inherited_it_ignored(self) -> None:
        job = self.start(
            *("run", "-n", 1, "sh", "-c", "echo up; sleep 600"),
            preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_IGN),
        )
        job.stdout.readline()
        job.send_signal(signal.SIGINT)
        self.assertEqual(job.wait(TIMEOUT_SECONDS), 128 + signal.SIGINT)
