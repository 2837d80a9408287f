"""Reads the README and docs/, so that tests take their commands and snippets from the pages."""

import re
import textwrap
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
BLOCK = re.compile(
    r"^```(?P<language>\w*)\n(?P<fenced>(?:.*\n)*?)```$|(?<=\n\n)(?P<indented>(?: {4}.*\n)+)", re.M
)
PYTORCH_JOB = re.compile(r"^(?:shoal run .* python|torchrun) .*", re.M)


@dataclass
class Block:
    name: str  # As "cpp/groups": its page, and the anchor of the heading above it.
    language: str
    text: str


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
