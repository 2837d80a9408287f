"""Ranks that disagree about a DistTensor get an error, and never each other's data."""

import contextlib
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from layouts import line, mesh_of, numbers
from ranks import on_ranks, run_job, store_barrier
from shoal import distribute
from torch.nn import functional

READS = {
    "format": lambda x: f"{x:.1f}",
    "item": torch.Tensor.item,
    "bool": bool,
    "full": lambda x: x.full(),
    "operator": torch.exp,
}


@contextlib.contextmanager
def mismatch():
    """No rank leaves early, which would end its peers' wait for another reason."""
    with pytest.raises(dist.DistBackendError, match="same call"):
        yield
    store_barrier("failed")


def loss_on(mesh, axis="a"):
    return distribute(torch.ones(4), mesh.layout(axis)).sum()


@on_ranks(2)
@pytest.mark.parametrize("read", READS)
def test_a_lone_read_does_not_join_the_programs_collective(read):
    loss = loss_on(line())
    with mismatch():
        READS[read](loss) if dist.get_rank() == 0 else dist.all_reduce(torch.tensor(100.0))


PAIRS = {
    "sources": lambda x: (loss_on(line()), loss_on(line())),
    "operators": lambda x: (x.exp().sum(), x.sin().sum()),
    "factors": lambda x: ((x * 2).sum(), (x * 3).sum()),
    "outputs": lambda x: [each.sum() for each in torch.stack([x, -x]).unbind()],
    "changes": lambda x: (x.sum(), x.add_(1).sum()),
}


@on_ranks(2)
@pytest.mark.parametrize("pair", PAIRS)
def test_reads_of_different_tensors_do_not_pair_up(pair):
    tensors = PAIRS[pair](distribute(numbers(4), line().layout("a")))
    with mismatch():
        tensors[dist.get_rank()].item()


def without_gradient(call):
    with torch.no_grad():
        return call()


ALTERNATIVES = {
    "indices": lambda x, y, i: x[:, i],
    "slices": lambda x, y, i: x[:, i : i + 1],
    "operands": lambda x, y, i: x * (x, y)[i],
    "targets": lambda x, y, i: functional.cross_entropy(x, torch.full((4,), i), reduction="none"),
    "modes": lambda x, y, i: (without_gradient if i else lambda call: call())(x.exp),
}


@on_ranks(2)
@pytest.mark.parametrize("name", ALTERNATIVES)
def test_a_loss_that_one_rank_makes_and_reads_alone_is_not_taken_for_the_next(name):
    x, y = (distribute(numbers(4, 2) + i, line().layout("a", None)) for i in range(2))
    with mismatch():
        ALTERNATIVES[name](x, y, dist.get_rank()).sum().item()


@on_ranks(2)
def test_a_lone_print_changes_no_other_call():
    x = distribute(torch.arange(4.0), line().layout("a"))
    if dist.get_rank() == 0:
        str(x[:1]), str(x * 3)
    assert (x[1:].sum().item(), (x * 2).sum().item()) == (6, 12)


@on_ranks(2)
def test_merges_of_different_tensors_do_not_pair_up():
    x = distribute(numbers(4), line().layout("a"))
    with mismatch():
        (x, -x)[dist.get_rank()].argmax()


@on_ranks(4)
@pytest.mark.parametrize("then", ["world", "row", "column"])
def test_a_lone_read_is_noticed_in_any_group_of_the_mesh(then):
    mesh = mesh_of((2, 2))
    loss, others = loss_on(mesh, "b"), {"row": loss_on(mesh, "b"), "column": loss_on(mesh, "a")}
    with mismatch():
        if dist.get_rank() == 0:
            loss.item()
        if then != "world":
            others[then].full()
        dist.all_reduce(torch.tensor(1.0))


@on_ranks(2)
def test_one_rank_may_look_at_its_own_part():
    weight = torch.nn.Parameter(distribute(numbers(4), line().layout("a")))
    for _ in range(2):
        (loss := weight.square().sum()).backward()
        if dist.get_rank() == 0:
            assert all("local=" in f"{x}" for x in (loss.detach(), weight.grad.sum(), loss / 2))
        assert loss.item() == pytest.approx(numbers(4).square().sum().item())
        assert torch.allclose(weight.grad.full(), 2 * numbers(4))
        weight.grad = None


BAD_VALUES = {
    "embedding": lambda index: functional.embedding(index, numbers(5, 2)),
    "cross_entropy": lambda index: functional.cross_entropy(numbers(4, 5), index, reduction="sum"),
    "division": lambda index: 10 // (index - 9),
}


@on_ranks(2)
@pytest.mark.parametrize("call", BAD_VALUES)
def test_a_bad_value_in_one_shard_fails_the_peers(call):
    everywhere, once = (distribute(torch.tensor([k, 1, 9, 2]), line().layout("a")) for k in (9, 0))
    own_error = pytest.raises((IndexError, RuntimeError), match=r"out of|ZeroDivision")
    # Where all ranks raise, the job goes on.
    with own_error:
        BAD_VALUES[call](everywhere)
    assert loss_on(line()).item() == 4
    if dist.get_rank() == 1:
        with own_error:
            BAD_VALUES[call](once)
        store_barrier("failed")
    else:
        with mismatch():
            BAD_VALUES[call](once).full()


def test_nothing_pairs_up_on_another_backend():
    def body():
        first, second = loss_on(line()), loss_on(line())
        assert first.item() == 4
        with pytest.raises(dist.DistBackendError, match="mismatch"):
            (first, second)[dist.get_rank()].item()
        group = dist.group.WORLD._get_backend(torch.device("cpu"))
        group._set_default_timeout(timedelta(seconds=1))
        # Gloo can only time out. The lone rank's wait ends when its peer leaves.
        with pytest.raises(RuntimeError):
            first.full() if dist.get_rank() == 0 else dist.all_reduce(torch.tensor(1.0))

    run_job(body, 2, "gloo")
