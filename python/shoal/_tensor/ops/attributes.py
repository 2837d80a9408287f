"""Handlers that compute nothing: metadata, conversion to Python values, gradients and hooks."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from shoal._layouts import LayoutError
from shoal._tensor.dispatch import HANDLERS, Function, handles
from shoal._tensor.planning import as_view, end_write, first_spec
from shoal._tensor.redistribution import as_replica, from_replica, redistributor
from shoal._tensor.serialization import staging_buffer
from shoal._tensor.spec import Spec
from shoal._tensor.tags import OWN, tag_of
from shoal._tensor.tensor import (
    NO_FORWARD_MODE,
    DistTensor,
    local_of,
    plain_like,
    read_whole,
    unwrap,
    wrap,
)

_GRADIENT = tag_of("gradient")


@handles(
    """size dim ndim ndimension numel nelement nbytes __len__ is_same_size
    __dir__ _has_compatible_shallow_copy_type _base _is_view"""
)
def _of_the_whole(func: Function, *args: Any, **kwargs: Any) -> Any:
    with torch._C.DisableTorchFunctionSubclass():
        return func(*args, **kwargs)


@handles("stride is_contiguous dim_order", Tensor)
def _of_the_strides(func: Function, tensor: DistTensor, *args: Any, **kwargs: Any) -> Any:
    return func(tensor._spec.meta, *args, **kwargs)


@handles("storage_offset", Tensor)
def _storage_offset(func: Function, tensor: DistTensor) -> int:
    if tensor._spec.replicated and not tensor._view_source:
        return int(func(tensor._local))
    if tensor._spec.is_slice:
        raise LayoutError("a slice of a sharded DistTensor has no storage_offset. Ask its `.local`")
    return 0


@handles("is_set_to", Tensor)
def _is_set_to(func: Function, tensor: Tensor, other: Tensor) -> bool:
    (ours, spec), (theirs, their_spec) = (
        unwrap(each, first_spec([tensor, other])) for each in (tensor, other)
    )
    alike = spec.shape == their_spec.shape and spec.has_strides_of(their_spec.meta)
    return bool(alike and spec.layout == their_spec.layout and func(ours, theirs))


@handles(
    """device get_device is_cpu is_cuda is_xpu is_mps is_meta is_sparse is_sparse_csr is_quantized
    is_mkldnn is_nested is_floating_point is_complex is_signed is_conj is_neg is_inference layout
    is_pinned is_shared is_leaf retain_grad retains_grad _version
    record_stream __dlpack_device__"""
)
def _of_the_local(func: Function, *args: Any, **kwargs: Any) -> Any:
    return func(*(x._local if isinstance(x, DistTensor) else x for x in args), **kwargs)


@handles("requires_grad", Tensor)
def _requires_grad(func: Function, tensor: DistTensor) -> bool:
    """What a Function saved may be in the graph though its local tensor is not."""
    return bool(tensor._local.requires_grad or torch._C._any_requires_grad(tensor))


def _edge_of(local: Tensor) -> tuple[Any, int]:
    """A Function's result shows that Function's node, on which modules put their hooks."""
    node = local.grad_fn
    return node.next_functions[0] if hasattr(node, "leaves_function") else (node, local.output_nr)


handles("grad_fn", Tensor)(lambda _, tensor: _edge_of(tensor._local)[0])
handles("output_nr", Tensor)(lambda _, tensor: _edge_of(tensor._local)[1])


@handles("element_size itemsize result_type")
def _of_the_type(func: Function, *args: Any, **kwargs: Any) -> Any:
    return func(*map(plain_like, args), **{name: plain_like(x) for name, x in kwargs.items()})


@handles("new_empty new_zeros new_ones new_full new_tensor")
def _new_plain(func: Function, like: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    blank = staging_buffer(like, kwargs.get("device")) if func is Tensor.new_empty else None
    if blank is not None:
        return blank
    args, kwargs = tree_map_only(DistTensor, DistTensor.full, (args, kwargs))
    return func(plain_like(like), *args, **kwargs)


@handles("_make_dual", torch)
def _make_dual(func: Function, *args: Any, **kwargs: Any) -> None:
    raise LayoutError(NO_FORWARD_MODE)


@handles("requires_grad_ detach_ share_memory_")
def _on_the_local(func: Function, tensor: DistTensor, *args: Any, **kwargs: Any) -> DistTensor:
    func(tensor._local, *args, **kwargs)
    return tensor


@handles("item tolist numpy __array__ __bool__ __int__ __float__ __complex__ __index__ is_nonzero")
def _as_python(func: Function, tensor: DistTensor, *args: Any, **kwargs: Any) -> Any:
    """These gather the whole value under any policy, as `full` does."""
    whole = read_whole(tensor)
    found = func(whole, *args, **kwargs)
    if hasattr(found, "setflags") and (whole is not tensor._local or tensor._view_source):
        # torch's array shares the tensor's memory. A write to this one would be lost.
        found.setflags(write=found.flags.owndata)
    return found


def _local_part(value: Tensor, spec: Spec) -> Tensor:
    """Returns this rank's part of a plain or distributed value, in the layout of `spec`."""
    local, source = unwrap(value, spec)
    if source.shape != spec.shape:
        raise LayoutError(f"a tensor of {tuple(spec.shape)} is needed, not {tuple(source.shape)}")
    target = source.with_layout(spec.layout).with_upcast(spec.upcast)
    return redistributor(source, target).run(local)


def as_gradient(local: Tensor | None, of: Spec) -> DistTensor | None:
    return None if local is None else wrap(as_replica(local, of), of.without_partial)


def local_gradient(value: Tensor, of: Spec) -> Tensor:
    return from_replica(_local_part(value, of.without_partial), of)


@handles("grad _grad", Tensor)
def _get_gradient(func: Function, tensor: DistTensor) -> DistTensor | None:
    if (gradient := as_gradient(tensor._local.grad, tensor._spec)) is not None:
        gradient._tags = {OWN: hash((tensor._spec.tag, _GRADIENT))}
    return gradient


def _set_gradient(func: Function, tensor: Tensor, value: Tensor | None = None) -> None:
    tensor._local.grad = None if value is None else local_gradient(value, tensor._spec)


@handles("data", Tensor)
def _get_data(func: Function, tensor: DistTensor) -> DistTensor:
    return as_view("data", local_of(tensor).data, tensor._spec, tensor, copied=False)


def _set_data(func: Function, tensor: DistTensor, value: Tensor) -> None:
    if not isinstance(tensor, DistTensor):
        raise LayoutError("a plain tensor's .data cannot be a DistTensor. Make a new Parameter")
    given, source = unwrap(value, tensor._spec)
    spec = tensor._spec.compact.with_upcast(source.upcast)
    local = _local_part(value, spec)
    # Invalidates the emulated views of the old memory.
    end_write(wrap(tensor._local, tensor._spec))
    tensor._local.data = local
    shares = local is given
    tensor._spec = source if shares else spec
    tensor._view_source = getattr(value, "_view_source", None) if shares else None
    # C++ reads the wrapper's own type and device, as when optimisers group their parameters.
    with torch._C.DisableTorchFunctionSubclass():
        func(tensor, wrap(tensor._local, tensor._spec))


HANDLERS[Tensor.grad.__set__] = HANDLERS[Tensor.grad.__delete__] = _set_gradient
HANDLERS[Tensor.data.__set__] = _set_data
HANDLERS[Tensor.requires_grad.__set__] = _of_the_local


@handles("register_hook")
def _register_hook(func: Function, tensor: DistTensor, hook: Callable[[Any], Any]) -> Any:
    spec = tensor._spec

    def on_local(gradient: Tensor) -> Tensor | None:
        changed = hook(as_gradient(gradient, spec))
        return None if changed is None else local_gradient(changed, spec)

    return tensor._local.register_hook(on_local)


@handles("register_post_accumulate_grad_hook")
def _register_late_hook(func: Function, tensor: DistTensor, hook: Callable[[Tensor], Any]) -> Any:
    return tensor._local.register_post_accumulate_grad_hook(lambda _: hook(tensor))


def _locals(tensors: Any) -> Any:
    return tree_map_only(DistTensor, local_of, tensors)


def _seeds(outputs: Any, gradients: Any) -> list[Tensor | None]:
    """The local gradients that a backward pass starts from."""
    if gradients is None or isinstance(gradients, Tensor):
        gradients = [gradients] * len(outputs)
    seeds = []
    for output, gradient in zip(outputs, gradients, strict=True):
        if gradient is None and isinstance(output, DistTensor):
            if output.numel() != 1:
                raise RuntimeError("grad can be implicitly created only for scalar outputs")
            gradient = torch.ones_like(output._local)
        elif isinstance(output, DistTensor):
            gradient = local_gradient(gradient, output._spec)
        elif isinstance(gradient, DistTensor):
            gradient = _local_part(gradient, first_spec([gradient]).whole)
        seeds.append(gradient)
    return seeds


@handles("backward", Tensor)
def _backward(func: Function, tensor: Tensor, gradient: Any = None, **options: Any) -> None:
    _backward_of_many(torch.autograd.backward, [tensor], gradient, **options)


@handles("backward", torch.autograd)
def _backward_of_many(
    func: Function, tensors: Any, grad_tensors: Any = None, **options: Any
) -> None:
    func(_locals(tensors), _seeds(tensors, grad_tensors), **_locals(options))


@handles("grad", torch.autograd)
def _grad(
    func: Function, outputs: Any, inputs: Any, grad_outputs: Any = None, **options: Any
) -> Any:
    found = func(_locals(outputs), _locals(inputs), _seeds(outputs, grad_outputs), **options)
    return tuple(
        as_gradient(gradient, of._spec) if isinstance(of, DistTensor) else gradient
        for gradient, of in zip(found, inputs, strict=True)
    )
