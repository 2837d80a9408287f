"""`Spec`: the shape, layout and strides of a distributed tensor, as one rank sees them."""

import functools
from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from shoal import _core
from shoal._layouts import Layout, LayoutError, Mesh, from_core, tensor_spec
from shoal._tensor.tags import tag_of

CACHED = 4096
# How a dimension is sharded: its mesh axes, its segments and its cuts.
Dimension = tuple[list[int], list[int], list[int]]
WHOLE: Dimension = [], [], []
_TYPE_OF_SIZE = {1: "uint8", 2: "float16", 4: "float32", 8: "float64", 16: "float64"}


@functools.cache
def type_name(dtype: torch.dtype) -> str:
    """A type that the library lacks is planned for as one of its size."""
    if dtype.is_complex or (dtype.is_floating_point and dtype.itemsize == 1):
        return _TYPE_OF_SIZE[dtype.itemsize]
    return str(dtype).removeprefix("torch.")


class Spec:
    """`spec_of` interns these, so that caches can hash them by identity.

    `strides` are those that torch would give the whole tensor, or None for row-major ones.
    `is_slice` says that it may not start where its storage does. `upcast` says that the tensor is
    float16, but its local part is held in float32.
    """

    def __init__(
        self,
        shape: Sequence[int],
        layout: Layout,
        rank: int,
        strides: tuple[int, ...] | None = None,
        is_slice: bool = False,
        upcast: bool = False,
    ) -> None:
        self.strides, self.is_slice, self.upcast = strides, is_slice, upcast
        self.core = tensor_spec(shape, layout)
        self.shape, self.layout, self.mesh, self.rank = torch.Size(shape), layout, layout.mesh, rank
        if rank not in self.mesh.ranks:
            raise LayoutError(f"rank {rank} is not on {self.mesh!r}, so it holds no part")
        self.alone = len(self.mesh.ranks) == 1
        self.local_shape = tuple(self.core.local_shape(rank))
        self.axes = [axes for axes, _, _ in layout._core.dimensions()]
        self.sharded_axes = [axis for axes in self.axes for axis in axes]
        self.partial_axes = layout._core.partial_axes()
        self.partial_op = layout._core.partial_op()
        self.varying_axes = {*self.sharded_axes, *self.partial_axes}  # Along them, parts differ.
        self.replicated = not self.varying_axes

    def partial_over(self, axes: Iterable[int]) -> "Spec":
        """The same shards, as partial sums over just these axes."""
        return self.with_dimensions(*self.dimensions, partial=axes)

    @property
    def dimensions(self) -> list[Dimension]:
        return list(self.layout._core.dimensions())

    def with_dimensions(self, *dimensions: Dimension, partial: Iterable[int] = ()) -> "Spec":
        core = _core.Layout(self.mesh._core, list(dimensions), sorted(partial), "sum")
        return self.with_layout(from_core(self.mesh, core))

    def with_layout(self, layout: Layout) -> "Spec":
        if layout.mesh != self.mesh:
            raise LayoutError(f"a tensor on {self.mesh!r} cannot move to {layout.mesh!r}")
        return spec_of(self.shape, layout, self.rank)

    def resized(self, dim: int, length: int) -> "Spec":
        """A row-major tensor in the same layout, with another length along a whole dimension."""
        shape = list(self.shape)
        shape[dim] = length
        return spec_of(tuple(shape), self.layout, self.rank)

    def with_strides(self, strides: Sequence[int], is_slice: bool = False) -> "Spec":
        given = None if _is_row_major(self.shape, strides) else tuple(strides)
        return _variant(self.compact, given, is_slice, self.upcast)

    def strided_like(self, whole: Tensor, is_slice: bool = False) -> "Spec":
        return self.with_strides(whole.stride(), is_slice)

    def with_upcast(self, upcast: bool) -> "Spec":
        if upcast == self.upcast:
            return self
        return _variant(self.compact, self.strides, self.is_slice, upcast)

    def has_strides_of(self, whole: Tensor) -> bool:
        return all(
            length < 2 or ours == theirs
            for length, ours, theirs in zip(
                self.shape, self.meta.stride(), whole.stride(), strict=True
            )
        )

    def __deepcopy__(self, memo: object) -> "Spec":
        return self

    @functools.cached_property
    def meta(self) -> Tensor:
        """The whole tensor's shape and strides, with no memory."""
        with torch.inference_mode(False):
            if self.strides is None:
                return torch.empty(self.shape, device="meta")
            return torch.empty_strided(self.shape, self.strides, device="meta")

    @functools.cached_property
    def tag(self) -> int:
        return tag_of(tuple(self.shape), str(self.layout), str(self.mesh))

    @functools.cached_property
    def dense(self) -> "Spec":
        """The spec of a copy, which keeps the dimensions' order in memory but not the gaps."""
        return self.strided_like(self.meta.clone())

    @functools.cached_property
    def without_partial(self) -> "Spec":
        """The same shards with no partial axes, which is a gradient's layout."""
        spec = self.partial_over(()) if self.partial_axes else self
        return spec.strided_like(self.dense.meta).with_upcast(self.upcast)

    @functools.cached_property
    def reduced(self) -> "Spec":
        """The spec of a row-major copy with the partial values reduced."""
        return self.without_partial.compact

    @functools.cached_property
    def compact(self) -> "Spec":
        """The spec of a row-major copy."""
        return spec_of(self.shape, self.layout, self.rank)

    @functools.cached_property
    def whole(self) -> "Spec":
        return replicated(self.shape, self.mesh, self.rank)

    @functools.cached_property
    def intervals(self) -> list[list[tuple[int, int]]]:
        return [self.core.intervals(dim, self.rank) for dim in range(len(self.shape))]

    def group(self, axes: Sequence[int]) -> tuple[int, ...]:
        return tuple(self.mesh._core.group(self.rank, axes))

    def to_global(self, dims: Sequence[int], index: Tensor) -> Tensor:
        """Turns row-major indices into the local tensor's `dims` into those of the whole one."""
        *outer, dim = dims
        if outer:
            length = max(self.local_shape[dim], 1)
            rows = self.to_global(outer, index // length)
            return rows * self.shape[dim] + self.to_global([dim], index % length)
        (start, reached), *later = self.intervals[dim]
        found, held = index + start, reached - start
        for start, stop in later:
            found += (index >= held) * (start - reached)
            held, reached = held + stop - start, stop
        return found


@functools.lru_cache(CACHED)
def spec_of(shape: tuple[int, ...], layout: Layout, rank: int) -> Spec:
    return Spec(shape, layout, rank)


def _is_row_major(shape: Sequence[int], strides: Sequence[int]) -> bool:
    expected = 1
    for length, stride in zip(reversed(shape), reversed(strides), strict=True):
        if length > 1 and stride != expected:
            return 0 in shape
        expected *= length
    return True


@functools.lru_cache(CACHED)
def _variant(spec: Spec, strides: tuple[int, ...] | None, is_slice: bool, upcast: bool) -> Spec:
    if strides is None and not is_slice and not upcast:
        return spec
    return Spec(spec.shape, spec.layout, spec.rank, strides, is_slice, upcast)


@functools.lru_cache(CACHED)
def replicated(shape: tuple[int, ...], mesh: Mesh, rank: int) -> Spec:
    return spec_of(shape, mesh.layout(*[None] * len(shape)), rank)


def local_indices(spec: Spec, dim: int, index: Tensor) -> Tensor:
    """Turns global indices of a dimension into local ones, or -1 where another rank holds them."""
    found, held = torch.full_like(index, -1), 0
    for start, stop in spec.intervals[dim]:
        found = torch.where((index >= start) & (index < stop), index + (held - start), found)
        held += stop - start
    return found


def check_indices(index: Tensor, length: int, what: str) -> None:
    """Without this check, each shard would assume that a bad index belongs to another shard."""
    if not index.numel():
        return
    least, most = index.aminmax()
    message = f"{what} is out of range: it must be at least 0 and less than {length}"
    if not index.is_cpu:
        torch._assert_async((least >= 0) & (most < length), message)
    elif least.item() < 0 or most.item() >= length:
        raise IndexError(message)
