"""The stand-in's fused products and MoE operators, on real ranks, against their definitions."""

import itertools
import os

import pytest
import torch
import torch.distributed as dist
from npus import on_npus
from ranks import need_onednn
from torch.testing import assert_close

HIDDEN, TOP_K = 32, 3


@pytest.fixture
def onednn():
    need_onednn()


def name_of(group=None):
    backend = (group or dist.group.WORLD)._get_backend(torch.device("npu"))
    return backend.get_hccl_comm_name(dist.get_rank())


def check(result, expected, dtype):
    assert (result.dtype, result.device) == (dtype, torch.empty(0).npu().device)
    bound = (2e-2 if dtype == torch.bfloat16 else 2e-3) * expected.abs().max().item()
    assert_close(result.cpu().double(), expected.double(), rtol=0, atol=bound)


@on_npus(3)
def test_the_products_match_float64(onednn):
    import torch_npu

    rank, size, hcom = dist.get_rank(), dist.get_world_size(), name_of()
    torch.manual_seed(0)

    def own(tensor):
        return tensor[rank].npu()

    def check_all(ops, x1, x2, exact, dtype, **named):
        """`exact` has the product of each rank's x1 with each rank's x2."""
        given = own(x1), own(x2), hcom, size
        product, gathered = ops.npu_all_gather_base_mm(*given, **named)
        check(product, exact[:, rank].flatten(0, 1), dtype)
        assert torch.equal(gathered.cpu(), x1.flatten(0, 1))
        again, nothing = ops.npu_all_gather_base_mm(*given, gather_output=False, **named)
        assert torch.equal(again, product) and nothing.numel() == 0
        total = exact.diagonal().sum(-1)
        check(ops.npu_mm_reduce_scatter_base(*given, **named), total.chunk(size)[rank], dtype)
        return total

    codes1 = torch.randint(-128, 128, (size, 2 * size, 40), dtype=torch.int8)
    codes2 = torch.randint(-128, 128, (size, 40, 7), dtype=torch.int8)
    for ops, dtype in (torch_npu, torch.float16), (torch.ops.npu, torch.bfloat16):
        reduce = ops.npu_mm_all_reduce_base
        x1, x2, x3, bias = (
            torch.randn(size, *shape).to(dtype)
            for shape in ((2 * size, 40), (40, 7), (2 * size, 7), (7,))
        )
        exact = x1.double()[:, None] @ x2.double() + bias[:, None]
        total = check_all(ops, x1, x2, exact, dtype, bias=own(bias))
        result = reduce(own(x1)[None], own(x2), hcom, bias=own(bias), x3=own(x3)[None])
        check(result, (total + x3.double().sum(0))[None], dtype)

        for groups, group_size in (1, 0), (2, 32):
            scale, offset = (
                (torch.rand(size, groups, 7) / 9).to(dtype),
                torch.randn(size, groups, 7).to(dtype) * 30,
            )
            of_row = torch.arange(40) // (group_size or 40)
            weights = (codes2.double() + offset[:, of_row]) * scale[:, of_row]
            named = {"antiquant_scale": own(scale), "antiquant_offset": own(offset)}
            result = reduce(own(x1), own(codes2), hcom, antiquant_group_size=group_size, **named)
            check(result, (x1.double() @ weights).sum(0), dtype)

        rows, columns = torch.rand(size, 2 * size, 1) / 9, torch.rand(size, 1, 7).bfloat16().float()
        bias = torch.randint(-9999, 9999, (size, 7), dtype=torch.int32)
        exact = (
            (codes1.double()[:, None] @ codes2.double() + bias[:, None]) * rows[:, None] * columns
        )
        named = {"bias": own(bias), "x1_scale": own(rows), "x2_scale": own(columns)}
        if dtype == torch.float16:
            named["output_dtype"] = dtype
        total = check_all(ops, codes1, codes2, exact, dtype, **named)
        scale = columns.view(torch.int32).long() if dtype == torch.float16 else columns.to(dtype)
        named = {"bias": own(bias), "pertoken_scale": own(rows)[:, 0], "dequant_scale": own(scale)}
        check(reduce(own(codes1), own(codes2), hcom, **named), total, dtype)

    x, reduce = torch.ones(size, size).half().npu(), torch_npu.npu_mm_all_reduce_base
    pair = dist.new_group([0, size - 1])
    if rank in (0, size - 1):
        check(reduce(x, x, name_of(pair)), torch.full((size, size), 2.0 * size), x.dtype)
    for words, call in {
        "x2 is on cpu": lambda: reduce(x, x.cpu(), hcom),
        "reduce_op is 'max'": lambda: reduce(x, x, hcom, reduce_op="max"),
        "npu_mm_all_reduce_base: x3 has shape": lambda: reduce(x, x, hcom, x3=x[0]),
        "implement comm_quant_scale_1": lambda: reduce(x, x, hcom, comm_quant_scale_1=x),
        "needs a dequant_scale": lambda: reduce(x.char(), x.char(), hcom),
        "nobody": lambda: reduce(x, x, "nobody"),
        "world_size is 9": lambda: torch_npu.npu_mm_reduce_scatter_base(x, x, hcom, 9),
        "gather_index is 1": lambda: torch_npu.npu_all_gather_base_mm(
            x, x, hcom, size, gather_index=1
        ),
    }.items():
        with pytest.raises(RuntimeError, match=words):
            call()
    os.environ["SHOAL_SOC"] = "Ascend910B3"
    with pytest.raises(RuntimeError, match="x1 is torch.float32"):
        reduce(x.float(), x.float(), hcom)


def check_moe(ops, dtype, shared_ranks, shared, special, mask_dimensions, quant_mode):
    """A shared expert j is numbered j - shared here, and expert e multiplies its rows by e + 3."""
    rank, size = dist.get_rank(), dist.get_world_size()
    local, replicas = 2, shared_ranks // shared
    experts, shared = local * (size - shared_ranks), shared if shared_ranks else 0
    counts = [5] * size if mask_dimensions == 0 else [5, 1, *[4] * (size - 2)]
    torch.manual_seed(0)
    xs = [torch.randn(count, HIDDEN).to(dtype) for count in counts]
    ids = [torch.rand(count, experts + 2 * special).topk(TOP_K).indices.int() for count in counts]
    if special:
        ids[0][0] = torch.arange(TOP_K) + experts + 1
    masks = [
        [torch.ones(count) > 0, torch.arange(count) < 3, torch.rand(count, TOP_K) < 0.6][
            mask_dimensions
        ]
        for count in counts
    ]
    active = [mask.view(len(mask), -1).expand(-1, TOP_K) for mask in masks]
    ids = [each.masked_fill(~is_active, -7) for each, is_active in zip(ids, active, strict=True)]
    scales = torch.rand(shared + experts, HIDDEN) + 0.5

    def is_sent(expert, source, token):
        if expert < 0:
            return source % replicas == rank % replicas and active[source][token].any()
        return expert in ids[source][token]

    first = (rank - shared_ranks) * local
    mine = [rank // replicas - shared] if rank < shared_ranks else range(first, first + local)
    cells = [
        [(expert, xs[source][t]) for t in range(counts[source]) if is_sent(expert, source, t)]
        for expert, source in itertools.product(mine, range(size))
    ]
    owners = torch.tensor([expert for cell in cells for expert, _ in cell], dtype=torch.int64)
    rows = torch.cat([xs[0][:0], *(row[None] for cell in cells for _, row in cell)])
    capacity = 5 * (-(-size // replicas) if rank < shared_ranks else size * local)

    x, own_ids = xs[rank], ids[rank].npu()
    group = name_of(), size, rank, experts
    common = {
        "x_active_mask": masks[rank].npu() if mask_dimensions else None,
        "global_bs": 5 * size if mask_dimensions else 0,
        "shared_expert_num": shared or 1,
        "shared_expert_rank_num": shared_ranks,
        "zero_expert_num": special,
        "copy_expert_num": special,
    }
    named = (
        {"quant_mode": 2, "scales": scales.npu(), "expert_token_nums_type": 0} if quant_mode else {}
    )
    results = ops.npu_moe_distribute_dispatch_v2(x.npu(), own_ids, *group, **common, **named)
    assert all(each.is_npu for each in results)
    expand_x, dynamic, assist, by_expert, by_source, _, expand_scales = (
        each.cpu() for each in results
    )
    assert (expand_x.shape, assist.shape) == ((capacity, HIDDEN), (128 * capacity,))
    assert dynamic.shape == expand_scales.shape == (capacity,)
    assert (assist.dtype, expand_scales.dtype) == (torch.int32, torch.float32)
    lengths = torch.tensor([len(cell) for cell in cells])
    assert_close(by_source, lengths.cumsum(0).int())
    totals = lengths.view(-1, size).sum(1)
    assert_close(by_expert, totals.cumsum(0) if quant_mode else totals)
    if quant_mode:
        smoothed = rows * scales[owners + shared]
        steps = smoothed.abs().amax(1) / 127
        assert expand_x.dtype == torch.int8
        assert_close(dynamic[: len(rows)], steps)
        assert_close(expand_x[: len(rows)].float(), smoothed / steps[:, None], atol=0.501, rtol=0)
    else:
        assert_close(expand_x[: len(rows)], rows, atol=0, rtol=0)

    answers = torch.full((capacity, HIDDEN), torch.nan, dtype=dtype)
    answers[: len(rows)] = rows * (owners[:, None] + 3)
    weights, (addend, original) = torch.rand(len(x), TOP_K), torch.randn(2, *x.shape).to(dtype)
    expected = addend.double()
    for token, column in active[rank].nonzero().tolist():
        expert = int(ids[rank][token, column])
        if expert < experts:
            expected[token] += weights[token, column] * (x[token] * (expert + 3)).double()
        elif expert >= experts + special:
            expected[token] += weights[token, column] * original[token].double()
    for expert in range(-shared, 0):
        expected += (x * (expert + 3)).double() * active[rank].any(1, keepdim=True)
    given = answers.npu(), own_ids.clone(), assist.npu(), by_source.npu(), weights.npu()
    named = {"shared_expert_x": addend[None].npu(), "ori_x": original.npu()}
    out = ops.npu_moe_distribute_combine_v2(*given, *group, **common, **named)
    assert_close(out.cpu(), expected.to(dtype))


@on_npus(6)
def test_dispatch_and_combine_match_their_definitions():
    import torch_npu

    for index, ((shared_ranks, shared), special, mask_dimensions) in enumerate(
        itertools.product([(0, 3), (4, 1), (4, 2)], (0, 2), (0, 1, 2))
    ):
        ops, dtype = (
            (torch_npu, torch.bfloat16) if index % 4 < 2 else (torch.ops.npu, torch.float16)
        )
        check_moe(ops, dtype, shared_ranks, shared, special, mask_dimensions, index % 2)


@on_npus(2)
def test_a_mistake_on_one_rank_raises_on_all_and_leaves_the_group_usable():
    import torch_npu

    rank, group = dist.get_rank(), name_of()
    good = {
        "x": torch.ones(2, HIDDEN).half().npu(),
        "expert_ids": torch.tensor([[0, 3], [1, 2]]).int().npu(),
        "group_ep": group,
        "ep_world_size": 2,
        "ep_rank_id": rank,
        "moe_expert_num": 4,
    }
    x, ids = good["x"], good["expert_ids"]

    def dispatch(**changes):
        return torch_npu.npu_moe_distribute_dispatch_v2(**good | changes)

    def combine(**changes):
        named = good | {"expert_scales": torch.ones(2, 2).npu()} | changes
        del named["x"]
        return torch_npu.npu_moe_distribute_combine_v2(
            rows, assist_info_for_combine=assist, ep_send_counts=counts, **named
        )

    rows, _, assist, _, counts, _, _ = dispatch(x=x.clone().requires_grad_())
    for call, words, changes in (
        (dispatch, r"expert_ids\[0, 1\] is 4", {"expert_ids": ids + 1}),
        (combine, r"expert_ids\[0, 0\] is -1", {"expert_ids": ids - 1}),
        (dispatch, "row 0 of expert_ids has 0 twice", {"expert_ids": ids * 0}),
        (dispatch, "x is on cpu", {"x": x.cpu()}),
        (dispatch, "expert_ids is torch.int64", {"expert_ids": ids.long()}),
        (dispatch, "ep_rank_id is 0", {"ep_rank_id": 0}),
        (dispatch, "moe_expert_num is 5", {"moe_expert_num": 5}),
        (dispatch, "global_bs is 2", {"global_bs": 2}),
        (dispatch, "scales needs quant_mode 2", {"scales": x}),
        (dispatch, "implement elastic_info", {"elastic_info": ids}),
        (dispatch, "implement a tp_world_size of 2", {"tp_world_size": 2}),
        (combine, "implement comm_quant_mode", {"comm_quant_mode": 2}),
        (combine, "needs ori_x", {"copy_expert_num": 1}),
    ):
        with pytest.raises(RuntimeError, match=words if rank else "rank 1 refused"):
            call(**changes if rank else {})
    with pytest.raises(RuntimeError, match=r"global_bs is 0, but the ranks have \[1, 2\]"):
        dispatch(x=x[: rank + 1], expert_ids=ids[: rank + 1])
    out = combine()
    assert torch.equal(out, 2 * x)
    with pytest.raises(NotImplementedError, match="combine_v2 has no gradient"):
        out.sum().backward()

    os.environ["SHOAL_SOC"] = "Ascend910_9391"
    with pytest.raises(RuntimeError, match="hidden sizes from 1024"):
        dispatch()
    os.environ["SHOAL_SOC"] = "Ascend910B3"
    with pytest.raises(RuntimeError, match="true entries"):
        dispatch(x_active_mask=torch.tensor([False, True]).npu())
    assert torch.equal(dispatch()[0], rows)
