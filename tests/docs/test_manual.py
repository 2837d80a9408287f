"""The manual is true. What needs PyTorch runs in tests/python/test_docs.py."""

import os
import re
import shlex
import shutil
import subprocess
import tempfile
import unittest
from pathlib import Path

from manual import PAGES, ROOT, anchors, blocks, check_transcript, phrases, prose

HERE = Path(__file__).resolve().parent
# These set up the machine, build the whole project, or run this test. tests/python runs pip.
NOT_RUN = re.compile(r"^(\./dev (?!install)|pip install |git clone |cd shoal|sudo apt).*", re.M)
ONLY_IN_THE_PYTHON_PACKAGE = ("paths", "build-torch")


def matching(pattern):
    found = [match for phrase in phrases() if (match := re.match(pattern, phrase))]
    assert found, f"the manual has nothing like {pattern}"
    return found


class References(unittest.TestCase):
    def test_links_lead_to_files_and_headings(self):
        for page in [*PAGES, ROOT / "CHANGELOG.md", ROOT / "CONTRIBUTING.md"]:
            for link in re.findall(r"\]\((?!https?:)([^)]+)\)", prose(page.read_text())):
                with self.subTest(page=page.name, link=link):
                    path, _, anchor = link.partition("#")
                    target = page.parent / path if path else page
                    self.assertTrue(target.exists())
                    if anchor:
                        self.assertIn(anchor, anchors(target.read_text()))

    def test_the_readme_lists_every_page(self):
        linked = re.findall(r"\]\(docs/(\w+\.md)\)", PAGES[0].read_text())
        self.assertEqual(set(linked), {page.name for page in PAGES[1:]})

    def test_each_page_opens_with_commands_and_their_output(self):
        # The architecture page is about the source, and not about using it.
        for page in set(PAGES) - {ROOT / "docs/architecture.md"}:
            with self.subTest(page.name):
                self.assertIn("```console\n$ ", page.read_text().split("\n## ")[0])

    def test_each_whole_program_is_run_by_its_page(self):
        commands = {block.name: block.text for block in blocks("console")}
        programs = [block for block in blocks("cpp", "python") if block.file]
        self.assertEqual(len({block.file for block in programs}), len(programs))
        for program in programs:
            self.assertIn(f" {program.file}", commands[program.name])

    def test_the_architecture_page_quotes_the_source(self):
        quote = next(block for block in blocks("") if block.name.startswith("architecture/"))
        self.assertIn(quote.text.strip(), (ROOT / "src/algorithms/mesh.cpp").read_text())

    def test_paths_exist(self):
        for path in matching(r"(ascend|bench|cli|examples|include|python|src|tests)/[\w./]+"):
            self.assertTrue((ROOT / path[0]).exists(), path[0])

    def test_the_settings_are_those_that_the_source_reads(self):
        read = set()
        for folder in ("src", "cli", "ascend", "python"):
            for suffix in ("cpp", "hpp", "py"):
                for source in ROOT.glob(f"{folder}/**/*.{suffix}"):
                    # `shoal run` keeps SHOAL_RUN_ for itself.
                    read |= set(re.findall(r'"(SHOAL_(?!RUN_)\w+)"', source.read_text()))
        rows = re.findall(r"^\|[^|]+", (ROOT / "docs/settings.md").read_text(), re.M)
        self.assertEqual(set(re.findall(r"SHOAL_\w+", " ".join(rows))), read)

    def test_dev_has_the_commands_and_benchmarks(self):
        usage = subprocess.check_output([ROOT / "dev", "help"], text=True)
        for command in matching(r"\./dev ([a-z]+)"):
            self.assertRegex(usage, rf"\n  {command[1]}\s")
        for benchmark in matching(r"\./dev bench ([a-z][a-z0-9-]*)"):
            self.assertIn(f'"{benchmark[1]}":', (ROOT / "bench/run.py").read_text())


class Examples(unittest.TestCase):
    """In a new home folder, with this build installed in ~/shoal and the snippets built on it."""

    @classmethod
    def setUpClass(cls):
        cls.home = Path(tempfile.mkdtemp())
        cls.addClassCleanup(shutil.rmtree, cls.home)
        (cls.home / "examples").symlink_to(ROOT / "examples")
        (cls.home / "dev").write_text('#!/bin/sh\n"$CMAKE" --install "$TEST_BUILD" --prefix "$2"\n')
        (cls.home / "dev").chmod(0o755)
        cls.write_project()
        cls.shell("./dev install ~/shoal")
        cls.shell('"$CMAKE" -DCMAKE_PREFIX_PATH="$HOME/shoal" . && "$CMAKE" --build . -j 2')

    @classmethod
    def write_project(cls):
        cls.fragments = [block for block in blocks("cpp") if not block.file]
        for block in cls.fragments:
            path = cls.home / f"{block.name}.inc"
            path.parent.mkdir(exist_ok=True)
            with path.open("a") as file:
                # A kernel's launch becomes a plain call, so that no CUDA compiler is needed.
                file.write(re.sub(r"<<<.*>>>", "", block.text))
        lines = [
            "cmake_minimum_required(VERSION 3.22)\nproject(manual CXX)",
            f'add_executable(app "{HERE}/snippets.cpp")',
            "target_include_directories(app PRIVATE .)",
            *(block.text for block in blocks("cmake")),
        ]
        (cls.home / "CMakeLists.txt").write_text("\n".join(lines))

    @classmethod
    def variables(cls):
        return os.environ | {
            "HOME": str(cls.home),
            "PATH": f"{cls.home}/shoal/bin:{os.environ['PATH']}",
            "SHOAL_TIMEOUT": "60",
            "SHOAL_TOKEN": str(cls.home),
        }

    @classmethod
    def shell(cls, script):
        result = subprocess.run(
            ["bash", "-ec", script],
            cwd=cls.home,
            env=cls.variables(),
            capture_output=True,
            text=True,
        )
        assert result.returncode == 0, script + "\n" + result.stdout + result.stderr
        return result.stdout

    def test_cpp_snippets_compute_what_they_should(self):
        for name in sorted({block.name for block in self.fragments}):
            with self.subTest(name):
                self.shell(f"shoal run -n 8 ./app {name}")

    def test_scripts_run(self):
        for block in blocks("sh"):
            with self.subTest(block.name):
                self.shell(NOT_RUN.sub("", block.text))

    def test_commands_print_what_is_shown(self):
        (set_up,) = re.findall(r"^export PATH=.*", PAGES[0].read_text(), re.M)
        mock_driver = Path(os.environ["TEST_BUILD"]) / "stand_in"
        set_up += f"\nLD_LIBRARY_PATH+=:{shlex.quote(str(mock_driver))}"
        for block in blocks("console"):
            if block.runs_python:
                continue
            with self.subTest(block.name):
                if block.name.startswith("cuda/") and not mock_driver.exists():
                    self.skipTest("this build has no CUDA")
                check_transcript(block, self.home, self.variables(), set_up)

    def test_commands_in_the_text_run_or_have_their_options(self):
        scripts = "".join(block.text for block in blocks("sh"))
        for command in matching(r"shoal ([a-z][a-z-]*).*"):
            if command[1] in ONLY_IN_THE_PYTHON_PACKAGE:
                continue
            with self.subTest(command[0]):
                usage = self.shell(f"shoal {command[1]} --help")
                self.assertIn(f"Usage: shoal {command[1]} ", usage)
                options = re.findall(r"[ \[](--?[a-z][a-z-]*)", command[0])
                has_placeholder = re.search(r"\b[A-Z]+\b", command[0])
                if has_placeholder or "--device cuda" in command[0]:
                    self.assertLessEqual(set(options), set(re.findall(r"--?[a-z-]+", usage)))
                elif options and command[0] not in scripts:
                    self.shell(command[0])
