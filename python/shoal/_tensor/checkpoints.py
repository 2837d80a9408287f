"""Lets an activation checkpoint save its DistTensor arguments through saved-tensor hooks, as it
does within another checkpoint or under `save_on_cpu`.

Autograd puts what a hook gives back into the graph again. Only a local tensor has a place there, so
that is what the hooks get.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.utils import checkpoint

from shoal._tensor.tensor import DistTensor, local_of, wrap

_KEPT = "_tags", "_reduces_products", "_is_grouped"
_saving_hooks = torch._C._autograd._top_saved_tensors_default_hooks


def _unwrapped(args: Sequence[Any]) -> tuple[list[Any], Callable[[Sequence[Any]], list[Any]]]:
    """What to save, and the function that makes the arguments of it again."""
    saved, wrappers = list(args), {}
    for index, each in enumerate(args if _saving_hooks(True) else ()):
        # A Function's stand-in is itself in the graph.
        if type(each) is DistTensor and not torch._C._any_requires_grad(each):
            saved[index] = local_of(each)
            wrappers[index] = each._spec, {name: getattr(each, name) for name in _KEPT}

    def wrapped(unpacked: Sequence[Any]) -> list[Any]:
        found = list(unpacked)
        for index, (spec, attributes) in wrappers.items():
            found[index] = wrap(found[index], spec)
            vars(found[index]).update(attributes)
        return found

    return saved, wrapped


def _wrap_frame(frame_class: Any) -> None:
    save, unpack = frame_class.save_inputs, frame_class.get_inputs

    def save_inputs(frame: Any, *args: Any) -> None:
        saved, frame._shoal_wrapped = _unwrapped(args)
        save(frame, *saved)

    def get_inputs(frame: Any) -> list[Any]:
        return getattr(frame, "_shoal_wrapped", list)(unpack(frame))

    frame_class.save_inputs, frame_class.get_inputs = save_inputs, get_inputs


def _wrap_saver(saver_class: Any) -> None:
    def apply(dummy: torch.Tensor, *args: Any) -> torch.Tensor:
        saved, wrapped = _unwrapped(args)
        saver = super(saver_class, saver_class).apply(dummy, *saved)
        if (node := saver.grad_fn) is not None:
            unpack = node.get_args
            node.get_args = lambda tensors: wrapped(unpack(tensors))
        return saver

    saver_class.apply = staticmethod(apply)


def install() -> None:
    # Older versions of PyTorch save the arguments in a Function.
    if hasattr(checkpoint, "_NoopSaveInputs"):
        _wrap_saver(checkpoint._NoopSaveInputs)
    elif hasattr(getattr(checkpoint, "_CheckpointFrame", None), "save_inputs"):
        _wrap_frame(checkpoint._CheckpointFrame)
