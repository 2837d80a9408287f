"""Guards the cases where arithmetic on each part of a partial sum differs from that on the sum."""

import functools
from collections.abc import Sequence

import torch
from torch import Tensor

from shoal._layouts import LayoutError
from shoal._plans import current_policy, user_rules
from shoal._tensor import collectives
from shoal._tensor.redistribution import Redistribute, redistributor
from shoal._tensor.spec import Spec

# The operands of each rule that are multiplied together.
_FACTORS = {"mul": (0, 1), "div": (0, 1), "matmul": (0, 1), "linear": (0, 1), "addmm": (1, 2)}
_ARITHMETIC = {
    *_FACTORS,
    *"add sub sum mean prod cumsum einsum addbmm addmv baddbmm index_add".split(),
    *(f"conv{kind}{count}d" for kind in ("", "_transpose") for count in (1, 2, 3)),
}


def _result_type(operands: Sequence[tuple[Spec, torch.dtype]]) -> torch.dtype:
    scalar, array = (
        functools.reduce(
            torch.promote_types,
            (dtype for spec, dtype in operands if bool(spec.shape) == has_dims),
            torch.bool,
        )
        for has_dims in (False, True)
    )
    return torch.result_type(torch.empty((), dtype=scalar), torch.empty(0, dtype=array))


def widen(
    rule: str, operands: Sequence[tuple[Spec, torch.dtype]], inputs: list[Spec], outputs: list[Spec]
) -> tuple[list[Spec], list[Spec]]:
    """A part of a float16 sum or product may overflow where the whole does not, so such parts are
    computed and held in float32. Gives a plan's inputs and outputs accordingly."""
    stays_wide = rule not in user_rules and any(
        source.upcast and target.partial_axes
        for (source, _), target in zip(operands, inputs, strict=True)
    )
    if not (stays_wide or rule in _ARITHMETIC) or not any(
        each.partial_axes and each.partial_op in ("sum", "prod") for each in outputs
    ):
        return inputs, outputs
    given = [(spec, torch.float16 if spec.upcast else dtype) for spec, dtype in operands]
    is_half = _result_type(given) == torch.float16
    widened = [
        target.with_upcast(dtype == torch.float16 and (is_half or source.upcast))
        for (source, dtype), target in zip(given, inputs, strict=True)
    ]
    return widened, [each.with_upcast(is_half) for each in outputs]


def factors_of(rule: str, inputs: list[Spec]) -> tuple[int, int] | None:
    """Returns the indices of the partial operand and of the one that multiplies or divides it."""
    if rule not in _FACTORS or len(inputs) < 2:
        return None
    first, second = _FACTORS[rule]
    if inputs[first].partial_axes:
        return first, second
    return (second, first) if inputs[second].partial_axes else None


def guard_against_nan(rule: str, part: Tensor, spec: Spec, factor: Tensor, tag: int) -> Tensor:
    """Parts of mixed signs, times infinity or over zero, would add up to NaN. Before such a factor,
    the parts become positive fractions of their sum. All ranks that share a sum see one factor."""
    if factor.is_meta:
        return part
    if (policy := current_policy.get()) == "auto":
        # Creating groups takes all ranks, but only some may go on to reduce.
        collectives.ensure_groups(spec, part.device)
    if not (factor == 0 if rule == "div" else factor.isinf()).any():
        return part
    if policy != "auto":
        raise RankLocalError(
            f"{rule} {'divides' if rule == 'div' else 'multiplies'} partial values by "
            f"{'zero' if rule == 'div' else 'infinity'}, so they must be reduced first, which the "
            f'policy "{policy}" refuses. Redistribute them, or use "auto"'
        )
    if not (part.is_floating_point() or part.is_complex()):
        inexact = factor.is_floating_point() or factor.is_complex()
        part = part.to(factor.dtype if inexact else torch.get_default_dtype())
    return Redistribute.apply(part, [_Fractions(spec)], [], [], tag)


class RankLocalError(LayoutError):
    """A refusal that depends on a rank's own values."""


class _Fractions:
    def __init__(self, spec: Spec) -> None:
        self._reduction = redistributor(spec, spec.without_partial)
        group = spec.group(spec.partial_axes)
        # Powers of two that add up to 1, so that no fraction is rounded.
        units = 1 << (len(group) - 1).bit_length()
        self._fraction = (1 + (group.index(spec.rank) < units - len(group))) / units

    def run(self, local: Tensor, tag: int) -> Tensor:
        return self._reduction.run(local, tag) * self._fraction
