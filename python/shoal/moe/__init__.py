"""Sends tokens to the experts that they chose, which are spread over ranks, and sums the answers.

Each call blocks, and all ranks of the group make it, with gradients enabled on all or on none. The
group's backend is Shoal, and by default it is the whole job. A call that raises on one rank raises
on all.
"""

from collections.abc import Callable
from importlib import import_module
from typing import Any, Literal, NamedTuple, overload

import torch
import torch.distributed as dist
from torch import Tensor, is_grad_enabled
from torch.compiler import is_dynamo_compiling

from shoal._operators import place_in
from shoal.moe import _checks, _gradients
from shoal.moe._agreement import agree, backend_for, explain, refuse
from shoal.moe._routing import Routing, experts_of
from shoal.pytorch import _adapter

__all__ = ["QuantizedRows", "Routing", "combine", "dispatch", "local_experts", "route"]


class QuantizedRows(NamedTuple):
    """Rows of int8 or float8_e4m3fn, and a float32 scale for each."""

    codes: Tensor
    scales: Tensor

    def dequantize(self, dtype: torch.dtype = torch.float32) -> Tensor:
        return (self.codes.float() * self.scales[:, None]).to(dtype)


def _call(function: Callable[..., Any], *arguments: Any, **named: Any) -> Any:
    return function(*arguments, **named)


# The number of rows depends on the peers' data, so a compiled graph ends at each call.
_uncompiled = torch._disable_dynamo(_call)


def local_experts(
    num_experts: int, group: dist.ProcessGroup | None = None, *, shared_ranks: int = 0
) -> range:
    """The ids of this rank's experts. Unlike the other calls, it does not involve the peers."""
    _, rank, ranks = place_in("local_experts", group)
    num_experts, shared_ranks, _ = _checks.placement_of("local_experts", num_experts, shared_ranks)
    if shared_ranks >= ranks:
        raise ValueError(f"local_experts: shared_ranks is {shared_ranks}, of {ranks} ranks.")
    return experts_of(rank, ranks, num_experts, shared_ranks)


def route(
    expert_ids: Tensor,
    num_experts: int,
    group: dist.ProcessGroup | None = None,
    *,
    mask: Tensor | None = None,
    shared_ranks: int = 0,
    shared_experts: int = 1,
) -> Routing:
    """Works out which rows go where, for `expert_ids` of shape (..., top_k).

    `mask` has a bool for each token or for each id. What is false is not checked, sent or summed.
    The first `shared_ranks` ranks hold copies of `shared_experts` experts that get every token.
    """
    if is_dynamo_compiling():
        named = {"mask": mask, "shared_ranks": shared_ranks, "shared_experts": shared_experts}
        return _uncompiled(route, expert_ids, num_experts, group, **named)  # type: ignore[no-any-return]
    backend = backend_for("route", group)
    try:
        shape = _checks.check_choices("route", expert_ids, mask)
        placement = _checks.placement_of("route", num_experts, shared_ranks, shared_experts)
    except Exception:
        refuse("route", backend, None)
        raise
    try:
        if is_grad_enabled():
            agree("route", backend, 0)
        routed = _adapter().moe.route(backend, expert_ids, mask, placement)
    except Exception as error:
        explain("route", backend, error)
        raise
    return Routing(backend, placement, shape, *routed)


@overload
def dispatch(
    x: Tensor,
    expert_ids: Tensor | Routing,
    num_experts: int | None = None,
    group: dist.ProcessGroup | None = None,
    *,
    mask: Tensor | None = None,
    shared_ranks: int = 0,
    shared_experts: int = 1,
    quantize: None = None,
    out: Tensor | None = None,
) -> tuple[Tensor, Tensor, Routing]: ...


@overload
def dispatch(
    x: Tensor,
    expert_ids: Tensor | Routing,
    num_experts: int | None = None,
    group: dist.ProcessGroup | None = None,
    *,
    mask: Tensor | None = None,
    shared_ranks: int = 0,
    shared_experts: int = 1,
    quantize: Literal["int8", "fp8"],
    smoothing: Tensor | None = None,
    out: Tensor | None = None,
) -> tuple[QuantizedRows, Tensor, Routing]: ...


def dispatch(
    x: Tensor,
    expert_ids: Tensor | Routing,
    num_experts: int | None = None,
    group: dist.ProcessGroup | None = None,
    *,
    mask: Tensor | None = None,
    shared_ranks: int = 0,
    shared_experts: int = 1,
    quantize: Literal["int8", "fp8"] | None = None,
    smoothing: Tensor | None = None,
    out: Tensor | None = None,
) -> Any:
    """Sends each token of `x`, of shape (..., hidden), to the experts that it chose.

    Returns this rank's rows, by local expert, then source rank, then token; how many each local
    expert has; and the routing. A `Routing` may stand for `expert_ids` and the other arguments of
    `route`. With `quantize`, the rows are `QuantizedRows`, and a token is first multiplied by its
    expert's row of `smoothing`, if there is one. The rows take the start of `out`, if there is one.
    """
    if is_dynamo_compiling():
        named = {"mask": mask, "shared_ranks": shared_ranks, "shared_experts": shared_experts}
        named |= {"quantize": quantize, "smoothing": smoothing, "out": out}
        return _uncompiled(dispatch, x, expert_ids, num_experts, group, **named)
    routing = expert_ids if isinstance(expert_ids, Routing) else None
    backend = routing._backend if routing else backend_for("dispatch", group)
    try:
        if routing:
            shape, placement = routing._shape, routing._placement
            is_alike = num_experts in (None, placement[0]) and shared_ranks in (0, placement[1])
            in_group = group is None or backend_for("dispatch", group) is backend
            if mask is not None or not is_alike or not in_group:
                raise ValueError("dispatch: the routing has its own experts, group and mask.")
        else:
            shape = _checks.check_choices("dispatch", expert_ids, mask)
            placement = _checks.placement_of("dispatch", num_experts, shared_ranks, shared_experts)
        dtype = _checks.check_dispatch(x, shape, placement, quantize, smoothing, out)
    except Exception:
        refuse("dispatch", backend, routing)
        raise
    try:
        is_recorded = is_grad_enabled() and _gradients.agree_on_dispatch(backend, x, routing)
        calls = _adapter().moe
        if routing:
            rows, scales = calls.dispatch(backend, routing._table, x, dtype, smoothing, out, 0)
        else:
            routed, (rows, scales) = calls.route_and_dispatch(
                backend, expert_ids, mask, placement, x, dtype, smoothing, out
            )
            routing = Routing(backend, placement, shape, *routed)
    except Exception as error:
        explain("dispatch", backend, error)
        raise
    if is_recorded:
        rows = _gradients.record_dispatch(rows, x, routing)
    return rows if scales is None else QuantizedRows(rows, scales), routing.counts, routing


def combine(
    expert_rows: Tensor,
    routing: Routing,
    weights: Tensor | None = None,
    *,
    addend: Tensor | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """The way back: `addend[t]` plus the sum over k of `weights[t, k]` times the row for (t, k).

    Shared experts' rows are added unweighted. The sum is in float32, and is rounded once to the
    rows' type. `weights` has the shape of the ids, and by default is ones. `out` may be `addend`.
    """
    if is_dynamo_compiling():
        return _uncompiled(combine, expert_rows, routing, weights, addend=addend, out=out)
    if not isinstance(routing, Routing):
        raise TypeError(f"combine: routing is a {type(routing).__name__}, not a Routing.")
    backend, table, has_gradients = routing._backend, routing._table, is_grad_enabled()
    try:
        shape = _checks.check_combine(
            expert_rows, table.rows(), routing._shape, weights, addend, out
        )
    except Exception:
        refuse("combine", backend, routing)
        raise
    try:
        needs = (
            _gradients.agree_on_combine(routing, expert_rows, weights) if has_gradients else None
        )
        total = _adapter().moe.combine(backend, table, expert_rows, weights, addend, out, shape, 0)
    except Exception as error:
        explain("combine", backend, error)
        raise
    if needs:
        return _gradients.record_combine(total, expert_rows, weights, addend, routing, 0, *needs)
    return total


def __getattr__(name: str) -> Any:
    # Older versions of PyTorch lack its base class.
    if name == "TokenSwitchShoal":
        return import_module("shoal.moe._token_switch").TokenSwitchShoal
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
