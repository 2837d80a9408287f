"""Meshes and layouts. Nothing here communicates, or needs PyTorch."""

import operator
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from shoal import _core
from shoal._core import LayoutError as LayoutError

LayoutError.__module__ = "shoal"
LayoutError.__doc__ = "A bad mesh, layout, rule or argument, or a policy's refusal."

Axes = str | Sequence[str] | None


def integers(values: Iterable[int], what: str, bits: int = 64) -> tuple[int, ...]:
    try:
        found = tuple(map(operator.index, values))
    except TypeError:
        raise LayoutError(f"{what} must be a sequence of integers, not {values!r}") from None
    if any(each.bit_length() >= bits for each in found):
        raise LayoutError(f"{what} has a number that is too large: {found}")
    return found


def _names(given: Axes) -> tuple[str, ...]:
    if given is None:
        return ()
    if isinstance(given, str):
        return (given,)
    if isinstance(given, Sequence) and all(isinstance(name, str) for name in given):
        return tuple(given)
    raise LayoutError(f"mesh axes are given by a name, a tuple of names or None, not {given!r}")


class Mesh:
    """Ranks on a grid with named axes. `ranks` is row-major, and by default 0, 1, 2 and so on."""

    __module__ = "shoal"  # Saved files then hold the public name.

    def __init__(
        self, shape: Sequence[int], names: Sequence[str], ranks: Iterable[int] = ()
    ) -> None:
        self._shape, self._names = integers(shape, "a mesh's shape", 32), _names(names)
        self._core = _core.Mesh(self._shape, self._names, integers(ranks, "a mesh's ranks", 32))
        self._ranks = tuple(self._core.ranks())

    @property
    def shape(self) -> tuple[int, ...]:
        return self._shape

    @property
    def names(self) -> tuple[str, ...]:
        return self._names

    @property
    def ranks(self) -> tuple[int, ...]:
        return self._ranks

    def layout(
        self,
        *dimensions: Axes,
        partial: Axes = None,
        op: str = "sum",
        cuts: Mapping[int, Sequence[int]] | None = None,
        segments: Mapping[int, Sequence[int]] | None = None,
    ) -> "Layout":
        """For each dimension of a tensor, the axes that shard it, the major one first.

        The true values are the reduction by `op` of the local ones over the axes in `partial`.
        `cuts` gives, by dimension, where each shard but the first starts. `segments` gives the
        lengths of consecutive parts, each of which is sharded by itself.
        """

        def axes(given: Axes) -> list[int]:
            return [self._core.axis(name) for name in _names(given)]

        def by_dimension(given: Mapping[int, Sequence[int]] | None, what: str) -> list[Any]:
            found: list[Any] = [()] * len(dimensions)
            if not isinstance(given, Mapping | None):
                raise LayoutError(f"{what} must map dimensions to integers, as {{0: (3, 7)}}")
            for dimension, values in (given or {}).items():
                if dimension not in range(-len(found), len(found)):
                    raise LayoutError(f"{what} names dimension {dimension}, which is out of range")
                found[dimension] = integers(values, what)
            return found

        extents = by_dimension(segments, "segments"), by_dimension(cuts, "cuts")
        shardings = list(zip(map(axes, dimensions), *extents, strict=True))
        return from_core(self, _core.Layout(self._core, shardings, axes(partial), op))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Mesh) and self._core == other._core

    def __hash__(self) -> int:
        return hash(self._core)

    def __reduce__(self) -> tuple[Any, ...]:
        return Mesh, (self.shape, self.names, self.ranks)

    def __str__(self) -> str:
        return str(self._core)

    def __repr__(self) -> str:
        ranks = "" if self.ranks == tuple(range(len(self.ranks))) else f", {self.ranks}"
        return f"Mesh({self.shape}, {self.names}{ranks})"


class Layout:
    """How a tensor lies on a mesh. `Mesh.layout` makes one, and this reads what `str` writes."""

    __module__ = "shoal"

    def __init__(self, mesh: Mesh, text: str) -> None:
        self._mesh, self._core = mesh, mesh._core.layout(text)

    @property
    def mesh(self) -> Mesh:
        return self._mesh

    @property
    def tensor_map(self) -> tuple[int | tuple[int, ...], ...]:
        """For each dimension its mesh axis counted from the right, a tuple of several, or -1."""
        return tuple(tuple(axes) if axes[1:] else axes[0] for axes in self._core.tensor_map())

    @property
    def partial(self) -> tuple[str, ...]:
        """The axes over which the local values are yet to be reduced."""
        return tuple(self._mesh.names[axis] for axis in self._core.partial_axes())

    def local_shape(self, shape: Sequence[int], rank: int) -> tuple[int, ...]:
        return tuple(tensor_spec(shape, self).local_shape(rank))

    def draw(self, shape: Sequence[int] | None = None) -> str:
        """Which ranks hold what of a tensor of this shape, or of a small one."""
        return self._example(shape).draw_text()

    def svg(self, shape: Sequence[int] | None = None) -> str:
        """The same as a picture, which notebooks show."""
        return _core.draw_svg([self._example(shape)], [])

    def _example(self, shape: Sequence[int] | None) -> _core.TensorSpec:
        return tensor_spec(self._core.example_shape() if shape is None else shape, self)

    def _repr_svg_(self) -> str:
        return self.svg()

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Layout) and self._core == other._core

    def __hash__(self) -> int:
        return hash(self._core)

    def __reduce__(self) -> tuple[Any, ...]:
        return Layout, (self._mesh, str(self))

    def __str__(self) -> str:
        return str(self._core)

    def __repr__(self) -> str:
        return f"Layout({self._mesh!r}, {str(self)!r})"


def from_core(mesh: Mesh, core: _core.Layout) -> Layout:
    layout = Layout.__new__(Layout)
    layout._mesh, layout._core = mesh, core
    return layout


def checked(layout: object) -> Layout:
    if not isinstance(layout, Layout):
        given = "missing" if layout is None else repr(layout)
        raise LayoutError(f"a tensor's layout is {given}. Make one with `mesh.layout(...)`")
    return layout


def tensor_spec(shape: Sequence[int], layout: Layout, dtype: str = "float32") -> _core.TensorSpec:
    return _core.TensorSpec(integers(shape, "a tensor's shape"), checked(layout)._core, dtype)
