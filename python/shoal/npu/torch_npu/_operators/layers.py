"""A transformer's small operators. Each computes in float32, and rounds once."""

import torch
from torch import Tensor

from torch_npu._operators.checks import FLOATS, Checker
from torch_npu._operators.library import operator


@operator
def npu_rms_norm(input: Tensor, gamma: Tensor, epsilon: float = 1e-6) -> tuple[Tensor, Tensor]:
    """Normalises over the dimensions of `gamma`. The second result is 1 / RMS, in float32."""
    check = Checker("npu_rms_norm")
    check.on_one_npu({"input": input, "gamma": gamma})
    check.dtype("input", input, *FLOATS)
    check.dtype("gamma", gamma, *FLOATS)
    count = max(gamma.dim(), 1)
    check.shape("gamma", gamma, tuple(input.shape[-count:]))
    wide = input.float()
    rstd = (wide.square().mean(tuple(range(-count, 0)), keepdim=True) + epsilon).rsqrt()
    return (wide * rstd * gamma).to(input.dtype), rstd.detach()


@operator
def npu_swiglu(input: Tensor, dim: int = -1) -> Tensor:
    """`silu(a) * b`, where `a` and `b` are the halves of `input` along `dim`."""
    check = Checker("npu_swiglu")
    check.on_one_npu({"input": input})
    check.dtype("input", input, *FLOATS)
    if input.size(dim) % 2:
        raise check.refusal(f"dimension {dim} of input is {input.size(dim)}, which is odd")
    gate, value = input.float().chunk(2, dim)
    return (torch.nn.functional.silu(gate) * value).to(input.dtype)


@operator
def npu_rotary_mul(input: Tensor, r1: Tensor, r2: Tensor, rotary_mode: str = "half") -> Tensor:
    """`input * r1 + rotate(input) * r2`, where `r1` holds cosines and `r2` sines.

    The rotation pairs the last dimension's halves, or with "interleave" its neighbours.
    """
    check = Checker("npu_rotary_mul")
    check.on_one_npu({"input": input, "r1": r1, "r2": r2})
    check.one_of("rotary_mode", rotary_mode, "half", "interleave")
    for role, tensor in (("input", input), ("r1", r1), ("r2", r2)):
        check.dtype(role, tensor, *FLOATS)
        check.broadcasts(role, tensor, input.shape)
    if input.size(-1) % 2:
        raise check.refusal(f"the last dimension of input is {input.size(-1)}, which is odd")
    wide = input.float()
    if rotary_mode == "half":
        first, second = wide.chunk(2, -1)
        rotated = torch.cat((-second, first), -1)
    else:
        rotated = torch.stack((-wide[..., 1::2], wide[..., ::2]), -1).flatten(-2)
    return (wide * r1 + rotated * r2).to(input.dtype)
