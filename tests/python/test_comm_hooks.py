"""PyTorch's own communication hooks, with several buckets and ranks that drift apart."""

import random
import time

import pytest
import torch
import torch.distributed as dist
from ranks import on_ranks, store_barrier
from torch.distributed.algorithms.ddp_comm_hooks import (
    ddp_zero_hook,
    default_hooks,
    post_localSGD_hook,
    powerSGD_hook,
)
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.nn.parallel import DistributedDataParallel


def model_on(group):
    torch.manual_seed(0)
    layers = torch.nn.Sequential(*(torch.nn.Linear(32, 32) for _ in range(6)))
    return DistributedDataParallel(layers, process_group=group, bucket_cap_mb=0.004)


def power_state(group):
    return powerSGD_hook.PowerSGDState(group, start_powerSGD_iter=2, min_compression_rate=1)


def zero(make_hook):
    def make(model, group):
        optimizer = ZeroRedundancyOptimizer(
            model.parameters(), torch.optim.SGD, group, overlap_with_ddp=True, lr=0.1
        )
        return None, make_hook(
            lambda _, bucket: default_hooks.allreduce_hook(group, bucket), model, optimizer
        )

    return make


def overlapped_optimizer(model, group):
    from torch.distributed.algorithms.ddp_comm_hooks import optimizer_overlap_hooks as overlap
    from torch.distributed.optim.utils import as_functional_optim

    state = overlap._OptimizerHookState(as_functional_optim(torch.optim.SGD, lr=0.1))
    return group, overlap._hook_then_optimizer(default_hooks.allreduce_hook, state)


# PyTorch's quantization and batched PowerSGD hooks raise errors of their own on Gloo too.
HOOKS = {
    "all_reduce": lambda _, group: (group, default_hooks.allreduce_hook),
    "fp16": lambda _, group: (group, default_hooks.fp16_compress_hook),
    "bf16": lambda _, group: (group, default_hooks.bf16_compress_hook),
    "power_sgd": lambda _, group: (power_state(group), powerSGD_hook.powerSGD_hook),
    "fp16_power_sgd": lambda _, group: (
        power_state(group),
        default_hooks.fp16_compress_wrapper(powerSGD_hook.powerSGD_hook),
    ),
    "bf16_power_sgd": lambda _, group: (
        power_state(group),
        default_hooks.bf16_compress_wrapper(powerSGD_hook.powerSGD_hook),
    ),
    "post_local_sgd": lambda _, group: (
        post_localSGD_hook.PostLocalSGDState(group, group, 3),
        post_localSGD_hook.post_localSGD_hook,
    ),
    "optimizer": overlapped_optimizer,
    "zero": zero(ddp_zero_hook.hook_with_zero_step),
    "zero_interleaved": zero(ddp_zero_hook.hook_with_zero_step_interleaved),
}


def train(name, group, is_reference):
    """The reference finishes each bucket before the next, so nothing can pair up wrongly."""
    model, delays, buckets = model_on(group), random.Random(dist.get_rank()), set()
    state, hook = HOOKS[name](model, group)

    def paced(state, bucket):
        buckets.add(bucket.index())
        if not is_reference and delays.random() < 0.3:
            time.sleep(delays.random() / 200)
        future = hook(state, bucket)
        if is_reference:
            future.wait()
        return future

    model.register_comm_hook(state, paced)
    history = []
    for step in range(8):
        torch.manual_seed(10 * step + dist.get_rank())
        model.zero_grad()
        model(torch.randn(4, 32)).square().mean().backward()
        history += [torch.cat([each, each.grad]).detach() for each in model.parameters()]
    assert len(buckets) > 3
    return history


@pytest.mark.parametrize("name", HOOKS)
@on_ranks(2)
def test_a_hook_gives_the_gradients_of_one_bucket_at_a_time_on_gloo(name):
    # The ZeRO hooks refuse Gloo by its name.
    reference = dist.new_group(backend="shoal" if name.startswith("zero") else "gloo")
    expected = train(name, reference, is_reference=True)
    found = train(name, dist.group.WORLD, is_reference=False)
    torch.testing.assert_close(found, expected)


@pytest.mark.parametrize("name", [None, "fp16", "power_sgd"])
@on_ranks(2)
def test_buckets_are_in_flight_while_backward_goes_on(name):
    model = model_on(None)
    if name:
        model.register_comm_hook(*HOOKS[name](model, None))
    for _ in range(3):
        model(torch.ones(4, 32)).sum().backward()
    backend = dist.group.WORLD._get_backend(torch.device("cpu"))
    loss = model(torch.ones(4, 32)).sum()
    before = backend._get_sequence_number_for_group()

    def at_first_layer(_gradient):
        assert backend._get_sequence_number_for_group() > before + 2
        store_barrier("rank 0 is at its first layer")

    if dist.get_rank() == 0:
        model.module[0].weight.register_hook(at_first_layer)
    else:
        store_barrier("rank 0 is at its first layer")
    loss.backward()
