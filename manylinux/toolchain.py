"""A C++20 compiler whose output needs only the C and C++ libraries that manylinux_2_28 allows.

Exceptions, strings and the terminate handler pass between Shoal and PyTorch, so a process must
have one C++ runtime, and a static libstdc++ is ruled out. Instead, as with Red Hat's gcc-toolset,
which builds PyTorch, programs link to an old shared libstdc++ and copy in the newer functions.
"""

import json
import re
import shutil
from dataclasses import dataclass
from pathlib import Path

from manylinux.commands import run
from manylinux.environments import create_conda, provide

PLATFORM = "manylinux_2_28_x86_64"
TARGET = "x86_64-conda-linux-gnu"
# Code from GCC 13 on leaves it to a libstdc++ as new as itself to construct std::cout.
COMPILER = ["gxx_impl_linux-64=12", "sysroot_linux-64=2.28"]
# These need no newer runtime. hwloc uses libxml2, whose other build would bring in ICU.
LIBRARIES = ["cli11=2.3", "fmt=9.1", "libhwloc=2.15", "libhwy=1.1", "libiconv", "libsodium"]
LIBRARIES += ["libxml2-16=2.15.4=hbdfff7e_*", "nlohmann_json=3.11", "openssl=3", "ucx=1.14"]
OLD_RUNTIME = ["libstdcxx-ng=7.5", "libgcc-ng=7.5"]
# The members of libstdc++.a that may be copied in. None may hold state that the process must
# share, such as a handler, a locale, an error category or the exceptions in flight.
STATELESS_MEMBERS = [
    *("cow-stdexcept.o", "eh_ptr.o", "floating_from_chars.o", "floating_to_chars.o", "fs_dir.o"),
    *("fs_ops.o", "fs_path.o", "fstream-inst.o", "functexcept.o", "istream-inst.o"),
    *("ostream-inst.o", "snprintf_lite.o", "sstream-inst.o", "string-inst.o"),
    # This has its own default resource, but no std::pmr object leaves libshoal.
    "memory_resource.o",
]
# Highway needs GCC 12's libgcc_s for one function, with which it prints a float16. Shoal never has
# it print, so the function is made optional. The file is replaced, as it may be a hard link.
RELAX_HIGHWAY = """import lief, os, sys
library = lief.ELF.parse(sys.argv[1])
symbol = library.get_dynamic_symbol("__extendhfdf2")
symbol.binding = lief.ELF.Symbol.BINDING.WEAK
symbol.symbol_version.as_global()
assert library.find_version_requirement("libgcc_s.so.1").remove_aux_requirement("GCC_12.0.0")
os.unlink(sys.argv[1])
library.write(sys.argv[1])"""


@dataclass(frozen=True)
class Toolchain:
    prefix: Path
    old_runtime: Path

    @property
    def compiler(self) -> Path:
        return self.prefix / f"bin/{TARGET}-g++"

    @property
    def link_flags(self) -> list[str]:
        folders = [f"-L{self.old_runtime}/link", f"-Wl,-rpath-link,{self.prefix}/lib"]
        # What is copied in stays hidden, so that it never replaces a function for other libraries.
        return [*folders, "-pthread", "-Wl,--exclude-libs,libnewer.a", "-Wl,--gc-sections"]

    @property
    def licences(self) -> Path:
        """Has a folder for each package of which the wheel may hold a part."""
        return self.prefix / "licences"

    @property
    def on_oldest_system(self) -> list[str]:
        """Goes before a command, to run it on glibc 2.28 and the oldest C++ runtime."""
        glibc, runtime = self.prefix / TARGET / "sysroot/lib64", self.old_runtime / "lib"
        # Preloaded, since conda's Python has an RPATH to a new one.
        preload = f"LD_PRELOAD={runtime}/libstdc++.so.6:{runtime}/libgcc_s.so.1"
        loader = [f"{glibc}/ld-linux-x86-64.so.2", "--library-path", str(glibc)]
        return ["/usr/bin/env", preload, *loader]


def provide_toolchain(python: Path) -> Toolchain:
    packages = COMPILER + LIBRARIES

    def create_compiler(folder: Path) -> None:
        create_conda(folder, *packages)
        _collect_licences(folder)
        run(python, "-c", RELAX_HIGHWAY, (folder / "lib/libhwy.so").resolve())
        # It would shadow the C library's.
        (folder / "include/iconv.h").unlink()
        # pkg-config would want libxml2's development files, which only a static link needs.
        hwloc = folder / "lib/pkgconfig/hwloc.pc"
        hwloc.write_text(re.sub(r"Requires\.private:.*", "", hwloc.read_text()))

    def create_old_runtime(folder: Path) -> None:
        create_conda(folder, "--no-deps", *OLD_RUNTIME)
        _make_link_folder(prefix, folder)

    prefix = provide("toolchain", packages, create_compiler)
    contents = COMPILER + OLD_RUNTIME + STATELESS_MEMBERS
    return Toolchain(prefix, provide("old-runtime", contents, create_old_runtime))


def _collect_licences(prefix: Path) -> None:
    """Only micromamba's own cache has them, and that may be cleaned."""
    for name in (library.split("=")[0] for library in LIBRARIES):
        (record,) = prefix.glob(f"conda-meta/{name}-[0-9]*.json")
        package = Path(json.loads(record.read_text())["extracted_package_dir"])
        shutil.copytree(package / "info/licenses", prefix / "licences" / name)
    shutil.copytree(prefix / "share/licenses/libstdc++", prefix / "licences/libstdc++")


def _make_link_folder(prefix: Path, old_runtime: Path) -> None:
    """There, -lstdc++ finds a script that offers the old library first, and then what is newer."""
    (folder := old_runtime / "link").mkdir()
    tools, newer = prefix / "bin" / TARGET, folder / "libnewer.a"
    shutil.copy(run(f"{tools}-g++", "-print-file-name=libstdc++.a"), newer)
    # Where members would have one name, libtool has given the later ones a prefix.
    members = run(f"{tools}-ar", "t", newer).split()
    others = [name for name in members if re.sub(r"^lt\d+-", "", name) not in STATELESS_MEMBERS]
    run(f"{tools}-ar", "ds", newer, *others)
    # eh_ptr.o calls a private form of std::terminate, whose member would bring a second handler.
    run(
        f"{tools}-objcopy",
        "--redefine-sym=_ZN10__cxxabiv111__terminateEPFvvE=_ZSt9terminatev",
        newer,
    )
    (folder / "libstdc++.so").write_text(f'GROUP("{old_runtime}/lib/libstdc++.so.6" "{newer}")\n')
