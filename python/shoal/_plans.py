"""Inference, policies and the registry of rules. Nothing here communicates, or needs PyTorch."""

import contextlib
import numbers
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextvars import ContextVar
from typing import Any

from shoal import _core
from shoal._layouts import Layout, LayoutError, Mesh, from_core, integers, tensor_spec

POLICIES = ("strict", "merge", "auto")
current_policy = ContextVar("shoal.policy", default="auto")

user_rules: set[str] = set()
on_new_rule: list[Callable[[], None]] = []

Operator = str | Callable[..., Any]


@contextlib.contextmanager
def policy(name: str) -> Iterator[None]:
    """Within this block and thread, what an operator may do about its inputs' layouts.

    "strict" never communicates, "merge" exchanges only summaries, and "auto" also moves tensors.
    """
    if name not in POLICIES:
        raise LayoutError(f"no policy is called {name!r}. Choose from {', '.join(POLICIES)}")
    token = current_policy.set(name)
    try:
        yield
    finally:
        current_policy.reset(token)


class Plan:
    """What a call gives, and what it costs. `str` explains it, and notebooks draw it."""

    __module__ = "shoal"

    inputs: tuple[Layout, ...]
    """The layouts to which the inputs are redistributed first."""
    outputs: tuple[Layout, ...]
    shapes: tuple[tuple[int, ...], ...]
    """The outputs' shapes."""
    collectives: tuple[str, ...]
    bytes_received: int
    """The most that any rank receives."""

    def __init__(self, core: _core.OperatorPlan, mesh: Mesh, given: list[_core.TensorSpec]) -> None:
        facts = core.facts()
        self._core, self._tensors = core, {"input": given, "output": facts["outputs"]}
        self.inputs = tuple(from_core(mesh, each.layout()) for each in facts["inputs"])
        self.outputs = tuple(from_core(mesh, each.layout()) for each in facts["outputs"])
        self.shapes = tuple(tuple(each.shape()) for each in facts["outputs"])
        self.collectives = tuple(facts["collectives"])
        self.bytes_received = facts["bytes_received"]

    def __repr__(self) -> str:
        return str(self._core)

    def _repr_svg_(self) -> str:
        titled = {
            f"{kind} {index}": tensor
            for kind, tensors in self._tensors.items()
            for index, tensor in enumerate(tensors)
        }
        return _core.draw_svg(list(titled.values()), list(titled))


def name_of(op: Operator) -> str:
    return op if isinstance(op, str) else op.__name__


def _type_name(dtype: object) -> str:
    """Takes a name, or a type of PyTorch's or NumPy's."""
    return str(getattr(dtype, "__name__", dtype)).removeprefix("torch.")


def _argument(name: str, value: Any) -> object:
    if value is None or isinstance(value, bool | str):
        return value
    if isinstance(value, Sequence):
        return integers(value, name)
    if isinstance(value, numbers.Real) and not isinstance(value, numbers.Integral):
        return float(value)
    if hasattr(value, "__index__"):
        return integers([value], name)[0]
    raise LayoutError(f"{name} must be a number, a string or a list of integers, not {value!r}")


def plan_call(
    op: str, tensors: list[_core.TensorSpec], arguments: Iterable[tuple[str, Any]], policy: str
) -> _core.OperatorPlan:
    return _core.OperatorPlan(op, tensors, [(n, _argument(n, v)) for n, v in arguments], policy)


def infer(
    op: Operator,
    inputs: Sequence[Sequence[Any]],
    *,
    policy: str | None = None,
    dtype: object = "float32",
    **arguments: Any,
) -> Plan:
    """The plan for a call, or a `LayoutError` that says why there is none.

    Each tensor input is `(shape, layout)`, or `(shape, layout, dtype)` if its type is not `dtype`.
    The other arguments go by torch's names. The policy is by default the current one.
    """
    tensors = []
    for each in inputs:
        if not isinstance(each, Sequence) or len(each) not in (2, 3):
            raise LayoutError(f"each input must be a pair of a shape and a layout, not {each!r}")
        tensors.append(tensor_spec(each[0], each[1], _type_name((*each, dtype)[2])))
    chosen = current_policy.get() if policy is None else policy
    core = plan_call(name_of(op), tensors, arguments.items(), chosen)
    return Plan(core, inputs[0][1].mesh, tensors)


def register_rule(op: Operator, text: str) -> None:
    """Adds or replaces the rule of the torch function with this name. Every rank must do the same.

    register_rule("bilinear", "... i, ... j, o i j -> ... o; i: sum; j: sum; linear: 0, 1, 2")
    """
    _core.register_rule(name_of(op), text)
    user_rules.add(name_of(op))
    for clear_cache in on_new_rule:
        clear_cache()
