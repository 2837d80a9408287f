"""Runs one of transformers' experts modules on a rank's own part of its weights.

Such a module maps tokens, the ids of their experts and a weight for each id to the weighted sum of
`down(gate(up(token)))`. Its flags say how the stacked weights are named and stored.
"""

import contextlib
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from shoal._tensor.ops.grouped import multiply_groups, suits_grouped_kernel
from shoal._tensor.spec import Spec

_FLAGS = "has_gate", "has_bias", "is_transposed", "num_experts"
DOWN = "down_proj"


def is_experts(module: Any) -> bool:
    """Whether the module is of that kind, and has nothing more, such as a norm or scales."""
    if not all(hasattr(module, flag) for flag in _FLAGS):
        return False
    # transformers wraps the forward of these classes. A subclass's own might do anything.
    if not hasattr(type(module).forward, "__wrapped__"):
        return False
    if getattr(module, "has_post_expert_norm", False) or any(True for _ in module.buffers()):
        return False
    return {name for name, _ in module.named_parameters()} == set(parameter_names(module))


def parameter_names(module: Any) -> tuple[str, ...]:
    """The two matrices, and then their biases if there are any."""
    up = "gate_up_proj" if module.has_gate else "up_proj"
    return (up, DOWN, f"{up}_bias", f"{DOWN}_bias") if module.has_bias else (up, DOWN)


def width_dims(module: Any) -> tuple[int, int]:
    """Where the experts' inner width is in the first matrix, and in the second."""
    return (2, 1) if module.is_transposed else (1, 2)


def _activation(module: Any) -> Any:
    return module._apply_gate if module.has_gate else module.act_fn


def widths_match(module: Any, up: Spec, down: Spec) -> bool:
    """Whether each rank's columns of `up` are all that its rows of `down` depend on. A gate may
    pair its columns in any way, so this tries it."""
    up_dim, down_dim = width_dims(module)
    generator = torch.Generator().manual_seed(0)
    sample = torch.randn(2, up.shape[up_dim], generator=generator, device="cpu")
    activate = _activation(module)
    whole = activate(sample)

    def part(of: Tensor, intervals: Any) -> Tensor:
        return torch.cat([of[:, :0], *(of[:, start:stop] for start, stop in intervals)], 1)

    for rank in up.mesh.ranks:
        given = part(sample, up.core.intervals(up_dim, rank))
        expected = part(whole, down.core.intervals(down_dim, rank))
        try:
            found = activate(given)
        except (RuntimeError, IndexError, ValueError):
            return False
        if found.shape != expected.shape or not torch.allclose(found, expected, 1e-4, 1e-5):
            return False
    return True


class _AnyAlignment(TorchFunctionMode):  # type: ignore[misc]
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch._grouped_mm:
            return multiply_groups(args[0], args[1], kwargs["offs"])
        return func(*args, **kwargs or {})


class LocalExperts:
    """Has the module's signature, with ids that count this rank's experts. `parts` are the local
    tensors of its parameters. With `is_partial`, they have only some of the inner width."""

    def __init__(self, module: nn.Module, parts: list[Tensor], is_partial: bool) -> None:
        self._module, self._parts, self._is_partial = module, parts, is_partial

    def __call__(self, x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        """A partial sum of float16 comes in float32, since a part may overflow where the sum does
        not. Only then is it also computed in float32, which copies the weights."""
        result = self._run(self._parts, x, ids, weights)
        if not self._is_partial or x.dtype != torch.float16:
            return result
        if x.is_meta or result.isfinite().all():
            return result.float()
        with torch.autocast(x.device.type, enabled=False):
            return self._run([each.float() for each in self._parts], x.float(), ids, weights)

    def _run(self, parts: list[Tensor], x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        module = self._module
        if x.is_meta or not len(x):
            return self._without_values(parts, x, weights)
        local = object.__new__(type(module))
        local.__dict__ = module.__dict__ | dict(zip(parameter_names(module), parts, strict=True))
        local.__dict__["num_experts"] = len(parts[0])
        aligned = suits_grouped_kernel(parts[0]) and suits_grouped_kernel(parts[1])
        with contextlib.nullcontext() if aligned else _AnyAlignment():
            return type(module).forward(local, x, ids, weights).to(x.dtype)

    def _without_values(self, parts: list[Tensor], x: Tensor, weights: Tensor) -> Tensor:
        """Depends on every operand, so that this rank joins their gradients' collectives. On meta
        tensors it has the module's products, as if all rows chose one expert."""
        rows = x[:, None].expand(-1, weights.shape[1], -1)
        if len(x):
            up, down = (w[0] if self._module.is_transposed else w[0].T for w in parts[:2])
            rows = _activation(self._module)(rows.to(up.dtype) @ up).to(down.dtype) @ down
        nothing = sum(each[:0].sum() for each in parts)
        return (rows * (weights[..., None] + nothing)).sum(1).to(x.dtype)
