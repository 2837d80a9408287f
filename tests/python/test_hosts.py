"""torchrun on two hosts, which network namespaces play."""

import os
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
from ranks import EXAMPLES, ROOT, command


@pytest.mark.usefixtures("first_use")
def test_torchrun_spans_hosts(monkeypatch):
    if os.geteuid() != 0 or not shutil.which("tc"):
        assert "CI" not in os.environ
        pytest.skip("this needs root, ip and tc")
    monkeypatch.syspath_prepend(ROOT)
    monkeypatch.setenv("SHOAL_LOG", "info")
    from bench.harness.cluster import cluster

    with cluster(2, [1000]) as hosts:

        def start(node):
            launcher = [sys.executable, "-m", "torch.distributed.run", "--nnodes=2"]
            place = [f"--node-rank={node}", "--master-addr=10.77.0.1", "--nproc-per-node=1"]
            enter = ["ip", "netns", "exec", hosts.hosts[node]]
            return command(*enter, *launcher, *place, EXAMPLES / "all_reduce.py")

        with ThreadPoolExecutor() as pool:
            jobs = list(pool.map(start, range(2)))
    for rank, job in enumerate(jobs):
        assert job.stdout == f"rank {rank} of 2: [3.0, 3.0, 3.0, 3.0]\n"
        assert f"rank {rank} listens at 10.77.0.{rank + 1}" in job.stderr
