"""The names by which operators, in Python and in C, find a group."""

import weakref
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d

from torch_npu._C._distributed_c10d import ProcessGroupHCCL

# Every operator looks its group up, and a search asks each group for its name.
_found: weakref.WeakValueDictionary[str, dist.ProcessGroup] = weakref.WeakValueDictionary()


def hccl_backend_of(group: dist.ProcessGroup) -> Any:
    """None if the group's npu tensors go to another backend, or to none."""
    device = torch.device("npu")
    if device not in group._device_types:
        return None
    backend = group._get_backend(device)
    # TORCH_DISTRIBUTED_DEBUG=DETAIL wraps it.
    backend = getattr(backend, "wrapped_pg", backend)
    return backend if isinstance(backend, ProcessGroupHCCL) else None


def get_hccl_comm_name(backend: Any, rank: int, init_comm: bool = True) -> str:
    """Without `init_comm`, the name is "" until the group's first use. It waits for no peer."""
    from shoal import _PREFIX

    if not (init_comm or backend.is_used):
        return ""
    name: str = backend.comm_name
    # A second group would take the name from the first.
    groups = _groups_named(name)
    device = groups[0].bound_device_id if groups else None
    index = torch.accelerator.current_device_index() if device is None else device.index
    if (library := _PREFIX / "ascend/lib64/libshoal_ascend.so").exists():
        backend.share_with_c(str(library), index)
    backend.mark_used()
    return name


def _group_named(name: str) -> dist.ProcessGroup:
    """The group whose `get_hccl_comm_name` is `name`."""
    if not isinstance(name, str):
        raise TypeError(f"a group's name is a string, not a {type(name).__name__}.")
    group = _found.get(name)
    if group is not None and group in c10d._world.pg_map:
        return group
    if not (groups := _groups_named(name)):
        raise RuntimeError(
            f'no group of this rank has the name "{name}". Take it from '
            'group._get_backend(torch.device("npu")).get_hccl_comm_name(rank).'
        )
    _found[name] = groups[0]
    return groups[0]


def _groups_named(name: str) -> list[dist.ProcessGroup]:
    """One group, or none."""
    backends = {group: hccl_backend_of(group) for group in list(c10d._world.pg_map)}
    groups = [group for group, each in backends.items() if each and each.comm_name == name]
    if len(groups) > 1:
        raise RuntimeError(
            f'{len(groups)} groups of this rank have the name "{name}". '
            "Give each its own group_name in hccl_config."
        )
    return groups
