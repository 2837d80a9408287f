"""DistTensor as a tensor: in modules and optimisers, beside DTensor, and where no rule applies."""

import copy
import io
import operator
import warnings
from unittest import mock

import pytest
import shoal
import torch
import torch.distributed as dist
from layouts import counting, line, mesh_of, numbers
from ranks import on_ranks
from shoal import DistTensor, LayoutError, distribute
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.nn import functional
from torch.testing import assert_close
from torch.utils._pytree import tree_map_only
from torch.utils.checkpoint import checkpoint


@on_ranks(4, backend="gloo")
def test_shards_are_torchs_chunks():
    whole, rank, mesh = numbers(10, 3), dist.get_rank(), mesh_of((2, 2))
    x = distribute(whole, mesh.layout(("b", "a"), None))
    assert torch.equal(x.local, whole.chunk(2)[rank % 2].chunk(2)[rank // 2])
    assert (x.shape, x.size(0), len(x), x.ndim, x.numel()) == (whole.shape, 10, 10, 2, 30)
    assert distribute(whole, line().layout(None, "a")).local.shape == (10, int(rank < 3))
    assert x.tolist() == whole.tolist() and f"{x.sum():.3f}" == f"{whole.sum():.3f}"
    with counting() as received:
        assert "b+a" in repr(x) and "<svg" in x._repr_svg_()
        assert operator.ne(x, None) and x._backward_hooks is None
    assert not received
    for dtype in (torch.bool, torch.int16, torch.bfloat16, torch.complex64, torch.complex128):
        moved = x.to(dtype).redistribute(mesh.layout("a", "b"))
        assert torch.equal(moved.full(), whole.to(dtype))
    # Neither end shares memory with the tensor.
    replica = distribute(whole, mesh.layout(None, None))
    replica.add_(1).full().zero_()
    assert torch.equal(whole, numbers(10, 3)) and torch.equal(replica.local, whole + 1)


@on_ranks(3)
def test_meshes_on_some_ranks_need_only_those():
    for ranks in ([0, 1], [2, 1], [0, 2]):
        layout = mesh_of((2,), ranks).layout("a")
        if dist.get_rank() in ranks:
            assert torch.equal(distribute(numbers(5), layout).full(), numbers(5))
        else:
            with pytest.raises(LayoutError, match="is not on"):
                distribute(numbers(5), layout)
    dist.barrier(dist.new_group())


@on_ranks(2)
def test_operators_in_every_form():
    warnings.simplefilter("error")
    whole, other = numbers(5, 5).abs() + 1, numbers(5).abs() + 1
    x = distribute(whole, line().layout("a", None))
    for name in ["add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "matmul", "lt", "eq"]:
        apply = getattr(operator, name)
        for y in [other] + [2] * (name != "matmul"):
            assert_close(apply(x, y).full(), apply(whole, y))
            assert_close(apply(y, x).full(), apply(y, whole))
        if name not in ("matmul", "lt", "eq"):
            changed, apply = x.clone(), getattr(operator, f"i{name}")
            assert apply(changed, other) is changed and changed.sharding == x.sharding
            assert_close(changed.full(), apply(whole.clone(), other))
            assert_close(apply(whole.clone(), x), apply(whole.clone(), whole))
    for call in (
        lambda x: (~(x > 2) & (x < 1.5)) | (-x).signbit(),
        lambda x: x.T.sum(axis=1, keepdims=True) + abs(+x).mT,
        lambda x: torch.div(other=x.sum(0), input=other),
        lambda x: torch.add(x, 1, out=torch.empty_like(x)),
        lambda x: functional.relu(x - 2, inplace=True).masked_fill(other > 1.5, 3),
        lambda x: torch.stack(list(x.topk(2, 0).values)).view_as(x[:2]),
        lambda x: (x > 2).amax(0).sum(),
        lambda x: x.int().sum(0, dtype=torch.int8) * 0.5,
    ):
        assert_close(call(x).full(), call(whole))
    with torch.inference_mode():
        assert_close(x[1].exp().full(), whole[1].exp())


@on_ranks(2)
def test_views_write_through_or_refuse():
    whole = numbers(4, 6)
    x = distribute(whole, line().layout("a", None))
    for each in (x, whole):
        each.t()[1:3].mul_(2)
        each.split(3)[1].zero_()
        each[1:, 0] += 5
        each[2][1:].add_(1)
        each[3] *= 3
    assert torch.equal(x.full(), whole)
    leaf, found = whole.clone().requires_grad_(), []
    for each in (distribute(leaf, x.sharding) * 2, leaf * 2):
        each[3].mul_(whole[0])
        found += torch.autograd.grad(each.square().sum(), leaf)
    assert_close(*found)
    row = x.unbind()[0]
    with pytest.raises(LayoutError, match="copy and not a view"):
        row[1:].add_(1)
    x.add_(1)
    with pytest.raises(LayoutError, match="has since changed"):
        row.full()


@on_ranks(2, backend="gloo")
def test_effects_and_corner_cases_are_torchs():
    def changing_count(x):
        k = torch.tensor(1)
        return x.topk(k, 0).values, x.topk(k.add_(1), 0).values

    def running_statistics(x):
        mean, variance = x[:1].flatten().clone(), x[:1].flatten().abs()
        return functional.batch_norm(x, mean, variance, training=True), mean, variance

    def fused_steps(x):
        optimiser = torch.optim.Adam([weight := nn.Parameter(x)], 0.1, fused=True)
        for _ in range(3):
            weight.sin().sum().backward()
            optimiser.step()
        return weight

    warnings.simplefilter("ignore")
    last = torch.arange(12).view(3, 4) == 11
    for call in (
        # A shard of one row is contiguous where the whole is not.
        lambda x: x.t().contiguous().add_(1),
        lambda x: x[:, :2].contiguous().add_(1),
        lambda x: x[:, :2].reshape(-1).add_(1),
        lambda x: ((y := x.t() + 1).contiguous().add_(1), y),
        lambda x: (x[1:].contiguous().add_(1), x.reshape(3, 2, 2).add_(1)),
        changing_count,
        running_statistics,
        fused_steps,
        lambda x: functional.embedding(torch.tensor([0, 2]), x, max_norm=0.5),
        lambda x: (x.new_tensor(x), x.new_full((2,), x.sum()), x.to(tensor=x.double())),
        lambda x: (torch.cat([torch.empty(0), x.long()]), x.add(x, alpha=x.max())),
        lambda x: (x.masked_fill_(last, torch.nan).max(), x.amin(0) + x, x.amax(1)),
    ):
        for text in ("a, -", "-, a"):
            whole = numbers(3, 4)
            x = distribute(whole, shoal.Layout(line(), text))
            found = tree_map_only(DistTensor, DistTensor.full, (call(x), x))
            assert_close(found, (call(whole), whole), equal_nan=True)


@on_ranks(3, backend="gloo")
def test_a_pytorch_that_makes_groups_otherwise_is_named():
    x = distribute(
        numbers(4), mesh_of((2,), (dist.get_rank(), (dist.get_rank() + 1) % 3)).layout("a")
    )
    changed = mock.patch.object(dist.distributed_c10d, "_new_process_group_helper", lambda: None)
    with changed, pytest.raises(RuntimeError, match=r"PyTorch .* has changed"):
        x.full()


@on_ranks(2)
def test_an_operator_without_a_rule_is_gathered_or_refused():
    whole = numbers(5, 3).requires_grad_()
    x = distribute(whole, line().layout("a", None))
    for policy in ("strict", "merge"):
        with shoal.policy(policy), pytest.raises(LayoutError, match=f"rot90.*{policy}"):
            x.rot90()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        turned, _ = torch.rot90(x), x.rot90()
    assert [(each.filename, "rot90" in str(each.message)) for each in caught] == [(__file__, True)]
    (turned * numbers(3, 5)).sum().backward()
    assert torch.equal(turned.local, whole.rot90())
    assert torch.equal(whole.grad, numbers(3, 5).rot90(-1))

    warnings.simplefilter("ignore")
    x, whole = x.detach(), whole.detach().clone()
    for each in (x, whole):
        each[each < 0] = 9
        assert each.index_fill_(0, torch.tensor([4]), 1) is each
    assert torch.equal(x.full(), whole) and x.sharding == line().layout("a", None)
    with pytest.raises(LayoutError, match="copy and not a view"):
        x.diagonal().zero_()


@on_ranks(2)
def test_bad_calls_are_refused_on_every_rank():
    mesh = line()
    x = distribute(numbers(4, 4), mesh.layout("a", None))
    elsewhere = distribute(numbers(4, 4), mesh_of((2,), (1, 0)).layout("a", None))
    for cause, refused in [
        ("has 2 ranks", lambda: distribute(numbers(4), mesh_of((3,)).layout("a"))),
        ("dimension", lambda: distribute(numbers(4), x.sharding)),
        ("distributed already", lambda: distribute(x, x.sharding)),
        ("must hold", lambda: DistTensor(numbers(3, 4), x.sharding, (4, 4))),
        ("mesh", lambda: x + elsewhere),
        ("cannot move", lambda: x.redistribute(elsewhere.sharding)),
        ("cannot be written", lambda: x.add_(numbers(2, 4, 4))),
        ("shape of a DistTensor in place", lambda: x.unsqueeze_(0)),
        ("takes no DistTensor", lambda: dist.all_reduce(x)),
    ]:
        with pytest.raises(LayoutError, match=cause):
            refused()
    with shoal.policy("merge"), pytest.raises(LayoutError, match="in place"):
        numbers(4, 4).add_(x)
    with shoal.policy("merge"):
        for index in (4, -1):
            with pytest.raises(IndexError, match="out of range"):
                functional.embedding(torch.tensor([index]), x)
            with pytest.raises(IndexError, match="out of range"):
                functional.cross_entropy(x.T, torch.tensor([0, 1, 2, index]))
            with pytest.raises(IndexError, match="out of range"):
                functional.cross_entropy(x, torch.tensor([0, 1, 2, index]))


def test_a_tensor_needs_a_process_group_unless_it_is_alone():
    with pytest.raises(LayoutError, match="init_process_group"):
        distribute(numbers(4), mesh_of((2,)).layout("a"))
    assert_close(distribute(numbers(4), mesh_of((1,)).layout("a")).sum().full(), numbers(4).sum())


@on_ranks(4)
def test_replicas_draw_the_same_random_numbers():
    warnings.simplefilter("ignore")
    torch.manual_seed(dist.get_rank())
    x = distribute(torch.ones(2, 100), mesh_of((2, 2)).layout("a", None))
    for drawn in (
        functional.dropout(x),
        torch.rand_like(x),
        x.clone().normal_(),
        (x / 2).bernoulli(),
    ):
        replicas = [torch.empty(2, 100) for _ in range(4)]
        dist.all_gather(replicas, drawn.full())
        assert all(torch.equal(each, replicas[0]) for each in replicas)
        assert not torch.equal(*replicas[0])
    rows, *_ = torch.svd_lowrank(x + numbers(2, 100), q=1, niter=0)
    dist.all_gather(replicas := [torch.empty(2, 1) for _ in range(4)], rows.full())
    assert all(torch.equal(each, replicas[0]) for each in replicas)


@on_ranks(4)
def test_attention_drops_the_same_weights_for_all_shards_of_the_values():
    torch.manual_seed(dist.get_rank())
    mesh, alike = mesh_of((2, 2)), numbers(6, 4).expand(2, 6, 4)
    query = distribute(alike, mesh.layout("a", None, None))
    for columns in ("b", None):
        value = distribute(numbers(6, 1).expand(2, 6, 3), mesh.layout("a", None, columns))
        heard = functional.scaled_dot_product_attention(query, query, value, dropout_p=0.5).full()
        dist.broadcast(first := heard[..., :1].clone(), 0)
        assert_close(heard, first.expand(2, 6, 3))
        assert not torch.equal(*heard)


def network():
    torch.manual_seed(1)
    layers = nn.Embedding(11, 6), nn.LayerNorm(6), nn.Linear(6, 9), nn.GELU(), nn.LayerNorm(9)
    return nn.Sequential(*layers, nn.Linear(9, 6), nn.Linear(6, 11))


def train(model, make_optimiser, place):
    optimiser = make_optimiser(model.parameters())
    tokens = torch.arange(15).view(5, 3) * 7 % 11
    for step in range(3):
        optimiser.zero_grad(set_to_none=step == 1)
        for _ in range(2):
            logits = checkpoint(model, place(tokens), use_reentrant=False)
            functional.cross_entropy(logits.flatten(0, 1), tokens.flip(0).flatten()).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        optimiser.step()
    return list(model.parameters())


@on_ranks(4)
def test_a_module_trains_as_in_one_process():
    warnings.simplefilter("error")
    mesh, model = shoal.Mesh((2, 2), ("dp", "tp")), network()
    texts = {"0.weight": "tp, -", "2.weight": "tp, -", "2.bias": "tp", "5.weight": "-, tp"}
    texts |= {"4.weight": "tp", "6.weight": "tp, dp"}
    for name, whole in list(model.named_parameters()):
        index, _, field = name.partition(".")
        # The first norm's parameters stay plain tensors.
        if index != "1":
            layout = shoal.Layout(mesh, texts.get(name, "-"))
            setattr(model[int(index)], field, nn.Parameter(distribute(whole, layout)))
    model.double()
    for make in (
        lambda weights: torch.optim.SGD(weights, 0.5, momentum=0.9, weight_decay=0.1),
        lambda weights: torch.optim.AdamW(weights, 0.1),
        lambda weights: torch.optim.Adam(weights, 0.1, foreach=True),
    ):
        found = train(copy.deepcopy(model), make, lambda x: distribute(x, mesh.layout("dp", None)))
        wholes = [each.full() if isinstance(each, DistTensor) else each for each in found]
        assert_close(wholes, train(network().double(), make, lambda x: x))

    saved = io.BytesIO()
    torch.save(model.state_dict(), saved)
    twin = copy.deepcopy(model)
    nn.init.constant_(twin[2].weight, 0)
    twin.load_state_dict(torch.load(io.BytesIO(saved.getvalue()), weights_only=False))
    assert torch.equal(twin[2].weight.full(), network().double()[2].weight)


@on_ranks(2)
def test_autograd_in_its_other_forms():
    def slopes(x, weight):
        hidden = (x @ weight).tanh()
        hidden.register_hook(lambda gradient: gradient * numbers(3, 3))
        (first,) = torch.autograd.grad(hidden.square().sum(), x, create_graph=True)
        first.square().backward(numbers(3, 5))
        return first, x.grad, weight.grad

    wholes = numbers(3, 5).requires_grad_(), numbers(5, 3).requires_grad_()
    for texts in (("-, a", "a, -"), ("a, -", "-, -")):
        layouts = [shoal.Layout(line(), text) for text in texts]
        tensors = [nn.Parameter(distribute(*pair)) for pair in zip(wholes, layouts, strict=True)]
        expected = slopes(*(nn.Parameter(each.detach()) for each in wholes))
        assert_close([each.full() for each in slopes(*tensors)], list(expected))


@on_ranks(4)
def test_dtensors_convert_without_a_copy():
    grid = init_device_mesh("cpu", (2, 2), mesh_dim_names=("a", "b"))
    whole = numbers(5, 3)
    for placements, text in {
        (Shard(0), Shard(1)): "a, b",
        (Shard(0), Shard(0)): "a+b, -",
        (Replicate(), Shard(1)): "-, b",
        (Shard(1), Partial()): "-, a; sum(b)",
    }.items():
        leaf = whole.clone().requires_grad_()
        ours = distribute(leaf, shoal.Layout(mesh_of((2, 2)), text))
        for theirs in (ours.to_dtensor(), ours.to_dtensor(grid)):
            assert (theirs.placements, theirs.device_mesh) == (placements, grid)
            assert_close(theirs.full_tensor(), whole)
        back = DistTensor.from_dtensor(theirs)
        assert (back.sharding, back.local.data_ptr()) == (ours.sharding, ours.local.data_ptr())
        (back.square().sum().full() + theirs.full_tensor().square().sum()).backward()
        assert_close(leaf.grad, 4 * whole)

    odd = distribute(whole, shoal.Layout(mesh_of((2, 2)), "b+a cuts(0 1 4), -"))
    assert torch.equal(odd.to_dtensor(grid).full_tensor(), whole)
    mean = DTensor.from_local(whole * dist.get_rank(), grid, [Partial("avg")] * 2)
    assert_close(DistTensor.from_dtensor(mean).full(), 1.5 * whole)
    with pytest.raises(LayoutError, match="from_dtensor"):
        odd + distribute_tensor(whole, grid)


@on_ranks(1)
def test_as_a_plain_tensors_data_it_raises_and_does_not_crash():
    weight = nn.Parameter(torch.ones(3, 3))
    weight.data = distribute(weight.data, shoal.Mesh((1,), ("tp",)).layout("tp", None))
    with pytest.raises(RuntimeError, match="cannot be another tensor's"):
        weight + 1
