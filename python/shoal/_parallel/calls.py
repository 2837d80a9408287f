"""What happens around a call of a parallelized model: checks, and agreement on random numbers.

Activations that all ranks hold are plain tensors, so the ranks must draw the same numbers for them.
Agreeing costs a collective, which is made only if the call is expected to draw.
"""

import contextlib
import functools
import itertools
import re
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from shoal._layouts import LayoutError, Mesh
from shoal._parallel.caches import shard_static_caches
from shoal._parallel.model_plan import ModelPlan
from shoal._tensor import DistTensor, call_cache, collectives
from shoal._tensor.random import SharedRng, enclosing_rng

_PROBABILITY = re.compile(r"drop|jitter|noise|^p$|mask_\w*prob")


def override(module: Any, name: str, method: Callable[..., Any], *state: Any) -> None:
    """Calls `method(module, original, *state, ...)` in place of one of the module's methods. The
    signature stays, and so does the override in a deep copy or a pickle."""
    original = getattr(module, name)
    wrapper = functools.partial(method, module, original, *state)
    setattr(module, name, functools.update_wrapper(wrapper, original))


def has_ranks(mesh: Mesh) -> bool:
    """False for a single rank, and for a model that one process has unpickled."""
    if collectives.current_dry_run.get():
        return len(mesh.ranks) > 1
    return bool(dist.is_initialized() and 0 < max(mesh.ranks) < dist.get_world_size())


class _History:
    """What a module's earlier calls have shown. It is the same on all ranks."""

    def __init__(self, mesh: Mesh) -> None:
        self.mesh, self.seeded_alike, self.loaded = mesh, True, False
        self.probabilities: list[tuple[nn.Module, str]] = []
        self.modes: set[bool] = set()
        self.modes_that_draw: set[bool] = set()

    def has_dropout(self, module: nn.Module) -> bool:
        if module.training not in self.modes:
            # Found this late, since a program may add adapters after `parallelize`.
            self.probabilities = [
                (each, key)
                for each in module.modules()
                for key, value in vars(each).items()
                if type(value) in (int, float) and _PROBABILITY.search(key)
            ]
        values = (vars(each).get(key) for each, key in self.probabilities if each.training)
        return any(value and 0 < value < 1 for value in values)


def install(model: nn.Module, plan: ModelPlan) -> None:
    """`forward` is overridden, and not hooked, since wrappers such as PEFT's call it directly.
    Programs also call a model's main parts, such as its encoder."""
    parts = [each for each in model.children() if hasattr(each, "config")]
    for module in model, *parts:
        module._shoal_history = history = _History(plan.mesh)
        override(module, "forward", _forward, history)
    for each in model.modules():
        is_stock = type(each) is nn.Linear and "forward" not in vars(each)
        if is_stock and isinstance(each.weight, DistTensor):
            each.forward = functools.partial(call_cache.linear_forward, each)
    if hasattr(model, "generate"):
        override(model, "generate", _generate, model._shoal_history)


def is_installed(module: nn.Module) -> bool:
    return "_shoal_history" in vars(module)


def compare_generators(model: nn.Module, mesh: Mesh) -> None:
    """Where the ranks were seeded differently, a first call must not risk a draw unprepared."""
    differing = SharedRng(mesh, _device_of(model)).differing_ranks()
    for module in filter(is_installed, model.modules()):
        module._shoal_history.seeded_alike = not differing


def _device_of(module: nn.Module) -> torch.device:
    first = next(module.parameters(), None)
    return torch.device("cpu") if first is None else first.device


def _require_values(module: nn.Module, history: _History) -> None:
    """Some operators take meta weights without complaint, and return whatever was in memory."""
    if history.loaded or collectives.current_dry_run.get():
        return
    tensors = itertools.chain(module.named_parameters(), module.named_buffers())
    if empty := [name for name, each in tensors if each.is_meta]:
        raise LayoutError(
            f"{empty[0]} has no values, as it is on the meta device ({len(empty)} tensors are). "
            "Pass `checkpoint=` to `parallelize`, or call `to_empty` and load a checkpoint, or "
            "call `load_state_dict` with assign=True"
        )
    history.loaded = True


def _forward(
    module: nn.Module, original: Any, history: _History, /, *args: Any, **kwargs: Any
) -> Any:
    if torch.compiler.is_compiling():
        eager = torch.compiler.disable(_run)
        return eager(module, original, history, args, kwargs)
    return _run(module, original, history, args, kwargs)


def _run(module: nn.Module, original: Any, history: _History, args: Any, kwargs: Any) -> Any:
    shard_static_caches(kwargs)
    if enclosing_rng(history.mesh):
        return original(*args, **kwargs)
    _require_values(module, history)
    if not has_ranks(history.mesh):
        return original(*args, **kwargs)
    mode, foreseen = module.training, history.has_dropout(module)
    in_doubt = mode not in history.modes and not history.seeded_alike
    shared = SharedRng(history.mesh, _device_of(module))
    try:
        with shared:
            if foreseen or in_doubt or mode in history.modes_that_draw:
                shared.agree()
            result = original(*args, **kwargs)
        history.modes.add(mode)
        return result
    finally:
        if shared.drew and not foreseen:
            history.modes_that_draw.add(mode)


def _generate(
    module: nn.Module, original: Any, history: _History, /, *args: Any, **kwargs: Any
) -> Any:
    """Sampling draws outside of `forward`."""
    _require_values(module, history)
    with module.register_forward_hook(_gather_logits), contextlib.ExitStack() as stack:
        if has_ranks(history.mesh):
            stack.enter_context(SharedRng(history.mesh, _device_of(module))).agree()
        return original(*args, **kwargs)


def _gather_logits(module: nn.Module, args: Any, output: Any) -> None:
    """One gather of a few rows lets every logits processor, and the tokens, be plain."""
    if isinstance(output, dict) and isinstance(logits := output.get("logits"), DistTensor):
        output["logits"] = logits.full()
