"""The adapter repeats calls on DistTensors without their handlers. Nobody may notice."""

import collections
import contextlib
import copy
import itertools
import pickle
import threading
import weakref
from unittest import mock

import pytest
import shoal
import torch
import torch.distributed as dist
from layouts import line
from ranks import on_ranks
from shoal import DistTensor, Layout, LayoutError, distribute
from shoal._tensor import call_cache, planning
from torch import nn
from torch.nn import functional
from torch.nn.utils import parametrize
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

PLAIN = torch.linspace(-1, 1, 6)
Pair = collections.namedtuple("Pair", "first second")
CALLS = [
    lambda x: x * PLAIN + x,
    lambda x: -x / 0.3 - 2,
    lambda x: functional.silu(x) * x,
    lambda x: x.view(5, 2, 2, 3).transpose(1, 2),
    lambda x: x.transpose(0, 2).reshape(-1),
    lambda x: x.permute(2, 0, 1).contiguous(),
    lambda x: x[..., 3:],
    lambda x: x[1:4],
    lambda x: x[-5:, None, 1],
    lambda x: x[:, :, None].expand(5, 2, 3, 6),
    lambda x: torch.cat((x, x * 2), dim=-1),
    lambda x: torch.cat([x, x], 0),
    lambda x: x.to(torch.float64).float(),
    lambda x: x.softmax(-1),
    lambda x: functional.layer_norm(x, (6,), PLAIN, PLAIN),
    lambda x: functional.linear(x, PLAIN.expand(4, 6), PLAIN[:4]),
    lambda x: x @ x.transpose(1, 2),
    lambda x: functional.scaled_dot_product_attention(x, x, x, is_causal=True),
    lambda x: x.clone().mul_(0.7).addcmul_(x, x, value=0.1),
    lambda x: torch.stack(Pair(x, x)),
]


def forget():
    for cache in call_cache._installed:
        cache.clear()


@contextlib.contextmanager
def counting_plans():
    with mock.patch.object(planning, "_cached_plan", wraps=planning._cached_plan) as spy:
        yield spy


@on_ranks(3)
def test_a_repeated_call_gives_torchs_values_gradients_and_views():
    torch.manual_seed(0)
    layouts = "a, -, -", "-, a, -", "-, -, a"
    modes = torch.enable_grad, torch.no_grad, torch.inference_mode
    for call, text, mode in itertools.product(CALLS, layouts, modes):
        for turn in range(3):
            # Tags must agree where only some ranks have the call in their cache.
            if turn == 2 and dist.get_rank() == 0:
                forget()
            whole = torch.randn(5, 2, 6)
            x = distribute(whole, Layout(line(), text))
            with mode():
                found, expected = (call(each.requires_grad_()) for each in (x, whole))
                assert_close(found.full(), expected)
                if mode is torch.enable_grad:
                    found.sin().sum().backward()
                    expected.sin().sum().backward()
                    assert_close(x.grad.full(), whole.grad)
                elif not found._view_source and 0 not in expected.stride():
                    found.zero_(), expected.zero_()
                    assert_close(x.full(), whole)


@on_ranks(2)
def test_repeated_calls_are_not_planned_again():
    x = distribute(torch.ones(5, 2, 6), line().layout(None, "a", None))
    for call in CALLS[:3] + CALLS[6:8] + CALLS[10:16]:
        call(x)
        with counting_plans() as plans:
            call(x)
        assert not plans.called


@on_ranks(2)
def test_a_view_follows_its_base_to_another_offset():
    whole = torch.arange(24.0).view(4, 6)
    x = distribute(whole, line().layout("a", None))
    for column in (0, 2, 4, 0):
        assert torch.equal(x[:, column : column + 2][:, 1:].full(), whole[:, column + 1, None])


@on_ranks(2)
def test_what_a_call_depends_on_is_looked_at_each_time():
    whole = torch.arange(12).view(4, 3)
    x = distribute(whole, line().layout("a", None))
    for factor in (0.25, 0.75, 2, 2.0, True):
        assert_close((x * factor).full(), whole * factor)
    torch.set_default_dtype(torch.float64)
    assert (x * 0.25).dtype == torch.float64
    torch.set_default_dtype(torch.float32)

    x = x.float()
    for dtype in (torch.bfloat16, torch.float16):
        leaf = x.detach().requires_grad_()
        with torch.autocast("cpu", dtype):
            product = checkpoint(functional.linear, leaf, torch.ones(2, 3), use_reentrant=False)
        assert product.dtype == dtype
        product.sum().backward()

    for stop in (1, 2):
        assert x[:, : distribute(torch.tensor(stop), line().layout())].shape == (4, stop)
        assert x[:, : torch.tensor(stop == 2)].shape == (4, stop - 1)
        assert x[:, torch.tensor(stop == 2) :].shape == (4, 4 - stop)

    x[1:], x[1:]
    with shoal.policy("strict"), pytest.raises(LayoutError):
        x[1:]

    row = x[0]
    row * 2, x.mul_(0.5), x.mul_(0.5)
    with pytest.raises(LayoutError, match="has since changed"):
        row * 2

    x.exp(), x.exp()
    with torch.autograd.forward_ad.dual_level(), pytest.raises(LayoutError, match="forward-mode"):
        x * torch.autograd.forward_ad.make_dual(torch.ones(3), torch.ones(3))


@on_ranks(2)
def test_a_mode_sees_the_same_operators_each_time():
    class Listing(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            seen.append(func)
            return func(*args, **kwargs or {})

    x, seen = distribute(torch.ones(4, 6), line().layout("a", None)), []
    x.view(4, 2, 3), x.view(4, 2, 3)
    with Listing():
        x.view(4, 2, 3)
    assert seen == [torch.ops.aten.view.default]


@on_ranks(2)
def test_the_cache_keeps_no_tensor_alive():
    x = distribute(torch.ones(4, 6), line().layout("a", None))
    results = [x * x, x * x, x.view(4, 2, 3), x.view(4, 2, 3)]
    references = [weakref.ref(each) for y in (x, *results) for each in (y, y.local)]
    del x, results
    assert not any(each() is not None for each in references)


@on_ranks(2)
def test_threads_may_clear_the_cache_during_a_call():
    whole = torch.ones(64, 256)
    wrong, tensors = [], [distribute(whole, line().layout("a", None)) for _ in range(3)]

    def work(x):
        for turn in range(300):
            wrong.extend((x * x + x).local.ne(2).nonzero().tolist())
            if turn % 7 == 0:
                forget()

    threads = [threading.Thread(target=work, args=[each]) for each in tensors]
    for action in (threading.Thread.start, threading.Thread.join):
        list(map(action, threads))
    assert not wrong


def two_layers():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 6, bias=False), nn.SiLU(), nn.Linear(6, 4, bias=False))
    x = torch.randn(3, 4)
    expected, mesh = model(x), shoal.Mesh((2,), ("tp",))
    plan = {"0.weight": mesh.layout("tp", None), "2.weight": mesh.layout(None, "tp")}
    return shoal.parallelize(model, mesh, plan).requires_grad_(False), x, expected


@on_ranks(2)
def test_a_repeated_product_is_reduced_in_the_present_group(tmp_path):
    model, x, expected = two_layers()
    for turn in range(4):
        if turn == 3 and dist.get_rank() == 1:
            forget()
        with counting_plans() as plans:
            found = model(x)
        assert not isinstance(found, DistTensor)
        assert_close(found, expected)
        assert turn not in (1, 2) or not plans.called

    old, rank = dist.group.WORLD, dist.get_rank()
    dist.destroy_process_group()
    dist.init_process_group("shoal", f"file://{tmp_path}/store", world_size=2, rank=rank)
    assert old is not dist.group.WORLD
    assert_close(model(x), expected)


@on_ranks(2)
def test_a_repeated_product_of_different_batches_is_an_error():
    model, x, _ = two_layers()
    model(x), model(x)
    with pytest.raises(dist.DistError, match="A DistTensor made this call"):
        model(x) if dist.get_rank() else model(x[:2])


@on_ranks(2)
def test_a_sharded_linear_module_follows_later_changes():
    model, x, expected = two_layers()
    model(x), model(x)
    for duplicate in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        duplicate[2].weight = nn.Parameter(duplicate[2].weight * 2, requires_grad=False)
        assert_close(duplicate(x).full(), 2 * expected)
    assert_close(model(x), expected)
    with mock.patch.object(nn.Linear, "forward", lambda self, input: input):
        assert_close(model(x), functional.silu(x))
    parametrize.register_parametrization(model[2], "weight", nn.Tanh())
    hidden = functional.silu(x @ model[0].weight.full().T)
    assert_close(model(x).full(), hidden @ model[2].weight.full().T)


@on_ranks(2)
def test_a_cached_index_does_not_make_a_tensor_a_sequence():
    x = distribute(torch.arange(4.0), line().layout(None))
    assert torch.tensor([x[1], x[1], x[2]]).tolist() == [1, 1, 2]


@on_ranks(2, 3)
def test_a_growing_cache_is_not_planned_for_each_length():
    def attend(query, keys, new):
        keys = torch.cat([keys, new], -2)
        return keys, functional.scaled_dot_product_attention(query, keys, keys, enable_gqa=True)

    torch.manual_seed(0)
    wholes = torch.randn(1, 4, 1, 3), torch.randn(1, 2, 2, 3), torch.randn(1, 2, 1, 3)
    # On three ranks the last holds no head.
    query, keys, new = (distribute(x, line().layout(None, "a", None, None)) for x in wholes)
    expected_keys, plans = wholes[1], []
    for _ in range(4):
        keys, found = attend(query, keys, new)
        expected_keys, expected = attend(wholes[0], expected_keys, wholes[2])
        assert_close((keys.full(), found.full()), (expected_keys, expected))
        plans.append(planning._cached_plan.cache_info().misses)
    assert dist.get_rank() == 2 or plans[0] == plans[-1]
    with pytest.raises(LayoutError, match="5"):
        torch.cat([keys, distribute(torch.ones(1, 2, 1, 5), keys.sharding)], 2)
