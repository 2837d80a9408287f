"""`shoal run`: starting, pinning, labelling and stopping ranks, and naming the failed one."""

import itertools
import os
import re
import resource
import signal
import socket
import subprocess
from pathlib import Path

from command import (
    SHOAL,
    TIMEOUT_SECONDS,
    CommandTest,
    Terminal,
    environment,
    is_alive,
    shoal,
    state_of,
)

FAILING_JOB = os.environ["TEST_FAILING_JOB"]


def script(ranks: int, text: str, *options: str) -> list[object]:
    return ["run", "-n", ranks, *options, "sh", "-c", text]


def rows(output: str) -> list[list[str]]:
    return sorted(line.split() for line in output.splitlines())


class Starting(CommandTest):
    def test_ranks_get_the_variables_of_torchrun(self) -> None:
        show = "echo $RANK $LOCAL_RANK $WORLD_SIZE $LOCAL_WORLD_SIZE $MASTER_ADDR"
        expected = [[rank, rank, "3", "3", "127.0.0.1"] for rank in "012"]
        self.assertEqual(rows(self.succeed(*script(3, show))), expected)

    def test_only_npu_puts_the_stand_in_on_the_python_path(self) -> None:
        folder = Path(__file__).resolve().parents[2] / "python/shoal/npu"
        for before, options, after in [
            ("", ["--npu"], f"{folder}"),
            ("/a:/b", ["--npu"], f"{folder}:/a:/b"),
            ("/a", [], "/a"),
        ]:
            job = script(1, "echo $PYTHONPATH", *options)
            self.assertEqual(self.succeed(*job, env=environment(PYTHONPATH=before)), f"{after}\n")

    def test_jobs_at_once_get_their_own_free_ports_and_tokens(self) -> None:
        show = "echo $MASTER_PORT $SHOAL_TOKEN; cat"
        jobs = [self.start(*script(2, show)) for _ in range(5)]
        seen = [{tuple(job.stdout.readline().split()) for _ in range(2)} for job in jobs]
        self.assertEqual([len(values) for values in seen], [1] * 5)
        ports, tokens = zip(*(values.pop() for values in seen), strict=True)
        self.assertEqual((len(set(ports)), len(set(tokens))), (5, 5))
        self.assertRegex(tokens[0], "^[0-9a-f]{32}$")
        for port in ports:
            with socket.socket() as listener:
                listener.bind(("127.0.0.1", int(port)))

    def test_the_users_settings_are_kept_but_a_nested_job_gets_its_own(self) -> None:
        show = "echo $MASTER_ADDR $MASTER_PORT $SHOAL_TOKEN"
        nested = f"{show}; '{SHOAL}' run -n 1 sh -c '{show}'"
        given = environment(MASTER_ADDR="localhost", MASTER_PORT="1234", SHOAL_TOKEN="mine")
        for env in (environment(), given):
            output = self.succeed(*script(1, nested), env=env)
            outer, inner = (line.split() for line in output.splitlines())
            self.assertNotEqual(inner[1], outer[1])
            self.assertNotEqual(inner[2], outer[2])
        self.assertEqual(outer, ["localhost", "1234", "mine"])

    def test_arguments_reach_the_program_untouched(self) -> None:
        words = ["-n", "7", "--label", "--help", "--", "", "[a,b]", "two words", "bench", "%%"]
        for start in (["-n", 1], ["-n1", "--"], ["--ranks=1", "--grace", 1, "--no-pin"]):
            output = self.succeed("run", *start, "printf", "%s\\n", *words)
            self.assertEqual(output.splitlines(), words)

    def test_only_rank_0_reads_the_input(self) -> None:
        read = '[ $RANK = 0 ] && sleep 0.1; echo $RANK "$(cat)"'
        self.assertEqual(rows(self.succeed(*script(2, read), input="hi")), [["0", "hi"], ["1"]])

    def test_rank_0_can_read_the_terminal(self) -> None:
        terminal = Terminal(*script(2, "[ -t 0 ] && read line; echo $RANK:$line."))
        terminal.type("hi\n")
        self.assertEqual(terminal.wait(), 0)
        self.assertEqual(sorted(re.findall(r"\d:\w*\.", terminal.screen)), ["0:hi.", "1:."])

    def test_ranks_inherit_none_of_the_launchers_state(self) -> None:
        def lower_the_file_limit() -> None:
            hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
            resource.setrlimit(resource.RLIMIT_NOFILE, (32, hard))

        for command in (
            ["grep", "-E", "Sig(Blk|Ign)", "/proc/self/status"],
            ["ls", "/proc/self/fd"],
            ["sh", "-c", "ulimit -n"],
        ):
            alone = subprocess.check_output(command, text=True, preexec_fn=lower_the_file_limit)
            output = self.succeed("run", "-n", 20, "-l", *command, preexec_fn=lower_the_file_limit)
            self.assertEqual(re.findall(r"\[19\] (.*)", output), alone.splitlines())

    def test_bad_input_is_refused(self) -> None:
        self.assert_refused("run -n 3 no-such-program", '"no-such-program"', "PATH")
        self.assert_refused("run -n 3 --label ./no-such-program", "No such file")
        self.assert_refused("run -n 3 /", "Permission denied")
        self.assert_refused("run -n 3", "name a program")
        self.assert_refused("run true", "--ranks")
        self.assert_refused("run -n 2 --lable true", "--lable")
        for ranks in ("0", "-1", "two", "1.5", "99999999999"):
            self.assert_refused(f"run -n {ranks} true", f'"{ranks}"', "from 1 to")
        for grace in ("-1", "nan", "soon"):
            self.assert_refused(f"run -n 1 --grace {grace} true", "--grace")


class Pinning(CommandTest):
    def cpus(self, ranks: int, allowed: set[int], *options: str) -> list[set[int]]:
        show = script(ranks, "echo $RANK $(grep Cpus_allowed: /proc/self/status)", *options)
        output = self.succeed(*show, preexec_fn=lambda: os.sched_setaffinity(0, allowed))
        masks = {int(rank): int(mask.replace(",", ""), 16) for rank, _, mask in rows(output)}
        return [
            {cpu for cpu in range(masks[rank].bit_length()) if masks[rank] >> cpu & 1}
            for rank in range(ranks)
        ]

    def plan(self, machine: str, ranks: int) -> list[str]:
        env = environment(HWLOC_SYNTHETIC=machine)
        output = self.succeed("run", "-n", ranks, "--dry-run", env=env)
        return [line.split()[-1] for line in output.splitlines()]

    def test_ranks_get_whole_cores_of_this_machine(self) -> None:
        allowed = os.sched_getaffinity(0)
        cores: dict[str, set[int]] = {}
        for cpu in allowed:
            siblings = Path(f"/sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings")
            cores.setdefault(siblings.read_text(), set()).add(cpu)
        for each in (1, 2):
            shares = self.cpus(each * len(cores), allowed)
            self.assertCountEqual(shares, each * list(cores.values()))
        self.assertEqual(self.cpus(1, allowed), [allowed])
        self.assertEqual(self.cpus(2, allowed, "--no-pin"), [allowed] * 2)

    def test_ranks_stay_in_one_cache_domain_unless_the_smallest_share_would_shrink(self) -> None:
        machine = "package:1 l3:2 core:5 pu:1"
        self.assertEqual(self.plan("package:1 l3:2 core:4 pu:1", 3), ["0-1", "2-3", "4-7"])
        self.assertEqual(self.plan(machine, 3), ["0-2", "3-5", "6-9"])
        self.assertEqual(self.plan(machine, 1), ["0-9"])

    def test_the_launchers_affinity_is_respected(self) -> None:
        last = {max(os.sched_getaffinity(0))}
        self.assertEqual(self.cpus(3, last), [last] * 3)

    def test_ranks_run_unpinned_where_the_topology_is_unknown(self) -> None:
        blind = environment(HWLOC_COMPONENTS="stop")
        show = ["grep", "Cpus_allowed:", "/proc/self/status"]
        alone = subprocess.check_output(show, text=True)
        self.assertEqual(self.succeed("run", "-n", 2, *show, env=blind), 2 * alone)
        self.assertIn("not pinned", self.succeed("run", "-n", 2, "--dry-run", env=blind))
        for how in ([], ["--threads"]):
            self.succeed("bench", "-b", 8, "-e", 8, *how, env=blind)

    def test_shares_follow_cores_and_numa_nodes(self) -> None:
        two_nodes = "package:2 [numa] core:4 pu:2"
        self.assertEqual(self.plan(two_nodes, 1), ["0-15"])
        self.assertEqual(self.plan(two_nodes, 3), ["0-3", "4-7", "8-15"])
        self.assertEqual(self.plan(two_nodes, 5), ["0-1", "2-3", "4-7", "8-11", "12-15"])
        self.assertEqual(self.plan("package:4 [numa] core:2 pu:1", 3), ["0-1", "2-3", "4-7"])
        far_siblings = "core:2 pu:2(indexes=0,2,1,3)"
        self.assertEqual(self.plan(far_siblings, 2), ["0,2", "1,3"])
        self.assertEqual(self.plan(far_siblings, 5), ["0,2"] * 3 + ["1,3"] * 2)


class Labels(CommandTest):
    def test_lines_stay_whole_in_order_and_on_their_stream(self) -> None:
        text = "seq 30000; printf a; sleep 0.05; echo b; echo; printf last; echo oh $RANK >&2"
        result = shoal(*script(3, text, "--label"))
        self.assertEqual(rows(result.stderr), [[f"[{rank}]", "oh", rank] for rank in "012"])
        expected = [*map(str, range(1, 30001)), "ab", "", "last"]
        for rank in range(3):
            found = re.findall(rf"^\[{rank}\] (.*)\n", result.stdout, re.MULTILINE)
            self.assertTrue(found == expected)

    def test_an_endless_line_is_broken_and_loses_nothing(self) -> None:
        output = self.succeed(*script(1, "head -c 3000000 /dev/zero | tr '\\0' x", "--label"))
        self.assertEqual((output.count("x"), output.count("[0] ")), (3000000, 3))

    def test_a_reader_that_leaves_ends_the_job(self) -> None:
        job = self.start("run", "-n", 2, "--label", "yes")
        job.stdout.close()
        self.assertEqual(job.wait(TIMEOUT_SECONDS), 128 + signal.SIGPIPE)

    def test_a_stalled_reader_does_not_keep_the_job_alive(self) -> None:
        job = self.start(*script(1, "echo $$; head -c 1100000 /dev/zero; sleep 600", "--label"))
        pid = int(job.stdout.readline().split()[1])
        job.stdout.read(1)
        job.terminate()
        self.assertEqual(job.wait(TIMEOUT_SECONDS), 128 + signal.SIGTERM)
        self.assertFalse(is_alive(pid))

    def test_a_ranks_daemon_is_neither_awaited_nor_killed(self) -> None:
        pid = int(self.succeed(*script(1, "sleep 600 & echo $!", "--label")).split()[1])
        self.assertTrue(is_alive(pid))
        os.kill(pid, signal.SIGKILL)


class Stopping(CommandTest):
    # A rank with a child, and with an orphan in a session of its own.
    PROCESS_TREE = (
        "sleep 600 & echo $RANK $PPID $$ $! $(setsid sleep 600 >/dev/null & echo $!); wait"
    )

    def start_tree(self, ranks: int, prelude: str = "", *options: str) -> subprocess.Popen[str]:
        job = self.start(*script(ranks, prelude + self.PROCESS_TREE, *options))
        table = sorted([int(word) for word in job.stdout.readline().split()] for _ in range(ranks))
        self.supervisor = table[0][1]
        self.ranks = [row[2] for row in table]
        self.everyone = [pid for row in table for pid in row[1:]]
        return job

    def assert_ends(self, job: subprocess.Popen[str], status: int, *phrases: str) -> None:
        self.assertEqual(job.wait(TIMEOUT_SECONDS), status)
        self.assertEqual([pid for pid in self.everyone if is_alive(pid)], [])
        errors = job.stderr.read()
        for phrase in phrases:
            self.assertIn(phrase, errors)

    def test_a_killed_rank_is_named_and_nothing_is_left(self) -> None:
        job = self.start_tree(3)
        os.kill(self.ranks[1], signal.SIGKILL)
        first = f"rank 1 (pid {self.ranks[1]}) failed first: killed by SIGKILL"
        self.assert_ends(job, 128 + signal.SIGKILL, first, "stopped 2 other ranks")

    def test_a_ranks_status_is_passed_on_after_its_last_output(self) -> None:
        text = "[ $RANK = 2 ] && echo broken >&2 && exit 42; [ $RANK = 0 ] || sleep 600"
        result = shoal(*script(3, text, "--label"))
        self.assertEqual(result.returncode, 42)
        self.assertRegex(result.stderr, r"^\[2\] broken\nshoal: rank 2 .* first: .* status 42")

    def test_the_order_of_failures_survives_a_late_launcher(self) -> None:
        job = self.start_tree(4, "trap 'exit 1$RANK' USR1; ")
        os.kill(self.supervisor, signal.SIGSTOP)
        self.assert_soon(lambda: state_of(self.supervisor) == "T")
        for rank in (2, 0, 3):
            os.kill(self.ranks[rank], signal.SIGUSR1)
            self.assert_soon(lambda rank=rank: not is_alive(self.ranks[rank]))
        os.kill(self.supervisor, signal.SIGCONT)
        self.assert_ends(job, 12, "then rank 0: exited with status 10", "stopped 1 other rank.")

    def test_ranks_get_sigterm_first_even_when_stopped(self) -> None:
        job = self.start_tree(2, "trap 'echo tidied $RANK >&2; exit' TERM; ", "--grace", "600")
        os.kill(self.ranks[1], signal.SIGSTOP)
        job.terminate()
        self.assert_ends(job, 128 + signal.SIGTERM, "tidied 0", "tidied 1", "on SIGTERM")

    def test_sigkill_follows_the_grace_period(self) -> None:
        job = self.start_tree(2, "trap '' TERM; ", "--grace", "0.1")
        job.send_signal(signal.SIGINT)
        self.assert_ends(job, 128 + signal.SIGINT, "on SIGINT")

    def test_ctrl_c_blames_no_rank(self) -> None:
        terminal = Terminal(*script(3, self.PROCESS_TREE))
        terminal.read_until(lambda screen: screen.count("\n") == 3)
        pids = [int(pid) for row in rows(terminal.screen) for pid in row[1:]]
        terminal.type("\x03")
        self.assertEqual(terminal.wait(), 128 + signal.SIGINT)
        self.assertIn("stopped the job on SIGINT", terminal.screen)
        self.assertNotIn("failed", terminal.screen)
        self.assertEqual([pid for pid in pids if is_alive(pid)], [])

    def test_nothing_outlives_a_killed_launcher(self) -> None:
        self.start_tree(3, "trap '' TERM HUP; ", "--grace", "600").kill()
        self.assert_soon(lambda: not any(map(is_alive, self.everyone)))

    def test_no_rank_outlives_a_killed_supervisor(self) -> None:
        job = self.start(*script(1, "echo $PPID $$; exec sleep 600"))
        supervisor, rank = map(int, job.stdout.readline().split())
        os.kill(supervisor, signal.SIGKILL)
        self.assertEqual(job.wait(TIMEOUT_SECONDS), 128 + signal.SIGKILL)
        self.assert_soon(lambda: not is_alive(rank))

    def test_keep_going_lets_the_survivors_finish(self) -> None:
        text = "[ $RANK = 1 ] && exit 5; sleep 1; echo $RANK"
        result = shoal(*script(3, text, "--keep-going"))
        self.assertEqual((result.returncode, rows(result.stdout)), (5, [["0"], ["2"]]))
        self.assertRegex(result.stderr, "rank 1 .* the others go on")


class FailureCause(CommandTest):
    def test_the_cause_is_named_and_not_the_survivors_that_fail_with_it(self) -> None:
        endings = {"kill": 128 + signal.SIGKILL, "exit": 3, "return": 3}
        for how, survivors, victim in itertools.product(endings, ("catch", "abort"), (0, 3)):
            with self.subTest(how=how, survivors=survivors, victim=victim):
                result = shoal("run", "-n", 4, FAILING_JOB, victim, how, survivors)
                self.assertRegex(result.stderr, rf"rank {victim} \(pid \d+\) failed first")
                self.assertEqual(result.returncode, endings[how])

    def test_a_rank_that_leaves_is_named_though_it_is_the_last_to_exit(self) -> None:
        text = f"'{FAILING_JOB}' 1 return catch; status=$?; [ $RANK = 1 ] && sleep 1; exit $status"
        result = shoal(*script(3, text, "--grace", "600"))
        self.assertRegex(result.stderr, r"rank 1 \(pid \d+\) failed first")
        self.assertEqual(result.returncode, 3)
