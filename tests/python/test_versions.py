"""A call that writes over a tensor tells autograd, as Gloo does."""

import pytest
import torch
import torch.distributed as dist
from ranks import need_onednn, on_ranks, run_job
from shoal import fused
from values import all_gather_single, reduce_scatter_single


def coalesced(call):
    def run(outputs, inputs, group, async_op):
        with dist._coalescing_manager(group, async_ops=async_op) as manager:
            for pair in zip(outputs, inputs, strict=True):
                call(*pair, group=group)
        return manager if async_op else None

    return run


def calls(make):
    """Each call with its arguments, for two ranks."""
    rank = dist.get_rank()

    def pair(count=2):
        return [make(count), make(count)]

    def transfer(tensor, group, async_op):
        (dist.isend, dist.irecv)[rank](tensor, 1 - rank, group).wait()

    return {
        "all_reduce": (dist.all_reduce, make(2)),
        "all_reduce avg": (dist.all_reduce, make(2), dist.ReduceOp.AVG),
        "all_reduce sparse": (dist.all_reduce, make(2).to_sparse()),
        "all_reduce_coalesced": (dist.all_reduce_coalesced, pair()),
        "all_reduce_coalesced of one": (dist.all_reduce_coalesced, [make(2)]),
        "reduce": (dist.reduce, make(2), 0),
        "reduce avg": (dist.reduce, make(2), 0, dist.ReduceOp.AVG),
        "broadcast": (dist.broadcast, make(2), 0),
        "all_gather": (dist.all_gather, pair(), make(2)),
        "all_gather_single": (all_gather_single, make(4), make(2)),
        "all_gather_single coalesced": (coalesced(all_gather_single), pair(4), pair()),
        "all_gather_coalesced": (dist.all_gather_coalesced, [pair(), pair()], pair()),
        "gather": (dist.gather, make(2), None if rank else pair(), 0),
        "scatter": (dist.scatter, make(2), None if rank else pair(), 0),
        "reduce_scatter": (dist.reduce_scatter, make(2), pair()),
        "reduce_scatter_single": (reduce_scatter_single, make(2), make(4)),
        "reduce_scatter_single coalesced": (coalesced(reduce_scatter_single), pair(), pair(4)),
        "all_to_all": (dist.all_to_all, pair(), pair()),
        "all_to_all_single": (dist.all_to_all_single, make(2), make(2)),
        "send and recv": (transfer, make(2)),
    }


def versions(value):
    if isinstance(value, list):
        return [version for each in value for version in versions(each)]
    return [value._version] if isinstance(value, torch.Tensor) else []


def written(group, make, async_op):
    """For each call that the backend has, which of its tensors got a new version."""
    found = {}
    for name, (call, *arguments) in calls(make).items():
        before = versions(arguments)
        try:
            if work := call(*arguments, group=group, async_op=async_op):
                work.wait()
        except (RuntimeError, ValueError):
            assert dist.get_backend(group) == "gloo"
            continue
        found[name] = [new > old for new, old in zip(versions(arguments), before, strict=True)]
    return found


@on_ranks(2)
def test_versions_rise_exactly_where_gloos_do():
    gloo = dist.new_group(backend="gloo")
    for make in (torch.ones, lambda count: torch.ones(count, 2)[:, 0]):
        expected = written(gloo, make, async_op=True)
        assert any(expected["all_gather"]) and not any(expected["broadcast"])
        for async_op in (False, True):
            found = written(None, make, async_op)
            assert {name: found[name] for name in expected} == expected


@on_ranks(2)
def test_backward_refuses_a_saved_tensor_that_a_call_overwrote():
    with torch.inference_mode():
        all_gather_single(torch.ones(4), torch.ones(2))
    saved = torch.ones(4)
    loss = (torch.ones(4, requires_grad=True) * saved).sum()
    all_gather_single(saved, torch.zeros(2))
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def check_fused(call, inputs, **outputs):
    call(*inputs, **outputs)
    assert versions(inputs) == [0] * len(inputs)
    assert all(versions(list(outputs.values())))


@on_ranks(2)
def test_versions_rise_for_fused_sums():
    ones = torch.ones
    check_fused(fused.all_gather_add, [ones(2), ones(4)], out=ones(4), gather_out=ones(4))
    inputs = [ones(2, 4), ones(2, 4), ones(4)]
    check_fused(fused.all_reduce_add_rms_norm, inputs, out=ones(2, 4), sum_out=ones(4, 2).t())


def test_versions_rise_for_fused_products(first_use):
    def body():
        ones = torch.ones
        inputs = [ones(2, 3), ones(3, 5)]
        check_fused(fused.all_gather_matmul, inputs, out=ones(4, 5), gather_out=ones(4, 3))
        check_fused(fused.matmul_reduce_scatter, inputs, out=ones(1, 5))
        check_fused(fused.matmul_all_reduce, inputs, out=ones(2, 5))

    need_onednn()
    run_job(body, 2)
