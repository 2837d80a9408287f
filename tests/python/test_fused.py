"""The fused calls on tensors, against torch in float64."""

import pytest
import torch
import torch.distributed as dist
from ranks import need_onednn, on_ranks, run_job
from shoal import fused

TOLERANCES = {torch.float16: 2e-3, torch.bfloat16: 2e-2, torch.float32: 1e-5}


def every_ranks(seed, dtype, *shape):
    generator = torch.Generator().manual_seed(seed)
    return torch.randn(dist.get_world_size(), *shape, generator=generator).to(dtype)


def check(result, expected, dtype):
    assert result.dtype == dtype
    scale = TOLERANCES[dtype] * (expected.abs().max().item() if expected.numel() else 0)
    torch.testing.assert_close(result.double(), expected, rtol=0, atol=scale)


@on_ranks(1, 2, 3, 8)
def test_the_add_and_the_norm_match_float64():
    rank = dist.get_rank()
    for dtype in TOLERANCES:
        for shape in ((0, 5), (7, 3, 11), (240, 256)):
            parts = every_ranks(1, dtype, *shape)
            other = every_ranks(2, dtype, *shape).flatten(0, 1)
            gathered = torch.empty_like(other)
            total = fused.all_gather_add(parts[rank], other, gather_out=gathered)
            assert torch.equal(gathered, parts.flatten(0, 1))
            assert torch.equal(total, gathered + other)
            assert torch.equal(fused.all_gather_add(parts[rank], other, out=other), total)

            residual, weight = every_ranks(3, dtype, *shape)[0], every_ranks(4, dtype, shape[-1])[0]
            exact = parts.double().sum(0) + residual
            normed, total = fused.all_reduce_add_rms_norm(
                parts[rank], residual, weight, 0.5, sum_out=residual
            )
            assert total is residual
            check(total, exact, dtype)
            check(normed, torch.rms_norm(exact, shape[-1:], weight.double(), 0.5), dtype)


def check_products():
    rank, size = dist.get_rank(), dist.get_world_size()
    for dtype in TOLERANCES:
        lefts = every_ranks(5, dtype, 2 * size, 3, 37)
        weights, biases = every_ranks(6, dtype, 19, 37), every_ranks(7, dtype, 19)
        exact = sum(
            map(torch.nn.functional.linear, lefts.double(), weights.double(), biases.double())
        )
        for right in (weights[rank].t(), weights[rank].t().contiguous()):
            own = (lefts[rank], right, biases[rank])
            check(fused.matmul_all_reduce(*own), exact, dtype)
            check(fused.matmul_reduce_scatter(*own), exact.chunk(size)[rank], dtype)
            product = fused.all_gather_matmul(lefts[rank], right)
            check(product, lefts.flatten(0, 1).double() @ right.double(), dtype)


@pytest.mark.usefixtures("first_use")
def test_the_products_match_float64():
    need_onednn()
    for size in (1, 2, 3, 8):
        run_job(check_products, size)


def codes(seed, *shape):
    generator = torch.Generator().manual_seed(seed)
    size = (dist.get_world_size(), *shape)
    return torch.randint(-128, 128, size, generator=generator, dtype=torch.int8)


def check_int8_products():
    rank, size = dist.get_rank(), dist.get_world_size()
    lefts, weights = codes(1, 2 * size, 3, 37), codes(2, 19, 37)
    by_row, by_column = every_ranks(3, torch.float32, 2 * size, 3), codes(4, 19) / 4096
    biases = codes(5, 19).int() * 100
    for dtype, scale, bias in (
        (torch.bfloat16, by_column.bfloat16(), biases),
        (torch.float16, by_column.view(torch.int32).long(), biases.float()),
        (torch.float32, by_column[:, None], biases),
    ):
        addends = every_ranks(6, dtype, 2 * size, 3, 19)
        own = (lefts[rank], weights[rank].t(), bias[rank])
        scales = {"row_scale": by_row[rank], "column_scale": scale[rank]}
        scales |= {} if dtype == torch.bfloat16 else {"out_dtype": dtype}

        def scaled(source, whose):
            sums = lefts[source].long() @ weights[whose].long().t() + biases[whose]
            return sums.double() * by_row[source, ..., None] * by_column[whose]

        exact = sum(scaled(each, each) + addends[each] for each in range(size))
        check(fused.matmul_all_reduce(*own, **scales, addend=addends[rank]), exact, dtype)
        part = fused.matmul_reduce_scatter(*own, **scales, addend=addends[rank])
        check(part, exact.chunk(size)[rank], dtype)
        gathered, addend = torch.zeros_like(lefts).flatten(0, 1), addends.flatten(0, 1)
        product = fused.all_gather_matmul(*own, **scales, addend=addend, gather_out=gathered)
        check(product, torch.cat([scaled(each, rank) for each in range(size)]) + addend, dtype)
        assert torch.equal(gathered, lefts.flatten(0, 1))

    # Unscaled, into a float32 `out`: exact.
    out = fused.matmul_all_reduce(lefts[rank], weights[rank].t(), out=torch.empty(2 * size, 3, 19))
    assert torch.equal(out.long(), (lefts.long() @ weights.long().mT[:, None]).sum(0))


def check_int8_weights():
    rank, size = dist.get_rank(), dist.get_world_size()
    for dtype, rows, count in ((torch.bfloat16, 1, 19), (torch.float16, 50, 1)):
        lefts, weights = every_ranks(1, dtype, rows * size, 37), codes(2, 37, 19)
        scales, offsets = every_ranks(3, dtype, count) / 64, every_ranks(4, dtype, count) * 20
        rights = (weights.double() + offsets[:, None]) * scales[:, None]
        own = (lefts[rank], weights[rank])
        extras = {"antiquant_scale": scales[rank], "antiquant_offset": offsets[rank]}
        exact = (lefts.double() @ rights).sum(0)
        check(fused.matmul_all_reduce(*own, **extras), exact, dtype)
        check(fused.matmul_reduce_scatter(*own, **extras), exact.chunk(size)[rank], dtype)
        product = fused.all_gather_matmul(*own, **extras)
        check(product, lefts.flatten(0, 1).double() @ rights[rank], dtype)


@pytest.mark.usefixtures("first_use")
@pytest.mark.parametrize("checks", [check_int8_products, check_int8_weights])
def test_scaled_products_match_float64(checks):
    need_onednn()
    run_job(checks, 3)


def check_scaled_gradients(wrap):
    rank = dist.get_rank()
    xs, addends = every_ranks(1, torch.float32, 4, 5), every_ranks(2, torch.float32, 8, 3)
    weights, scales, offsets = codes(3, 5, 3), codes(4, 3) / 1024, codes(5, 3) / 8
    lefts, by_row = codes(6, 4, 5), codes(7, 4) / 1024
    factors = every_ranks(8, torch.float32, 4, 3)

    def calls(x, addend):
        right, scale = weights[rank], scales[rank]
        rows = {"row_scale": by_row[rank], "out_dtype": torch.float32}
        wide = fused.all_gather_matmul(lefts[rank], right, addend=addend, **rows)
        extras = {"antiquant_scale": scale, "antiquant_offset": offsets[rank]}
        return fused.matmul_reduce_scatter(x.repeat(2, 1), right, addend=wide, **extras)

    own = [each[rank].clone().requires_grad_() for each in (xs, addends)]
    result = wrap(calls)(*own)
    (result * factors[rank]).sum().backward()

    xs.requires_grad_(), addends.requires_grad_()
    wides = lefts.flatten(0, 1).float() @ weights.float() * by_row.view(8, 1) + addends
    rights = (weights + offsets[:, None]) * scales[:, None]
    expected = (xs.repeat(1, 2, 1) @ rights + wides).sum(0).view(2, 4, 3)
    (expected * factors).sum().backward()
    torch.testing.assert_close(
        [result, own[0].grad, own[1].grad],
        [expected[rank], xs.grad[rank], addends.grad[rank]],
        rtol=1e-4,
        atol=1e-3,
    )


def check_missing_gradients():
    left, learnt = codes(1, 2, 2)[0], torch.ones(2, requires_grad=True)
    for role in ("bias", "row_scale", "column_scale"):
        with pytest.raises(NotImplementedError, match="no gradient for a scale"):
            fused.matmul_all_reduce(left, left, **{role: learnt}).sum().backward()


@pytest.mark.usefixtures("first_use")
@pytest.mark.parametrize("compiler", [None, "aot_eager"])
def test_scaled_products_have_gradients_and_compile(compiler):
    need_onednn()
    # Once here, and not in every forked rank.
    import torch._dynamo

    def wrap(calls):
        return torch.compile(calls, fullgraph=True, backend=compiler) if compiler else calls

    run_job(lambda: (check_scaled_gradients(wrap), check_missing_gradients()), 2)


@on_ranks(1)
def test_bad_scales_are_refused_by_name():
    x, q, two = torch.ones(2, 2), torch.ones(2, 2, dtype=torch.int8), torch.ones(2)
    for words, left, right, extras in (
        ("need an int8 input", x, q, {"antiquant_scale": two, "row_scale": two}),
        ("need a float input and int8 other", x, x, {"antiquant_scale": two}),
        ("need a float input and int8 other", q, q, {"antiquant_offset": two}),
        ("needs an antiquant_scale", x, q, {}),
        ("the input is torch.int8, but other is torch.float32", q, x, {}),
        (r"row_scale has shape \(2, 2\), but needs \(2,\) or one", q, q, {"row_scale": x}),
        (r"column_scale has shape \(2, 1\)", q, q, {"column_scale": two[:, None]}),
        ("row_scale is torch.float16, not float32", q, q, {"row_scale": two.half()}),
        ("bias is torch.int8, not int32", q, q, {"bias": q[0]}),
        ("but bias is torch.float16", x, x, {"bias": two.half()}),
        (r"bias has shape \(1, 2\)", x, x, {"bias": two[None]}),
        ("out_dtype is torch.int32, not float16", q, q, {"out_dtype": torch.int32}),
        ("must be the input's torch.float32", x, x, {"out_dtype": torch.float16}),
        ("addend is torch.float32, not bfloat16", q, q, {"addend": x}),
        (r"addend has shape \(2,\)", x, x, {"addend": two}),
        ("out is torch.float32, not float16", q, q, {"out_dtype": torch.float16, "out": x}),
    ):
        with pytest.raises(ValueError, match=words):
            fused.matmul_all_reduce(left, right, **extras)


@on_ranks(3)
def test_fusions_take_strided_tensors_and_subgroups():
    pair = dist.new_group([0, 2])
    if dist.get_rank() == 1:
        with pytest.raises(ValueError, match="not in the group"):
            fused.all_gather_add(torch.ones(1), torch.ones(2), group=pair)
        return
    part = (torch.arange(6.0) + 10 * dist.get_rank()).view(3, 2).t()
    out = torch.empty(3, 4).t()
    fused.all_gather_add(part, torch.ones(()).expand(4, 3), group=pair, out=out)
    assert out.tolist() == [[1, 3, 5], [2, 4, 6], [21, 23, 25], [22, 24, 26]]


@on_ranks(2)
def test_bad_arguments_are_refused_by_name_and_change_nothing():
    x, wide = torch.ones(3, 4), torch.ones(6, 4)
    fp8 = torch.float8_e4m3fn
    for words, call in {
        r"other has shape \(3, 4\), but needs \(6, 4\)": lambda: fused.all_gather_add(x, x),
        "but other is torch.float16": lambda: fused.all_gather_add(x, wide.half()),
        "float8_e4m3fn": lambda: fused.all_gather_add(x.to(fp8), wide.to(fp8)),
        "overlap": lambda: fused.all_gather_add(x, wide, out=wide, gather_out=wide),
        "does not divide among 2": lambda: fused.matmul_reduce_scatter(x, x.t()),
        "not 1 and 2": lambda: fused.all_gather_matmul(x[0], x.t()),
        "torch.float64, not float16": lambda: fused.matmul_all_reduce(x.double(), x.t().double()),
        "weight has shape": lambda: fused.all_reduce_add_rms_norm(x, x, x),
        "epsilon is -1": lambda: fused.all_reduce_add_rms_norm(x, x, x[0], -1),
    }.items():
        with pytest.raises((ValueError, dist.DistBackendError), match=words):
            call()
    assert torch.equal(fused.all_gather_add(x, wide), 2 * wide)


@on_ranks(1, backend="gloo")
def test_another_backend_is_refused():
    with pytest.raises(ValueError, match='backend is "gloo", not "shoal"'):
        fused.all_gather_add(torch.ones(1), torch.ones(1))
