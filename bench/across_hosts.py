"""Shoal between hosts: on shaped links against their limit, and on plain TCP against Open MPI."""

import json
import os
import subprocess
import sys
from collections.abc import Sequence
from dataclasses import replace

from cluster import Cluster, cluster
from jobs import COLLECTIVES, SIZES, Cell, Contender, measure
from one_host import GRID, HEAP, shoal
from page import BUILD, machine, publish
from peers import Peers
from results import Results, size_text, table

# A shaped link is steady, and each sample takes seconds.
ROUNDS = 2
LARGE = 8 << 20


def may_make_hosts() -> bool:
    if os.geteuid() != 0:
        print("Skipping the shaped links: only root can make namespaces.", file=sys.stderr)
    return os.geteuid() == 0


def times(ours: Sequence[Contender], hosts: Cluster, cell: Cell) -> dict[str, float]:
    results = Results(measure(ours, len(hosts.hosts), [cell], ROUNDS, calls=1), [])
    return {each.name: results.time(cell, each.name) for each in ours}


def predicted(hosts: Cluster, cell: Cell) -> float:
    ranks = len(hosts.hosts)
    arguments = f"explain {cell[0]} --ranks {ranks} --hosts {ranks} --bytes {cell[1]} --json"
    environment = os.environ | {"SHOAL_BANDWIDTH": hosts.bandwidth(range(len(hosts.rates)))}
    output = subprocess.check_output([BUILD / "bin/shoal", *arguments.split()], env=environment)
    explanation = json.loads(output)
    chosen = (e for e in explanation["candidates"] if e["algorithm"] == explanation["choice"])
    return float(next(chosen)["seconds"])


def two_networks(_peers: Peers, _rounds: int) -> None:
    if not may_make_hosts():
        return
    rows = []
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
        rows.append([label, *(f"{each:.0f}" for each in reached), share, f"{model:.2f}"])
    head = ["Mbit/s", "Mesh on the first", "NHR on the second", "Both, as chosen", "Of the sum"]
    publish("two-networks", [f"On {machine()}.", table([*head, "Predicted / measured"], rows)])


def one_network(_peers: Peers, _rounds: int) -> None:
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
                ratios = (chosen / min(seconds.values()), predicted(hosts, cell) / chosen)
                label = f"{size} hosts, {size_text(cell[1])}"
                rows.append([label, f"**{bound / chosen:.0%}**", *(f"{e:.2f}" for e in ratios)])
    head = ["", "Of the bound", "Chosen / best forced", "Predicted / measured"]
    publish("one-network", [f"At {rate} Mbit/s, on {machine()}.", table(head, rows)])


def tcp(peers: Peers, rounds: int) -> None:
    rivals = peers.on_tcp(2)
    if not rivals:
        return
    ours = replace(shoal(HEAP, 2), environment={"SHOAL_TRANSPORT": "tcp"})
    results = Results(measure([*rivals, ours], 2, GRID, rounds), [each.name for each in rivals])
    rows = [
        [collective, *(f"{results.ratio((collective, size), HEAP):.2f}x" for size in SIZES)]
        for collective in COLLECTIVES
    ]
    intro = f"{rounds} rounds on {machine()}. Geometric mean: **{results.mean(HEAP):.2f}x**."
    publish("tcp", [intro, table(["", *map(size_text, SIZES)], rows)])
