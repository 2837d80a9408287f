"""`DistTensor`. The C++ rules plan each call, torch computes, and torch.distributed moves.

A gradient lies as its tensor does, except that it is never partial: it is replicated where the
tensor is partial. The gradient of that gradient is partial again. Autograd runs on the local
tensors, and every rank records the same communication in the same order, even one whose shard is
empty.
"""

from shoal._loading import allow_loading

# Each of these adds its handlers to the dispatcher's table.
from shoal._tensor import (  # noqa: F401
    attributes,
    normalising,
    pointwise,
    products,
    ranking,
    reductions,
    shapes,
    storing,
)
from shoal._tensor.dispatch import dispatch
from shoal._tensor.tensor import DistTensor, distribute

__all__ = ["DistTensor", "distribute"]

DistTensor.__torch_function__ = classmethod(dispatch)
DistTensor.__module__ = "shoal"
allow_loading()
