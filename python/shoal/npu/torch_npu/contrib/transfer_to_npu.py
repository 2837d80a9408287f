"""Importing this makes a program that was written for CUDA run on the npu.

It replaces PyTorch's functions that take a device or a backend, so it must be imported before the
program takes any of them by name. A tensor's own `device` still says "npu".
"""

import functools
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import device_mesh, distributed_c10d, fsdp
from torch.jit import _builtins
from torch.utils import _device

from torch_npu import npu
from torch_npu.contrib import _data_parallel
from torch_npu.contrib import _translation as translation
from torch_npu.contrib._translation import backend, device, with_any_device, with_parameters

_FACTORIES = {
    torch: """arange as_tensor asarray bartlett_window blackman_window empty empty_like
        empty_permuted empty_strided eye full full_like hamming_window hann_window kaiser_window
        linspace logspace normal ones ones_like rand rand_like randint randint_like randn randn_like
        randperm range scalar_tensor sparse_coo_tensor tensor tril_indices triu_indices zeros
        zeros_like""",
    torch.fft: "fftfreq rfftfreq",
    Tensor: "new new_empty new_empty_strided new_full new_ones new_tensor new_zeros",
}
_AUTOCAST_STATE = "get_autocast_dtype is_autocast_enabled set_autocast_dtype set_autocast_enabled"


def _replace(owner: Any, name: str, wrap: Callable[..., Any], **rules: Any) -> None:
    original = getattr(owner, name)
    setattr(owner, name, wrapper := wrap(original, **rules))
    if owner is torch:
        # Where pickle looks for it.
        wrapper.__module__, wrapper.__qualname__ = "torch", name
    # TorchScript knows its built-in functions by their identity.
    if operator := _builtins._find_builtin(original):
        _builtins._register_builtin(wrapper, operator)


def _with_type_name(method: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(method)
    def convert(tensor: Tensor, dtype: Any = None, *arguments: Any, **named: Any) -> Any:
        if isinstance(dtype, str):
            dtype = dtype.replace("torch.cuda.", "torch.npu.")
        return method(tensor, dtype, *arguments, **named)

    return convert


def _to_npu(tensor: Tensor, device: Any = None, non_blocking: bool = False, **named: Any) -> Tensor:
    return tensor.to("npu" if device is None else device, non_blocking=non_blocking, **named)


def _transfer_tensors() -> None:
    # This caches the functions that `with torch.device(...)` acts on, which must be the originals.
    _device._device_constructors()
    for owner, names in _FACTORIES.items():
        for name in names.split():
            _replace(owner, name, translation.with_device_keyword)
    _replace(_device.DeviceContext, "__init__", with_any_device)
    _replace(torch, "set_default_device", with_any_device)
    _replace(torch, "get_device_module", with_any_device)
    _replace(torch, "Generator", translation.class_with_any_device)
    _replace(torch.random, "fork_rng", with_parameters, device_type=device)
    for name in ("is_pinned", "pin_memory", "to"):
        _replace(Tensor, name, with_any_device)
    _replace(Tensor, "type", _with_type_name)
    Tensor.cuda = _to_npu
    Tensor.is_cuda = Tensor.is_npu
    for storage in (torch.UntypedStorage, torch.TypedStorage):
        storage.cuda = with_any_device(storage.npu)


def _restore(storage: Any, location: str) -> Any:
    moved = device(location)
    return (
        None if moved == location else torch.serialization.default_restore_location(storage, moved)
    )


def _transfer_checkpoints() -> None:
    """Covers every form of `map_location`, and files that were saved on a GPU."""
    before_cuda = 19
    torch.serialization.register_package(before_cuda, lambda storage: None, _restore)


def _capability(device: Any = None) -> tuple[int, int]:
    """Programs compare it with 8.0 to learn whether they may use bfloat16."""
    return (8, 0) if npu.is_bf16_supported() else (7, 0)


def _properties(device: Any = None) -> SimpleNamespace:
    major, minor = _capability()
    own = vars(npu.get_device_properties(device))
    cores = torch.get_num_threads()
    return SimpleNamespace(**own, major=major, minor=minor, multi_processor_count=cores)


def _unrecorded(*_: object) -> int:
    """What an NVTX marker does when NVIDIA's profiler is not running."""
    return 0


def _transfer_cuda_module() -> None:
    for name in npu.__all__:
        value = getattr(npu, name)
        if not (callable(value) and hasattr(torch.cuda, name)):
            continue
        if name in ("Stream", "device"):
            value = translation.class_with_any_device(value)
        elif not isinstance(value, type):
            value = with_any_device(value)
        for module in (torch.cuda, torch.cuda.memory, torch.cuda.random):
            if hasattr(module, name):
                setattr(module, name, value)
    torch.cuda.default_generators = npu.default_generators
    torch.cuda.get_device_capability = _capability
    torch.cuda.get_device_properties = with_any_device(_properties)
    npu.Stream.cuda_stream = npu.Stream.npu_stream
    for name in ("mark", "range_end", "range_pop", "range_push", "range_start"):
        setattr(torch.cuda.nvtx, name, _unrecorded)
    # The npu's operators run on the CPU, so its part of a profile has them all.
    profile = torch.autograd.profiler.profile
    _replace(
        profile,
        "__init__",
        with_parameters,
        use_device=lambda name: None if name == "cuda" else name,
    )


def _for_npu_by_default(function: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(function)
    def call(device_type: str = "npu") -> Any:
        return function(device_type)

    return call


def _transfer_autocast() -> None:
    _replace(torch.autocast, "__init__", with_parameters, device_type=device)
    _replace(torch.amp.GradScaler, "__init__", with_parameters, device=device)
    for name in ("custom_fwd", "custom_bwd"):
        _replace(torch.amp, name, with_any_device)
    for name in _AUTOCAST_STATE.split():
        _replace(torch, name, with_any_device)
    _replace(torch, "is_autocast_enabled", _for_npu_by_default)
    torch.get_autocast_gpu_dtype = functools.partial(torch.get_autocast_dtype, "npu")


def _transfer_distributed() -> None:
    for name in ("init_process_group", "new_group"):
        _replace(distributed_c10d, name, with_parameters, backend=backend, device_id=device)
        setattr(dist, name, getattr(distributed_c10d, name))
    for name in ("broadcast_object_list", "recv_object_list", "send_object_list"):
        _replace(dist, name, with_parameters, device=device)
    _replace(dist, "get_default_backend_for_device", with_any_device)
    dist.is_nccl_available = dist.is_hccl_available
    _replace(dist.ProcessGroup, "_get_backend", with_any_device)
    _replace(device_mesh, "init_device_mesh", with_parameters, device_type=device)
    dist.init_device_mesh = device_mesh.init_device_mesh
    _replace(device_mesh.DeviceMesh, "__init__", with_parameters, device_type=device)
    _data_parallel.install()
    _replace(
        torch.nn.DataParallel, "__init__", with_parameters, device_ids=device, output_device=device
    )
    ddp = torch.nn.parallel.DistributedDataParallel
    _replace(ddp, "__init__", with_parameters, device_ids=device, output_device=device)
    _replace(fsdp.FullyShardedDataParallel, "__init__", with_parameters, device_id=device)


_transfer_tensors()
_transfer_checkpoints()
_transfer_cuda_module()
_transfer_autocast()
_transfer_distributed()
