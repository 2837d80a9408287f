"""SHOAL_TRACE, `shoal trace` and SHOAL_LOG=debug, on real jobs."""

import os
import shutil
import struct
import subprocess

from command import SHOAL, TIMEOUT_SECONDS, CommandTest, environment, shoal
from timeline import load

JOB = os.environ["TEST_TRACED_JOB"]
# The hex escapes of a file name stand for bytes that are not UTF-8.
ODD_NAME = '<b>"é"\n\x1b[2J\x9b\udcff'
ODD_NAME_SHOWN = r'<b>"é"\x0a\x1b[2J\xc2\x9b\xff'
# As in src/support/trace_format.hpp.
VERSION_AT, CLOCK_AT, TIMES_AT, CALLS_AT, CALL_BYTES, CALL_TIMES_AT = 8, 24, 40, 266240, 64, 32


def names(events):
    return [event.name for event in events]


class TraceTest(CommandTest):
    def setUp(self):
        self.traces = self.folder() / "made" / "for it"

    def run_job(self, ranks, *arguments, **variables):
        env = environment(SHOAL_TRACE=str(self.traces)) | variables
        return shoal("run", "-n", ranks, "--no-pin", "--keep-going", JOB, *arguments, env=env)

    def trace(self, ranks, *arguments, **variables):
        job = self.run_job(ranks, *arguments, **variables)
        self.assertNotIn("shoal warn", job.stderr)
        return self.merge()

    def merge(self):
        self.summary = self.succeed("trace", self.traces)
        return load(self.traces / "timeline.pftrace")

    def file_of(self, rank):
        (path,) = self.traces.glob(f"*-rank{rank}.shoaltrace")
        return path

    def unshared(self, options, script):
        """Runs a script in new namespaces. $1 is shoal, $2 the job and $3 the folder."""
        command = ["unshare", "--map-root-user", *options.split(), "--fork"]
        if subprocess.run([*command, "true"], capture_output=True).returncode != 0:
            self.skipTest("needs the right to make namespaces")
        self.traces.mkdir(parents=True)
        result = subprocess.run(
            [*command, "sh", "-ec", script, "sh", SHOAL, JOB, self.traces],
            env=environment(SHOAL_TRACE=str(self.traces)),
            capture_output=True,
            text=True,
            timeout=TIMEOUT_SECONDS,
        )
        self.assertEqual(result.returncode, 0, result.stderr)
        return result


class Calls(TraceTest):
    def test_every_kind_of_call_is_there_with_the_jobs_rank_numbers(self):
        tracks = self.trace(3, "kinds", SHOAL_ALGORITHM="ring")
        self.assertTrue(self.summary.startswith("job 1: 3 ranks, 16 calls\nWrote "), self.summary)
        for rank in range(3):
            self.assertEqual(names(tracks["job 1", f"rank {rank}"]), ["joined", "left"])
            calls = tracks["job 1", f"rank {rank}", "world"]
            self.assertEqual(
                [(c.name, *map(c.arguments.get, ("number", "bytes", "type"))) for c in calls],
                [
                    ("all_reduce", 1, 24, "float32"),
                    ("all_gather_add", 2, 72, "float32"),
                    ("route", 3, 4, "int32"),
                    ("dispatch", 4, 24, "float32"),
                ],
            )
            self.assertEqual(
                [c.arguments["algorithm"] for c in calls], 2 * ["ring"] + 2 * ["direct"]
            )
            self.assertEqual(calls[0].arguments["op"], "max")
        message = {
            "group": "pair",
            "bytes": 24,
            "type": "float32",
            "outcome": "ok",
            "number": 1,
            "tag": 7,
        }
        broadcast, send = tracks["job 1", "rank 2", "pair"]
        self.assertEqual(broadcast.arguments["root"], 2)
        self.assertEqual(send.arguments, message | {"form": "blocking", "peer": 1})
        receive = tracks["job 1", "rank 1", "pair"][1]
        self.assertEqual(receive.arguments, message | {"form": "async", "peer": 2})
        self.assertLess(send.start, receive.end)

    def test_calls_that_overlap_get_tracks_of_their_own(self):
        calls = self.trace(2, "overlap")["job 1", "rank 0", "world"]
        self.assertEqual(names(calls), 3 * ["recv"] + 3 * ["barrier"])
        first, second, third = calls[:3]
        self.assertTrue(first.start < second.start < third.start < first.end < second.end)
        self.assertEqual(len({call.track for call in calls}), 4)

    def test_group_names_stay_text(self):
        self.assertIn(("job 1", "rank 1", ODD_NAME_SHOWN), self.trace(3, "kinds", ODD_NAME))

    def test_a_long_name_is_cut_and_stays_text(self):
        tracks = self.trace(3, "kinds", "x" + 200 * "é")
        self.assertIn(("job 1", "rank 1", "x" + 115 * "é" + r"\xc3..."), tracks)


class Failures(TraceTest):
    def test_a_killed_rank_leaves_its_calls_and_is_marked(self):
        tracks = self.trace(2, "killed")
        self.assertIn('rank 0: killed, in all_reduce #2 on "world"\n', self.summary)
        self.assertEqual(names(tracks["job 1", "rank 0 (killed)"]), ["joined", "killed after this"])
        killed = tracks["job 1", "rank 0 (killed)", "world"]
        survivor = tracks["job 1", "rank 1", "world"]
        self.assertEqual(names(killed), ["barrier", "all_reduce (unfinished)"])
        self.assertEqual(names(survivor), ["barrier", "recv (peer_died)"])
        self.assertGreaterEqual(killed[1].end, survivor[1].end)

    def test_a_running_job_shows_where_it_is_stuck(self):
        variable = f"SHOAL_TRACE={self.traces}"
        job = self.start("run", "-n", 2, "--no-pin", "env", variable, JOB, "stuck")
        stuck = 'rank 1: still running, in recv on "world"'
        self.assert_soon(lambda: stuck in shoal("trace", self.traces).stdout)
        self.assertEqual(
            self.merge()["job 1", "rank 1 (running)", "world"][1].name, "recv (unfinished)"
        )
        job.communicate("\n", timeout=TIMEOUT_SECONDS)
        self.assertEqual(self.merge()["job 1", "rank 1", "world"][1].name, "recv (peer_left)")

    def test_the_oldest_calls_are_dropped_but_never_an_unfinished_one(self):
        tracks = self.trace(1, "many")
        self.assertIn("rank 0: the oldest calls were dropped", self.summary)
        self.assertIn(f"{70001 - 65536} calls dropped", names(tracks["job 1", "rank 0 (killed)"]))
        receive, *barriers = tracks["job 1", "rank 0 (killed)", "world"]
        self.assertEqual(receive.name, "recv (unfinished)")
        numbers = [call.arguments["number"] for call in barriers]
        self.assertTrue(numbers == list(range(70001 - 65535, 70001)))
        self.assertLess(self.file_of(0).stat().st_size, 4.5 * 2**20)

    def test_a_forked_child_has_its_own_job_and_leaves_the_parents_alone(self):
        tracks = self.trace(1, "fork")
        self.assertEqual(names(tracks["job 1", "rank 0 (killed)", "world"]), 2 * ["barrier"])
        self.assertEqual(names(tracks["job 2", "rank 0", "child"]), ["barrier"])

    def test_a_job_runs_on_without_a_folder_that_it_can_write(self):
        job = self.run_job(2, "overlap", SHOAL_TRACE=f"{JOB}/traces")
        self.assertEqual(job.returncode, 0)
        self.assertEqual(job.stderr.count("runs without a trace"), 2)
        self.assertIn("Not a directory", job.stderr)

    def test_a_job_runs_on_when_the_disk_is_full(self):
        script = 'mount -t tmpfs -o size=1m none "$3"; "$1" run -n 2 "$2" overlap; ls "$3"'
        job = self.unshared("--mount", script)
        self.assertEqual((job.stdout, job.stderr.count("No space left on device")), ("", 2))

    def test_a_file_system_that_cannot_reserve_room_gets_the_same_trace(self):
        output = self.folder() / "out.pftrace"
        script = 'mount -t ramfs none "$3"; "$1" run -n 2 --keep-going "$2" killed || true'
        job = self.unshared("--mount", f'{script}; "$1" trace "$3" -o {output}')
        self.assertIn('rank 0: killed, in all_reduce #2 on "world"\nWrote', job.stdout)
        calls = load(output)["job 1", "rank 1", "world"]
        self.assertEqual(names(calls), ["barrier", "recv (peer_died)"])


class Clocks(TraceTest):
    def change_clock(self, rank, change):
        """Makes the rank's file that of another host, whose wall clock is a year behind."""
        path = self.file_of(rank)
        data = bytearray(path.read_bytes())
        started, since_1970, left = struct.unpack_from("<3q", data, TIMES_AT)

        def changed(time):
            return started + round(change(time - started))

        struct.pack_into("<Q", data, CLOCK_AT, rank)
        struct.pack_into(
            "<3q", data, TIMES_AT, changed(started), since_1970 - 3 * 10**16, changed(left)
        )
        for at in range(CALLS_AT + CALL_TIMES_AT, CALLS_AT + 60 * CALL_BYTES, CALL_BYTES):
            times = struct.unpack_from("<2q", data, at)
            if any(times):
                struct.pack_into("<2q", data, at, *map(changed, times))
        path.write_bytes(data)

    def merge_with_other_clocks(self):
        # No constant offset fits these, and no constant rate the second.
        self.change_clock(1, lambda time: 10**15 + 1.05 * time)
        self.change_clock(2, lambda time: 10**12 + time - 0.05 * abs(time - 4e7))
        return self.merge()

    def calls(self, tracks):
        self.assertNotIn("wall clock", self.summary)
        return [tracks["job 1", f"rank {rank}", "world"] for rank in range(3)]

    def assert_collectives_meet(self, tracks):
        collectives = list(zip(*self.calls(tracks), strict=True))
        self.assertEqual(len(collectives), 30)
        for calls in collectives:
            self.assertLessEqual(max(c.start for c in calls), min(c.end for c in calls) + 2)

    def test_collectives_align_clocks_that_differ_and_drift(self):
        self.run_job(3, "collectives", SHOAL_TRANSPORT="tcp")
        self.assert_collectives_meet(self.merge_with_other_clocks())

    def test_messages_alone_align_them_too(self):
        self.run_job(3, "messages")
        ranks = self.calls(self.merge_with_other_clocks())
        for rank in range(3):
            sends, receives = ranks[rank - 1][::2], ranks[rank][1::2]
            self.assertEqual(names(sends + receives), 30 * ["send"] + 30 * ["recv"])
            for send, receive in zip(sends, receives, strict=True):
                self.assertLessEqual(send.start, receive.end + 2)

    def test_ranks_in_different_time_namespaces_are_aligned(self):
        rank = 'exec unshare --time --monotonic $((RANK * 86400)) --fork "$0" collectives'
        self.unshared("--time", f'SHOAL_TRANSPORT=tcp "$1" run -n 3 sh -c \'{rank}\' "$2"')
        self.assert_collectives_meet(self.merge())

    def test_a_host_that_shares_no_call_is_said_to_be_unaligned(self):
        self.run_job(2, "no calls")
        self.change_clock(1, lambda time: time)
        self.assertEqual(self.merge()["job 1", "rank 1"][0].arguments["clock"], "not aligned")
        self.assertIn("rank 1: placed by the wall clock", self.summary)


class Folders(TraceTest):
    def test_jobs_in_one_folder_stay_apart_and_hold_no_secret(self):
        for transport in ("auto", "auto", "tcp", "tcp"):
            variables = ["SHOAL_TOKEN=the same secret", f"SHOAL_TRACE={self.traces}"]
            variables.append(f"SHOAL_TRANSPORT={transport}")
            self.succeed("run", "-n", 2, "--no-pin", "env", *variables, JOB, "overlap")
        tracks = self.merge()
        self.assertEqual(self.summary.count(": 2 ranks, 12 calls\n"), 4)
        self.assertLess(tracks["job 1", "rank 0"][-1].end, tracks["job 2", "rank 0"][0].start)
        for path in self.traces.iterdir():
            self.assertFalse(b"the same secret" in path.read_bytes())

    def test_bad_files_are_named_and_the_rest_is_used(self):
        self.run_job(3, "kinds")
        os.truncate(self.file_of(0), CALLS_AT + 2 * CALL_BYTES + 10)
        with self.file_of(1).open("r+b") as file:
            file.seek(VERSION_AT)
            file.write(struct.pack("<I", 99))
        shutil.copy(self.file_of(2), self.traces / "z.shoaltrace")
        (self.traces / "empty.shoaltrace").touch()
        (self.traces / "other.shoaltrace").write_text(1000 * "something else")
        os.mkfifo(self.traces / "pipe.shoaltrace")
        output = self.folder() / "out.pftrace"
        result = shoal("trace", self.traces, "-o", output)
        self.assertEqual((result.returncode, result.stderr.count("shoal: skipping")), (0, 5))
        for reason in ("format 99", "another file has rank 2", "within its header", "not a trace"):
            self.assertIn(reason, result.stderr)
        self.assertIn("rank 1: no file\n  rank 0: the file is truncated\n", result.stdout)
        tracks = load(output)
        self.assertEqual(
            names(tracks["job 1", "rank 0", "world"]), ["all_reduce", "all_gather_add"]
        )
        self.assertIn("file truncated", names(tracks["job 1", "rank 0"]))
        self.assertIn(("job 1", "rank 1 (no file)"), tracks)

    def test_a_header_with_impossible_times_is_refused(self):
        self.run_job(1, "no calls")
        with self.file_of(0).open("r+b") as file:
            file.seek(TIMES_AT)
            file.write(struct.pack("<q", 2**61))
        result = shoal("trace", self.traces)
        self.assertEqual(result.returncode, 2)
        self.assertIn("its header is damaged", result.stderr)

    def test_bad_arguments_are_refused(self):
        self.traces = self.folder()
        self.assert_refused(f"trace {self.traces}", "holds no trace", "SHOAL_TRACE")
        self.assert_refused(f"trace {self.traces}/none", "No such file")
        self.run_job(1, "no calls")
        self.assert_refused(f"trace {self.traces} -o {self.file_of(0)}", "a rank's file")
        self.assert_refused(f"trace {self.traces} -o {self.traces}/no/file", "cannot write")


class Log(TraceTest):
    def test_debug_prints_one_whole_line_for_each_call(self):
        variables = {"SHOAL_LOG": "debug", "SHOAL_ALGORITHM": "ring", "SHOAL_TRACE": ""}
        lines = self.run_job(3, "kinds", ODD_NAME, **variables).stderr.splitlines()
        self.assertEqual({line.partition(":")[0] for line in lines}, {"shoal info", "shoal debug"})
        calls = [line.removeprefix("shoal debug: ") for line in lines if "debug" in line]
        self.assertEqual(len(calls), 16)
        pair = f'"{ODD_NAME_SHOWN}": rank 0 (2 in the job)'
        for call in (
            '"world": rank 1: all_reduce #1, 6 x float32 (max), 24 bytes, by ring',
            '"world": rank 2: dispatch #4, 24 bytes, by direct',
            f"{pair}: broadcast #1, 6 x float32 (root 0), 24 bytes, by ring",
            f"{pair}: send to rank 1, 6 x float32 (tag 7), 24 bytes",
        ):
            self.assertIn(call, calls)

    def test_info_prints_no_call(self):
        self.assertNotIn("barrier", self.run_job(2, "overlap", SHOAL_LOG="info").stderr)
