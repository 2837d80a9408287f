"""Each way of installing gives a self-contained package, in an environment without PyTorch."""

import os
import re
import signal
import sys
import sysconfig
import venv
from importlib import metadata
from pathlib import Path

import pytest
from ranks import ROOT, command

SYSTEM = re.compile(r"(linux-vdso|.*ld-linux.*|lib(c|m|dl|rt|pthread|gcc_s|stdc\+\+))\.so")
BUILD = ["--config-settings", "build-dir=build/wheel"]
INFERENCE = """from shoal import *
layout = Mesh((2, 4), ("dp", "tp")).layout("dp", "tp")
print(infer("topk", [((8, 16), layout)], k=2).outputs[0].tensor_map)"""

ONE_RANK = """import torch, torch.distributed as dist
dist.init_process_group("shoal", store=dist.HashStore(), rank=0, world_size=1)
dist.all_reduce(torch.ones(1))
from shoal.pytorch import _build
print(_build.ADAPTER)"""


class Environment:
    """A new virtual environment, in a folder outside the checkout."""

    def __init__(self, folder):
        self.folder = folder
        venv.create(folder, symlinks=True)
        hidden = ("PYTHONPATH", "LD_LIBRARY_PATH")
        self.variables = {name: value for name, value in os.environ.items() if name not in hidden}

    def run(self, program, *arguments, **options):
        return command(
            self.folder / "bin" / program,
            *arguments,
            env=self.variables,
            cwd=self.folder,
            **options,
        )

    def install(self, *arguments):
        # pip clones into TMPDIR, and relative paths let the compiler's cache serve the clone.
        clone = {"TMPDIR": str(self.folder), "CCACHE_BASEDIR": str(self.folder)}
        pip = [sys.executable, "-m", "pip", "--python", self.folder / "bin/python", "install"]
        variables = self.variables | (clone if "git+" in str(arguments[-1]) else {})
        command(*pip, *arguments, env=variables, limit=900)
        return self

    def path(self, name):
        return Path(self.run("shoal", "paths", name).stdout.strip())


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    """The wheel is quick to build, since `./dev` has compiled everything in the same folder."""
    folder = tmp_path_factory.mktemp("dist")
    pip = [sys.executable, "-m", "pip", "wheel", "--no-build-isolation", *BUILD]
    command(*pip, "-w", folder, ROOT, limit=900)
    (wheel,) = folder.glob("shoal-*.whl")
    return Environment(tmp_path_factory.mktemp("wheel")).install("--no-index", wheel)


def check_finds_the_stand_in(environment, folder):
    assert environment.path("npu") == folder
    assert (folder / "torch_npu/__init__.py").is_file()
    # The metadata is an egg-info, since the build backend drops any dist-info from a wheel.
    (found,) = metadata.distributions(name="torch_npu", path=[str(folder)])
    assert [each.group for each in found.entry_points] == ["torch.backends"]
    shell = [
        "bash",
        "-c",
        '. "$0" && printenv PYTHONPATH',
        environment.path("ascend") / "set_env.sh",
    ]
    for words in (["--npu", "printenv", "PYTHONPATH"], shell):
        path = environment.run("shoal", "run", "-n", "1", *words).stdout
        assert Path(path.strip().split(":")[0]) == folder


def check_whole(environment):
    prefix = environment.path("prefix")
    assert prefix.is_relative_to(environment.folder)
    for name in ("py.typed", "_core.pyi", "include/shoal/shoal.hpp", "pytorch/adapter/module.cpp"):
        assert (prefix / name).is_file()
    assert (prefix / "internal/support/completion.hpp").is_file()
    assert [each.name for each in (prefix / "include").iterdir()] == ["shoal"]
    assert [each.parent for each in prefix.rglob("libshoal.so*")] == [prefix / "lib"]
    homes = (prefix / "lib", prefix / "ascend/lib64")
    for binary in ("bin/shoal", "lib/libshoal.so", "ascend/lib64/libhccl.so"):
        for line in command("ldd", prefix / binary, env=environment.variables).stdout.splitlines():
            name, *rest = line.split()
            assert SYSTEM.match(name) or Path(rest[1]).resolve().parent in homes, line
    version = environment.run("python", "-c", "import shoal; print(shoal.__version__)").stdout
    assert environment.run("shoal", "--version").stdout == f"shoal {version}"
    assert environment.run("python", "-c", INFERENCE).stdout == "(1, -1)\n"
    environment.run("shoal", "bench", "-n", "2", "-b", "64", "-e", "64")
    check_finds_the_stand_in(environment, prefix / "npu")
    assert "'torch_npu'" in environment.run("python", "-c", "import torch_npu", status=1).stderr


def test_a_wheel_installs(installed):
    check_whole(installed)


@pytest.mark.usefixtures("first_use")
def test_an_editable_install_uses_the_checkouts_files(tmp_path):
    environment = Environment(tmp_path)
    # This interpreter's packages supply the build tools and PyTorch.
    environment.variables["PYTHONPATH"] = sysconfig.get_path("purelib")
    environment.install("--no-build-isolation", "--ignore-installed", *BUILD, "-e", ROOT)
    assert environment.path("prefix").is_relative_to(tmp_path)
    assert environment.run("python", "-c", INFERENCE).stdout == "(1, -1)\n"
    job = environment.run("shoal", "run", "-n", "1", tmp_path / "bin/python", "-c", ONE_RANK)
    assert Path(job.stdout.strip()) == ROOT / "python/shoal/pytorch/adapter"
    check_finds_the_stand_in(environment, ROOT / "python/shoal/npu")


def test_the_checkout_installs(tmp_path):
    check_whole(Environment(tmp_path).install(*BUILD, ROOT))


def test_the_last_commit_installs(tmp_path):
    if not (ROOT / ".git").exists():
        pytest.skip("this is not a git checkout")
    check_whole(Environment(tmp_path).install(*BUILD, f"git+file://{ROOT}"))


def test_the_package_depends_on_nothing(installed):
    listing = "from importlib.metadata import distributions as d; print(*(e.name for e in d()))"
    assert installed.run("python", "-c", listing).stdout == "shoal\n"
    refusal = installed.run("shoal", "build-torch", status=1)
    assert refusal.stderr == "shoal: cannot build the PyTorch backend: No module named 'torch'\n"


def test_pytorch_imports_after_the_layouts():
    """Whichever comes first chooses the C++ library, and conda's PyTorch needs conda's."""
    program = "import shoal, sys; shoal.Mesh; assert 'torch' not in sys.modules; import torch"
    command(sys.executable, "-c", program)


def test_a_program_builds_against_the_printed_paths(installed, tmp_path):
    consumer = ROOT / "tests/install/consumer"
    package = f"-Dshoal_DIR={installed.path('cmake')}"
    command("cmake", "-G", "Ninja", "-S", consumer, "-B", tmp_path, package)
    command("cmake", "--build", tmp_path)
    assert installed.run("shoal", "run", "-n", "2", tmp_path / "consumer").stdout == "3 20\n" * 2
    assert (installed.path("pkgconfig") / "shoal.pc").is_file()


def test_an_ascend_program_builds_against_the_package(installed, tmp_path):
    home, examples, program = installed.path("ascend"), ROOT / "examples/ascend", tmp_path / "a.out"
    flags = [f"-I{home}/include", f"-L{home}/lib64", "-lhccl", f"-Wl,-rpath,{home}/lib64"]
    command("c++", "-x", "c", examples / "all_reduce.c", *flags, "-o", program)
    job = installed.run("shoal", "run", "-n", "2", program, examples / "ranks.json")
    assert job.stdout.count("0 3 6 ... 2997") == 2


def test_the_command_is_the_native_one_with_more_subcommands(installed):
    text = installed.run("shoal", "--help").stdout
    assert all(word in text for word in ("explain", "build-torch", str(installed.path("prefix"))))
    assert "paths" in installed.run("shoal", status=2).stderr
    installed.run("shoal", "paths", "nonsense", status=2)
    installed.run("shoal", "run", "-n", "1", "sh", "-c", "exit 7", status=7)
    ignored = installed.run("shoal", "run", "-n", "1", "grep", "SigIgn", "/proc/self/status")
    assert not int(ignored.stdout.split()[1], 16) & 1 << (signal.SIGPIPE - 1)
