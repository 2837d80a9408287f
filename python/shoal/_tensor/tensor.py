"""The class, and the explicit ways in and out of it."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from shoal._layouts import Layout, LayoutError, checked, integers
from shoal._tensor import wire
from shoal._tensor.routes import route
from shoal._tensor.spec import Spec, replicated, spec_of


class Origin:
    """What a view would share memory with, had it not taken a redistribution to make."""

    def __init__(self, op: str, base: Tensor) -> None:
        self.op, self._base, self._version = op, base, self._version_of(base)

    @staticmethod
    def _version_of(base: Tensor) -> int:
        return 0 if base.is_inference() else int(base._version)

    def check_read(self) -> None:
        if self._version_of(self._base) != self._version:
            raise LayoutError(
                f"this result of {self.op} is a copy and not a view, and its source has since "
                f"changed in place. Call {self.op} again, or clone its result first"
            )

    def refuse_write(self) -> None:
        raise LayoutError(
            f"this result of {self.op} is a copy and not a view, so a change in place would not "
            "reach its source. Clone it first, or redistribute the source"
        )


class DistTensor(Tensor):  # type: ignore[misc]
    """A tensor that lies on a mesh. torch's functions, methods and operators work on it, with the
    whole tensor's shape and indices. All ranks of the mesh must make the same calls in one order.

    `DistTensor(local, layout, shape)` takes this rank's part as it is, and is differentiable.
    """

    _local: Tensor
    _spec: Spec
    _origin: Origin | None = None
    __torch_function__: Any

    def __new__(cls, local: Tensor, layout: Layout, shape: Sequence[int]) -> "DistTensor":
        rank = wire.own_rank(checked(layout).mesh)
        spec = spec_of(integers(shape, "a tensor's shape"), layout, rank)
        if _plain(local).shape != spec.local_shape:
            raise LayoutError(
                f"rank {rank} must hold {spec.local_shape} of a tensor of {tuple(spec.shape)} "
                f"with the layout [{layout}], not {tuple(local.shape)}"
            )
        return wrap(local, spec)

    def __init__(self, local: Tensor, layout: Layout, shape: Sequence[int]) -> None:
        pass

    @property
    def local(self) -> Tensor:
        """This rank's part, which is differentiable. It is no copy."""
        return local_of(self)

    @property
    def layout(self) -> Layout:
        return self._spec.layout

    @property
    def shape(self) -> torch.Size:
        return self._spec.shape

    @property
    def dtype(self) -> torch.dtype:
        return self._local.dtype

    def full(self) -> Tensor:
        """The whole tensor, as a new plain one on every rank. Its gradient must be the same on all
        of them."""
        return _copy_along(local_of(self), self._spec, self._spec.whole)

    def redistribute(self, layout: Layout) -> "DistTensor":
        """The same values in another layout on the same mesh, whatever the policy."""
        if checked(layout) == self.layout:
            return self
        target = self._spec.laid_out(layout)
        return wrap(_copy_along(local_of(self), self._spec, target), target)

    @staticmethod
    def from_dtensor(tensor: Any) -> "DistTensor":
        """Shares the memory of a `DTensor`, unless it has a placement that no layout matches."""
        from shoal._tensor import dtensor

        return dtensor.convert_from(tensor)

    def to_dtensor(self, device_mesh: Any = None) -> Any:
        """Shares this tensor's memory, unless it has cuts or segments, or axes out of the mesh's
        order on one dimension. Without a `DeviceMesh`, this makes one."""
        from shoal._tensor import dtensor

        return dtensor.convert_to(self, device_mesh)

    def __repr__(self) -> str:
        """Shows only this rank's part, so that one rank can print alone."""
        return f"DistTensor({tuple(self.shape)}, [{self.layout}], local={self._local!r})"

    def _repr_svg_(self) -> str:
        return self.layout.svg(self.shape)

    @property
    def __cuda_array_interface__(self) -> None:
        raise AttributeError("a DistTensor is not one array. Use `.local` or `.full()`")

    def __format__(self, form: str) -> str:
        if not self.shape and (form or self._spec.replicated):
            return format(self.item(), form)
        return object.__format__(self, form)

    def __deepcopy__(self, memo: dict[int, Any]) -> "DistTensor":
        twin = wrap(self._local.__deepcopy__(memo), self._spec)
        twin.__dict__ = self.__dict__ | twin.__dict__ | {"_origin": None}
        return twin

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        parts = self._local, self.layout, tuple(self.shape), self._spec.rank
        return _unpickle, (_PICKLE_VERSION, *parts, hasattr(self, "_is_param"))

    @classmethod
    def __torch_dispatch__(
        cls, func: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> "DistTensor":
        if func is torch.ops.aten.detach.default:
            return wrap(args[0]._local.detach(), args[0]._spec)
        raise LayoutError(
            f"{func} reached a DistTensor from C++, where no rule applies. "
            "Pass `.local` or `.full()`"
        )


_PICKLE_VERSION = 1
_make_wrapper = Tensor._make_wrapper_subclass
_outside_function = torch._C._is_fwd_grad_enabled
_in_graph = torch._C._any_requires_grad
_storage_of = torch._C._storage_id
_forbid_access = torch._C._set_storage_data_ptr_access_error_msg
_NO_MEMORY = "a DistTensor cannot be another tensor's .data. Make a Parameter of it, or use .local"


def _unpickle(version: int, *parts: Any) -> DistTensor:
    """Saved files name this function and its module, so it must stay here."""
    if version != _PICKLE_VERSION:
        raise LayoutError(f"this DistTensor was saved in format {version}, by a newer Shoal")
    local, layout, shape, rank, is_parameter = parts
    tensor = DistTensor(local, layout, shape)
    if tensor._spec.intervals != spec_of(shape, layout, rank).intervals or (
        layout.partial and rank != tensor._spec.rank
    ):
        raise LayoutError(f"rank {tensor._spec.rank} cannot load the part that rank {rank} saved")
    if is_parameter:
        tensor._is_param = True
    return tensor


def wrap(local: Tensor, spec: Spec) -> DistTensor:
    tensor: DistTensor = _make_wrapper(
        DistTensor, spec.shape, dtype=local.dtype, device=local.device
    )
    # `plain.data = tensor` asks nobody, and its next use would read a null pointer.
    _forbid_access(_storage_of(tensor), _NO_MEMORY)
    tensor._local = local
    tensor._spec = spec
    return tensor


def local_of(tensor: DistTensor) -> Tensor:
    """For every use of a tensor's values."""
    local = tensor._local
    if tensor._origin:
        tensor._origin.check_read()
    # Only inference mode and a Function's forward turn forward-mode differentiation off.
    # Only a Function's result has a graph on the wrapper itself, where no backward pass looks.
    if _in_graph(tensor) or (
        local.requires_grad and not _outside_function() and not torch.is_inference_mode_enabled()
    ):
        raise LayoutError(
            "a torch.autograd.Function would lose the gradient of a DistTensor. Apply it to "
            "`.local` or `.full()`; for checkpoints, pass use_reentrant=False"
        )
    return local


def parts_of(tensor: Tensor, beside: Spec) -> tuple[Tensor, Spec]:
    """A plain tensor counts as replicated."""
    if type(tensor) is DistTensor:
        return local_of(tensor), tensor._spec
    return _plain(tensor), replicated(tensor.shape, beside.mesh, beside.rank)


def _plain(tensor: object) -> Tensor:
    if isinstance(tensor, DistTensor):
        raise LayoutError("this tensor is distributed already. Call its `redistribute`")
    if hasattr(tensor, "placements"):
        raise LayoutError("convert a DTensor first, with `DistTensor.from_dtensor`")
    if not isinstance(tensor, Tensor) or tensor.layout != torch.strided:
        raise LayoutError(f"a dense torch.Tensor is needed, not {type(tensor).__name__}")
    return tensor


def _copy_along(local: Tensor, source: Spec, target: Spec) -> Tensor:
    way = route(source, target)
    return way.run(local) if way.steps else local.clone()


def distribute(tensor: Tensor, layout: Layout) -> DistTensor:
    """This rank's part of a tensor that every rank holds whole, copied. Nothing is sent.

    It is differentiable: every rank gets the whole gradient.
    """
    spec = spec_of(_plain(tensor).shape, checked(layout), wire.own_rank(layout.mesh))
    return wrap(_copy_along(tensor, spec.whole, spec), spec)
