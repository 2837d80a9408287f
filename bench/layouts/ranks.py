"""The ranks of the layout benchmark: DistTensor, and DTensor on each backend, taking turns."""

import re
from collections.abc import Callable
from functools import partial
from typing import Any

import shoal
import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Shard, distribute_tensor
from torch.nn import functional
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from bench.pytorch.timing import Call, take_turns, write_report

# Each input is sharded along its last dimension.
CASES: dict[str, tuple[Callable[..., Any], list[tuple[int, ...]]]] = {
    "top-50 of 8x50257": (lambda x: torch.topk(x, 50), [(8, 50257)]),
    "layer_norm of 512x4096": (
        lambda x, weight, bias: functional.layer_norm(x, (4096,), weight, bias),
        [(512, 4096), (4096,), (4096,)],
    ),
    "split of 512x4096 in four": (lambda x: torch.split(x, 1024, dim=1), [(512, 4096)]),
    "add of 8x16": (lambda x, y: x + y, [(8, 16), (8, 16)]),
}
_NOT_COLLECTIVES = "wait_tensor", "_wrap_tensor_autograd"


class ByteCounter(TorchDispatchMode):  # type: ignore[misc]
    """Counts the bytes that collectives bring to this rank from the other one."""

    received = 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if DTensor in types:
            return NotImplemented
        name = func.__name__.partition(".")[0]
        if name in ("all_gather", "all_gather_into_tensor", "_allgather_base_"):
            self.received += min(each.nbytes for each in args if isinstance(each, Tensor))
        elif re.search("c10d|shoal", func.namespace) and name not in _NOT_COLLECTIVES:
            raise SystemExit(f"the benchmark cannot count the bytes of {func}")
        return func(*args, **(kwargs or {}))


def checked_bytes(call: Call, expected: Any) -> int:
    with ByteCounter() as counter:
        results = tree_leaves(call())
    wholes = [x.full_tensor() if isinstance(x, DTensor) else x.full() for x in results]
    torch.testing.assert_close(wholes, tree_leaves(expected))
    return int(counter.received)


def contenders(wholes: list[Tensor], meshes: dict[str, DeviceMesh]) -> dict[str, list[Tensor]]:
    mesh = shoal.Mesh((2,), ("tp",))
    ours = [shoal.distribute(x, mesh.layout(*[None] * (x.ndim - 1), "tp")) for x in wholes]
    # DTensor would gather sharded weights in each call, so it gets them whole.
    theirs = {
        backend: [distribute_tensor(x, grid, [Shard(1)] if x.ndim > 1 else None) for x in wholes]
        for backend, grid in meshes.items()
    }
    return {**theirs, "layouts": ours}


def measure(rounds: int) -> Any:
    torch.manual_seed(0)
    meshes = {
        backend: DeviceMesh.from_group(
            dist.new_group(backend=backend), "cpu", mesh_dim_names=(backend,)
        )
        for backend in ("gloo", "shoal")
    }
    cells = []
    for title, (function, shapes) in CASES.items():
        wholes = [torch.randn(shape) for shape in shapes]
        calls: dict[str, Call] = {
            name: partial(function, *inputs) for name, inputs in contenders(wholes, meshes).items()
        }
        received = {name: checked_bytes(call, function(*wholes)) for name, call in calls.items()}
        cells.append((title, received, take_turns(calls, rounds, least=5)))
    return cells


if __name__ == "__main__":
    write_report(measure)
