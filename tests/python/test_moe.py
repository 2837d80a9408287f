"""`shoal.moe`'s results and errors, against one process."""

import importlib.util
import itertools
import resource
import runpy

import pytest
import shoal
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
from experts import Layer, assert_rounded_once, rolled
from npus import on_npus
from ranks import EXAMPLES, fork, on_ranks, run_job, statuses
from shoal import moe
from torch.distributed import DistBackendError
from torch.testing import assert_close
from values import rank_and_size

DTYPES = torch.float32, torch.bfloat16, torch.float16


def check_layer(layer, group=None, lay=lambda tensor: tensor):
    rank = dist.get_rank(group)
    x, ids, weights = layer.xs[rank], layer.ids[rank], layer.weights[rank]
    options = layer.options(rank)
    rows, counts, routing = shoal.moe.dispatch(lay(x), lay(ids), layer.experts, group, **options)
    assert rows.dtype == x.dtype and rows.device == counts.device == lay(x).device
    assert torch.equal(rows.cpu(), layer.dispatched(rank))
    own, of_rows = layer.experts_on(rank), layer.row_experts(rank)
    assert counts.dtype == torch.int64
    assert counts.tolist() == [int((of_rows == each).sum()) for each in own]
    assert routing.origins.tolist() == [list(row[1:]) for row in layer.rows_on(rank)]
    is_shared = rank < layer.shared_ranks
    assert routing.shared_expert == (own[0] - layer.experts if is_shared else None)
    local = moe.local_experts(layer.experts, group, shared_ranks=layer.shared_ranks)
    assert list(routing.experts) == list(local) == ([] if is_shared else own)

    answers = lay(rolled(rows.cpu(), of_rows))
    y = shoal.moe.combine(answers, routing, None if weights is None else lay(weights))
    assert y.dtype == x.dtype and y.device == rows.device
    assert_rounded_once(y.cpu(), layer.output(rank, rolled))


@on_ranks(1, 2, 3, 8)
def test_rows_and_sums_are_those_of_one_process():
    for seed, dtype in enumerate(DTYPES):
        with torch.set_grad_enabled(seed == 0):
            for tokens in ([6], [5, 0, 9], [0]):
                check_layer(Layer.random(tokens, hidden=37, dtype=dtype, seed=seed))
    layer = Layer.random([4, 7], experts=16)
    layer.ids = [torch.full_like(each, 15, dtype=torch.int32) for each in layer.ids]
    check_layer(layer)
    layer.weights = [None] * len(layer.xs)
    with torch.inference_mode():
        check_layer(layer)


@on_ranks(3, 6)
def test_masks_and_shared_experts():
    _, size = rank_and_size()
    generator = torch.Generator().manual_seed(1)
    for shared_ranks, shared in ((0, 1), (2, 1), (size * 2 // 3, 2)):
        for dims in (1, 2):
            layer = Layer.random([8, 3, 0], shared_ranks=shared_ranks, shared=shared)
            shapes = [each.shape[:dims] for each in layer.ids]
            layer.masks = [torch.rand(shape, generator=generator) < 0.5 for shape in shapes]
            for ids, weights, mask in zip(layer.ids, layer.weights, layer.masks, strict=True):
                ids[~mask], weights[~mask] = -5, torch.nan
            check_layer(layer)


@on_ranks(3)
def test_strided_tensors_other_weights_and_subgroups():
    def strided(tensor):
        return tensor.t().contiguous().t()

    layer = Layer.random([4, 6], dtype=torch.bfloat16)
    for dtype in (torch.float64, torch.bfloat16, torch.float16):
        layer.weights = [each.to(dtype) for each in layer.weights]
        check_layer(layer, lay=strided)
    pair = dist.new_group([0, 2])
    if dist.get_rank() == 1:
        with pytest.raises(ValueError, match="not in the group"):
            moe.dispatch(layer.xs[1], layer.ids[1], 7, pair)
    else:
        check_layer(Layer(layer.xs[:2], layer.ids[:2], layer.weights[:2], 7), pair)


@pytest.mark.usefixtures("first_use")
def test_ranks_on_a_network_get_the_same(monkeypatch):
    monkeypatch.setenv("SHOAL_TRANSPORT", "tcp")
    run_job(lambda: check_layer(Layer.random([9, 4], hidden=3000, dtype=torch.bfloat16)), 3)


def check_device(device):
    layer, rank = Layer.random([5, 0, 3]), dist.get_rank()
    check_layer(layer, lay=lambda tensor: tensor.to(device))
    x, weights = layer.xs[rank], layer.weights[rank]
    leaves = [each.to(device).requires_grad_() for each in (x, weights)]
    rows, _, routing = moe.dispatch(leaves[0], layer.ids[rank].to(device), 7)
    moe.combine(rows, routing, leaves[1]).backward(torch.ones_like(x).to(device))
    assert_close(leaves[0].grad.cpu(), weights.sum(1, keepdim=True).expand_as(x))
    assert_close(leaves[1].grad.cpu(), x.sum(1, keepdim=True).expand_as(weights))


@on_npus(3)
def test_npu_tensors_and_their_gradients_stay_on_their_device():
    check_device("npu")


@on_ranks(2)
def test_a_routing_is_reused_with_batches_addends_and_outputs():
    rank = dist.get_rank()
    first = Layer.random([6], dtype=torch.bfloat16)
    second = Layer(Layer.random([6], hidden=9, seed=1).xs, first.ids, first.weights, 7)
    routing = moe.route(first.ids[rank].view(2, 3, 3), 7)
    weights, count = first.weights[rank].view(2, 3, 3), routing.num_rows
    for layer in (first, second):
        x, exact = layer.xs[rank].view(2, 3, -1), layer.output(rank, lambda row, _: row)
        hidden = x.size(-1)
        for room in (x.new_zeros(count + 2, hidden), x.new_zeros(hidden, count + 2).t()):
            rows, counts, same = moe.dispatch(x, routing, out=room)
            assert same is routing and torch.equal(counts, routing.counts)
            assert torch.equal(room[:count], layer.dispatched(rank)) and not room[count:].any()
            assert rows.data_ptr() == room.data_ptr() and len(rows) == count
        for addend in (x * 3, x.float() / 3, x.double() / 7):
            y = moe.combine(rows, routing, weights, addend=addend)
            assert_rounded_once(y, exact.view_as(x) + addend)
        residual = x.clone()
        assert moe.combine(rows, routing, weights, addend=residual, out=residual) is residual
        assert_rounded_once(residual, exact.view_as(x) + x)
        assert residual._version == 1


@on_ranks(2)
def test_a_functional_collectives_result_is_awaited():
    layer, rank = Layer.random([3]), dist.get_rank()
    layer.xs = [sum(layer.xs)] * 2
    pending = functional.all_reduce(Layer.random([3]).xs[rank], "sum", dist.group.WORLD)
    assert torch.equal(moe.dispatch(pending, layer.ids[rank], 7)[0], layer.dispatched(rank))


@on_ranks(1, 3)
def test_quantised_rows_are_those_of_the_formula():
    rank, size = rank_and_size()
    layer = Layer.random([7, 0, 4], hidden=70, dtype=torch.bfloat16, shared_ranks=size // 2)
    shared = layer.shared_ranks
    factors = torch.rand(7 + shared, 70, generator=torch.Generator().manual_seed(2)) + 0.5
    formats = {"int8": (torch.int8, 127), "fp8": (torch.float8_e4m3fn, 448)}
    for (name, (dtype, largest)), smoothing in itertools.product(formats.items(), (None, factors)):
        options = layer.options(rank) | {"quantize": name, "smoothing": smoothing}
        rows, _, _ = moe.dispatch(layer.xs[rank], layer.ids[rank], 7, **options)
        values = layer.dispatched(rank).float()
        if smoothing is not None:
            values *= smoothing[(layer.row_experts(rank) + shared) % (7 + shared)]
        scales = values.abs().amax(1, keepdim=True) / largest
        codes = (values / scales).round() if name == "int8" else values / scales
        assert rows.codes.dtype == dtype and torch.equal(rows.scales, scales[:, 0])
        assert torch.equal(rows.codes.float(), codes.to(dtype).float())
        assert (
            (rows.dequantize() - values).abs() <= scales * (0.51 if name == "int8" else 16)
        ).all()


@on_ranks(2)
def test_large_results_reuse_pages_but_never_those_of_a_live_one():
    rank = dist.get_rank()
    # More than the largest block that malloc keeps.
    x, ids = torch.rand(64, 1).expand(64, 40_000).contiguous(), torch.full((64, 4), rank)
    first, _, routing = moe.dispatch(x, ids, 2)
    assert torch.equal(moe.dispatch(-x, routing)[0], -first)
    before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
    for _ in range(10):
        moe.dispatch(x, routing)
    # New pages would be 200 faults even if they were huge.
    assert resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before < 150
    assert torch.equal(first.resize_(300, 40_000)[:256:4], x)


@on_ranks(3)
def test_a_bad_id_is_an_error_on_every_rank_and_the_group_goes_on():
    layer, rank = Layer.random([4]), dist.get_rank()
    x, ids = layer.xs[rank], layer.ids[rank]
    for has_gradients in (False, True):
        with torch.set_grad_enabled(has_gradients):
            for bad in (7, -1, 1 << 40):
                with pytest.raises(DistBackendError, match=f"rank 1.*chose expert {bad},"):
                    moe.dispatch(x, ids.where(ids != ids[2, 1], bad) if rank == 1 else ids, 7)
            with pytest.raises(DistBackendError, match="of 8 experts"):
                moe.dispatch(x, ids, 7 + (rank == 2))
            with pytest.raises(DistBackendError, match="top 2 of"):
                moe.route(ids[:, : 2 if rank == 0 else 3], 7)
            check_layer(layer)


def mistakes(layer):
    """For the words of each error: a call that makes it, and the right call."""
    rank = dist.get_rank()
    x, ids, weights = layer.xs[rank], layer.ids[rank], layer.weights[rank]
    rows, _, routing = moe.dispatch(x, ids, 7)
    dispatch = {"x": x, "expert_ids": ids, "num_experts": 7}
    combine = {"expert_rows": rows, "routing": routing, "weights": weights}
    changes = {
        "x is a list": (dispatch, {"x": x.tolist()}),
        "x is torch.float64": (dispatch, {"x": x.double()}),
        r"x has shape \(3, 5\), but needs \(4, hidden\)": (dispatch, {"x": x[1:]}),
        "expert_ids is torch.float32": (dispatch, {"expert_ids": ids.float()}),
        "are -7, 0 and 1, but must be counts": (dispatch, {"num_experts": -7}),
        "are None, 0 and 1": (dispatch, {"num_experts": None}),
        "mask is torch.int64": (dispatch, {"mask": ids}),
        "quantize is 'int4'": (dispatch, {"quantize": "int4"}),
        "smoothing needs quantize": (dispatch, {"smoothing": x}),
        r"smoothing .* needs \(7, 5\)": (dispatch, {"quantize": "fp8", "smoothing": x}),
        r"out .* needs \(rows, 5\)": (dispatch, {"out": x.t()}),
        "has its own experts": (dispatch | {"expert_ids": routing}, {"num_experts": 8}),
        "expert_rows has shape": (combine, {"expert_rows": torch.cat([rows, x])}),
        r"weights has shape \(3, 4\), but needs \(4, 3\)": (combine, {"weights": weights.t()}),
        "addend is torch.int64": (combine, {"addend": x.long()}),
        "out is expanded": (combine, {"out": x[:1].expand_as(x)}),
        "x is on the meta device": (dispatch, {"x": x.to("meta")}),
        "but shared_ranks is 0": (dispatch, {"shared_experts": 2}),
        "out is torch.float16": (combine, {"out": x.half()}),
    }

    def call(arguments):
        return lambda: (moe.dispatch if "x" in arguments else moe.combine)(**arguments)

    return {words: (call(right | bad), call(right)) for words, (right, bad) in changes.items()}


@on_ranks(3)
def test_a_call_that_one_rank_refuses_raises_on_all_and_the_group_goes_on():
    layer, rank = Layer.random([4]), dist.get_rank()
    cases = mistakes(layer).items(), (False, True), ({1}, {0, 1, 2})
    for (words, (wrong, right)), has_gradients, guilty in itertools.product(*cases):
        with torch.set_grad_enabled(has_gradients):
            if rank in guilty:
                pytest.raises((TypeError, ValueError), wrong).match(words)
            else:
                pytest.raises(DistBackendError, right).match("rank 1 refused its call")
    check_layer(layer)


@on_ranks(3)
def test_ranks_that_disagree_all_raise_and_the_group_goes_on():
    layer, rank = Layer.random([4]), dist.get_rank()
    x, ids, is_odd = layer.xs[rank], layer.ids[rank], rank == 2
    one, two = moe.route(ids, 7), moe.route(ids, 7)
    calls = {
        "4 x float32": lambda: moe.dispatch(x[:, int(is_odd) :], ids, 7),
        "5 x float16": lambda: moe.dispatch(x.half() if is_odd else x, one),
        "routing of call": lambda: moe.dispatch(x, two if is_odd else one),
        "rank 2.*has 5 elements": lambda: moe.dispatch(x, one, out=x[:1] + 1 if is_odd else None),
        "6 x float32": lambda: moe.combine(torch.ones(one.num_rows, 5 + is_odd), one),
    }
    for (words, call), has_gradients in itertools.product(calls.items(), (False, True)):
        with pytest.raises(DistBackendError, match=words), torch.set_grad_enabled(has_gradients):
            call()
    check_layer(layer)


@on_ranks(3)
def test_ranks_that_part_ways_within_a_call_all_raise():
    layer, rank = Layer.random([4]), dist.get_rank()
    x, ids, groups = layer.xs[rank], layer.ids[rank], [dist.new_group() for _ in range(2)]
    with pytest.raises(DistBackendError, match="gradients"), torch.set_grad_enabled(rank == 2):
        moe.dispatch(x, ids, 7, groups[0])
    with pytest.raises(RuntimeError, match="allocate" if rank == 2 else "may have raised"):
        moe.dispatch(x[:, :1].expand(-1, 1 << 50) if rank == 2 else x, ids, 7, groups[1])


@on_ranks(1, backend="gloo")
def test_another_backend_is_refused():
    with pytest.raises(ValueError, match='backend is "gloo", not "shoal"'):
        moe.dispatch(torch.ones(1, 1), torch.zeros(1, 1, dtype=torch.int64), 1)


@pytest.mark.usefixtures("first_use")
def test_transformers_models_equal_one_process(monkeypatch, capfd):
    def import_once_and_run():
        example = runpy.run_path(str(EXAMPLES / "expert_parallel.py"))
        run_job(lambda: [example["compare"](each) for each in example["MODELS"]], 3)

    if not importlib.util.find_spec("transformers"):
        pytest.skip("transformers is not installed")
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    assert statuses([fork(import_once_and_run)]) == [0]
    assert capfd.readouterr().out.count("equal to one process") == 3
