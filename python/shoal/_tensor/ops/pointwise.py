"""Handlers for elementwise operators and their in-place forms, copies, casts and random fills."""

import functools
import math
import numbers
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.utils._pytree import tree_map_only

from shoal._tensor.calls import tags_of
from shoal._tensor.dispatch import Function, handles
from shoal._tensor.planning import (
    as_reshaped,
    as_view,
    begin_write,
    end_write,
    first_spec,
    needs_gradient,
    plan,
    prepare,
    prepare_arithmetic,
    redistributor_into,
    reduce_partial,
)
from shoal._tensor.random import synchronized_rng
from shoal._tensor.redistribution import redistributor
from shoal._tensor.spec import Spec
from shoal._tensor.tensor import DistTensor, local_of, plain_like, wrap

# The pointwise functions that torch does not tag as such: aliases, composites and operators.
_UNTAGGED = """
    absolute arccos arccosh arcsin arcsinh arctan arctan2 arctanh expit fix floor_divide gammainc
    gammaincc gammaln greater greater_equal hardswish isclose leaky_relu less less_equal
    logsigmoid multigammaln ndtr not_equal psi softsign tanhshrink
    __and__ __eq__ __floordiv__ __ge__ __gt__ __invert__ __le__ __lshift__ __lt__ __mod__ __ne__
    __or__ __pow__ __rand__ __rdiv__ __rfloordiv__ __rlshift__ __rmod__ __ror__ __rpow__
    __rrshift__ __rshift__ __rsub__ __rtruediv__ __rxor__ __xor__
"""


def _tensors(args: Sequence[Any], kwargs: dict[str, Any]) -> list[Tensor]:
    found = [each for each in args if isinstance(each, Tensor)]
    if kwargs:
        # The rule of div takes the numerator first, however the keywords were ordered.
        names = sorted(kwargs, key=lambda name: name != "input")
        found += [kwargs[name] for name in names if isinstance(kwargs[name], Tensor)]
    return found


def _call_on(func: Function, parts: list[Tensor], args: Sequence[Any], kwargs: Any) -> Tensor:
    if len(parts) == len(args) and not kwargs:
        return func(*parts)
    supply = iter(parts)
    args = [next(supply) if isinstance(each, Tensor) else each for each in args]
    names = sorted(kwargs, key=lambda name: name != "input")
    named = {n: next(supply) if isinstance(kwargs[n], Tensor) else kwargs[n] for n in names}
    return func(*args, **named)


def _rule_for(rule: str, args: Sequence[Any], kwargs: dict[str, Any]) -> str:
    """Partial sums pass only through finite factors: with mixed signs, they would sum to NaN."""
    if rule == "pointwise":
        return rule
    if kwargs and isinstance(kwargs.get("alpha"), Tensor):
        return "pointwise"
    for each in (*args, *kwargs.values()) if kwargs else args:
        is_number = not isinstance(each, Tensor) and isinstance(each, numbers.Complex)
        if is_number and (each == 0 if rule == "div" else abs(each) == math.inf):
            return "pointwise"
    if rule != "div":
        return rule
    numerator = args[0] if args else kwargs["input"]
    is_linear = isinstance(numerator, Tensor) and not kwargs.get("rounding_mode")
    return rule if is_linear else "pointwise"


def elementwise(rule: str, func: Function, /, *args: Any, **kwargs: Any) -> Any:
    if kwargs and kwargs.get("inplace"):
        return _in_place(rule, func, *args, **kwargs)
    call, parts = prepare_arithmetic(_rule_for(rule, args, kwargs), _tensors(args, kwargs))
    result = _call_on(func, parts, args, kwargs)
    if result is NotImplemented:
        # torch's operators turn this into NotImplemented, so that Python tries the other side.
        raise TypeError(f"{func.__name__} does not take these operands")
    return wrap(result, call.output)


def _in_place(rule: str, func: Function, /, *args: Any, **kwargs: Any) -> Tensor:
    """The first tensor keeps its layout."""
    tensors = _tensors(args, kwargs)
    local, spec = begin_write(tensors[0], first_spec(tensors))
    call, parts = plan(_rule_for(rule, args, kwargs), tensors)
    if call.keeps_narrow_partial:
        call, parts = plan("pointwise", tensors)
    back = redistributor_into(func.__name__, call.output, spec)
    parts = call.move_inputs(parts)
    if parts[0] is local and call.output.layout == spec.layout:
        _call_on(func, parts, args, kwargs)
    else:
        if not call.moves[0].steps or needs_gradient(*parts):
            parts[0] = parts[0].clone()
        local.copy_(back.run(_call_on(func, parts, args, kwargs), call.tag))
    return end_write(tensors[0])


def _register(rule: str, names: str) -> None:
    """Each name also covers its in-place form, as `add_` for `add` and `__iadd__` for `__add__`."""
    in_place = (f"__i{name[2:]}" if name.startswith("__") else f"{name}_" for name in names.split())
    handles(names)(functools.partial(elementwise, rule))
    handles(" ".join(in_place))(functools.partial(_in_place, rule))


def _tagged_pointwise() -> str:
    """Leaves out those that give a pair, a Python value, random numbers or their own input."""
    names = {each for space in (torch, functional) for each in vars(space) if each.islower()}
    names |= {f"special_{each}" for each in vars(torch.special)}
    names -= {"conj_physical", "equal", "frexp", "rrelu"}
    public = (each for each in names if "_" not in (each[0], each[-1]))
    return " ".join(x.removeprefix("special_") for x in public if torch.Tag.pointwise in tags_of(x))


_register("pointwise", f"{_tagged_pointwise()} {_UNTAGGED}")
_register("add", "add __add__ __radd__")
_register("sub", "sub subtract __sub__")
_register("mul", "mul multiply __mul__ __rmul__")
_register("div", "div divide true_divide __div__ __truediv__")
_register("neg", "neg negative")
handles("copy_ fill_ zero_")(functools.partial(_in_place, "pointwise"))


@handles("constant_", nn.init)
def _constant(func: Function, tensor: Tensor, val: float) -> Tensor:
    with torch.no_grad():
        return tensor.fill_(val)


@handles("where")
def _where(func: Function, /, *args: Any, **kwargs: Any) -> Any:
    """With only a condition, it lists indices."""
    if len(args) + len(kwargs) == 1:
        return NotImplemented
    return elementwise("pointwise", func, *args, **kwargs)


def _of_a_copy(spec: Spec, memory_format: Any) -> Spec:
    if memory_format in (None, torch.preserve_format):
        return spec.dense
    return spec.strided_like(spec.meta.clone(memory_format=memory_format))


@handles("clone")
def _clone(func: Function, input: DistTensor, memory_format: Any = None) -> DistTensor:
    local = func(local_of(input), memory_format=memory_format)
    return wrap(local, _of_a_copy(input._spec, memory_format))


@handles("detach")
def _detach(func: Function, input: DistTensor) -> DistTensor:
    return as_view("detach", local_of(input).detach(), input._spec, input, copied=False)


@handles("contiguous")
def _contiguous(
    func: Function, input: DistTensor, memory_format: Any = torch.contiguous_format
) -> DistTensor:
    spec, local = input._spec, local_of(input)
    if not spec.meta.is_contiguous(memory_format=memory_format):
        return _clone(torch.clone, input, memory_format)
    if local.is_contiguous(memory_format=memory_format):
        return input
    copy = local.contiguous(memory_format=memory_format)
    duplicate = as_reshaped("contiguous", copy, spec, input, redistributor(spec, spec))
    # Other ranks may have returned `input` itself.
    duplicate._tags = input._tags
    return duplicate


@handles("positive resolve_conj resolve_neg pin_memory")
def _same_values(func: Function, input: DistTensor, *args: Any, **kwargs: Any) -> DistTensor:
    local = func(local_of(input), *args, **kwargs)
    return input if local is input._local else wrap(local, input._spec.dense)


@handles(
    """to type type_as cpu cuda float double half bfloat16 long int short char byte bool cfloat
    cdouble chalf""",
    Tensor,
)
def _cast(func: Function, input: Tensor, *args: Any, **kwargs: Any) -> Any:
    args = tuple(plain_like(each) for each in args)
    kwargs = {name: plain_like(each) for name, each in kwargs.items()}
    if not isinstance(input, DistTensor):
        return func(input, *args, **kwargs)
    spec, form = input._spec, kwargs.get("memory_format")
    if form not in (None, torch.preserve_format):
        kwargs.pop("memory_format")
        cast = _cast(func, input, *args, **kwargs)
        # torch may find a tensor to be in that format already though it is not contiguous.
        if cast is input and spec.meta.to(memory_format=form) is spec.meta:
            return input
        return _contiguous(func, cast, form)
    source = plain_like(input) if spec.upcast else local_of(input)
    local = func(source, *args, **kwargs)
    if local is source:
        return input
    if not isinstance(local, Tensor):
        return local
    if spec.upcast and local.dtype == input.dtype:
        return wrap(local_of(input).to(local.device, copy=True), spec.dense)
    if local.dtype == input.dtype or not (spec.partial_axes or spec.upcast):
        return wrap(local, spec.dense)
    call, (local,) = prepare("to", [input])
    return wrap(func(local, *args, **kwargs), call.output)


@handles("empty_like zeros_like ones_like full_like")
def _like(func: Function, input: DistTensor, *args: Any, **kwargs: Any) -> DistTensor:
    local, spec = local_of(input), input._spec.without_partial.with_upcast(False)
    if input._spec.upcast:
        kwargs["dtype"] = kwargs.get("dtype") or input.dtype
    if args:
        args, kwargs = tree_map_only(DistTensor, DistTensor.full, (args, kwargs))
    return wrap(func(local, *args, **kwargs), _of_a_copy(spec, kwargs.get("memory_format")))


@handles("rand_like randn_like randint_like")
def _random_like(func: Function, input: DistTensor, *args: Any, **kwargs: Any) -> Any:
    if kwargs.get("generator"):
        return NotImplemented
    with synchronized_rng(input.device, input._spec):
        return _like(func, input, *args, **kwargs)


@handles("uniform_ normal_", Tensor, nn.init)
def _random_fill(func: Function, /, *args: Any, **kwargs: Any) -> Any:
    tensor = _tensors(args, kwargs)[0]
    if kwargs.get("generator") or tensor._spec.partial_axes:
        return NotImplemented
    with synchronized_rng(tensor.device, tensor._spec):
        return _in_place("pointwise", func, *args, **kwargs)


@handles("kaiming_uniform_", nn.init)
def _kaiming_uniform(
    func: Function, tensor: DistTensor, a: float, mode: str, nonlinearity: str, generator: Any
) -> Tensor:
    """The bound follows from the whole tensor's shape."""
    fan = nn.init._calculate_correct_fan(tensor, mode)
    bound = nn.init.calculate_gain(nonlinearity, a) * math.sqrt(3 / max(fan, 1))
    with torch.no_grad():
        return tensor.uniform_(-bound, bound, generator=generator)


@handles("dropout", functional)
def _dropout(
    func: Function, input: DistTensor, p: float = 0.5, training: bool = True, inplace: bool = False
) -> Any:
    if not training or p == 0:
        return input
    reduced = reduce_partial(input)
    with synchronized_rng(input.device, reduced._spec):
        result = wrap(func(local_of(reduced), p), reduced._spec.dense)
    return input.copy_(result) if inplace else result
