"""Builds a manylinux wheel with the PyTorch adapter built in, checks it, and prints its path."""

import argparse
import platform
import re
import shutil
import sys
from pathlib import Path

from manylinux.assembly import assemble
from manylinux.checks import check
from manylinux.commands import ROOT, Failure, say
from manylinux.environments import is_release, provide_python, provide_pytorch
from manylinux.toolchain import provide_toolchain


def pytorch_argument(word: str) -> str:
    if not is_release(word) and not shutil.which(word):
        raise argparse.ArgumentTypeError(
            f"{word} is neither a whole version, such as 2.14.1, nor a Python interpreter"
        )
    return word


def python_argument(word: str) -> str:
    if not re.fullmatch(r"3\.[1-9]\d", word):
        raise argparse.ArgumentTypeError(f"{word} is not a version such as 3.13, from 3.10 on")
    return word


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="./dev wheel", description=__doc__)
    parser.add_argument(
        "pytorch",
        nargs="*",
        type=pytorch_argument,
        help="a version for pip to install, or an interpreter that has PyTorch "
        "(default: the version that the tests use)",
    )
    parser.add_argument(
        "--python", type=python_argument, default="3.13", metavar="X.Y", help="default: 3.13"
    )
    parser.add_argument("--without-cuda", action="store_true", help="leave out the CUDA kernels")
    parser.add_argument("--default-pytorch", required=True, help=argparse.SUPPRESS)
    return parser.parse_args()


def make(words: list[str], python_version: str, cuda: bool) -> Path:
    if platform.machine() != "x86_64":
        raise Failure(f"the wheel can be built only on x86-64, not on {platform.machine()}.")
    if not shutil.which("micromamba"):
        raise Failure("please install micromamba, which fetches the compiler and the libraries.")
    if cuda and not shutil.which("nvcc"):
        raise Failure("the CUDA kernels need nvcc on the PATH. Or pass --without-cuda.")
    python = provide_python(python_version)
    builds = list(dict.fromkeys(provide_pytorch(word, python_version) for word in words))
    toolchain = provide_toolchain(python)
    work = ROOT / "build/manylinux" / python_version
    wheel = assemble(toolchain, python, builds, cuda, work)
    check(wheel, toolchain, python, builds, work / "installed")
    say(
        f"the wheel has the adapter for PyTorch {', '.join(each.version for each in builds)}, and "
        f"{'the' if cuda else 'no'} CUDA kernels. oneDNN, OpenSSL and UCX come from the system."
    )
    # Only a wheel that has passed gets here.
    (folder := ROOT / "build/dist").mkdir(exist_ok=True)
    return wheel.replace(folder / wheel.name)


def main() -> int:
    arguments = parse()
    words = arguments.pytorch or [arguments.default_pytorch]
    try:
        print(make(words, arguments.python, not arguments.without_cuda))
    except Failure as failure:
        say(f"no wheel: {failure}")
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(main())
