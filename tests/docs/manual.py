"""Reads the README and docs/, so that tests take their commands and snippets from the pages."""

import re
import subprocess
import textwrap
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
BLOCK = re.compile(
    r"^```(?P<language>\w*)\n(?P<fenced>(?:.*\n)*?)```$|(?<=\n\n)(?P<indented>(?: {4}.*\n)+)", re.M
)
# A whole program names its file in a comment on its first line.
FILE_NAME = re.compile(r"(?://|#) (\w+\.(?:cpp|py))\n")


@dataclass
class Block:
    name: str  # As "cpp/groups": its page, and the anchor of the heading above it.
    language: str
    text: str

    @property
    def file(self):
        """The file of a whole program. None for a fragment."""
        match = FILE_NAME.match(self.text)
        return match and match[1]

    @property
    def runs_python(self):
        return " python " in self.text


def prose(text):
    return BLOCK.sub("", text)


def anchors(text):
    """Those that GitHub gives to the headings."""
    headings = re.findall(r"^#+ (.*)", prose(text), re.M)
    return [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


def blocks(*languages):
    """An indented block's language is ""."""
    found = []
    for page in PAGES:
        text = page.read_text()
        for match in BLOCK.finditer(text):
            name = f"{page.stem}/{anchors(text[: match.start()])[-1]}"
            body = match["fenced"] or textwrap.dedent(match["indented"])
            found.append(Block(name, match["language"] or "", body))
    return [block for block in found if block.language in languages]


def phrases():
    """All that is in backquotes, and each line of the blocks that may hold commands."""
    quoted = [re.findall(r"`([^`]+)`", prose(page.read_text())) for page in PAGES]
    lines = [re.sub(r" +#.*", "", block.text).splitlines() for block in blocks("", "sh")]
    return sorted({" ".join(phrase.split()) for group in quoted + lines for phrase in group})


def check_transcript(block, folder, variables, set_up=""):
    """Runs a `console` block's commands in one shell, beside the manual's whole programs.

    Each must print what follows it on the page, where a line of "..." stands for any lines. Each
    must also succeed, unless the page shows an error from the `shoal` command.
    """
    for program in blocks("cpp", "python"):
        if program.file:
            (folder / program.file).write_text(program.text)
    steps = re.findall(r"^\$ (.*)\n((?:(?!\$ ).*\n)*)", block.text, re.M)
    # A null byte follows each command's output, and another its exit status.
    lines = [f"{command}\nprintf '\\0%d\\0' $?" for command, _ in steps]
    result = subprocess.run(
        ["bash", "-o", "pipefail", "-c", "\n".join([set_up, *lines])],
        cwd=folder,
        env=variables,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        timeout=600,
    )
    fields = result.stdout.split("\0")
    assert steps and len(fields) == 2 * len(steps) + 1, result.stdout
    for (command, shown), printed, status in zip(steps, fields[:-1:2], fields[1::2], strict=True):
        pattern = r"(?:.*\n)*".join(map(re.escape, re.split(r"^\.\.\.\n", shown, flags=re.M)))
        report = f"$ {command}\nexited with {status} and printed:\n{printed}"
        assert re.fullmatch(pattern, printed), f"{report}but {block.name} shows:\n{shown}"
        is_error = shown.startswith("shoal: ") and not shown.startswith("shoal: serving ")
        assert (status != "0") == is_error, report
