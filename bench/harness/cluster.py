"""Simulates hosts with network namespaces, on bridges of their own, with rate-limited links."""

import os
import shlex
import subprocess
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import count

from bench.harness.jobs import Contender
from bench.harness.page import BUILD

PORTS = count(20000, 2)


def may_make_hosts() -> bool:
    if os.geteuid() != 0:
        print("Skipping the shaped links: only root can make namespaces.", file=sys.stderr)
    return os.geteuid() == 0


def run(*commands: str) -> None:
    for command in commands:
        subprocess.run(command.split(), check=True)


@dataclass(frozen=True)
class Cluster:
    """Each host has one interface on each network. Rates are in Mbit/s."""

    hosts: Sequence[str]
    rates: Sequence[int]

    def bandwidth(self, networks: Sequence[int]) -> str:
        return ",".join(f"net{each}={self.rates[each]}Mbit" for each in networks)

    def job(self, name: str, program: Sequence[str], each: int, **settings: str) -> Contender:
        """Starts `each` ranks in every host, as torchrun would."""
        starts = (
            f'RANK={rank} ip netns exec {self.hosts[rank // each]} {shlex.join(program)} "$0" &'
            for rank in range(each * len(self.hosts))
        )
        environment = {
            "WORLD_SIZE": str(each * len(self.hosts)),
            "MASTER_ADDR": "10.77.0.1",
            "MASTER_PORT": str(next(PORTS)),
        }
        return Contender(name, ["sh", "-c", " ".join([*starts, "wait"])], environment | settings)

    def shoal(
        self, name: str, networks: Sequence[int], algorithm: str = "", each: int = 1
    ) -> Contender:
        return self.job(
            name,
            [str(BUILD / "bin/grid_shoal")],
            each,
            SHOAL_SOCKET_IFNAME="=" + ",".join(f"net{network}" for network in networks),
            SHOAL_BANDWIDTH=self.bandwidth(networks),
            SHOAL_ALGORITHM=algorithm,
        )


@contextmanager
def cluster(size: int, rates: Sequence[int], burst_kib: int = 32) -> Iterator[Cluster]:
    """Nothing connects it to this machine's own network."""
    switch = f"shoal{os.getpid()}"
    hosts = [f"{switch}-{host}" for host in range(size)]
    try:
        run(*(f"ip netns add {each}" for each in (switch, *hosts)))
        run(*(f"ip -n {host} link set lo up" for host in hosts))
        for network, rate in enumerate(rates):
            run(f"ip -n {switch} link add switch{network} up type bridge")
            shaper = f"root tbf rate {rate}mbit burst {burst_kib}kb latency 50ms"
            # tbf cuts a packet larger than its burst into frames, and times each. With six hosts on
            # two cores, even plain sockets then fall short of the rate.
            packet = min(burst_kib // 2, 64) << 10
            for number, host in enumerate(hosts):
                port, own = f"port{network}-{number}", f"net{network}"
                run(
                    f"ip -n {switch} link add {port} type veth peer name {own} netns {host}",
                    f"ip -n {switch} link set {port} up master switch{network}",
                    f"ip -n {host} address add 10.77.{network}.{number + 1}/24 dev {own}",
                    f"ip -n {host} link set {own} up gso_max_size {packet}",
                    f"tc -n {host} qdisc add dev {own} {shaper}",
                    f"tc -n {switch} qdisc add dev {port} {shaper}",
                )
        yield Cluster(hosts, rates)
    finally:
        for each in (switch, *hosts):
            subprocess.run(["ip", "netns", "delete", each], check=False)
