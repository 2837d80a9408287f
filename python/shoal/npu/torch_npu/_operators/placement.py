"""Where the experts of the MoE operators live, and how `shoal.moe` is told so."""

from dataclasses import dataclass

import torch
from torch import Tensor

from torch_npu._operators.checks import Checker


@dataclass
class Placement:
    """Ids number the routed experts, then the zero experts, then the copy experts.

    `shoal.moe` sees `per_rank` slots on every rank. A shared expert has its rank's first slot, and
    every token chooses it. The library's own shared ranks would skip a token that chose only zero
    and copy experts.
    """

    rank: int
    ranks: int
    routed: int
    zero: int
    copy: int
    shared_ranks: int
    shared: int

    def __post_init__(self) -> None:
        if self.shared_ranks == 0:
            self.shared = 0

    def check(self, check: Checker) -> None:
        if not 0 <= self.shared_ranks < self.ranks:
            limit = f"0 to {self.ranks - 1}"
            raise check.refusal(
                f"shared_expert_rank_num is {self.shared_ranks}, but must be {limit}"
            )
        if self.shared_ranks and (self.shared < 1 or self.shared_ranks % self.shared):
            raise check.refusal(
                f"shared_expert_num is {self.shared}, "
                f"which does not divide shared_expert_rank_num, {self.shared_ranks}"
            )
        holders = self.ranks - self.shared_ranks
        if self.routed < 1 or self.routed % holders:
            raise check.refusal(
                f"moe_expert_num is {self.routed}, "
                f"but must be a positive multiple of {holders} ranks"
            )
        if min(self.zero, self.copy) < 0:
            raise check.refusal("zero_expert_num and copy_expert_num must not be negative")

    @property
    def per_rank(self) -> int:
        return self.routed // (self.ranks - self.shared_ranks)

    @property
    def slots(self) -> int:
        return self.per_rank * self.ranks

    @property
    def local(self) -> int:
        """How many experts this rank holds."""
        return 1 if self.rank < self.shared_ranks else self.per_rank

    @property
    def _replicas(self) -> int:
        return self.shared_ranks // self.shared

    def capacity(self, max_tokens: int, top_k: int) -> int:
        """The most rows that this rank can receive."""
        if self.rank < self.shared_ranks:
            return max_tokens * -(-self.ranks // self._replicas)
        return max_tokens * self.ranks * min(self.per_rank, top_k)

    def choices(self, ids: Tensor, active: Tensor) -> tuple[Tensor, Tensor]:
        """The slots that each token chose, and which of them are sent."""
        sent = active & (ids < self.routed)
        if not self.shared:
            return ids, sent
        holders = range(self.rank % self._replicas, self.shared_ranks, self._replicas)
        shared = ids.new_tensor([holder * self.per_rank for holder in holders]).expand(len(ids), -1)
        slots = torch.cat((ids + self.shared_ranks * self.per_rank, shared), 1)
        return slots, torch.cat((sent, active.any(1, keepdim=True).expand_as(shared)), 1)

    def by_slot(self, table: Tensor) -> Tensor:
        """Rearranges a table that has a row for each shared expert, then for each routed one."""
        if not self.shared:
            return table
        shared = table[: self.shared].repeat_interleave(self._replicas * self.per_rank, 0)
        return torch.cat((shared, table[self.shared :]))
