"""`shoal bench`: its output, its checks of results, and its errors."""

import json
import math
import os
import re
import signal
import xml.etree.ElementTree as ElementTree
from typing import Any

from command import SHOAL, TIMEOUT_SECONDS, CommandTest, Terminal, environment, shoal

SVG = "{http://www.w3.org/2000/svg}"
INTEGERS = [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]
FLOATS = ["float16", "bfloat16", "float32", "float64"]
BITWISE = ["bit_and", "bit_or", "bit_xor"]
# Bus bandwidth over algorithm bandwidth at 3 ranks, by the formulas of nccl-tests.
TRAFFIC = {"all_reduce": 4 / 3, "reduce": 1, "broadcast": 1, "send_recv": 1, "barrier": 0} | {
    name: 2 / 3
    for stem in ("all_gather", "reduce_scatter", "all_to_all")
    for name in (stem, stem + "_v", "gather", "scatter")
}


def table(output: str) -> list[list[str]]:
    return [line.split() for line in output.splitlines() if not line.startswith("#")]


class BenchTest(CommandTest):
    def report(self, arguments: str) -> dict[str, Any]:
        report = json.loads(self.succeed("bench", "--json", *arguments.split()))
        self.assertEqual(report["wrong"], 0)
        return report


class Output(BenchTest):
    def test_the_table_has_the_columns_of_nccl_tests(self) -> None:
        output = self.succeed("bench", "reduce_scatter", "-n", 4, "-b", "1K", "-e", "64K", "-f", 64)
        self.assertRegex(output, r"size +count +type +redop( +time +algbw +busbw +#wrong){2}")
        self.assertRegex(output, "Wrong elements +: 0 OK")
        starts = [["1024", "64", "float32", "sum"], ["65536", "4096", "float32", "sum"]]
        self.assertEqual([row[:4] for row in table(output)], starts)
        for row in table(output):
            for time, algorithm, bus, wrong in (map(float, row[4:8]), map(float, row[8:])):
                self.assertAlmostEqual(
                    algorithm, int(row[0]) / time / 1e3, delta=algorithm / 50 + 0.01
                )
                self.assertAlmostEqual(bus, algorithm * 3 / 4, delta=0.011)
                self.assertEqual(wrong, 0)

    def test_sizes_are_read_in_every_spelling(self) -> None:
        spellings = {"0": 0, "12": 12, "12B": 12, "3k": 3072, "4KiB": 4096, "1.5MB": 3 << 19}
        for text, size in spellings.items():
            report = self.report(f"send_recv -n 2 -d uint8 -b {text} -e {text}")
            self.assertEqual([row["bytes"] for row in report["results"]], [size])

    def test_sizes_are_rounded_to_whole_parts_and_not_repeated(self) -> None:
        report = self.report("allgather -n 3 -d double -b 8 -e 128")
        self.assertEqual([row["bytes"] for row in report["results"]], [24, 48, 120])

    def test_the_default_is_at_least_two_ranks(self) -> None:
        one_cpu = {min(os.sched_getaffinity(0))}
        output = self.succeed(
            "bench", "barrier", preexec_fn=lambda: os.sched_setaffinity(0, one_cpu)
        )
        self.assertIn("2 ranks as processes", output)

    def test_under_a_launcher_each_process_is_a_rank(self) -> None:
        output = self.succeed("run", "-n", 3, SHOAL, "bench", "-e", 8, "--json")
        self.assertEqual(json.loads(output)["ranks"], 3)

    def test_a_reader_that_leaves_ends_ranks_that_are_threads(self) -> None:
        job = self.start("bench", "-n", 2, "--threads", "-f", 1.01)
        job.stdout.close()
        self.assertEqual(job.wait(TIMEOUT_SECONDS), -signal.SIGPIPE)

    def test_a_terminal_shows_progress(self) -> None:
        terminal = Terminal("bench", "-n", 2, "-e", 16)
        self.assertEqual(terminal.wait(), 0)
        self.assertIn("[2/2] all_reduce 16 B\r\x1b[K", terminal.screen)

    def test_the_chart_draws_the_measured_figures(self) -> None:
        file = self.folder() / "chart.svg"
        results = self.report(f"-n 2 -b 16 -e 64K -f 16 --plot {file}")["results"]
        chart = ElementTree.parse(file)
        labels = {text.text: text for text in chart.iter(SVG + "text")}
        self.assertLessEqual({"Shoal: all_reduce, float32, sum", "in place", "4 KiB"}, set(labels))
        lines = [
            [tuple(map(float, point.split(","))) for point in line.attrib["points"].split()]
            for line in chart.iter(SVG + "polyline")
        ]
        self.assertEqual([len(line) for line in lines], [4] * 4)
        self.assertEqual(lines[3][2][0], float(labels["4 KiB"].attrib["x"]))

        # Read each time off the chart, as a person would: between the lowest and highest labels.
        micros = {"ns": 1e-3, "µs": 1, "ms": 1e3, "s": 1e6}
        (low, low_y), *_, (high, high_y) = sorted(
            (math.log(float(match[1]) * micros[match[2]]), float(text.attrib["y"]) - 4)
            for label, text in labels.items()
            if (match := re.fullmatch(r"(\d+) (.?s)", label))
        )
        for line, place in zip(lines[:2], ("out_of_place", "in_place"), strict=True):
            for (_, y), row in zip(line, results, strict=True):
                drawn = low + (high - low) * (y - low_y) / (high_y - low_y)
                self.assertAlmostEqual(drawn, math.log(row[place]["time_us"]), delta=0.01)


class Results(BenchTest):
    def test_every_collective_is_right_and_has_its_bus_bandwidth(self) -> None:
        for options in ("", "--threads --buffers shoal"):
            report = self.report(f"all -n 3 -b 12 -e 300K -f 25000 {options}")
            self.assertEqual(report["threads"], options != "")
            self.assertEqual({row["collective"] for row in report["results"]}, set(TRAFFIC))
            for row in report["results"]:
                timing, name = row["out_of_place"], row["collective"]
                self.assertEqual(row["in_place"] is None, name in ("send_recv", "barrier"))
                self.assertAlmostEqual(timing["algbw_gb_s"], row["bytes"] / timing["time_us"] / 1e3)
                self.assertAlmostEqual(timing["busbw_gb_s"], timing["algbw_gb_s"] * TRAFFIC[name])

    def test_every_type_and_operator_is_exact_in_any_order(self) -> None:
        ordered = ["sum", "prod", "min", "max"]
        expected = [(name, op) for name in INTEGERS for op in [*ordered, "avg", *BITWISE]]
        expected += [(name, op) for name in FLOATS for op in [*ordered, "avg"]]
        expected += [("bool", op) for op in ordered + BITWISE]
        for options in ("-n 2", "-n 6 --algorithm ring"):
            results = self.report(f"-d all -o all -b 9K -e 9K {options}")["results"]
            self.assertEqual([(row["type"], row["op"]) for row in results], expected)

    def test_one_rank_is_a_job(self) -> None:
        self.assertEqual(self.report("all -n 1 -b 1K -e 1K")["ranks"], 1)

    def test_a_faulty_library_is_caught(self) -> None:
        def wrong_elements(fault: str, *options: str) -> list[int]:
            env = environment(LD_PRELOAD=os.environ["TEST_FAULTY_LIBRARY"], TEST_FAULT=fault)
            result = shoal("bench", "-n", 3, "-b", "96K", "-e", "96K", *options, env=env)
            self.assertEqual(result.returncode, 1)
            self.assertIn("FAILED", result.stdout)
            self.assertIn("rank 2 got wrong elements", result.stderr)
            return [int(count) for count in table(result.stdout)[0][7::4]]

        self.assertEqual(wrong_elements("flip"), [1, 0])
        self.assertEqual(wrong_elements("flip", "all_to_all_v", "--threads"), [1, 0])
        self.assertGreater(min(wrong_elements("stale")), 24000)


class BadInput(CommandTest):
    def test_bad_names_are_refused_with_the_valid_ones(self) -> None:
        self.assert_refused("bench all_reduse", '"all_reduse"', "all_to_all_v, send_recv")
        self.assert_refused("bench -d float8", '"float8"', "bfloat16")
        self.assert_refused("bench -o mean", '"mean"', "avg")
        self.assert_refused("bench -o bit_xor", "float32 has no operator bit_xor")
        self.assert_refused("bench -n 4 --algorithm tree", '"tree"', "nhr")
        self.assert_refused("bench --buffers stack", '"stack"', "heap")
        self.assert_refused("bench -n 4", "SHOAL_LOG", env=environment(SHOAL_LOG="loud"))

    def test_bad_numbers_are_refused(self) -> None:
        for size in ("-1", "big", "K", "12Q", "1.5", "nan", "inf", "1e30", "99999999T"):
            self.assert_refused(f"bench -e {size}", f'-e: "{size}"')
        for factor in ("1", "0", "-2", "nan", "inf", "1.00001"):
            self.assert_refused(f"bench -f {factor}", "-f:")
        self.assert_refused("bench -n 0", "-n:")
        self.assert_refused("bench -b 2M -e 1M", "larger than the last")
        self.assert_refused("bench -e 500T", "this machine has")

    def test_impossible_charts_are_refused(self) -> None:
        folder = self.folder()
        self.assert_refused("bench --plot chart.png", ".svg", cwd=folder)
        self.assert_refused("bench --plot missing/chart.svg", "No such file", cwd=folder)
        self.assert_refused("bench barrier --plot chart.svg", "no bytes", cwd=folder)
        self.assert_refused("bench -d all -o all --plot chart.svg", "at most", cwd=folder)
        self.assertEqual(list(folder.iterdir()), [])


class OnGpu(BenchTest):
    def test_every_collective_is_checked_on_the_stand_in_driver(self) -> None:
        folder = os.environ["TEST_STAND_IN"]
        if not os.path.exists(f"{folder}/libcuda.so.1"):
            self.skipTest("the build has no CUDA")
        for ranks in ("-n 3", "-n 2 --threads"):
            arguments = f"bench all --device cuda --json -b 5K -e 5K {ranks}".split()
            report = json.loads(self.succeed(*arguments, env=environment(LD_LIBRARY_PATH=folder)))
            self.assertEqual((report["device"], report["wrong"]), ("cuda", 0))
            self.assertEqual({row["collective"] for row in report["results"]}, set(TRAFFIC))

    def test_a_missing_gpu_and_a_bad_device_are_named(self) -> None:
        self.assert_refused("bench --device gpu", '"gpu" is not a valid device', "cpu, cuda")
        self.assert_refused("bench --device cuda --buffers shoal", "--device cpu")
        result = shoal("bench", "--device", "cuda", env=environment(CUDA_VISIBLE_DEVICES=""))
        self.assertNotEqual(result.returncode, 0)
        self.assertRegex(result.stderr, r"\Ashoal.*cannot .*(GPU|driver).*\n\Z")
