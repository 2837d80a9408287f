"""`explain`: what a plan gives and costs, layer by layer."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from torch import nn

from shoal._layouts import Layout, LayoutError, Mesh
from shoal._parallel import data_parallel, picture, table
from shoal._parallel.calls import is_installed
from shoal._parallel.choice import choose_plan
from shoal._parallel.dry_run import Collective, Trace, distinct_traces, example_inputs
from shoal._parallel.inputs import describe_inputs
from shoal._parallel.memory import Memory, added, memory_by_module
from shoal._parallel.meta_model import meta_copy, skips_hooks
from shoal._parallel.model_plan import ModelPlan, from_mapping
from shoal._parallel.outline import ModuleFacts, Outline, Row, counted, rows_of, size_text
from shoal._tensor import DistTensor


class Traffic(NamedTuple):
    collectives: tuple[str, ...]
    bytes_received: int


class Layer(NamedTuple):
    """A module with all that is in it. Each figure is that of the rank for which it is highest."""

    collectives: tuple[str, ...]
    bytes_received: int
    forward: Traffic
    backward: Traffic
    memory: Memory
    output: Layout | None
    """The layout of its first result, or None for a plain tensor."""
    gathered: tuple[str, ...]
    """The operators that gather their inputs for want of a rule."""


class Explanation:
    """A forward and a backward pass of a sharded model. `str` gives a table, and notebooks draw it.

    `layers` has each module by its name. The attributes of the same names here are the totals.
    `plan` has the sharded parameters' layouts, and `parallelize` takes it.
    """

    def __init__(self, plan: ModelPlan, traces: list[Trace], inputs: str, notes: list[str]) -> None:
        ranks = [_RankFacts(each) for each in traces]
        modules = dict(traces[0].model.named_modules())
        self.plan, self.inputs = _as_mapping(traces[0].model, plan), inputs
        self.layers = {name: _layer(name, ranks) for name in modules}
        whole = self.layers[""]
        self.collectives, self.bytes_received = whole.collectives, whole.bytes_received
        self.forward, self.backward = whole.forward, whole.backward
        self.memory, self.gathered = whole.memory, whole.gathered
        own = {name: _own_facts(name, module, ranks) for name, module in modules.items()}
        axes = ", ".join(map("{}={}".format, plan.mesh.names, plan.mesh.shape))
        batch = f", the batch split along {', '.join(plan.data_axes)}" if plan.data_axes else ""
        heading = [f"{type(modules['']).__name__} on the mesh {axes}{batch}", *notes]
        rows = rows_of(own, [*traces[0].outputs])
        self._outline = Outline(heading, rows, self._totals(traces, rows))

    def _totals(self, traces: list[Trace], rows: list[Row]) -> list[str]:
        lines = [
            f"{title}: {counted(len(x.collectives), 'collective')}, "
            f"{size_text(x.bytes_received)} received"
            for title, x in (("Forward", self.forward), ("Backward", self.backward))
        ]
        names = "parameters", "gradients", "Adam's state", "activations"
        parts = ", ".join(map("{} {}".format, names, map(size_text, self.memory)))
        lines.append(f"Memory: {size_text(self.memory.total)} ({parts})")
        if self.gathered:
            lines.append(f"No rule covers {', '.join(self.gathered)}, whose inputs are gathered.")
        if "dispatch" in self.collectives:
            lines.append("Every expert is taken to be chosen equally often.")
        if any(each.assumed_values for each in traces):
            lines.append("The model reads its activations' values, so a real run may differ.")
        folded = " Indented rows are for one layer of their block." * any(x.layers for x in rows)
        return [*lines, f"The figures are those of the busiest rank.{folded}"]

    def __repr__(self) -> str:
        return table.draw(self._outline)

    def _repr_svg_(self) -> str:
        return picture.draw(self._outline)


def _as_mapping(model: nn.Module, plan: ModelPlan) -> dict[str, Layout]:
    """A bias that a mapping leaves out follows its weight, so a whole one must be named."""
    implied = from_mapping(model, plan.mesh, plan.layouts).layouts
    whole = {name: plan.mesh.layout(None) for name in implied if name not in plan.layouts}
    return plan.layouts | whole


def _present_plan(model: nn.Module, mesh: Mesh) -> ModelPlan | None:
    """That of a model which is sharded on this mesh already."""
    named = model.named_parameters(remove_duplicate=False)
    layouts = {name: each.sharding for name, each in named if type(each) is DistTensor}
    meshes = {each.mesh for each in layouts.values()}
    meshes |= {each._shoal_history.mesh for each in model.modules() if is_installed(each)}
    if meshes != {mesh}:
        return None
    splitter = data_parallel.splitter_of(model)
    return ModelPlan(mesh, layouts, splitter.axes if splitter else ())


def _enclosing(name: str) -> list[str]:
    """The names of a module and of those around it."""
    parts = name.split(".") if name else []
    return [".".join(parts[:count]) for count in range(len(parts) + 1)]


class _RankFacts:
    """Sorts a trace by module. `within` includes a module's children, and `own` does not."""

    def __init__(self, trace: Trace) -> None:
        self.trace, self.own_memory = trace, memory_by_module(trace)
        self.own_calls: dict[str, list[Collective]] = defaultdict(list)
        self.calls_within: dict[str, list[Collective]] = defaultdict(list)
        self.memory_within: dict[str, list[Memory]] = defaultdict(list)
        self.gathered_within: dict[str, list[str]] = defaultdict(list)
        for call in trace.collectives:
            self.own_calls[call.module].append(call)
            for outer in _enclosing(call.module):
                self.calls_within[outer].append(call)
        for name, memory in self.own_memory.items():
            for outer in _enclosing(name):
                self.memory_within[outer].append(memory)
                self.gathered_within[outer] += trace.gathered.get(name, [])


def _received(calls: Iterable[Collective]) -> int:
    return sum(each.bytes_received for each in calls)


def _traffic(by_rank: Iterable[Sequence[Collective]]) -> Traffic:
    calls = max(by_rank, key=_received)
    return Traffic(tuple(each.name for each in calls), _received(calls))


def _layer(name: str, ranks: list[_RankFacts]) -> Layer:
    by_rank = [each.calls_within[name] for each in ranks]
    return Layer(
        *_traffic(by_rank),
        forward=_traffic([x for x in calls if not x.backward] for calls in by_rank),
        backward=_traffic([x for x in calls if x.backward] for calls in by_rank),
        memory=max((added(each.memory_within[name]) for each in ranks), key=sum),
        output=ranks[0].trace.outputs.get(name),
        gathered=tuple(dict.fromkeys(ranks[0].gathered_within[name])),
    )


def _own_facts(name: str, module: nn.Module, ranks: list[_RankFacts]) -> ModuleFacts:
    trace = ranks[0].trace
    return ModuleFacts(
        parameters=tuple(
            (key, each.sharding if type(each) is DistTensor else None)
            for key, each in module.named_parameters(recurse=False)
        ),
        output=trace.outputs.get(name),
        calls=tuple(max((each.own_calls[name] for each in ranks), key=_received)),
        gathered=tuple(trace.gathered.get(name, ())),
        memory=max((each.own_memory[name] for each in ranks), key=sum),
    )


def explain(
    model: nn.Module,
    mesh: Mesh,
    plan: Mapping[str, Layout | str] | str | None = None,
    *,
    inputs: Any = None,
    memory_limit: int | None = None,
) -> Explanation:
    """What `parallelize` with these arguments would do: each layer's layouts, collectives, bytes
    and memory. It needs no ranks, sends nothing, and leaves the model as it is.

    `inputs` is a tensor, a tuple of arguments or a dict of keywords. Without it, they are guessed.
    For a model that is parallelized on `mesh` already, the default plan is the one that it has.
    """
    if not isinstance(model, nn.Module):
        raise LayoutError(f"a model must be a torch.nn.Module, not a {type(model).__name__}")
    if not isinstance(mesh, Mesh):
        raise LayoutError(f"a mesh must be a shoal.Mesh, not {mesh!r}")
    chosen = _present_plan(model, mesh) if plan is None else None
    chosen = chosen or choose_plan(meta_copy(model), mesh, plan, inputs, memory_limit)
    example = example_inputs(model, inputs)
    described = describe_inputs(example)
    notes = [f"{'Assumed inputs' if inputs is None else 'Inputs'}: {described}"]
    if skips_hooks(model):
        notes.append("The functions that are registered as hooks were not run.")
    return Explanation(chosen, distinct_traces(model, chosen, example), described, notes)
