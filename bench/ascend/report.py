"""What an HCCL call and a stream's synchronisation cost beyond the blocking C++ call."""

import statistics
import subprocess

from bench.harness.page import BUILD, machine, publish
from bench.harness.results import size_text, table, time_text


def rows_of(ranks: str, command: list[str]) -> list[list[str]]:
    samples: dict[int, list[tuple[float, float]]] = {}
    for line in subprocess.check_output(command, text=True).splitlines():
        size, blocking, hccl = line.split()
        samples.setdefault(int(size), []).append((float(blocking), float(hccl)))
    rows = []
    for size_bytes, pairs in samples.items():
        extra = [(second - first) * 1e6 for first, second in pairs]
        low, middle, high = statistics.quantiles(extra, n=4, method="inclusive")
        times = [time_text(statistics.median(each)) for each in zip(*pairs, strict=True)]
        title = f"{ranks}, {size_text(size_bytes)}"
        rows.append([title, *times, f"**{middle:+.2f}**", f"{low:+.2f} to {high:+.2f}"])
    return rows


def cost(rounds: int) -> None:
    program = [str(BUILD / "bin/hccl_cost"), str(rounds)]
    rows = rows_of("Processes", [str(BUILD / "bin/shoal"), "run", "-n", "2", *program])
    rows += rows_of("Threads", [*program, "threads"])
    head = ["Two ranks", "C++, µs", "HCCL, µs", "Extra µs", "Quartiles"]
    publish("hccl", [f"{rounds} rounds on {machine()}.", table(head, rows)])
