"""Chooses which of a model's dimensions to shard along a tensor axis.

Each option is a factor that the dataflow has tied together, such as one layer's heads. Two options
conflict if they meet in an operator, since an axis can shard only one of its dimensions. Otherwise
their costs add up, and the search is for the best set of options with no conflict.
"""

import math
import statistics
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from shoal._parallel import factors
from shoal._parallel.dataflow import Dataflow, Step, Value
from shoal._parallel.factors import Factor
from shoal._parallel.splits import Split, Splits

_PASSES = 3  # A product's backward pass has two products of its size.
_SUMMARY_BYTES = 16
_BEAM = 64
_FEW_ROWS = 4
# The shares of the computation that are worth communicating all the products' operands, and
# making one collective for each product.
_WORTH_OF_BYTES, _WORTH_OF_COLLECTIVES = 0.5, 0.05
_REQUIRED, _BARELY = 1e3, 1e-9


class Cost(NamedTuple):
    """Of a forward and a backward pass on the busiest rank, or the price of a unit of each."""

    flops: float = 0
    bytes: float = 0
    collectives: float = 0

    def at(self, prices: "Cost") -> float:
        return math.fsum(x * y for x, y in zip(self, prices, strict=True))


def total(costs: Iterable[Cost]) -> Cost:
    return Cost(*map(math.fsum, zip(*costs, strict=True)))


@dataclass(eq=False)
class _Option:
    """`changes` are what sharding the factor adds to the cost. It conflicts with its `peers`."""

    factor: Factor
    splits: Splits = field(default_factory=dict)
    steps: list[Step] = field(default_factory=list)
    changes: list[Cost] = field(default_factory=list)
    peers: set[Factor] = field(default_factory=set)
    summed: set[Value] = field(default_factory=set)


def _leaves(dims: Iterable[Factor]) -> list[Factor]:
    return [leaf for dim in dims for leaf in dim.leaves()]


def _activations(step: Step) -> list[int]:
    """The bytes of the other operands and results, if the step multiplies by a parameter."""
    if not step.flops or not any(each.root.parameter for each in step.operands):
        return []
    return [x.size for x in (*step.operands, *step.results) if not x.root.parameter]


def _prices(steps: Sequence[Step]) -> Cost:
    """In shares of these steps' computation, so that a tiny model is sharded as a large one is."""
    products = [sizes for step in steps if (sizes := _activations(step))]
    return Cost(
        1 / max(_PASSES * sum(step.flops for step in steps), 1),
        _WORTH_OF_BYTES / max(sum(map(sum, products)), 1),
        _WORTH_OF_COLLECTIVES / max(len(products), 1),
    )


class TensorAxis:
    """The options for an axis of `size` ranks."""

    def __init__(self, flow: Dataflow, size: int) -> None:
        self._flow, self._size = flow, max(size, 2)
        values = [*flow.parameters.values(), *(x for step in flow.steps for x in step.results)]
        self._leaves = {each: _leaves(each.dims) for each in values}
        self._options = self._find_options()
        for step in flow.steps:
            self._add_step(step)
        for leaf in {leaf for each in flow.outputs for leaf in self._leaves[each]}:
            if leaf in self._options:
                self._options[leaf].changes.append(Cost(collectives=1))
        self.flops = _PASSES * sum(step.flops for step in flow.steps)
        self._prices = _prices(flow.steps)
        narrowest = [min(sizes) for step in flow.steps if (sizes := _activations(step))]
        self._usual_size = statistics.median_low(narrowest or [0])

    def _find_options(self) -> dict[Factor, _Option]:
        # A factor that repeats in a tensor cannot be sharded, nor can what attention contracts.
        excluded = {
            leaf
            for value in self._leaves
            for index, dim in enumerate(value.dims)
            for leaf in set(dim.leaves()).intersection(_leaves(value.dims[:index]))
        }
        for step in self._flow.steps:
            if step.name in ("bmm", "baddbmm") and not any(x.root.parameter for x in step.operands):
                kept = self._leaves[step.results[0]]
                excluded.update(x for x in self._leaves[step.operands[-1]] if x not in kept)
        options: dict[Factor, _Option] = {}
        for name, value in self._flow.parameters.items():
            for index, dim in enumerate(value.dims):
                for leaf in dim.leaves():
                    if leaf.whole or not self._is_outermost(dim, leaf):
                        excluded.add(leaf)
                        continue
                    lengths, units = zip(*factors.segments(dim, leaf), strict=True)
                    option = options.setdefault(leaf, _Option(leaf))
                    option.splits[name] = Split(index, lengths, units)
        return {leaf: option for leaf, option in options.items() if leaf not in excluded}

    def _is_outermost(self, dim: Factor, leaf: Factor) -> bool:
        """Whether the factors outside this one are no use, as the 3 of a fused QKV is not, or two
        key/value heads on four ranks."""
        majors = factors.majors(dim, leaf)
        if math.prod(each.length for each in majors) > factors.MOST_SEGMENTS:
            return False
        return all(x.whole or 2 * x.length <= self._size for x in _leaves(majors))

    def _add_step(self, step: Step) -> None:
        values = *step.operands, *step.results
        present = {leaf for each in values for leaf in self._leaves[each]}
        for leaf in present.intersection(self._options):
            option = self._options[leaf]
            option.steps.append(step)
            option.peers |= present - {leaf}
            option.changes += self._changes(step, option)

    def _changes(self, step: Step, option: _Option) -> list[Cost]:
        leaf, others = option.factor, (self._size - 1) / self._size
        holders = [each for each in step.operands if leaf in self._leaves[each]]
        lacking = [each for each in step.results if leaf not in self._leaves[each]]
        if leaf in _leaves(step.gathered):
            return [Cost(0, each.size * others, 1) for each in holders]
        share = math.ceil(leaf.length / self._size) / leaf.length
        changes = [Cost(flops=-_PASSES * step.flops * (1 - share))]
        if leaf in _leaves(step.merged):
            rows = math.prod(x.length for x in step.results[0].dims) / leaf.length
            changes.append(Cost(0, rows * _SUMMARY_BYTES * (self._size - 1), 1))
        # A result that lacks the factor is a partial sum, and so is such an operand's gradient.
        summed = lacking
        if len(lacking) < len(step.results):
            replicas = (x.root for x in step.operands if x not in holders)
            summed = lacking + [x for x in dict.fromkeys(replicas) if x not in option.summed]
            option.summed.update(summed)
        return changes + [Cost(0, 2 * each.size * others, 1) for each in summed]

    def _own_gain(self, option: _Option) -> float:
        """Judges an option by its own steps, which a large head or MLP may dwarf. It is 0 for a
        layer that sees few rows, as a classifier's does."""
        narrowest = [min(sizes) for step in option.steps if (sizes := _activations(step))]
        if _FEW_ROWS * max(narrowest, default=0) <= self._usual_size:
            return 0
        return -total(option.changes).at(_prices(option.steps))

    def vocabulary(self) -> Splits:
        """The rows of the table in which the most is looked up, and of a head of the same shape."""
        lookups = [step for step in self._flow.steps if step.name == "embedding"]
        if not lookups:
            return {}
        table = max(lookups, key=lambda step: step.results[0].size).operands[0].root
        last = next((step.operands for step in reversed(self._flow.steps) if step.flops), [])
        shape = [each.length for each in table.dims]
        return {
            each.parameter: Split(0, (shape[0],))
            for each in (table, *(x.root for x in last))
            if each.parameter and [x.length for x in each.dims] == shape
        }

    def choose(self, wanted: Splits, required: Splits, only: bool) -> tuple[Splits, Cost]:
        """Shards the dimensions in `required`, and those in `wanted` where nothing conflicts. With
        `only`, it shards no others that these do not tie in. Returns the cost too."""
        gains: dict[_Option, float] = {}
        for option in self._options.values():
            gain = max(-total(option.changes).at(self._prices), _BARELY * self._own_gain(option))
            if _overlap(option.splits, required):
                gains[option] = gain + _REQUIRED
            elif _overlap(option.splits, wanted):
                gains[option] = max(gain, 0) + _BARELY
            elif not only:
                gains[option] = gain
        chosen = _best_without_conflict({x: gain for x, gain in gains.items() if gain > 0})
        splits = {name: split for option in chosen for name, split in option.splits.items()}
        taken = {peer for option in chosen for peer in option.peers}
        # What no option covers keeps the split that was asked for, unless that would conflict.
        for name, split in (wanted | required).items():
            value = self._flow.parameters.get(name)
            if name not in splits and not (value and taken & {*value.dims[split.dim].leaves()}):
                splits[name] = split
        return splits, total([Cost(self.flops), *(x for each in chosen for x in each.changes)])


def _overlap(first: Splits, second: Splits) -> bool:
    return any(name in second and second[name].dim == x.dim for name, x in first.items())


def _best_without_conflict(gains: Mapping[_Option, float]) -> list[_Option]:
    """Decides in the model's order. All that the past means for the future is which options it
    rules out, so there are few states for a model whose layers follow each other."""
    bits = {option.factor: 1 << index for index, option in enumerate(gains)}
    states: dict[int, tuple[float, tuple[_Option, ...]]] = {0: (0.0, ())}
    for index, (option, gain) in enumerate(gains.items()):
        conflicts = sum(bits.get(peer, 0) for peer in option.peers) >> index
        following = []
        for excluded, (so_far, chosen) in states.items():
            if not excluded & 1:
                following.append(((excluded | conflicts) >> 1, so_far + gain, (*chosen, option)))
            following.append((excluded >> 1, so_far, chosen))
        states = {}
        for excluded, so_far, chosen in sorted(following, key=lambda each: -each[1]):
            if len(states) < _BEAM:
                states.setdefault(excluded, (so_far, chosen))
    return list(states[0][1])
