"""Arranges a model's modules as rows, with alike layers folded, for the table and the picture."""

import itertools
import unicodedata
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from shoal._layouts import Layout
from shoal._parallel.dry_run import Collective
from shoal._parallel.memory import Memory, added

_UNNAMED = "(model itself)", "(layer itself)"


class ModuleFacts(NamedTuple):
    """Leaves out the module's children. A layout of None stands for a plain tensor."""

    parameters: tuple[tuple[str, Layout | None], ...] = ()
    output: Layout | None = None
    calls: tuple[Collective, ...] = ()
    gathered: tuple[str, ...] = ()
    memory: Memory = Memory()


class Row(NamedTuple):
    """A row with `layers` heads a block, and has its totals. The deeper rows that follow it are
    those of one of its layers."""

    depth: int
    name: str
    facts: ModuleFacts
    layers: int = 0


class Outline(NamedTuple):
    heading: list[str]
    rows: list[Row]
    totals: list[str]


def rows_of(modules: dict[str, ModuleFacts], order_of_calls: Sequence[str]) -> list[Row]:
    children: dict[str, dict[str, str]] = defaultdict(dict)
    for name in (*order_of_calls, *modules):
        while name:
            parent, _, key = name.rpartition(".")
            children[parent].setdefault(key, name)
            name = parent

    def within(name: str, label: str) -> list[Row]:
        facts = modules[name]
        shown = facts.parameters or facts.calls or facts.gathered or facts.memory.total
        rows = [Row(0, label, facts)] if shown else []
        prefix = f"{label}." if label else ""
        numbered = [key for key in children[name] if key.isascii() and key.isdecimal()]
        layers = {key: within(children[name][key], "") for key in numbered}
        groups = {keys[0]: keys for keys in _alike(layers)}
        for key, child in children[name].items():
            if key not in layers:
                rows += within(child, prefix + key)
            elif len(keys := groups.get(key, [])) == 1:
                rows += [_renamed(row, prefix + key) for row in layers[key]]
            elif keys:
                rows += _block(prefix + _span(keys), [layers[each] for each in keys])
        return rows

    # The model's own row has the loss and the buckets of gradients, which come last.
    rows = sorted(within("", ""), key=lambda row: not (row.name or row.depth))
    return [row if row.name else row._replace(name=_UNNAMED[row.depth > 0]) for row in rows]


def _renamed(row: Row, outer: str) -> Row:
    return row if row.depth else row._replace(name=f"{outer}.{row.name}" if row.name else outer)


def _likeness(rows: list[Row]) -> Any:
    """Leaves out the activations, since the first layer saves those that all of them share."""
    return tuple(
        row._replace(
            facts=facts._replace(
                calls=tuple(call._replace(module="") for call in facts.calls),
                memory=facts.memory._replace(activations=0),
            )
        )
        for row in rows
        if (facts := row.facts).parameters or facts.calls or facts.gathered
    )


def _alike(layers: dict[str, list[Row]]) -> Iterator[list[str]]:
    """Groups of layers that follow each other, or that alternate with others."""
    by_likeness = defaultdict(list)
    for key, rows in layers.items():
        if rows:
            by_likeness[_likeness(rows)].append(key)
    for keys in by_likeness.values():
        runs = _runs(keys)
        yield from [keys] if len(runs) > 2 else runs


def _runs(keys: list[str]) -> list[list[str]]:
    runs = itertools.groupby(enumerate(keys), lambda pair: int(pair[1]) - pair[0])
    return [[key for _, key in run] for _, run in runs]


def _span(keys: list[str]) -> str:
    spans = [f"{run[0]}-{run[-1]}" if run[1:] else run[0] for run in _runs(keys)]
    return ",".join(spans if len(spans) < 5 else [*spans[:2], "...", spans[-1]])


def _block(name: str, layers: list[list[Row]]) -> list[Row]:
    """The row of the totals, and then the last layer's."""
    outermost = [row.facts for rows in layers for row in rows if not row.depth]
    calls = tuple(call for each in outermost for call in each.calls)
    totals = ModuleFacts(calls=calls, memory=added(each.memory for each in outermost))
    inner = [row._replace(depth=row.depth + 1) for row in layers[-1]]
    return [Row(0, name, totals, len(layers)), *inner]


def layout_text(layout: Layout | None) -> str:
    return "whole" if layout is None else f"[{layout}]"


def parameter_texts(facts: ModuleFacts) -> list[tuple[str, Layout | None]]:
    """A lone weight needs no name, and nor do parameters that are all whole."""
    names, layouts = zip(*facts.parameters, strict=True) if facts.parameters else ((), ())
    if names == ("weight",) or {*layouts} == {None}:
        return [(layout_text(layouts[0]), layouts[0])]
    return [(f"{name} {layout_text(each)}", each) for name, each in facts.parameters]


def call_texts(row: Row) -> list[tuple[str, bool, int]]:
    """For each kind of collective: what it is, whether it is a backward one, and its bytes."""
    kinds = defaultdict(list)
    for call in row.facts.calls:
        kind = "in all" if row.layers else f"{call.name} {','.join(call.axes)}"
        kinds[call.backward, kind].append(call.bytes_received)
    found = []
    for (backward, kind), sizes in sorted(kinds.items(), key=lambda each: each[0][0]):
        count = f"{len(sizes)} " if sizes[1:] else ""
        found.append((f"{'bwd' if backward else 'fwd'} {count}{kind}", backward, sum(sizes)))
    return found + [(f"no rule: {each}", False, 0) for each in row.facts.gathered]


def size_text(size: float) -> str:
    for unit in ("B", "KB", "MB", "GB", "TB"):
        if size < 999.5 or unit == "TB":
            break
        size /= 1000
    return f"{size:.3g} {unit}" if size < 999.5 else f"{size:.0f} {unit}"


def counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'s' * (count != 1)}"


def printable(text: str) -> str:
    """Escapes control characters, which would break a table's lines and are illegal in XML."""
    return "".join(each if each.isprintable() else repr(each)[1:-1] for each in text)


def width_of(text: str) -> int:
    """The columns that it takes in a font of fixed width."""
    shown = (each for each in text if not unicodedata.combining(each))
    return sum(2 if unicodedata.east_asian_width(each) in "WF" else 1 for each in shown)


def wrapped(text: str, width: int) -> list[str]:
    """Breaks lines after a space or a sign if it can. `textwrap` ignores wide letters."""
    lines, rest = [], printable(text)
    while width_of(rest) > width:
        fits = next(end for end in itertools.count(1) if width_of(rest[: end + 1]) > width)
        end = rest.rfind(" ", 0, fits + 1) + 1 or max(rest.rfind(x, 0, fits) for x in "._,") + 1
        lines.append(rest[: end or fits].rstrip())
        rest = rest[end or fits :]
    return [*lines, rest]
