"""The MoE operators, on `shoal.moe`.

Each works out the routing from the expert ids, so nothing is kept between them, and a program may
copy what dispatch returns. `comm_alg` chooses the chip's route, so it changes nothing here.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist
from shoal import _core
from torch import Tensor

from torch_npu._operators.checks import FLOATS, Checker, enforces_chip
from torch_npu._operators.library import operator
from torch_npu._operators.placement import Placement

_ASSIST_WORDS_PER_ROW = 128


class _Call(Checker):
    """What dispatch and combine both check."""

    def __init__(self, name: str, group_ep: str, global_bs: int) -> None:
        super().__init__(name)
        self.process_group = self.group("group_ep", group_ep)
        self.global_bs = global_bs
        self.tokens = self.max_tokens = 0

    @contextmanager
    def on_all_ranks(self) -> Iterator[None]:
        """Makes a check that fails on one rank raise on all, which leaves the group usable."""
        try:
            yield
        except Exception:
            self._gather(-1)
            raise
        counts = self._gather(self.tokens)
        if -1 in counts:
            raise self.refusal(f"rank {counts.index(-1)} refused its call. See its error")
        if min(counts) != max(counts) and not self.global_bs:
            raise self.refusal(f"global_bs is 0, but the ranks have {counts} tokens")
        self.max_tokens = self.global_bs // len(counts) or self.tokens

    def _gather(self, value: int) -> list[int]:
        values = torch.zeros(self.process_group.size(), dtype=torch.int64, device="npu")
        values[self.process_group.rank()] = value
        dist.all_reduce(values, group=self.process_group)
        return list(values.tolist())

    def check_ranks(self, placement: Placement, tp_world_size: int, expert_shard_type: int) -> None:
        rank, ranks = self.process_group.rank(), self.process_group.size()
        if (placement.rank, placement.ranks) != (rank, ranks):
            raise self.refusal(
                f"ep_rank_id is {placement.rank} and ep_world_size {placement.ranks}, "
                f"but this is rank {rank} of {ranks}"
            )
        if tp_world_size not in (0, 1):
            raise self.lack(f"a tp_world_size of {tp_world_size}")
        self.one_of("expert_shard_type", expert_shard_type, 0)
        placement.check(self)

    def check_choices(self, placement: Placement, ids: Tensor, mask: Tensor | None) -> Tensor:
        """Returns which of the ids are active."""
        self.dimensions("expert_ids", ids, 2)
        self.dtype("expert_ids", ids, torch.int32)
        self.tokens = len(ids)
        self.dtype("x_active_mask", mask, torch.bool)
        self.shape("x_active_mask", mask, (self.tokens,), tuple(ids.shape))
        each, rest = divmod(self.global_bs, placement.ranks)
        if self.global_bs and (rest or each < self.tokens):
            raise self.refusal(
                f"global_bs is {self.global_bs}, but must be 0, "
                f"or {placement.ranks} ranks times at least {self.tokens} tokens"
            )
        if mask is None:
            active = torch.ones_like(ids, dtype=torch.bool)
        else:
            active = mask if mask.dim() == 2 else mask[:, None].expand_as(ids)
            if enforces_chip() and mask.dim() == 1 and (mask[1:] > mask[:-1]).any():
                raise self.refusal("the chip needs the true entries of x_active_mask to come first")
        count = placement.routed + placement.zero + placement.copy
        if (is_bad := active & ((ids < 0) | (ids >= count))).any():
            token, column = is_bad.nonzero()[0].tolist()
            raise self.refusal(
                f"expert_ids[{token}, {column}] is {int(ids[token, column])}, "
                f"but must be 0 to {count - 1}"
            )
        # A row that names an expert twice could overflow that rank's expand_x.
        routed = ids.masked_fill(~active | (ids >= placement.routed), -1).sort(1).values
        if (is_repeat := (routed[:, 1:] == routed[:, :-1]) & (routed[:, 1:] >= 0)).any():
            token, column = is_repeat.nonzero()[0].tolist()
            raise self.refusal(f"row {token} of expert_ids has {int(routed[token, column])} twice")
        return active

    def check_rows(self, role: str, rows: Tensor, placement: Placement, top_k: int) -> None:
        self.dimensions(role, rows, 2)
        self.dtype(role, rows, *FLOATS)
        dtype = str(rows.dtype).removeprefix("torch.")
        experts = placement.routed, placement.shared_ranks, placement.shared
        _core.check_chip_moe(self.name, dtype, self.tokens, top_k, rows.size(1), *experts)


class _WithoutGradient(torch.autograd.Function):  # type: ignore[misc]
    """Makes a backward pass through a result fail, where it would silently stop."""

    @staticmethod
    def forward(ctx: Any, name: str, result: list[Tensor], *inputs: Tensor | None) -> Tensor:
        ctx.operator = name
        return result[0].detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> None:
        raise NotImplementedError(f"{ctx.operator} has no gradient. To train, use shoal.moe.")


def _counts_by_source(routing: Any, placement: Placement) -> Tensor:
    """The running sum of the rows over (local expert, source rank)."""
    cells = torch.repeat_interleave(routing.counts) * placement.ranks + routing.origins[:, 0]
    return cells.bincount(minlength=placement.local * placement.ranks).cumsum(0).int()


@operator
def npu_moe_distribute_dispatch_v2(
    x: Tensor,
    expert_ids: Tensor,
    group_ep: str,
    ep_world_size: int,
    ep_rank_id: int,
    moe_expert_num: int,
    *,
    scales: Tensor | None = None,
    x_active_mask: Tensor | None = None,
    expert_scales: Tensor | None = None,
    elastic_info: Tensor | None = None,
    performance_info: Tensor | None = None,
    group_tp: str = "",
    tp_world_size: int = 0,
    tp_rank_id: int = 0,
    expert_shard_type: int = 0,
    shared_expert_num: int = 1,
    shared_expert_rank_num: int = 0,
    quant_mode: int = 0,
    global_bs: int = 0,
    expert_token_nums_type: int = 1,
    comm_alg: str = "",
    zero_expert_num: int = 0,
    copy_expert_num: int = 0,
    const_expert_num: int = 0,
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor]:
    """Sends each token to the experts that it chose.

    Returns expand_x, dynamic_scales, assist_info_for_combine, expert_token_nums, ep_recv_counts,
    tp_recv_counts and expand_scales. Unused rows, and what only the chip's combine reads, are zero.
    """
    from shoal import moe

    call = _Call("npu_moe_distribute_dispatch_v2", group_ep, global_bs)
    experts = moe_expert_num, zero_expert_num, copy_expert_num
    placement = Placement(
        ep_rank_id, ep_world_size, *experts, shared_expert_rank_num, shared_expert_num
    )
    with call.on_all_ranks():
        required = {"x": x, "expert_ids": expert_ids}
        call.on_one_npu(
            required, scales=scales, x_active_mask=x_active_mask, expert_scales=expert_scales
        )
        call.absent(
            elastic_info=elastic_info,
            performance_info=performance_info,
            const_expert_num=const_expert_num or None,
        )
        call.one_of("quant_mode", quant_mode, 0, 2)
        call.one_of("expert_token_nums_type", expert_token_nums_type, 0, 1)
        call.check_ranks(placement, tp_world_size, expert_shard_type)
        active = call.check_choices(placement, expert_ids, x_active_mask)
        call.check_rows("x", x, placement, expert_ids.size(1))
        call.shape("x", x, (call.tokens, x.size(1)))
        call.dtype("expert_scales", expert_scales, torch.float32)
        call.shape("expert_scales", expert_scales, tuple(expert_ids.shape))
        if scales is not None and not quant_mode:
            raise call.refusal("scales needs quant_mode 2")
        call.dtype("scales", scales, torch.float32)
        call.shape("scales", scales, (placement.shared + placement.routed, x.size(1)))

    capacity = placement.capacity(call.max_tokens, expert_ids.size(1))
    expand_x = x.new_empty(capacity, x.size(1), dtype=torch.int8 if quant_mode else x.dtype)
    dynamic_scales = x.new_zeros(capacity, dtype=torch.float32)
    with torch.no_grad():
        slots, sent = placement.choices(expert_ids, active)
        routing = moe.route(slots, placement.slots, call.process_group, mask=sent)
        if quant_mode:
            smoothing = None if scales is None else placement.by_slot(scales)
            rows, _, _ = moe.dispatch(
                x, routing, quantize="int8", smoothing=smoothing, out=expand_x
            )
            dynamic_scales[: routing.num_rows] = rows.scales
        else:
            moe.dispatch(x, routing, out=expand_x)
    expand_x[routing.num_rows :].zero_()
    counts = routing.counts[: placement.local]
    return (
        _WithoutGradient.apply(call.name, [expand_x], x),
        dynamic_scales,
        expert_ids.new_zeros(_ASSIST_WORDS_PER_ROW * capacity),
        counts if expert_token_nums_type else counts.cumsum(0),
        _counts_by_source(routing, placement),
        expert_ids.new_zeros(tp_world_size),
        torch.zeros_like(dynamic_scales),
    )


def _copies(ori_x: Tensor, weights: Tensor, is_copy: Tensor) -> Tensor:
    """What the copy experts add to each token, in float32."""
    total = ori_x * weights.masked_fill(~is_copy, 0).sum(1, keepdim=True)
    return total.masked_fill(~is_copy.any(1, keepdim=True), 0)


@operator
def npu_moe_distribute_combine_v2(
    expand_x: Tensor,
    expert_ids: Tensor,
    assist_info_for_combine: Tensor,
    ep_send_counts: Tensor,
    expert_scales: Tensor,
    group_ep: str,
    ep_world_size: int,
    ep_rank_id: int,
    moe_expert_num: int,
    *,
    tp_send_counts: Tensor | None = None,
    x_active_mask: Tensor | None = None,
    expand_scales: Tensor | None = None,
    shared_expert_x: Tensor | None = None,
    elastic_info: Tensor | None = None,
    ori_x: Tensor | None = None,
    const_expert_alpha_1: Tensor | None = None,
    const_expert_alpha_2: Tensor | None = None,
    const_expert_v: Tensor | None = None,
    performance_info: Tensor | None = None,
    group_tp: str = "",
    tp_world_size: int = 0,
    tp_rank_id: int = 0,
    expert_shard_type: int = 0,
    shared_expert_num: int = 1,
    shared_expert_rank_num: int = 0,
    global_bs: int = 0,
    comm_quant_mode: int = 0,
    comm_alg: str = "",
    zero_expert_num: int = 0,
    copy_expert_num: int = 0,
    const_expert_num: int = 0,
) -> Tensor:
    """Sends each row back, and sums a token's rows in float32, weighted by `expert_scales`."""
    from shoal import moe

    call = _Call("npu_moe_distribute_combine_v2", group_ep, global_bs)
    experts = moe_expert_num, zero_expert_num, copy_expert_num
    placement = Placement(
        ep_rank_id, ep_world_size, *experts, shared_expert_rank_num, shared_expert_num
    )
    with call.on_all_ranks():
        call.on_one_npu(
            {
                "expand_x": expand_x,
                "expert_ids": expert_ids,
                "assist_info_for_combine": assist_info_for_combine,
                "ep_send_counts": ep_send_counts,
                "expert_scales": expert_scales,
            },
            tp_send_counts=tp_send_counts,
            x_active_mask=x_active_mask,
            expand_scales=expand_scales,
            shared_expert_x=shared_expert_x,
            ori_x=ori_x,
        )
        call.absent(
            elastic_info=elastic_info,
            const_expert_alpha_1=const_expert_alpha_1,
            const_expert_alpha_2=const_expert_alpha_2,
            const_expert_v=const_expert_v,
            performance_info=performance_info,
            comm_quant_mode=comm_quant_mode or None,
            const_expert_num=const_expert_num or None,
        )
        call.check_ranks(placement, tp_world_size, expert_shard_type)
        active = call.check_choices(placement, expert_ids, x_active_mask)
        call.check_rows("expand_x", expand_x, placement, expert_ids.size(1))
        call.dtype("assist_info_for_combine", assist_info_for_combine, torch.int32)
        call.dtype("ep_send_counts", ep_send_counts, torch.int32)
        call.dtype("expert_scales", expert_scales, torch.float32)
        call.shape("expert_scales", expert_scales, tuple(expert_ids.shape))
        addend = shared_expert_x
        if addend is not None and addend.dim() == 3:
            addend = addend.flatten(0, 1)
        for role, tokens in (("shared_expert_x", addend), ("ori_x", ori_x)):
            call.dtype(role, tokens, expand_x.dtype)
            call.shape(role, tokens, (call.tokens, expand_x.size(1)))
        if copy_expert_num and ori_x is None:
            raise call.refusal("copy_expert_num needs ori_x")

    with torch.no_grad():
        slots, sent = placement.choices(expert_ids, active)
        routing = moe.route(slots, placement.slots, call.process_group, mask=sent)
        rows = expand_x[: routing.num_rows]
        if copy_expert_num:
            is_copy = active & (expert_ids >= placement.routed + placement.zero)
            copies = _copies(ori_x, expert_scales, is_copy)
            addend = copies if addend is None else copies + addend
        weights = torch.nn.functional.pad(expert_scales, (0, placement.shared), value=1)
        total = moe.combine(rows, routing, weights, addend=addend)
    inputs = expand_x, expert_scales, shared_expert_x, ori_x
    return _WithoutGradient.apply(call.name, [total], *inputs)
