"""The `shoal` command: runs the native program, and adds the Python package's subcommands."""

import argparse
import os
import signal
import subprocess
import sys
from pathlib import Path

from shoal import _PREFIX

PROGRAM = _PREFIX / "bin/shoal"
PATHS = {
    "prefix": _PREFIX,
    "include": _PREFIX / "include",
    "lib": _PREFIX / "lib",
    "cmake": _PREFIX / "lib/cmake/shoal",
    "pkgconfig": _PREFIX / "lib/pkgconfig",
    "ascend": _PREFIX / "ascend",
    # In an editable install this is in the checkout, and not under the prefix.
    "npu": Path(__file__).resolve().parent / "npu",
}


def paths(parser: argparse.ArgumentParser, arguments: list[str]) -> int:
    parser.add_argument("name", nargs="?", choices=PATHS, help="print only this path")
    name = parser.parse_args(arguments).name
    print(PATHS[name] if name else "\n".join(f"{key:<10} {path}" for key, path in PATHS.items()))
    return 0


def build_torch(parser: argparse.ArgumentParser, arguments: list[str]) -> int:
    parser.parse_args(arguments)
    try:
        from shoal.pytorch import _build

        print(_build.ahead_of_time())
    except (ImportError, RuntimeError) as error:
        print(f"shoal: cannot build the PyTorch backend: {error}", file=sys.stderr)
        return 1
    return 0


SUBCOMMANDS = {
    "paths": (paths, "Print where the headers, libraries and torch_npu are"),
    "build-torch": (build_torch, "Compile the PyTorch backend now, not on first use"),
}


def main() -> int:
    arguments = sys.argv[1:]
    if arguments and arguments[0] in SUBCOMMANDS:
        run, description = SUBCOMMANDS[arguments[0]]
        parser = argparse.ArgumentParser(prog=f"shoal {arguments[0]}", description=description)
        return run(parser, arguments[1:])
    if arguments in ([], ["-h"], ["--help"]):
        status = subprocess.call([PROGRAM, *arguments])
        lines = [f"  {name:<26}{description}" for name, (_, description) in SUBCOMMANDS.items()]
        print(
            "Subcommands of the Python package:",
            *lines,
            f"\nThe C++ headers and libraries are under {_PREFIX}",
            sep="\n",
            file=sys.stdout if arguments else sys.stderr,
        )
        return status
    # Python ignores these signals, and the ranks of `shoal run` would inherit that.
    for number in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(number, signal.SIG_DFL)
    os.execv(PROGRAM, ["shoal", *arguments])


if __name__ == "__main__":
    sys.exit(main())
