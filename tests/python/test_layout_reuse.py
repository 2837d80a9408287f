"""A partial sum is reduced once and gradients share the way back, and no result changes for it."""

import contextlib
import copy
import functools
import gc
import pickle
import weakref
from random import Random

import pytest
import shoal
import torch
import torch._dynamo  # A checkpoint would import it in every rank.
import torch.distributed as dist
from layouts import counting, line, mesh_of, numbers
from ranks import on_ranks
from torch.testing import assert_close
from torch.utils.checkpoint import (
    CheckpointPolicy,
    checkpoint,
    create_selective_checkpoint_contexts,
)


def operands(dtype=torch.float64):
    return [numbers(*shape).to(dtype).requires_grad_() for shape in ((4, 7), (7, 6))]


def partial_product(x, w):
    """On a mesh of two axes, its rows are sharded too."""
    mesh = mesh_of((2, 2)) if dist.get_world_size() == 4 else line()
    rows = "b" if "b" in mesh.names else None
    left, right = mesh.layout(rows, "a"), mesh.layout("a", None)
    product = shoal.distribute(x, left) @ shoal.distribute(w, right)
    assert product.sharding.partial
    return product


def whole(tensor):
    return tensor.full() if isinstance(tensor, shoal.DistTensor) else tensor


def compare(program, dtype=torch.float64, **tolerance):
    """Runs `program(product)` with and without Shoal. It returns tensors, and those that have a
    gradient are differentiated."""
    sides = []
    for multiply in (partial_product, torch.matmul):
        leaves = operands(dtype)
        results = [whole(each) for each in program(multiply(*leaves))]
        learning = [each for each in results if each.requires_grad]
        if learning:
            sum((each * (index + 1)).sum() for index, each in enumerate(learning)).backward()
        sides.append((results, [x.requires_grad for x in results], [x.grad for x in leaves]))
    assert_close(*sides, **tolerance)


def collectives_of(program):
    product = partial_product(*operands())
    with counting() as received:
        program(product)
    return len(received)


def selective(function, *inputs):
    contexts = functools.partial(
        create_selective_checkpoint_contexts,
        lambda context, op, *args, **kwargs: CheckpointPolicy.MUST_SAVE,
    )
    return checkpoint(function, *inputs, use_reentrant=False, context_fn=contexts)


@on_ranks(2, 3)
def test_a_partial_sum_is_reduced_once():
    programs = [
        lambda p: (p.tanh(), p.exp(), p.softmax(1), p.full(), p.full(), p.sort(1)),
        lambda p: (p.tanh(), p.view(-1).exp(), p.T.sin(), p[1:].cos(), p.chunk(2)[1].abs()),
        lambda p: (p.T.reshape(2, 3, 4)[None].tanh(), p.T.exp(), p.sin()),
        lambda p: (p.detach().tanh(), p.data.exp(), p.sin()),
        lambda p: (p.tanh(), (p + 1).exp(), (2 * p).exp()),
        lambda p: (torch.no_grad()(torch.tanh)(p), p.exp(), torch.inference_mode()(torch.sin)(p)),
        lambda p: (p.tanh(), p.local.sum(), p.exp()),
    ]
    assert [collectives_of(each) for each in programs] == [1] * len(programs)
    given = shoal.DistTensor(torch.full((3,), torch.nan), line().layout(None, partial="a"), (3,))
    with counting() as received:
        given.tanh(), given.exp(), given.full()
    assert len(received) == 1


@on_ranks(2)
def test_gradients_share_one_all_reduce():
    for partial in (False, True):
        leaves = operands()
        inner = line().layout(None, "a"), line().layout("a", None)
        parts = [
            shoal.distribute(x.detach(), y).requires_grad_()
            for x, y in zip(leaves, inner, strict=True)
        ]
        source = parts[0] @ parts[1] if partial else (leaves[0] @ leaves[1])
        weights = [numbers(6, 40 + index).double() for index in range(3)]
        columns = [shoal.distribute(each, inner[0]) for each in weights]
        reused = source.tanh() if partial else source
        loss = sum((reused @ each).square().sum() for each in columns).full()
        with counting() as received:
            loss.backward()
        found = parts[0].grad.full() if partial else leaves[0].grad
        x, w = operands()
        plain = (x @ w).tanh() if partial else x @ w
        sum((plain @ each).square().sum() for each in weights).backward()
        assert_close(found, x.grad)
        # Buckets of weights are not counted.
        assert len(received) == partial


def _write_unseen(p):
    local = p.local if isinstance(p, shoal.DistTensor) else p
    local.detach().numpy()[...] *= 3


WRITES = [
    lambda p: p.mul_(2),
    lambda p: p.add_(1),
    lambda p: p[1].zero_(),
    lambda p: p.T.mul_(2),
    lambda p: p.data.mul_(2),
    lambda p: p.detach().mul_(2),
    lambda p: setattr(p, "data", p.data * 2),
    lambda p: getattr(p, "local", p).mul_(2),
    lambda p: getattr(p, "local", p).data.mul_(2),
    _write_unseen,
    lambda p: p.tanh().zero_(),
    lambda p: whole(p * 1).zero_(),
    lambda p: p.to(p.dtype, copy=True).zero_(),
]


@on_ranks(2)
def test_a_write_is_seen_by_later_uses():
    def program(write, through_view, p):
        view = p.view(2, 2, 6)
        before = (view if through_view else p).tanh(), whole(p).clone()
        write(p)
        return *before, p.tanh(), view.tanh(), p + 1

    for write in WRITES:
        for through_view in (False, True):
            for mode in (torch.no_grad, torch.inference_mode):
                with mode():
                    compare(functools.partial(program, write, through_view))
    for write in WRITES[:4]:
        compare(functools.partial(program, write, False))


@on_ranks(2)
def test_one_rank_may_write_to_its_own_buffer_between_looks():
    buffer = torch.zeros(3)
    total = shoal.DistTensor(buffer, line().layout(None, partial="a"), (3,))
    for step in range(4):
        if step % 2 == dist.get_rank():
            buffer += 1
        assert total.full().tolist() == total.tolist() == [step + 1] * 3


@on_ranks(2)
def test_modes_of_autograd_may_change_between_uses():
    def across(mode, first, p):
        view = p.T
        with mode():
            (view if first else p).tanh()
            view.exp()
        return p.exp(), view.sin()

    def learns_later(p):
        leaf = p.detach()
        leaf.tanh()
        leaf.requires_grad_()
        return torch.autograd.grad(leaf.exp().sum(), leaf)

    def stops_learning(p):
        before = p.tanh()
        return before, p.detach_().exp()

    def view_without_graph(p):
        with torch.no_grad():
            view = p.T
            p.mul_(2)
            return [view.tanh()]

    for mode in (torch.no_grad, torch.inference_mode):
        for first in (False, True):
            compare(functools.partial(across, mode, first))
    for program in (learns_later, stops_learning, view_without_graph):
        compare(program)


@on_ranks(2)
def test_a_view_has_its_own_gradient():
    def program(p):
        view = p.T
        p.tanh()
        view.register_hook(lambda gradient: 3 * gradient)
        p.register_hook(lambda gradient: gradient + 1)
        loss = view.exp().sum() + p.sin().sum()
        return *torch.autograd.grad(loss, [view, p], retain_graph=True), loss

    compare(program)


@on_ranks(2)
def test_second_derivatives_and_repeated_passes_are_right():
    def program(p):
        loss = (p.tanh() * p.sin()).sum() + p.T.cos().sum()
        (slope,) = torch.autograd.grad(loss, p, create_graph=True)
        whole(loss).backward(retain_graph=True)
        return slope.square(), p.exp()

    compare(program)


@on_ranks(2)
def test_checkpoints_recompute_what_they_computed():
    def block(p):
        other = (p * 2).T
        return (p + 1).tanh() * p.sin() + other.cos().T + (p + 2).tanh() + p[:, 1:].exp().sum()

    def program(run, before, after, p):
        earlier = [p.exp()] if before else []
        return *earlier, run(block, p), run(block, p), *([p.cos()] if after else [])

    plain = functools.partial(checkpoint, use_reentrant=False)

    def nested(function, p):
        return plain(lambda q: q.tanh() + plain(lambda: function(q)) + (q + 1).sin(), p)

    def reentrant(function, p):
        multiply = torch.matmul if type(p) is torch.Tensor else partial_product
        w = numbers(6, 6).double()
        return checkpoint(lambda x: whole(function(multiply(x, w))), whole(p), use_reentrant=True)

    def hooked(function, p):
        with torch.autograd.graph.saved_tensors_hooks(torch.Tensor.detach, lambda x: x):
            return function(p)

    def offloaded(function, p):
        with torch.autograd.graph.saved_tensors_hooks(lambda x: x, lambda x: x):
            return plain(function, p)

    for run in (plain, selective, nested, reentrant, hooked, offloaded):
        for before in (False, True):
            compare(functools.partial(program, run, before, not before))


@on_ranks(2)
def test_a_selective_checkpoint_may_use_a_replica_twice():
    def block(x, w):
        return (x[None] @ w).tanh() * (x.expand(3, 4, 7) @ w).sin() + x @ w + (x + 1) @ w + x @ w

    (x, w), (y, v) = operands(), operands()
    columns = shoal.distribute(w, line().layout(None, "a"))
    selective(block, x * 2, columns).full().sum().backward()
    block(y * 2, v).sum().backward()
    assert_close((x.grad, w.grad), (y.grad, v.grad))


@on_ranks(2)
def test_float16_is_reduced_once_and_keeps_its_type():
    def program(p):
        return p.tanh(), p.T.sin(), p + 1, p.float(), p[1:].cos()

    compare(program, torch.float16, atol=0.1, rtol=0.02)
    product = partial_product(*operands(torch.float16))
    with counting() as received:
        program(product)
    assert len(received) == 1


@on_ranks(2)
def test_copies_are_tensors_of_their_own():
    def program(duplicate, p):
        leaf = p.detach().requires_grad_()
        leaf.tanh()
        twin = duplicate(leaf)
        slopes = torch.autograd.grad(twin.exp().sum(), twin)
        with torch.no_grad():
            twin.mul_(2)
            return *slopes, twin.tanh(), leaf.tanh()

    for duplicate in (copy.copy, copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))):
        compare(functools.partial(program, duplicate))


@on_ranks(2)
def test_a_list_of_sizes_may_change_after_it_made_a_view():
    def program(p):
        order = [1, 0, 2]
        view = p.view(2, 2, 6).permute(order)
        order.sort()
        return [view.tanh()]

    compare(program)


@on_ranks(2)
def test_one_rank_may_keep_old_graphs_and_make_unused_ones():
    (x, w), (y, v) = operands(), operands()
    columns = shoal.distribute(w.detach(), line().layout(None, "a"))
    kept, other = [], numbers(4, 7).double().requires_grad_()
    for _ in range(3):
        loss = ((x @ columns).tanh() * (other @ columns)).sum()
        if dist.get_rank() == 0:
            kept += [loss, x @ columns]
        loss.backward()
        ((y @ v).tanh() * (other.detach() @ v)).sum().backward()
    assert_close(x.grad, y.grad)


@on_ranks(2)
def test_nothing_outlives_its_tensor():
    gc.disable()
    x, w = operands()
    activation = x.exp()
    p = partial_product(activation, w)
    view, alias = p.T, p.detach()
    results = view.tanh(), p.exp(), checkpoint(torch.sin, p, use_reentrant=False)
    graph = [weakref.ref(each) for each in (p, view, p.local, activation.untyped_storage())]
    memory = weakref.ref(p.local.untyped_storage())
    del p, view, results, activation
    assert [each() for each in graph] == [None] * 4
    for _ in range(2000):
        alias = alias.detach()
    assert_close(alias.tanh().full(), (x.exp() @ w).tanh())
    del alias
    assert memory() is None


VIEWS = [
    lambda p: p.T,
    lambda p: p.view(p.shape),
    lambda p: p[None][0],
    lambda p: p[:, : p.shape[1] // 2 + 1],
    lambda p: p.expand(2, *p.shape)[1],
    torch.Tensor.detach,
]
USES = [
    torch.tanh,
    lambda p: p.softmax(-1),
    lambda p: p * 0.5,
    lambda p: p + 1,
    lambda p: p.T @ p.sin(),
    lambda p: p.cumsum(0),
    lambda p: whole(p) * 1,
]


def random_program(seed, p):
    """Writes only where there is no graph, which they could spoil."""
    random, live, results = Random(seed), [p], []
    for _ in range(14):
        chosen, kind = random.choice(live), random.random()
        if kind < 0.3:
            live.append(random.choice(VIEWS)(chosen))
        elif kind < 0.5 and not torch.is_grad_enabled():
            random.choice(WRITES[:6:2])(random.choice([x for x in live if 0 not in x.stride()]))
        elif kind < 0.65:
            use = random.choice(USES[:-1])
            results.append(checkpoint(use, chosen, use_reentrant=False))
        else:
            with torch.no_grad() if random.random() < 0.2 else contextlib.nullcontext():
                results.append(random.choice(USES)(chosen))
            live.append(results[-1])
    return *results, *(each.sin() for each in live)


@pytest.mark.filterwarnings("ignore:shoal")
@on_ranks(2, 4)
def test_random_programs_match_plain_tensors():
    for seed in range(80 // dist.get_world_size() ** 2):
        with torch.set_grad_enabled(seed % 2 == 0):
            compare(functools.partial(random_program, seed))
