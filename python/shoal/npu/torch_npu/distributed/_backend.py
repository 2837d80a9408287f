"""Registers "hccl" with `torch.distributed`."""

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

from torch_npu._C._distributed_c10d import ProcessGroupHCCL
from torch_npu.distributed._names import get_hccl_comm_name


def is_hccl_available() -> bool:
    return True


def register() -> None:
    ProcessGroupHCCL.get_hccl_comm_name = get_hccl_comm_name
    ProcessGroupHCCL.register_ddp_timer()
    dist.Backend.register_backend("hccl", _create, extended_api=True, devices=["npu"])
    dist.Backend.default_device_backend_map["npu"] = "hccl"
    for module in (dist, dist.distributed_c10d):
        vars(module)["is_hccl_available"] = is_hccl_available
    dist.ProcessGroup._register_backend = _registering(dist.ProcessGroup._register_backend)
    if "SHOAL" in dist.Backend._plugins:
        dist.Backend.backend_capability["shoal"].append("npu")


def _create(group: Any, options: object) -> Any:
    # Not at the top, since `shoal.pytorch` may be what is importing torch, and so this module.
    from shoal import pytorch

    backend = pytorch._create(group, options, "ProcessGroupHCCL")
    if isinstance(options, ProcessGroupHCCL.Options):
        backend.configure(options)
    return backend


def _registering(method: Callable[..., None]) -> Callable[..., None]:
    """Mends two faults in how a group files its plug-ins, all of which have the type CUSTOM."""
    types = dist.ProcessGroup.BackendType

    def is_hccl(backend: Any) -> bool:
        return isinstance(getattr(backend, "wrapped_pg", backend), ProcessGroupHCCL)

    @functools.wraps(method)
    def register_backend(group: Any, device: Any, backend_type: Any, backend: Any = None) -> None:
        if backend_type != types.CUSTOM or backend is None:
            return method(group, device, backend_type, backend)
        earlier = [group._get_backend(each) for each in group._device_types]
        plugins = [each for each in earlier if each.name() in ("shoal", "hccl")]
        # A group has one backend of each type, so in "cpu:shoal,npu:hccl" one needs another type.
        if any(is_hccl(each) != is_hccl(backend) for each in plugins):
            backend_type = types.MPI
        method(group, device, backend_type, backend)
        # Before 2.14 the default is Gloo or none, unless the job named this backend alone.
        if is_hccl(backend) and torch.__version__ < (2, 14):
            group._set_default_backend(types.CUSTOM)

    return register_backend
