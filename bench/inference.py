"""The time that C++ takes to infer an operator's layouts."""

import json
import statistics
import subprocess

from page import BUILD, machine, publish
from peers import Peers
from results import table, time_text


def plans(_: Peers, rounds: int) -> None:
    runs = [subprocess.check_output(BUILD / "bin/layout_inference") for _ in range(rounds)]
    lines = [json.loads(line) for run in runs for line in run.splitlines()]

    def median(op: str, figure: str) -> str:
        times = [line[figure] for line in lines if line["op"] == op]
        return time_text(statistics.median(times) * 1e-9)

    ops = dict.fromkeys(line["op"] for line in lines)
    rows = [[op, median(op, "cached_ns"), median(op, "first_ns")] for op in ops]
    head = ["Operator", "Cached (µs)", "The first time (µs)"]
    publish("inference", [table(head, rows), f"Medians of {rounds} runs on {machine()}."])
