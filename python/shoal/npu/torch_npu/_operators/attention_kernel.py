"""Attention and its gradients, in float32, a block of query rows at a time.

The backward pass computes the scores again, so memory grows with a sequence's length and not with
its square.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

_BLOCK_ROWS = 128


class Band(NamedTuple):
    """A query sees the keys from `before` behind its diagonal to `after` ahead of it."""

    before: int
    after: int
    from_bottom_right: bool


@dataclass
class Attention:
    """A call's checked arguments, but for the tensors that have gradients."""

    layout: str
    head_size: int
    heads: int
    kv_heads: int
    # The lengths of the sequences that the layout TND packs.
    query_lengths: list[int]
    key_lengths: list[int]
    scale: float
    keep_prob: float
    seed: int = 0
    band: Band | None = None
    # For each sequence, how many leading keys are seen whatever the band.
    prefix: Tensor | None = None
    mask: Tensor | None = None

    def _batches(self, tensor: Tensor, heads: int, lengths: list[int]) -> list[Tensor]:
        """Views of shape BNSD: one in all, or with TND one for each sequence."""
        if self.layout == "TND":
            return [each.transpose(0, 1)[None] for each in tensor.split(lengths)]
        if self.layout in ("BSH", "SBH"):
            tensor = tensor.unflatten(2, (heads, -1))
        axes = self.layout.replace("H", "ND")
        return [tensor.permute([axes.index(axis) for axis in "BNSD"])]

    def by_query(self, tensor: Tensor) -> list[Tensor]:
        return self._batches(tensor, self.heads, self.query_lengths)

    def by_key(self, tensor: Tensor) -> list[Tensor]:
        return self._batches(tensor, self.kv_heads, self.key_lengths)

    def grouped(self, block: Tensor) -> Tensor:
        """Joins the rows of the query heads that share a key head, so that no key is repeated."""
        return block.unflatten(1, (self.kv_heads, -1)).flatten(2, 3)

    def per_head(self, block: Tensor) -> Tensor:
        return block.unflatten(2, (self.heads // self.kv_heads, -1)).flatten(1, 2)


class _Block(NamedTuple):
    batch: int
    rows: slice
    keys: slice
    scores: Tensor
    # Dropout's factor for each score.
    kept: Tensor | None


def _part(tensor: Tensor, rows: slice, keys: slice) -> Tensor:
    """A block of a tensor that broadcasts to the scores."""
    every = slice(None)
    return tensor[
        ..., rows if tensor.size(-2) > 1 else every, keys if tensor.size(-1) > 1 else every
    ]


def _hide_outside_band(call: Attention, band: Band, block: _Block, shift: int) -> None:
    rows, keys, device = block.rows, block.keys, block.scores.device
    columns = torch.arange(keys.start, keys.stop, device=device)
    ahead = columns - torch.arange(rows.start + shift, rows.stop + shift, device=device)[:, None]
    hidden = (ahead > band.after) | (ahead < -band.before)
    if call.prefix is not None:
        prefix = call.prefix[block.batch] if call.layout == "TND" else call.prefix
        hidden = hidden & (columns >= prefix.view(-1, 1, 1, 1))
    block.scores.masked_fill_(hidden, -torch.inf)


def _blocks(
    call: Attention, queries: list[Tensor], keys: list[Tensor], pse: Tensor | None
) -> Iterator[_Block]:
    """The masked scores. Both passes get the same blocks, with the same dropout."""
    band, generator = call.band, None
    if call.keep_prob < 1:
        generator = torch.Generator(queries[0].device).manual_seed(call.seed)
    for batch, (query, key) in enumerate(zip(queries, keys, strict=True)):
        height, width = query.size(2), key.size(2)
        shift = width - height if band and band.from_bottom_right else 0
        for first in range(0, height, _BLOCK_ROWS):
            rows, seen = slice(first, min(first + _BLOCK_ROWS, height)), slice(0, width)
            if band and call.prefix is None:
                start, stop = first + shift - band.before, rows.stop + shift + band.after
                seen = slice(max(start, 0), min(stop, width))
            if seen.start >= seen.stop:
                continue
            scores = call.per_head(call.grouped(query[:, :, rows]) @ key[:, :, seen].mT)
            if pse is not None:
                scores += _part(pse, rows, seen)
            scores *= call.scale
            if call.mask is not None:
                scores.masked_fill_(_part(call.mask, rows, seen), -torch.inf)
            kept = None
            if generator is not None:
                kept = torch.empty_like(scores).bernoulli_(call.keep_prob, generator=generator)
                kept /= call.keep_prob
            block = _Block(batch, rows, seen, scores, kept)
            if band:
                _hide_outside_band(call, band, block, shift)
            yield block


class FusionAttention(torch.autograd.Function):  # type: ignore[misc]
    """Also returns each row's largest score, and its sum of `exp(score - largest)`.

    Those have the query's layout, with one value for a head. A row that sees no key is zero.
    """

    @staticmethod
    def forward(
        ctx: Any, call: Attention, query: Tensor, key: Tensor, value: Tensor, pse: Tensor | None
    ) -> tuple[Tensor, Tensor, Tensor]:
        leading, lowest = query.shape[:-1], torch.finfo(torch.float32).min
        joins_heads = query.size(-1) // call.head_size
        width = value.size(-1) * joins_heads // (key.size(-1) // call.head_size)
        out = query.new_zeros(*leading, width)
        largest = query.new_full((*leading, joins_heads), lowest, dtype=torch.float32)
        total = torch.zeros_like(largest)
        queries, outs, largests, totals = map(call.by_query, (query.float(), out, largest, total))
        keys, values = call.by_key(key.float()), call.by_key(value.float())
        with torch.autocast("npu", enabled=False):
            for batch, rows, seen, scores, kept in _blocks(call, queries, keys, pse):
                row_max = scores.amax(-1, keepdim=True).clamp_(min=lowest)
                weights = scores.sub_(row_max).exp_()
                row_sum = weights.sum(-1, keepdim=True)
                if kept is not None:
                    weights *= kept
                weighted = call.per_head(call.grouped(weights) @ values[batch][:, :, seen])
                # The sum is at least 1, unless the row sees nothing.
                outs[batch][:, :, rows] = weighted / row_sum.clamp(min=1)
                largests[batch][:, :, rows], totals[batch][:, :, rows] = row_max, row_sum
        ctx.call = call
        ctx.save_for_backward(query, key, value, pse, largest, total)
        ctx.mark_non_differentiable(largest, total)
        return out, largest, total

    @staticmethod
    @torch.autograd.function.once_differentiable  # type: ignore[misc]
    def backward(ctx: Any, grad: Tensor, *_: Tensor) -> tuple[Tensor | None, ...]:
        call: Attention = ctx.call
        query, key, value, pse, largest, total = ctx.saved_tensors
        query, key, value = query.float(), key.float(), value.float()
        d_query, d_key, d_value = map(torch.zeros_like, (query, key, value))
        d_pse = torch.zeros_like(pse, dtype=torch.float32) if ctx.needs_input_grad[4] else None
        by_query = query, d_query, grad.float(), largest, total.clamp(min=1)
        queries, d_queries, grads, largests, totals = map(call.by_query, by_query)
        keys, d_keys, values, d_values = map(call.by_key, (key, d_key, value, d_value))
        with torch.autocast("npu", enabled=False):
            for batch, rows, seen, scores, kept in _blocks(call, queries, keys, pse):
                weights = scores.sub_(largests[batch][:, :, rows]).exp_()
                weights /= totals[batch][:, :, rows]
                d_out = call.grouped(grads[batch][:, :, rows])
                dropped = weights if kept is None else weights * kept
                d_values[batch][:, :, seen] += call.grouped(dropped).mT @ d_out
                d_scores = call.per_head(d_out @ values[batch][:, :, seen].mT).mul_(dropped)
                d_scores.sub_(weights * d_scores.sum(-1, keepdim=True)).mul_(call.scale)
                if d_pse is not None:
                    part = _part(d_pse, rows, seen)
                    part += d_scores.sum_to_size(part.shape)
                d_scores = call.grouped(d_scores)
                d_queries[batch][:, :, rows] = call.per_head(d_scores @ keys[batch][:, :, seen])
                d_keys[batch][:, :, seen] += d_scores.mT @ call.grouped(queries[batch][:, :, rows])
        return None, d_query, d_key, d_value, d_pse
