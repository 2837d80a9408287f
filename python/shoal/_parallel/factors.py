"""Works out which dimensions of a model's tensors are the same, and what they are made of.

A dimension starts as a `Factor` with no parts. A reshape shows it to be a product, a slice shows it
to be parts end to end, and an operator equates it with dimensions of other tensors. So a fused QKV
weight's first dimension ends up as (heads x group x width) + (heads x width) + (heads x width).
"""

from collections.abc import Sequence

PRODUCT, SUM = "x", "+"
MOST_SEGMENTS = 64  # A dimension in more parts is sliced by position, as a sequence is.


class Factor:
    """With no `parts`, it is a leaf, which can be sharded unless it must stay `whole`."""

    __slots__ = ("_same_as", "depth", "kind", "length", "parts", "whole")

    def __init__(
        self, length: int, kind: str = "", parts: tuple["Factor", ...] = (), whole: bool = False
    ) -> None:
        self.length, self.kind, self.parts, self.whole = length, kind, parts, whole
        self._same_as: Factor | None = None
        self.depth = 0  # How many cuts and concatenations led to it.

    def find(self) -> "Factor":
        """The one that stands for all that were equated with this."""
        found = self
        while found._same_as:
            found = found._same_as
        if found is not self:
            self._same_as = found
        return found

    def leaves(self) -> list["Factor"]:
        found = self.find()
        if found.parts:
            return [leaf for part in found.parts for leaf in part.leaves()]
        return [found] if found.length > 1 else []

    def keep_whole(self) -> None:
        for leaf in self.leaves():
            leaf.whole = True


def _join(kind: str, first: Factor, second: Factor) -> Factor:
    neutral = 1 if kind == PRODUCT else 0
    if neutral in (first.length, second.length):
        return second if first.length == neutral else first
    length = first.length * second.length if kind == PRODUCT else first.length + second.length
    found = Factor(length, kind, (first, second))
    found.depth = max(first.depth, second.depth) + (kind == SUM)
    if found.depth <= MOST_SEGMENTS:
        return found
    found.keep_whole()
    return Factor(length, whole=True)


def joined(kind: str, parts: Sequence[Factor]) -> Factor:
    """Nests by halves, since a cat may have thousands of parts."""
    if len(parts) == 1:
        return parts[0]
    half = len(parts) // 2
    return _join(kind, joined(kind, parts[:half]), joined(kind, parts[half:]))


def _refined(leaf: Factor, kind: str, *lengths: int) -> tuple[Factor, Factor]:
    first, second = (Factor(each, whole=leaf.whole) for each in lengths)
    first.depth = second.depth = leaf.depth + 1
    leaf.kind, leaf.parts = kind, (first, second)
    return first, second


def _unrelated(factor: Factor, first: int, second: int) -> tuple[Factor, Factor]:
    """No sharding of a dimension survives two uses that take it apart in different ways."""
    factor.keep_whole()
    return Factor(first, whole=True), Factor(second, whole=True)


def divide(factor: Factor, major: int) -> tuple[Factor, Factor]:
    """The major factor of this length, and the minor one."""
    factor, minor = factor.find(), factor.length // major
    if 1 in (major, minor):
        return (Factor(1), factor) if major == 1 else (factor, Factor(1))
    if not factor.parts:
        return _refined(factor, PRODUCT, major, minor)
    first, second = factor.parts
    if factor.kind == PRODUCT and first.length % major == 0:
        outer, inner = divide(first, major)
        return outer, _join(PRODUCT, inner, second)
    if factor.kind == PRODUCT and major % first.length == 0:
        outer, inner = divide(second, major // first.length)
        return _join(PRODUCT, first, outer), inner
    if factor.kind == SUM and first.length % minor == 0:
        (left, inner), (right, other) = (divide(x, x.length // minor) for x in factor.parts)
        equate(inner, other)
        return _join(SUM, left, right), inner
    return _unrelated(factor, major, minor)


def cut(factor: Factor, at: int, refine: bool = True) -> tuple[Factor, Factor]:
    """What lies before an index, and the rest."""
    factor, rest = factor.find(), factor.length - at
    if 0 in (at, rest):
        return (Factor(0), factor) if at == 0 else (factor, Factor(0))
    if not factor.parts:
        if refine and factor.depth < MOST_SEGMENTS:
            return _refined(factor, SUM, at, rest)
        return _unrelated(factor, at, rest)
    first, second = factor.parts
    if factor.kind == SUM and at <= first.length:
        left, right = cut(first, at, refine)
        return left, _join(SUM, right, second)
    if factor.kind == SUM:
        left, right = cut(second, at - first.length, refine)
        return _join(SUM, first, left), right
    if at % second.length == 0:
        left, right = cut(first, at // second.length, refine)
        return _join(PRODUCT, left, second), _join(PRODUCT, right, second)
    return _unrelated(factor, at, rest)


def equate(first: Factor, second: Factor) -> None:
    """The two have the same length."""
    first, second = first.find(), second.find()
    if first is second or first.length < 2:
        return
    if not second.parts or (first.parts and second.kind == PRODUCT):
        first, second = second, first
    if not first.parts:
        if first.whole:
            second.keep_whole()
        first._same_as = second
        return
    at = first.parts[0].length
    # Cutting leaves here would take x[1:] and x[:-1] apart element by element.
    parts = divide(second, at) if first.kind == PRODUCT else cut(second, at, refine=False)
    for ours, theirs in zip(first.parts, parts, strict=True):
        equate(ours, theirs)


def sliced(factor: Factor, start: int, length: int, step: int = 1) -> Factor:
    if step == 1:
        return cut(cut(factor, start)[1], length)[0]
    if length * step != factor.length:
        return _unrelated(factor, length, 1)[0]
    major, minor = divide(factor, length)
    minor.keep_whole()
    return major


def reshaped(dims: Sequence[Factor], shape: Sequence[int]) -> list[Factor]:
    """Takes the shortest runs of old and new dimensions that have the same elements."""
    old, found, rest = iter(dims), [], Factor(1)
    for length in shape:
        while rest.length % length:
            rest = _join(PRODUCT, rest, next(old))
        major, rest = divide(rest, length)
        found.append(major)
    return found


def segments(factor: Factor, leaf: Factor) -> list[tuple[int, int]]:
    """The length of each run of a dimension that holds `leaf` once, and its number of indivisible
    units. What lies between those runs is a single unit."""
    factor = factor.find()
    if factor is leaf or leaf not in factor.leaves():
        return [(factor.length, factor.length if factor is leaf else 1)]
    first, second = factor.parts
    if factor.kind == SUM:
        return segments(first, leaf) + segments(second, leaf)
    if leaf in first.leaves():
        return [(length * second.length, units) for length, units in segments(first, leaf)]
    return segments(second, leaf) * first.length


def majors(factor: Factor, leaf: Factor) -> list[Factor]:
    """The factors by which a dimension repeats `leaf`."""
    factor = factor.find()
    found = [each for part in factor.parts for each in majors(part, leaf)]
    if factor.kind == PRODUCT and leaf in factor.parts[1].leaves():
        found.append(factor.parts[0])
    return found
