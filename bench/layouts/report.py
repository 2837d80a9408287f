"""DistTensor beside PyTorch's DTensor on Gloo and on Shoal, and the time of layout inference."""

import json
import statistics
import subprocess

from bench.harness.page import BUILD, machine, publish
from bench.harness.results import Results, table, time_text
from bench.pytorch.report import run_ranks


def operators(rounds: int) -> None:
    run = run_ranks("bench.layouts.ranks", rounds)
    samples = {(title, 0): times for title, _, times in run["cells"]}
    results = Results(samples, ["shoal"])
    rows = [
        [
            title,
            *(time_text(results.time((title, 0), name)) for name in ("gloo", "shoal", "layouts")),
            f"**{results.ratio((title, 0), 'layouts'):.1f}x**",
            results.spread((title, 0), "layouts"),
            *(f"{received[name]:,}" for name in ("shoal", "layouts")),
        ]
        for title, received, _ in run["cells"]
    ]
    head = ["", "DTensor on Gloo, µs", "DTensor on Shoal, µs", "DistTensor, µs"]
    head += ["Speed over DTensor on Shoal", "Quartiles", "DTensor's bytes", "DistTensor's bytes"]
    intro = f"{rounds} rounds on {machine()}, with PyTorch {run['version']}."
    publish("layouts", [intro, table(head, rows)])


def plans(rounds: int) -> None:
    runs = [subprocess.check_output(BUILD / "bin/layout_inference") for _ in range(rounds)]
    lines = [json.loads(line) for run in runs for line in run.splitlines()]

    def median(op: str, figure: str) -> str:
        times = [line[figure] for line in lines if line["op"] == op]
        return time_text(statistics.median(times) * 1e-9)

    ops = dict.fromkeys(line["op"] for line in lines)
    rows = [[op, median(op, "cached_ns"), median(op, "first_ns")] for op in ops]
    head = ["Operator", "Cached (µs)", "The first time (µs)"]
    publish("inference", [table(head, rows), f"Medians of {rounds} runs on {machine()}."])
