"""Gives a model the parameters and hooks that a plan asks for."""

import torch
from torch import nn

from shoal._parallel import data_parallel, experts
from shoal._parallel.model_plan import ModelPlan
from shoal._tensor import distribute


def apply_plan(model: nn.Module, plan: ModelPlan) -> None:
    """Sends nothing, so it also serves a dry run."""
    replaced: dict[int, nn.Parameter] = {}
    for name, parameter in list(model.named_parameters(remove_duplicate=False)):
        if name not in plan.layouts:
            continue
        if id(parameter) not in replaced:
            with torch.no_grad():
                part = distribute(parameter, plan.layouts[name])
            replaced[id(parameter)] = nn.Parameter(part, parameter.requires_grad)
            replaced[id(parameter)]._reduces_products = True
        owner, _, attribute = name.rpartition(".")
        model.get_submodule(owner)._parameters[attribute] = replaced[id(parameter)]
    experts.install(model, plan)
    data_parallel.install(model, plan)
