"""Modules' hooks, autograd Functions and activation checkpoints on DistTensors."""

from functools import partial

import pytest
import shoal
import torch
from ranks import on_ranks
from shoal._tensor import functions
from torch import nn
from torch.nn.modules import module as modules
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint
from training import batch, compare, gradients, grid_of_job, language_model, mesh, samples, whole


def hooked(model, register):
    """Every hook notes the tensors that it sees, and replaces them."""
    seen, names = [], {each: name for name, each in model.named_modules()}

    def change(module, values):
        if isinstance(values, tuple):
            return tuple(change(module, each) for each in values)
        if not isinstance(values, torch.Tensor) or not values.is_floating_point():
            return values
        seen.append({names.get(module, ""): whole(values.detach()).clone()})
        return values * 1.1 + values.mean() / 10

    handles = register(
        model,
        forward_pre=change,
        forward=lambda module, _, output: change(module, output),
        full_backward_pre=change,
        full_backward=lambda module, inputs, outputs: change(module, (outputs, inputs))[1],
    )
    model(**batch(3)).loss.backward()
    for each in handles:
        each.remove()
    return seen, gradients(model)


def on_some(model, **hooks):
    layer = model.model.layers[1]
    chosen = layer.self_attn.q_proj, layer.self_attn.o_proj, layer.mlp, layer, model.lm_head
    return [getattr(x, f"register_{kind}_hook")(hooks[kind]) for x in chosen for kind in hooks]


def on_all(model, **hooks):
    return [getattr(modules, f"register_module_{kind}_hook")(hooks[kind]) for kind in hooks]


@pytest.mark.filterwarnings("ignore:.*backward hook")
@on_ranks(2, 4)
def test_hooks_see_and_replace_whole_values():
    grid = grid_of_job() if torch.distributed.get_world_size() == 4 else mesh(tp=2)
    for register in (on_some, on_all):
        compare(partial(hooked, register=register), language_model("llama"), grid)


@on_ranks(2, 4)
def test_transformers_checkpoints_work_with_frozen_embeddings():
    def train(model, reentrant):
        model.train().get_input_embeddings().requires_grad_(False)
        model.gradient_checkpointing_enable({"use_reentrant": reentrant})
        model.enable_input_require_grads()
        output = model(**batch(3))
        output.logits.retain_grad()
        output.loss.backward()
        return output.logits.grad, gradients(model)

    grid = grid_of_job() if torch.distributed.get_world_size() == 4 else mesh(tp=2)
    for reentrant in (False, True):
        compare(partial(train, reentrant=reentrant), language_model("qwen3"), grid)


class Scale(torch.autograd.Function):
    """Leaves it to autograd to give the factor's gradient its shape and type."""

    @staticmethod
    def forward(ctx, x, factor):
        ctx.save_for_backward(x, factor)
        ctx.mark_non_differentiable(signs := x > 0)
        return x * x * factor, signs

    @staticmethod
    def backward(ctx, gradient, _):
        x, factor = ctx.saved_tensors
        return gradient * 2 * x * factor, gradient * x * x


class Exp(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, in_place):
        if in_place:
            ctx.mark_dirty(x)
        ctx.save_for_backward(result := x.exp_() if in_place else x.exp())
        return result

    @staticmethod
    def backward(ctx, gradient):
        return gradient * ctx.saved_tensors[0], None


def of_mixed_operands(x, factor):
    scaled, signs = Scale.apply(x, factor)
    assert not signs.requires_grad
    return Exp.apply(scaled / 9, False) * signs


def in_place(x, factor):
    Exp.apply(product := x * factor, True)
    return product


def within_checkpoints(x, factor):
    inner = partial(checkpoint, of_mixed_operands, use_reentrant=True)
    return checkpoint(inner, x, factor, use_reentrant=False)


def nested(x, factor):
    run = partial(checkpoint, use_reentrant=False)
    return run(lambda x: run(lambda y: (y * factor).sin().sin(), x.cos()).sin(), x)


def copied_when_saved(x, factor):
    with torch.autograd.graph.saved_tensors_hooks(torch.clone, torch.clone):
        return checkpoint(lambda y: (y * factor).sin(), x * 2, use_reentrant=False)


def twice(x, factor):
    scaled, _ = Scale.apply(x, factor.double().expand(3, 6))
    return torch.autograd.grad(scaled.sin().sum(), x, create_graph=True)[0]


@on_ranks(2)
def test_autograd_functions_take_distributed_tensors():
    def run(call, place):
        x, factor = nn.Parameter(place(samples(3))), nn.Parameter(samples(1)[0].float())
        (result := call(x, factor)).square().sum().backward()
        return result, x.grad, factor.grad

    for text in ("tp, -", "-, tp", "-, -; sum(tp)"):
        place = partial(shoal.distribute, layout=shoal.Layout(mesh(tp=2), text))
        for call in (
            of_mixed_operands,
            in_place,
            within_checkpoints,
            nested,
            copied_when_saved,
            twice,
        ):
            assert_close(whole(run(call, place)), run(call, lambda x: x))


@on_ranks(2)
def test_a_function_never_gives_a_wrong_gradient():
    x = nn.Parameter(shoal.distribute(samples(3), mesh(tp=2).layout("tp", None)))
    with pytest.raises(shoal.LayoutError, match="differentiated twice"):
        torch.autograd.grad(Exp.apply(x, False).sum(), x, create_graph=True)
    # This is what `Scale.apply` gives before Shoal has wrapped it.
    stored = vars(functions._Enter)["apply"].__get__(None, Scale)
    with pytest.raises(shoal.LayoutError, match="stored before"):
        stored(x, torch.ones(6))
    with pytest.raises(shoal.LayoutError, match="stored before"):
        factor = torch.ones(6, requires_grad=True)
        checkpoint(lambda y: stored(x, y)[0].full(), factor, use_reentrant=True).sum().backward()
    with pytest.raises(RuntimeError, match="inplace operation"):
        Exp.apply(x, False).add_(1).sum().backward()
    scaled, _ = Scale.apply(product := x * 2, torch.ones(6))
    product.add_(1)
    with pytest.raises(RuntimeError, match="inplace operation"):
        scaled.sum().backward()


class Doubled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        torch._dynamo.graph_break()
        return x * 2

    @staticmethod
    def backward(ctx, gradient):
        return gradient * 2


@on_ranks(1)
def test_programs_without_distributed_tensors_still_compile():
    def note(graph, inputs):
        graphs.append(graph)
        return graph

    layer, x, graphs = nn.Linear(3, 3), torch.ones(3, requires_grad=True), []
    layer.register_full_backward_hook(lambda *_: None)
    for call in (lambda x: Doubled.apply(x.sin()).cos(), Doubled.apply, layer):
        found, expected = torch.compile(call, backend=note)(x), call(x)
        assert_close(*(torch.autograd.grad(each.sum(), x) for each in (found, expected)))
    targets = {node.target for graph in graphs for node in graph.graph.nodes}
    assert {"sin", "cos"} <= targets and "detach" not in targets
