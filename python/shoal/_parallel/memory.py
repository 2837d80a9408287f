"""The memory that a rank needs to train a sharded model."""

import math
from collections.abc import Iterable
from typing import NamedTuple

from torch import nn

from shoal._parallel.dry_run import Inputs, Trace, distinct_traces
from shoal._parallel.model_plan import ModelPlan

# Adam keeps two moments of each parameter, in its type.
_OPTIMIZER_COPIES = 2


class Memory(NamedTuple):
    """In bytes. A parameter that requires a gradient has one, and Adam's state, even in eval mode,
    in which pretrained models start. Buffers count as parameters. The activations are those that a
    forward pass saves for the backward pass."""

    parameters: int = 0
    gradients: int = 0
    optimizer: int = 0
    activations: int = 0

    @property
    def total(self) -> int:
        return sum(self)


def added(parts: Iterable[Memory]) -> Memory:
    return Memory(*map(sum, zip(*parts, strict=True)))


def memory_by_module(trace: Trace) -> dict[str, Memory]:
    """Without each module's children. A tied parameter counts for the first that has it."""
    found, seen = {}, set()
    for name, module in trace.model.named_modules():
        held = learned = 0
        for each in (*module.parameters(recurse=False), *module.buffers(recurse=False)):
            if id(each) not in seen:
                seen.add(id(each))
                size = getattr(each, "_local", each).nbytes
                held, learned = held + size, learned + size * each.requires_grad
        activations = trace.activations.get(name, 0)
        found[name] = Memory(held, learned, _OPTIMIZER_COPIES * learned, activations)
    return found


def memory_in(trace: Trace) -> Memory:
    return added(memory_by_module(trace).values())


def memory_of(model: nn.Module, plan: ModelPlan, inputs: Inputs) -> Memory:
    """That of the rank that needs the most."""
    return max(map(memory_in, distinct_traces(model, plan, inputs)), key=sum)


def state_bytes(model: nn.Module, plan: ModelPlan) -> int:
    """The first rank's parameters, gradients and optimiser's state, which need no dry run."""
    total = 0
    for name, each in model.named_parameters():
        layout = plan.layouts.get(name)
        shape = layout.local_shape(each.shape, plan.mesh.ranks[0]) if layout else each.shape
        copies = 1 + (1 + _OPTIMIZER_COPIES) * each.requires_grad
        total += copies * math.prod(shape) * each.itemsize
    return total
