"""`DistTensor`: the C++ rules plan each call, torch computes, and torch.distributed moves the data.

A gradient has its tensor's layout, except that it is replicated where the tensor is partial. The
gradient of that gradient is partial again. Autograd runs on the local tensors, and every rank
records the same communication in the same order, even a rank whose shard is empty.
"""

from shoal._loading import allow_loading
from shoal._tensor import (  # noqa: F401 (they register their handlers)
    checkpoints,
    compiler,
    functions,
    ops,
    optimizers,
    serialization,
)
from shoal._tensor.dispatch import dispatch
from shoal._tensor.tensor import DistTensor, distribute

__all__ = ["DistTensor", "distribute"]

DistTensor.__torch_function__ = classmethod(dispatch)
DistTensor.__module__ = "shoal"
allow_loading()
checkpoints.install()
compiler.install()
functions.install()
optimizers.install()
