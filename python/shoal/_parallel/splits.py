"""`Split`: how one mesh axis divides one dimension of a parameter."""

from collections.abc import Mapping
from typing import NamedTuple

from shoal._layouts import Layout, Mesh


class Split(NamedTuple):
    """The dimension consists of `segments`, each of `units` equal pieces that stay whole, such as
    groups of heads. With `units` of 0, a segment may be cut anywhere."""

    dim: int
    segments: tuple[int, ...]
    units: int = 0


def unit_cuts(units: int, shards: int) -> list[int]:
    """The first unit of each shard but the first. These are chunks, unless a shard would then be
    empty for no reason."""
    chunk = -(-units // shards)
    if chunk * (shards - 1) < units:
        return [shard * chunk for shard in range(1, shards)]
    each, extra = divmod(units, shards)
    return [shard * each + min(shard, extra) for shard in range(1, shards)]


def _cuts(split: Split, shards: int) -> list[int]:
    """Empty where the default chunks are the same."""
    cuts, chunks, start = [], [], 0
    for length in split.segments:
        units = split.units or length
        cuts += [start + unit * (length // units) for unit in unit_cuts(units, shards)]
        chunks += [start + min(x * -(-length // shards), length) for x in range(1, shards)]
        start += length
    return [] if cuts == chunks else cuts


def layout_of(mesh: Mesh, ndim: int, splits: Mapping[str, Split]) -> Layout:
    """`splits` are by the name of the mesh axis. Each has a dimension of its own."""
    axes: list[str | None] = [None] * ndim
    cuts, segments = {}, {}
    for axis, split in splits.items():
        axes[split.dim] = axis
        cuts[split.dim] = _cuts(split, mesh.shape[mesh.names.index(axis)])
        segments[split.dim] = split.segments if len(split.segments) > 1 else ()
    return mesh.layout(*axes, cuts=cuts, segments=segments)
