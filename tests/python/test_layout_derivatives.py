"""Every mode of differentiation is right on a DistTensor, or is refused by name."""

import warnings
from random import Random

import pytest
import shoal
import torch
from layouts import line, mesh_of, numbers, quarters, random_layout, scatter
from ranks import on_ranks
from shoal import DistTensor, LayoutError, distribute
from torch import nn
from torch.autograd import forward_ad
from torch.nn import functional
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint


def layer_norm(x, w):
    """torch's own has a wrong third derivative."""
    if isinstance(x, DistTensor):
        mesh = x.sharding.mesh
        x, w = x.redistribute(mesh.layout(None, "a")), w.redistribute(mesh.layout("a"))
        with shoal.policy("merge"):
            return functional.layer_norm(x, (5,), w, w * w)
    centred = x - x.mean(1, True)
    return centred * (centred.square().mean(1, True) + 1e-5).rsqrt() * w + w * w


CALLS = {
    "layer_norm": layer_norm,
    "rms_norm": lambda x, w: functional.rms_norm(x, (5,), w),
    "softmax": lambda x, w: x.softmax(1) + x.log_softmax(0) * w,
    "logsumexp": lambda x, w: (x * w).logsumexp(1),
    "cross_entropy": lambda x, w: functional.cross_entropy(x * w, torch.tensor([4, 0, 2])),
    "prod": lambda x, w: x.prod(1, True) + (x.prod(0) * w).prod(),
    "amax": lambda x, w: (x * w).amax(0).amax() + x.amin(1),
    "topk": lambda x, w: (x * w).topk(2).values * x.max(1, True).values,
    "cumsum": lambda x, w: x.cumsum(1) * w.cumsum(0),
    "matmul": lambda x, w: (x @ x.t() @ x) @ w,
    "mean": lambda x, w: x.mean(0) * w,
    "reshape": lambda x, w: (x * w).reshape(5, 3).mul_(2),
    "gathered": lambda x, w: x.flip(1) * w,
}


def whole(x):
    return x.full() if isinstance(x, DistTensor) else x


def derivatives(call, inputs):
    """Of three orders. The first is also differentiated by the seed that it started from."""
    result = call(*inputs)
    seed = (numbers(*result.shape).double() + 2).requires_grad_()
    slopes = torch.autograd.grad(result, inputs, seed, create_graph=True)
    found, inputs = list(slopes), [*inputs, seed]
    for _ in range(2):
        total = sum(whole((each / 9).sin().sum()) for each in slopes) + whole(result.sin().sum())
        slopes = torch.autograd.grad(total, inputs, create_graph=True)
        found += slopes
    return [whole(each) for each in found]


@on_ranks(2, 4)
def test_higher_derivatives_are_torchs():
    warnings.simplefilter("ignore")
    mesh = line() if len(line().ranks) == 2 else mesh_of((2, 2), (1, 3, 0, 2))
    random, inputs = Random(0), [numbers(3, 5).double(), numbers(5).double()]
    for name, call in CALLS.items():
        expected = derivatives(call, [each.clone().requires_grad_() for each in inputs])
        for attempt in range(4):
            layouts = [random_layout(random, mesh, each.shape) for each in inputs]
            if attempt == 0:
                layouts = [mesh.layout(None, "a"), mesh.layout("a")]
            tensors = [scatter(random, *pair) for pair in zip(inputs, layouts, strict=True)]
            found = derivatives(call, [each.requires_grad_() for each in tensors])
            assert_close(found, expected, msg=lambda text: f"{name} {layouts}: {text}")  # noqa: B023


@on_ranks(2)
def test_transforms_are_refused_by_name():
    plain, layout = numbers(4, 6), line().layout(None, "a")
    x = distribute(plain, layout)
    inside = lambda t: distribute(t, layout).softmax(1).full().sum()  # noqa: E731
    beside = lambda t: (x * t).softmax(1).full().sum()  # noqa: E731
    for call, argument in ((inside, plain), (beside, plain), (lambda t: t.softmax(-1).sum(), x)):
        for transform in (torch.func.grad, torch.func.jacfwd, torch.func.vmap):
            with pytest.raises(LayoutError, match=r"torch\.func|forward-mode"):
                transform(call)(argument)
        with pytest.raises(LayoutError, match=r"torch\.func|forward-mode"):
            torch.func.jvp(call, (argument,), (argument,))
        with forward_ad.dual_level(), pytest.raises(LayoutError, match="forward-mode"):
            call(forward_ad.make_dual(argument, plain))
    with forward_ad.dual_level():
        assert_close(x.softmax(1).full(), plain.softmax(1))


@on_ranks(2)
def test_the_functional_forms_are_torchs():
    plain, layout = numbers(2, 3).double(), line().layout(None, "a")
    alone = lambda t: (functional.layer_norm(t, (3,)) * plain).softmax(1).prod(1).sum()  # noqa: E731
    sharded = lambda t: alone(distribute(t, layout)).full()  # noqa: E731
    forms = torch.autograd.functional
    for form in (forms.jvp, forms.hvp, forms.vhp):
        assert_close(form(sharded, plain, plain + 1), form(alone, plain, plain + 1))
    assert_close(forms.hessian(sharded, plain), forms.hessian(alone, plain))
    with pytest.raises(LayoutError, match="batch"):
        forms.hessian(sharded, plain, vectorize=True)


@on_ranks(2)
def test_hooks_and_recomputation_see_whole_gradients():
    def run(place):
        torch.manual_seed(0)
        layer, seen = nn.Linear(6, 3).double(), []
        layer.weight = nn.Parameter(place(layer.weight.data))
        x = place(quarters(Random(0), 4, 6)).requires_grad_()
        with torch.autograd.graph.save_on_cpu():
            hidden = checkpoint(lambda x: layer(x.softmax(1)), x, use_reentrant=False)
        hidden.retain_grad()
        hidden.register_hook(lambda gradient: seen.append(gradient) or gradient.square())
        (slope,) = torch.autograd.grad(hidden.sin().sum(), x, create_graph=True)
        slope.square().sum().backward()
        return [whole(each) for each in (*seen, hidden.grad, x.grad, layer.weight.grad)]

    assert_close(run(lambda x: distribute(x, shoal.Layout(line(), "-, a"))), run(lambda x: x))


@on_ranks(3)
def test_an_empty_shard_of_a_vector_stays_in_the_graph_of_cat():
    def second_derivative(x, first, second):
        joined = torch.cat([(first * x).sum() * first, second])
        (slope,) = torch.autograd.grad(joined.pow(3).sum(), x, create_graph=True)
        return torch.autograd.grad(slope.square().sum(), x)[0]

    wholes = numbers(1).requires_grad_(), numbers(2), numbers(6)
    parts = [distribute(each, line().layout("a")) for each in wholes[1:]]
    for _ in range(2):
        assert_close(second_derivative(wholes[0], *parts), second_derivative(*wholes))
