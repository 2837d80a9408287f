"""Lets a `torch.autograd.Function` take and give DistTensors, as modules' backward hooks and
reentrant checkpoints do.

Autograd runs on the local tensors, but a Function records its node on the objects that it is given.
So each DistTensor is given as a stand-in that is itself in the graph, and each result is taken out
of it again. Between those two, the graph's gradients are DistTensors.
"""

import functools
from typing import Any

import torch
from torch import Tensor
from torch.nn.modules._functions import BackwardHookFunction

from shoal._tensor.aliasing import version_of
from shoal._tensor.dynamo import skip_all_frames, skip_frame
from shoal._tensor.ops.attributes import as_gradient, local_gradient
from shoal._tensor.planning import end_write
from shoal._tensor.spec import Spec
from shoal._tensor.tensor import DistTensor, in_function, local_of, wrap

_in_graph = torch._C._any_requires_grad


def _plain(gradient: Any) -> Any:
    return gradient.full() if type(gradient) is DistTensor else gradient


class _Enter(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    @skip_all_frames
    def forward(ctx: Any, local: Tensor, spec: Spec | None) -> Tensor:
        ctx.spec = spec
        ctx.set_materialize_grads(False)
        return local.detach() if spec is None else wrap(local, spec)

    @staticmethod
    @skip_all_frames
    def backward(ctx: Any, gradient: Tensor | None) -> tuple[Tensor | None, None]:
        if gradient is None or ctx.spec is None:
            return _plain(gradient), None
        return local_gradient(gradient, ctx.spec), None


class _Leave(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(ctx: Any, result: DistTensor) -> Tensor:
        ctx.spec, ctx.leaves_function = result._spec, True
        return result._local.detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor | None:
        return as_gradient(gradient, ctx.spec)


def _like(tensor: DistTensor, new: DistTensor) -> DistTensor:
    """A reduction or a view that is known for one place in the graph does not hold for another."""
    stale = "_local", "_spec", "_reduction", "_in_graph", "_saved_version", "_stands_in"
    new.__dict__.update((key, x) for key, x in vars(tensor).items() if key not in stale)
    return new


@skip_all_frames
def _entering(value: Any) -> Any:
    if type(value) is not DistTensor or not value.requires_grad:
        return value
    stand_in = _like(value, _Enter.apply(local_of(value), value._spec))
    stand_in._stands_in = True
    return stand_in


@skip_all_frames
def _leaving(result: Any, originals: dict[int, DistTensor]) -> Any:
    if type(result) is not DistTensor:
        return result
    if not _in_graph(result):
        # A view that was made without a graph still says that it needs a gradient.
        detached = result._local.requires_grad
        return _like(result, wrap(result._local.detach(), result._spec)) if detached else result
    local = _Leave.apply(result)
    if (original := originals.get(id(result))) is None:
        return _like(result, wrap(local, result._spec))
    # The Function changed its input in place. The copy moves nothing, but enters the graph.
    with torch.autograd._unsafe_preserve_version_counter(local):
        original._local.copy_(local)
    return end_write(original)


@skip_all_frames
def _make_gradients_plain(results: Any, are_plain: list[bool]) -> None:
    """A plain input's gradient may have been computed from a DistTensor."""

    def convert(gradients: Any, _: Any) -> tuple[Any, ...]:
        pairs = zip(gradients, are_plain, strict=True)
        return tuple(_plain(each) if is_plain else each for each, is_plain in pairs)

    with torch._C.DisableTorchFunctionSubclass():
        nodes = [each.grad_fn for each in results if isinstance(each, Tensor)]
    if any(are_plain) and (node := next(filter(None, nodes), None)):
        node.register_hook(convert)


@skip_frame
def _apply(descriptor: Any, cls: type, /, *args: Any, **kwargs: Any) -> Any:
    apply, is_hook = descriptor.__get__(None, cls), cls is BackwardHookFunction
    given, originals = [*args, *kwargs.values()], {}
    if torch.is_grad_enabled() and (is_hook or DistTensor in map(type, given)):
        entered = list(map(_entering, given))
        originals = {id(x): old for x, old in zip(entered, given, strict=True) if x is not old}
        if is_hook:
            # The user's hook comes after any of ours, and may return a DistTensor.
            entered = [
                _Enter.apply(x, None) if type(x) is not DistTensor and x.requires_grad else x
                for x in entered
            ]
        kwargs = dict(zip(kwargs, entered[len(args) :], strict=True))
        args = tuple(entered[: len(args)])
    token = in_function.set(True)
    try:
        output = apply(*args, **kwargs)
    finally:
        in_function.reset(token)
    results = output if isinstance(output, tuple) else (output,)
    if not torch.is_grad_enabled() or DistTensor not in map(type, (*given, *results)):
        return output
    for each in (*args, *kwargs.values()):
        if id(each) in originals:
            each._saved_version = version_of(each._local)
    tensors = [each for each in given if isinstance(each, Tensor)]
    _make_gradients_plain(results, [type(each) is not DistTensor for each in tensors])
    left = [_leaving(each, originals) for each in results]
    return getattr(output, "_make", tuple)(left) if isinstance(output, tuple) else left[0]


def install() -> None:
    """torch offers no hook for Functions, so this wraps `apply`."""
    descriptor = vars(torch.autograd.Function)["apply"]
    # `torch.compile(Function.apply)` would take a plain function here for the program's own.
    apply = functools.partial(_apply, descriptor)
    vars(apply).update(__name__="apply", __qualname__="Function.apply", __doc__=descriptor.__doc__)
    # Shoal's own Functions take local tensors.
    for each in torch.autograd.Function.__subclasses__():
        if each.__module__.startswith("shoal._tensor."):
            each.apply = descriptor
    torch.autograd.Function.apply = classmethod(apply)
