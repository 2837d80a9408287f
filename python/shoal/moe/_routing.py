"""What a routing tells its rank, and where the experts live."""

from typing import Any

from torch import Size, Tensor

# The number of experts, of ranks that hold shared experts, and of those experts.
Placement = tuple[int, int, int]


class Routing:
    """Which rows go where. Any number of `dispatch` and `combine` calls may use it."""

    __slots__ = ("_backend", "_counts", "_links", "_placement", "_shape", "_table")

    def __init__(
        self, backend: Any, placement: Placement, shape: Size, table: Any, counts: Tensor
    ) -> None:
        self._backend, self._placement, self._table = backend, placement, table
        self._shape = shape  # That of the ids.
        # For each dispatch that has a gradient: its link, and a weak reference to its rows' marker.
        self._links: list[tuple[Tensor, Any]] = []
        self._counts = counts

    @property
    def counts(self) -> Tensor:
        """How many rows each of this rank's experts receives, as int64. It is a copy."""
        return self._counts.clone()

    @property
    def num_rows(self) -> int:
        """How many rows this rank receives."""
        return int(self._table.rows())

    @property
    def experts(self) -> range:
        """The ids of this rank's experts, which are none if it holds a shared expert."""
        first = self._table.first_expert()
        return range(first, first + len(self._counts)) if self.shared_expert is None else range(0)

    @property
    def shared_expert(self) -> int | None:
        """The number of the shared expert that this rank holds, if it holds one."""
        is_shared = self._backend.rank() < self._placement[1]
        return self._table.first_expert() if is_shared else None

    @property
    def origins(self) -> Tensor:
        """Each row's source rank, its token there, and the column of its id: `num_rows` x 3.

        Tokens count through all leading dimensions. A shared expert's column is one past the last.
        """
        return self._table.origins().to(self._counts.device)

    def _unlinked(self) -> "Routing":
        """A copy for a graph to keep. With the links, the graph would keep itself alive."""
        return Routing(self._backend, self._placement, self._shape, self._table, self._counts)

    def __repr__(self) -> str:
        return f"Routing(ids={tuple(self._shape)}, experts={self.experts}, rows={self.num_rows})"


def experts_of(rank: int, ranks: int, num_experts: int, shared_ranks: int = 0) -> range:
    """Consecutive runs. If they do not divide evenly, the first ranks have one more."""
    if rank < shared_ranks:
        return range(0)
    index = rank - shared_ranks
    each, extra = divmod(num_experts, ranks - shared_ranks)
    first = index * each + min(index, extra)
    return range(first, first + each + (index < extra))
