"""Runs transformers' experts modules on local tensors, so that their weights never move.

The experts may lie along some axes, their inner width along others, and the tokens along any. Where
tokens and experts share an axis, the tokens travel. Along the weights' other axes each rank finds a
part of the result, and the parts are summed once, after the routing weights have been applied.

Any other module, or layout, runs operator by operator as usual.
"""

import functools
import inspect
from typing import Any

import torch
from torch import Tensor, nn

from shoal._parallel.expert_routing import Router, can_dispatch
from shoal._parallel.local_experts import (
    LocalExperts,
    is_experts,
    parameter_names,
    width_dims,
    widths_match,
)
from shoal._parallel.model_plan import ModelPlan
from shoal._plans import current_policy
from shoal._tensor.dispatch import reduce_now
from shoal._tensor.planning import first_spec, reduce_partial
from shoal._tensor.redistribution import Redistributor, redistributor
from shoal._tensor.spec import CACHED, WHOLE, Spec
from shoal._tensor.tags import OWN
from shoal._tensor.tensor import DistTensor, unwrap, wrap


def install(model: nn.Module, plan: ModelPlan) -> None:
    """Called once the parameters are sharded."""
    for module in model.modules():
        if "forward" not in module.__dict__ and is_experts(module):
            module.forward = _Forward(module)


class _Layer:
    """How one rank runs the module. `operands` are the specs of the tokens, the ids, the routing
    weights and then the parameters."""

    def __init__(self, up_dim: int, dispatches: bool, *operands: Spec) -> None:
        x, ids, weights, up, down, *biases = operands
        experts, width = up.dimensions[0], up.dimensions[up_dim]
        expert_axes, width_axes = up.axes[0], up.axes[up_dim]
        # Along these, a rank needs all tokens.
        gathered = {*width_axes, *([] if dispatches else expert_axes)}
        token_axes = [axis for axis in x.axes[0] if axis not in gathered]
        rows = x.dimensions[0] if token_axes == x.axes[0] else (token_axes, [], [])
        targets = [each.with_dimensions(rows, WHOLE) for each in (x, ids, weights)] + [up, down]
        if biases:
            # The second bias must count once in the sum over the width.
            targets.append(biases[0].with_dimensions(experts, width))
            targets.append(biases[1].with_dimensions(experts, WHOLE, partial=width_axes))
        varying = {*token_axes, *expert_axes, *width_axes}
        self.moves = [Redistributor(*x, varying) for x in zip(operands, targets, strict=True)]
        self.router = Router(up, targets[0], [axis for axis in expert_axes if axis in token_axes])
        self.splits_width = bool(width_axes)
        self.partial = targets[0].partial_over(varying.difference(token_axes))
        self.result = x.with_dimensions(x.dimensions[0], WHOLE)


_layer = functools.lru_cache(CACHED)(_Layer)


class _Forward:
    """Takes the place of a module's `forward`. It reads the layouts at each call, since a program
    may replace the parameters."""

    # `functools.wraps` would copy a `__dict__`, and specs cannot be pickled.
    __slots__ = ("_module", "_signature", "_suitable")

    def __init__(self, module: nn.Module) -> None:
        self._module = module
        self._signature = inspect.signature(type(module).forward)
        self._suitable: dict[tuple[Spec, Spec], bool] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return _Forward, (self._module,)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        module = self._module
        given = self._signature.bind(module, *args, **kwargs).args[1:] if kwargs else args
        operands = [*given, *map(module._parameters.get, parameter_names(module))]
        result = self._run(operands) if len(given) == 3 and _is_usual_call(operands) else None
        return type(module).forward(module, *args, **kwargs) if result is None else result

    def _suits(self, up: Spec, down: Spec) -> bool:
        if (up, down) not in self._suitable:
            up_dim, down_dim = width_dims(self._module)
            self._suitable[up, down] = (
                up.dimensions[0] == down.dimensions[0]
                and not (up.axes[down_dim] or down.axes[up_dim])
                and not (up.partial_axes or down.partial_axes)
                and up.axes[up_dim] == down.axes[down_dim]
                and (not up.axes[up_dim] or widths_match(self._module, up, down))
            )
        return self._suitable[up, down]

    def _run(self, operands: list[Tensor]) -> Tensor | None:
        beside, dtype = first_spec(operands), operands[0].dtype
        operands[:3] = map(reduce_partial, operands[:3])
        parts, specs = zip(*(unwrap(each, beside) for each in operands), strict=True)
        if not self._suits(*specs[3:5]):
            return None
        layer = _layer(width_dims(self._module)[0], can_dispatch(dtype), *specs)
        if current_policy.get() != "auto" and any(move.communicates for move in layer.moves):
            return None
        tag = hash(tuple(each._tags[OWN] for each in operands if type(each) is DistTensor))
        x, ids, weights, *own = (
            move.run(part, tag + index)
            for index, (move, part) in enumerate(zip(layer.moves, parts, strict=True))
        )
        experts = LocalExperts(self._module, own, layer.splits_width)
        local, partial = layer.router.run(experts, x, ids, weights), layer.partial
        if partial.partial_axes and dtype == torch.float16:
            local, partial = local.float(), partial.with_upcast(True)
        else:
            local = local.to(dtype)
        if partial.reduced is not layer.result:
            local, partial = redistributor(partial, layer.result).run(local, tag), layer.result
        result = wrap(local, partial)
        result._tags = {OWN: tag}
        return reduce_now(result)


def _is_usual_call(operands: list[Any]) -> bool:
    x, ids, weights, *_ = operands
    if not all(isinstance(each, Tensor) for each in operands):
        return False
    if not any(type(each) is DistTensor for each in operands):
        return False
    return bool(x.ndim == ids.ndim == 2 and ids.shape == weights.shape and x.shape[0] == len(ids))
