"""Runs PyTorch's own `distributed_test` suite on Shoal and on Gloo, and compares the outcomes.

PyTorch's driver runs nothing for a backend that it does not know, and starts new interpreters for
each test. This one lifts the gates on the backend's name, and forks.
"""

import argparse
import importlib.metadata
import importlib.util
import json
import os
import re
import subprocess
import sys
import tempfile
import time
import types
import unittest
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from pathlib import Path

from ranks import fork, statuses

SUITE = "torch.testing._internal.distributed.distributed_test"
SKIPPED = 77
# What prevents a test, by the start of its name, and the first version of PyTorch that mends it.
KNOWN_FAILURES = {
    "test_ddp_logging_data_cpu": ('PyTorch calls every plug-in\'s group "custom".', None),
    "test_monitored_barrier": ("dist.monitored_barrier refuses all but Gloo.", (2, 14)),
}


def load_suite(backend):
    from torch.testing._internal.common_distributed import DistTestCases

    # Once here, and not in every rank that profiles or optimises.
    for name in ("torch._dynamo", "torch._inductor.config"):
        importlib.import_module(name)
    source = Path(importlib.util.find_spec(SUITE).origin).read_text()
    if backend == "shoal":
        from shoal import pytorch

        pytorch._adapter()
        for feature in ("ddp", "subgroup", "plugin", "gpu", "cuda"):
            DistTestCases.backend_feature[feature].add(backend)
        # Every test that is for Gloo, and the all-to-all tests that are for MPI, is now for Shoal.
        source = re.sub(r'BACKEND ([!=]=) "gloo"', r'BACKEND \1 "shoal"', source)
        source = re.sub(r'BACKEND != "mpi",(\s+"Only MPI supports)', r"False,\1", source)
        source = source.replace('is_available({"gloo"})', 'is_available({"shoal"})')
        # So are the checks of the profiler's events.
        source = source.replace("\n    dist.Backend.GLOO,\n", '\n    "shoal",\n')
    module = sys.modules[SUITE] = types.ModuleType(SUITE)
    path = Path(os.environ["TEMP_DIR"]) / "distributed_test.py"
    path.write_text(source)
    module.__file__ = str(path)
    exec(compile(source, path, "exec"), vars(module))
    return module


def run_rank(suite, case_type, name, rank, folder):
    import torch.distributed as dist
    from torch.testing._internal.common_distributed import TEST_SKIPS

    log = os.open(folder / f"rank{rank}.log", os.O_WRONLY | os.O_CREAT)
    os.dup2(log, 1)
    os.dup2(log, 2)
    case = case_type(name)
    case.rank, case.file_name = rank, str(folder / "store")
    timeout = timedelta(seconds=suite.CUSTOM_PG_TIMEOUT.get(name, suite.default_pg_timeout))
    dist.init_process_group(suite.BACKEND, case.init_method, timeout, int(case.world_size), rank)
    case._barrier(timeout=60)
    try:
        getattr(case, name)()
    except unittest.SkipTest:
        sys.exit(SKIPPED)
    except SystemExit as request:
        is_skip = request.code in {skip.exit_code for skip in TEST_SKIPS.values()}
        sys.exit(SKIPPED if is_skip else request.code)
    case._barrier(timeout=60)
    dist.destroy_process_group()


def run_test(suite, case_type, name):
    if getattr(getattr(case_type, name), "__unittest_skip__", False):
        return "skipped", ""
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        os.environ["TEMP_DIR"] = temporary
        for part in ("barrier", "test_dir", "init_dir"):
            (folder / part).mkdir()
        ranks = range(int(os.environ["WORLD_SIZE"]))
        pids = [fork(lambda r=rank: run_rank(suite, case_type, name, r, folder)) for rank in ranks]
        found = set(statuses(pids, limit=120))
        if found <= {0, SKIPPED}:
            return "skipped" if SKIPPED in found else "passed", ""
        return "failed", "\n".join(log.read_text()[-1500:] for log in sorted(folder.glob("*.log")))


def run_backend(backend, pattern, report):
    suite = load_suite(backend)
    # The suite's barrier polls files ten times a second, which would be most of the run.
    suite.time = types.SimpleNamespace(**vars(time))
    suite.time.sleep = lambda seconds: time.sleep(0.005 if seconds == 0.1 else seconds)

    class Case(suite.TestDistBackend, suite.DistributedTest._DistTestBase):
        def __init__(self, name):
            # The base class would turn the test into a wait for processes of its own.
            super(suite.MultiProcessTestCase, self).__init__(name)

    names = [name for name in dir(Case) if name.startswith("test_") and re.search(pattern, name)]
    outcomes = {}
    for name in names:
        outcomes[name] = run_test(suite, Case, name)
        if outcomes[name][0] == "failed":
            print(f"{backend}: {name} failed", flush=True)
    Path(report).write_text(json.dumps(outcomes))


def outcomes_of(backend, arguments):
    with tempfile.TemporaryDirectory() as folder:
        variables = {"BACKEND": backend, "WORLD_SIZE": str(arguments.ranks), "TEMP_DIR": folder}
        variables |= {
            "OMP_NUM_THREADS": "1",
            "GLOO_SOCKET_IFNAME": "lo",
            "CUDA_VISIBLE_DEVICES": "",
        }
        report = Path(folder) / "report.json"
        command = [sys.executable, __file__, "-k", arguments.k, "--report", report]
        subprocess.run(command, env=os.environ | variables, check=True)
        return json.loads(report.read_text())


def known_failure_of(name):
    release = tuple(map(int, importlib.metadata.version("torch").split(".")[:2]))
    for start, (excuse, mended) in KNOWN_FAILURES.items():
        if name.startswith(start) and (mended is None or release < mended):
            return excuse
    return None


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("-k", default="", metavar="REGEX", help="only the tests that match")
    parser.add_argument("--ranks", type=int, default=3)
    parser.add_argument("--report", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.report:
        return run_backend(os.environ["BACKEND"], arguments.k, arguments.report)

    with ThreadPoolExecutor() as pool:
        shoal, gloo = pool.map(lambda name: outcomes_of(name, arguments), ("shoal", "gloo"))
    faults = 0
    for name, (outcome, log) in shoal.items():
        if outcome not in ("passed", gloo[name][0]):
            excuse = known_failure_of(name)
            faults += excuse is None
            print(f"{name}: Gloo {gloo[name][0]}, Shoal {outcome}. {excuse or log}")
    for backend, outcomes in (("Gloo", gloo), ("Shoal", shoal)):
        counts = Counter(outcome for outcome, _ in outcomes.values())
        words = (f"{counts[outcome]} {outcome}" for outcome in ("passed", "failed", "skipped"))
        print(f"{backend}: {', '.join(words)}")
    return 1 if faults or not counts["passed"] else 0


if __name__ == "__main__":
    sys.exit(main())
