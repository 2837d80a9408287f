"""`shoal.ops`, and it and the fused calls as operators, against one process's arithmetic."""

import itertools
import os
import time

import pytest
import shoal
import torch
import torch.distributed as dist
from ranks import need_onednn, on_ranks, run_job
from shoal import fused, ops
from torch.autograd import forward_ad
from torch.testing import assert_close
from values import rank_and_size

REDUCTIONS = {
    "sum": torch.sum,
    "avg": torch.mean,
    "min": torch.amin,
    "max": torch.amax,
    "prod": torch.prod,
}


def every_ranks(seed, *shape, dtype=torch.float32):
    generator = torch.Generator().manual_seed(seed)
    return torch.randint(-3, 4, (dist.get_world_size(), *shape), generator=generator).to(dtype)


def strided(tensor):
    return torch.stack([tensor, tensor], -1)[..., 0]


@on_ranks(1, 2, 3)
def test_all_reduce_gives_each_reduction_in_place_or_not():
    rank, _ = rank_and_size()
    for shape, (op, reduce) in itertools.product(
        ((), (0, 2), (5, 3), (70001,)), REDUCTIONS.items()
    ):
        inputs = every_ranks(1, *shape)
        for own in (inputs[rank].clone(), strided(inputs[rank])):
            assert_close(ops.all_reduce(own, op=op), reduce(inputs, 0))
            assert torch.equal(own, inputs[rank])
            assert ops.all_reduce_(own, op=op) is own
            assert_close(own, reduce(inputs, 0))


@on_ranks(1, 2, 3)
def test_parts_are_joined_and_cut_along_any_dimension_evenly_or_not():
    rank, size = rank_and_size()
    types = torch.bfloat16, torch.int64, torch.complex64
    cuts = None, [3, 0, 1][:size], [0] * size
    for dtype, dim, sizes, other in itertools.product(types, (0, 1, -1), cuts, (1, 4)):
        lengths = sizes or [2] * size
        shape = [other] * 3
        shape[dim] = sum(lengths)
        inputs = every_ranks(2, *shape, dtype=dtype)
        part = inputs[0].split(lengths, dim)[rank]
        assert torch.equal(ops.all_gather(part, dim=dim, sizes=sizes), inputs[0])
        for own in (inputs[rank], strided(inputs[rank])):
            result = ops.reduce_scatter(own, dim=dim, sizes=sizes)
            assert torch.equal(result, inputs.sum(0).split(lengths, dim)[rank])


@on_ranks(3)
def test_calls_take_subgroups_and_keep_their_order_among_asynchronous_ones():
    rank, pair = dist.get_rank(), dist.new_group([0, 2])
    early = torch.full((1 << 18,), float(rank))
    work = dist.all_reduce(early, async_op=True)
    assert ops.all_reduce(torch.full((1 << 18,), 10.0 * rank)).unique().tolist() == [30]
    work.wait()
    assert early.unique().tolist() == [3]
    if rank == 1:
        with pytest.raises(ValueError, match="not in the group"):
            ops.all_reduce_(early, pair)
    else:
        assert ops.all_gather(torch.tensor([rank]), pair).tolist() == [0, 2]


@on_ranks(2)
def test_a_call_finds_the_result_of_an_asynchronous_one_that_nobody_has_waited_for():
    for data in (torch.ones(4, 4), strided(torch.ones(4, 4))):
        time.sleep(0.02 * dist.get_rank())
        dist.all_reduce(data, async_op=True)
        assert ops.reduce_scatter(data, dim=1).unique().tolist() == [4]


@on_ranks(2)
def test_bad_arguments_are_refused_by_name_before_anything_is_sent():
    x, world = torch.ones(3, 4), dist.group.WORLD.group_name
    sharded = shoal.distribute(x, shoal.Mesh((2,), ("tp",)).layout(None, "tp"))
    for words, call in {
        'op is "mean"': lambda: ops.all_reduce_(x, op="mean"),
        "not a string such as": lambda: ops.all_reduce(x, op=dist.ReduceOp.MAX),
        "is a list, not a tensor": lambda: ops.all_reduce([1.0]),
        "group is a str": lambda: ops.all_reduce(x, "sum"),
        "group is a int": lambda: ops.all_gather(x, 0),
        "group is a Tensor": lambda: ops.all_gather(x, x),
        "Use tolist": lambda: ops.all_gather(x, sizes=torch.tensor([3, 3])),
        "weight is a NoneType": lambda: fused.all_reduce_add_rms_norm(x, x, None),
        "two outputs overlap": lambda: fused.all_reduce_add_rms_norm(
            x, x, torch.nn.Parameter(x[0]), out=x, sum_out=x
        ),
        "not dense": lambda: ops.all_reduce(x.to_sparse()),
        "expanded": lambda: ops.all_reduce_(torch.ones(1).expand(3)),
        "moved but not reduced": lambda: ops.all_reduce(x.to(torch.float8_e4m3fn)),
        "dim is 2, but the tensor has 2": lambda: ops.all_gather(x, dim=2),
        "a length for each of 2 ranks": lambda: ops.all_gather(x, sizes=[3]),
        r"sizes is \[4, -1\]": lambda: ops.reduce_scatter(x, sizes=[4, -1]),
        "gives this rank 2": lambda: ops.all_gather(x, sizes=[2, 2]),
        "does not divide among 2": lambda: ops.reduce_scatter(x),
        "do not add up": lambda: ops.reduce_scatter(x, sizes=[1, 1]),
        "takes no DistTensor": lambda: ops.all_reduce_(sharded),
        "is a collective": lambda: fused.matmul_all_reduce(sharded, x.t()),
        "traced for rank 0 of 5": lambda: torch.ops.shoal.all_reduce(x, "sum", world, 0, 5),
    }.items():
        with pytest.raises((ValueError, TypeError, RuntimeError), match=words):
            call()
    with forward_ad.dual_level(), pytest.raises(NotImplementedError, match="forward-mode"):
        ops.all_reduce(forward_ad.make_dual(x, x))
    with forward_ad.dual_level(), pytest.raises(NotImplementedError, match="forward-mode"):
        (ops.all_reduce(x.clone().requires_grad_()) * forward_ad.make_dual(x, x)).sum().backward()
    with pytest.raises(NotImplementedError, match='"max" has no gradient'):
        ops.all_reduce(x.clone().requires_grad_(), op="max").sum().backward()
    assert torch.equal(ops.all_reduce(x), 2 * x)


def forward_against_backward(rank):
    total = ops.all_reduce(torch.ones(4, requires_grad=True))
    return total.sum().backward() if rank else ops.all_reduce(torch.ones(4))


@pytest.mark.parametrize(
    "call",
    [
        lambda rank: ops.all_reduce_(torch.ones(4 + rank)),
        lambda rank: ops.all_reduce_(torch.ones(4), op=["sum", "max"][rank]),
        lambda rank: ops.reduce_scatter(torch.ones(4), sizes=[[1, 3], [3, 1]][rank]),
        lambda rank: ops.all_gather(torch.ones(2 + rank, 3 - rank)),
        lambda rank: ops.reduce_scatter(torch.ones(2, 2), dim=rank),
        forward_against_backward,
    ],
)
@on_ranks(2)
def test_ranks_that_disagree_all_get_an_error(call):
    with pytest.raises(dist.DistBackendError, match="the same"):
        call(dist.get_rank())


@on_ranks(1, backend="gloo")
def test_another_backend_is_refused():
    with pytest.raises(ValueError, match='backend is "gloo", not "shoal"'):
        ops.all_reduce_(torch.ones(1))


def debug_in_detail():
    os.environ["TORCH_DISTRIBUTED_DEBUG"] = "DETAIL"
    dist.set_debug_level_from_env()


@on_ranks(2, prepare=debug_in_detail)
def test_calls_work_under_pytorchs_debugging_wrapper():
    assert ops.all_reduce_(torch.ones(2)).tolist() == [2, 2]


@on_ranks(2)
def test_autograd_notices_a_saved_tensor_that_was_reduced_in_place():
    saved = torch.ones(2)
    loss = (torch.ones(2, requires_grad=True) * saved).sum()
    ops.all_reduce_(saved)
    with pytest.raises(RuntimeError, match="modified by an inplace"):
        loss.backward()


def plain_calls(x):
    sizes = [4, *[1] * (dist.get_world_size() - 1)]
    first = ops.all_reduce_(x * 2)
    rows = ops.all_gather(first * x, dim=-1)
    part = ops.reduce_scatter(rows[:, : sum(sizes)], dim=1, sizes=sizes, op="avg")
    return ops.all_gather(part * x[0, 0], dim=1, sizes=sizes), ops.reduce_scatter(
        rows * x[0, 1], dim=1
    )


def plain_reference(xs):
    sizes = [4, *[1] * (len(xs) - 1)]
    rows = torch.cat(list((xs * 2).sum(0) * xs), -1)
    parts = rows[:, : sum(sizes)].split(sizes, 1)
    joined = torch.cat([part * x[0, 0] for part, x in zip(parts, xs, strict=True)], 1)
    return [(joined, part) for part in (rows * xs[:, 0, 1].sum()).chunk(len(xs), 1)]


def fused_calls(x, other, weight, bias):
    gathered = torch.empty(len(x) * dist.get_world_size(), 4)
    wide = fused.all_gather_matmul(x, other, bias, gather_out=gathered)
    wide = fused.all_gather_add(x, wide * gathered)
    narrow = fused.matmul_reduce_scatter(wide, other.t())
    normed, total = fused.all_reduce_add_rms_norm(narrow, x, weight, 0.5)
    return fused.matmul_all_reduce(normed, other, bias), total


def fused_reference(xs, others, weights, biases):
    gathered = xs.flatten(0, 1)
    wides = gathered + (gathered @ others + biases[:, None]) * gathered
    totals = (wides @ others.mT).sum(0).view(xs.shape).sum(0) + xs
    normed = torch.rms_norm(totals, (4,), eps=0.5) * weights[:, None]
    result = (normed @ others + biases[:, None]).sum(0)
    return [(result, total) for total in totals]


def check_gradients(calls, reference, shapes):
    """The job's loss is the sum of the ranks' own, each with other weights."""
    rank, _ = rank_and_size()
    wholes = [every_ranks(seed, *shape).requires_grad_() for seed, shape in enumerate(shapes)]
    own = [whole[rank].detach().requires_grad_() for whole in wholes]

    def loss(results, whose):
        return sum((each * every_ranks(9, *each.shape)[whose]).sum() for each in results)

    results, expected = calls(*own), reference(*wholes)
    loss(results, rank).backward()
    sum(loss(each, whose) for whose, each in enumerate(expected)).backward()
    assert_close(tuple(results), expected[rank], rtol=1e-4, atol=1e-3)
    assert_close([x.grad for x in own], [x.grad[rank] for x in wholes], rtol=1e-4, atol=1e-3)
    with torch.no_grad():
        assert_close(tuple(calls(*own)), expected[rank], rtol=1e-4, atol=1e-3)


def check_plain(wrap):
    for rows in (2, 3):
        check_gradients(wrap(plain_calls), plain_reference, [(rows, 5)])


def check_fused(wrap):
    for rows in (2, 3):
        check_gradients(wrap(fused_calls), fused_reference, [(rows, 4), (4, 4), (4,), (4,)])


@pytest.mark.usefixtures("first_use")
@pytest.mark.parametrize("check", [check_plain, check_fused])
@pytest.mark.parametrize(
    "compiler", [None, "aot_eager", pytest.param("inductor", marks=pytest.mark.on_request)]
)
def test_results_and_gradients_are_those_of_one_process(check, compiler):
    if check is check_fused:
        need_onednn()

    # Once here, and not in every forked rank.
    import torch._dynamo

    def wrap(calls):
        return torch.compile(calls, fullgraph=True, backend=compiler) if compiler else calls

    for size in (2,) if compiler else (1, 2, 3):
        run_job(lambda: check(wrap), size)


@on_ranks(2)
def test_inductor_neither_drops_nor_merges_nor_moves_a_call():
    def calls(x, y):
        unused = ops.all_reduce(x)  # noqa: F841
        first, second = ops.all_reduce(y), ops.all_reduce(y)
        ops.all_reduce_(x)
        return second, first

    x, y = torch.ones(3), torch.full((3,), 5.0)
    # The other rank makes every call, in order.
    run = torch.compile(calls, fullgraph=True) if dist.get_rank() else calls
    assert [each.tolist() for each in (*run(x, y), x)] == [[10] * 3, [10] * 3, [2] * 3]
