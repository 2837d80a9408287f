"""Runs tests with the torch_npu stand-in. It changes PyTorch for good, so they run in children."""

import functools
import sys
from importlib import import_module
from pathlib import Path

import pytest
import shoal
from ranks import fork, statuses

FOLDER = Path(shoal.__file__).parent / "npu"


def start_npu():
    sys.path.insert(0, str(FOLDER))
    return import_module("torch_npu")


def with_npu(test):
    @pytest.mark.usefixtures("first_use")
    @functools.wraps(test)
    def run(**arguments):
        assert statuses([fork(lambda: (start_npu(), test(**arguments)))]) == [0]

    return run
