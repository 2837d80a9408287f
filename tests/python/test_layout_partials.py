"""Partial sums give torch's value where their parts alone would overflow, or cancel to NaN."""

import math
import warnings

import pytest
import shoal
import torch
from layouts import counting, line, mesh_of, numbers
from ranks import on_ranks, run_job
from shoal import LayoutError, distribute
from torch.nn import functional
from torch.testing import assert_close

# Each half of a row overflows float16, but no row does.
LARGE = torch.tensor([[4e4, 4e4, -4e4, -3e4], [6e4, 1e4, -6e4, -1e4]]).half()
ONES = torch.ones(4, 3).half()


def under_autocast(x):
    with torch.autocast("cpu", torch.float16):
        return functional.linear(x.float(), ONES.T.float(), torch.ones(3))


@pytest.mark.usefixtures("first_use")
@pytest.mark.parametrize("backend", ["shoal", "gloo"])
def test_float16_parts_do_not_overflow(backend):
    def body():
        warnings.simplefilter("ignore")
        x = distribute(LARGE, line().layout(None, "a"))
        for call in (
            lambda x: x.sum(),
            lambda x: x.sum(1, dtype=torch.float16).mean(),
            lambda x: x.mean(1) * 4,
            lambda x: x @ ONES,
            lambda x: functional.linear(x, ONES.T, ONES[0]),
            lambda x: torch.addmm(ONES[0], x, ONES, alpha=2),
            lambda x: -x.sum(1).clone().view(2, 1).t()[:, 1:] / 2 + x.sum(1),
            lambda x: torch.cat([x.sum(1), x.sum(1).mul_(2)]).cumsum(0),
            lambda x: x.sum(1).float() + x.sum(1).abs().flip(0),
            lambda x: x.sum(1) * numbers(2),
            lambda x: x.sum(1).add_(1).relu_(),
            lambda x: torch.zeros_like(x.sum(1)).add_(x.sum(1)),
            lambda x: x.sum(1).to("cpu", copy=True).half(),
            lambda x: (x.abs() * 0 + torch.tensor([512, 512, 2**-9, 2**-9]).half()).prod(1) * 1,
            under_autocast,
        ):
            found, expected = call(x), call(LARGE)
            if not expected.isfinite().all():
                expected = call(LARGE.float()).half()
            assert (found.dtype, found.itemsize) == (expected.dtype, expected.itemsize)
            assert_close(found.full(), expected)
        with shoal.policy("strict"):
            total = (x @ ONES).sum(0) * 2
        with counting() as received:
            assert total.tolist() == ((LARGE @ ONES).sum(0) * 2).tolist()
        assert len(received) == 1

        leaves = LARGE.clone().requires_grad_(), x.requires_grad_()
        for leaf in leaves:
            (leaf @ ONES).backward(numbers(2, 3).half())
        assert_close(x.grad.full(), leaves[0].grad)

    run_job(body, 2, backend)


@on_ranks(3, 4)
def test_a_partial_sum_times_infinity_or_over_zero():
    mesh = line() if len(line().ranks) == 3 else mesh_of((2, 2))
    whole = torch.tensor([[3.0, 0, -1], [-3, 1, 0], [1, 0, -1], [5, -2, 4]])
    # On two axes, only one pair of ranks sees the infinities and the zeros.
    factor = torch.tensor([math.inf, -math.inf, 2, 3])
    for dtype in (torch.float32, torch.float16, torch.int64):
        x = distribute(whole.to(dtype), mesh.layout("b" if mesh.shape[1:] else None, "a"))
        for call in (
            lambda x: x.sum(1) * math.inf,
            lambda x: x.sum(1) / 0,
            lambda x: x.sum(1) * factor,
            lambda x: factor * x.sum(1),
            lambda x: x.sum(1) / (1 / factor),
            lambda x: (x * 1.0).sum(1).mul_(factor),
            lambda x: x.float().sum(1, True) @ factor[None],
            lambda x: torch.add(x.sum(1) * 1.0, x.sum(1) * 1.0, alpha=math.inf),
        ):
            assert_close(call(x).full(), call(whole.to(dtype)), equal_nan=True)
    with shoal.policy("strict"):
        assert (x.sum(1) * numbers(4)).sharding.partial
        with pytest.raises(LayoutError, match="by infinity"):
            x.sum(1) * torch.full((4,), math.inf)
