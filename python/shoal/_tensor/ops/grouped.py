"""Handlers for stacked weights, which hold a matrix for each expert of a mixture."""

import torch
from torch import Tensor


def suits_grouped_kernel(weights: Tensor) -> bool:
    """torch's kernel needs the rows of its operands and gradients to be multiples of 16 bytes."""
    return bool(weights.numel()) and not any(n * weights.itemsize % 16 for n in weights.shape[1:])


def multiply_groups(rows: Tensor, weights: Tensor, offs: Tensor) -> Tensor:
    """`grouped_mm` for matrices of any size. Rows after the last offset give zeros."""
    *groups, rest = rows.tensor_split(offs.tolist())
    with torch.autocast(rows.device.type, enabled=False):
        products = [group @ each for group, each in zip(groups, weights.unbind(), strict=True)]
    return torch.cat([*products, rest.new_zeros(len(rest), weights.shape[2])])
