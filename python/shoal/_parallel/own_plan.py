"""Reads the plans that models of transformers carry: `tp_plan` and `ep_plan`."""

import fnmatch
from collections.abc import Iterator, Mapping
from typing import Any

from torch import nn

from shoal._parallel.local_experts import is_experts
from shoal._parallel.splits import Split, Splits

_BY_OUTPUT = "colwise", "unit_colwise", "packed_colwise"
_BY_INPUT = "rowwise", "unit_rowwise", "packed_rowwise"
_FUSED_GATES = "gate_up_proj", "gate_up_proj_bias"


def _styles(model: nn.Module, attribute: str) -> Iterator[tuple[str, str, nn.Module, str]]:
    """The name, style, module and attribute of each parameter that a plan covers. The plan may
    be a submodule's, as when a model is wrapped."""
    patterns: dict[str, str] = {}
    for prefix, module in model.named_modules():
        if isinstance(plan := getattr(module, attribute, None), Mapping):
            inside = prefix + "." if prefix else ""
            if not any(pattern.startswith(inside) for pattern in patterns):
                patterns |= {inside + key: style for key, style in plan.items()}
    for path, module in model.named_modules(remove_duplicate=False):
        for leaf, _ in module.named_parameters(recurse=False):
            name = f"{path}.{leaf}" if path else leaf
            matches = (
                style
                for subject in (name, path)
                for pattern, style in patterns.items()
                if pattern.count(".") == subject.count(".")
                and fnmatch.fnmatchcase(subject, pattern)
            )
            if isinstance(style := next(matches, None), str):
                yield name, style, module, leaf


def _output_dim(module: nn.Module, ndim: int) -> int:
    transposed = type(module).__name__ == "Conv1D" or getattr(module, "is_transposed", False)
    return max(ndim - (1 if transposed or isinstance(module, nn.Embedding) else 2), 0)


def _key_heads(owner: nn.Module) -> int:
    """The number of key/value heads if the module is an attention layer, and otherwise 0."""
    if "attention" not in type(owner).__name__.lower():
        return 0
    keys, width = getattr(owner, "k_proj", None), getattr(owner, "head_dim", None)
    if isinstance(keys, nn.Linear) and isinstance(width, int):
        return int(keys.out_features // width)
    # A config raises if asked for a setting that varies by layer.
    settings = getattr(getattr(owner, "config", None), "__dict__", {}) | vars(owner)
    counts = map(settings.get, ("num_key_value_heads", "num_attention_heads", "num_heads"))
    return next((each for each in counts if isinstance(each, int)), 0)


def _split(model: nn.Module, name: str, style: str, module: nn.Module, leaf: str) -> Split | None:
    shape = getattr(module, leaf).shape
    kind = style.removesuffix("_gather_output").removesuffix("_split_input").removesuffix("_rep")
    if not shape:
        return None
    if kind in _BY_OUTPUT or kind == "embedding_colwise":
        dim = _output_dim(module, len(shape))
    elif (kind in _BY_INPUT or kind == "embedding_rowwise") and len(shape) > 1:
        dim = 2 * len(shape) - 3 - _output_dim(module, len(shape))
    else:
        return None
    length, path = shape[dim], name.split(".")
    if leaf in ("weight", "bias"):
        path.pop()
    if kind.startswith("packed") or (path[-1] in _FUSED_GATES and length % 2 == 0):
        return Split(dim, (length // 2,) * 2)
    heads = _key_heads(owner := model.get_submodule(".".join(path[:-1])))
    if path[-1] == "qkv_proj" and heads > 1 and isinstance(getattr(owner, "head_dim", None), int):
        keys = heads * owner.head_dim
        if length > 2 * keys and length % heads == 0:
            return Split(dim, (length - 2 * keys, keys, keys), (heads,) * 3)
    if heads == 1:
        # All ranks need a lone key/value head, and the queries' heads can then part.
        if path[-1] in ("k_proj", "v_proj"):
            return None
        heads = length // getattr(owner, "head_dim", length)
    return Split(dim, (length,), (heads,) if heads and length % heads == 0 else ())


def _vocabulary(model: nn.Module) -> Iterator[nn.Module]:
    for module in model.modules():
        for getter in ("get_input_embeddings", "get_output_embeddings"):
            try:
                found: Any = getattr(module, getter)()
            except (AttributeError, NotImplementedError):
                continue
            if isinstance(found, nn.Embedding | nn.Linear):
                yield found


def _stacked(model: nn.Module) -> dict[str, tuple[nn.Module, str]]:
    """The module and attribute of each parameter that stacks one tensor for each expert."""
    styles = _styles(model, "ep_plan")
    found = {name: (x, leaf) for name, style, x, leaf in styles if style == "grouped_gemm"}
    for path, module in model.named_modules():
        if is_experts(module):
            for name, _ in module.named_parameters(prefix=path):
                found[name] = module, name.rpartition(".")[2]
    return found


def _inner_width(module: nn.Module, leaf: str) -> Split | None:
    shape = getattr(module, leaf).shape
    outputs = _output_dim(module, 3)
    if leaf == "down_proj" and len(shape) == 3:
        return Split(3 - outputs, (shape[3 - outputs],))
    if "up_proj" not in leaf:
        return None
    dim = outputs if len(shape) == 3 else 1
    if leaf not in _FUSED_GATES:
        return Split(dim, (shape[dim],))
    if getattr(module, "is_concatenated", True):
        return Split(dim, (shape[dim] // 2,) * 2)
    return Split(dim, (shape[dim],), (shape[dim] // 2,))


def _by_first_name(model: nn.Module, found: Mapping[str, Split | None]) -> Splits:
    first = {id(parameter): name for name, parameter in model.named_parameters()}
    named = model.named_parameters(remove_duplicate=False)
    return {first[id(x)]: split for name, x in named if (split := found.get(name))}


def has_own_plan(model: nn.Module) -> bool:
    """Whether its `tp_plan` covers more than the vocabulary and the experts."""
    return bool(layer_splits(model).keys() - usual_splits(model).keys())


def layer_splits(model: nn.Module) -> Splits:
    """What the model's `tp_plan` says."""
    return _by_first_name(model, {x[0]: _split(model, *x) for x in _styles(model, "tp_plan")})


def usual_splits(model: nn.Module) -> Splits:
    """The experts' inner widths and the vocabulary, which every tensor axis shards."""
    found = {name: _inner_width(*each) for name, each in _stacked(model).items()}
    by_vocabulary = {id(x) for each in _vocabulary(model) for x in each.parameters(recurse=False)}
    for name, parameter in model.named_parameters():
        if id(parameter) in by_vocabulary and parameter.ndim:
            found[name] = Split(0, (len(parameter),))
    return _by_first_name(model, found)


def expert_splits(model: nn.Module) -> Splits:
    lengths = {name: len(getattr(*each)) for name, each in _stacked(model).items()}
    return _by_first_name(model, {name: Split(0, (each,)) for name, each in lengths.items()})


def experts(model: nn.Module) -> set[str]:
    """The names of the modules that hold stacked experts."""
    return {name.rpartition(".")[0] for name in _stacked(model) if name.endswith("down_proj")}
