"""`shoal.parallelize` beside DTensor's `parallelize_module`, and beside sharding by hand."""

from bench.harness.page import machine, publish
from bench.harness.results import Results, table
from bench.pytorch.report import run_ranks


def llama(rounds: int) -> None:
    run = run_ranks("bench.models.ranks", rounds)
    samples = {(title, 0): times for title, times in run["cells"]}
    rivals = [Results(samples, [name]) for name in ("dtensor", "by hand")]
    rows = [
        [
            cell[0],
            *(f"{rivals[0].time(cell, name) * 1e3:,.1f}" for name in times),
            *(
                f"**{each.ratio(cell, 'parallelize'):.2f}x** ({each.spread(cell, 'parallelize')})"
                for each in rivals
            ),
        ]
        for cell, times in samples.items()
    ]
    head = ["", "DTensor, ms", "By hand, ms", "`parallelize`, ms"]
    head += ["Speed over DTensor (quartiles)", "Speed over by hand (quartiles)"]
    intro = f"{rounds} rounds on {machine()}, with PyTorch {run['version']}."
    publish("models", [intro, table(head, rows)])
