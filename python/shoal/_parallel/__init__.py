"""Shards whole models."""

import os
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from shoal._layouts import Layout, LayoutError, Mesh
from shoal._parallel import calls, loading, pretrained, sharding
from shoal._parallel.choice import choose_plan
from shoal._parallel.model_plan import ModelPlan
from shoal._tensor import DistTensor, agreement, collectives


def parallelize(
    model: nn.Module,
    mesh: Mesh,
    plan: Mapping[str, Layout | str] | str | None = None,
    *,
    inputs: Any = None,
    memory_limit: int | None = None,
    checkpoint: str | os.PathLike[str] | None = None,
) -> nn.Module:
    """Shards a model in place, and returns it. All ranks of the mesh must call this.

    `plan` maps parameter names, or patterns with `*`, to layouts. By default it is the model's own,
    and "auto" searches for one that suits the example `inputs` and `memory_limit` bytes a rank.

    The weights are those of the mesh's first rank, or those in the safetensors file or folder
    `checkpoint`, of which each rank reads only its part. A refusal leaves the model as it was.
    """
    if not isinstance(mesh, Mesh):
        raise LayoutError(
            f"`mesh` must be a shoal.Mesh, such as Mesh((2,), ('tp',)), not a {type(mesh).__name__}"
        )
    if (rank := collectives.own_rank(mesh)) not in mesh.ranks:
        raise LayoutError(f"rank {rank} is not on {mesh!r}. Only its ranks may call `parallelize`")
    with agreement.on_all_ranks(mesh, "parallelize") as description:
        if not isinstance(model, nn.Module):
            raise LayoutError(f"`model` must be a torch.nn.Module, not a {type(model).__name__}")
        sharding.check_unsharded(model)
        pretrained.tie_empty_weights(model)
        chosen = choose_plan(model, mesh, plan, inputs, memory_limit)
        sharding.check_plan(model, chosen)
        with torch.inference_mode(False), torch.no_grad():
            loaded = loading.load(model, chosen, checkpoint)
        description += _describe(model, chosen, loaded)

    def values(name: str, tensor: Tensor) -> Tensor:
        if name in loaded and name in chosen.layouts:
            return DistTensor(loaded.pop(name), chosen.layouts[name], tensor.shape)
        if name in loaded:
            return loaded.pop(name)
        if tensor.is_meta or tensor.layout != torch.strided or tensor.is_quantized:
            return tensor
        return agreement.from_first_rank(mesh, tensor, name)

    sharding.apply_plan(model, chosen, values)
    calls.compare_generators(model, mesh)
    return model


def _describe(model: nn.Module, plan: ModelPlan, loaded: dict[str, Tensor]) -> Iterator[str]:
    """What must be equal on all ranks."""
    yield f"the mesh {plan.mesh!r} with the data axes {plan.data_axes}"
    for name, tensor in sharding.named_tensors(model).items():
        origin = "loaded" if name in loaded else "meta" if tensor.is_meta else "in memory"
        learns = "" if tensor.requires_grad else ", frozen"
        layout = plan.layouts.get(name, "replicated")
        yield f"{name} of {tuple(tensor.shape)} ({tensor.dtype}, {origin}{learns}) as [{layout}]"
