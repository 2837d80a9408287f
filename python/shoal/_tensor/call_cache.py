"""Lets Shoal's backend repeat, in C++, the common calls whose handlers had nothing to do.

A call is added after its handler has run it without moving anything. The key is everything that the
handler's choices depend on: the function, the specs, the other arguments and the thread's modes.
"""

import threading
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling
from torch.nn import functional

from shoal._plans import current_policy, on_new_rule
from shoal._tensor import collectives, tags
from shoal._tensor.planning import end_write, needs_gradient
from shoal._tensor.redistribution import redistributor
from shoal._tensor.tensor import DistTensor, in_function
from shoal.pytorch import _adapter

Function = Callable[..., Any]
# The name of the adapter's own form of a call, and the integers that it takes.
Kernel = tuple[str, tuple[int, ...]]


def _functions(names: str) -> set[Function]:
    spaces = torch, Tensor, functional
    return {getattr(x, name) for name in names.split() for x in spaces if hasattr(x, name)}


# Unless an operand moves, the local result of these is that of the same call on the local tensors.
_LOCAL = _functions(
    """add sub mul div neg negative true_divide pow square sqrt rsqrt exp tanh sigmoid silu gelu
    relu where masked_fill __add__ __radd__ __sub__ __rsub__ __mul__ __rmul__ __truediv__ __neg__
    __pow__ linear matmul __matmul__ mm bmm addmm cat stack softmax layer_norm rms_norm clone
    scaled_dot_product_attention transpose permute"""
)
_IN_PLACE = _functions(
    "add_ sub_ mul_ div_ lerp_ addcmul_ addcdiv_ __iadd__ __isub__ __imul__ __itruediv__"
)
# These are as `_LOCAL`, but may return their operand.
_CONVERSIONS = _functions("to float contiguous")
_RESHAPES = _functions("view reshape flatten unflatten squeeze unsqueeze")
_VIEWS = _RESHAPES | _functions("expand transpose permute narrow select __getitem__")
FUNCTIONS = _LOCAL | _IN_PLACE | _CONVERSIONS | _VIEWS
_METHODS = """
    view reshape transpose permute unsqueeze expand contiguous to __getitem__ __add__ __sub__
    __mul__ __truediv__ __neg__
"""
# The adapter calls these itself, with so many tensors and nothing else.
_KERNELS = {
    function: (name, counts)
    for name, counts in {"add": [2], "mul": [2], "neg": [1], "silu": [1], "linear": [2, 3]}.items()
    for function in _functions(name)
}
_LINEAR_FORWARD = nn.Linear.forward

_installed: list[Any] = []
_installing = threading.Lock()


class Recipe(NamedTuple):
    """How the adapter repeats a call. `finish` gets the result, unless `sum` can do its work."""

    replay: Any
    call_tag: int
    counted: bool
    kernel: Kernel | None
    finish: Function | None
    sum: tuple[Any, int] | None


def linear_forward(module: nn.Linear, input: Tensor) -> Tensor:
    """Replaces a module's `forward`, whose own way to the cache takes several microseconds."""
    forward, own = type(module).forward, module._parameters
    is_stock = forward is _LINEAR_FORWARD and "weight" in own and "bias" in own
    if _installed and is_stock and not is_dynamo_compiling():
        result = _installed[0].replay(functional.linear, (input, own["weight"], own["bias"]))
        if result is not None:
            return result
    return forward(module, input)


class _Probe(Tensor):  # type: ignore[misc]
    """Tells which function torch hands to `__torch_function__` for a method."""

    @classmethod
    def __torch_function__(cls, func: Function, *_: Any, **__: Any) -> Function:
        return func


def _install() -> None:
    cache = _adapter().call_cache
    cache.configure(
        dist_tensor=DistTensor,
        policy=current_policy,
        dispatch=DistTensor.__torch_function__.__func__,
        functions=FUNCTIONS,
        unknown_tags=tags.UNKNOWN,
        own=tags.OWN,
        max_counts=tags.MAX_COUNTS,
        advice=collectives.ADVICE,
    )
    probe = torch.empty(0).as_subclass(_Probe)
    samples = {"transpose": (0, 0), "contiguous": (), "to": (torch.float64,), "__neg__": ()}
    for name in _METHODS.split():
        inherited = getattr(Tensor, name)
        dispatched = inherited(probe, *samples.get(name, (0,)))
        cache.add_method(name, dispatched, inherited)
    DistTensor.__torch_function__ = classmethod(cache.torch_function)
    on_new_rule.append(cache.clear)
    _installed.append(cache)


def _keeps_shards(source: DistTensor, result: DistTensor) -> bool:
    """Whether an index took all of each sharded dimension."""
    before, after = (
        [length for length, axes in zip(x.shape, x._spec.axes, strict=True) if axes]
        for x in (source, result)
    )
    return before == after


def _has_tensor(value: Any) -> bool:
    if isinstance(value, slice):
        value = value.start, value.stop, value.step
    if isinstance(value, tuple | list):
        return any(map(_has_tensor, value))
    return isinstance(value, Tensor)


def _replay_of(
    func: Function, args: Any, kwargs: Any, operands: list[Any], result: DistTensor
) -> str | None:
    """The name of the way to repeat a call, if there is one."""
    first = args[0] if args else None
    if result is first:
        return "in_place" if func in _IN_PLACE else "operand" if func in _CONVERSIONS else None
    if result._view_source or result._spec.upcast or not result._local.numel():
        return None
    # The handlers take care to keep an empty shard in the graph.
    if any(0 in each._spec.local_shape for each in operands):
        return None
    others = *args[1:], *kwargs.values()
    if any(isinstance(each, torch.memory_format) for each in others):
        return None
    if func in _VIEWS and type(first) is DistTensor:
        # A tensor's value is not in the key.
        if _has_tensor(others):
            return None
        if not torch._C._is_alias_of(result._local, first._local):
            return None
        # A view is repeated by `as_strided`, whose backward pass is slow.
        if not needs_gradient(first._local):
            return "view"
        if func in _RESHAPES or (func is Tensor.__getitem__ and _keeps_shards(first, result)):
            return "local"
    if func is functional.scaled_dot_product_attention:
        dropout = args[4] if len(args) > 4 else kwargs.get("dropout_p")
        return None if dropout else "local"
    # Under autocast the parts of a sum may need another type, which the handler chooses.
    if result._spec.partial_axes and torch._C._is_any_autocast_enabled():
        return None
    return "local" if func in _LOCAL or func in _CONVERSIONS else None


def _kernel_of(func: Function, args: Any, kwargs: Any, result: DistTensor) -> Kernel | None:
    if func in _RESHAPES:
        return "view", result._spec.local_shape
    if func is torch.cat and args and len(args[0]) == 2:
        dim = args[1] if args[1:] else kwargs.get("dim", 0)
        return ("cat", (dim,)) if type(dim) is int and kwargs.keys() <= {"dim"} else None
    name, counts = _KERNELS.get(func, ("", ()))
    given = [each for each in args if each is not None]
    if len(given) not in counts or any(each is not False for each in kwargs.values()):
        return None
    return (name, ()) if all(isinstance(each, Tensor) for each in given) else None


def _sum_of(product: DistTensor) -> tuple[Any, int] | None:
    """The group and the tag of the all-reduce that makes a product whole, if one is enough."""
    spec = product._spec
    move = redistributor(spec, spec.reduced)
    if [step.collective for step in move.steps] != ["all_reduce"] or spec.partial_op != "sum":
        return None
    if spec.sharded_axes or spec.alone or not product.is_cpu or collectives.current_dry_run.get():
        return None
    return collectives.group_of(tuple(sorted(spec.group(spec.partial_axes)))), move.tag


def add(
    func: Function,
    args: Any,
    kwargs: Any,
    result: DistTensor,
    call: tags.CallTag,
    reduce: Function | None,
) -> None:
    """Adds a call that moved nothing. `reduce` has turned its partial result into the whole."""
    # No key describes a call in a mode, and the mode must not see the installation's operators.
    if torch._C._is_torch_function_mode_enabled() or torch._C._len_torch_dispatch_stack():
        return
    if not _installed:
        # Another backend's job should not have to compile the adapter.
        if not _adapter.cache_info().currsize:
            return
        with _installing:
            if not _installed:
                _install()
    # A repeat would skip the check that a Function does not lose this operand's gradient.
    if in_function.get() and any(each._local.requires_grad for each in call.operands):
        return
    if any(each._spec.partial_axes or each._spec.upcast for each in call.operands):
        return
    if (name := _replay_of(func, args, kwargs or {}, call.operands, result)) is not None:
        recipe = Recipe(
            getattr(_installed[0].Replay, name),
            call.tag,
            call.counted,
            _kernel_of(func, args, kwargs or {}, result) if name == "local" else None,
            end_write if name == "in_place" else reduce,
            _sum_of(result) if reduce else None,
        )
        _installed[0].add(func, args, kwargs, result, recipe)
