"""From a torch function to its handler, or else to a gathered call."""

import contextlib
import re
import warnings
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn import functional
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map_only, tree_unflatten

from shoal._layouts import LayoutError
from shoal._plans import current_policy, user_rules
from shoal._tensor import wire
from shoal._tensor.calls import as_view, needs_gradient, overwrite, prepare, writable
from shoal._tensor.routes import route
from shoal._tensor.spec import Spec, replicated
from shoal._tensor.tensor import DistTensor, local_of, wrap

Function = Callable[..., Any]
Handler = TypeVar("Handler", bound=Function)

# A handler takes the function and then its arguments. It may return NotImplemented.
HANDLERS: dict[Function, Function] = {}

_NUMPY_NAMES = {"axis": "dim", "keepdims": "keepdim"}
_IN_PLACE = re.compile(r"[^_]_($|\.)|^__set")
_UPDATES_OTHERS = re.compile(r"batch_norm|instance_norm|^_fused_\w+_$")
_VALUES = {"real", "imag", "H", "mH"}
_RESHAPING = re.compile(r"(as_strided|resize|resize_as|set|(un)?squeeze|swap\w+|t|transpose)_")
_RANDOM = re.compile(
    r"rand|dropout|normal_?$|uniform|bernoulli|binomial|multinomial|poisson|exponential|cauchy"
    r"|geometric|gumbel|rrelu|dirichlet|standard_gamma|attention|fractional|lowrank|lobpcg"
    r"|^(lstm|gru|rnn_\w+)$"
)
_warned: set[str] = set()


def handles(names: str, *spaces: Any) -> Callable[[Handler], Handler]:
    """Makes a handler serve the functions and methods of these names, in those spaces that have
    them. Not every version of PyTorch has every name."""

    def register(handler: Handler) -> Handler:
        for name in names.split():
            for space in spaces or (torch, Tensor, functional, torch.special):
                found = getattr(space, name, None)
                if hasattr(found, "__set__"):
                    HANDLERS[found.__get__] = handler  # type: ignore[union-attr]
                elif callable(found):
                    HANDLERS[found] = handler
        return handler

    return register


def dispatch(
    cls: type, func: Function, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
) -> Any:
    handler = HANDLERS.get(func)
    if not kwargs:
        result = handler(func, *args) if handler else NotImplemented
    elif kwargs.get("out") is not None:
        return _into_out(func, args, dict(kwargs))
    elif handler:
        named = {_NUMPY_NAMES.get(key, key): each for key, each in kwargs.items() if key != "out"}
        result = handler(func, *args, **named)
    else:
        result = NotImplemented
    return _unhandled(func, args, kwargs or {}) if result is NotImplemented else result


def name_of(func: Function) -> str:
    name: str = getattr(func, "__name__", repr(func))
    if name in ("__get__", "__set__"):
        return str(getattr(func.__self__, "__name__", name))  # type: ignore[attr-defined]
    return name.partition(".")[0]


def _into_out(func: Function, args: Any, kwargs: dict[str, Any]) -> Any:
    out = kwargs.pop("out")
    results = func(*args, **kwargs)
    for target, value in zip(tree_leaves(out), tree_leaves(results), strict=True):
        if isinstance(value, DistTensor):
            overwrite(name_of(func), target, value)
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
    if _RESHAPING.fullmatch(name):
        raise LayoutError(f"{name} cannot change the shape of a DistTensor in place")
    if name in user_rules and func not in HANDLERS:
        return _by_rule(name, func, args, kwargs)
    if name.startswith("_foreach_") and hasattr(Tensor, method := name.removeprefix("_foreach_")):
        if method == "norm":
            return [torch.linalg.vector_norm(each, *args[1:], **kwargs) for each in args[0]]
        return _for_each(method, args, kwargs)
    return _gathered(name, func, args, kwargs)


def _for_each(method: str, args: Any, kwargs: dict[str, Any]) -> list[Tensor]:
    """The forms on lists that optimisers use."""
    count = max(len(each) for each in args if isinstance(each, list | tuple))
    columns = [each if isinstance(each, list | tuple) else [each] * count for each in args]
    results = []
    for first, *rest in zip(*columns, strict=True):
        named = {"value": rest.pop()} if method.startswith("addc") and len(rest) == 3 else {}
        tensor = first if isinstance(first, Tensor) else torch.tensor(first)
        results.append(getattr(tensor, method)(*rest, **kwargs, **named))
    return results


def _by_rule(name: str, func: Function, args: Any, kwargs: dict[str, Any]) -> Any:
    """Runs the function itself on the local tensors, by a rule of the user's."""
    leaves, tree = tree_flatten((args, kwargs))
    call, parts = prepare(name, [each for each in leaves if isinstance(each, Tensor)])
    if call.masked_dimension is not None or call.divisor is not None or call.merge or call.ranges:
        raise LayoutError(f"the rule of {name} needs more than a local call of it")
    if needs_gradient(*parts) and any(each.partial_op != "sum" for each in call.outputs):
        raise LayoutError(f"the rule of {name} gives partial values that have no local gradient")
    supply = iter(parts)
    args, kwargs = tree_unflatten(
        [next(supply) if isinstance(x, Tensor) else x for x in leaves], tree
    )
    results = func(*args, **kwargs)
    shapes = [tuple(each.shape) for each in tree_leaves(results) if isinstance(each, Tensor)]
    if shapes != (expected := [spec.local_shape for spec in call.outputs]):
        raise LayoutError(f"the rule of {name} promises local shapes {expected}, not {shapes}")
    specs = iter(call.outputs)
    return tree_map_only(Tensor, lambda local: wrap(local, next(specs)), results)


def _allow_gathering(name: str, tensors: list[DistTensor]) -> Spec:
    if not tensors:
        raise LayoutError(f"{name} holds a DistTensor where Shoal cannot find it. Pass `.full()`")
    if len({each._spec.mesh for each in tensors}) > 1:
        raise LayoutError(f"the inputs of {name} lie on different meshes")
    moved = [each.layout for each in tensors if not each._spec.replicated]
    if moved and (policy := current_policy.get()) != "auto":
        raise LayoutError(
            f'no rule covers this call of {name}, and the policy "{policy}" refuses to gather its '
            f'input, whose layout is [{moved[0]}]. Call `full()`, use "auto", or add a rule '
            "with `shoal.register_rule`"
        )
    if moved and name not in _warned:
        _warned.add(name)
        warnings.warn(
            f"shoal: no rule covers this call of {name}, so every rank gathers its inputs whole",
            stacklevel=5,
        )
    return tensors[0]._spec


def _gathered(name: str, func: Function, args: Any, kwargs: dict[str, Any]) -> Any:
    """Every rank makes the whole call, so the results are replicated."""
    given = {id(x): x for x in tree_leaves((args, kwargs)) if isinstance(x, DistTensor)}
    spec = _allow_gathering(name, list(given.values()))
    first = args[0] if args else next(iter(kwargs.values()))
    in_place = _IN_PLACE.search(getattr(func, "__name__", "")) or kwargs.get("inplace")
    written = [each for each in tree_leaves(first) if id(each) in given] if in_place else []
    # Running statistics, an optimiser's state and renormalised rows change outside of autograd.
    updates = _UPDATES_OTHERS.search(name) or kwargs.get("max_norm")
    updated = given.keys() - map(id, tree_leaves(first)) if updates else set()
    for each in written:
        writable(each, spec)
    wholes = {key: route(x._spec, x._spec.whole).run(local_of(x)) for key, x in given.items()}
    args, kwargs = tree_map_only(DistTensor, lambda each: wholes[id(each)], (args, kwargs))
    with contextlib.ExitStack() as stack:
        if _RANDOM.search(name):
            stack.enter_context(agreed_randomness(next(iter(wholes.values())).device, spec.whole))
        results = func(*args, **kwargs)
    for each in written:
        if wholes[id(each)] is not each._local:
            overwrite(name, each, wrap(wholes[id(each)], each._spec.whole))
    for key, each in given.items():
        if key in updated and wholes[key] is not each._local:
            each._local.data.copy_(route(each._spec.whole, each._spec).run(wholes[key].detach()))
    if in_place and results is wholes.get(id(first), first):
        return first

    def wrap_result(result: Tensor) -> Tensor:
        if result.layout != torch.strided:
            return result
        whole = replicated(result.shape, spec.mesh, spec.rank)
        for key, each in given.items():
            if torch._C._is_alias_of(result, wholes[key]):
                return as_view(name, result, whole, each, wholes[key] is not each._local)
        return wrap(result, whole)

    return tree_map_only(Tensor, wrap_result, results)


@contextlib.contextmanager
def agreed_randomness(device: torch.device, *specs: Spec) -> Iterator[None]:
    """Two ranks draw the same numbers just if they hold the same shards of all these tensors,
    however they were seeded."""
    spec, axes = specs[0], sorted({axis for each in specs for axis in each.sharded_axes})
    seed = torch.randint(1 << 62, (1,), device="cpu").to(device)
    wire.all_reduce(seed, "max", tuple(sorted(spec.mesh.ranks)))
    generator = (
        torch.default_generator
        if device.type == "cpu"
        else torch.get_device_module(device).default_generators[device.index]
    )
    state = generator.get_state()
    generator.manual_seed(int(seed) + spec.group(axes).index(spec.rank))
    try:
        yield
    finally:
        generator.set_state(state)
