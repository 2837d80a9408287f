"""Stubs for the C++ bindings. See include/shoal/{layout,redistribution,infer,summaries}.hpp."""

from collections.abc import Sequence
from typing import TypeAlias, TypedDict

_Ints: TypeAlias = Sequence[int]
_Box: TypeAlias = list[tuple[int, int]]
# A peer, the boxes sent to it, and those received from it.
_Transfer: TypeAlias = tuple[int, list[_Box], list[_Box]]
# An address, a count of elements, and their type.
_Memory: TypeAlias = tuple[int, int, str]

class LayoutError(ValueError): ...

class Mesh:
    def __init__(self, shape: _Ints, names: Sequence[str], ranks: _Ints, /) -> None: ...
    def ranks(self) -> list[int]: ...
    def axis(self, name: str, /) -> int: ...
    def group(self, rank: int, axes: _Ints, /) -> list[int]: ...
    def layout(self, text: str, /) -> Layout: ...

class Layout:
    def __init__(
        self,
        mesh: Mesh,
        dimensions: Sequence[tuple[_Ints, _Ints, _Ints]],
        partial_axes: _Ints,
        partial_op: str,
        /,
    ) -> None: ...
    def dimensions(self) -> list[tuple[list[int], list[int], list[int]]]:
        """Each dimension's axes, segments and cuts."""
    def partial_axes(self) -> list[int]: ...
    def partial_op(self) -> str: ...
    def tensor_map(self) -> list[list[int]]: ...
    def example_shape(self) -> list[int]: ...

class TensorSpec:
    def __init__(self, shape: _Ints, layout: Layout, type: str, /) -> None: ...
    def shape(self) -> list[int]: ...
    def layout(self) -> Layout: ...
    def intervals(self, dimension: int, rank: int, /) -> list[tuple[int, int]]: ...
    def local_shape(self, rank: int, /) -> list[int]: ...
    def draw_text(self) -> str: ...

class _Facts(TypedDict):
    inputs: list[TensorSpec]
    outputs: list[TensorSpec]
    masked_dimension: int | None
    divisor: int | None
    collectives: list[str]
    bytes_received: int

class OperatorPlan:
    def __init__(
        self,
        op: str,
        inputs: Sequence[TensorSpec],
        arguments: Sequence[tuple[str, object]],
        policy: str,
        /,
    ) -> None: ...
    def facts(self) -> _Facts: ...
    def merges(self, rank: int, /) -> list[tuple[list[int], list[int], int, int]]:
        """Each merge's dimensions, axes and count, and the bytes of the rank's summary."""
    def ranges(self, rank: int, /) -> list[tuple[int, int, int, int]]:
        """For each output a dimension, and a local start, stop and step."""
    def bytes_received_by(self, rank: int, /) -> int: ...

def steps(
    source: TensorSpec, target: Layout, rank: int, /
) -> list[tuple[str, list[_Transfer], TensorSpec, TensorSpec, bool]]:
    """Each step's collective or "", transfers, source and target, and whether it fills gaps."""

def draw_svg(tensors: Sequence[TensorSpec], titles: Sequence[str], /) -> str: ...
def register_rule(op: str, text: str, /) -> None: ...
def summarise_topk(
    plan: OperatorPlan, rank: int, local: _Memory, largest: bool, summary: _Memory, /
) -> None: ...
def finish_topk(
    plan: OperatorPlan,
    rank: int,
    gathered: _Memory,
    largest: bool,
    values: _Memory,
    indices: _Memory,
    /,
) -> None: ...
def summarise_layer_norm(
    plan: OperatorPlan, rank: int, local: _Memory, summary: _Memory, /
) -> None: ...
def finish_layer_norm(
    plan: OperatorPlan,
    rank: int,
    gathered: _Memory,
    local: _Memory,
    weight: _Memory,
    bias: _Memory,
    eps: float,
    out: _Memory,
    statistics: _Memory,
    /,
) -> None: ...
