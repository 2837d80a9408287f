"""Time and memory at ten times the message size, the groups and the ranks."""

import json
import statistics
import subprocess
from dataclasses import dataclass

from bench.harness.page import BUILD, machine, publish
from bench.harness.results import table, time_text


@dataclass(frozen=True)
class Step:
    """Two runs of scale.cpp, to be compared."""

    what: str
    few: int
    many: int
    unit: str

    def work(self, stage: str) -> float:
        """How many times as much the larger run has to do."""
        each, others = self.many / self.few, (self.many - 1) / (self.few - 1)
        if self.what != "ranks" or stage == "start":
            return each
        return each * others if stage.startswith("all_to_all") else others


STEPS = (
    Step("size", 64, 640, "MiB, 2 ranks"),
    Step("groups", 100, 1000, "groups of 2"),
    Step("groups", 1000, 10000, "groups of 2"),
    Step("ranks", 8, 80, "ranks"),
)


def rows_of(step: Step, rounds: int) -> list[list[str]]:
    lines: dict[tuple[str, int], list[dict[str, float]]] = {}
    for number in (step.few, step.many) * rounds:
        output = subprocess.check_output([BUILD / "bin/scale", step.what, str(number)])
        for line in map(json.loads, output.splitlines()):
            lines.setdefault((line["stage"], number), []).append(line)

    def medians(stage: str, figure: str) -> list[float]:
        runs = lines[stage, step.few], lines[stage, step.many]
        return [statistics.median(line[figure] for line in run) for run in runs]

    rows = []
    for stage in dict.fromkeys(stage for stage, _ in lines):
        seconds, held = medians(stage, "seconds"), medians(stage, "bytes")
        rows.append(
            [
                f"{step.few:,} to {step.many:,} {step.unit}: {stage}",
                f"{step.work(stage):.0f}x",
                f"**{seconds[1] / seconds[0]:.1f}x**",
                f"**{held[1] / held[0]:.1f}x**",
                " to ".join(map(time_text, seconds)),
                " to ".join(f"{each / 2**20:.1f}" for each in held),
            ]
        )
    return rows


def growth(rounds: int) -> None:
    rows = [row for step in STEPS for row in rows_of(step, rounds)]
    head = ["", "Work", "Time", "Memory", "µs", "MiB"]
    publish("scale", [table(head, rows), f"Medians of {rounds} runs on {machine()}."])
