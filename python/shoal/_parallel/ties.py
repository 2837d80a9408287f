"""How each of ATen's operators ties its results' dimensions to its operands'.

A rule takes a `Call` and returns the dimensions of each result. An operator with no rule needs its
operands whole, as it does on DistTensors.
"""

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from shoal._parallel import factors
from shoal._parallel.factors import SUM, Factor

Dims = list[Factor]


@dataclass
class Call:
    """`operands` and `dims` are those of the tensor arguments. The rule fills in the last three:
    the dimensions along which shards merge summaries, and those that must be gathered."""

    name: str
    arguments: dict[str, Any]
    operands: list[Tensor]
    dims: list[Dims]
    results: list[Tensor]
    flops: int = 0
    merged: Dims = field(default_factory=list)
    gathered: Dims = field(default_factory=list)


Rule = Callable[[Call], list[Dims]]
_RULES: dict[str, Rule] = {}
_COLOURS = 4
_PRODUCTS = {
    "mm": "mk,kn>mn",
    "bmm": "bmk,bkn>bmn",
    "mv": "mk,k>m",
    "dot": "k,k>",
    "addmm": "mk,kn>mn",
    "baddbmm": "bmk,bkn>bmn",
    "addmv": "mk,k>m",
}


def _rule(names: str) -> Callable[[Rule], Rule]:
    def register(rule: Rule) -> Rule:
        _RULES.update(dict.fromkeys(names.split(), rule))
        return rule

    return register


def fresh(tensor: Tensor) -> Dims:
    return [Factor(length) for length in tensor.shape]


def _tie(result: Dims, *operands: Sequence[Factor]) -> Dims:
    """Equates the dimensions of equal length, counting from the right as in broadcasting."""
    for dims in operands:
        for ours, theirs in zip(reversed(result), reversed(dims), strict=False):
            if ours.length == theirs.length:
                factors.equate(ours, theirs)
    return result


def _with(dims: Dims, dim: int, *replacement: Factor) -> Dims:
    dim %= len(dims)
    return [*dims[:dim], *replacement, *dims[dim + 1 :]]


@_rule("expand tril triu native_dropout")
def _pointwise(call: Call) -> list[Dims]:
    dims = _tie(fresh(call.results[0]), *call.dims)
    return [dims if each.ndim == len(dims) else fresh(each) for each in call.results]


@_rule("view _unsafe_view _reshape_alias squeeze unsqueeze")
def _reshape(call: Call) -> list[Dims]:
    if call.results[0].numel() != call.operands[0].numel():
        return _unknown(call)
    return [factors.reshaped(call.dims[0], call.results[0].shape)]


@_rule("view_as_complex")
def _as_complex(call: Call) -> list[Dims]:
    call.dims[0][-1].keep_whole()
    return [call.dims[0][:-1]]


@_rule("view_as_real")
def _as_real(call: Call) -> list[Dims]:
    return [[*call.dims[0], Factor(2, whole=True)]]


@_rule("t transpose permute")
def _permute(call: Call) -> list[Dims]:
    dims = list(call.dims[0])
    if call.name == "permute":
        return [[dims[each] for each in call.arguments["dims"]]]
    if dims:
        first, second = call.arguments.get("dim0", 0), call.arguments.get("dim1", -1)
        dims[first], dims[second] = dims[second], dims[first]
    return [dims]


@_rule("slice")
def _slice(call: Call) -> list[Dims]:
    dims, dim, step = call.dims[0], call.arguments.get("dim", 0), call.arguments.get("step", 1)
    start, _, _ = slice(call.arguments.get("start"), None).indices(dims[dim].length)
    length = call.results[0].shape[dim]
    return [_with(dims, dim, factors.sliced(dims[dim], start, length, step))]


@_rule("split split_with_sizes unsafe_split")
def _split(call: Call) -> list[Dims]:
    dims, dim, found = call.dims[0], call.arguments.get("dim", 0), []
    if len(call.results) > factors.MOST_SEGMENTS:
        dims[dim].keep_whole()
        return [_with(dims, dim, Factor(each.shape[dim], whole=True)) for each in call.results]
    rest = dims[dim]
    for each in call.results:
        part, rest = factors.cut(rest, each.shape[dim])
        found.append(_with(dims, dim, part))
    return found


@_rule("select unbind")
def _select(call: Call) -> list[Dims]:
    dim = call.arguments.get("dim", 0)
    call.dims[0][dim].keep_whole()
    return [_with(call.dims[0], dim)] * len(call.results)


@_rule("cat")
def _cat(call: Call) -> list[Dims]:
    dim = call.arguments.get("dim", 0)
    parts = [dims for dims, x in zip(call.dims, call.operands, strict=True) if x.numel()]
    others = _tie(fresh(call.results[0]), *(_with(each, dim, Factor(1)) for each in parts))
    return [_with(others, dim, factors.joined(SUM, [each[dim] for each in parts]))]


@_rule("stack")
def _stack(call: Call) -> list[Dims]:
    dims = _tie(fresh(call.operands[0]), *call.dims)
    dims.insert(call.arguments.get("dim", 0) % (len(dims) + 1), Factor(len(call.dims), whole=True))
    return [dims]


@_rule(" ".join(_PRODUCTS))
def _product(call: Call) -> list[Dims]:
    operands, _, result = _PRODUCTS[call.name].partition(">")
    named: dict[str, Factor] = {}
    for letters, dims in zip(operands.split(","), call.dims[-2:], strict=True):
        for letter, dim in zip(letters, dims, strict=True):
            factors.equate(named.setdefault(letter, dim), dim)
    call.flops = 2 * math.prod(each.length for each in named.values())
    return [_tie([named[letter] for letter in result], *call.dims[:-2])]


@_rule("_scaled_dot_product_flash_attention_for_cpu")
def _attention(call: Call) -> list[Dims]:
    query, key, value, *mask = call.dims
    _tie(key[:3], value[:3])
    factors.equate(factors.divide(query[1], key[1].length)[0], key[1])
    _tie([*query[:3], key[2]], *mask)
    for each in (query[3], key[3], value[3], key[2]):
        each.keep_whole()
    call.flops = 4 * call.results[0].numel() * key[2].length
    return [[*query[:3], value[3]]]


@_rule("embedding")
def _embedding(call: Call) -> list[Dims]:
    table, index = call.dims
    return [[*index, table[1]]]


@_rule("_softmax _log_softmax _safe_softmax cumsum")
def _softmax(call: Call) -> list[Dims]:
    call.merged = [call.dims[0][call.arguments["dim"]]] if call.dims[0] else []
    return [call.dims[0]]


@_rule("native_layer_norm _fused_rms_norm")
def _normalization(call: Call) -> list[Dims]:
    call.merged = call.dims[0][-len(call.arguments["normalized_shape"]) :]
    return [_tie(*call.dims)]


@_rule("nll_loss_forward")
def _loss(call: Call) -> list[Dims]:
    return [fresh(each) for each in call.results]


@_rule("constant_pad_nd repeat")
def _resize(call: Call) -> list[Dims]:
    dims = _tie(fresh(call.results[0]), call.dims[0])
    pairs = zip(reversed(call.dims[0]), reversed(dims), strict=False)
    call.gathered = [old for old, new in pairs if old.length != new.length]
    return [dims]


@_rule("convolution")
def _convolution(call: Call) -> list[Dims]:
    image, weight, *bias = call.dims
    per_element = math.prod(call.operands[1].shape[1:])
    call.flops = 2 * call.results[0].numel() * per_element
    if call.arguments["transposed"] or call.arguments["groups"] != 1:
        return _unknown(call)
    factors.equate(image[1], weight[1])
    _tie([weight[0]], *bias)
    # An image's few colours are not worth a collective.
    for each in weight[1 if weight[1].length <= _COLOURS else 2 :]:
        each.keep_whole()
    call.gathered = image[2:]
    return [[image[0], weight[0], *fresh(call.results[0])[2:]]]


@_rule(
    "native_batch_norm _native_batch_norm_legit _native_batch_norm_legit_no_training avg_pool2d "
    "avg_pool3d max_pool2d_with_indices max_pool3d_with_indices _adaptive_avg_pool2d"
)
def _by_channel(call: Call) -> list[Dims]:
    (batch, channels, *rest), *per_channel = call.dims
    if call.results[0].shape[1] != channels.length:
        return _unknown(call)
    _tie([channels], *per_channel)
    call.gathered = rest
    return [[batch, channels, *fresh(call.results[0])[2:]]]


def _along(call: Call) -> list[Dims]:
    """A reduction, or any other operator that works along `dim` and leaves the rest alone."""
    dims, given = call.dims[0], call.arguments.get("dim")
    listed = [given] if isinstance(given, int) else given or range(len(dims))
    along = {each % len(dims) for each in listed}
    kept = [dim for index, dim in enumerate(dims) if index not in along]
    found = []
    for result in call.results:
        same_rank = result.ndim == len(dims)
        lengths = [x for i, x in enumerate(result.shape) if not (same_rank and i in along)]
        if lengths != [each.length for each in kept]:
            return _unknown(call)
        new = fresh(result)
        found.append(
            [(new if i in along else dims)[i] for i in range(len(dims))] if same_rank else kept
        )
        if result.numel() > math.prod(lengths):
            call.gathered += [dims[each] for each in sorted(along)]
    call.gathered += itertools.chain(*call.dims[1:])
    return found


def _unknown(call: Call) -> list[Dims]:
    call.gathered = [*itertools.chain(*call.dims)]
    return [fresh(each) for each in call.results]


def _broadcasts(call: Call) -> bool:
    shapes = (reversed(each.shape) for each in call.operands)
    lengths = [max(each) for each in itertools.zip_longest(*shapes, fillvalue=1)]
    return lengths[::-1] == list(call.results[0].shape)


def result_dims(call: Call, takes_dim: bool) -> list[Dims]:
    """The dimensions of the results, or of the first ones if the others are only statistics."""
    if call.name in _RULES:
        return _RULES[call.name](call)
    if call.dims[0] and (takes_dim or not call.results[0].ndim):
        return _along(call)
    return _pointwise(call) if _broadcasts(call) else _unknown(call)
