"""Runs the benchmarks and rewrites their figures in docs/performance.md."""

import argparse
import os
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))
from bench.arrays import report as arrays
from bench.ascend import report as ascend
from bench.fused import report as fused
from bench.grid import across_hosts, baseline, choice, encryption, one_host, ucx
from bench.harness.page import ROOT
from bench.layouts import report as layouts
from bench.models import report as models
from bench.moe import report as moe
from bench.npu import report as npu
from bench.ops import report as ops
from bench.pytorch import report as pytorch
from bench.quantized import report as quantized
from bench.scale import report as scale

BENCHMARKS = {
    "grid": one_host.grid,
    "halves": one_host.halves,
    "more-cores": one_host.more_cores,
    "choice": choice.choice,
    "crowded": one_host.crowded,
    "groups": one_host.groups,
    "scale": scale.growth,
    "tcp": across_hosts.tcp,
    "ucx": ucx.beside_open_mpi,
    "encryption": encryption.cost,
    "one-network": across_hosts.one_network,
    "two-networks": across_hosts.two_networks,
    "hierarchy": across_hosts.hierarchy,
    "quantized": quantized.beside_plain,
    "predictions": across_hosts.predictions,
    "fused-add": fused.adds,
    "fused-matmul": fused.products,
    "fused-pytorch": fused.beside_pytorch,
    "hccl": ascend.cost,
    "npu": npu.beside_cpu,
    "pytorch": pytorch.backends,
    "ops": ops.all_reduces,
    "moe": moe.one_host,
    "moe-hosts": moe.two_hosts,
    "layouts": layouts.operators,
    "models": models.llama,
    "inference": layouts.plans,
    "arrays": arrays.beside_mpi4py,
}


def main() -> None:
    parser = argparse.ArgumentParser(prog="./dev bench", description=__doc__)
    parser.add_argument("names", nargs="*", help=f"some of {', '.join(BENCHMARKS)} (all)")
    parser.add_argument("--rounds", type=int, default=15, help="samples of each cell (15)")
    parser.add_argument(
        "--against", metavar="COMMIT", help="print grid's and pytorch's speed over that commit's"
    )
    arguments = parser.parse_args()
    if unknown := set(arguments.names) - set(BENCHMARKS):
        parser.error(f"no benchmark is called {unknown.pop()}. Choose from {', '.join(BENCHMARKS)}")
    if arguments.rounds < 2:
        parser.error("a spread takes at least 2 rounds")
    os.chdir(ROOT)  # For `python -m bench...`.
    if arguments.against:
        if set(arguments.names) - set(baseline.BENCHMARKS):
            parser.error(f"--against takes only {' and '.join(baseline.BENCHMARKS)}")
        for name in arguments.names or baseline.BENCHMARKS:
            baseline.compare(name, arguments.against, arguments.rounds)
        return
    for name in arguments.names or BENCHMARKS:
        BENCHMARKS[name](arguments.rounds)


if __name__ == "__main__":
    main()
