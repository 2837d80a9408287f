"""The arguments and results of `npu_fusion_attention`."""

from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import Tensor

from torch_npu._operators.attention_kernel import Attention, Band, FusionAttention
from torch_npu._operators.checks import FLOATS, Checker
from torch_npu._operators.library import operator

_UNLIMITED = 2**31 - 1
# The chip writes each row's softmax statistics this many times.
_STATISTIC_COPIES = 8
# For the sparse modes that have one, the shape of a mask that stands for a pattern of any size.
_COMPRESSED_MASKS = {2: (2048, 2048), 3: (2048, 2048), 4: (2048, 2048), 6: (3072, 2048)}


def _heads(
    check: Checker, layout: str, heads: int, query: Tensor, key: Tensor, value: Tensor
) -> tuple[int, int]:
    """Checks the shapes. Returns a head's size, and the number of key heads."""
    for role, tensor in (("query", query), ("key", key), ("value", value)):
        check.dimensions(role, tensor, len(layout))
        check.dtype(role, tensor, query.dtype)
    if heads < 1 or (
        query.size(2) % heads if "H" in layout else query.size(layout.index("N")) != heads
    ):
        shape = tuple(query.shape)
        raise check.refusal(f"head_num is {heads}, which does not fit a {layout} query of {shape}")
    size = query.size(2) // heads if "H" in layout else query.size(-1)
    if size == 0:
        raise check.refusal("the query's heads are empty")
    kv_heads = key.size(2) // size if "H" in layout else key.size(layout.index("N"))
    if kv_heads < 1 or heads % kv_heads:
        raise check.refusal(f"key has {kv_heads} heads, which does not divide head_num, {heads}")
    needed = dict(zip(layout, key.shape, strict=True))
    needed |= {"B": query.size(layout.find("B")), "H": kv_heads * size, "D": size}
    check.shape("key", key, tuple(needed[axis] for axis in layout))
    width = value.size(-1) // kv_heads * kv_heads if "H" in layout else value.size(-1)
    check.shape("value", value, (*key.shape[:-1], width))
    return size, kv_heads


def _lengths(check: Checker, role: str, ends: Sequence[int] | None, tokens: int) -> list[int]:
    if ends is None or len(ends) == 0:
        raise check.refusal(f"the layout TND needs {role}")
    lengths = [int(end - start) for start, end in pairwise([0, *ends])]
    if min(lengths) < 0 or sum(lengths) != tokens:
        raise check.refusal(
            f"{role} is {list(ends)}, but must be running sums that end at {tokens}"
        )
    return lengths


def _band(sparse_mode: int, before: int, after: int, has_mask: bool) -> Band | None:
    if sparse_mode == 0 and has_mask and min(before, after) < _UNLIMITED:
        return Band(before, after, from_bottom_right=False)
    if sparse_mode == 4:
        return Band(before, after, from_bottom_right=True)
    return Band(_UNLIMITED, 0, from_bottom_right=sparse_mode != 2) if sparse_mode >= 2 else None


def _statistic(call: Attention, values: Tensor, softmax_layout: str) -> Tensor:
    """As BNS8 or TN8. By default the latter's memory holds each sequence as NS8."""
    if call.layout != "TND":
        (values,) = call.by_query(values)
    elif softmax_layout != "TND":
        values = torch.cat([each.flatten() for each in call.by_query(values)]).view_as(values)
    return values.expand(*values.shape[:-1], _STATISTIC_COPIES).contiguous()


@operator
def npu_fusion_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    head_num: int,
    input_layout: str,
    pse: Tensor | None = None,
    padding_mask: Tensor | None = None,
    atten_mask: Tensor | None = None,
    scale: float = 1.0,
    keep_prob: float = 1.0,
    pre_tockens: int = _UNLIMITED,
    next_tockens: int = _UNLIMITED,
    inner_precise: int = 0,
    prefix: Sequence[int] | None = None,
    actual_seq_qlen: Sequence[int] | None = None,
    actual_seq_kvlen: Sequence[int] | None = None,
    sparse_mode: int = 0,
    gen_mask_parallel: bool = True,
    sync: bool = False,
    softmax_layout: str = "",
    sink: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor, Tensor, int, int, int]:
    """`dropout(softmax((query @ key.T + pse) * scale)) @ value`. A true mask entry hides a key.

    Also returns the softmax's maxima and sums, an empty tensor, and dropout's seed, offset and
    number of elements. `inner_precise`, `gen_mask_parallel` and `sync` only tune the chip.
    """
    check, layout = Checker("npu_fusion_attention"), input_layout.upper()
    check.on_one_npu({"query": query, "key": key, "value": value}, pse=pse, atten_mask=atten_mask)
    check.absent(padding_mask=padding_mask, sink=sink)
    check.one_of("input_layout", layout, "BSH", "SBH", "BSND", "BNSD", "TND")
    check.one_of("softmax_layout", softmax_layout, "", "TND")
    check.dtype("query", query, *FLOATS)
    check.dtype("atten_mask", atten_mask, torch.bool, torch.uint8)
    check.dtype("pse", pse, *FLOATS)
    if sparse_mode not in range(7):
        raise check.lack(f"sparse_mode {sparse_mode}")
    if not 0 < keep_prob <= 1:
        raise check.refusal(f"keep_prob is {keep_prob}, but must be above 0 and at most 1")
    size, kv_heads = _heads(check, layout, head_num, query, key, value)

    if layout == "TND":
        if pse is not None:
            raise check.lack("pse with the layout TND")
        heights = _lengths(check, "actual_seq_qlen", actual_seq_qlen, len(query))
        widths = _lengths(check, "actual_seq_kvlen", actual_seq_kvlen, len(key))
        if len(heights) != len(widths):
            raise check.refusal("actual_seq_qlen and actual_seq_kvlen differ in length")
        scores_shape: tuple[int, ...] = (max(heights), max(widths))
    else:
        if actual_seq_qlen is not None or actual_seq_kvlen is not None:
            raise check.refusal("actual_seq_qlen and actual_seq_kvlen need the layout TND")
        batch, height, width = (
            query.size(layout.index("B")),
            *(each.size(layout.index("S")) for each in (query, key)),
        )
        heights, widths, scores_shape = (
            [height] * batch,
            [width] * batch,
            (batch, head_num, height, width),
        )

    call = Attention(layout, size, head_num, kv_heads, heights, widths, scale, keep_prob)
    call.band = _band(sparse_mode, pre_tockens, next_tockens, atten_mask is not None)
    if atten_mask is not None and atten_mask.shape != _COMPRESSED_MASKS.get(sparse_mode):
        check.broadcasts("atten_mask", atten_mask, scores_shape)
        call.mask = torch.atleast_2d(atten_mask.bool())
    if pse is not None:
        check.dimensions("pse", pse, 2, 3, 4)
        check.broadcasts("pse", pse, scores_shape)
    if sparse_mode >= 5:
        if prefix is None or len(prefix) != len(heights):
            raise check.refusal(f"sparse_mode {sparse_mode} needs a prefix for each sequence")
        call.prefix = torch.tensor(prefix, device=query.device)
    elif prefix is not None:
        raise check.refusal("prefix needs sparse_mode 5 or 6")
    if keep_prob < 1:
        call.seed = int(torch.randint(2**62, (), device=query.device))

    out, *statistics = FusionAttention.apply(call, query, key, value, pse)
    largest, total = (_statistic(call, each, softmax_layout) for each in statistics)
    elements = head_num * sum(rows * keys for rows, keys in zip(heights, widths, strict=True))
    return out, largest, total, query.new_empty(0), call.seed, 0, elements
