"""Runs a copy of a model on meta tensors, with no ranks."""

import contextlib
import copy
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map_only

from shoal._layouts import LayoutError
from shoal._parallel.model_plan import ModelPlan
from shoal._parallel.sharding import apply_plan
from shoal._tensor import collectives

Inputs = tuple[tuple[Any, ...], dict[str, Any]]


class Collective(NamedTuple):
    name: str
    ranks: tuple[int, ...]
    bytes_received: int
    backward: bool


def meta_copy(model: nn.Module) -> nn.Module:
    """A copy whose parameters and buffers have no memory. Tied ones stay tied."""
    memo: dict[int, Any] = {}
    for each in model.parameters():
        memo[id(each)] = nn.Parameter(torch.empty_like(each, device="meta"), each.requires_grad)
    for each in model.buffers():
        memo[id(each)] = torch.empty_like(each, device="meta")
    return copy.deepcopy(model, memo)


def example_inputs(model: nn.Module, given: Any = None) -> Inputs:
    """`given` is a tensor, a tuple of arguments or a dict of keywords. Without it, this guesses."""
    if isinstance(given, Mapping):
        return (), dict(given)
    if given is not None:
        return tuple(given) if isinstance(given, tuple | list) else (given,), {}
    first = next((x for x in model.modules() if isinstance(x, nn.Embedding | nn.Linear)), None)
    if isinstance(first, nn.Embedding):
        return (torch.zeros(8, 128, dtype=torch.int64),), {}
    if isinstance(first, nn.Linear):
        return (torch.zeros(8, 128, first.in_features, dtype=first.weight.dtype),), {}
    raise LayoutError("Shoal cannot guess this model's inputs. Pass an example as `inputs=`")


class MetaOperands(TorchFunctionMode):  # type: ignore[misc]
    """Lets real tensors meet meta ones. Masks and positions can then stay real, and the model may
    branch on their values."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        tensors = [x for x in tree_leaves((args, kwargs)) if isinstance(x, Tensor)]
        if len({x.device.type == "meta" for x in tensors}) > 1:
            args, kwargs = tree_map_only(Tensor, lambda x: x.to("meta"), (args, kwargs))
        return func(*args, **kwargs)


@contextlib.contextmanager
def recording() -> Iterator[list[Collective]]:
    """In this block DistTensors need no ranks, and their collectives are only listed."""
    found: list[Collective] = []

    def record(name: str, ranks: tuple[int, ...], size: int) -> None:
        found.append(Collective(name, ranks, size, torch._C._current_graph_task_id() != -1))

    token = collectives.current_dry_run.set(record)
    try:
        yield found
    finally:
        collectives.current_dry_run.reset(token)


def dry_run(model: nn.Module, plan: ModelPlan, inputs: Inputs) -> list[Collective]:
    """The collectives of the mesh's first rank in a forward and a backward pass."""
    with recording() as found:
        apply_plan(model := meta_copy(model), plan)
        with torch.enable_grad(), MetaOperands():
            output = model(*inputs[0], **inputs[1])
        results = [x for x in tree_leaves(output) if isinstance(x, Tensor) and x.requires_grad]
        if results:
            results[0].backward(torch.ones_like(results[0]))
    return found
