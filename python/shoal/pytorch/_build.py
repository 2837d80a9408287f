"""Finds or compiles the adapter for the installed PyTorch, whose C++ interface keeps changing."""

import ctypes
import fcntl
import functools
import hashlib
import importlib.util
import os
import shlex
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType

import torch

from shoal import _PREFIX

OLDEST_PYTORCH = (2, 11)
ADAPTER = Path(__file__).resolve().parent / "adapter"
HEADER_FOLDERS = [_PREFIX / "include", _PREFIX / "internal"]
TORCH = Path(torch.__file__).resolve().parent
# `./dev wheel` puts adapters here, under the names that they would have in a cache.
BUILT_IN = _PREFIX / "lib/pytorch"
ENVIRONMENT_CACHE = Path(sys.prefix) / "share/shoal/pytorch"
FLAGS = ["-std=c++20", "-O2", "-DNDEBUG", "-fPIC", "-fvisibility=hidden"]


class BuildError(RuntimeError):
    """The adapter could not be compiled. The message says what to do."""


def load() -> ModuleType:
    """The adapter's module, compiled first if neither the package nor a cache has it."""
    name = _file_name()
    installed = (folder / name for folder in (BUILT_IN, ENVIRONMENT_CACHE))
    path = next(filter(Path.exists, installed), None) or _provide(_user_cache() / name)
    # With the library loaded first, the module needs no RPATH, and so can be moved.
    ctypes.CDLL(str(_PREFIX / "lib/libshoal.so"))
    spec = importlib.util.spec_from_file_location("shoal_adapter", path)
    assert spec and spec.loader
    try:
        module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
    except ImportError as error:
        raise BuildError(
            f"Shoal's PyTorch backend does not load: {error}. Delete {path} to compile it again, "
            "with CXX naming a compiler like the one that built PyTorch."
        ) from error
    return module


# The backend and the torch_npu stand-in share the module, which can be loaded only once.
loaded = functools.cache(load)


def ahead_of_time() -> Path:
    """Compiles the adapter into the Python environment if possible, where every user finds it."""
    name = _file_name()
    if (BUILT_IN / name).exists():
        return BUILT_IN / name
    shared = not os.environ.get("SHOAL_CACHE") and os.access(sys.prefix, os.W_OK)
    return _provide((ENVIRONMENT_CACHE if shared else _user_cache()) / name)


def include_folders() -> list[Path]:
    """Where the headers of PyTorch, pybind11 and Python are."""
    folders = [TORCH / "include", Path(sysconfig.get_path("include"))]
    if not (TORCH / "include/ATen").is_dir():
        # conda-forge keeps headers and libraries side by side in the environment.
        folders.append((TORCH / "lib/libc10.so").resolve().parent.parent / "include")
    return folders


def compiler_arguments() -> list[str]:
    """The adapter is one translation unit, since most of the time goes into PyTorch's headers."""
    arguments = [*FLAGS, f"-D_GLIBCXX_USE_CXX11_ABI={int(torch.compiled_with_cxx11_abi())}"]
    arguments += [f"-I{folder}" for folder in HEADER_FOLDERS]
    arguments += [word for folder in include_folders() for word in ("-isystem", str(folder))]
    for source in sorted(ADAPTER.rglob("*.cpp")):
        if source.name != "module.cpp":
            arguments += ["-include", str(source)]
    return [*arguments, str(ADAPTER / "module.cpp")]


def _user_cache() -> Path:
    home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return Path(os.environ.get("SHOAL_CACHE") or Path(home) / "shoal").absolute() / "pytorch"


def _file_name() -> str:
    """Differs for each build of PyTorch, version of Python and state of the adapter's sources."""
    # Builds of one version, such as pip's and conda's, may differ in their options, compiler and
    # pybind11. The libraries' sizes tell them apart.
    sizes = [(TORCH / f"lib/libtorch_{part}.so").stat().st_size for part in ("cpu", "python")]
    build = (torch.version.git_version, sizes, FLAGS)
    digest = hashlib.sha256(repr(build).encode())
    for folder in (ADAPTER, *HEADER_FOLDERS):
        for source in sorted(folder.rglob("*.?pp")):
            digest.update(source.read_bytes())
    suffix = sysconfig.get_config_var("EXT_SUFFIX")
    return f"torch-{torch.__version__}-{digest.hexdigest()[:16]}{suffix}"


def _provide(path: Path) -> Path:
    if path.exists():
        return path
    compiler = _checked_compiler()
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with _build_lock(path):
            if not path.exists():
                _build(compiler, path)
    except OSError as error:
        raise BuildError(
            f"Shoal cannot build its PyTorch backend in {path.parent}: {error}. "
            "Set SHOAL_CACHE to a folder that you can write."
        ) from error
    return path


def _checked_compiler() -> list[str]:
    if tuple(map(int, torch.__version__.split(".")[:2])) < OLDEST_PYTORCH:
        oldest = ".".join(map(str, OLDEST_PYTORCH))
        raise BuildError(f"Shoal needs PyTorch {oldest} or later, not {torch.__version__}.")
    asked = shlex.split(os.environ.get("CXX", ""))
    choices = [asked] if asked else [["c++"], ["g++"], ["clang++"]]
    compiler = next((choice for choice in choices if shutil.which(choice[0])), None)
    if compiler is None:
        missing = f'"{asked[0]}", which CXX names,' if asked else "a C++ compiler"
        raise BuildError(
            f"Shoal compiles its PyTorch backend on first use, but {missing} was not found. "
            "Install g++ 12 or later, or set CXX. For an image without a compiler, run "
            f"`shoal build-torch` while building the image.{_about_built_in()}"
        )
    if not (Path(sysconfig.get_path("include")) / "Python.h").exists():
        raise BuildError(
            "Shoal compiles its PyTorch backend on first use, but Python's headers are missing. "
            f"Install python3-dev, or your system's equivalent.{_about_built_in()}"
        )
    return compiler


def _about_built_in() -> str:
    versions = sorted({path.name.split("-")[1] for path in BUILT_IN.glob("torch-*.so")})
    if not versions:
        return ""
    yours = f"another build of {torch.__version__}"
    return (
        f" The backend is built in for PyTorch {', '.join(versions)}, "
        f"but yours is {yours if torch.__version__ in versions else torch.__version__}."
    )


@contextmanager
def _build_lock(path: Path) -> Iterator[None]:
    """The kernel releases the lock when its holder dies, so nothing stale can block a build."""
    with open(f"{path}.lock", "a") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX)
        except OSError:
            # Some shared file systems have no locks. Each rank then builds for itself.
            pass
        else:
            for interrupted in path.parent.glob(f"{path.name}.*.partial"):
                shutil.rmtree(interrupted, ignore_errors=True)
        yield


def _build(compiler: list[str], path: Path) -> None:
    print(
        f"shoal: compiling the backend for PyTorch {torch.__version__}, once, into {path.parent}. "
        "This takes about a minute.",
        file=sys.stderr,
        flush=True,
    )
    with tempfile.TemporaryDirectory(".partial", f"{path.name}.", path.parent) as folder:
        compiled, linked = Path(folder) / "adapter.o", Path(folder) / "adapter.so"
        libraries = [f"-L{_PREFIX / 'lib'}", "-lshoal", f"-L{TORCH / 'lib'}"]
        libraries += ["-ltorch_python", "-ltorch_cpu", "-lc10"]
        # In two steps, so that CXX="ccache c++" can cache the first.
        _run([*compiler, "-c", "-o", str(compiled), *compiler_arguments()])
        _run([*compiler, "-shared", "-o", str(linked), str(compiled), *libraries])
        with linked.open("rb") as file:
            os.fsync(file.fileno())
        linked.replace(path)


def _run(command: list[str]) -> None:
    result = subprocess.run(
        command, stdin=subprocess.DEVNULL, capture_output=True, text=True, errors="replace"
    )
    if result.returncode != 0:
        complaints = "\n".join(result.stderr.splitlines()[:40])
        raise BuildError(
            f"Shoal's backend did not compile against PyTorch {torch.__version__}. It needs a "
            "C++20 compiler, as g++ 12 or later, which CXX can name.\n"
            f"{shlex.join(command)}\n{complaints}"
        )
