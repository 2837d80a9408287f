"""Lets an activation checkpoint save its DistTensor arguments through saved-tensor hooks, as it
does within another checkpoint or under `save_on_cpu`.

Autograd puts what a hook gives back into the graph again. Only a local tensor has a place there, so
that is what the hooks get.
"""

from typing import Any

import torch
from torch.utils import checkpoint

from shoal._tensor.tensor import DistTensor, local_of, wrap

_KEPT = "_tags", "_reduces_products", "_is_grouped"
_saving_hooks = torch._C._autograd._top_saved_tensors_default_hooks


def install() -> None:
    frame_class = getattr(checkpoint, "_CheckpointFrame", None)
    # Older versions save the arguments in a Function, which needs no help.
    if frame_class is None or not hasattr(frame_class, "save_inputs"):
        return
    save, restore = frame_class.save_inputs, frame_class.get_inputs

    def save_inputs(frame: Any, *args: Any) -> None:
        saved, frame._shoal_wrappers = list(args), {}
        for index, each in enumerate(args if _saving_hooks(True) else ()):
            # A Function's stand-in is itself in the graph.
            if type(each) is DistTensor and not torch._C._any_requires_grad(each):
                saved[index] = local_of(each)
                frame._shoal_wrappers[index] = each._spec, {x: getattr(each, x) for x in _KEPT}
        save(frame, *saved)

    def get_inputs(frame: Any) -> list[Any]:
        args = list(restore(frame))
        for index, (spec, attributes) in getattr(frame, "_shoal_wrappers", {}).items():
            args[index] = wrap(args[index], spec)
            vars(args[index]).update(attributes)
        return args

    frame_class.save_inputs, frame_class.get_inputs = save_inputs, get_inputs
