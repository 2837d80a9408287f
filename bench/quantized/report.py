"""The quantised all-reduce beside the plain one, on two hosts with a shaped link."""

from bench.harness.cluster import cluster, may_make_hosts
from bench.harness.jobs import measure
from bench.harness.page import BUILD, machine, publish
from bench.harness.results import Results, size_text, table, time_text

CELL = ("all_reduce", 16 << 20)
RATES = (200, 1000)
PLAIN, FORMATS = "none", ("int8", "fp8")
# Each round takes seconds.
MAX_ROUNDS = 7


def compare(rate: int, each: int, rounds: int) -> Results:
    with cluster(2, [rate]) as hosts:
        contenders = [
            hosts.job(
                name,
                [str(BUILD / "bin/quantized_all_reduce"), name],
                each,
                SHOAL_SOCKET_IFNAME="=net0",
                SHOAL_BANDWIDTH=hosts.bandwidth([0]),
            )
            for name in (PLAIN, *FORMATS)
        ]
        return Results(measure(contenders, 2 * each, [CELL], rounds, calls=1), [PLAIN])


def beside_plain(rounds: int) -> None:
    if not may_make_hosts():
        return
    rounds, rows = min(rounds, MAX_ROUNDS), []
    for rate in RATES:
        for each in (1, 2):
            results = compare(rate, each, rounds)
            row = [f"{rate} Mbit/s, 2 hosts of {each}", time_text(results.time(CELL, PLAIN))]
            for name in FORMATS:
                row += [f"**{results.ratio(CELL, name):.2f}x**", results.spread(CELL, name)]
            rows.append(row)
    head = ["", "Plain, µs", *(text for name in FORMATS for text in (name, "Quartiles"))]
    intro = f"{size_text(CELL[1])} of float32. {rounds} rounds on {machine()}."
    publish("quantized", [intro, table(head, rows)])
