"""Counts the float32 operators in PyTorch's operator database that run sharded with no collective.

`./dev python tests/python/operator_count.py shoal` counts for Shoal, and `dtensor` for DTensor, by
one method, on two ranks of Gloo. An operator counts if one of its first 20 samples with no empty
tensor passes this trial. Its first tensor is sharded along some dimension longer than 1, and the
other tensors are either replicated or sharded along a dimension of the same length. The call then
makes no collective, and gives a result that is still sharded or partial. All results equal those of
one process.
"""

import argparse
import contextlib
import functools
import gc
import itertools
import re
import signal
import tempfile
import warnings
from collections import Counter
from pathlib import Path

import torch
import torch._dynamo  # Meta kernels import it, which each forked rank would repeat.
import torch.distributed as dist
from ranks import run_job
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor, init_device_mesh
from torch.testing import assert_close
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

# Only the shapes of their results are compared.
UNDEFINED = re.compile(
    r"rand|dropout|empty|normal$|uniform|bernoulli|multinomial|exponential$|cauchy|geometric|rrelu"
)


class ShoalTensors:
    def __init__(self):
        import shoal

        self.shoal, self.kind, self.mesh = shoal, shoal.DistTensor, shoal.Mesh((2,), ("a",))
        # This makes its groups, which takes both ranks.
        torch.rand_like(self.shard(torch.ones(2), 0)).tolist()

    def shard(self, x, dim):
        layout = self.mesh.layout(*("a" if each == dim else None for each in range(x.ndim)))
        return self.shoal.distribute(x, layout)

    def is_spread(self, x):
        return "a" in str(x.sharding)

    def whole(self, x):
        return x.full()


class DTensors:
    def __init__(self):
        self.kind, self.mesh = DTensor, init_device_mesh("cpu", (2,))

    def shard(self, x, dim):
        place = Replicate() if dim is None else Shard(dim)
        return distribute_tensor(x.clone(), self.mesh, [place], src_data_rank=None)

    def is_spread(self, x):
        return not x.placements[0].is_replicate()

    def whole(self, x):
        return x.full_tensor()


class NoCollectives(TorchDispatchMode):
    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if DTensor in types:
            return NotImplemented
        if "c10d" in func.namespace or func.namespace == "_dtensor":
            raise RuntimeError(f"{func} is a collective")
        return func(*args, **kwargs or {})


def shardings(tensors):
    """Lists of each tensor's sharded dimension."""
    first, *others = tensors
    for dim, length in enumerate(first.shape):
        choices = [[None] * len(others)]
        for position in (dim, dim - first.ndim):
            fits = [-x.ndim <= position < x.ndim and x.shape[position] == length for x in others]
            choices.append(
                [position % x.ndim if y else None for x, y in zip(others, fits, strict=True)]
            )
        yield from dict.fromkeys((dim, *each) for each in choices if length > 1)


def on_both_ranks(condition):
    dist.all_reduce(flag := torch.tensor(int(condition)), dist.ReduceOp.MIN)
    return bool(flag)


def passes(library, op, arguments, dims, expected):
    supply = iter(dims)
    first, args, kwargs = tree_map_only(
        torch.Tensor, lambda x: library.shard(x, next(supply)), arguments
    )
    try:
        with NoCollectives():
            found = tree_leaves(op.op(first, *args, **kwargs))
    except Exception:
        found = []
    if not on_both_ranks(any(isinstance(x, library.kind) and library.is_spread(x) for x in found)):
        return False
    try:
        found = tree_map_only(library.kind, library.whole, found)
        if UNDEFINED.search(op.name):
            found, expected = ([tuple(x.shape) for x in side] for side in (found, expected))
        assert_close(found, expected, rtol=1e-4, atol=1e-4, equal_nan=True)
    except Exception:
        return on_both_ranks(False)
    return on_both_ranks(True)


def usable_samples(op):
    for sample in op.sample_inputs("cpu", torch.float32):
        arguments = sample.input, sample.args, sample.kwargs
        tensors = [x for x in tree_leaves(arguments) if isinstance(x, torch.Tensor)]
        if tensors and all(x.layout == torch.strided and x.numel() for x in tensors):
            yield arguments, tensors


def counts(library, op, samples):
    for arguments, tensors in itertools.islice(usable_samples(op), samples):
        try:
            first, args, kwargs = tree_map_only(torch.Tensor, torch.clone, arguments)
            expected = tree_leaves(op.op(first, *args, **kwargs))
        except Exception:
            continue
        if any(passes(library, op, arguments, dims, expected) for dims in shardings(tensors)):
            return True
    return False


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("library", choices=("shoal", "dtensor"))
    parser.add_argument("--samples", type=int, default=20, help="the most to try for an operator")
    parser.add_argument("--limit", type=int, default=60, help="the seconds for an operator")
    options = parser.parse_args()
    ops = [op for op in op_db if torch.float32 in op.supported_dtypes("cpu")]
    warnings.simplefilter("ignore")

    def body(batch, path):
        library = ShoalTensors() if options.library == "shoal" else DTensors()
        for op in batch:
            signal.alarm(options.limit)
            outcome = "counts" if counts(library, op, options.samples) else "missing"
            if dist.get_rank() == 0:
                with path.open("a") as file:
                    print(outcome, file=file)

    gc.freeze()
    outcomes = []
    with tempfile.TemporaryDirectory() as folder:
        while batch := ops[len(outcomes) :][:20]:
            (path := Path(folder, "outcomes")).write_text("")
            with contextlib.suppress(AssertionError):
                run_job(functools.partial(body, batch, path), 2, "gloo")
            for op, outcome in zip(batch, [*path.read_text().split(), "unfinished"], strict=False):
                outcomes.append(outcome)
                print(op.full_name, outcome, flush=True)
    print(f"{options.library} on PyTorch {torch.__version__}: {dict(Counter(outcomes))}")


if __name__ == "__main__":
    main()
