"""The `shoal` command's help, exit statuses and `status` subcommand."""

import json
import os
import signal

from command import SHOAL, TIMEOUT_SECONDS, CommandTest, Terminal, shoal

SUBCOMMANDS = ("run", "bench", "explain", "topology", "status", "trace")


class CommandLine(CommandTest):
    def test_every_subcommand_has_help(self) -> None:
        overview = self.succeed("--help")
        for name in SUBCOMMANDS:
            self.assertIn(f"  {name} ", overview)
            self.assertIn(f"Usage: shoal {name} ", self.succeed(name, "--help"))
        self.assertRegex(self.succeed("--version"), r"^shoal \d+\.\d+\.\d+\n$")

    def test_bad_usage_has_status_2(self) -> None:
        bare = shoal()
        self.assertEqual(bare.returncode, 2)
        self.assertIn("Usage:", bare.stderr)
        self.assert_refused("walk", "walk", "shoal --help")
        self.assert_refused("topology", "FILE", "shoal topology --help")
        self.assert_refused("status me", '"me"')
        self.assert_refused(f"status {os.getpid()}", str(os.getpid()))

    def test_output_that_cannot_be_written_is_a_failure(self) -> None:
        with open("/dev/full", "w") as full:
            result = shoal(
                "run", "-n", 1, "--dry-run", capture_output=False, stdout=full, stderr=full
            )
        self.assertEqual(result.returncode, 1)

    def test_status_shows_a_stopped_job(self) -> None:
        job = self.start("run", "-n", 2, "sh", "-c", f"echo $$ >&2; exec '{SHOAL}' bench -f 1.01")
        pid = int(job.stderr.readline())
        while job.stdout.readline().startswith("#"):
            pass
        os.kill(pid, signal.SIGSTOP)
        self.assertRegex(self.succeed("status", pid), "all_reduce|barrier|all_gather")

    def test_watch_follows_a_job_until_it_ends(self) -> None:
        rank = f"echo $$ >&2; exec '{SHOAL}' bench -e 8K -f 1.001"
        job = self.start("run", "-n", 2, "sh", "-c", rank)
        pid = int(job.stderr.readline())
        while job.stdout.readline().startswith("#"):
            pass
        piped = self.start("status", pid, "--watch", "--json")
        terminal = Terminal("status", pid, "--watch")
        ranks = json.loads(piped.stdout.readline())["ranks"]
        self.assertEqual([each["state"] for each in ranks], ["running"] * 2)
        terminal.read_until(lambda screen: "running" in screen)
        os.kill(pid, signal.SIGKILL)
        self.assertEqual((piped.wait(TIMEOUT_SECONDS), terminal.wait()), (0, 0))
        ranks = json.loads(piped.stdout.readlines()[-1])["ranks"]
        self.assertNotIn("running", [each["state"] for each in ranks])
        screens = terminal.screen.split("\x1b[H\x1b[J")
        self.assertIn("died", screens[-1])
        self.assertNotIn("running", screens[-1])
