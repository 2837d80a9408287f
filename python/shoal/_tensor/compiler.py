"""Makes torch.compile break its graph at each use of a DistTensor, and run that use eagerly."""

import inspect

from shoal._tensor.dispatch import dispatch, reduce_now
from shoal._tensor.dynamo import skip_all_frames
from shoal._tensor.planning import end_write
from shoal._tensor.tensor import DistTensor, distribute


def install() -> None:
    """This is as `torch.compiler.disable`, but adds nothing to a call and imports no compiler."""
    members = (getattr(x, "fget", getattr(x, "__func__", x)) for x in vars(DistTensor).values())
    # The adapter's cache calls `reduce_now` and `end_write` itself.
    for function in dispatch, reduce_now, end_write, distribute, *members:
        if inspect.isfunction(function):
            vars(skip_all_frames(function))["_torchdynamo_disable"] = True
