"""A real GPU, and a stand-in that PyTorch takes for one, behind the same few calls."""

import ctypes
import functools
import os
import shlex
import sys
import types
from pathlib import Path

import pytest
import torch
from ranks import ROOT, command, fork, statuses

DRIVER = ROOT / "build/release/stand_in/libcuda.so.1"


class RealGpu:
    device = torch.device("cuda", 0)
    backend = "shoal"

    def __init__(self):
        # In a child, since a process that has started CUDA cannot fork ranks.
        if statuses([fork(lambda: sys.exit(0 if torch.cuda.is_available() else 2))]) != [0]:
            pytest.skip("there is no GPU, or this PyTorch has no CUDA")

    def start(self):
        torch.cuda.set_device(self.device)

    def hold_stream(self, milliseconds):
        torch.cuda._sleep(milliseconds * 2_000_000)


class StandIn:
    backend = "cpu:shoal,standin:shoal"

    def __init__(self, folder):
        from shoal.pytorch import _build as build

        if not DRIVER.exists():
            pytest.skip(f"{DRIVER} is missing: the release preset builds it where it finds CUDA")
        source, compiled = Path(__file__).parent / "stand_in/device.cpp", folder / "device.o"
        self.path = folder / "device.so"
        compiler = shlex.split(os.environ.get("CXX", "c++"))
        launcher = shlex.split(os.environ.get("CMAKE_CXX_COMPILER_LAUNCHER", ""))
        headers = [word for each in build.include_folders() for word in ("-isystem", each)]
        command(*launcher, *compiler, *build.FLAGS, "-O0", *headers, "-c", source, "-o", compiled)
        libraries = [DRIVER, f"-L{build.TORCH / 'lib'}", "-ltorch_cpu", "-lc10"]
        command(*compiler, "-shared", compiled, *libraries, "-o", self.path)

    def start(self):
        # Shoal then finds this driver, since it is loaded already.
        ctypes.CDLL(str(DRIVER))
        library = ctypes.CDLL(str(self.path))
        library.stand_in_start()
        self.hold_stream = library.stand_in_hold_stream
        torch.utils.rename_privateuse1_backend("standin")
        self.device = torch.device("standin", 0)
        module = types.ModuleType("standin")
        vars(module).update(
            is_available=lambda: True,
            is_initialized=lambda: True,
            _is_in_bad_fork=lambda: False,
            manual_seed_all=lambda seed: None,
            device_count=lambda: 1,
            current_device=lambda: 0,
            set_device=lambda device: None,
            synchronize=torch.accelerator.synchronize,
            current_stream=torch.accelerator.current_stream,
            stream=lambda stream: stream,
            Stream=functools.partial(torch.Stream, self.device),
            Event=functools.partial(torch.Event, self.device),
        )
        torch._register_device_module("standin", module)
