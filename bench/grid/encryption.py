"""What SHOAL_ENCRYPT=1 costs: the grid over TCP on loopback, with and without it."""

import secrets
from dataclasses import replace

from bench.grid.one_host import GRID, HEAP, shoal
from bench.harness.jobs import COLLECTIVES, SIZES, Cell, measure
from bench.harness.page import machine, publish
from bench.harness.results import Results, size_text, table, time_text

CLEAR, ENCRYPTED = "In clear", "Encrypted"
# More would take over a minute.
MOST_ROUNDS = 9


def cost(rounds: int) -> None:
    rounds = min(rounds, MOST_ROUNDS)
    contenders = [
        replace(
            shoal(HEAP, 2),
            name=name,
            environment={
                "SHOAL_TRANSPORT": "tcp",
                "SHOAL_ENCRYPT": setting,
                "SHOAL_TOKEN": secrets.token_hex(),
            },
        )
        for name, setting in ((CLEAR, "0"), (ENCRYPTED, "1"))
    ]
    results = Results(measure(contenders, 2, GRID, rounds), [CLEAR])
    rows = [
        [collective, *(cell_text(results, (collective, size)) for size in SIZES)]
        for collective in COLLECTIVES
    ]
    mean = 1 / results.mean(ENCRYPTED)
    intro = f"{rounds} rounds on {machine()}. Geometric mean: **{mean:.2f}x** the time."
    publish("encryption", [intro, table(["", *map(size_text, SIZES)], rows)])


def cell_text(results: Results, cell: Cell) -> str:
    slowdown = 1 / results.ratio(cell, ENCRYPTED)
    return f"{slowdown:.2f}x ({time_text(results.time(cell, ENCRYPTED))} µs)"
