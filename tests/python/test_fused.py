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
