"""`shoal.moe`'s gradients, against autograd in one process."""

import copy
import gc
import importlib
import itertools
import weakref
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import torch
import torch.distributed as dist
from experts import Layer
from ranks import on_ranks, run_job
from shoal import moe
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint
from values import rank_and_size


@pytest.fixture
def dynamo():
    """Imports it once, and not in each forked rank."""
    importlib.import_module("torch._dynamo")


def matrices(layer):
    """One for each expert, then for each shared one."""
    hidden = layer.xs[0].size(1)
    shape = layer.experts + layer.shared, hidden, hidden
    return (torch.randn(shape, generator=torch.Generator().manual_seed(9)) / 2).requires_grad_()


def run_experts(rows, routing, parameters, layer):
    """Like many programs, it does not touch the rows or the parameters of an idle expert."""
    parts = zip(layer.experts_on(dist.get_rank()), rows.split(routing.counts.tolist()), strict=True)
    answers = [(part @ parameters[expert]).tanh() for expert, part in parts if len(part)]
    dtype = torch.bfloat16 if torch.is_autocast_enabled("cpu") else rows.dtype
    return torch.cat(answers) if answers else torch.empty(rows.shape, dtype=dtype)


def spread(layer, x, weights, parameters):
    rank = dist.get_rank()
    rows, _, routing = moe.dispatch(x, layer.ids[rank], layer.experts, **layer.options(rank))
    return moe.combine(run_experts(rows, routing, parameters, layer), routing, weights, addend=x)


def loss_of(y):
    return (y * torch.linspace(-1, 2, y.numel()).view_as(y)).sin().sum()


def grad_of(tensor):
    return torch.zeros_like(tensor) if tensor.grad is None else tensor.grad


def check_gradients(layer, forward=spread, needs=lambda rank: "xwp", twice=False, tolerance=2e-5):
    """`needs` says which of a rank's tokens, weights and parameters require a gradient."""
    rank, size = rank_and_size()

    def train(losses, leaves):
        if twice:
            grads = torch.autograd.grad(losses, leaves, create_graph=True, materialize_grads=True)
            losses = sum(each.square().sum() for each in grads)
        losses.backward()

    alone, every = copy.deepcopy(layer), matrices(layer)
    leaves = [each.requires_grad_() for each in (*alone.xs, *alone.weights) if each is not None]
    ys = [
        alone.output(each, lambda row, id: (row.double() @ every[id].double()).tanh()) + x
        for each, x in enumerate(alone.xs)
    ]
    train(sum(map(loss_of, ys)), leaves)

    own = dict(zip("xwp", (layer.xs[rank], layer.weights[rank], every), strict=True))
    own = {
        k: v if v is None else v.detach().requires_grad_(k in needs(rank)) for k, v in own.items()
    }
    y = forward(layer, *own.values())
    train(loss_of(y), [own["x"], own["w"]])
    close = partial(assert_close, rtol=tolerance, atol=tolerance, check_dtype=False)
    close(y, ys[rank])
    for name, expected in (("x", alone.xs[rank]), ("w", alone.weights[rank])):
        if expected is not None and name in needs(rank):
            close(grad_of(own[name]), grad_of(expected))
        else:
            assert own[name] is None or own[name].grad is None
    if all("p" in needs(each) for each in range(size)):
        dist.all_reduce(total := grad_of(own["p"]))
        close(total, every.grad)


def lopsided():
    """Of three ranks, the second has no tokens and the third no rows."""
    layer = Layer.random([5, 0, 3], experts=6, top_k=2)
    layer.ids = [each % 4 for each in layer.ids]
    return layer


@on_ranks(1, 2, 4)
def test_gradients_are_those_of_one_process():
    _, size = rank_and_size()
    layer = Layer.random([5, 3], shared_ranks=size // 2)
    check_gradients(layer)
    check_gradients(layer, twice=True, tolerance=2e-4)
    layer.masks = [each % 3 != 0 for each in layer.ids]
    for weights, mask in zip(layer.weights, layer.masks, strict=True):
        weights[~mask] = torch.nan
    check_gradients(layer)
    layer.weights[0] = None
    check_gradients(layer)


@on_ranks(3)
def test_ranks_may_differ_in_what_needs_a_gradient():
    for layer in (Layer.random([4]), lopsided()):
        check_gradients(layer)
        for chosen, what in itertools.product(range(3), "xwp"):
            # Parameters that are not used give the result no history.
            if what != "p" or layer.rows_on(chosen):
                check_gradients(layer, needs=(dict.fromkeys(range(3), "") | {chosen: what}).get)


@pytest.mark.usefixtures("dynamo")
@on_ranks(3)
def test_checkpoints_recompute_the_calls_on_every_rank():
    def all_but_combine(layer, x, weights, parameters):
        routing = moe.route(layer.ids[dist.get_rank()], layer.experts)

        def answer(x):
            return run_experts(moe.dispatch(x, routing)[0], routing, parameters, layer)

        return moe.combine(checkpoint(answer, x, use_reentrant=False), routing, weights, addend=x)

    for layer in (Layer.random([4]), lopsided()):
        for is_reentrant in (False, True):
            check_gradients(layer, partial(checkpoint, spread, use_reentrant=is_reentrant))
        check_gradients(layer, all_but_combine)


@on_ranks(3)
def test_autocast_changes_only_the_experts():
    check_gradients(lopsided(), torch.autocast("cpu")(spread), tolerance=0.06)


@on_ranks(2)
def test_16_bit_gradients_are_summed_in_float32():
    layer, rank = Layer.random([20], hidden=12289, dtype=torch.bfloat16), dist.get_rank()
    weights, grad = layer.weights[rank].requires_grad_(), layer.xs[rank].flip(0)
    rows, _, routing = moe.dispatch(layer.xs[rank], layer.ids[rank], 7)
    moe.combine(rows.requires_grad_(), routing, weights).backward(grad)
    dots = (layer.xs[rank].double() * grad).sum(1, keepdim=True)
    assert_close(weights.grad.double(), dots.expand(20, 3), rtol=0, atol=1e-3)
    origins = layer.rows_on(rank)
    scaled = [layer.xs[r].flip(0)[t].float() * layer.weights[r][t, k] for _, r, t, k in origins]
    assert torch.equal(rows.grad, torch.stack(scaled).bfloat16())


@on_ranks(2)
def test_one_routing_serves_graphs_that_run_apart():
    layer, rank = Layer.random([4]), dist.get_rank()
    x, weights = layer.xs[rank].requires_grad_(), layer.weights[rank]
    routing = moe.route(layer.ids[rank], 7)
    for out in (None, torch.empty(24, 5)):
        rows, _, _ = moe.dispatch(x, routing, out=out)
        cut = rows.detach().requires_grad_()
        moe.combine(cut, routing, weights).sum().backward()
        assert x.grad is None
        rows.backward(cut.grad)
        assert_close(x.grad, weights.sum(1, keepdim=True).expand(4, 5))
        x.grad = None


@on_ranks(2)
def test_a_dropped_graph_is_freed_without_the_collector():
    layer, rank = Layer.random([4]), dist.get_rank()
    gc.disable()
    x = layer.xs[rank].clone().requires_grad_()
    rows, _, routing = moe.dispatch(x, layer.ids[rank], 7)
    rows, _, _ = moe.dispatch(moe.combine(rows, routing), routing)
    watched = weakref.ref(x)
    del x, rows, routing, _
    assert watched() is None


@on_ranks(2)
def test_a_gradient_never_pairs_with_a_forward_call():
    layer, rank = Layer.random([4]), dist.get_rank()
    x = layer.xs[rank].requires_grad_()
    rows, _, routing = moe.dispatch(x, layer.ids[rank], 7)
    with pytest.raises(ValueError, match="quantised rows have no gradient"):
        moe.dispatch(x, routing, quantize="int8")
    total = rows.sum()
    with pytest.raises(dist.DistBackendError, match="tag"), torch.no_grad():
        total.backward() if rank else moe.combine(rows, routing)


@pytest.mark.usefixtures("first_use", "dynamo")
@pytest.mark.parametrize(
    "compiler", ["aot_eager", pytest.param("inductor", marks=pytest.mark.on_request)]
)
def test_compiled_code_gives_the_same(compiler):
    def body():
        layer = Layer.random([5, 3])
        ids, own = layer.ids[dist.get_rank()], layer.row_experts(dist.get_rank())

        @torch.compile(backend=compiler)
        def forward(x, weights, parameters):
            rows, _, routing = moe.dispatch(x * 2, moe.route(ids, 7))
            answers = (rows[:, None] / 2 @ parameters[own])[:, 0].tanh()
            return moe.combine(answers, routing, weights) + x

        check_gradients(layer, lambda _, *inputs: forward(*inputs))

    run_job(body, 2)


def on_first_rank_only(expert, rows):
    """Every token chooses the first rank's expert, and the others skip theirs."""
    return expert(rows) if len(rows) else torch.empty(0, rows.size(1))


@on_ranks(3)
def test_an_idle_rank_takes_part_after_many_dispatches_and_other_threads():
    routing = moe.route(torch.zeros(4, 1, dtype=torch.long), 3)
    x = torch.ones(4, 6, requires_grad=True)
    dispatched = [moe.dispatch(x, routing)[0] for _ in range(40)]
    with ThreadPoolExecutor(1) as pool:
        doubled = [pool.submit(on_first_rank_only, lambda r: 2 * r, each) for each in dispatched]
    sum(moe.combine(each.result(), routing).sum() for each in doubled).backward()
    assert torch.equal(x.grad, torch.full((4, 6), 80.0))


@on_ranks(3)
def test_an_idle_rank_takes_part_in_a_gradients_gradient():
    def derivatives(layer):
        x = torch.linspace(0, 1, 24).view(4, 6).requires_grad_()
        weights = torch.linspace(1, 2, 4)[:, None].requires_grad_()
        found = [layer(x, weights).square()]
        for _ in range(3):
            total = sum(each.sum() for each in found)
            found = torch.autograd.grad(total, (x, weights), create_graph=True)
        return found

    def layer(x, weights):
        rows, _, routing = moe.dispatch(x, torch.zeros(4, 1, dtype=torch.long), 3)
        return moe.combine(on_first_rank_only(torch.sin, rows), routing, weights)

    assert_close(derivatives(layer), derivatives(lambda x, weights: x.sin() * weights))
    x = torch.ones(4, 6, requires_grad=True)
    (first,) = torch.autograd.grad(layer(x, None).sum(), x, create_graph=True)
    first.sum().backward()
    assert_close(x.grad, -x.sin())


@on_ranks(2)
def test_a_reused_routing_lets_go_of_earlier_steps_and_keeps_its_counts():
    routing, inputs = moe.route(torch.zeros(4, 1, dtype=torch.long), 4), []
    for _ in range(5):
        x = torch.ones(4, 6, requires_grad=True)
        inputs.append(weakref.ref(x))
        rows, counts, _ = moe.dispatch(x, routing)
        assert counts.cumsum_(0)[-1] == len(rows)
        moe.combine(rows, routing).sum().backward()
    assert [each() is not None for each in inputs] == [False] * 4 + [True]
