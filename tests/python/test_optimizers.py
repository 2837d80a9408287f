"""Optimisers on sharded parameters, and with their state sharded along a data axis."""

import copy
import io
import math
from functools import partial
from unittest import mock

import pytest
import shoal
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from ranks import on_ranks, run_job
from shoal._tensor import buckets
from torch import nn, optim
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.optim import swa_utils
from torch.testing import assert_close
from training import (
    batch,
    collectives_made,
    compare,
    gradients,
    grid_of_job,
    language_model,
    mesh,
    network,
    network_plan,
    samples,
    whole,
)
from transformers.optimization import Adafactor

_BOTH_FORMS = [
    partial(optim.SGD, lr=0.1, momentum=0.9, nesterov=True, weight_decay=0.1),
    partial(optim.Adam, lr=0.1, amsgrad=True, maximize=True),
    *(getattr(optim, x) for x in "AdamW Adagrad Adadelta Adamax ASGD NAdam RAdam Rprop".split()),
    partial(optim.RMSprop, momentum=0.5, centered=True),
]
ELEMENTWISE = [
    *(partial(each, foreach=foreach) for each in _BOTH_FORMS for foreach in (False, True)),
    *(partial(each, fused=True) for each in _BOTH_FORMS[:4]),
]
FACTORED = [optim.Adafactor, partial(optim.Adafactor, foreach=True), partial(Adafactor, beta1=0.9)]


def loss_of(model, seed):
    return (model(samples(5, seed).to(model[0].weight.dtype)) - 1).square().mean()


def trained(model, make, shard=False, steps=2):
    """Gives the optimiser, and the collectives of its last step."""
    optimizer = make(model.parameters())
    if shard:
        assert shoal.shard_optimizer(optimizer, model) is optimizer
    for seed in range(steps):
        optimizer.zero_grad()
        loss_of(model, seed).backward()
        with collectives_made() as made:
            optimizer.step()
    return optimizer, made


def check_training(make, shard, dtype=torch.float64):
    grid, plain = grid_of_job(), network().to(dtype)
    model = shoal.parallelize(network().to(dtype), grid, network_plan(grid))
    (optimizer, made), (expected, _) = trained(model, make, shard), trained(plain, make)
    assert_close(whole(model.state_dict()), plain.state_dict(), msg=lambda x: f"{make}: {x}")
    assert_close(whole(optimizer.state_dict()["state"]), expected.state_dict()["state"])
    return optimizer, made


@on_ranks(4)
def test_elementwise_optimisers_send_nothing_or_one_all_gather():
    for make in ELEMENTWISE:
        assert check_training(make, shard=False)[1] == [], make
        assert [name for name, _ in check_training(make, shard=True)[1]] == ["all_gather"], make


@on_ranks(4)
def test_adafactor_sends_only_vectors_and_muon_each_update_once():
    for make in FACTORED:
        _, made = check_training(make, shard=False)
        # A shard of a weight has at least 30 elements, and a whole row or column has 6.
        assert max(count for _, count in made) <= 6, made
        check_training(make, shard=True)

    def muon(weights):
        return optim.Muon([each for each in weights if each.ndim == 2])

    assert len(check_training(muon, shard=False)[1]) == 2
    check_training(muon, shard=True)


@on_ranks(3)
def test_each_rank_holds_its_share_of_the_state_from_the_first_step():
    model = shoal.parallelize(network(), mesh(dp=3), {})
    for make, name in ((optim.AdamW, "exp_avg"), (optim.Adagrad, "sum")):
        optimizer, _ = trained(model, make, shard=True, steps=1)
        assert optimizer.param_groups[0]["params"][0] is model[0].weight
        held = sum(optimizer.state[each][name].local.numel() for each in model.parameters())
        # Only the bias of 11 elements does not divide.
        assert held == 171 // 3 + (dist.get_rank() < 2) + 3


@pytest.mark.usefixtures("first_use")
@pytest.mark.parametrize("backend", ["shoal", "gloo"])
def test_language_models_train_with_small_buckets_on_any_mesh(backend):
    def train(model, shard):
        optimizer = optim.SGD(model.parameters(), 0.1, momentum=0.9)
        shard(optimizer, model)
        for seed in range(2):
            optimizer.zero_grad()
            model(**batch(5, seed)).loss.backward()
            optimizer.step()
        return model.state_dict()

    def body():
        cases = ("gpt2", ("tp", "dp"), None), ("llama", ("dp", "more"), {})
        for name, axes, plan in cases:
            grid = shoal.Mesh((2, 2), axes, (3, 1, 0, 2))
            model = shoal.parallelize(language_model(name), grid, plan)
            with mock.patch.multiple(buckets, FIRST_BYTES=100, MOST_BYTES=2000):
                found = train(model, shoal.shard_optimizer)
            assert_close(whole(found), train(language_model(name), lambda *_: None))

    run_job(body, 4, backend)


@on_ranks(4)
def test_sharded_state_works_with_groups_schedulers_and_closures():
    def train(model, make, scheduled_first):
        weights, losses = list(model.parameters()), []
        weights[-1].requires_grad_(False)
        optimizer = make(weights[:5])
        if make is optim.AdamW:
            optimizer.add_param_group({"params": weights[5:], "lr": 0.3})
        schedulers = [optim.lr_scheduler.ExponentialLR(optimizer, 0.5)] if scheduled_first else []
        if isinstance(weights[0], shoal.DistTensor):
            shoal.shard_optimizer(shoal.shard_optimizer(optimizer, model), model)
        schedulers.append(optim.lr_scheduler.StepLR(optimizer, 1))

        def closure():
            optimizer.zero_grad()
            (loss := loss_of(model, 0)).backward()
            return loss

        for _ in range(2):
            losses.append(
                optimizer.step(closure) if scheduled_first else optimizer.step(closure=closure)
            )
            for each in schedulers:
                each.step()
        return losses, weights

    grid = grid_of_job()
    for make, first in (
        (optim.AdamW, True),
        (optim.AdamW, False),
        (partial(optim.LBFGS, max_iter=3), True),
    ):
        expected = train(network(), make, first)
        found = train(shoal.parallelize(network(), grid, network_plan(grid)), make, first)
        assert_close(whole(found), expected)


@on_ranks(4)
def test_an_infinity_in_one_shard_makes_all_ranks_skip_the_step():
    def train(model, fused, shard):
        optimizer, scaler = (
            optim.AdamW(model.parameters(), fused=fused),
            torch.amp.GradScaler("cpu"),
        )
        if shard and isinstance(model[0].weight, shoal.DistTensor):
            shoal.shard_optimizer(optimizer, model)
        for seed in range(4):
            optimizer.zero_grad()
            scaler.scale(loss_of(model, seed)).backward()
            if seed == 1:
                model[0].weight.grad[-1, 0] = math.inf
            if seed == 2:
                scaler.unscale_(optimizer)
                nn.utils.clip_grad_norm_(model.parameters(), 0.1)
            scaler.step(optimizer)
            scaler.update()
        assert scaler.get_scale() == 2**15
        return model.state_dict()

    grid = grid_of_job()
    for fused, shard in ((False, False), (True, False), (False, True), (True, True)):
        compare(
            partial(train, fused=fused, shard=shard), network().float(), grid, network_plan(grid)
        )


@on_ranks(4)
def test_clipping_takes_one_collective_and_averaging_none():
    def clip(model, order):
        loss_of(model, 0).backward()
        with collectives_made() as made:
            norm = nn.utils.clip_grad_norm_(model.parameters(), 0.1, order)
            nn.utils.clip_grad_value_(model.parameters(), 0.01)
        assert len(made) == isinstance(model[0].weight, shoal.DistTensor)
        return norm, gradients(model)

    def average(model, **options):
        averaged = swa_utils.AveragedModel(model, **options)
        for _ in range(3):
            trained(model, partial(optim.SGD, lr=0.1), steps=1)
            with collectives_made() as made:
                averaged.update_parameters(model)
            assert not made
        return averaged(samples(3)), averaged.state_dict()

    grid = grid_of_job()
    # Tensors lie along different axes, and one has an empty shard.
    plan = network_plan(grid) | {"4.bias": grid.layout(("dp", "tp")), "2.bias": grid.layout("dp")}
    for order in (2, 1, 0, 3.5, -1, math.inf, -math.inf):
        compare(partial(clip, order=order), network(), grid, plan)
    for options in ({}, {"multi_avg_fn": swa_utils.get_ema_multi_avg_fn(0.9)}):
        compare(partial(average, **options), network(), grid, network_plan(grid))


@on_ranks(2)
def test_operators_on_lists_take_operands_in_any_layouts():
    grid, tensors = mesh(tp=2), [samples(3, seed) for seed in range(3)]

    def run(place):
        rows, columns = (
            place(x, *axes) for x, axes in zip(tensors, [("tp", None), (None, "tp")], strict=False)
        )
        ours, theirs = [rows, tensors[2].clone(), columns], [columns * 2, rows * 3, tensors[0]]
        torch._foreach_addcmul_(ours, theirs, theirs, torch.tensor([1.0, 2, 3]))
        torch._foreach_maximum_(ours, theirs)
        torch._foreach_mul_(ours, rows.sum())
        return ours, torch._foreach_pow(2.0, theirs), torch._foreach_max(ours)

    found = run(lambda x, *axes: shoal.distribute(x, grid.layout(*axes)))
    assert_close(whole(found), run(lambda x, *_: x.clone()))


@on_ranks(4)
def test_a_sharded_state_loads_on_another_mesh_or_unsharded(tmp_path):
    def prepared(grid, shard):
        model = shoal.parallelize(network(), grid, network_plan(grid)) if grid else network()
        optimizer = optim.AdamW(model.parameters(), 0.1)
        return model, shoal.shard_optimizer(optimizer, model) if shard else optimizer

    plain, expected = prepared(None, False)
    trained(plain, lambda _: expected)
    trained(plain, lambda _: expected)
    model, optimizer = prepared(grid_of_job(), True)
    trained(model, lambda _: optimizer)
    dcp.save(dict(zip("mo", get_state_dict(model, optimizer), strict=True)), checkpoint_id=tmp_path)
    torch.save(optimizer.state_dict(), pickled := io.BytesIO())
    for grid, shard in ((mesh(dp=4), True), (mesh(tp=4), False), (None, False)):
        for from_pickle in (False, True):
            model, optimizer = prepared(grid, shard)
            state = dict(zip("mo", get_state_dict(model, optimizer), strict=True))
            dcp.load(state, checkpoint_id=tmp_path)
            set_state_dict(
                model, optimizer, model_state_dict=state["m"], optim_state_dict=state["o"]
            )
            if from_pickle:
                optimizer.load_state_dict(torch.load(io.BytesIO(pickled.getvalue())))
            _, made = trained(model, lambda _, optimizer=optimizer: optimizer)
            assert len(made) == shard
            assert_close(whole(model.state_dict()), plain.state_dict())


@on_ranks(2)
def test_a_refused_or_failed_call_leaves_the_optimiser_as_it_was():
    model = network()
    optimizer = optim.SGD(weights := list(model.parameters()), differentiable=True)
    with pytest.raises(shoal.LayoutError, match="parallelize first"):
        shoal.shard_optimizer(optimizer, model)
    shoal.parallelize(model, mesh(dp=2), {})
    with pytest.raises(shoal.LayoutError, match="and then its model"):
        shoal.shard_optimizer(model, optimizer)
    with pytest.raises(shoal.LayoutError, match="differentiable"):
        shoal.shard_optimizer(optimizer, model)
    optimizer = shoal.shard_optimizer(optim.SGD(weights), model)
    before = copy.deepcopy(weights)
    with pytest.raises(ZeroDivisionError):
        optimizer.step(lambda: 1 / 0)
    with optimizer.register_step_pre_hook(lambda *_: 1 / 0), pytest.raises(ZeroDivisionError):
        optimizer.step()
    with mock.patch.object(optimizer, "_init_group", side_effect=KeyError), pytest.raises(KeyError):
        optimizer.step()
    assert list(map(id, optimizer.param_groups[0]["params"])) == list(map(id, weights))
    assert_close(weights, before)


class Derived(optim.Adam):
    def step(self, closure=None):
        return super().step(closure)


@on_ranks(4)
def test_step_hooks_see_the_true_parameters_where_the_state_is_sharded():
    def train(model, kind):
        def before(*_):
            nn.utils.clip_grad_value_(model.parameters(), 0.01)

        def after(*_):
            seen[seed] = copy.deepcopy(whole(model.state_dict()))
            optimizer.zero_grad()

        optimizer, seen = kind(model.parameters(), 0.1, eps=0.1), {}
        optimizer.register_step_post_hook(after)
        if isinstance(model[0].weight, shoal.DistTensor):
            shoal.shard_optimizer(optimizer, model)
        optimizer.register_step_pre_hook(before)
        for seed in range(2):
            loss_of(model, seed).backward()
            optimizer.step()
        return seen

    grid = grid_of_job()
    # Once there has been an Adam, the step of a class derived from it runs the hooks twice.
    for kind in (optim.Adam, Derived):
        compare(partial(train, kind=kind), network(), grid, network_plan(grid))
