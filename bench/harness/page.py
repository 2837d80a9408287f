"""Writes docs/performance.md. Each benchmark has a section there, between a pair of comments."""

import os
import re
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
BUILD = ROOT / "build/release"
PAGE = ROOT / "docs/performance.md"


def machine() -> str:
    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    return f"{len(os.sched_getaffinity(0))} cores of {model[1] if model else os.uname().machine}"


def publish(section: str, paragraphs: list[str]) -> None:
    figures = "\n\n".join(paragraphs)
    print(figures, end="\n\n")
    opening, closing = f"<!-- {section} -->", f"<!-- /{section} -->"
    before, rest = PAGE.read_text().split(opening)
    PAGE.write_text(f"{before}{opening}\n{figures}\n{closing}{rest.split(closing)[1]}")
