"""The `shoal` command's help, exit statuses and `status` subcommand."""

import os
import signal

from command import SHOAL, CommandTest, shoal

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
