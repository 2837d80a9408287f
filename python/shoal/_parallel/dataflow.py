"""Records the operators of one forward pass on meta tensors, and ties their dimensions."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from shoal._layouts import LayoutError
from shoal._parallel import ties
from shoal._parallel.dry_run import recording
from shoal._parallel.inputs import Inputs, describe_inputs
from shoal._parallel.meta_model import meta_copy
from shoal._parallel.meta_tensors import MetaOperands, stand_in
from shoal._parallel.ties import Dims


@dataclass(eq=False)
class Value:
    """A tensor that derives from a parameter. Others are the same on all ranks whatever the plan,
    and have no gradient. `base` is the value whose elements a view shows."""

    dims: Dims
    size: int
    base: "Value | None" = None
    parameter: str = ""

    @property
    def root(self) -> "Value":
        return self.base or self


class Step(NamedTuple):
    """A call of an operator. The fields are as in `ties.Call`."""

    name: str
    operands: list[Value]
    results: list[Value]
    flops: int
    merged: Dims
    gathered: Dims


class Dataflow(NamedTuple):
    steps: list[Step]
    parameters: dict[str, Value]  # Those that were used. A tied one has its first name.
    outputs: list[Value]


def _tensors(values: Any) -> list[Tensor]:
    nested = (x if isinstance(x, list | tuple) else (x,) for x in values)
    return [each for group in nested for each in group if isinstance(each, Tensor)]


class _Recorder(TorchDispatchMode):  # type: ignore[misc]
    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.steps: list[Step] = []
        # Holding the tensors keeps their ids from being reused.
        self.values = {
            id(x): (x, Value(ties.fresh(x), x.nbytes, parameter=name))
            for name, x in model.named_parameters()
        }

    def value_of(self, tensor: Tensor) -> Value | None:
        tensor, value = self.values.get(id(tensor), (tensor, None))
        # A method such as `unsqueeze_` or `resize_` may have changed the shape.
        return value if value and tensor.shape == tuple(x.length for x in value.dims) else None

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        returned = func(*args, **kwargs)
        operands, results = _tensors([*args, *kwargs.values()]), _tensors([returned])
        values = [self.value_of(each) for each in operands]
        if not any(values) or not results or not results[0].numel():
            return returned
        name = func._schema.name.partition("::")[2].removesuffix("_")
        if name.startswith("new_"):
            return returned
        names = [each.name for each in func._schema.arguments]
        dims = [x.dims if x else ties.fresh(t) for x, t in zip(values, operands, strict=True)]
        call = ties.Call(
            name, dict(zip(names, args, strict=False)) | kwargs, operands, dims, results
        )
        is_view = values[0] and (func.is_view or name == "_unsafe_view")
        base = values[0].root if values[0] and is_view else None
        found = ties.result_dims(call, takes_dim="dim" in names or "dims" in names)
        made = [Value(each, x.nbytes, base) for each, x in zip(found, results, strict=False)]
        self.values |= {id(x): (x, value) for x, value in zip(results, made, strict=False)}
        known = [each for each in values if each]
        self.steps.append(Step(name, known, made, call.flops, call.merged, call.gathered))
        return returned


def _prepared_copy(model: nn.Module, opaque: Collection[str]) -> nn.Module:
    duplicate = meta_copy(model)
    for name, module in duplicate.named_modules():
        # In training a model may skip layers at random, and the user's hooks expect real tensors.
        module.training = False
        module._forward_hooks.clear()
        module._forward_pre_hooks.clear()
        if name in opaque:
            module.forward = lambda *args, **named: [*args, *named.values()][0].clone()
    return duplicate


def trace_dataflow(model: nn.Module, inputs: Inputs, opaque: Collection[str] = ()) -> Dataflow:
    """The modules named in `opaque` are not run. Each must give a result like its first input."""
    with recording():
        duplicate = _prepared_copy(model, opaque)
        args, kwargs = tree_map_only(Tensor, lambda x: stand_in(x, keep_values=True), inputs)
        try:
            with MetaOperands(), _Recorder(duplicate) as recorder:
                output = duplicate(*args, **kwargs)
        except Exception as error:
            raise LayoutError(
                f"Shoal cannot search for a plan, since the model failed on meta tensors: {error}\n"
                f"Its inputs were {describe_inputs(inputs)}. If they do not suit it, pass an "
                "example as `inputs=`. If it branches on its weights' values, pass a `plan=` that "
                "maps its parameters' names to layouts"
            ) from error
    used = (x for step in recorder.steps for x in step.operands if x.parameter)
    outputs = (recorder.value_of(x) for x in tree_leaves(output) if isinstance(x, Tensor))
    return Dataflow(recorder.steps, {x.parameter: x for x in used}, [x for x in outputs if x])
