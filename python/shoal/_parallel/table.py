"""Writes an explanation as a table."""

import itertools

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

_WIDTH, _GAP = 100, "  "
_TITLES = "layer", "parameters", "output", "collectives", "received", "memory"
_FIRST_NUMBER = _TITLES.index("received")
_DEEPEST = 4

Line = tuple[int, tuple[str, ...]]  # The indent, and the cells.


def draw(outline: Outline) -> str:
    lines = [(0, _TITLES), *(line for row in outline.rows for line in _lines_of(row))]
    widths = [max(width_of(cells[at]) for _, cells in lines) for at in range(len(_TITLES))]
    widths[0] = max(indent + width_of(cells[0]) for indent, cells in lines)
    while sum(widths) + len(_GAP) * (len(widths) - 1) > _WIDTH:
        # A broken name is harder to read than a broken phrase.
        widest = max(range(_FIRST_NUMBER), key=lambda at: widths[at] * (1 if at else 0.7))
        widths[widest] -= 1
    titles, *body = (_aligned(*line, widths) for line in lines)
    rule = _GAP.join("-" * each for each in widths)
    above, below = (
        [part for text in texts for part in wrapped(text, _WIDTH)]
        for texts in (outline.heading, outline.totals)
    )
    return "\n".join([*above, "", titles, rule, *body, rule, *below])


def _lines_of(row: Row) -> list[Line]:
    facts, calls = row.facts, call_texts(row)
    columns = (
        [row.name],
        [f"{row.layers} layers"] if row.layers else [text for text, _ in parameter_texts(facts)],
        [] if row.layers else [layout_text(facts.output)],
        [text for text, _, _ in calls],
        [size_text(size) if size else "" for _, _, size in calls],
        [size_text(facts.memory.total)],
    )
    indent = 2 * min(row.depth, _DEEPEST)
    lines = itertools.zip_longest(*columns, fillvalue="")
    return [(indent, tuple(map(printable, cells))) for cells in lines]


def _aligned(indent: int, cells: tuple[str, ...], widths: list[int]) -> str:
    widths = [widths[0] - indent, *widths[1:]]
    lines = []
    for parts in itertools.zip_longest(*map(wrapped, cells, widths), fillvalue=""):
        padded = []
        for column, (text, width) in enumerate(zip(parts, widths, strict=True)):
            space = " " * (width - width_of(text))
            padded.append(text + space if column < _FIRST_NUMBER else space + text)
        lines.append((" " * indent + _GAP.join(padded)).rstrip())
    return "\n".join(lines)
