"""`__torch_function__`: sends each torch function to its handler, or else to the fallback."""

import re
from collections.abc import Callable
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn import functional
from torch.utils._pytree import tree_leaves, tree_map

from shoal._layouts import LayoutError
from shoal._plans import policy, user_rules
from shoal._tensor import call_cache, collectives
from shoal._tensor.calls import run_by_family
from shoal._tensor.fallback import run_gathered, run_user_rule
from shoal._tensor.partials import RankLocalError
from shoal._tensor.planning import overwrite
from shoal._tensor.redistribution import Redistributor, redistributor
from shoal._tensor.reduced import Reduction, Values
from shoal._tensor.spec import Spec
from shoal._tensor.tags import OWN, UNKNOWN, call_tag, result_tags
from shoal._tensor.tensor import DistTensor, reduction_of, wrap

Function = Callable[..., Any]
Handler = TypeVar("Handler", bound=Function)

# A handler takes the function and then its arguments. It may return NotImplemented.
HANDLERS: dict[Function, Function] = {}
# Handlers by name, for the custom operators of packages that may not have been imported yet.
OPERATORS: dict[str, Function] = {}
# Their partial results are reduced at once if an operand is a parameter of a parallelized model.
PRODUCTS = {
    *(getattr(space, name) for space in (torch, Tensor) for name in ("matmul", "mm", "addmm")),
    Tensor.__matmul__,
    Tensor.__rmatmul__,
    functional.linear,
    functional.embedding,
}

_NUMPY_NAMES = {"axis": "dim", "keepdims": "keepdim"}
_VALUES = {"real", "imag", "H", "mH"}
_RESHAPING = re.compile(r"(as_strided|resize|resize_as|set|(un)?squeeze|swap\w+|t|transpose)_")
_IN_TYPE_OF_OUT = {"sum", "nansum", "mean", "nanmean", "prod", "cumsum", "cumprod"}
_SEQUENCES = tuple, list
_INITIALIZERS = {name: each for name, each in vars(nn.init).items() if name.endswith("_")}


def handles(names: str, *namespaces: Any) -> Callable[[Handler], Handler]:
    """Registers a handler for the functions and methods with these names, in the namespaces that
    have them. Not every version of PyTorch has every name."""

    def register(handler: Handler) -> Handler:
        for name in names.split():
            for namespace in namespaces or (torch, Tensor, functional, torch.special):
                found = getattr(namespace, name, None)
                if hasattr(found, "__set__"):
                    HANDLERS[found.__get__] = handler  # type: ignore[union-attr]
                elif callable(found):
                    HANDLERS[found] = handler
        return handler

    return register


def dispatch(
    cls: type, func: Function, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
) -> Any:
    handler, moves_before = HANDLERS.get(func), Redistributor.runs
    try:
        if not kwargs:
            result = handler(func, *args) if handler else NotImplemented
        elif kwargs.get("out") is not None and not _is_operator(func):
            return _into_out(func, args, dict(kwargs))
        elif handler:
            named = {_NUMPY_NAMES.get(key, key): x for key, x in kwargs.items() if key != "out"}
            result = handler(func, *args, **named)
        else:
            result = NotImplemented
        if not (handled := result is not NotImplemented):
            result = _unhandled(func, args, kwargs or {})
    except (IndexError, RuntimeError, RankLocalError) as error:
        _report(error, func, (args, kwargs))
        raise
    if type(result) is DistTensor:
        return _finish(func, args, kwargs, result, handled and Redistributor.runs == moves_before)
    if isinstance(result, _SEQUENCES) and result and type(result[0]) is DistTensor:
        _finish_many(func, args, kwargs, result)
    return result


def _finish(func: Function, args: Any, kwargs: Any, result: DistTensor, is_local: bool) -> Tensor:
    cached = is_local and func in call_cache.FUNCTIONS
    if not cached and result._tags is not UNKNOWN:
        return result
    call = call_tag(func, args, kwargs)
    if result._tags is UNKNOWN and call.operands:
        result._tags = result_tags(*call)
    reduce = None
    if result._spec.partial_axes:
        if func in PRODUCTS and any(each._reduces_products for each in call.operands):
            reduce = reduce_now
        else:
            _link_view(result, func, args, kwargs, None)
    finished = reduce(result) if reduce else result
    if cached:
        call_cache.add(func, args, kwargs, result, call, reduce)
    return finished


def _finish_many(func: Function, args: Any, kwargs: Any, results: Any) -> None:
    fresh = [x for x in results if type(x) is DistTensor and x._tags is UNKNOWN]
    if not fresh or not (call := call_tag(func, args, kwargs)).operands:
        return
    tag = result_tags(*call)[OWN]
    for index, each in enumerate(fresh):
        each._tags = {OWN: hash((tag, index))}
    for index, each in enumerate(results if results[0]._spec.partial_axes else ()):
        _link_view(each, func, args, kwargs, index)


def reduce_now(product: DistTensor) -> Tensor:
    """Reduces a partial tensor whatever the policy. If all ranks then hold the whole, the result is
    a plain tensor, on which the operators that follow cost nothing extra."""
    spec = product._spec
    target = spec.reduced
    local = redistributor(spec, target).run(product._local, product._tags[OWN])
    if target.replicated:
        return local
    result = wrap(local, target)
    result._tags = product._tags
    return result


def _link_view(result: DistTensor, func: Function, args: Any, kwargs: Any, index: Any) -> None:
    """Lets a view of a partial tensor share its base's reduction."""
    if not args or type(base := args[0]) is not DistTensor or result is base:
        return
    rest = args[1:]
    if func not in HANDLERS or any(isinstance(x, Tensor) for x in tree_leaves((rest, kwargs))):
        return
    source = result._view_source
    # Where other ranks hold a true view, this one must plan as they do.
    stands_for_view = source and source._alone and source._base is base
    if stands_for_view or torch._C._is_alias_of(result._local, base._local):
        # The caller may change its lists of sizes.
        rest, named = tree_map(lambda each: each, (rest, kwargs or {}))

        def view(local: Tensor, spec: Spec) -> Values:
            with policy("auto"):
                found = func(wrap(local, spec), *rest, **named)
            found = found if index is None else found[index]
            return found._local, found._spec

        result._reduction = Reduction(result._local, result._spec, reduction_of(base), view)


def _is_operator(func: Function) -> bool:
    return isinstance(func, torch._ops.OpOverload | torch._ops.OpOverloadPacket)


def _report(error: Any, func: Function, arguments: Any) -> None:
    """Tells the peers, since an error such as a bad index in a shard may be this rank's alone."""
    if isinstance(error, dist.DistError) or hasattr(error, "_reported_to_peers"):
        return
    if getattr(func, "__name__", "") == "__get__":
        return
    for each in tree_leaves(arguments):
        if type(each) is DistTensor and not each._spec.replicated:
            error._reported_to_peers = True
            collectives.report_failure(each._spec, each._local.device)
            return


def name_of(func: Function) -> str:
    name: str = getattr(func, "__name__", repr(func))
    if name in ("__get__", "__set__"):
        return str(getattr(func.__self__, "__name__", name))  # type: ignore[attr-defined]
    return name.partition(".")[0]


def _into_out(func: Function, args: Any, kwargs: dict[str, Any]) -> Any:
    out = kwargs.pop("out")
    if name_of(func) in _IN_TYPE_OF_OUT and kwargs.get("dtype") is None:
        kwargs["dtype"] = out.dtype
    results = func(*args, **kwargs)
    for target, value in zip(tree_leaves(out), tree_leaves(results), strict=True):
        if not torch.can_cast(value.dtype, target.dtype):
            raise TypeError(f"{name_of(func)} gives {value.dtype}, but `out` is of {target.dtype}")
        if isinstance(value, DistTensor):
            if not isinstance(target, DistTensor) and not target.numel():
                target.resize_(value.shape)
            overwrite(name_of(func), target, value)
        elif isinstance(target, DistTensor) and target.shape != value.shape:
            raise LayoutError(f"{name_of(func)} cannot change the shape of a DistTensor in place")
        else:
            target.copy_(value)
    return out


def _unhandled(func: Function, args: Any, kwargs: dict[str, Any]) -> Any:
    name = name_of(func)
    # A debugger reads every attribute, on one rank alone.
    if getattr(func, "__name__", "") in ("__get__", "__set__") and name not in _VALUES:
        return func(args[0]._local, *args[1:])
    if getattr(func, "__module__", None) == dist.all_reduce.__module__:
        raise LayoutError(f"torch.distributed's {name} takes no DistTensor. Pass `.local`")
    if _is_operator(func) and str(func).startswith("shoal."):
        raise LayoutError(f"{name} is a collective, and takes no DistTensor. Pass `.local`")
    if _RESHAPING.fullmatch(name):
        raise LayoutError(f"{name} cannot change the shape of a DistTensor in place")
    # transformers replaces these for a while, and torch then reports the replacement.
    if _INITIALIZERS.get(name, func) is not func and func is getattr(nn.init, name):
        return dispatch(DistTensor, _INITIALIZERS[name], (), args, kwargs)
    if name in user_rules and func not in HANDLERS:
        return run_user_rule(name, func, args, kwargs)
    handler = OPERATORS.get(str(func).removesuffix(".default")) if _is_operator(func) else None
    if handler and (result := handler(func, *args, **kwargs)) is not NotImplemented:
        return result
    result = run_by_family(name, func, args, kwargs)
    return run_gathered(name, func, args, kwargs) if result is NotImplemented else result
