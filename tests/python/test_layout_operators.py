"""The families of operators: right on torch's own samples, and with no needless collective."""

import functools
import math
import warnings
from random import Random
from unittest import mock

import pytest
import shoal
import torch
import torch.distributed as dist
from layouts import Case, check, counting, line, mesh_of, numbers, quarters, random_layout
from ranks import on_ranks, run_job
from shoal import distribute
from shoal._tensor import calls
from shoal._tensor.ops import families
from torch.nn import functional
from torch.testing import assert_close

pytestmark = pytest.mark.in_child


@pytest.mark.usefixtures("first_use")
def test_samples_of_torchs_operators_are_right_and_mostly_need_no_collective():
    # Importing torch's database changes its global settings, which other tests must not inherit.
    import operator_count
    from operator_sweep import op_db, sweep

    def named(name):
        return [op for op in op_db if op.name == name]

    def compare(shape):
        outcomes, faults = sweep(Random(str(shape)).sample(op_db, 20), mesh_of(shape), 0, 1)
        assert not faults and outcomes["right"] > 40

    def count():
        warnings.simplefilter("ignore")
        library = operator_count.ShoalTensors()
        ops = Random(0).sample([x for x in op_db if torch.float32 in x.supported_dtypes("cpu")], 40)
        assert sum(operator_count.counts(library, op, 20) for op in ops) >= 28
        assert not operator_count.counts(library, *named("masked_select"), 20)

    def notice_a_broken_rule():
        assert not sweep(named("cumprod"), line(), 0, 6)[1]
        calls._look_up.cache_clear()
        with mock.patch.dict(calls.RULES, cumprod=lambda call: families.trailing((0,), call)):
            assert sweep(named("cumprod"), line(), 0, 6)[1]

    for shape in (2,), (3,), (2, 2):
        run_job(functools.partial(compare, shape), math.prod(shape))
    run_job(count, 2, "gloo")
    run_job(notice_a_broken_rule, 2)


def common_cases(random):
    """Each is planned by `infer` as it runs."""

    def x(*shape):
        return quarters(random, *shape)

    def index(length, *shape):
        return (quarters(random, *shape, low=0) * 4).long() % length

    def case(op, *inputs, space=torch, **arguments):
        return Case(lambda *given: getattr(space, op)(*given, **arguments), inputs, op, arguments)

    def indexed(op, *inputs):
        return Case(lambda a, *rest: getattr(a, op)(1, *rest), inputs, op, {"dim": 1})

    def layer(op, *inputs, **arguments):
        return case(op, *inputs, space=functional, **arguments)

    for equation, shapes in {
        "bhqd,bhkd->bhqk": [(2, 3, 4, 5), (2, 1, 3, 5)],
        "...ij,j": [(3, 2, 5), (5,)],
        "ii...->i": [(3, 3, 4)],
    }.items():
        operands, named = [x(*each) for each in shapes], {"equation": equation}
        yield Case(lambda *given, e=equation: torch.einsum(e, *given), operands, "einsum", named)
    yield case("baddbmm", x(1, 5), x(3, 2, 4), x(3, 4, 5), beta=0.5)
    yield case("addbmm", x(2, 5), x(3, 2, 4), x(3, 4, 5))
    yield case("outer", x(3), x(5))
    for dim in (1, (0, 2), None):
        yield case("var", x(3, 5, 2) + 1e6, dim=dim)
        yield case("std_mean", x(3, 5, 2), dim=dim, keepdim=True, correction=0)
        yield case("any", x(3, 2, 2) > 2, dim=dim)
        yield case("all", x(3, 2, 2) > -2, dim=dim)
        order = random.choice([1, 2, 3, -1, math.inf])
        yield case("vector_norm", x(3, 5, 2) + 0.1, space=torch.linalg, ord=order, dim=dim)
    yield indexed("gather", x(3, 5, 4), index(5, 3, 2, 3))
    yield indexed("scatter_add", x(3, 5, 4), index(5, 3, 2, 4), x(3, 2, 4))
    yield indexed("index_select", x(3, 5), index(5, 4))
    yield indexed("index_add", x(3, 5), index(5, 4), x(3, 4))
    yield case("repeat", x(3, 4), space=torch.Tensor, repeats=(2, 1, 3))
    yield case("repeat_interleave", x(2, 3, 4), repeats=2, dim=1)
    yield case("roll", x(3, 4), shifts=1, dims=1)
    yield layer("pad", x(3, 4, 5), pad=(2, -1, 0, 0), value=2.0)
    yield layer("conv1d", x(3, 6, 7), x(6, 2, 3), x(6), groups=3, padding="same")
    yield layer("conv2d", x(1, 3, 6, 5), x(4, 3, 2, 3), x(4), stride=2, padding=(1, 0))
    yield layer("conv_transpose1d", x(2, 4, 3), x(4, 3, 2), x(6), groups=2, stride=2)
    yield layer("max_pool2d", x(2, 3, 6, 7), kernel_size=3, stride=2, ceil_mode=True)
    yield layer("adaptive_avg_pool1d", x(2, 3, 7), output_size=3)
    for reduction in ("none", "sum", "mean"):
        yield layer("mse_loss", x(7), x(7), reduction=reduction)
        loss = layer(
            "nll_loss", x(5, 3), index(3, 5), x(3) + 4, reduction=reduction, ignore_index=1
        )
        loss.constant = (2,)
        yield loss
    yield Case(lambda table, ids: table[ids - 2], [x(5, 3), index(5, 4, 2)])
    yield Case(lambda a, rows, at: a[rows, 1:, at], [x(3, 4, 5), index(3, 2, 1), index(5, 3)])
    for accumulate in (False, True):

        def put(a, values, accumulate=accumulate):
            a = a.clone()
            if accumulate:
                return a.index_put_((torch.tensor([2, 0, 2]),), values.sum(1, True), True)
            a[:, [3, 0]] = values
            return a

        yield Case(put, [x(3, 4, 5), x(3, 2, 5)])


@pytest.mark.usefixtures("first_use")
@pytest.mark.parametrize("shape", [(3,), (2, 2)], ids=str)
def test_common_operators_run_as_infer_plans_them(shape):
    def body():
        warnings.filterwarnings("error", "shoal: no rule")
        random, mesh = Random(str(shape)), mesh_of(shape)
        for case in [*common_cases(random), *common_cases(random)]:
            layouts = [random_layout(random, mesh, each.shape, ()) for each in case.inputs]
            try:
                assert check(random, case, layouts)
            except Exception as error:
                raise AssertionError(f"{case.op} {case.arguments} {layouts}") from error

    run_job(body, math.prod(shape))


@on_ranks(2)
def test_what_models_do_needs_no_collective():
    ids, image = torch.tensor([[3, 0], [1, 1]]), numbers(3, 4, 2, 2)
    for call, text in [
        (lambda x: x.repeat_interleave(2, 1), "-, a, -, -"),
        (lambda x: torch.einsum("bhqd,bhkd->bhqk", x, x), "-, a, -, -"),
        (lambda x: x[ids], "a, -, -, -"),
        (lambda x: x[torch.arange(2), ids[0]], "-, -, -, a"),
        (lambda x: functional.conv2d(x, image), "a, -, -, -"),
        (lambda x: functional.conv2d(x, image[:2, :2], groups=2), "-, a, -, -"),
        (lambda x: x[:, :, 0, 0].clone().addmm_(numbers(4, 3), numbers(3, 4)), "a, -, -, -"),
        (lambda x: torch.linalg.det(x @ x.mT), "-, a, -, -"),
        (lambda x: torch.fft.rfft2(x), "a, -, -, -"),
    ]:
        whole = numbers(4, 4, 3, 4)
        with shoal.policy("strict"), counting() as received:
            found = call(distribute(whole, shoal.Layout(line(), text)))
        assert not received and "a" in str(found.sharding)
        assert_close(found.full(), call(whole))


@on_ranks(2)
def test_results_are_views_and_have_strides_as_in_torch():
    for call in (
        lambda x: x.diagonal(0, 1, 2),
        lambda x: x.unfold(2, 2, 2),
        lambda x: torch.einsum("bij->jbi", x),
        lambda x: x.tensor_split(2, 1)[1],
        lambda x: torch.linalg.inv(x),
        lambda x: x.mT.flip(1),
    ):
        x = distribute(whole := numbers(3, 4, 4), line().layout("a", None, None))
        found, expected = call(x), call(whole)
        assert found.stride() == expected.stride()
        found.mul_(2), expected.mul_(2)
        assert_close((found.full(), x.full()), (expected, whole))


@on_ranks(2)
def test_parts_of_a_half_precision_sum_do_not_overflow():
    whole = torch.tensor([[[200.0, 200, -200, -199]]])
    for dtype in (torch.float16, torch.float32):
        x = distribute(whole.to(dtype), line().layout(None, None, "a"))
        ones = torch.full((1, 4, 1), 200, dtype=dtype)
        with torch.autocast("cpu", torch.float16, enabled=dtype == torch.float32):
            products = torch.einsum("bmk,bkn", x, ones), torch.baddbmm(ones[0, 0] * 0, x, ones)
        assert all(each.dtype == torch.float16 and each.item() == 200 for each in products)


@on_ranks(3)
def test_batch_norm_trains_on_a_sharded_batch():
    whole = numbers(2, 3, 4) * 3 + 1
    for text in ("a, -, -", "-, a, -"):
        found = []
        for x in (whole, distribute(whole, shoal.Layout(line(), text))):
            norm = torch.nn.BatchNorm1d(3)
            (trained := norm(x)).sin().sum().backward()
            results = trained, norm.eval()(x), norm.weight.grad, norm.running_mean, norm.running_var
            found.append([each.tolist() for each in results])
        assert_close(*found, rtol=1e-4, atol=1e-5)


@on_ranks(2)
def test_writing_to_a_whole_tensor_gathers_only_what_is_written():
    warnings.simplefilter("error")
    cache, keys, at = torch.zeros(4, 50), numbers(4, 1).requires_grad_(), torch.tensor([7])
    sharded = distribute(keys, line().layout("a", None))
    with counting() as received:
        cache.index_copy_(1, at, sharded)
    assert received == [8] and torch.equal(cache, torch.zeros(4, 50).index_copy(1, at, keys))
    (cache * numbers(4, 50)).sum().backward()
    assert torch.equal(keys.grad, numbers(4, 50)[:, at])


@on_ranks(4)
def test_random_operators_agree_on_replicas_and_differ_between_shards():
    warnings.simplefilter("error")
    torch.manual_seed(dist.get_rank())
    x = distribute(torch.ones(64, 8, 2), mesh_of((2, 2)).layout("a", None, None))
    for drawn in (
        x.clone().exponential_(),
        torch.normal(0, x),
        functional.dropout1d(x),
        x[..., 0].multinomial(2),
    ):
        parts = [torch.empty_like(drawn.local) for _ in range(4)]
        dist.all_gather(parts, drawn.local.contiguous())
        assert [torch.equal(each, parts[0]) for each in parts] == [True, True, False, False]


@on_ranks(2)
def test_an_empty_shard_of_a_vector_takes_part_in_second_derivatives():
    found, layout = [], shoal.Layout(line(), "a cuts(0)")
    for place in (torch.clone, lambda each: distribute(each, layout)):
        x = numbers(5).requires_grad_()
        total = torch.polar(place(x), place(x + 1)).real.sum()
        (slope,) = torch.autograd.grad(total, x, create_graph=True)
        found.append(torch.autograd.grad(slope.square().sum(), x))
    assert_close(*found)


@on_ranks(2)
def test_a_call_that_torch_refuses_raises_torchs_error():
    x = distribute(numbers(4, 3), line().layout("a", None))
    warnings.simplefilter("ignore")
    for message, call in {
        "does not broadcast": lambda: torch.einsum("ij,jk", x, x),
        "out of range": lambda: x.cumprod(2),
        "index is out of range": lambda: x[torch.tensor([4])],
        "must be .*square": lambda: torch.linalg.inv(x.view(2, 2, 3)),
    }.items():
        with pytest.raises((IndexError, RuntimeError), match=message):
            call()
    dist.barrier()
