"""The class `DistTensor`, and the conversions between it and plain tensors.

Saved files refer to this module by name (see serialization.py), so it must not be renamed.
"""

import copy
import operator
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from shoal._layouts import Layout, LayoutError, checked, integers
from shoal._tensor import collectives
from shoal._tensor.aliasing import ViewSource, version_of
from shoal._tensor.redistribution import Redistributor, redistributor
from shoal._tensor.reduced import InGraph, Reduction, Values, expose, is_given
from shoal._tensor.spec import Spec, replicated, spec_of
from shoal._tensor.tags import OWN, UNKNOWN, TagState, derive_tags, tag_of


class DistTensor(Tensor):  # type: ignore[misc]
    """A tensor that lies on a mesh. torch's functions, methods and operators work on it, with the
    whole tensor's shape and indices. All ranks of the mesh must make the same calls in one order.

    `DistTensor(local, layout, shape)` takes this rank's part as it is, and is differentiable.
    """

    _local: Tensor
    _spec: Spec
    _view_source: ViewSource | None = None
    _tags: TagState = UNKNOWN
    _reduction: Reduction | None = None
    _in_graph: InGraph | None = None
    # Set on the parameters that `parallelize` shards. Products with them are reduced at once.
    _reduces_products = False
    _is_grouped = False  # Set on the results of grouped products.
    # Set on what a torch.autograd.Function gets or saves (see functions.py).
    _stands_in = False
    _saved_version: int | None = None
    __torch_function__: Any

    def __new__(cls, local: Tensor, layout: Layout, shape: Sequence[int]) -> "DistTensor":
        rank = collectives.own_rank(checked(layout).mesh)
        spec = spec_of(integers(shape, "a tensor's shape"), layout, rank)
        if _plain(local).shape != spec.local_shape:
            raise LayoutError(
                f"rank {rank} must hold {spec.local_shape} of a tensor of {tuple(spec.shape)} "
                f"with the layout [{layout}], not {tuple(local.shape)}"
            )
        if spec.partial_axes:
            expose(local, given=True)
        return _with_new_tag(wrap(local, spec.strided_like(local) if spec.replicated else spec))

    def __init__(self, local: Tensor, layout: Layout, shape: Sequence[int]) -> None:
        pass

    @property
    def local(self) -> Tensor:
        """This rank's part, which is differentiable. It is no copy. The parts of a float16 sum or
        product are of float32."""
        if self._spec.partial_axes:
            expose(self._local)
        return local_of(self)

    @property
    def sharding(self) -> Layout:
        return self._spec.layout

    # Models read these so often that a Python function would cost too much.
    shape: Any = property(operator.attrgetter("_spec.shape"))
    device: Any = property(operator.attrgetter("_local.device"))

    @property
    def dtype(self) -> torch.dtype:
        return torch.float16 if self._spec.upcast else self._local.dtype

    @property
    def ndim(self) -> int:
        return len(self._spec.shape)

    def full(self) -> Tensor:
        """The whole tensor, as a new plain one on every rank. Its gradient must be the same on all
        of them."""
        source = _source_for(self, self._spec.whole)
        return _moved_copy(local_of(source), source._spec, self._spec.whole, self._tags[OWN])

    def redistribute(self, layout: Layout) -> "DistTensor":
        """The same values in another layout on the same mesh, whatever the policy."""
        if checked(layout) == self._spec.layout:
            return self
        target = self._spec.with_layout(layout)
        target = target.with_upcast(self._spec.upcast and bool(target.partial_axes))
        source = _source_for(self, target)
        moved = wrap(_moved_copy(local_of(source), source._spec, target, self._tags[OWN]), target)
        moved._tags = derive_tags(self, target.tag, counted=False)
        return moved

    @staticmethod
    def from_dtensor(tensor: Any) -> "DistTensor":
        """Shares the memory of a `DTensor`, unless it has a placement that no layout matches."""
        from shoal._tensor import dtensor

        return DistTensor(*dtensor.take_apart(tensor))

    def to_dtensor(self, device_mesh: Any = None) -> Any:
        """Shares this tensor's memory, unless it has cuts or segments, or axes out of the mesh's
        order on one dimension. Without a `DeviceMesh`, this makes one."""
        from shoal._tensor import dtensor

        tensor, grid = self, dtensor.device_mesh_for(self._spec, self.device.type, device_mesh)
        if self._spec.upcast:
            # A DTensor could hold the parts of a float16 sum only in float16.
            reduced = self._spec.without_partial.with_upcast(False)
            tensor = wrap(redistributor(self._spec, reduced).run(self.local), reduced)
        tensor = tensor.redistribute(dtensor.nearest_layout(tensor._spec))
        return dtensor.assemble(tensor.local, tensor._spec, grid)

    def __repr__(self) -> str:
        """Shows only this rank's part, so that one rank can print alone."""
        return f"DistTensor({tuple(self.shape)}, [{self.sharding}], local={self._local!r})"

    def _repr_svg_(self) -> str:
        return self.sharding.svg(self.shape)

    @property
    def __cuda_array_interface__(self) -> None:
        raise AttributeError("a DistTensor is not one array. Use `.local` or `.full()`")

    def __format__(self, form: str) -> str:
        if not self.shape and (form or self._spec.replicated):
            return format(self.item(), form)
        return object.__format__(self, form)

    def __copy__(self) -> "DistTensor":
        duplicate = wrap(self._local.detach().requires_grad_(self._local.requires_grad), self._spec)
        duplicate.__dict__ = self.__dict__ | duplicate.__dict__
        return duplicate

    def __deepcopy__(self, memo: dict[int, Any]) -> "DistTensor":
        duplicate = memo[id(self)] = wrap(copy.deepcopy(local_of(self), memo), self._spec)
        duplicate.__dict__ = copy.deepcopy(self.__dict__, memo)
        return duplicate

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.ops.aten.detach.default:
            source, local = args[0], args[0]._local.detach()
            if not (source._stands_in or _in_graph(source)):
                # Autograd unpacks a checkpoint's input so, and then restores only the wrapper.
                local.requires_grad_(source._local.requires_grad)
            detached, saved = wrap(local, source._spec), source._saved_version
            detached._saved_version = version_of(local) if saved is None else saved
            return detached
        if func is torch.ops.aten._has_compatible_shallow_copy_type.default:
            return all(type(each) is DistTensor for each in args)
        # Registering a parametrization sets a weight to itself.
        if func is torch.ops.aten.set_.source_Tensor and args[0] is args[1]:
            return args[0]
        # Autograd itself gives a Function's gradients their inputs' types and shapes.
        if func in _ON_GRADIENTS and _in_backward_pass() and not args[0].requires_grad:
            return _ON_GRADIENTS[func](*args, **kwargs or {})
        raise LayoutError(
            f"{func} reached a DistTensor from C++, as under the transforms of torch.func, where "
            "no rule applies. Pass `.local` or `.full()`. If transformers' Trainer did this, "
            "call `shoal.prepare_trainer(trainer)` first. If DDP did, train without it: "
            '`parallelize` splits the batch along a mesh axis "dp"'
        )


# True in the forward pass of a Function that functions.py watches over.
in_function = ContextVar("shoal.in_function", default=False)
_ON_GRADIENTS: dict[Any, Callable[..., "DistTensor"]] = {
    torch.ops.aten._to_copy.default: lambda x, dtype=None, device=None, **_: x.to(device, dtype),
    torch.ops.aten.sum.dim_IntList: Tensor.sum,
    torch.ops.aten.sum.default: Tensor.sum,
    torch.ops.aten.view.default: Tensor.reshape,
}
_READ = tag_of("read")
_make_wrapper = Tensor._make_wrapper_subclass
_outside_function = torch._C._is_fwd_grad_enabled
_in_graph = torch._C._any_requires_grad
_transformed = torch._C._are_functorch_transforms_active
_storage_of = torch._C._storage_id
_forbid_access = torch._C._set_storage_data_ptr_access_error_msg
NO_FORWARD_MODE = (
    "forward-mode differentiation (forward_ad, jvp) does not work on a DistTensor. Use "
    "torch.autograd.functional.jvp, or apply it to `.full()`"
)
_NO_MEMORY = "a DistTensor cannot be another tensor's .data. Make a Parameter of it, or use .local"


def wrap(local: Tensor, spec: Spec) -> DistTensor:
    dtype = local.dtype
    if spec.upcast:
        # Autocast or a complex factor may have given another type.
        dtype, spec = (
            (torch.float16, spec) if dtype == torch.float32 else (dtype, spec.with_upcast(False))
        )
    tensor: DistTensor = _make_wrapper(DistTensor, spec.shape, dtype=dtype, device=local.device)
    # `plain.data = tensor` cannot be intercepted, and its next use would read a null pointer.
    _forbid_access(_storage_of(tensor), _NO_MEMORY)
    tensor._local = local
    tensor._spec = spec
    return tensor


def _with_new_tag(tensor: DistTensor) -> DistTensor:
    tensor._tags = {OWN: collectives.new_tag(tensor._spec)}
    return tensor


def _refuse_transforms(local: Tensor) -> None:
    """Collectives would drop a tangent or a batch dimension."""
    if _transformed():
        raise LayoutError(
            "the transforms of torch.func (grad, vmap, jvp and the others) do not work on a "
            "DistTensor. Use torch.autograd, or apply them to `.full()`"
        )
    if forward_ad.unpack_dual(local).tangent is not None:
        raise LayoutError(NO_FORWARD_MODE)


def local_of(tensor: DistTensor) -> Tensor:
    """Returns the local tensor, after the checks that every use of its values needs."""
    local = tensor._local
    if tensor._view_source:
        tensor._view_source.check_read()
    if forward_ad._current_level >= 0 or _transformed():
        _refuse_transforms(local)
    # Only inference mode and a Function's forward turn forward-mode differentiation off.
    # Only a Function puts a graph on the wrapper itself.
    if _in_graph(tensor) or (
        local.requires_grad and not _outside_function() and not torch.is_inference_mode_enabled()
    ):
        _check_use_by_function(tensor)
    return local


def _in_backward_pass() -> bool:
    return bool(torch._C._current_graph_task_id() != -1)


def _check_use_by_function(tensor: DistTensor) -> None:
    if in_function.get() and not _outside_function():
        return
    if tensor._saved_version not in (None, version_of(tensor._local)):
        raise RuntimeError(
            "a DistTensor that a torch.autograd.Function needs for its gradient has been modified "
            "by an inplace operation"
        )
    if tensor._stands_in or (
        _in_backward_pass() and _outside_function() and not torch.is_grad_enabled()
    ):
        return
    raise LayoutError(
        "a torch.autograd.Function would lose the gradient of a DistTensor. Either its `apply` was "
        "stored before `from shoal import DistTensor` (import that first), or it is differentiated "
        "twice through a result that it saved (apply it to `.local` or `.full()`)"
    )


def reduction_of(tensor: DistTensor) -> Reduction:
    if not (tensor._reduction and tensor._reduction.describes(tensor._local, tensor._spec)):
        tensor._reduction = Reduction(tensor._local, tensor._spec)
    return tensor._reduction


def _standing_for(tensor: DistTensor, values: Values) -> DistTensor:
    """The reduction of a partial tensor, in that tensor's graph."""
    local, spec, (part, target) = tensor._local, tensor._spec, values
    if torch.is_grad_enabled() and local.requires_grad:
        if not (tensor._in_graph and tensor._in_graph.describes(local, values)):
            tensor._in_graph = InGraph(local, spec, values, tensor._tags[OWN])
        part = tensor._in_graph.result
    # The strides of later results follow from those that torch would give the whole.
    reduced = wrap(part, target.strided_like(spec.meta, spec.is_slice))
    reduced._tags = derive_tags(tensor, target.tag, counted=False)
    return reduced


def find_reduction(tensor: DistTensor, for_planning: bool) -> DistTensor | None:
    """The reduced DistTensor that can stand for a partial one, if one has been made."""
    values = tensor._reduction and reduction_of(tensor).find(for_planning)
    return _standing_for(tensor, values) if values else None


def reduce_once(tensor: DistTensor, target: Spec, by_operator: bool) -> DistTensor:
    """A partial tensor in the layout of `target`, which is not partial. The caller must not write
    to the result, since later calls get it too."""
    local_of(tensor)
    values = reduction_of(tensor).reduce(target, tensor._tags[OWN], by_operator)
    return _standing_for(tensor, values)


def _source_for(tensor: DistTensor, target: Spec) -> DistTensor:
    """The tensor, or its reduction if that is the cheaper way to `target`."""
    spec = tensor._spec
    if not spec.partial_axes or target.partial_axes:
        return tensor
    local = local_of(tensor)
    if (reduced := find_reduction(tensor, for_planning=False)) is not None:
        return reduced
    # Between two looks at its own buffers, a program may write to those of only some ranks.
    if target.layout == spec.reduced.layout and not is_given(local):
        return reduce_once(tensor, target, by_operator=False)
    return tensor


def plain_like(value: Any) -> Any:
    """A plain tensor of a DistTensor's type and device. Other values stay as they are."""
    if not isinstance(value, DistTensor):
        return value
    local = value._local
    return local.new_empty([0] * local.ndim, dtype=value.dtype) if value._spec.upcast else local


def read_whole(tensor: DistTensor) -> Tensor:
    """Gathers the whole tensor for a call such as `item`, which one rank may mistakenly make alone.
    The result may be the local tensor itself."""
    # A call that reads values, as of a slice's bounds, must not be cached.
    Redistributor.runs += 1
    local, spec, tag = local_of(tensor), tensor._spec, tensor._tags[OWN]
    if spec.partial_axes and (reduced := find_reduction(tensor, for_planning=False)) is not None:
        local, spec = reduced._local.clone(), reduced._spec
    if not spec.replicated:
        collectives.check_all_ranks_call(spec, local.device, hash((tag, spec.tag, _READ)))
    return redistributor(spec, spec.whole).run(local, tag)


def unwrap(tensor: Tensor, beside: Spec) -> tuple[Tensor, Spec]:
    """Returns the local tensor and spec. A plain tensor is replicated on the mesh of `beside`."""
    if type(tensor) is DistTensor:
        return local_of(tensor), tensor._spec
    spec = replicated(_plain(tensor).shape, beside.mesh, beside.rank)
    return tensor, spec if tensor.is_contiguous() else spec.strided_like(tensor)


def _plain(tensor: object) -> Tensor:
    if isinstance(tensor, DistTensor):
        raise LayoutError("this tensor is distributed already. Call its `redistribute`")
    if hasattr(tensor, "placements"):
        raise LayoutError("convert a DTensor first, with `DistTensor.from_dtensor`")
    if not isinstance(tensor, Tensor) or tensor.layout != torch.strided:
        raise LayoutError(f"a dense torch.Tensor is needed, not {type(tensor).__name__}")
    if forward_ad._current_level >= 0 or _transformed():
        _refuse_transforms(tensor)
    return tensor


def _moved_copy(local: Tensor, source: Spec, target: Spec, tag: int = 0) -> Tensor:
    move = redistributor(source, target)
    if move.copies:
        return move.run(local, tag)
    return local.clone(memory_format=torch.contiguous_format)


def distribute(tensor: Tensor, layout: Layout) -> DistTensor:
    """This rank's part of a tensor that every rank holds whole, copied. Nothing is sent.

    It is differentiable: every rank gets the whole gradient.
    """
    spec = spec_of(_plain(tensor).shape, checked(layout), collectives.own_rank(layout.mesh))
    return _with_new_tag(wrap(_moved_copy(tensor, spec.whole, spec), spec))
