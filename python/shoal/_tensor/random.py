"""Random numbers that are equal on replicas and differ between shards."""

import contextlib
from collections.abc import Iterator

import torch

from shoal._tensor import collectives
from shoal._tensor.spec import Spec


@contextlib.contextmanager
def synchronized_rng(device: torch.device, *specs: Spec) -> Iterator[None]:
    """In this block two ranks draw the same random numbers if and only if they hold the same shards
    of all these tensors, however they were seeded."""
    spec, axes = specs[0], sorted({axis for each in specs for axis in each.sharded_axes})
    seed = torch.randint(1 << 62, (1,), device="cpu").to(device)
    collectives.ensure_groups(spec, device)
    seed = collectives.all_reduce(seed, "max", tuple(sorted(spec.mesh.ranks)), spec.tag)
    generator = (
        torch.default_generator
        if device.type in ("cpu", "meta")
        else torch.get_device_module(device).default_generators[device.index]
    )
    state = generator.get_state()
    generator.manual_seed(int(seed) + spec.group(axes).index(spec.rank))
    try:
        yield
    finally:
        generator.set_state(state)
