"""Random layouts, and the check of one call against torch on whole tensors."""

import contextlib
import itertools
import math
from dataclasses import dataclass, field
from unittest import mock

import shoal
import torch
import torch.distributed as dist
from shoal import ops
from shoal._tensor import collectives
from torch.testing import assert_close
from torch.utils._pytree import tree_leaves

MESHES = [(2,), (3,), (4,), (2, 2), (2, 3), (2, 2, 2)]


def mesh_of(shape, ranks=()):
    return shoal.Mesh(shape, ("a", "b", "c")[: len(shape)], ranks)


def line():
    return mesh_of((dist.get_world_size(),))


def numbers(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape)))


def quarters(random, *shape, low=-12):
    """Their sums are exact, and they often tie."""
    values = [random.randint(low, 12) / 4 for _ in range(math.prod(shape))]
    return torch.tensor(values, dtype=torch.float64).view(shape)


def random_layout(random, mesh, shape, ops=("sum", "sum", "max")):
    places = [*range(len(shape))] * 2 + ["replicated"] + ["partial"] * bool(ops)
    place = {name: random.choice(places) for name in random.sample(mesh.names, len(mesh.names))}
    dims = [[name for name in place if place[name] == dim] for dim in range(len(shape))]
    cuts, segments = {}, {}
    for dim, (names, length) in enumerate(zip(dims, shape, strict=True)):
        shards = math.prod(mesh.shape[mesh.names.index(name)] for name in names)
        if names and random.random() < 0.2:
            cuts[dim] = sorted(random.randint(0, length) for _ in range(shards - 1))
        elif names and length > 1 and random.random() < 0.2:
            segments[dim] = (first := random.randint(1, length - 1)), length - first
    partial = [name for name in place if place[name] == "partial"]
    op = random.choice(ops) if partial else "sum"
    return mesh.layout(*dims, partial=partial, op=op, cuts=cuts, segments=segments)


def scatter(random, whole, layout):
    """As `distribute`, but partial values are uneven and of mixed signs."""
    if not layout.partial:
        return shoal.distribute(whole, layout)
    mesh = layout.mesh
    axes = [mesh.names.index(name) for name in layout.partial]
    coordinates = list(itertools.product(*map(range, mesh.shape)))
    own = coordinates[mesh.ranks.index(dist.get_rank())]
    positions = sorted({tuple(each[axis] for axis in axes) for each in coordinates})
    noise = quarters(random, len(positions), *whole.shape).to(whole.dtype)
    if "sum(" in str(layout):
        parts = torch.cat([noise[1:], (whole - noise[1:].sum(0, dtype=whole.dtype))[None]])
    else:
        parts = whole - (noise - noise.amin(0))
    part = parts[positions.index(tuple(own[axis] for axis in axes))]
    shards = shoal.distribute(part, shoal.Layout(mesh, str(layout).partition(";")[0]))
    return shoal.DistTensor(shards.local, layout, whole.shape)


@contextlib.contextmanager
def counting():
    """Lists the bytes that each collective brings from other ranks."""
    received = []

    def all_reduce(data, group, op):
        return 2 * (group.size() - 1) * -(-data.numel() // group.size()) * data.itemsize

    def all_to_all(out, data, counts, sent, group):
        return (sum(counts) - counts[group.rank()]) * out.itemsize

    def counted(measure, real):
        def spy(*arguments, **named):
            received.append(measure(*arguments, **named))
            return real(*arguments, **named)

        return spy

    measures = {
        (dist, "all_reduce"): lambda data, op, group: all_reduce(data, group, op),
        (dist, "all_to_all_single"): all_to_all,
        (dist, collectives.ALL_GATHER): lambda whole, part, group: whole.nbytes - part.nbytes,
        (dist, collectives.REDUCE_SCATTER): lambda part, whole, *rest: whole.nbytes - part.nbytes,
        (ops, "all_reduce"): all_reduce,
        (ops, "all_gather"): lambda part, group: part.nbytes * (group.size() - 1),
        (ops, "reduce_scatter"): lambda x, group, op: x.nbytes - x.nbytes // group.size(),
    }
    with contextlib.ExitStack() as patches:
        for (module, name), measure in measures.items():
            spy = counted(measure, getattr(module, name))
            patches.enter_context(mock.patch.object(module, name, spy))
        yield received


@dataclass
class Case:
    """A call. With `op`, the plan that `infer` gives for `arguments` must come true too."""

    call: object
    inputs: list
    op: str | None = None
    arguments: dict = field(default_factory=dict)
    reference: object = None
    constant: tuple = ()


def check(random, case, layouts, policy="auto", gradients=True, **tolerance):
    """Every rank compares its own replica of every result and gradient. Says whether it ran."""
    wholes = [each.clone() for each in case.inputs]
    tensors = [scatter(random, *pair) for pair in zip(wholes, layouts, strict=True)]
    learning = [
        index
        for index, whole in enumerate(wholes)
        if gradients and whole.is_floating_point() and index not in case.constant
    ]
    for index in learning:
        wholes[index].requires_grad_()
        tensors[index].requires_grad_()
    described = [(each.shape, each.sharding, each.dtype) for each in tensors]
    try:
        plan = case.op and shoal.infer(case.op, described, policy=policy, **case.arguments)
        with shoal.policy(policy), counting() as received:
            try:
                results = tree_leaves(case.call(*tensors))
            except shoal.LayoutError as refusal:
                assert not plan, f"only the call was refused: {refusal}"
                raise
    except shoal.LayoutError:
        if policy == "auto":
            raise
        return False

    expected = tree_leaves((case.reference or case.call)(*wholes))
    found = [each.full() for each in results]
    assert_close(found, expected, equal_nan=True, **tolerance)
    assert all(x.local.shape == x.sharding.local_shape(x.shape, dist.get_rank()) for x in results)
    assert policy != "strict" or not received
    if plan:
        assert tuple(each.sharding for each in results) == plan.outputs
        assert sum(received) == plan._core.bytes_received_by(dist.get_rank())
        maximum = torch.tensor(sum(received))
        dist.all_reduce(maximum, dist.ReduceOp.MAX)
        assert maximum == plan.bytes_received

    pairs = [pair for pair in zip(found, expected, strict=True) if pair[1].requires_grad]
    if pairs:
        seeds = [quarters(random, *whole.shape).to(whole.dtype) for _, whole in pairs]
        for side in zip(*pairs, strict=True):
            torch.autograd.backward(side, seeds)
        for index in learning:
            assert_close(
                tensors[index].grad.full(), wholes[index].grad, equal_nan=True, **tolerance
            )
    return True
