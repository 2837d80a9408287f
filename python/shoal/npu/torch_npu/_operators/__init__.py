"""The `npu_` operators. Each is a Python function, and is also in `torch.ops.npu`."""

from torch_npu._operators.attention import npu_fusion_attention
from torch_npu._operators.layers import npu_rms_norm, npu_rotary_mul, npu_swiglu
from torch_npu._operators.moe import npu_moe_distribute_combine_v2, npu_moe_distribute_dispatch_v2
from torch_npu._operators.products import (
    npu_all_gather_base_mm,
    npu_mm_all_reduce_base,
    npu_mm_reduce_scatter_base,
    npu_quant_matmul,
)

__all__ = [
    "npu_all_gather_base_mm",
    "npu_fusion_attention",
    "npu_mm_all_reduce_base",
    "npu_mm_reduce_scatter_base",
    "npu_moe_distribute_combine_v2",
    "npu_moe_distribute_dispatch_v2",
    "npu_quant_matmul",
    "npu_rms_norm",
    "npu_rotary_mul",
    "npu_swiglu",
]
