"""Installs a wheel as a user would, and runs jobs from it."""

import json
import shutil
import zipfile
from collections.abc import Sequence
from pathlib import Path

from manylinux.commands import ROOT, VARIABLES, Failure, run, say
from manylinux.environments import PyTorch
from manylinux.toolchain import Toolchain

ARRAY_JOB, PYTORCH_JOB = ROOT / "manylinux/array_job.py", ROOT / "manylinux/pytorch_job.py"
NPU_JOB = "import torch; assert torch.ones(2, device='npu').sum().item() == 2"
JOB_SECONDS = 300
# The compiler that a user would have, unless CXX names another.
OWN_COMPILER = f"{VARIABLES.get('CMAKE_CXX_COMPILER_LAUNCHER', '')} {VARIABLES.get('CXX', 'c++')}"


class Installation:
    """A new virtual environment with the wheel and one PyTorch, and no compiler on its PATH."""

    def __init__(self, folder: Path, wheel: Path, pip_python: Path, build: PyTorch) -> None:
        self.folder, self.python = folder, folder / "bin/python"
        run(build.python, "-m", "venv", "--clear", "--without-pip", folder)
        run(pip_python, "-m", "pip", "--python", self.python, "install", "--no-index", wheel)
        (site,) = folder.glob("lib/python*/site-packages")
        (site / "pytorch.pth").write_text(f"{build.site_packages}\n")
        self.package = site / "shoal"
        self.variables = {
            "PATH": str(folder / "bin"),
            "SHOAL_CACHE": str(folder / "cache"),
            # PyTorch's environment may be someone else's.
            "PYTHONDONTWRITEBYTECODE": "1",
        }

    def run(self, *words: str | Path) -> str:
        return run(*words, variables=self.variables, limit=JOB_SECONDS)

    def run_job(self, first_import: str, expected: Path, *, before: Sequence[str] = ()) -> None:
        """`expected` is the folder from which the adapter must come."""
        printed = self.run(*before, self.python, "-I", "-B", PYTORCH_JOB, first_import)
        used = json.loads(printed.splitlines()[-1])
        if not Path(used["adapter"]).resolve().is_relative_to(expected.resolve()):
            raise Failure(f"the job used the adapter {used['adapter']}, not one in {expected}.")
        if before and (used["libc"], used["libstdc++"]) != ("2.28", ["libstdc++.so.6.0.24"]):
            raise Failure(f"the job did not run on the oldest libraries, but on {used}.")


def check(
    wheel: Path, toolchain: Toolchain, python: Path, builds: Sequence[PyTorch], folder: Path
) -> None:
    """The installation in `folder` stays, to be looked at after a failure."""
    _check_licences(wheel, toolchain)
    for build in builds:
        say(f"running jobs on PyTorch {build.version}, with no compiler")
        installation = Installation(folder, wheel, python, build)
        _check_built_in(installation, toolchain)
    say(f"running jobs on PyTorch {build.version}, with an adapter compiled on first use")
    _check_compiled(installation)


def _check_licences(wheel: Path, toolchain: Toolchain) -> None:
    with zipfile.ZipFile(wheel) as archive:
        bundled = [Path(name).name for name in archive.namelist() if ".libs/lib" in name]
    packages = {
        each.name.removeprefix("lib").split("-")[0] for each in toolchain.licences.iterdir()
    }
    for name in bundled:
        if name.removeprefix("lib").split("-")[0] not in packages:
            raise Failure(
                f"the wheel holds {name} without a licence. Add its package to LIBRARIES."
            )


def _check_built_in(installation: Installation, toolchain: Toolchain) -> None:
    example = ROOT / "examples/pytorch/all_reduce.py"
    printed = installation.run("shoal", "run", "-n", "2", "python", example)
    if printed.count("[3.0, 3.0, 3.0, 3.0]") != 2:
        raise Failure(f"{example} printed:\n{printed}")
    for first_import in ("torch", "shoal"):
        installation.run_job(first_import, installation.package)
    installation.run("shoal", "run", "-n", "2", "python", ARRAY_JOB)

    # auditwheel reads only the versions of symbols. A function that the link left undefined has
    # none, and fails only here. Then STATELESS_MEMBERS lacks the member that defines it.
    oldest = toolchain.on_oldest_system
    installation.run(
        "/usr/bin/env", "LD_BIND_NOW=1", *oldest, installation.package / "bin/shoal", "--version"
    )
    ascend = f"LD_LIBRARY_PATH={installation.package / 'ascend/lib64'}"
    installation.run("/usr/bin/env", ascend, "python", ROOT / "examples/ascend/ctypes_client.py")
    installation.run("shoal", "run", "-n", "1", "--npu", "python", "-c", NPU_JOB)
    try:
        installation.run(*oldest, installation.python, "-c", "import torch")
    except Failure:
        say("this Python or PyTorch itself needs newer libraries, so no job runs on the oldest")
    else:
        installation.run_job("shoal", installation.package, before=oldest)
        installation.run("shoal", "run", "-n", "2", *oldest, installation.python, ARRAY_JOB)
        # ctypes binds every symbol at once.
        hccl = installation.package / "ascend/lib64/libhccl.so"
        installation.run(
            *oldest, installation.python, "-c", f"import ctypes; ctypes.CDLL('{hccl}')"
        )
        say("jobs also ran on glibc 2.28 and the libstdc++ of GCC 7")


def _check_compiled(installation: Installation) -> None:
    shutil.rmtree(installation.package / "lib/pytorch")
    cache = installation.variables["SHOAL_CACHE"]
    variables = VARIABLES | installation.variables
    variables |= {"PATH": VARIABLES["PATH"], "CXX": OWN_COMPILER}
    run(installation.python, "-m", "shoal", "build-torch", variables=variables)
    for first_import in ("torch", "shoal"):
        installation.run_job(first_import, Path(cache))
