"""What loading needs to know of transformers: where a model's files are, how their keys and tensors
become the model's, and how to compute the buffers that are in no file."""

import copy
import sys
import warnings
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from shoal._layouts import LayoutError
from shoal._parallel.stored import INDEX, SINGLE, Stored

# These conversions only join, split or transpose, which `Stored` does without reading.
_LAZY_OPERATIONS = {"Chunk", "Split", "Concatenate", "MergeModulelist", "Transpose"}


def is_pretrained(module: nn.Module) -> bool:
    library = sys.modules.get("transformers.modeling_utils")
    return library is not None and isinstance(module, library.PreTrainedModel)


def tie_empty_weights(model: nn.Module) -> None:
    """accelerate's `init_empty_weights` undoes the ties that a configuration asks for."""
    if is_pretrained(model) and all(each.is_meta for each in model.parameters()):
        model.tie_weights()


def origin_of(model: nn.Module) -> Path | None:
    """The weights beside the configuration that the model was made from. Nothing is downloaded."""
    if not is_pretrained(model) or not (name := str(model.config.name_or_path)):
        return None
    folder = Path(name) if Path(name).is_dir() else _cached_snapshot(name)
    files = [folder / file for file in (SINGLE, INDEX)] if folder else []
    return next((each for each in files if each.is_file()), None)


def _cached_snapshot(repository: str) -> Path | None:
    """A configuration does not record its revision, so the cached ones' weights must agree."""
    from huggingface_hub import constants

    folder = Path(constants.HF_HUB_CACHE, f"models--{repository.replace('/', '--')}", "snapshots")
    snapshots = [each.parent for each in folder.glob("*/config.json")]
    weights = {frozenset(map(Path.resolve, each.glob("*.safetensors"))) for each in snapshots}
    if len(weights) > 1:
        warnings.warn(
            f"shoal: the model stays on the meta device, since {folder} has several revisions. "
            "Pass one of them as `checkpoint=`",
            stacklevel=5,
        )
    return snapshots[0] if len(weights) == 1 else None


def converted(
    model: nn.Module, stored: dict[str, Stored], wanted: Mapping[str, Tensor]
) -> Iterator[tuple[str, Stored]]:
    """The checkpoint's tensors with the names and forms that `from_pretrained` would give them."""
    if not is_pretrained(model):
        yield from stored.items()
        return
    from transformers import core_model_loading as library
    from transformers.conversion_mapping import get_model_conversion_mapping

    transforms, prefix = get_model_conversion_mapping(model), model.base_model_prefix
    renamings = [each for each in transforms if isinstance(each, library.WeightRenaming)]
    converters = [each for each in transforms if isinstance(each, library.WeightConverter)]
    sources: dict[str, list[tuple[str, str]]] = {}
    for key in sorted(stored, key=library.dot_natural_key):
        name, pattern = library.rename_source_key(key, renamings, converters, prefix, wanted)
        if name not in wanted and key in wanted:
            name, pattern = key, None
        if pattern is None:
            yield name, stored[key]
        elif name in wanted:
            sources.setdefault(name, []).append((key, pattern))
    by_pattern = {pattern: each for each in converters for pattern in each.source_patterns}
    for name, keys in sources.items():
        converter = copy.deepcopy(by_pattern[keys[0][1]])
        lazy = {type(each).__name__ for each in converter.operations} <= _LAZY_OPERATIONS
        for key, pattern in keys:
            converter.add_tensor(name, key, pattern, stored[key] if lazy else stored[key].corner())
        try:
            results = converter.convert(name, model=model, config=model.config)
        except Exception as error:
            raise LayoutError(f"the checkpoint's tensors do not make {name}: {error}") from error
        for target, result in results.items():
            result = result[0] if isinstance(result, list) else result
            yield target, result if lazy else Stored.of(result)


def computed_buffers(model: nn.Module, prefix: str = "", owner: Any = None) -> dict[str, Tensor]:
    """Values for the non-persistent buffers on the meta device, such as rotary frequencies."""
    owner, found = model if is_pretrained(model) else owner, {}
    buffers = model.named_buffers(recurse=False)
    keys = [key for key, x in buffers if x.is_meta and key in model._non_persistent_buffers_set]
    # Initialising the module must not overwrite weights.
    if keys and owner is not None and all(x.is_meta for x in model.state_dict().values()):
        # A buffer that initialisation leaves alone keeps its filling, and so differs.
        first, second = (_initialized(owner, model, keys, filling) for filling in (0, 1))
        found = {prefix + key: first[key] for key in keys if torch.equal(first[key], second[key])}
    for name, child in model.named_children():
        found |= computed_buffers(child, f"{prefix}{name}.", owner)
    return found


def _initialized(owner: Any, module: nn.Module, keys: list[str], filling: int) -> dict[str, Tensor]:
    buffers = {key: module._buffers[key] for key in keys}
    duplicate = copy.copy(module)
    duplicate._buffers = module._buffers | {
        key: torch.full(each.shape, filling, dtype=each.dtype, device="cpu")
        for key, each in buffers.items()
    }
    with torch.device("cpu"):
        owner._init_weights(duplicate)
    return {key: duplicate._buffers[key] for key in keys}
