"""`shoal.ops.all_reduce_` beside DeepSpeed's shared-memory operator: alone, and in a decoder."""

import subprocess

from bench.harness.jobs import Samples
from bench.harness.page import machine, publish
from bench.harness.results import Results, size_text, table, time_text
from bench.pytorch.report import PYTHON, run_ranks

DEEPSPEED = "0.20.4"
DECODERS = {
    "fused": "`shoal.fused`",
    "shoal": "`shoal.ops`",
    "deepspeed": "DeepSpeed's operator",
    "gloo": "Gloo",
}


def figures(version: str, samples: Samples) -> list[str]:
    *cells, decode = samples
    results = Results(samples, ["deepspeed"])
    compared = [cell for cell in cells if "deepspeed" in samples[cell]]
    rows = [
        [
            f"{cell[0]} {size_text(cell[1])}",
            *(time_text(results.time(cell, name)) for name in ("distributed", "shoal")),
            *(
                [
                    time_text(results.time(cell, "deepspeed")),
                    f"**{results.ratio(cell, 'shoal'):.2f}x**",
                    results.spread(cell, "shoal"),
                ]
                if cell in compared
                else [""] * 3
            ),
        ]
        for cell in cells
    ]
    decoders = [
        [
            title,
            f"{decode[1] / results.time(decode, name):.1f}",
            f"**{results.ratio(decode, name):.2f}x**",
            results.spread(decode, name),
        ]
        for name, title in DECODERS.items()
    ]
    intro = (
        f"{len(samples[decode]['shoal'])} rounds on {machine()}, with PyTorch {version} and "
        f"DeepSpeed {DEEPSPEED}. Over DeepSpeed's operator, the geometric mean of {len(compared)} "
        f"cells is **{results.mean('shoal', compared):.2f}x** and the worst cell "
        f"{min(results.ratio(cell, 'shoal') for cell in compared):.2f}x."
    )
    if compared != cells:
        intro += " Its bfloat16 kernel needs AVX-512BW, which this processor lacks."
    head = [
        "Cell",
        "`dist.all_reduce`, µs",
        "`shoal.ops`, µs",
        "DeepSpeed, µs",
        "Speed",
        "Quartiles",
    ]
    decoding = ["Decoding on", "Tokens a second", "Speed over DeepSpeed's", "Quartiles"]
    return [intro, table(head, rows), table(decoding, decoders)]


def all_reduces(rounds: int) -> None:
    subprocess.run([*PYTHON, "-m", "pip", "install", "-q", f"deepspeed=={DEEPSPEED}"], check=True)
    run = run_ranks("bench.ops.ranks", rounds)
    samples = {(name, size): times for name, size, times in run["cells"]}
    publish("ops", figures(run["version"], samples))
