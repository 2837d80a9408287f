"""Runs the programs that do the work, and says what is going on."""

import os
import shlex
import subprocess
import sys
from collections.abc import Mapping
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
# These would let the machine's own headers, libraries or packages into the wheel or its check.
_HIDDEN = (
    *("CPATH", "CPLUS_INCLUDE_PATH", "CXXFLAGS", "LDFLAGS", "LIBRARY_PATH", "LD_LIBRARY_PATH"),
    *("PKG_CONFIG_PATH", "PYTHONPATH"),
)
VARIABLES = {name: value for name, value in os.environ.items() if name not in _HIDDEN}


class Failure(Exception):
    """The wheel cannot be made, or is not good. The message says why."""


def say(text: str) -> None:
    print(f"dev: {text}", file=sys.stderr, flush=True)


def run(
    *words: str | Path, variables: Mapping[str, str] = VARIABLES, limit: float | None = None
) -> str:
    """Returns what the command prints. Its other output is shown only if it fails."""
    command = [str(word) for word in words]
    try:
        result = subprocess.run(
            command, env=variables, cwd="/", capture_output=True, text=True, timeout=limit
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        raise Failure(str(error)) from error
    if result.returncode != 0:
        raise Failure(
            f"`{shlex.join(command)}` ended with status {result.returncode}:\n"
            f"{result.stdout}{result.stderr}"
        )
    return result.stdout.strip()
