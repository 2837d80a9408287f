"""The tests need an installed package: a wheel from `./dev test`, or `./dev python`'s."""

import os
import sys
from inspect import signature

import pytest

# A process whose thread pools have started cannot fork.
os.environ["OMP_NUM_THREADS"] = "1"
# Gloo, where a test compares with it, stays on this machine.
os.environ["GLOO_SOCKET_IFNAME"] = "lo"
pytest.register_assert_rewrite("layouts", "ranks", "values")

from ranks import EXAMPLES, command, fork, statuses  # noqa: E402


def pytest_pyfunc_call(pyfuncitem):
    """A backward pass, even a dry run's, fixes the devices that autograd knows. In this process it
    would break the later tests whose children add a device."""
    if not pyfuncitem.get_closest_marker("in_child"):
        return None
    arguments = {name: pyfuncitem.funcargs[name] for name in signature(pyfuncitem.obj).parameters}
    assert statuses([fork(lambda: pyfuncitem.obj(**arguments))]) == [0]
    return True


@pytest.fixture(scope="session")
def first_use(tmp_path_factory):
    """The first job on an empty cache, whose adapter all later tests use."""
    os.environ["SHOAL_CACHE"] = str(tmp_path_factory.mktemp("cache"))
    launcher = os.environ.get("CMAKE_CXX_COMPILER_LAUNCHER", "")
    variables = os.environ | {"CXX": f"{launcher} {os.environ.get('CXX', 'c++')}"}
    program = [sys.executable, EXAMPLES / "all_reduce.py"]
    job = command("shoal", "run", "-n", "2", *program, env=variables, limit=900)
    from shoal import pytorch

    # Once here, and not in every forked rank.
    pytorch._adapter()
    return job
