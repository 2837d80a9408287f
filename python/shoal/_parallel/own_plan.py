"""Reads the plans that models of transformers carry: `tp_plan` and `ep_plan`."""

import fnmatch
from collections.abc import Iterator, Mapping
from typing import Any

from torch import nn

from shoal._parallel.splits import Split

Splits = dict[str, Split]  # By the name of the parameter.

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
    config = getattr(owner, "config", None)
    counts = (getattr(config, x, None) for x in ("num_key_value_heads", "num_attention_heads"))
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
    heads = _key_heads(model.get_submodule(".".join(path[:-1])))
    return Split(dim, (length,), heads if heads and length % heads == 0 else 0)


def _vocabulary(model: nn.Module) -> Iterator[nn.Module]:
    for module in model.modules():
        for getter in ("get_input_embeddings", "get_output_embeddings"):
            try:
                found: Any = getattr(module, getter)()
            except (AttributeError, NotImplementedError):
                continue
            if isinstance(found, nn.Embedding | nn.Linear):
                yield found


def _experts(model: nn.Module) -> Iterator[tuple[str, nn.Module, str]]:
    """The parameters that stack one tensor for each expert."""
    for name, style, module, leaf in _styles(model, "ep_plan"):
        if style == "grouped_gemm":
            yield name, module, leaf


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
        return Split(dim, (shape[dim] // 2,) * 2, shape[dim] // 2)
    return Split(dim, (shape[dim],), shape[dim] // 2)


def has_own_plan(model: nn.Module) -> bool:
    """Whether it covers more than the vocabulary."""
    return any(
        style != "embedding_rowwise" and module not in vocabulary
        for vocabulary in [list(_vocabulary(model))]
        for attribute in ("tp_plan", "ep_plan")
        for _, style, module, _ in _styles(model, attribute)
    )


def tensor_splits(model: nn.Module) -> Splits:
    """The model's `tp_plan`, with its experts' inner widths and its vocabulary."""
    found = {each[0]: _split(model, *each) for each in _styles(model, "tp_plan")}
    for name, module, leaf in _experts(model):
        found[name] = _inner_width(module, leaf)
    by_vocabulary = {id(x) for each in _vocabulary(model) for x in each.parameters(recurse=False)}
    for name, parameter in model.named_parameters(remove_duplicate=False):
        if id(parameter) in by_vocabulary and parameter.ndim:
            found[name] = Split(0, (len(parameter),))
    return {name: split for name, split in found.items() if split}


def expert_splits(model: nn.Module) -> Splits:
    return {name: Split(0, (len(getattr(x, leaf)),)) for name, x, leaf in _experts(model)}
