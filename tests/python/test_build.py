"""The adapter is compiled once. But for the first, these tests use a stand-in for the compiler."""

import os
import re
import shutil
import signal
import sys
from pathlib import Path

import pytest
import torch
from ranks import command, eventually, fork, statuses
from shoal.pytorch import _build as build

COMPILER = """#!/bin/sh
# Notes each step, and writes half of its output before it waits for the go-ahead.
echo "$1" >> "$SHOAL_CACHE/steps"
echo half > "$3"
while [ ! -e "$SHOAL_CACHE/go" ]; do sleep 0.01; done
echo whole > "$3"
"""


@pytest.fixture
def cache(tmp_path, monkeypatch):
    (compiler := tmp_path / "compiler").write_text(COMPILER)
    compiler.chmod(0o755)
    monkeypatch.setenv("CXX", str(compiler))
    monkeypatch.setenv("SHOAL_CACHE", str(tmp_path))
    monkeypatch.setattr(build, "ENVIRONMENT_CACHE", tmp_path / "environment")
    monkeypatch.setattr(build, "BUILT_IN", tmp_path / "built-in")
    return tmp_path


def steps(cache):
    return (cache / "steps").read_text().split() if (cache / "steps").exists() else []


def expect_whole():
    assert build.ahead_of_time().read_text() == "whole\n"


def build_in(cache):
    """Does what `./dev wheel` does, and forgets the compiler's steps."""
    (cache / "go").touch()
    compiled = build.ahead_of_time()
    (cache / "steps").unlink()
    build.BUILT_IN.mkdir(exist_ok=True)
    return compiled.replace(build.BUILT_IN / compiled.name)


def loaded_file():
    """The stand-in's output is no library, so the error tells which file was chosen."""
    with pytest.raises(build.BuildError, match="does not load") as error:
        build.load()
    return Path(re.search(r"Delete (\S+)", str(error.value))[1])


def grow_library(name, cache, monkeypatch):
    """Stands in for a PyTorch that differs only in that library."""
    (folder := cache / "torch/lib").mkdir(parents=True)
    for each in ("libtorch_cpu.so", "libtorch_python.so"):
        with (folder / each).open("wb") as file:
            file.truncate((build.TORCH / "lib" / each).stat().st_size + (each == name))
    monkeypatch.setattr(build, "TORCH", folder.parent)


def test_the_first_job_compiles_once_and_says_so(first_use):
    assert first_use.stderr.count(f"compiling the backend for PyTorch {torch.__version__}") == 1
    again = command("shoal", "build-torch", env=os.environ | {"CXX": "false"})
    assert again.stderr == ""
    assert Path(again.stdout.strip()).samefile(sys.modules["shoal.pytorch"]._adapter().__file__)


def test_ranks_that_start_together_share_one_build(cache):
    ranks = [fork(expect_whole) for _ in range(4)]
    eventually(lambda: steps(cache))
    (cache / "go").touch()
    assert statuses(ranks) == [0] * 4
    assert steps(cache) == ["-c", "-shared"]


def test_a_killed_build_leaves_nothing_in_the_way(cache):
    first = fork(lambda: (os.setsid(), build.ahead_of_time()))
    eventually(lambda: steps(cache))
    second = fork(expect_whole)
    os.killpg(first, signal.SIGKILL)
    (cache / "go").touch()
    assert statuses([first, second]) == [-signal.SIGKILL, 0]
    assert sorted(each.suffix for each in (cache / "pytorch").iterdir()) == [".lock", ".so"]


def test_each_version_of_pytorch_has_its_own_build(cache, monkeypatch):
    (cache / "go").touch()
    first = build.ahead_of_time()
    monkeypatch.setattr(torch, "__version__", "2.99.0")
    assert build.ahead_of_time() != first
    assert len(steps(cache)) == 4
    monkeypatch.setattr(torch, "__version__", "2.10.0")
    with pytest.raises(build.BuildError, match=r"PyTorch 2\.11 or later, not 2\.10\.0"):
        build.ahead_of_time()


def test_an_edit_to_the_adapter_or_to_any_header_gives_a_new_build(cache, monkeypatch):
    (cache / "go").touch()
    adapter, *headers = (
        shutil.copytree(each, cache / each.name) for each in (build.ADAPTER, *build.HEADER_FOLDERS)
    )
    monkeypatch.setattr(build, "ADAPTER", adapter)
    monkeypatch.setattr(build, "HEADER_FOLDERS", headers)
    builds = {build.ahead_of_time()}
    for name in ("adapter/run.cpp", "include/shoal/call.hpp", "internal/support/clock.hpp"):
        (cache / name).write_text((cache / name).read_text() + "// Edited.\n")
        builds.add(build.ahead_of_time())
    assert len(builds) == 4


def test_a_build_ahead_of_time_serves_users_without_a_compiler(cache, monkeypatch):
    (cache / "go").touch()
    monkeypatch.setenv("CXX", f"env SHOAL_CACHE={cache} {cache}/compiler")
    monkeypatch.delenv("SHOAL_CACHE")
    monkeypatch.setattr(sys, "prefix", str(cache))
    path = build.ahead_of_time()
    assert path.parent == build.ENVIRONMENT_CACHE
    monkeypatch.setenv("CXX", "absent")
    assert loaded_file() == path


def test_a_built_in_adapter_serves_its_pytorch_wherever_that_is(cache, monkeypatch):
    built_in = build_in(cache)
    monkeypatch.setenv("CXX", "absent")
    assert loaded_file() == build.ahead_of_time() == built_in
    grow_library(None, cache, monkeypatch)
    assert loaded_file() == built_in


@pytest.mark.parametrize(
    "change", ["2.99.0", "+cu999", "commit", "libtorch_cpu.so", "libtorch_python.so"]
)
def test_any_other_build_of_pytorch_compiles_despite_a_built_in_adapter(change, cache, monkeypatch):
    build_in(cache)
    if change == "commit":
        monkeypatch.setattr(torch.version, "git_version", "0" * 40)
    elif change.endswith(".so"):
        grow_library(change, cache, monkeypatch)
    else:
        release = torch.__version__.split("+")[0] if change.startswith("+") else ""
        monkeypatch.setattr(torch, "__version__", release + change)
    assert loaded_file().parent == cache / "pytorch"
    assert steps(cache) == ["-c", "-shared"]


def test_without_a_compiler_the_built_in_versions_are_named(cache, monkeypatch):
    def refused(yours):
        words = f"built in for PyTorch 2.14.1+cu130, 2.16.0+cpu, but yours is {yours}."
        with pytest.raises(build.BuildError, match=re.escape(words)):
            build.load()

    for version in ("2.14.1+cu130", "2.16.0+cpu"):
        monkeypatch.setattr(torch, "__version__", version)
        build_in(cache)
    grow_library("libtorch_cpu.so", cache, monkeypatch)
    with monkeypatch.context() as patch:
        patch.setattr(build.sysconfig, "get_path", lambda name: str(cache))
        refused("another build of 2.16.0+cpu")
    monkeypatch.delenv("CXX")
    monkeypatch.setenv("PATH", str(cache))
    monkeypatch.setattr(torch, "__version__", "2.14.1")
    refused("2.14.1")


def test_what_prevents_a_build_is_named(cache, monkeypatch):
    def refused(words):
        with pytest.raises(build.BuildError, match=words):
            build.load()

    monkeypatch.setenv("CXX", "sh -c 'echo no such header >&2; exit 1'")
    refused("(?s)did not compile.*\nno such header")
    with monkeypatch.context() as patch:
        patch.setenv("SHOAL_CACHE", str(cache / "compiler/folder"))
        refused("Set SHOAL_CACHE")
    with monkeypatch.context() as patch:
        patch.setattr(build.sysconfig, "get_path", lambda name: str(cache))
        refused("python3-dev")
    monkeypatch.setenv("CXX", "absent++")
    refused(r'"absent\+\+", which CXX names, was not found')
    monkeypatch.delenv("CXX")
    monkeypatch.setenv("PATH", str(cache))
    refused(r"a C\+\+ compiler was not found. Install g\+\+")
