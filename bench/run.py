"""Runs the benchmarks and rewrites their figures in docs/performance.md."""

import argparse

import across_hosts
import ascend_cost
import baseline
import choice
import fusions
import inference
import layouts
import one_host
import pytorch
import scale
from page import BUILD
from peers import Peers

BENCHMARKS = {
    "grid": one_host.grid,
    "halves": one_host.halves,
    "more-cores": one_host.more_cores,
    "choice": choice.choice,
    "crowded": one_host.crowded,
    "groups": one_host.groups,
    "scale": scale.growth,
    "tcp": across_hosts.tcp,
    "one-network": across_hosts.one_network,
    "two-networks": across_hosts.two_networks,
    "hierarchy": across_hosts.hierarchy,
    "predictions": across_hosts.predictions,
    "fused-add": fusions.adds,
    "fused-matmul": fusions.products,
    "hccl": ascend_cost.cost,
    "pytorch": pytorch.backends,
    "layouts": layouts.operators,
    "inference": inference.plans,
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
    if arguments.against:
        if set(arguments.names) - set(baseline.BENCHMARKS):
            parser.error(f"--against takes only {' and '.join(baseline.BENCHMARKS)}")
        for name in arguments.names or baseline.BENCHMARKS:
            baseline.compare(name, arguments.against, arguments.rounds)
        return
    peers = Peers(BUILD)
    for name in arguments.names or BENCHMARKS:
        BENCHMARKS[name](peers, arguments.rounds)


if __name__ == "__main__":
    main()
