"""`shoal.moe`'s dispatch and combine beside PyTorch's recipes: on one host, and between two."""

import json
import os
import subprocess
import tempfile
from collections.abc import Sequence
from pathlib import Path

from bench.harness.cluster import cluster, may_make_hosts
from bench.harness.jobs import Samples
from bench.harness.page import machine, publish
from bench.harness.results import Results, table, time_text
from bench.pytorch.report import PYTHON

WAYS = {
    "shoal": "`shoal.moe`",
    "usual": "The usual recipe",
    "kept": "The same, with kept buffers",
    "gloo": "The same, with kept buffers, on Gloo",
    "gather": "All-gather and reduce-scatter",
    "copy": "A plain copy",
}
# Runs its arguments in the environment that `./dev python` sets up.
IN_ENVIRONMENT = [*PYTHON, "-c", "import os, sys; os.execvp(sys.argv[1], sys.argv[1:])"]


def program(ways: Sequence[str], rounds: int) -> list[str]:
    return ["python", "-m", "bench.moe.ranks", ",".join(ways), str(rounds)]


def run(command: Sequence[str], settings: dict[str, str]) -> tuple[str, Samples]:
    """Returns PyTorch's version too."""
    with tempfile.TemporaryDirectory() as folder:
        report = Path(folder) / "report.json"
        variables = os.environ | {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"} | settings
        subprocess.run([*IN_ENVIRONMENT, *command, report], env=variables, check=True)
        written = json.loads(report.read_text())
    return written["version"], {("moe", tokens): times for tokens, times in written["cells"]}


def figures(title: str, samples: Samples) -> str:
    """Each way's time, and for the others how many times Shoal's that is."""

    def entry(name: str, cell: tuple[str, int]) -> str:
        results = Results(samples, [name])
        time, ratio = time_text(results.time(cell, name)), f"{results.ratio(cell, 'shoal'):.2f}x"
        return (
            time if name == "shoal" else f"{time} ({f'**{ratio}**' if name == 'usual' else ratio})"
        )

    names = next(iter(samples.values()))
    rows = [[WAYS[name], *(entry(name, cell) for cell in samples)] for name in names]
    spreads = [Results(samples, ["usual"]).spread(cell, "shoal") for cell in samples]
    rounds = [str(len(times["shoal"])) for times in samples.values()]
    head = [f"{title}, µs", *(f"{tokens:,} tokens" for _, tokens in samples)]
    return table(head, [*rows, ["Quartiles of the bold ratio", *spreads], ["Rounds", *rounds]])


def one_host(rounds: int) -> None:
    tables = []
    for ranks, its_rounds in ((2, rounds), (8, min(rounds, 5))):
        launcher = ["python", "-m", "shoal", "run", "-n", str(ranks)]
        version, samples = run([*launcher, *program(list(WAYS), its_rounds)], {})
        tables.append(figures(f"{ranks} ranks", samples))
    publish("moe", [f"On {machine()}, with PyTorch {version}.", *tables])


def two_hosts(rounds: int) -> None:
    if not may_make_hosts():
        return
    rate = 1000
    with cluster(2, [rate]) as hosts:
        job = hosts.job(
            "moe",
            program(["shoal", "usual", "kept", "gloo", "gather"], min(rounds, 9)),
            each=2,
            GLOO_SOCKET_IFNAME="net0",
            SHOAL_SOCKET_IFNAME="=net0",
            SHOAL_BANDWIDTH=hosts.bandwidth([0]),
        )
        version, samples = run(job.command, job.environment)
    intro = f"At {rate} Mbit/s, on {machine()}, with PyTorch {version}."
    publish("moe-hosts", [intro, figures("2 hosts of 2 ranks", samples)])
