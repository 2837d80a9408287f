"""Calls that have no handler. They run on gathered inputs, or locally by a user's rule."""

import contextlib
import re
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map_only, tree_unflatten

from shoal._layouts import LayoutError
from shoal._plans import current_policy
from shoal._tensor.aliasing import version_of
from shoal._tensor.collectives import current_dry_run
from shoal._tensor.planning import as_view, begin_write, end_write, needs_gradient, overwrite, plan
from shoal._tensor.random import synchronized_rng
from shoal._tensor.redistribution import redistributor
from shoal._tensor.spec import Spec, replicated
from shoal._tensor.tags import OWN
from shoal._tensor.tensor import DistTensor, local_of, wrap

Function = Callable[..., Any]

_BY_STORAGE = re.compile(r"as_strided|_reshape_alias")
_IN_PLACE = re.compile(r"[^_]_($|\.)|^__set")
_UPDATES_OTHERS = re.compile(r"batch_norm|instance_norm|^_fused_\w+_$")
_RANDOM = re.compile(
    r"rand|dropout|normal_?$|uniform|bernoulli|binomial|multinomial|poisson|exponential|cauchy"
    r"|geometric|gumbel|rrelu|dirichlet|standard_gamma|attention|fractional|lowrank|lobpcg"
    r"|^(lstm|gru|rnn_\w+)$"
)
_warned: set[str] = set()


def _declared_writes(func: Function, args: Any, kwargs: dict[str, Any]) -> set[int]:
    """The ids of the arguments that a call writes to, going by its name or its schema."""
    found = []
    if _IN_PLACE.search(getattr(func, "__name__", "")) or kwargs.get("inplace"):
        found.append(args[0] if args else next(iter(kwargs.values())))
    schemas = [func._schema] if hasattr(func, "_schema") else []
    if isinstance(func, torch._ops.OpOverloadPacket):
        schemas = [getattr(func, each)._schema for each in func.overloads()]
    for schema in schemas:
        for index, argument in enumerate(schema.arguments):
            if argument.alias_info is not None and argument.alias_info.is_write:
                by_position = index < len(args) and not argument.kwarg_only
                found.append(args[index] if by_position else kwargs.get(argument.name))
    return set(map(id, tree_leaves(found)))


@contextlib.contextmanager
def _versioned() -> Iterator[None]:
    """Copies made in this block have version counters, even in inference mode."""
    if torch.is_inference_mode_enabled():
        with torch.inference_mode(False), torch.no_grad():
            yield
    else:
        yield


def run_user_rule(name: str, func: Function, args: Any, kwargs: dict[str, Any]) -> Any:
    """Runs the function on the local tensors, as a rule from `register_rule` allows."""
    leaves, tree = tree_flatten((args, kwargs))
    tensors = [each for each in leaves if isinstance(each, Tensor)]
    call, given = plan(name, tensors)
    if call.masked_dimension is not None or call.divisor is not None or call.merge or call.ranges:
        raise LayoutError(f"the rule of {name} needs more than a local call of it")
    if needs_gradient(*given) and any(each.partial_op != "sum" for each in call.outputs):
        raise LayoutError(f"the rule of {name} gives partial values that have no local gradient")

    def allow_write(index: int) -> None:
        begin_write(tensors[index], spec := call.inputs[index])
        if call.varying_axes - spec.varying_axes:
            raise LayoutError(
                f"{name} writes to its input {index}, whose replicas would then differ, since its "
                "rule does not shard that input as it does the others"
            )

    declared = _declared_writes(func, args, kwargs)
    for index in (index for index, each in enumerate(tensors) if id(each) in declared):
        allow_write(index)
    with _versioned():
        parts = call.move_inputs(given)
    versions, supply = list(map(version_of, parts)), iter(parts)
    args, kwargs = tree_unflatten(
        [next(supply) if isinstance(x, Tensor) else x for x in leaves], tree
    )
    results = func(*args, **kwargs)
    changed = {}
    for index, (tensor, part) in enumerate(zip(tensors, parts, strict=True)):
        if id(tensor) in declared or version_of(part) != versions[index]:
            allow_write(index)
            changed[id(part)] = tensor
            if torch._C._is_alias_of(part, given[index]):
                end_write(tensor)
            else:
                overwrite(name, tensor, wrap(part, call.inputs[index]))
    if results is None and changed:
        return None
    shapes = [tuple(each.shape) for each in tree_leaves(results) if isinstance(each, Tensor)]
    if shapes != (expected := [spec.local_shape for spec in call.outputs]):
        raise LayoutError(f"the rule of {name} promises local shapes {expected}, not {shapes}")
    specs = iter(call.outputs)

    def wrap_result(result: Tensor) -> Tensor:
        spec = next(specs)
        if id(result) in changed:
            return changed[id(result)]
        for tensor, part, move in zip(tensors, parts, call.moves, strict=True):
            if type(tensor) is DistTensor and torch._C._is_alias_of(result, part):
                return as_view(name, result, spec, tensor, move.copies)
        return wrap(result, spec)

    return tree_map_only(Tensor, wrap_result, results)


def _allow_gathering(name: str, tensors: list[DistTensor]) -> Spec:
    if not tensors:
        raise LayoutError(f"{name} holds a DistTensor where Shoal cannot find it. Pass `.full()`")
    if len({each._spec.mesh for each in tensors}) > 1:
        raise LayoutError(f"the inputs of {name} lie on different meshes")
    moved = [each.sharding for each in tensors if not each._spec.replicated]
    if moved and (policy := current_policy.get()) != "auto":
        raise LayoutError(
            f'no rule covers this call of {name}, and the policy "{policy}" refuses to gather its '
            f'input, whose layout is [{moved[0]}]. Call `full()`, use "auto", or add a rule '
            "with `shoal.register_rule`"
        )
    if moved and (dry_run := current_dry_run.get()):
        dry_run.note_gathering(name)
    elif moved and name not in _warned:
        _warned.add(name)
        warnings.warn(
            f"shoal: no rule covers this call of {name}, so every rank gathers its inputs whole",
            stacklevel=5,
        )
    return tensors[0]._spec


def _whole(name: str, tensor: DistTensor) -> Tensor:
    """Gathers a tensor, with the strides that torch would give it except for a slice's gaps."""
    spec, local = tensor._spec, local_of(tensor)
    if spec.partial_axes:
        whole = tensor.full()
    else:
        whole = redistributor(spec, spec.whole).run(local, tensor._tags[OWN])
    if whole is not local and spec.dense.strides:
        whole = whole.new_empty_strided(spec.shape, spec.dense.strides).copy_(whole)
    in_its_storage = whole is local and not tensor._view_source
    if _BY_STORAGE.search(name) and not (
        spec.has_strides_of(whole) and (in_its_storage or not spec.is_slice)
    ):
        raise LayoutError(
            f"{name} would read the storage around a view of a DistTensor, which no rank holds. "
            "Apply it to the view's source, or to a clone"
        )
    return whole


def run_gathered(name: str, func: Function, args: Any, kwargs: dict[str, Any]) -> Any:
    """Every rank makes the whole call, so the results are replicated."""
    given = {id(x): x for x in tree_leaves((args, kwargs)) if isinstance(x, DistTensor)}
    spec = _allow_gathering(name, list(given.values()))
    plain = {id(x) for x in tree_leaves((args, kwargs)) if isinstance(x, Tensor)} - given.keys()
    declared = _declared_writes(func, args, kwargs)
    # Running statistics, an optimiser's state and renormalised rows change outside of autograd.
    updated = set()
    if _UPDATES_OTHERS.search(name) or kwargs.get("max_norm"):
        first = args[0] if args else next(iter(kwargs.values()))
        updated = given.keys() - map(id, tree_leaves(first)) - declared
    for key, each in given.items():
        if key in declared:
            begin_write(each, spec)
    with _versioned():
        wholes = {key: _whole(name, each) for key, each in given.items()}
    versions = {key: version_of(whole) for key, whole in wholes.items()}
    args, kwargs = tree_map_only(DistTensor, lambda each: wholes[id(each)], (args, kwargs))
    with contextlib.ExitStack() as stack:
        # A custom operator can say by a tag that it draws random numbers.
        if _RANDOM.search(name) or torch.Tag.nondeterministic_seeded in getattr(func, "_tags", ()):
            stack.enter_context(synchronized_rng(next(iter(wholes.values())).device, spec.whole))
        results = func(*args, **kwargs)
    changed = {
        key: each
        for key, each in given.items()
        if key in declared or version_of(wholes[key]) != versions[key]
    }
    with torch.no_grad() if changed.keys() <= updated else contextlib.nullcontext():
        _write_back(name, [(each, wholes[key]) for key, each in changed.items()])
    for key, each in given.items():
        if key in updated and key not in changed and wholes[key] is not each._local:
            move = redistributor(each._spec.whole, each._spec)
            each._local.data.copy_(move.run(wholes[key].detach()))

    def wrap_result(result: Tensor) -> Tensor:
        if result.layout != torch.strided or (id(result) in plain and id(result) in declared):
            return result
        is_slice = result.untyped_storage().nbytes() != result.nbytes
        whole = replicated(result.shape, spec.mesh, spec.rank).strided_like(result, is_slice)
        for key, each in given.items():
            if result is wholes[key] and (key in changed or result is each._local):
                return each
            if torch._C._is_alias_of(result, wholes[key]):
                whole = whole.strided_like(result, whole.is_slice or each._spec.is_slice)
                return as_view(name, result, whole, each, wholes[key] is not each._local)
        return wrap(result, whole)

    return tree_map_only(Tensor, wrap_result, results)


def _write_back(name: str, changed: list[tuple[DistTensor, Tensor]]) -> None:
    copies = [each for each, whole in changed if whole is not each._local]
    storages = {torch._C._storage_id(each._local) for each in copies}
    if len(storages) < len(copies):
        raise LayoutError(
            f"{name} writes to several views of one DistTensor, but got a gathered copy of each, "
            "so one write could undo another. Pass clones, or add a rule"
        )
    for each, whole in changed:
        if whole.shape != each.shape:
            raise LayoutError(f"{name} cannot change the shape of a DistTensor in place")
        if whole is each._local:
            begin_write(each, each._spec)
            end_write(each)
        else:
            overwrite(name, each, wrap(whole, each._spec.whole))
