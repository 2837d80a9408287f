"""Binds a call's arguments to torch's names for them, and finds the rule of its operator's family.

A rule here is a function that takes the `Call`, and gives its result or NotImplemented.
"""

import functools
import inspect
import numbers
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from shoal._tensor.tensor import DistTensor

Function = Callable[..., Any]
Rule = TypeVar("Rule", bound=Function)

# By the name of torch's function, and for names that have no entry, by a tag of the operator.
RULES: dict[str | torch.Tag, Function] = {}

_MODULES = {"torch", "torch._tensor", "torch.functional", "torch.nn.functional", "torch._ops.aten"}
_NAMES = {"self": "input", "axis": "dim", "keepdims": "keepdim"}
_REQUIRED = inspect.Parameter.empty
_TYPES: dict[str, Any] = {
    "Tensor": Tensor,
    "bool": bool,
    "str": str,
    "int": (numbers.Integral, torch.dtype),
    "float": numbers.Real,
    "number": numbers.Number,
    "List[int]": (list, tuple, numbers.Integral),
}


class _Parameter(NamedTuple):
    name: str
    default: Any
    positional: bool
    kind: str = ""  # The type in the operator's schema.

    def takes(self, value: Any) -> bool:
        kind = self.kind
        if kind.startswith("Optional["):
            if value is None:
                return True
            kind = kind[len("Optional[") : -1]
        if isinstance(value, bool) and "int" in kind:
            return False
        if isinstance(value, list | tuple) and any(isinstance(x, Tensor) for x in value):
            return not kind or "Tensor" in kind
        return isinstance(value, _TYPES.get(kind, object))


class Call:
    """`values` has every parameter in the signature's order, and calls the first one "input" if
    torch calls it "self". `operands` names those that are tensors."""

    def __init__(self, name: str, func: Function, args: Any, kwargs: dict[str, Any]) -> None:
        self.func, self.args, self.kwargs = func, args, kwargs
        self.in_place = (name.endswith("_") and name[-2] != "_") or bool(kwargs.get("inplace"))
        self.name = name if name.endswith("__") else name.removesuffix("_")
        self.values: dict[str, Any] = {}
        self.operands: list[str] = []
        self._positions: dict[str, int] = {}

    def __getitem__(self, name: str) -> Any:
        """None if the operator has no such parameter."""
        return self.values.get(name)

    @property
    def tensors(self) -> list[Tensor]:
        return [self.values[name] for name in self.operands]

    def bind(self, parameters: list[_Parameter]) -> bool:
        args, names = self.args, [each.name for each in parameters if each.positional]
        # Methods take `f(2, 3)` for `f((2, 3))`.
        if len(names) == 2 < len(args) and parameters[1].kind == "List[int]":
            args = args[0], args[1:]
        given = dict(zip(names, args, strict=False))
        if len(given | self.kwargs) != len(args) + len(self.kwargs):
            return False
        self._positions = {name: position for position, name in enumerate(given)}
        given |= self.kwargs
        values = {}
        for each in parameters:
            if not (
                each.takes(given[each.name])
                if each.name in given
                else each.default is not _REQUIRED
            ):
                return False
            values[each.name] = given.pop(each.name, each.default)
        if given:
            return False
        self.args, self.values = args, values
        self.operands = [name for name, value in values.items() if isinstance(value, Tensor)]
        return True

    def replace(self, **changes: Any) -> "Call":
        """The same call with other values for some parameters."""
        other: Call = object.__new__(Call)
        other.__dict__ = self.__dict__ | {"values": self.values | changes}
        other.args, other.kwargs = self._arguments(changes)
        return other

    def on(self, *parts: Tensor, **changes: Any) -> Any:
        """Calls the function with `parts` for its tensors."""
        args, kwargs = self._arguments(dict(zip(self.operands, parts, strict=True)) | changes)
        return self.func(*args, **kwargs)

    def _arguments(self, changes: dict[str, Any]) -> tuple[list[Any], dict[str, Any]]:
        args, kwargs = list(self.args), dict(self.kwargs)
        for name, value in changes.items():
            if name in self._positions:
                args[self._positions[name]] = value
            else:
                kwargs[name] = value
        return args, kwargs


def covers(names: str, in_place: bool = False) -> Callable[[Rule], Rule]:
    """Registers the rule of the operators with these names, and perhaps of their forms in place."""

    def register(rule: Rule) -> Rule:
        for name in names.split():
            RULES.update(dict.fromkeys([name, f"{name}_"][: 1 + in_place], rule))
        return rule

    return register


def _overloads(name: str) -> list[Any]:
    packet = getattr(torch.ops.aten, name, None)
    is_operator = isinstance(packet, torch._ops.OpOverloadPacket)
    return [getattr(packet, each) for each in packet.overloads()] if is_operator else []  # type: ignore[union-attr]


def tags_of(name: str) -> set[torch.Tag]:
    """The tags of all overloads of torch's operator with this name."""
    return {tag for each in _overloads(name) for tag in each.tags}


def _of_schema(schema: Any) -> list[_Parameter]:
    return [
        _Parameter(
            _NAMES.get(each.name, each.name),
            each.default_value if each.has_default_value() else _REQUIRED,
            not each.kwarg_only,
            str(each.type),
        )
        for each in schema.arguments
    ]


def _signatures(name: str, func: Function) -> list[list[_Parameter]] | None:
    """None for a function that takes any arguments."""
    if isinstance(func, torch._ops.OpOverload):
        return [_of_schema(func._schema)]
    if name.startswith("__"):
        return None
    if not inspect.isfunction(func):
        schemas = [each._schema for each in _overloads(name)]
        return [_of_schema(x) for x in schemas if not any(y.is_out for y in x.arguments)] or None
    found = inspect.signature(func).parameters.values()
    if any(each.kind in (each.VAR_POSITIONAL, each.VAR_KEYWORD) for each in found):
        return None
    return [
        [_Parameter(_NAMES.get(x.name, x.name), x.default, x.kind != x.KEYWORD_ONLY) for x in found]
    ]


@functools.lru_cache(4096)
def _look_up(name: str, func: Function) -> tuple[Function | None, list[list[_Parameter]] | None]:
    owner = getattr(getattr(func, "__self__", func), "__objclass__", func)
    module = getattr(owner, "__module__", None) or ""
    if module not in _MODULES and not module.startswith("torch._C"):
        return None, None
    rule = RULES.get(name)
    if rule is None and not name.endswith("_"):
        tags = tags_of(name)
        if tags.isdisjoint({torch.Tag.nondeterministic_seeded, torch.Tag.data_dependent_output}):
            rule = next((RULES[each] for each in RULES if each in tags), None)
    return rule, rule and _signatures(name, func)


def run_by_family(name: str, func: Function, args: Any, kwargs: dict[str, Any]) -> Any:
    """Gives NotImplemented if no rule covers the call, or if no operand is sharded or partial."""
    rule, signatures = _look_up(name, func)
    if rule is None or kwargs.get("out") is not None:
        return NotImplemented
    tensors = [each for each in tree_leaves((args, kwargs)) if isinstance(each, Tensor)]
    if all(type(each) is not DistTensor or each._spec.replicated for each in tensors):
        return NotImplemented
    if any(each.layout != torch.strided for each in tensors if type(each) is not DistTensor):
        return NotImplemented
    named = {_NAMES.get(key, key): value for key, value in kwargs.items() if key != "out"}
    call = Call(name, func, args, named)
    if signatures is None:
        names = ["input", *map(str, range(1, len(args)))][: len(args)]
        signatures = [[_Parameter(each, None, each in names) for each in (*names, *named)]]
    return rule(call) if any(map(call.bind, signatures)) else NotImplemented
