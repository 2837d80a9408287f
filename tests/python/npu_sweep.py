"""Compares the device "npu" with the CPU on the samples of PyTorch's operator database.

`./dev python -m shoal run --npu -n 1 python tests/python/npu_sweep.py [PATTERN]` tries every
operator, for minutes.
"""

import itertools
import re
import sys
import warnings
from collections import Counter

import torch
from torch.testing import assert_close
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils._pytree import tree_leaves, tree_map

DEVICE = torch.device("npu", 1)
# Their values are random or undefined, or PyTorch picks their precision by the device's name.
UNCOMPARABLE = re.compile(
    r"rand|dropout|empty|normal\b|uniform|bernoulli|multinomial|exponential$|cauchy|geometric|rrelu"
    r"|lowrank|fractional|resize|cross_entropy.chunked"
)
# They take or give sparse tensors, or exist only on CUDA.
NOT_DENSE = re.compile(r"sparse|jiterator|aten\._(flash|efficient)_attention|_scaled_mm")
# As on any accelerator, they take one of their tensors on the CPU.
ON_THE_CPU = {"tensor_split": 1}


def to_device(value, device):
    """A copy with the same strides and offset, and with all of its storage."""
    if isinstance(value, torch.Tensor):
        storage = (
            torch.empty(0, dtype=torch.uint8).set_(value.untyped_storage()).to(device, copy=True)
        )
        moved = torch.empty(0, dtype=value.dtype, device=device)
        moved.set_(storage.untyped_storage(), value.storage_offset(), value.shape, value.stride())
        moved = moved.conj() if value.is_conj() else moved
        return moved.detach().requires_grad_(value.requires_grad)
    is_cpu = value == torch.device("cpu") if isinstance(value, torch.device) else None
    return device if is_cpu or (isinstance(value, str) and value == "cpu") else value


def outcome(info, call, sample, device):
    """The results, the arguments afterwards, and any gradients."""
    given = [sample.input, *sample.args]
    args, kwargs = tree_map(lambda each: to_device(each, device), (given, sample.kwargs))
    if (position := ON_THE_CPU.get(info.name)) is not None:
        args[position] = given[position]
    results = tree_leaves(call(*args, **kwargs))
    leaves = [each for each in tree_leaves((args, kwargs)) if isinstance(each, torch.Tensor)]
    inputs = [each for each in leaves if each.requires_grad]
    outputs = [each for each in results if getattr(each, "requires_grad", False)]
    if inputs and outputs:
        seeds = [torch.arange(each.numel()).view(each.shape).cos().to(each) for each in outputs]
        gradients = torch.autograd.grad(outputs, inputs, seeds, allow_unused=True)
        results += [each.to_dense() for each in gradients if each is not None]
    return results, leaves


def with_empty_out(info, sample):
    """The `out=` form, which must resize its output. None unless that is one tensor."""
    result = info.op(sample.input, *sample.args, **sample.kwargs) if info.supports_out else None
    if not isinstance(result, torch.Tensor):
        return None

    def call(*args, **kwargs):
        first = next(each for each in tree_leaves((args, kwargs)) if hasattr(each, "device"))
        out = torch.empty(0, dtype=result.dtype, device=first.device)
        return info.op(*args, **kwargs, out=out), out

    return call


def drops_out(info, sample):
    return "multi_head" in info.name or sample.kwargs.get("dropout_p", 0) > 0


def compare(info, call, sample):
    """False if the CPU refuses the call."""
    try:
        expected, expected_after = outcome(info, call, sample, torch.device("cpu"))
    except Exception:
        return False
    found, found_after = outcome(info, call, sample, DEVICE)
    # A factory that is given no device makes its result on the CPU.
    is_on_device = bool(found_after) or sample.kwargs.get("device") is not None
    for ours, theirs in zip(found, expected, strict=True):
        if isinstance(theirs, torch.Tensor) and is_on_device and info.name != "to":
            assert ours.device == DEVICE or "device" in sample.kwargs, f"it is on {ours.device}"
    for ours, theirs in zip(found + found_after, expected + expected_after, strict=True):
        if not (UNCOMPARABLE.search(info.full_name) or drops_out(info, sample)):
            assert_close(ours, theirs, equal_nan=True, check_device=False)
        elif isinstance(theirs, torch.Tensor):
            assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)
    return True


def calls_of(info, limit):
    for dtype in (torch.float32, torch.bfloat16, torch.int64, torch.complex64):
        if dtype not in info.supported_dtypes("cpu"):
            continue
        has_gradient = info.supports_autograd and dtype in info.supported_backward_dtypes("cpu")
        for sample in itertools.islice(info.sample_inputs("cpu", dtype, has_gradient), limit):
            yield info.op, sample
        for sample in itertools.islice(info.sample_inputs("cpu", dtype), 2):
            yield from ((call, sample) for call in (info.inplace_variant,) if call)
            yield from ((call, sample) for call in (with_empty_out(info, sample),) if call)


def sweep(operators, limit):
    """Counts operators and calls, and lists the operators that differ."""
    counts, faults = Counter(), {}
    warnings.simplefilter("ignore")
    for info in operators:
        if NOT_DENSE.search(info.full_name):
            counts["left out"] += 1
            continue
        try:
            compared = sum(compare(info, call, sample) for call, sample in calls_of(info, limit))
            counts.update(operators=compared > 0, calls=compared)
        except Exception as error:
            faults[info.full_name] = f"{type(error).__name__}: {error}"[:300]
    return counts, faults


if __name__ == "__main__":
    pattern = sys.argv[1] if len(sys.argv) > 1 else ""
    counts, faults = sweep([info for info in op_db if re.search(pattern, info.full_name)], 12)
    print(dict(counts), *(f"{name}: {text}" for name, text in faults.items()), sep="\n")
    sys.exit(bool(faults))
