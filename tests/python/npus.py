"""Runs tests with the torch_npu stand-in. It changes PyTorch for good, so they run in children."""

import functools
import os
import sys
from importlib import import_module
from pathlib import Path

import pytest
import shoal
import torch
from ranks import command, fork, on_ranks, statuses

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


def on_npus(*sizes):
    """Like `on_ranks`, with "hccl". A rank's device is not its number, nor the default one."""

    def decorate(test):
        @on_ranks(*sizes, backend="hccl", prepare=start_npu)
        @functools.wraps(test)
        def run(**arguments):
            torch.npu.set_device(torch.distributed.get_rank() + 1)
            test(**arguments)

        return run

    return decorate


def python_with(paths, program, **options):
    path = os.pathsep.join([*map(str, paths), os.environ.get("PYTHONPATH", "")])
    return command(sys.executable, "-c", program, env=os.environ | {"PYTHONPATH": path}, **options)
