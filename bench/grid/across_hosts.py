"""Shoal between hosts: on shaped links against their limit, and on plain TCP against Open MPI."""

import json
import os
import subprocess
from collections.abc import Sequence
from dataclasses import replace

from bench.grid.one_host import GRID, HEAP, ratios, shoal
from bench.harness import chart, mpis
from bench.harness.cluster import Cluster, cluster, may_make_hosts
from bench.harness.jobs import Cell, Contender, measure
from bench.harness.page import BUILD, PAGE, ROOT, machine, publish
from bench.harness.results import Results, size_text, table, time_text

# Each sample takes seconds. With this many, the median outlasts a stall of the machine.
ROUNDS = 5
LARGE = 8 << 20


def times(ours: Sequence[Contender], hosts: Cluster, cell: Cell) -> dict[str, float]:
    results = Results(measure(ours, len(hosts.hosts), [cell], ROUNDS, calls=1), [])
    return {each.name: results.time(cell, each.name) for each in ours}


def explain(cell: Cell, ranks: int, hosts: int, bandwidth: str) -> tuple[str, float]:
    """The chosen algorithm and its predicted time."""
    arguments = f"explain {cell[0]} --ranks {ranks} --hosts {hosts} --bytes {cell[1]} --json"
    environment = os.environ | {"SHOAL_BANDWIDTH": bandwidth}
    output = subprocess.check_output([BUILD / "bin/shoal", *arguments.split()], env=environment)
    explanation = json.loads(output)
    seconds = {each["algorithm"]: each["seconds"] for each in explanation["candidates"]}
    return explanation["choice"], seconds[explanation["choice"]]


def predicted(hosts: Cluster, cell: Cell) -> float:
    size = len(hosts.hosts)
    return explain(cell, size, size, hosts.bandwidth(range(len(hosts.rates))))[1]


def predictions(_rounds: int) -> None:
    sizes = (64 << 10, 64 << 20)
    rows = []
    for ranks in (64, 256, 1024, 4096):
        choices = (explain(("all_reduce", size), ranks, ranks // 8, "net=25Gbit") for size in sizes)
        rows.append([f"{ranks:,}", *(f"{time_text(time)} µs, {name}" for name, time in choices)])
    publish("predictions", [table(["Ranks", *map(size_text, sizes)], rows)])


def hierarchy(rounds: int) -> None:
    if not may_make_hosts():
        return
    rate, cells = 1000, [("all_reduce", 64 << 10), ("all_reduce", 16 << 20)]
    find_python = [str(ROOT / "dev"), "python", "-c", "import sys; print(sys.executable)"]
    gloo = [subprocess.check_output(find_python, text=True).strip(), "-m", "bench.grid.gloo"]
    with cluster(2, [rate]) as hosts:
        rivals = [
            hosts.job("Gloo", gloo, 2, GLOO_SOCKET_IFNAME="net0"),
            *mpis.on_two_hosts(*hosts.hosts),
        ]
        samples = measure([*rivals, hosts.shoal(HEAP, [0], each=2)], 4, cells, rounds)
    results = Results(samples, [each.name for each in rivals])
    names = [*results.rivals, HEAP]
    rows = [
        [
            size_text(cell[1]),
            *(time_text(results.time(cell, name)) for name in names),
            f"**{results.ratio(cell, HEAP):.2f}x**",
        ]
        for cell in cells
    ]
    intro = f"In µs, at {rate} Mbit/s. {rounds} rounds on {machine()}."
    publish("hierarchy", [intro, table(["", *names, "Over the better"], rows)])


def two_networks(_rounds: int) -> None:
    if not may_make_hosts():
        return
    rows, bars = [], {}
    for rates in ((100, 100), (150, 50)):
        with cluster(4, rates) as hosts:
            ours = [
                hosts.shoal("mesh", [0], "mesh"),
                hosts.shoal("nhr", [1], "nhr"),
                hosts.shoal("both", [0, 1]),
            ]
            seconds = times(ours, hosts, ("all_gather", LARGE))
            model = predicted(hosts, ("all_gather", LARGE)) / seconds["both"]
        reached = [LARGE * 3 / 4 * 8e-6 / each for each in seconds.values()]
        share = f"**{reached[-1] / sum(rates):.0%}**"
        label = f"{rates[0]} + {rates[1]}"
        bars[f"Networks of {label} Mbit/s"] = (sum(rates), reached)
        rows.append([label, *(f"{each:.0f}" for each in reached), share, f"{model:.2f}"])
    head = ["Mbit/s", "Mesh on the first", "NHR on the second", "Both, as chosen", "Of the sum"]
    chart.draw_rates(PAGE.parent / "networks.svg", bars, head[1:4])
    publish("two-networks", [f"On {machine()}.", table([*head, "Predicted / measured"], rows)])


def one_network(_rounds: int) -> None:
    if not may_make_hosts():
        return
    rate, rows = 200, []
    for size in (3, 4, 6):
        with cluster(size, [rate]) as hosts:
            ours = [hosts.shoal(name, [0], name) for name in ("", "mesh", "ring", "rhd", "nhr")]
            for cell in (("all_reduce", 1 << 20), ("all_reduce", LARGE)):
                seconds = times(ours, hosts, cell)
                chosen = seconds.pop("")
                bound = 2 * (size - 1) / size * cell[1] * 8e-6 / rate
                shares = (chosen / min(seconds.values()), predicted(hosts, cell) / chosen)
                label = f"{size} hosts, {size_text(cell[1])}"
                rows.append([label, f"**{bound / chosen:.0%}**", *(f"{e:.2f}" for e in shares)])
    head = ["", "Of the bound", "Chosen / best forced", "Predicted / measured"]
    publish("one-network", [f"At {rate} Mbit/s, on {machine()}.", table(head, rows)])


def tcp(rounds: int) -> None:
    rivals = mpis.on_tcp(2)
    if not rivals:
        return
    ours = replace(shoal(HEAP, 2), environment={"SHOAL_TRANSPORT": "tcp"})
    results = Results(measure([*rivals, ours], 2, GRID, rounds), [each.name for each in rivals])
    intro = f"{rounds} rounds on {machine()}. Geometric mean: **{results.mean(HEAP):.2f}x**."
    publish("tcp", [intro, ratios(results)])
