"""Guesses example inputs for a dry run from a model's layers and signature."""

import contextlib
import inspect
import re
from typing import Any

import torch
from torch import Tensor, nn

from shoal._layouts import LayoutError

Inputs = tuple[tuple[Any, ...], dict[str, Any]]

_BATCH, _LENGTH = 8, 128
_LENGTHS = _LENGTH, 64, 32, 16, 8
_SIDES = {1: _LENGTHS, 2: (224, 256, 128, 64, 32, 28, 16, 8), 3: (32, 16, 8)}
_LABEL_PER_TOKEN = re.compile(
    r"(For(CausalLM|MaskedLM|ConditionalGeneration|TokenClassification)|LMHeadModel)$"
)
_LABEL_PER_SAMPLE = re.compile(r"For((Sequence|Image|Audio)Classification|MultipleChoice)$")
_CANNOT_GUESS = "Shoal cannot guess this model's inputs. Pass an example as `inputs=`"


def guessed_inputs(model: nn.Module) -> list[Inputs]:
    """The likeliest comes first."""
    model = getattr(model, "_orig_mod", model)
    dtypes = (each.dtype for each in model.parameters() if each.is_floating_point())
    dtype = next(dtypes, torch.float32)
    inner = (x for x in model.modules() if hasattr(x, "main_input_name") and hasattr(x, "config"))
    if (pretrained := next(inner, None)) is model:
        return [((), _for_transformers(model, dtype))]
    guesses = []
    with contextlib.suppress(LayoutError):
        if pretrained is not None:
            named = _for_transformers(pretrained, dtype)
            guesses.append(_arguments(model, next(iter(named.values())), named))
    guesses += [_arguments(model, each, {}) for each in _for_first_layer(model, dtype)]
    if not guesses:
        raise LayoutError(_CANNOT_GUESS)
    return guesses


def _arguments(model: nn.Module, main: Tensor, named: dict[str, Any]) -> Inputs:
    """Fills the required parameters of `forward`, and those in `named` that it takes."""
    parameters = inspect.signature(model.forward).parameters.values()
    listed = [x for x in parameters if x.kind not in (x.VAR_POSITIONAL, x.VAR_KEYWORD)]
    if not listed:
        takes_keywords = any(each.kind == each.VAR_KEYWORD for each in parameters)
        return ((), named) if named and takes_keywords else ((main,), {})
    args, kwargs = [], {}
    for each in listed:
        is_required = each.default is each.empty or each is listed[0]
        if is_required or each.name in named:
            value = named.get(each.name, main if each is listed[0] else _beside(main, each))
            if is_required and each.kind != each.KEYWORD_ONLY:
                args.append(value)
            else:
                kwargs[each.name] = value
    return tuple(args), kwargs


def _beside(main: Tensor, parameter: inspect.Parameter) -> Any:
    """A further argument, such as targets or a decoder's input, is mostly like the first."""
    if parameter.annotation in (int, "int") or parameter.name == "start_pos":
        return 0
    if parameter.name == "attention_mask":
        return _integers(*main.shape[:2], value=1)
    return None if "mask" in parameter.name else main.clone()


def _integers(*shape: int, value: int = 0) -> Tensor:
    return torch.full(shape, value, dtype=torch.int64, device="cpu")


def _floats(dtype: torch.dtype, *shape: int) -> Tensor:
    return torch.empty(shape, dtype=dtype, device="meta")


def _for_transformers(model: nn.Module, dtype: torch.dtype) -> dict[str, Any]:
    """With labels, so that the model computes its own loss."""
    config, accepted = model.config, inspect.signature(model.forward).parameters
    classes = [each.__name__ for each in type(model).__mro__]
    text = config.get_text_config(decoder=True)
    limits = (getattr(text, f"max_{x}", None) for x in ("position_embeddings", "target_positions"))
    length = min([_LENGTH, *(each for each in limits if each and each > 0)])
    padding = getattr(text, "pad_token_id", None)
    if any(
        isinstance(getattr(x, "position_embeddings", None), nn.Embedding) for x in model.modules()
    ):
        # Models of RoBERTa's kind count positions from the padding token's.
        length = min(length, text.max_position_embeddings - 2) if padding else length
    per_sample = any(map(_LABEL_PER_SAMPLE.search, classes))
    # A decoder cannot classify a batch unless it has a padding token.
    batch = 1 if per_sample and padding is None and model.main_input_name == "input_ids" else _BATCH
    choices = [2] if any(each.endswith("MultipleChoice") for each in classes) else []
    tokens = _integers(batch, *choices, length, value=int(not padding))
    found = {model.main_input_name: _main_input(config, model.main_input_name, tokens, dtype)}
    if hasattr(model, "get_text_features") and not model.can_generate():
        found = {x: _main_input(config, x, tokens, dtype) for x in ("input_ids", "pixel_values")}
    if "labels" in accepted and any(map(_LABEL_PER_TOKEN.search, classes)):
        found["labels"] = tokens.clone()
    elif "labels" in accepted and per_sample:
        found["labels"] = _floats(dtype, batch) if config.num_labels == 1 else _integers(batch)
    elif "start_positions" in accepted:
        found |= {"start_positions": _integers(batch), "end_positions": _integers(batch)}
    if getattr(config, "is_encoder_decoder", False) and "decoder_input_ids" in accepted:
        found["decoder_input_ids"] = tokens.clone()
    return found


def _main_input(config: Any, name: str, tokens: Tensor, dtype: torch.dtype) -> Tensor:
    if name == "input_ids":
        return tokens
    if name == "pixel_values":
        vision = getattr(config, "vision_config", config)
        size = getattr(vision, "image_size", 224)
        sides = (size, size) if isinstance(size, int) else size
        return _floats(dtype, _BATCH, getattr(vision, "num_channels", 3), *sides)
    if name == "input_values":
        return _floats(dtype, _BATCH, 16000)
    if name == "input_features" and hasattr(config, "num_mel_bins"):
        return _floats(dtype, _BATCH, config.num_mel_bins, 2 * config.max_source_positions)
    raise LayoutError(_CANNOT_GUESS)


def _for_first_layer(model: nn.Module, dtype: torch.dtype) -> list[Tensor]:
    tables = [(name, x) for name, x in model.named_modules() if isinstance(x, nn.Embedding)]
    positions = [x.num_embeddings for name, x in tables if re.search("pos|wpe", name)]
    # A BatchNorm1d takes its features from the second dimension.
    flat = any(isinstance(each, nn.BatchNorm1d) for each in model.modules())
    lengths = sorted({min([each, *positions]) for each in _LENGTHS}, reverse=True)
    sequences, samples = [[_BATCH, each] for each in lengths], [[_BATCH * _LENGTH]]
    for layer in model.modules():
        flat |= isinstance(layer, nn.Flatten)
        rows = samples + sequences if flat else sequences + samples
        if isinstance(layer, nn.Embedding):
            return [_integers(*each) for each in rows]
        if isinstance(layer, nn.Linear | nn.RNNBase):
            width = layer.in_features if isinstance(layer, nn.Linear) else layer.input_size
            return [_floats(dtype, *each, width) for each in rows]
        if isinstance(layer, nn.Conv1d | nn.Conv2d | nn.Conv3d):
            ndim = len(layer.kernel_size)
            return [_floats(dtype, _BATCH, layer.in_channels, *[x] * ndim) for x in _SIDES[ndim]]
    return []


def describe_inputs(inputs: Inputs) -> str:
    def describe(value: Any) -> str:
        if isinstance(value, Tensor):
            return f"{str(value.dtype).removeprefix('torch.')}{list(value.shape)}"
        plain = isinstance(value, int | float | str | None)
        return repr(value) if plain else type(value).__name__

    named = (f"{name}={describe(value)}" for name, value in inputs[1].items())
    return ", ".join([*map(describe, inputs[0]), *named]) or "none"
