"""The environments that a build needs. They are large, so they are kept outside the checkout."""

import os
import re
import shutil
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from manylinux.commands import Failure, run, say

CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache").absolute() / "shoal/wheel"
PYTHON_TOOLS = [
    "scikit-build-core==1.1.1",
    "pybind11>=2.13",
    "auditwheel>=6.2",
    "lief>=0.17",
    "patchelf",
    "wheel",
]
DESCRIBE = """import sys, torch
print(f"{sys.version_info.major}.{sys.version_info.minor}", torch.__version__, torch.__path__[0])"""


@dataclass(frozen=True)
class PyTorch:
    """One installed build of PyTorch."""

    python: Path
    version: str
    site_packages: Path


def provide(name: str, contents: Sequence[str], create: Callable[[Path], object]) -> Path:
    """The cache's folder of that name, made afresh unless it was completed with these contents."""
    folder, listing = CACHE / name, " ".join(contents)
    ready = folder / "ready"
    if not ready.exists() or ready.read_text() != listing:
        say(f"installing into {folder}: {listing}")
        shutil.rmtree(folder, ignore_errors=True)
        create(folder)
        ready.write_text(listing)
    return folder


def create_conda(folder: Path, *packages: str) -> None:
    run(
        "micromamba",
        "create",
        "-qy",
        "-p",
        folder,
        "--override-channels",
        "-c",
        "conda-forge",
        *packages,
    )


def provide_python(version: str) -> Path:
    """An interpreter with the tools that build and repair a wheel."""

    def create(folder: Path) -> None:
        create_conda(folder, f"python={version}", "pip")
        run(folder / "bin/python", "-m", "pip", "install", *PYTHON_TOOLS)

    return provide(f"python-{version}", PYTHON_TOOLS, create) / "bin/python"


def is_release(word: str) -> bool:
    return re.fullmatch(r"\d+\.\d+\.\d+[\w.+]*", word) is not None


def provide_pytorch(word: str, python_version: str) -> PyTorch:
    """`word` is a release for pip to install, or an interpreter that has PyTorch."""

    def create(folder: Path) -> None:
        run(provide_python(python_version), "-m", "venv", folder)
        run(
            folder / "bin/python",
            "-m",
            "pip",
            "install",
            "--no-cache-dir",
            "--no-compile",
            f"torch=={word}",
            "numpy",
        )

    if is_release(word):
        name = f"python-{python_version}-pytorch-{word}"
        python = provide(name, [f"torch=={word}"], create) / "bin/python"
    else:
        python = Path(shutil.which(word) or word).absolute()
    try:
        description = run(python, "-B", "-c", DESCRIBE)
    except Failure as failure:
        raise Failure(f"{python} cannot import PyTorch: {failure}") from failure
    found, version, folder = description.splitlines()[-1].split(maxsplit=2)
    if found != python_version:
        raise Failure(f"{word} is Python {found}, not {python_version}. Pass --python {found}.")
    return PyTorch(python, version, Path(folder).parent)
