"""A batch that is split along a data axis, and the buckets that sum its gradients."""

import copy
import gc
from functools import partial
from unittest import mock

import pytest
import shoal
import torch
import torch.distributed as dist
from ranks import on_ranks, run_job
from shoal._parallel.data_parallel import checksum
from shoal._tensor import buckets
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts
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


def step(model, **inputs):
    model.zero_grad()
    loss = model(**inputs).loss
    loss.backward()
    return loss, gradients(model)


@on_ranks(3)
def test_a_split_batch_sends_only_the_loss_and_one_bucket():
    for name in ("llama", "gpt2", "bert"):
        plain = language_model(name)
        model = shoal.parallelize(copy.deepcopy(plain), grid_of_job(), {})
        for size in (5, 2, 1):
            with collectives_made() as made:
                found = step(model, **batch(size))
            assert_close(whole(found), step(plain, **batch(size)))
            bucket = "start_sum", sum(each.numel() for each in plain.parameters())
            if size == 1:
                assert made == [("all_reduce", 2)]
            else:
                assert made[0] == ("all_gather", 2) and len(made) == 2
                assert made[1] == bucket or name != "llama"


@on_ranks(4)
def test_ranks_may_pass_their_own_samples_and_generate():
    grid, plain = grid_of_job(), language_model("qwen3")
    model = shoal.parallelize(copy.deepcopy(plain), grid)
    layout = grid.layout("dp", None)
    own = {
        name: shoal.DistTensor(each.chunk(2)[dist.get_rank() // 2], layout, each.shape)
        for name, each in batch(3).items()
    }
    assert_close(whole(step(model, **own)), step(plain, **batch(3)))
    with collectives_made() as made:
        step(model, **batch(3))
    # The norms of the heads are summed over both axes, in a bucket of their own.
    assert [name for name, _ in made].count("start_sum") == 2 and len(made) == 14
    prompts = {"input_ids": batch(3)["input_ids"], "max_new_tokens": 3, "pad_token_id": 0}
    assert_close(whole(model.generate(**prompts)), plain.generate(**prompts))


def test_a_checksum_sees_any_element_and_their_order():
    for count in (5, 40_000):
        for dtype in (torch.bool, torch.bfloat16, torch.float32, torch.int64, torch.complex128):
            places = 0, 1, count // 2, count - 1
            inputs = [(torch.arange(count) == place).to(dtype) for place in places]
            assert len({checksum(each) for each in inputs}) == len(places)
            assert checksum(inputs[2]) == checksum(inputs[2].repeat_interleave(2)[::2])


@pytest.mark.usefixtures("first_use")
def test_different_batches_are_refused():
    def floats(size=4):
        model, x = shoal.parallelize(network(), mesh(dp=2), {}), samples(size)
        x[-1, -1] += dist.get_rank()
        return model, lambda: model(x).sum().backward()

    def labels():
        model, inputs = shoal.parallelize(language_model("llama"), mesh(dp=2), {}), batch(8)
        inputs["labels"][4, 3] = dist.get_rank()
        return model, lambda: step(model, **inputs)

    def refuse(prepare):
        model, train = prepare()
        with pytest.raises((dist.DistError, shoal.LayoutError), match="same whole batch"):
            train()
        assert all(each.grad is None for each in model.parameters())

    for prepare in (floats, labels, lambda: floats(1)):
        run_job(lambda: refuse(prepare), 2)  # noqa: B023
    run_job(lambda: refuse(floats), 2, backend="gloo")


class Awkward(nn.Module):
    """Has weights that are tied, unused, frozen, of another type, or used through other tensors."""

    def __init__(self):
        super().__init__()
        self.layers = network()
        self.layers[3].bias.requires_grad_(False)
        self.unused, self.narrow = nn.Parameter(torch.ones(2).double()), nn.Parameter(torch.ones(6))

    def forward(self, inputs, reentrant=None):
        x = inputs["x"] * (1 + self.narrow.double())
        for _ in range(2):
            if reentrant is None:
                x = self.layers[:4](x)
            else:
                x = checkpoint(self.layers[:4], x, use_reentrant=reentrant)
        return (x @ self.layers[4].weight.T).square().mean()


def accumulated(model):
    for seed in range(2):
        model({"x": samples(5, seed)}).backward()
    (model({"x": samples(3)}) * model({"x": samples(4)})).backward()
    loss = model({"x": samples(2)})
    loss.backward(retain_graph=True)
    loss.backward()
    return gradients(model)


def hooked(model):
    seen = {}
    for name, weight in model.named_parameters():
        if weight.requires_grad:
            weight.register_hook(lambda gradient: gradient.tanh() / gradient.abs().sum())
            weight.register_post_accumulate_grad_hook(
                lambda weight, name=name: seen.update({name: whole(weight.grad * 1)})
            )
    model({"x": samples(5)}).backward()
    return seen, gradients(model)


def differentiated_twice(model):
    weights = [model.narrow, model.layers[0].weight, model.layers[2].bias]
    loss = model({"x": samples(5)})
    some = torch.autograd.grad(loss, weights[1:], retain_graph=True)
    slopes = torch.autograd.grad(loss, weights, create_graph=True)
    sum(each.square().sum() for each in slopes).backward()
    return some, slopes, gradients(model)


def recomputed(model):
    for reentrant in (False, True):
        model({"x": samples(5)}, reentrant).backward()
    selective = partial(create_selective_checkpoint_contexts, [torch.ops.aten.addmm.default])
    first = model({"x": samples(2)})
    second = checkpoint(model, {"x": samples(3)}, use_reentrant=False, context_fn=selective)
    (first * second).backward()
    return gradients(model)


def after_graphs_that_one_rank_keeps(model):
    kept = model({"x": samples(5)})
    if dist.get_rank():
        del kept
        gc.collect(0)
    return hooked(model)


@on_ranks(3, 4)
def test_buckets_give_one_processs_gradients_however_autograd_is_used():
    grid = grid_of_job()
    plan = {f"layers.{name}": layout for name, layout in network_plan(grid).items()}
    uses = accumulated, hooked, differentiated_twice, recomputed, after_graphs_that_one_rank_keeps
    for first, priorities in ((1 << 20, 4096), (200, 4096), (200, 3)):
        with mock.patch.multiple(buckets, FIRST_BYTES=first, _PRIORITIES=priorities):
            for use in uses:
                compare(use, Awkward(), grid, plan, rtol=1e-5, atol=1e-6)


@on_ranks(2)
def test_a_weight_may_be_swapped_while_an_older_graph_lives():
    def train(model):
        (loss := model(samples(5)).sum()).backward()
        model.zero_grad()
        torch.utils.swap_tensors(model[0].weight, nn.Parameter(model[0].weight.detach() * 2))
        model(samples(5)).square().sum().backward()
        return loss, gradients(model)

    compare(train, network(), mesh(dp=2), {})


@on_ranks(2)
def test_anomaly_detection_finds_nothing_in_buckets():
    # Memory that nothing has written then holds NaN.
    torch.use_deterministic_algorithms(True)
    with torch.autograd.set_detect_anomaly(True):
        compare(accumulated, Awkward(), mesh(dp=2), {}, rtol=1e-5, atol=1e-6)


@on_ranks(2)
def test_buckets_start_before_the_backward_pass_ends():
    torch.manual_seed(0)
    model = nn.Sequential(*(nn.Linear(256, 256) for _ in range(16)))
    shoal.parallelize(model, mesh(dp=2), {})
    with collectives_made() as made:

        def note_first_layer(module, inputs, output):
            output.register_hook(lambda _: made.append(("first layer", 0)))

        model[0].register_forward_hook(note_first_layer)
        model(torch.ones(4, 256)).sum().backward()
    assert [name for name, _ in made] == ["start_sum", "start_sum", "first layer", "start_sum"]
