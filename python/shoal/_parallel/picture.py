"""Draws an explanation as SVG. It has its own background, so any theme can show it."""

import math
from typing import Any
from xml.etree import ElementTree

from shoal._layouts import Layout
from shoal._parallel.memory import Memory
from shoal._parallel.outline import (
    Outline,
    Row,
    call_texts,
    layout_text,
    parameter_texts,
    printable,
    size_text,
    width_of,
    wrapped,
)

_LINE, _LETTER, _MARGIN, _GAP, _ICON, _BAR, _SIZE = 20, 7.3, 14, 16, 14, 80, 58
_INK, _FAINT, _PAPER, _STRIPE, _BLOCK = "#1f2328", "#59636e", "#ffffff", "#f3f5f7", "#dfe7f1"
_ALERT, _WHOLE, _SHARDS = "#b3261e", "#c4cad1", ("#0072b2", "#9fd3f2")
_PASSES = {"forward": "#0072b2", "backward": "#d55e00"}
_PARTS = {
    "parameters": "#00795a",
    "gradients": "#7fd1b5",
    "Adam's state": "#e69f00",
    "activations": "#cc79a7",
}
_MOST_STRIPES = 4


def draw(outline: Outline) -> str:
    return _Picture(outline).svg()


def _span(texts: list[str]) -> float:
    return _LETTER * max(width_of(printable(each)) for each in texts) + _GAP


class _Picture:
    def __init__(self, outline: Outline) -> None:
        self._outline, rows = outline, outline.rows
        self._root = ElementTree.Element("svg", xmlns="http://www.w3.org/2000/svg")
        self._top = _MARGIN
        parameters = [text for row in rows for text, _ in parameter_texts(row.facts)]
        calls = [call for row in rows for call in call_texts(row)]
        widths = {
            "layer": _span(["layer", *("  " * row.depth + row.name for row in rows)]),
            "parameters": _span(["parameters", *parameters]) + _LINE,
            "output": _span(["output", *(layout_text(row.facts.output) for row in rows)]),
            "collectives": _span(["collectives", *(text for text, _, _ in calls)]),
            "received": _SIZE + _BAR + _GAP,
            "memory": _SIZE + _BAR,
        }
        self._lefts, left = {}, float(_MARGIN)
        for title, width in widths.items():
            self._lefts[title], left = left, left + width
        self._width = math.ceil(left + _MARGIN)
        # A block's totals would dwarf the other bars, so they have none.
        single = [row for row in rows if not row.layers]
        self._most_received = max([1, *(x for each in single for _, _, x in call_texts(each))])
        self._most_memory = max([1, *(each.facts.memory.total for each in single)])

    def svg(self) -> str:
        paper = self._box(0, 0, self._width, 0, _PAPER, rx=6, stroke=_WHOLE)
        self._paragraphs(self._outline.heading[:1], font_weight="bold")
        self._paragraphs(self._outline.heading[1:])
        self._top += _LINE // 2
        for title, left in self._lefts.items():
            self._text(left, 0, title, font_weight="bold")
        self._top += _LINE
        for index, row in enumerate(self._outline.rows):
            self._row(row, _BLOCK if row.layers else _PAPER if index % 2 else _STRIPE)
        self._top += _LINE // 2
        self._legend()
        self._paragraphs(self._outline.totals)
        height = self._top + _MARGIN
        paper.set("height", str(height))
        size = {"width": self._width, "height": height, "viewBox": f"0 0 {self._width} {height}"}
        self._root.attrib |= _attributes(**size, font_family="monospace", font_size=12, role="img")
        return ElementTree.tostring(self._root, encoding="unicode")

    def _box(self, x: float, y: float, width: float, height: float, fill: str, **more: Any) -> Any:
        attributes = _attributes(x=x, y=y, width=width, height=height, fill=fill, **more)
        return ElementTree.SubElement(self._root, "rect", attributes)

    def _text(self, x: float, line: int, text: str, fill: str = _INK, **more: Any) -> None:
        attributes = _attributes(x=x, y=self._top + line * _LINE + 14, fill=fill, **more)
        ElementTree.SubElement(self._root, "text", attributes).text = printable(text)

    def _paragraphs(self, texts: list[str], **style: Any) -> None:
        for text in texts:
            for line in wrapped(text, int((self._width - 2 * _MARGIN) / _LETTER)):
                self._text(_MARGIN, 0, line, **style)
                self._top += _LINE

    def _legend(self) -> None:
        left = float(_MARGIN)
        for name, colour in (_PASSES | _PARTS).items():
            self._box(left, self._top + 5, 10, 10, colour)
            self._text(left + 14, 0, name, _FAINT)
            left += 14 + _span([name])
        self._top += _LINE

    def _row(self, row: Row, background: str) -> None:
        facts, lefts = row.facts, self._lefts
        parameters, calls = parameter_texts(facts), call_texts(row)
        height = _LINE * max(1, len(parameters), len(calls))
        self._box(_MARGIN / 2, self._top, self._width - _MARGIN, height, background)
        for depth in range(row.depth):
            self._box(_MARGIN + 2 * depth * _LETTER, self._top, 3, height, _WHOLE)
        weight = "bold" if row.layers else "normal"
        self._text(_MARGIN + 2 * row.depth * _LETTER, 0, row.name, font_weight=weight)
        for line, (text, layout) in enumerate(parameters):
            self._icon(lefts["parameters"], self._top + line * _LINE + 3, layout)
            self._text(lefts["parameters"] + _LINE, line, text, _INK if layout else _FAINT)
        for line, (text, backward, size) in enumerate(calls):
            self._text(lefts["collectives"], line, text, _ALERT if "no rule: " in text else _INK)
            if size:
                self._size(lefts["received"], line, size)
            if size and not row.layers:
                colour = _PASSES["backward" if backward else "forward"]
                length = max(_BAR * size / self._most_received, 1)
                self._box(
                    lefts["received"] + _SIZE, self._top + line * _LINE + 5, length, 10, colour
                )
        self._size(lefts["memory"], 0, facts.memory.total)
        if row.layers:
            self._text(lefts["parameters"], 0, f"{row.layers} layers")
        else:
            colour = _INK if facts.output else _FAINT
            self._text(lefts["output"], 0, layout_text(facts.output), colour)
            self._memory_bar(facts.memory)
        self._top += height

    def _size(self, left: float, line: int, size: int) -> None:
        self._text(left + _SIZE - 6, line, size_text(size), text_anchor="end")

    def _memory_bar(self, memory: Memory) -> None:
        left = self._lefts["memory"] + _SIZE
        for size, colour in zip(memory, _PARTS.values(), strict=True):
            if length := _BAR * size / self._most_memory:
                self._box(left, self._top + 5, length, 10, colour)
                left += length

    def _icon(self, left: float, top: float, layout: Layout | None) -> None:
        """Rows stand for the first dimension's shards, and columns for those of the others."""
        dimensions = layout._core.dimensions() if layout else []
        lengths = layout.mesh.shape if layout else ()
        shards = [math.prod(lengths[axis] for axis in axes) for axes, _, _ in dimensions]
        rows, columns = (min(math.prod(x), _MOST_STRIPES) for x in (shards[:1], shards[1:]))
        width, height = _ICON / columns, _ICON / rows
        for row in range(rows):
            for column in range(columns):
                colour = _SHARDS[(row + column) % 2] if rows * columns > 1 else _WHOLE
                self._box(left + column * width, top + row * height, width, height, colour)


def _attributes(**named: Any) -> dict[str, str]:
    return {
        name.replace("_", "-"): f"{value:.1f}" if isinstance(value, float) else str(value)
        for name, value in named.items()
    }
