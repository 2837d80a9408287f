"""Runs the layers whose experts lie along a mesh axis."""

from torch import nn

from shoal._parallel.model_plan import ModelPlan


def install(model: nn.Module, plan: ModelPlan) -> None:
    """Called once the parameters are sharded."""
