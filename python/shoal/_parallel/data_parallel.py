"""Splits a model's batch along its data axes."""

from torch import nn

from shoal._parallel.model_plan import ModelPlan


def install(model: nn.Module, plan: ModelPlan) -> None:
    """Called once the parameters are sharded."""
