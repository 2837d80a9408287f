"""A mixture of experts in one process, in float64, straight from the definitions."""

from dataclasses import dataclass

import torch
import torch.distributed as dist


@dataclass
class Layer:
    """Every rank's inputs, which each rank makes for itself from one seed."""

    xs: list
    ids: list
    weights: list
    experts: int
    masks: list | None = None
    shared_ranks: int = 0
    shared: int = 1

    @classmethod
    def random(cls, tokens, experts=7, top_k=3, hidden=5, dtype=torch.float32, seed=0, **rest):
        """`tokens` repeats over the ranks."""
        generator = torch.Generator().manual_seed(seed)
        counts = [tokens[rank % len(tokens)] for rank in range(dist.get_world_size())]
        xs = [torch.randn(n, hidden, generator=generator).to(dtype) for n in counts]
        ids = [torch.rand(n, experts, generator=generator).topk(top_k).indices for n in counts]
        weights = [torch.randn(n, top_k, generator=generator) for n in counts]
        return cls(xs, ids, weights, experts, **rest)

    def options(self, rank):
        mask = self.masks and self.masks[rank]
        return {"mask": mask, "shared_ranks": self.shared_ranks, "shared_experts": self.shared}

    def experts_on(self, rank):
        """Shared experts are numbered after the others."""
        if rank < self.shared_ranks:
            return [self.experts + rank // (self.shared_ranks // self.shared)]
        runs = torch.arange(self.experts).tensor_split(len(self.xs) - self.shared_ranks)
        return runs[rank - self.shared_ranks].tolist()

    def choices(self, source, token):
        """(expert, column) for each row that the token becomes."""
        ids = self.ids[source][token].tolist()
        mask = self.masks[source][token].expand(len(ids)) if self.masks else [True] * len(ids)
        routed = [(expert, k) for k, expert in enumerate(ids) if mask[k]]
        shared = range(self.shared if routed and self.shared_ranks else 0)
        return routed + [(self.experts + each, len(ids)) for each in shared]

    def rows_on(self, rank):
        """(expert, source, token, column) for each of the rank's rows, in order."""
        own, copies = self.experts_on(rank), self.shared_ranks // self.shared
        return sorted(
            (expert, source, token, k)
            for source, x in enumerate(self.xs)
            if rank >= self.shared_ranks or source % copies == rank % copies
            for token in range(len(x))
            for expert, k in self.choices(source, token)
            if expert in own
        )

    def dispatched(self, rank):
        rows = [self.xs[source][token] for _, source, token, _ in self.rows_on(rank)]
        return torch.stack(rows) if rows else self.xs[rank][:0]

    def row_experts(self, rank):
        return torch.tensor([row[0] for row in self.rows_on(rank)], dtype=torch.int64)

    def output(self, source, expert):
        """`expert(row, id)` gives an expert's answer."""
        x, weights = self.xs[source], self.weights[source]
        y = torch.zeros(x.shape, dtype=torch.float64)
        for token in range(len(x)):
            for chosen, k in self.choices(source, token):
                is_weighted = weights is not None and chosen < self.experts
                weight = weights[token, k].double() if is_weighted else 1
                y[token] = y[token] + weight * expert(x[token], torch.tensor(chosen)).double()
        return y


def rolled(rows, ids):
    """Experts that differ, but need no rounding in any type."""
    columns = (torch.arange(rows.size(-1)) + ids[..., None]) % rows.size(-1)
    return rows.gather(-1, columns) * (1 - ids[..., None] % 2 * 3).to(rows.dtype)


def assert_rounded_once(found, exact):
    """Within half a step of its type, apart from the error of a sum in float32."""
    half_step = torch.finfo(found.dtype).eps / 2
    torch.testing.assert_close(found.double(), exact, rtol=half_step, atol=1e-5)
