"""The quantised all-reduce on tensors, on arrays and in DDP. tests/hosts has its arithmetic."""

import ctypes
import functools
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
import shoal
import torch
import torch._dynamo  # DDP imports it, which would take seconds in each forked rank.
import torch.distributed as dist
from array_jobs import fails, run_ranks
from ranks import JOB_TIMEOUT, ROOT, fork, on_ranks, statuses, store_barrier
from shoal import ops
from torch.nn.parallel import DistributedDataParallel
from values import rank_and_size

FORMATS = ("int8", "fp8")
CLONE_NEWNET = 0x40000000


def use_tcp():
    """Each rank then counts as a host."""
    os.environ["SHOAL_TRANSPORT"] = "tcp"


def every_ranks(size, count, dtype=torch.float32):
    return torch.randn(size, count, generator=torch.Generator().manual_seed(count)).to(dtype)


def assert_quantised(found, inputs, quantization, divisor=1):
    """Within the manual's bound, and with more error than a plain call has."""
    inputs = inputs.double() / divisor
    blocks = inputs.abs().split(128, 1)
    peaks = torch.cat([each.amax(1).sum().expand(each.size(1)) for each in blocks])
    bound = peaks / 125 if quantization == "int8" else inputs.abs().sum(0) / 8 + peaks / 200_000
    rounding = found.abs().double() * torch.finfo(found.dtype).eps
    error = (found.double() - inputs.sum(0)).abs()
    assert (error <= bound + rounding).all()
    assert (error > rounding + 1e-4).any()


@on_ranks(3, prepare=use_tcp)
def test_tensors_are_quantised_in_place_or_not():
    rank, size = rank_and_size()
    for quantization in FORMATS:
        for dtype in (torch.float32, torch.bfloat16, torch.float16):
            for op, divisor in (("sum", 1), ("avg", size)):
                inputs = every_ranks(size, 1000, dtype)
                found = ops.all_reduce(inputs[rank], op=op, quantization=quantization)
                assert_quantised(found, inputs, quantization, divisor)
                strided = torch.stack([inputs[rank]] * 2, -1)[:, 0]
                for own in (inputs[rank].clone(), strided):
                    assert ops.all_reduce_(own, op=op, quantization=quantization) is own
                    assert torch.equal(own, found)
        assert ops.all_reduce(torch.ones(0, 2), quantization=quantization).shape == (0, 2)


@on_ranks(2, prepare=use_tcp)
def test_fp8_rounds_as_pytorch_does():
    values = torch.cat([torch.tensor([448.0]), every_ranks(1, 127)[0] ** 5]).clamp(-448, 448)
    found = ops.all_reduce(values * dist.get_rank(), quantization="fp8")
    assert torch.equal(found, values.to(torch.float8_e4m3fn).float())


@on_ranks(2, prepare=use_tcp)
def test_a_quantised_call_compiles_and_has_the_plain_gradient_quantised():
    rank, size = rank_and_size()
    inputs, weights = every_ranks(size, 300), every_ranks(size, 301)[:, 1:]

    def calls(x):
        total = ops.all_reduce(x, quantization="int8")
        return total, ops.all_reduce_(x.clone(), op="avg", quantization="fp8")

    for run in (calls, torch.compile(calls, fullgraph=True, backend="aot_eager")):
        x = inputs[rank].clone().requires_grad_()
        total, mean = run(x)
        assert_quantised(total.detach(), inputs, "int8")
        assert_quantised(mean.detach(), inputs, "fp8", size)
        total.backward(weights[rank])
        assert_quantised(x.grad, weights, "int8")


@on_ranks(2)
def test_bad_arguments_are_refused_and_ranks_must_agree():
    data = torch.ones(4)
    with pytest.raises(ValueError, match='quantization is "int4", not int8, fp8 or None'):
        ops.all_reduce_(data, quantization="int4")
    with pytest.raises(TypeError, match=r"quantization is torch\.int8"):
        ops.all_reduce(data, quantization=torch.int8)
    with pytest.raises(dist.DistBackendError, match="only sum and avg"):
        ops.all_reduce_(data, op="max", quantization="int8")
    with pytest.raises(dist.DistBackendError, match="the input is int64"):
        ops.all_reduce_(data.long(), quantization="int8")
    with pytest.raises(dist.DistBackendError, match="quantised to fp8"):
        ops.all_reduce_(data, quantization=FORMATS[dist.get_rank()])


def test_arrays_are_quantised():
    def body():
        use_tcp()
        world, inputs = shoal.init(), every_ranks(2, 1000)
        for quantization in FORMATS:
            data, out = inputs[world.rank].numpy().copy(), np.empty(1000, np.float32)
            world.async_.all_reduce(data, out, "avg", quantization).wait()
            assert_quantised(torch.from_numpy(out), inputs, quantization, 2)
            world.all_reduce(data, quantization=quantization)
            assert_quantised(torch.from_numpy(data), inputs, quantization)
        with fails("invalid_argument", 'is "int4", not int8, fp8 or None'):
            world.all_reduce(data, quantization="int4")

    run_ranks(body, 2)


def with_hook(module, quantization, group=None):
    model = DistributedDataParallel(module, process_group=group, bucket_cap_mb=0.1)
    if quantization:
        model.register_comm_hook(group, getattr(shoal.ddp, f"{quantization}_compress_hook"))
    return model


def network():
    torch.manual_seed(0)
    linear, relu = torch.nn.Linear, torch.nn.ReLU
    return torch.nn.Sequential(linear(32, 256), relu(), linear(256, 256), relu(), linear(256, 4))


@on_ranks(2, prepare=use_tcp)
def test_a_hook_returns_before_its_bucket_is_averaged():
    model = with_hook(network(), "int8", dist.new_group())
    for _ in range(2):
        model(torch.ones(4, 32)).sum().backward()
    loss = model(torch.ones(4, 32)).sum()
    # Rank 1 starts only once rank 0 has gone past its first bucket.
    if dist.get_rank() == 0:
        model.module[0].weight.register_hook(lambda _: store_barrier("first layer"))
    else:
        store_barrier("first layer")
    loss.backward()


@on_ranks(2, prepare=use_tcp)
def test_a_hook_averages_sparse_and_float64_gradients_exactly():
    rank = dist.get_rank()
    sparse = with_hook(torch.nn.Embedding(2, 3, sparse=True), "fp8")
    (sparse(torch.tensor([rank])) * 0.3).sum().backward()
    assert torch.equal(sparse.module.weight.grad.to_dense(), torch.full((2, 3), 0.15))
    wide, inputs = with_hook(torch.nn.Linear(9, 1).double(), "int8"), every_ranks(2, 9).double()
    wide(inputs[rank]).backward()
    assert torch.equal(wide.module.weight.grad[0], inputs.mean(0))


def bytes_sent():
    """By this host."""
    return int(Path("/proc/thread-self/net/dev").read_text().split("net0:")[1].split()[8])


def train(quantization):
    """Gives the first step's gradients, the losses and the bytes that this host has sent."""
    model, losses = with_hook(network(), quantization), []
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)
    teacher, data = torch.randn(32, 4), torch.Generator().manual_seed(dist.get_rank())
    dist.barrier()
    before = bytes_sent()
    for step in range(40):
        batch = torch.randn(32, 32, generator=data)
        optimizer.zero_grad()
        loss = torch.nn.functional.mse_loss(model(batch), (batch @ teacher).tanh())
        loss.backward()
        if step == 0:
            gradients = torch.cat([each.grad.flatten() for each in model.parameters()])
        optimizer.step()
        losses.append(loss.detach())
    sent = bytes_sent() - before
    weights = torch.nn.utils.parameters_to_vector(model.parameters()).detach()
    assert (ops.all_gather(weights[None]) == weights).all()
    return gradients, ops.all_reduce(torch.stack(losses), op="avg"), sent


@pytest.mark.usefixtures("first_use")
def test_ddp_trains_as_well_on_a_third_of_the_bytes(monkeypatch, tmp_path):
    if os.geteuid() != 0 or not shutil.which("tc"):
        assert "CI" not in os.environ
        pytest.skip("this needs root, ip and tc")
    monkeypatch.syspath_prepend(ROOT)
    monkeypatch.setenv("SHOAL_SOCKET_IFNAME", "=net0")
    from bench.harness.cluster import cluster

    def run_rank(rank, host):
        with open(f"/run/netns/{host}") as namespace:
            assert ctypes.CDLL(None).setns(namespace.fileno(), CLONE_NEWNET) == 0
        dist.init_process_group("shoal", f"file://{tmp_path}/store", JOB_TIMEOUT, 4, rank)
        plain_gradients, plain_losses, plain_bytes = train(None)
        assert plain_losses[-1] < plain_losses[0] / 2
        for quantization, tolerance in (("int8", 0.02), ("fp8", 0.05)):
            gradients, losses, sent = train(quantization)
            assert 0 < (gradients - plain_gradients).norm() / plain_gradients.norm() < tolerance
            torch.testing.assert_close(losses, plain_losses, rtol=0.02, atol=0)
            assert sent < plain_bytes / 3
        dist.destroy_process_group()

    with cluster(2, [1000]) as hosts:
        ranks = [functools.partial(run_rank, rank, hosts.hosts[rank // 2]) for rank in range(4)]
        assert statuses([fork(each) for each in ranks]) == [0] * 4
