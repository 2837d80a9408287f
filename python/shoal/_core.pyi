"""Stubs for the C++ bindings. See docs/python.md, and the headers in include/shoal."""

from collections.abc import Sequence
from typing import (
    Any,
    Generic,
    Literal,
    Protocol,
    SupportsIndex,
    TypeAlias,
    TypedDict,
    TypeVar,
    final,
)

from typing_extensions import Buffer, Unpack

_Ints: TypeAlias = Sequence[int]
_Box: TypeAlias = list[tuple[int, int]]
# A peer, the boxes sent to it, and those received from it.
_Transfer: TypeAlias = tuple[int, list[_Box], list[_Box]]
# An address, a count of elements, and their type.
_Memory: TypeAlias = tuple[int, int, str]

class _SupportsDLPack(Protocol):
    def __dlpack__(self) -> Any: ...

_Array: TypeAlias = Buffer | _SupportsDLPack
_Op: TypeAlias = Literal["sum", "prod", "min", "max", "avg", "bit_and", "bit_or", "bit_xor"]
_Result = TypeVar("_Result")
_Received = TypeVar("_Received")

class _Indices(Protocol):
    """A sequence or an array of integers."""
    def __len__(self) -> int: ...
    def __getitem__(self, index: int, /) -> SupportsIndex: ...

class _Options(TypedDict, total=False):
    name: str | None
    timeout: float | None
    algorithm: str | None
    reproducible: bool | None

class Error(RuntimeError):
    code: Literal[
        "invalid_argument",
        "unsupported",
        "mismatch",
        "timeout",
        "peer_died",
        "peer_left",
        "aborted",
        "system",
        "forked",
        "cancelled",
    ]

@final
class Handle:
    def wait(self, timeout: float | None = None) -> bool: ...
    def test(self) -> bool: ...
    def cancel(self) -> bool: ...
    @property
    def source(self) -> int | None: ...

class _Calls(Generic[_Result, _Received]):
    def all_reduce(
        self,
        data: _Array,
        out: _Array | None = None,
        op: _Op = "sum",
        quantization: Literal["int8", "fp8"] | None = None,
    ) -> _Result: ...
    def reduce(
        self, data: _Array, out: _Array | None = None, root: int = 0, op: _Op = "sum"
    ) -> _Result: ...
    def broadcast(self, data: _Array, root: int = 0) -> _Result: ...
    def all_gather(self, part: _Array, whole: _Array) -> _Result: ...
    def reduce_scatter(self, whole: _Array, part: _Array, op: _Op = "sum") -> _Result: ...
    def gather(self, part: _Array, whole: _Array | None, root: int = 0) -> _Result: ...
    def scatter(self, whole: _Array | None, part: _Array, root: int = 0) -> _Result: ...
    def all_to_all(self, data: _Array, out: _Array | None = None) -> _Result: ...
    def barrier(self) -> _Result: ...
    def all_gather_v(
        self, part: _Array, whole: _Array, counts: _Indices, offsets: _Indices | None = None
    ) -> _Result: ...
    def reduce_scatter_v(
        self,
        whole: _Array,
        counts: _Indices,
        part: _Array,
        op: _Op = "sum",
        offsets: _Indices | None = None,
    ) -> _Result: ...
    def all_to_all_v(
        self,
        data: _Array,
        counts: _Indices,
        out: _Array,
        out_counts: _Indices,
        offsets: _Indices | None = None,
        out_offsets: _Indices | None = None,
    ) -> _Result: ...
    def send(self, data: _Array, to: int, tag: int = 0) -> _Result: ...
    def recv(self, data: _Array, source: int | None = None, tag: int = 0) -> _Received: ...

@final
class AsyncCalls(_Calls[Handle, Handle]): ...

@final
class Communicator(_Calls[None, int]):
    @property
    def rank(self) -> int: ...
    @property
    def size(self) -> int: ...
    @property
    def name(self) -> str: ...
    @property
    def world_ranks(self) -> tuple[int, ...]: ...
    @property
    def async_(self) -> AsyncCalls: ...
    def subgroup(self, ranks: _Indices, **options: Unpack[_Options]) -> Communicator: ...
    def split(
        self, colour: int | None, /, key: int = 0, **options: Unpack[_Options]
    ) -> Communicator | None: ...
    def shrink(
        self, excluded: _Indices | None = None, **options: Unpack[_Options]
    ) -> Communicator: ...
    def finalize(self) -> None: ...
    def abort(self) -> None: ...
    def set_timeout(self, seconds: float, /) -> None: ...
    def _stragglers(self) -> list[tuple[int, str, float, float, str]]: ...

def init(**options: Unpack[_Options]) -> Communicator: ...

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

def soc_name() -> str: ...
def check_chip_moe(
    call: str,
    dtype: str,
    tokens: int,
    top_k: int,
    hidden: int,
    experts: int,
    shared_ranks: int,
    shared_count: int,
    /,
) -> None: ...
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
