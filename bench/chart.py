"""The figures as pictures."""

import math
from collections.abc import Sequence

from jobs import COLLECTIVES, SIZES
from results import Results, size_text

COLOURS = ("#0b6fb8", "#8cc4ea")
LOSS = "#c8372d"
PANEL, GAP, LEFT, TOP, HEIGHT, BAR = 186, 12, 44, 84, 220, 12


def text(x: float, y: float, words: str, size: int = 11, anchor: str = "middle") -> str:
    return f'<text x="{x:.1f}" y="{y:.1f}" font-size="{size}" text-anchor="{anchor}">{words}</text>'


def box(x: float, y: float, width: float, height: float, colour: str) -> str:
    return (
        f'<rect x="{x:.1f}" y="{y:.1f}" width="{width:.1f}" height="{height:.1f}" fill="{colour}"/>'
    )


def document(width: int, height: int, parts: list[str]) -> str:
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {width} {height}" '
        'font-family="sans-serif" fill="#222">\n' + "\n".join(parts) + "\n</svg>\n"
    )


def draw(results: Results, names: Sequence[str], title: str) -> str:
    """A panel for each collective, and bars that start at the rival's speed."""
    ratios = [results.ratio(cell, name) for cell in results.samples for name in names]
    low, high = math.log2(min(0.8, min(ratios) / 1.15)), math.log2(max(ratios) * 1.15)

    def level(ratio: float) -> float:
        return TOP + HEIGHT * (high - math.log2(ratio)) / (high - low)

    width = LEFT + len(COLLECTIVES) * (PANEL + GAP)
    height = TOP + HEIGHT + 44
    parts = [box(0, 0, width, height, "#fff"), text(LEFT, 24, title, 15, "start")]
    legend = [
        (f"{name}: {results.mean(name):.2f}x on average", COLOURS[i])
        for i, name in enumerate(names)
    ]
    for i, (words, colour) in enumerate([*legend, ("slower than the best MPI", LOSS)]):
        parts += [
            box(LEFT + 300 * i, 36, 11, 11, colour),
            text(LEFT + 300 * i + 16, 46, words, 12, "start"),
        ]
    for mark in (0.25, 0.5, 1, 1.5, 2, 3, 4, 6, 8, 12, 16):
        if low <= math.log2(mark) <= high:
            colour = "#333" if mark == 1 else "#e4e4e4"
            parts.append(box(LEFT, level(mark) - 0.5, width - LEFT - GAP, 1, colour))
            parts.append(text(LEFT - 6, level(mark) + 4, f"{mark}x", anchor="end"))
    for panel, collective in enumerate(COLLECTIVES):
        left = LEFT + panel * (PANEL + GAP)
        parts.append(text(left + PANEL / 2, TOP - 8, collective, 13))
        for column, size in enumerate(SIZES):
            middle = left + (column + 0.5) * PANEL / len(SIZES)
            for line, word in enumerate(size_text(size).split()):
                parts.append(text(middle, TOP + HEIGHT + 14 + 12 * line, word, 10))
            for i, name in enumerate(names):
                ratio = results.ratio((collective, size), name)
                top, bottom = sorted((level(ratio), level(1)))
                x = middle + BAR * (i - len(names) / 2)
                parts.append(box(x, top, BAR - 1, bottom - top, COLOURS[i] if ratio >= 1 else LOSS))
    return document(width, height, parts)


def draw_rates(groups: dict[str, tuple[int, list[float]]], names: Sequence[str]) -> str:
    """A bar for each name, inside a grey one for the group's limit."""
    left, length, y, parts = 150, 420, 0, []
    for title, (limit, rates) in groups.items():
        y += 28
        parts.append(text(10, y, title, 13, "start"))
        for name, rate in zip(names, rates, strict=True):
            y += 22
            colour = COLOURS[0 if name == names[-1] else 1]
            parts += [
                box(left, y - 12, length, 16, "#e4e4e4"),
                box(left, y - 12, length * rate / limit, 16, colour),
            ]
            parts += [
                text(left - 8, y, name, 12, "end"),
                text(left + length + 8, y, f"{rate:.0f} Mbit/s", 12, "start"),
            ]
    width = left + length + 90
    return document(width, y + 16, [box(0, 0, width, y + 16, "#fff"), *parts])
