"""The device communicator that vLLM's CPU back end uses under SHOAL_REPLACE=gloo."""

import warnings
from typing import Any

from torch import Tensor
from torch.distributed import ProcessGroup
from vllm.distributed.device_communicators.cpu_communicator import CpuCommunicator

from shoal import ops
from shoal.pytorch import _backend_of

__all__ = ["ShoalCommunicator", "create_communicator"]


class ShoalCommunicator(CpuCommunicator):  # type: ignore[misc]
    """Makes a model's collectives through `shoal.ops`. Every call blocks.

    Gather, broadcast, all-to-all, send and receive are inherited. They use `torch.distributed`, and
    so reach Shoal too. The experts' dispatch and combine are built on the uneven collectives.
    """

    def __init__(self, *, unique_name: str = "", **arguments: Any) -> None:
        # vLLM starts its own shared-memory operator for groups with these names.
        is_hidden = unique_name.startswith(("tp", "pp"))
        super().__init__(unique_name="" if is_hidden else unique_name, **arguments)
        self.unique_name = unique_name

    def all_reduce(self, input_: Tensor) -> Tensor:
        """Works in place, as vLLM's own communicator for CPUs does."""
        return ops.all_reduce_(input_, self.device_group)

    def all_gather(self, input_: Tensor, dim: int = -1) -> Tensor:
        return ops.all_gather(input_, self.device_group, dim=dim)

    def all_gatherv(
        self, input_: Tensor | list[Tensor], dim: int = 0, sizes: list[int] | None = None
    ) -> Tensor | list[Tensor]:
        if isinstance(input_, Tensor):
            return ops.all_gather(input_, self.device_group, dim=dim, sizes=sizes)
        return [ops.all_gather(each, self.device_group, dim=dim, sizes=sizes) for each in input_]

    def reduce_scatter(self, input_: Tensor, dim: int = -1) -> Tensor:
        return ops.reduce_scatter(input_, self.device_group, dim=dim)

    def reduce_scatterv(
        self, input_: Tensor, dim: int = -1, sizes: list[int] | None = None
    ) -> Tensor:
        return ops.reduce_scatter(input_, self.device_group, dim=dim, sizes=sizes)


def create_communicator(*, device_group: ProcessGroup, **arguments: Any) -> CpuCommunicator:
    """Shoal's communicator, or vLLM's own for a group that SHOAL_REPLACE did not reach."""
    if _backend_of(device_group):
        return ShoalCommunicator(device_group=device_group, **arguments)
    warnings.warn(
        f'SHOAL_REPLACE is set, but vLLM\'s group "{arguments.get("unique_name", "")}" is not '
        "Shoal's, so it keeps vLLM's communicator. Set the variable before the job starts, and do "
        "not set TORCH_DEVICE_BACKEND_AUTOLOAD=0.",
        stacklevel=2,
    )
    return CpuCommunicator(device_group=device_group, **arguments)
