"""Runs a copy of a model on meta tensors, with no ranks, and notes what each module does."""

import bisect
import contextlib
import dataclasses
import random
import sys
import weakref
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only

from shoal._layouts import Layout, LayoutError, Mesh
from shoal._parallel.inputs import Inputs as Inputs
from shoal._parallel.inputs import describe_inputs, guessed_inputs
from shoal._parallel.meta_model import meta_copy as meta_copy
from shoal._parallel.meta_tensors import MetaOperands as MetaOperands
from shoal._parallel.meta_tensors import stand_in
from shoal._parallel.model_plan import ModelPlan
from shoal._parallel.sharding import apply_plan
from shoal._tensor import DistTensor, collectives, distribute

_FEW_RANKS = 8
_AUTOCAST = (
    (torch.autocast, "__init__"),
    (torch, "is_autocast_enabled"),
    (torch, "get_autocast_dtype"),
)


class Collective(NamedTuple):
    """`module` names the innermost module that caused it, and is empty for the model itself."""

    name: str
    ranks: tuple[int, ...]
    bytes_received: int
    backward: bool
    module: str = ""
    axes: tuple[str, ...] = ()


class _Saved:
    """Lives as long as the graph needs the tensor."""

    def __init__(self, tensor: Tensor, module: str) -> None:
        # A node's own result would otherwise keep the node alive.
        self.tensor = tensor if type(tensor) is DistTensor else tensor.detach()
        self.module = module


class Trace(collectives.DryRun):
    """What one rank does in a forward and a backward pass. The dicts go by modules' names."""

    model: nn.Module
    """The sharded copy."""

    def __init__(self, mesh: Mesh | None = None, position: int = 0) -> None:
        super().__init__(position)
        self.collectives: list[Collective] = []
        self.gathered: dict[str, list[str]] = {}
        """The operators that gathered their inputs for want of a rule."""
        self.outputs: dict[str, Layout | None] = {}
        """In the order of the calls. None stands for a plain tensor."""
        self.activations: dict[str, int] = {}
        """The bytes that a module was the first to save for the backward pass."""
        self._mesh, self._running, self._failed = mesh, [""], ""
        # Autograd numbers its nodes in order, so the number says which module made one.
        self._first_nodes, self._makers = [0], [""]
        self._saved: list[weakref.ref[_Saved]] = []

    def __call__(self, name: str, ranks: tuple[int, ...], size: int) -> None:
        backward = torch._C._current_graph_task_id() != -1
        axes = _axes_of(self._mesh, ranks) if self._mesh else ()
        self.collectives.append(Collective(name, ranks, size, backward, self._cause(), axes))

    def note_bucket(self, ranks: tuple[int, ...], size: int) -> None:
        """A bucket leaves when its last gradient arrives, but belongs to no one module."""
        self("all_reduce", ranks, size)
        self.collectives[-1] = self.collectives[-1]._replace(module="")

    def note_gathering(self, operator: str) -> None:
        if operator not in (found := self.gathered.setdefault(self._cause(), [])):
            found.append(operator)

    def _cause(self) -> str:
        node = torch._C._current_autograd_node()
        if node is None or len(self._running) > 1:
            return self._running[-1]
        return self._makers[bisect.bisect(self._first_nodes, node._sequence_nr()) - 1]

    def _note_change(self) -> None:
        self._first_nodes.append(torch.autograd._get_sequence_nr())
        self._makers.append(self._running[-1])

    def watch(self, name: str, module: nn.Module) -> None:
        def enter(*_: Any) -> None:
            self._running.append(name)
            self.outputs.setdefault(name, None)
            self._note_change()

        def leave(module: nn.Module, args: Any, output: Any) -> None:
            self._failed = "" if output is not None else self._failed or name
            first = next((x for x in _tensors_in(output) if x.ndim), None)
            self.outputs[name] = first.sharding if type(first) is DistTensor else None
            self._running.pop()
            self._note_change()

        module.register_forward_pre_hook(enter, prepend=True)
        module.register_forward_hook(leave, always_call=True)

    def _pack(self, tensor: Tensor) -> _Saved:
        saved = _Saved(tensor, self._running[-1])
        self._saved.append(weakref.ref(saved))
        return saved

    def _count_activations(self) -> None:
        held = [*self.model.parameters(), *self.model.buffers()]
        seen = {torch._C._storage_id(getattr(each, "_local", each)) for each in held}
        for saved in [alive for each in self._saved if (alive := each())]:
            local: Tensor = getattr(saved.tensor, "_local", saved.tensor)
            if (storage := torch._C._storage_id(local)) not in seen:
                seen.add(storage)
                before = self.activations.get(saved.module, 0)
                self.activations[saved.module] = before + local.untyped_storage().nbytes()

    def run(self, inputs: Inputs) -> None:
        for name, module in self.model.named_modules():
            self.watch(name, module)
        # A tensor that is passed twice, as ids and labels are, stays one.
        given = {id(x): _meta_input(x) for x in tree_leaves(inputs) if isinstance(x, Tensor)}
        args, kwargs = tree_map_only(Tensor, lambda x: given[id(x)], inputs)
        try:
            with MetaOperands():
                with torch.autograd.graph.saved_tensors_hooks(self._pack, lambda x: x.tensor):
                    output = self.model(*args, **kwargs)
                self._count_activations()
                if (result := _differentiated(output)) is not None:
                    _backward(getattr(result, "_local", result))
        except Exception as error:
            where = f" in {self._failed}" if self._failed else ""
            raise LayoutError(
                f"a dry run of the model on meta tensors failed{where}: {error}\nIts inputs were "
                f"{describe_inputs(inputs)}. If they do not suit it, pass an example as `inputs=`. "
                "A model whose shapes depend on its weights' values can have no dry run, and needs "
                "a plan that names its parameters"
            ) from error


def _axes_of(mesh: Mesh, ranks: tuple[int, ...]) -> tuple[str, ...]:
    return tuple(
        name
        for axis, name in enumerate(mesh.names)
        if len({*mesh._core.group(ranks[0], [axis])} & {*ranks}) > 1
    )


def _tensors_in(output: Any) -> list[Tensor]:
    if isinstance(output, Tensor):
        return [output]
    if dataclasses.is_dataclass(output) and not isinstance(output, Mapping):
        output = [getattr(output, each.name) for each in dataclasses.fields(output)]
    return [each for each in tree_leaves(output) if isinstance(each, Tensor)]


def _differentiated(output: Any) -> Tensor | None:
    """The loss, or else the first result that has a gradient."""
    results = [each for each in _tensors_in(output) if each.requires_grad]
    return next((each for each in results if not each.ndim), results[0] if results else None)


def _backward(local: Tensor) -> None:
    """`Tensor.backward` would leave `MetaOperands`, which a checkpoint needs to recompute."""
    torch.autograd.graph._engine_run_backward(
        (local,), (torch.ones_like(local),), False, False, (), True, True
    )


def _meta_input(given: Tensor) -> Tensor:
    found = stand_in(given, keep_values=True)
    if type(given) is DistTensor:
        found = distribute(found, given.sharding)
    return found.requires_grad_(given.requires_grad)


def _with_cpu_for_meta(function: Any) -> Any:
    def device(value: Any) -> Any:
        return "cpu" if isinstance(value, str) and value == "meta" else value

    return lambda *args, **named: function(
        *map(device, args), **{key: device(each) for key, each in named.items()}
    )


@contextlib.contextmanager
def _autocast_for_meta() -> Iterator[None]:
    """Models pass `x.device.type` to these, which refuse "meta" and which no mode intercepts."""
    with contextlib.ExitStack() as stack:
        for owner, name in _AUTOCAST:
            stack.callback(setattr, owner, name, function := getattr(owner, name))
            setattr(owner, name, _with_cpu_for_meta(function))
        yield


@contextlib.contextmanager
def _playing(trace: Trace) -> Iterator[None]:
    """The block draws the same random numbers on every rank, and leaves no mark on the generators.
    The caller's modes of autograd, autocast and default device do not reach it."""
    with contextlib.ExitStack() as stack:
        stack.callback(collectives.current_dry_run.reset, collectives.current_dry_run.set(trace))
        stack.callback(torch.set_rng_state, torch.get_rng_state())
        torch.default_generator.manual_seed(0)
        stack.callback(random.setstate, random.getstate())
        random.seed(0)
        if numpy := sys.modules.get("numpy"):
            stack.callback(numpy.random.set_state, numpy.random.get_state())
            numpy.random.seed(0)
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.enable_grad())
        stack.enter_context(torch.autocast("cpu", enabled=False))
        stack.enter_context(_autocast_for_meta())
        if torch.get_default_device().type != "cpu":
            stack.enter_context(torch.device("cpu"))
        yield


@contextlib.contextmanager
def recording() -> Iterator[list[Collective]]:
    """In this block DistTensors need no ranks, and their collectives are only listed."""
    with _playing(trace := Trace()):
        yield trace.collectives


def example_inputs(model: nn.Module, given: Any = None) -> Inputs:
    """`given` is a tensor, a tuple of arguments or a dict of keywords. Without it, this gives the
    first guess that the model accepts, or else the likeliest."""
    if isinstance(given, Mapping):
        return (), dict(given)
    if given is not None:
        return tuple(given) if isinstance(given, tuple | list) else (given,), {}
    guesses = guessed_inputs(model)
    return next((each for each in guesses if len(guesses) > 1 and _runs(model, each)), guesses[0])


def _runs(model: nn.Module, inputs: Inputs) -> bool:
    with recording(), torch.no_grad():
        duplicate = meta_copy(model)
        args, kwargs = tree_map_only(Tensor, _meta_input, inputs)
        with contextlib.suppress(Exception), MetaOperands():
            duplicate(*args, **kwargs)
            return True
    return False


def trace_of(model: nn.Module, plan: ModelPlan, inputs: Inputs, position: int = 0) -> Trace:
    """Plays the rank at this position in the mesh's list of ranks."""
    with _playing(trace := Trace(plan.mesh, position)):
        trace.model = meta_copy(model)
        apply_plan(trace.model, plan)
        for name, each in model.named_parameters():
            if type(each) is DistTensor and plan.layouts.get(name) == each.sharding:
                # One that the program sharded by hand leaves its products partial.
                trace.model.get_parameter(name)._reduces_products = each._reduces_products
        trace.run(inputs)
    return trace


def dry_run(model: nn.Module, plan: ModelPlan, inputs: Inputs) -> list[Collective]:
    """The collectives of the mesh's first rank in a forward and a backward pass."""
    return trace_of(model, plan, inputs).collectives


def distinct_traces(model: nn.Module, plan: ModelPlan, inputs: Inputs) -> list[Trace]:
    """Traces of the first rank, and of the others that may hold or receive more than it does."""
    traces, ranks = [trace_of(model, plan, inputs)], plan.mesh.ranks
    shapes = {name: each.shape for name, each in model.named_parameters(remove_duplicate=False)}
    sharded = {(shapes[name], layout) for name, layout in plan.layouts.items()}
    positions: dict[Any, int] = {}
    for position, rank in enumerate(ranks):
        positions.setdefault(tuple(x.local_shape(shape, rank) for shape, x in sharded), position)
    others = {*positions.values()}
    # Only in an all-to-all do the ranks of a group receive different amounts.
    if any(each.name == "all_to_all" for each in traces[0].collectives):
        others |= {*range(len(ranks))} if len(ranks) <= _FEW_RANKS else {len(ranks) - 1}
    return traces + [trace_of(model, plan, inputs, each) for each in sorted(others - {0})]
