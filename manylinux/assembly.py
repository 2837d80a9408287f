"""Compiles the package, adds adapters and licences, and has auditwheel add the shared libraries."""

import os
import shlex
import shutil
from collections.abc import Sequence
from pathlib import Path

from manylinux.commands import ROOT, VARIABLES, Failure, run, say
from manylinux.environments import PyTorch
from manylinux.toolchain import PLATFORM, Toolchain

PYTORCH_LIBRARIES = ["libtorch_python.so", "libtorch_cpu.so", "libc10.so"]


def assemble(
    toolchain: Toolchain, python: Path, builds: Sequence[PyTorch], cuda: bool, work: Path
) -> Path:
    """Returns the wheel. `work` is kept, so that the next build compiles only what has changed."""
    stage = work / "stage"
    shutil.rmtree(stage, ignore_errors=True)
    say("compiling the library")
    _compile_package(toolchain, python, cuda, work / "cmake", stage / "plain")
    run(python, "-m", "wheel", "unpack", "-d", stage / "tree", _only(stage / "plain"))
    tree = _only(stage / "tree")
    for build in builds:
        say(f"compiling the adapter for PyTorch {build.version}")
        _add_adapter(toolchain, build, tree, stage / "cache")
    _add_licences(toolchain, python, builds, tree)
    (stage / "whole").mkdir()
    run(python, "-m", "wheel", "pack", "-d", stage / "whole", tree)
    _repair(toolchain, python, _only(stage / "whole"), stage / "repaired")
    return _only(stage / "repaired")


def _only(folder: Path) -> Path:
    (entry,) = folder.iterdir()
    return entry


def _compile_package(toolchain: Toolchain, python: Path, cuda: bool, work: Path, to: Path) -> None:
    definitions = {
        "SHOAL_BUNDLE": "OFF",
        "SHOAL_CUDA": "ON" if cuda else "OFF",
        "SHOAL_OPENSSL_INCLUDE_DIR": toolchain.prefix / "include",
        "SHOAL_UCX_INCLUDE_DIR": toolchain.prefix / "include",
    }
    for kind in ("EXE", "MODULE", "SHARED"):
        definitions[f"CMAKE_{kind}_LINKER_FLAGS"] = shlex.join(toolchain.link_flags)
    settings = [f"build-dir={work}", *(f"cmake.define.{k}={v}" for k, v in definitions.items())]
    variables = VARIABLES | {
        "CMAKE_PREFIX_PATH": str(toolchain.prefix),
        "CXX": str(toolchain.compiler),
        "NVCC_PREPEND_FLAGS": f"-ccbin {toolchain.compiler}",
        "PKG_CONFIG_LIBDIR": str(toolchain.prefix / "lib/pkgconfig"),
    }
    options = ["--no-build-isolation", *(f"--config-settings={each}" for each in settings)]
    run(python, "-m", "pip", "wheel", *options, "-w", to, ROOT, variables=variables)


def _add_adapter(toolchain: Toolchain, build: PyTorch, tree: Path, cache: Path) -> None:
    """The package compiles it as on first use, and so names it after the build that it fits."""
    launcher = shlex.split(os.environ.get("CMAKE_CXX_COMPILER_LAUNCHER", ""))
    # The RPATH shows auditwheel that libshoal is already in the wheel.
    flags = [*toolchain.link_flags, "-s", "-Wl,-rpath,$ORIGIN/.."]
    variables = VARIABLES | {
        "CXX": shlex.join([*launcher, str(toolchain.compiler), *flags]),
        "PYTHONPATH": str(tree),
        "SHOAL_CACHE": str(cache),
    }
    adapter = Path(run(build.python, "-B", "-m", "shoal", "build-torch", variables=variables))
    (folder := tree / "shoal/lib/pytorch").mkdir(exist_ok=True)
    adapter.replace(folder / adapter.name)


def _add_licences(
    toolchain: Toolchain, python: Path, builds: Sequence[PyTorch], tree: Path
) -> None:
    """Also those of the libraries from whose headers code was compiled in."""
    (metadata,) = tree.glob("*.dist-info")
    shutil.copytree(toolchain.licences, metadata / "licenses", dirs_exist_ok=True)
    tools = Path(run(python, "-c", "import sysconfig; print(sysconfig.get_path('purelib'))"))
    for name, site in [("pybind11", tools), *(("torch", each.site_packages) for each in builds)]:
        # The shortest path is the package's own licence, and not that of a part.
        found = sorted(
            site.glob(f"{name}-*.dist-info/**/LICENSE"), key=lambda path: len(path.parts)
        )
        if not found:
            raise Failure(f"the licence of {name} is not in {site}.")
        (folder := metadata / "licenses" / name).mkdir(exist_ok=True)
        shutil.copy(found[0], folder)


def _repair(toolchain: Toolchain, python: Path, wheel: Path, to: Path) -> None:
    """auditwheel refuses a wheel that needs anything newer than the platform has."""
    variables = VARIABLES | {
        "AUDITWHEEL_LD_LIBRARY_PATH": str(toolchain.prefix / "lib"),
        "PATH": f"{python.parent}:{VARIABLES['PATH']}",
    }
    options = ["--plat", PLATFORM, "--only-plat", *(f"--exclude={x}" for x in PYTORCH_LIBRARIES)]
    run(python, "-m", "auditwheel", "repair", *options, "-w", to, wheel, variables=variables)
    say(f"auditwheel accepts the wheel as {PLATFORM}")
