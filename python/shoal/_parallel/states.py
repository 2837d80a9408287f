"""Keeps a parallelized model's layouts and ties when its state is allocated, loaded or saved."""

import inspect
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from shoal._layouts import LayoutError, Mesh
from shoal._parallel.calls import has_ranks, override
from shoal._parallel.model_plan import ModelPlan
from shoal._parallel.replacement import in_layout, layout_of, replace
from shoal._tensor import DistTensor, agreement


def install(model: nn.Module, plan: ModelPlan) -> None:
    model.register_load_state_dict_pre_hook(_before_loading)
    override(model, "to_empty", _to_empty)
    for module in model.modules():
        save = getattr(module, "save_pretrained", None)
        if save and {"state_dict", "is_main_process"} <= inspect.signature(save).parameters.keys():
            override(module, "save_pretrained", _save_pretrained, plan.mesh)
            # transformers would write only on the job's rank 0, which may not be on the mesh.
            module.should_save_on_this_rank = bool


def fill(model: nn.Module, tensor: Tensor, values: Tensor) -> None:
    """Gives values to one of the model's plain parameters or buffers, which may have no memory."""
    if not tensor.is_meta:
        # A needless write would copy the pages of a mapped file.
        if not torch.equal(tensor, values):
            # An expanded dimension has one element in memory.
            once = tuple(slice(None if stride else 1) for stride in tensor.stride())
            with torch.inference_mode(tensor.is_inference()):
                tensor.data[once].copy_(values[once])
    elif isinstance(tensor, nn.Parameter):
        replace(tensor, values)
    else:
        for buffers in (module._buffers for module in model.modules()):
            buffers.update({key: values for key, each in buffers.items() if each is tensor})


def _to_empty(model: nn.Module, original: Any, *, device: Any, recurse: bool = True) -> nn.Module:
    """Unlike torch's, this keeps ties, and the buffers that no checkpoint would fill again."""
    with torch.no_grad():
        for parameter in model.parameters(recurse):
            replace(parameter, torch.empty_like(parameter, device=device))
    for module in model.modules() if recurse else [model]:
        for key, buffer in module.named_buffers(recurse=False, remove_duplicate=False):
            keeps = key in module._non_persistent_buffers_set and not buffer.is_meta
            empty = buffer.to(device) if keeps else torch.empty_like(buffer, device=device)
            module._buffers[key] = empty
    return model


def _before_loading(
    model: nn.Module, state: dict[str, Any], prefix: str, metadata: dict[str, Any], *_: Any
) -> None:
    """With `assign=True`, torch would put the given tensors in the parameters' place."""
    for name, parameter in model.named_parameters(remove_duplicate=False):
        given, layout = state.get(prefix + name), layout_of(parameter)
        if not isinstance(given, Tensor) or given.shape != parameter.shape or given is parameter:
            continue
        if metadata.get("assign_to_params_buffers"):
            with torch.no_grad():
                replace(parameter, in_layout(given, layout))
            state[prefix + name] = parameter
        elif isinstance(given, DistTensor):
            state[prefix + name] = in_layout(given, layout)


def _save_pretrained(
    model: nn.Module, original: Callable[..., Any], mesh: Mesh, /, *args: Any, **kwargs: Any
) -> None:
    """All ranks gather the weights one by one. One rank keeps them, and writes the files."""
    call = inspect.signature(original).bind(*args, **kwargs)
    if not has_ranks(mesh):
        original(*args, **kwargs)
        return
    given = call.arguments.get("state_dict")
    state = dict(model.state_dict() if given is None else given)
    sharded = [key for key, each in state.items() if isinstance(each, DistTensor)]
    is_main = bool(call.arguments.get("is_main_process", True))
    if given is not None and not sharded:
        # Weights that are whole already need no other rank.
        if dist.get_rank() == mesh.ranks[0]:
            original(*args, **kwargs)
        return
    with agreement.on_all_ranks(mesh, "save_pretrained") as lines:
        lines += sharded
        if any(isinstance(each, Tensor) and each.is_meta for each in state.values()):
            raise LayoutError("the model cannot be saved, since it has weights on the meta device")
    willing = agreement.gather_numbers(mesh, [int(is_main)], "writer")
    writes = is_main and dist.get_rank() == mesh.ranks[willing.index([1])]
    call.arguments["state_dict"] = gathered(state, writes)
    # No rank returns before the files are complete.
    with agreement.on_all_ranks(mesh, "save_pretrained"):
        if writes:
            original(*call.args, **call.kwargs)


def gathered(state: Any, keeps: bool) -> Any:
    """A state with whole tensors in host memory, gathered one by one. A rank that does not keep
    them gets None in their place."""
    wholes: dict[tuple[Any, ...], Tensor | None] = {}

    def gather(tensor: DistTensor) -> Tensor | None:
        local = tensor._local
        # The entries of a tied weight must again share their memory.
        memory = torch._C._storage_id(local), local.storage_offset(), tensor.shape, tensor.sharding
        if memory not in wholes:
            whole = tensor.detach().full()
            wholes[memory] = whole.cpu() if keeps else None
        return wholes[memory]

    return tree_map_only(DistTensor, gather, state)
