"""Lets an unedited forward pass run on meta tensors, quickly.

Small tensors that derive from no parameter, such as masks and positions, also have their values
computed on the CPU, so that a model can branch on them.
"""

import contextlib
import functools
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

from shoal._layouts import LayoutError
from shoal._tensor import DistTensor, collectives

aten = torch.ops.aten

_MOST_VALUES = 1 << 20
_MOST_RESULTS = 1 << 15
_CPU, _META = torch.device("cpu"), torch.device("meta")
# Maps a call to the shapes, strides and types of its results. Many meta kernels are slow Python.
_results: dict[Any, Any] = {}


def stand_in(tensor: Tensor, keep_values: bool) -> Tensor:
    """A meta tensor like this one, outside its graph. It has the whole shape of a DistTensor."""
    if type(tensor) is DistTensor or tensor.layout != torch.strided:
        return torch.empty(tensor.shape, dtype=tensor.dtype, device=_META)
    found = torch.empty_like(tensor.detach(), device=_META)
    if keep_values and tensor.numel() <= _MOST_VALUES and (real := values_of(tensor)) is not None:
        _set_values(found, real.detach())
    return found


def values_of(tensor: Tensor) -> Tensor | None:
    """A real tensor, in which writes to a meta one are repeated. None if its values are unknown."""
    if not tensor.is_meta:
        return tensor
    memory = getattr(tensor.untyped_storage(), "_known_values", None)
    if memory is None or memory.nbytes() != tensor.untyped_storage().nbytes():
        return None if tensor.numel() else torch.empty_like(tensor, device=_CPU)
    real = torch.empty(0, dtype=tensor.dtype, device=_CPU)
    return real.set_(memory, tensor.storage_offset(), tensor.shape, tensor.stride())


def _set_values(tensor: Tensor, real: Tensor) -> None:
    copy = torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=_CPU)
    tensor.untyped_storage()._known_values = copy.copy_(real).untyped_storage()


def _signature(value: Any, tensors: list[Tensor]) -> Any:
    """What a meta kernel can see of an argument. Also collects the tensors in it."""
    if isinstance(value, Tensor):
        tensors.append(value)
        return value.shape, value.stride(), value.dtype, value.is_meta
    if isinstance(value, tuple | list):
        return tuple([_signature(each, tensors) for each in value])
    return type(value), value


class _Operator:
    """What an operator's schema and tags say."""

    def __init__(self, func: Any) -> None:
        schema, tags = func._schema, func.tags
        name = schema.name.partition("::")[2]
        self.writes = [
            (index, each.name)
            for index, each in enumerate(schema.arguments)
            if each.alias_info and each.alias_info.is_write
        ]
        self.is_view = func.is_view or torch.Tag.inplace_view in tags or name == "_unsafe_view"
        self.is_random = torch.Tag.nondeterministic_seeded in tags
        self.ignores_values = name.startswith("new_") or name.endswith("_like")
        self.is_blank = "empty" in name
        self.needs_values = bool(
            {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & {*tags}
        )
        self.returns_first = name.endswith("_") and len(schema.returns) == 1
        self.can_be_cached = func.namespace == "aten" and (not self.writes or self.returns_first)


_operator = functools.cache(_Operator)


class _Kernels(TorchDispatchMode):  # type: ignore[misc]
    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, operator = kwargs or {}, _operator(func)
        if DistTensor in types:
            # Autograd detaches what a Function saves. Calling `func` would look like a user's call.
            return NotImplemented
        if operator.is_view or types:
            return func(*args, **kwargs)
        tensors: list[Tensor] = []
        key = func, _signature(args, tensors), *kwargs, _signature([*kwargs.values()], tensors)
        device = kwargs.get("device")
        if device != _META and not any(each.is_meta for each in tensors):
            return func(*args, **kwargs)
        known = not operator.is_random and all(values_of(each) is not None for each in tensors)
        if func is aten._to_copy.default and device not in (None, _META):
            if known:
                return _on_values(func, args, kwargs)
            kwargs = kwargs | {"device": _META}
        if operator.needs_values:
            if known:
                return tree_map_only(
                    Tensor, lambda x: stand_in(x, True), _on_values(func, args, kwargs)
                )
            if func is aten._local_scalar_dense.default:
                return _assumed_value(args[0])
            if func is aten.index.Tensor:
                # A mask whose values are known gives the result's shape.
                args = args[0], _as_indices(args[1])
                return func(*args)
        result = _run(func, args, kwargs, key) if operator.can_be_cached else func(*args, **kwargs)
        _follow_values(func, args, kwargs, result, known)
        return result


def _run(func: Any, args: Any, kwargs: Any, call: Any) -> Any:
    key = call, torch.get_default_dtype()
    try:
        described = _results.get(key)
    except TypeError:
        return func(*args, **kwargs)
    if described is None:
        result = func(*args, **kwargs)
        several = result if type(result) is tuple else (result,)
        if all(type(x) is Tensor and x.is_meta and x.layout == torch.strided for x in several):
            if len(_results) >= _MOST_RESULTS:
                _results.clear()
            _results[key] = several is result, [(x.shape, x.stride(), x.dtype) for x in several]
        return result
    if _operator(func).writes:
        return args[0]
    is_tuple, shapes = described
    made = [torch.empty_strided(*where, dtype=dtype, device=_META) for *where, dtype in shapes]
    return tuple(made) if is_tuple else made[0]


def _on_values(func: Any, args: Any, kwargs: Any) -> Any:
    def real(value: Any) -> Any:
        if isinstance(value, Tensor):
            return values_of(value)
        return _CPU if isinstance(value, torch.device) and value == _META else value

    args, kwargs = tree_map(real, (args, kwargs))
    return func(*args, **kwargs)


def _follow_values(func: Any, args: Any, kwargs: Any, result: Any, known: bool) -> None:
    """Computes the values of a call's results if it can, and forgets those that it overwrote."""
    operator = _operator(func)
    if operator.ignores_values or operator.is_blank:
        exact = isinstance(result, Tensor) and result.is_meta and not result.is_floating_point()
        if exact and result.numel() <= _MOST_VALUES and not operator.is_random:
            _set_values(result, func(*args, **kwargs | {"device": _CPU}))
        return
    if known:
        results = [x for x in tree_leaves(result) if isinstance(x, Tensor)]
        if all(each.is_meta and each.numel() <= _MOST_VALUES for each in results):
            # The CPU may lack a kernel, or refuse values that stand for those of other ranks.
            with contextlib.suppress(RuntimeError, IndexError):
                found = [x for x in tree_leaves(_on_values(func, args, kwargs)) if x is not None]
                for each, real in zip(results, () if operator.writes else found, strict=False):
                    _set_values(each, real)
                return
    for index, name in operator.writes:
        for each in tree_leaves(args[index] if index < len(args) else kwargs.get(name)):
            if isinstance(each, Tensor) and each.is_meta:
                each.untyped_storage()._known_values = None
    if func.overloadpacket is aten.all:
        result.untyped_storage()._likely_true = True


def _assumed_value(scalar: Tensor) -> Any:
    """Checks of activations, as for NaN, usually find that all are well and that none is amiss."""
    if scalar.dtype != torch.bool and not scalar.is_floating_point():
        raise LayoutError("it reads an integer that depends on the weights' values")
    if dry_run := collectives.current_dry_run.get():
        dry_run.assumed_values = True
    return hasattr(scalar.untyped_storage(), "_likely_true") if scalar.dtype == torch.bool else 1.0


def _as_indices(indices: list[Tensor | None]) -> list[Tensor | None]:
    found: list[Tensor | None] = []
    for each in indices:
        if each is None or each.dtype not in (torch.bool, torch.uint8):
            found.append(each)
        elif (mask := values_of(each)) is None:
            raise LayoutError("it selects by a mask that depends on the weights' values")
        else:
            found += mask.nonzero().to(_META).unbind(1)
    return found


def _fused_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor | None:
    """The kernel that the CPU would take, if it is the fused one. On meta tensors PyTorch takes the
    other, which saves all the attention weights."""
    operands = query, key, value
    if dropout_p or (attn_mask is not None and attn_mask.requires_grad):
        return None
    if any(x.ndim != 4 or x.stride(-1) != 1 or not x.numel() for x in operands):
        return None
    if len({(x.shape[0], x.shape[3], enable_gqa or x.shape[1]) for x in operands}) > 1:
        return None
    if attn_mask is not None and attn_mask.dtype == torch.bool:
        attn_mask = torch.empty_like(attn_mask, dtype=query.dtype)
    kernel = aten._scaled_dot_product_flash_attention_for_cpu
    return kernel(*operands, 0.0, is_causal, attn_mask=attn_mask, scale=scale)[0]


class MetaOperands(TorchFunctionMode):  # type: ignore[misc]
    """In this block real tensors may meet meta ones, and known values may be read."""

    def __enter__(self) -> "MetaOperands":
        self._kernels = _Kernels().__enter__()
        super().__enter__()
        return self

    def __exit__(self, *error: Any) -> None:
        super().__exit__(*error)
        self._kernels.__exit__(*error)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if kwargs or len(args) != 1 or not isinstance(args[0], Tensor):
            args, kwargs = _on_one_device(args, kwargs)
        elif func is Tensor.numpy and type(args[0]) is Tensor:
            args = (args[0].cpu(),)
        if func is functional.scaled_dot_product_attention:
            if DistTensor in types:
                # The handler's call on the local tensors must come here too.
                super().__enter__()
                try:
                    return DistTensor.__torch_function__(func, types, args, kwargs)
                finally:
                    super().__exit__(None, None, None)
            if (fused := _fused_attention(*args, **kwargs)) is not None:
                return fused
        return func(*args, **kwargs)


def _on_one_device(args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    devices = {
        (each._local if type(each) is DistTensor else each).is_meta
        for value in (*args, *kwargs.values())
        for each in (value if isinstance(value, tuple | list) else (value,))
        if isinstance(each, Tensor)
    }
    if len(devices) < 2:
        return args, kwargs

    def moved(tensor: Tensor) -> Tensor:
        # No gradient may reach a real parameter.
        return tensor if tensor.is_meta else tensor.detach().to(_META)

    return tree_map_only(Tensor, moved, args), tree_map_only(Tensor, moved, kwargs)
