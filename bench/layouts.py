"""DistTensor beside PyTorch's DTensor, which runs on Gloo and on Shoal."""

from page import machine, publish
from peers import Peers
from pytorch import run_ranks
from results import Results, table, time_text


def operators(_peers: Peers, rounds: int) -> None:
    run = run_ranks("layouts_ranks.py", rounds)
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
