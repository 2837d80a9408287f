"""The torch_npu stand-in's device beside the CPU: single operators, all-reduce and training."""

from bench.harness.page import machine, publish
from bench.harness.results import Results, size_text, table, time_text
from bench.pytorch.report import run_ranks


def beside_cpu(rounds: int) -> None:
    run = run_ranks("bench.npu.ranks", rounds, "--npu")
    results = Results({(name, size): times for name, size, times in run["cells"]}, ["cpu"])
    extra, operators, whole = [], [], []
    for cell in results.samples:
        name, size = cell
        cpu, npu = (results.time(cell, device) for device in ("cpu", "npu"))
        if size == 0:
            extra.append(npu - cpu)
            operators.append([f"`{name}`", time_text(cpu), time_text(npu), time_text(npu - cpu)])
        else:
            title = f"{name} {size_text(size)}" if name == "all_reduce" else name
            speed = [f"**{cpu / npu:.2f}x**", results.spread(cell, "npu")]
            whole.append([title, time_text(cpu), time_text(npu), *speed])
    intro = (
        f"{rounds} rounds on {machine()}, with PyTorch {run['version']}. An operator takes at most "
        f"**{time_text(max(extra))} µs** more than on the CPU."
    )
    publish(
        "npu",
        [
            intro,
            table(["", "CPU, µs", "npu, µs", "Speed", "Quartiles"], whole),
            table(["Operator", "CPU, µs", "npu, µs", "More, µs"], operators),
        ],
    )
