"""Tells all ranks what only one knows: that it needs a gradient, or that it refuses its call."""

import math
import weakref
from contextlib import suppress
from typing import Any

import torch
import torch.distributed as dist

from shoal._operators import backend_named, place_in
from shoal.moe._routing import Routing
from shoal.pytorch import _adapter

_world = dist.distributed_c10d._world
_backends: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()


class PeerRefusedError(dist.DistBackendError):  # type: ignore[misc]
    """Another rank raised before it sent anything. All ranks know, and the group stays usable."""


def backend_for(call: str, group: Any) -> Any:
    """Shoal's backend of the group, or of the default one."""
    try:
        return _backends[_world.default_pg if group is None else group]
    except (KeyError, TypeError):
        pass
    backend = backend_named(*place_in(call, group))
    return _backends.setdefault(_world.default_pg if group is None else group, backend)


def _peer_refused(call: str, rank: int) -> PeerRefusedError:
    return PeerRefusedError(f"Shoal: {call}: rank {rank} refused its call. See its error.")


def agree(call: str, backend: Any, flags: int) -> int:
    """The union of all ranks' flags. The calls ask only while gradients are enabled."""
    union, refuser = _adapter().moe.agree(backend, flags, False)
    if refuser >= 0:
        raise _peer_refused(call, refuser)
    return int(union)


def _make_bad_call(call: str, backend: Any, routing: Routing | None) -> None:
    """One that pairs with the peers' call, and that the library refuses on every rank."""
    calls = _adapter().moe
    if routing is None:
        no_experts = 0, 0, 1
        calls.route(backend, torch.empty(0, 1, dtype=torch.int32, device="cpu"), None, no_experts)
        return
    table, like = routing._table, {"dtype": torch.float32, "device": "cpu"}
    too_many = torch.zeros(math.prod(routing._shape[:-1]) + 1, 1, **like)
    if call == "dispatch":
        calls.dispatch(backend, table, too_many, too_many.dtype, None, None, 0)
    else:
        rows = torch.zeros(table.rows(), 1, **like)
        calls.combine(backend, table, rows, None, None, None, too_many.shape, 0)


def refuse(call: str, backend: Any, routing: Routing | None) -> None:
    """Makes the peers raise, for a rank whose arguments failed a check. The group stays usable.

    With gradients enabled they are in `agree`. Otherwise they have gone straight to the library,
    so that a call that succeeds pays nothing, and reach `explain` once that has refused them.
    """
    if not torch.is_grad_enabled():
        with suppress(dist.DistBackendError):
            _make_bad_call(call, backend, routing)
    with suppress(dist.DistBackendError):
        _adapter().moe.agree(backend, 0, True)


def explain(call: str, backend: Any, error: Exception) -> None:
    """Follows an error in a call that passed its checks. Raises a clearer one, if there is one.

    If the error is this rank's alone, as for want of memory, the peers are in another call. The
    mismatch then fails the group, so that they do not wait.
    """
    if isinstance(error, PeerRefusedError):
        return
    is_own, refuser = not isinstance(error, dist.DistBackendError), -1
    with suppress(dist.DistBackendError):
        _, refuser = _adapter().moe.agree(backend, 0, is_own)
    if refuser >= 0 and not is_own:
        raise _peer_refused(call, refuser) from None
    if not is_own and "different tags" in str(error):
        raise dist.DistBackendError(
            f"{error}\nAnother rank's {call} may have raised. Otherwise, gradients must be enabled "
            "on all ranks or on none, and all must run the same backward passes."
        ) from None
