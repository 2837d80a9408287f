"""Views, strides and writes in place are torch's, or are refused."""

import warnings
from random import Random

import pytest
import shoal
import torch
from layouts import line, mesh_of, numbers, quarters, random_layout, scatter
from ranks import on_ranks
from shoal import LayoutError, distribute
from torch.testing import assert_close

STEPS = [
    lambda x: x.transpose(0, -1),
    lambda x: x.movedim(0, -1),
    lambda x: x[1:],
    lambda x: x[..., :2],
    lambda x: x[..., ::2],
    lambda x: x[:1, None],
    lambda x: x.chunk(2, -1)[-1],
    lambda x: x.reshape(-1),
    lambda x: x.reshape(*reversed(x.shape)),
    lambda x: x.reshape(x.shape),
    lambda x: x.flatten(min(1, x.ndim - 1)),
    lambda x: x.ravel(),
    lambda x: x.contiguous(),
    lambda x: x.clone(),
    lambda x: x.data,
    lambda x: x * 2,
    lambda x: x.abs() + x.sum(0),
    lambda x: x.float(),
    lambda x: x.cumsum(0),
    torch.zeros_like,
]


@on_ranks(2, 4)
def test_a_write_reaches_what_it_would_in_torch():
    mesh = line() if len(line().ranks) == 2 else mesh_of((2, 2))
    refused = 0
    for seed in range(150):
        random = Random(seed)
        whole = quarters(random, *random.sample([2, 3, 4, 5], random.randint(2, 3)))
        chains = [whole.clone()], [scatter(random, whole, random_layout(random, mesh, whole.shape))]
        for step in random.choices(STEPS, k=3):
            if chains[0][-1].numel():
                for chain in chains:
                    chain.append(step(chain[-1]))
                assert chains[1][-1].is_contiguous() == chains[0][-1].is_contiguous(), seed
        try:
            chains[1][-1].add_(1)
            chains[0][-1].add_(1)
        except LayoutError as error:
            # A slice with a step may take a redistribution.
            assert "result of slice is a copy" in str(error)
            refused += 1
        for plain, tensor in zip(*chains, strict=True):
            assert torch.equal(tensor.full(), plain), seed
    assert refused < 10


@on_ranks(2)
def test_strides_are_those_of_the_whole():
    whole = numbers(2, 3, 4, 5)
    x = distribute(whole, line().layout(None, "a", None, None))
    for call in (
        lambda x: x.mT,
        lambda x: x[:, 1:, ::2].exp(),
        lambda x: x.permute(3, 1, 0, 2) + 1,
        lambda x: x.contiguous(memory_format=torch.channels_last),
        lambda x: x.to(torch.float64, memory_format=torch.channels_last).relu(),
        lambda x: x.expand(2, 2, 3, 4, 5),
    ):
        assert call(x).stride() == call(whole).stride()
    warnings.simplefilter("ignore")
    assert torch.equal(x.mT.as_strided((7,), (3,)).full(), whole.mT.as_strided((7,), (3,)))
    for refused in (lambda: x[1:].as_strided((7,), (3,), 0), x[1:].storage_offset):
        with pytest.raises(LayoutError, match="storage"):
            refused()


@on_ranks(2)
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_stale_copy_is_refused(mode):
    with mode():
        x = distribute(numbers(4, 6), line().layout(None, "a"))
        for change in (lambda: x.add_(1), lambda: x.data.add_(1), lambda: x[1:].zero_()):
            flat = x.reshape(-1)[2:]
            change()
            with pytest.raises(LayoutError, match="has since changed"):
                flat.full()


@on_ranks(2)
def test_a_write_through_a_copy_is_seen_by_autograd():
    x = distribute(numbers(4, 6), line().layout(None, "a")).requires_grad_()
    loss = (saved := x.exp()).sum()
    version = saved._version
    saved.reshape(-1).zero_()
    assert saved._version > version
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@on_ranks(2)
def test_a_shard_is_not_handed_out_as_the_whole():
    x = distribute(numbers(4, 6), line().layout("a", None))
    for call in (x.data_ptr, x.untyped_storage, x.storage, lambda: torch.from_dlpack(x)):
        with pytest.raises(LayoutError, match="needs one array"):
            call()
    with pytest.raises(ValueError, match="read-only"):
        x.numpy()[0] = 1
    replica = x.redistribute(line().layout(None, None))
    replica.numpy()[0] = 1
    assert replica.data_ptr() == replica.local.data_ptr() and replica[0].tolist() == [1] * 6


@on_ranks(2)
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_a_custom_operators_writes_arrive(mode):
    @torch.library.custom_op("shoal_test::add_into", mutates_args=["out"])
    def add_into(x: torch.Tensor, out: torch.Tensor) -> None:
        out.numpy()[...] += x.numpy()

    def undeclared(x, target):
        if torch.overrides.has_torch_function((x, target)):
            return torch.overrides.handle_torch_function(undeclared, (x, target), x, target)
        target.add_(x)

    warnings.simplefilter("ignore")
    packet, whole = torch.ops.shoal_test.add_into, numbers(4, 6)
    for with_rule in (False, True):
        if with_rule:
            for name in ("add_into", "undeclared"):
                shoal.register_rule(name, "r c, r c -> r c; c: whole")
        for call in (add_into, packet, lambda x, y: packet.default(x, out=y), undeclared):
            # In inference mode, only a copy shows that it was written to.
            for text in ("a, -", "-, a")[call is undeclared and mode is torch.inference_mode :]:
                with mode():
                    x = distribute(whole, line().layout("a", None))
                    call(x, target := distribute(whole, shoal.Layout(line(), text)))
                    assert_close(target.full(), 2 * whole)
    shoal.register_rule("add_into", "r c, 1 c -> r c")
    with pytest.raises(LayoutError, match="replicas would then differ"):
        add_into(x, distribute(whole[:1], line().layout(None, None)))


@on_ranks(2)
def test_calls_that_change_nothing_alias_as_in_torch():
    x = distribute(torch.zeros(4, 2), line().layout("a", None))
    x.t().to(memory_format=torch.contiguous_format).add_(1)
    x[:].add_(2).requires_grad_()
    assert torch.equal(x.full(), torch.full((4, 2), 3.0)) and not x.requires_grad
