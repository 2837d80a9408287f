"""Compares DistTensors with plain tensors on the samples of PyTorch's operator database.

`./dev python tests/python/operator_sweep.py` tries every operator, for minutes. See its `--help`.
operator_count.py counts the operators that need no collective.
"""

import argparse
import functools
import gc
import itertools
import math
import os
import re
import warnings
from collections import Counter
from random import Random

import torch
import torch._dynamo  # Meta kernels import it, which each forked rank would repeat.
import torch.distributed as dist
from layouts import mesh_of, random_layout, scatter
from ranks import fork, run_job
from shoal import DistTensor, LayoutError, distribute
from torch.testing import assert_close
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils._pytree import tree_leaves, tree_map_only

# Their results are random or undefined, or they read the storage around a sample.
UNCOMPARABLE = re.compile(
    r"rand|dropout|empty|normal$|uniform|bernoulli|multinomial|exponential$|cauchy|geometric|rrelu"
    r"|lowrank|attention|fractional|jiterator|as_strided|resize|sparse|unpool|^to$"
)
BATCH = 25  # So many operators share a job.


class WrongError(AssertionError):
    pass


def whole(x):
    return x.full() if isinstance(x, DistTensor) else x


def tensors_of(tree):
    return [x for x in tree_leaves(tree) if isinstance(x, torch.Tensor)]


def weights(x):
    return torch.arange(1.0, 1 + x.numel()).sin().view(x.shape)


def values(call, arguments):
    return tree_map_only(torch.Tensor, whole, (call(arguments), arguments))


def derivatives(call, arguments):
    inputs = [x.requires_grad_() for x in tensors_of(arguments) if x.is_floating_point()]
    found, outputs = [], [whole(x) for x in tensors_of(call(arguments))]
    for _ in range(2):
        # The square keeps the seed in the graph.
        total = sum((x * weights(x)).real.square().sum() for x in outputs if x.requires_grad)
        slopes = torch.autograd.grad(total, inputs, create_graph=True, materialize_grads=True)
        found += (outputs := [whole(each) for each in slopes])
    return found


def aliasing(call, arguments):
    """What a write to each result does to the inputs."""
    for result in tensors_of(call(arguments)):
        # Most writes to an expanded tensor are errors.
        if all(stride or n < 2 for stride, n in zip(result.stride(), result.shape, strict=True)):
            result.fill_(1)
    return [whole(each) for each in tensors_of(arguments)]


def compare(check, call, arguments, mesh, seed, partial):
    """Says what came of it, or raises if it was wrong."""
    random, firsts = Random(seed), itertools.chain([True], itertools.repeat(False))

    def dense(x):
        return x.detach().clone(memory_format=torch.contiguous_format)

    def spread(x):
        # The noise in partial values would round what is not a multiple of it.
        exact = partial and x.dtype == torch.float64 and bool((x * 2**20).frac().eq(0).all())
        layout = random_layout(random, mesh, x.shape, ("sum", "max") if exact else ())
        if not next(firsts) and random.random() < 0.2:
            return dense(x)
        return scatter(random, dense(x), layout) if exact else distribute(dense(x), layout)

    try:
        expected = check(call, tree_map_only(torch.Tensor, dense, arguments))
    except Exception:
        return "torch raises"
    sharded = tree_map_only(torch.Tensor, spread, arguments)
    layouts = [f"{tuple(x.shape)} [{getattr(x, 'sharding', 'plain')}]" for x in tensors_of(sharded)]
    try:
        found = check(call, sharded)
    except dist.DistError:
        raise
    except LayoutError:
        return "refused"
    except Exception as error:
        if isinstance(error, TypeError) and "along a sharded dimension takes" in str(error):
            return "refused"
        raise WrongError(f"{layouts}: raises {error!r:.150}") from None
    for ours, theirs in zip(tree_leaves(found), tree_leaves(expected), strict=True):
        try:
            if isinstance(theirs, torch.Tensor | float):
                close = {"rtol": 1e-6, "atol": 1e-6} if check is derivatives else {}
                if check is derivatives and not theirs.is_sparse:
                    # Where there is no derivative, as of a norm at zero, torch may give NaN.
                    ours = torch.where(theirs.isnan(), theirs, ours)
                assert_close(ours, theirs, equal_nan=True, **close)
            else:
                assert ours == theirs
        except AssertionError as error:
            raise WrongError(f"{layouts}: {' '.join(str(error).split())[:150]}") from None
    return "right"


def forms_of(op):
    def calling(function):
        return lambda given: function(given[0], *given[1], **given[2])

    def into_out(given):
        out = tree_map_only(torch.Tensor, torch.zeros_like, results := calling(op.op)(given))
        op.op(given[0], *given[1], **given[2], out=out)
        # A few of torch's own operators give other values with `out`, and are no reference.
        if not any(isinstance(each, DistTensor) for each in tensors_of(given)):
            assert_close(tensors_of(out), tensors_of(results), equal_nan=True)
        return out

    for check in (values, derivatives, aliasing):
        yield check.__name__, check, calling(op.op)
    if op.inplace_variant:
        yield "in place", values, calling(op.inplace_variant)
    if op.supports_out:
        yield "out", values, into_out


def samples_of(op, random, count):
    """Some samples in float64, and in one other type. Those that are rounded may become partial."""
    types = op.supported_dtypes("cpu")
    others = [x for x in (torch.int64, torch.complex128, torch.bool) if x in types]
    for dtype in [torch.float64] * (torch.float64 in types) + random.sample(others, bool(others)):
        given = [(x.input, x.args, x.kwargs) for x in op.sample_inputs("cpu", dtype)]
        for arguments in random.sample(given, min(count, len(given))):
            if all(x.layout == torch.strided for x in tensors_of(arguments)):
                if partial := dtype == torch.float64 and random.random() < 0.4:
                    arguments = tree_map_only(torch.Tensor, _rounded, arguments)
                yield dtype, arguments, partial


def sweep(ops, mesh, seed, samples=2):
    """How often each outcome came, and a line for each wrong result or unexpected error."""
    warnings.simplefilter("ignore")
    outcomes, faults = Counter(), []
    for op in (op for op in ops if not UNCOMPARABLE.search(op.name)):
        random = Random(f"{seed} {op.full_name}")
        for dtype, arguments, partial in samples_of(op, random, samples):
            for name, check, call in forms_of(op):
                try:
                    outcomes[compare(check, call, arguments, mesh, random.random(), partial)] += 1
                except WrongError as error:
                    options = f"{arguments[1]!r:.60} {arguments[2]!r:.60}"
                    faults.append(
                        " ".join(f"{op.full_name} {name} {dtype} {options} of {error}".split())
                    )
                except dist.DistError as error:
                    raise AssertionError(f"the ranks disagree in {op.full_name} {name}") from error
    return outcomes, faults


def _rounded(x):
    return (x * 2**20).round() / 2**20 if x.dtype == torch.float64 else x


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("seed", nargs="?", default="0")
    parser.add_argument("pattern", nargs="?", default="", help="picks operators by their names")
    parser.add_argument("--mesh", default="2", help="its shape, as 3 or 2x2")
    parser.add_argument("--samples", type=int, default=2, help="for each operator and type")
    parser.add_argument("--jobs", type=int, default=1, help="how many run at once")
    parser.add_argument("--backend", default="shoal")
    options = parser.parse_args()
    shape = tuple(map(int, options.mesh.split("x")))
    ops = [op for op in op_db if re.search(options.pattern, op.name)]

    def body(batch):
        outcomes, faults = sweep(batch, mesh_of(shape), options.seed, options.samples)
        if dist.get_rank() == 0:
            print(f"{batch[0].name} to {batch[-1].name}: {dict(outcomes)}", *faults, sep="\n")
        assert not faults

    def run_share(share):
        failures = 0
        for start in range(share * BATCH, len(ops), options.jobs * BATCH):
            try:
                run_job(
                    functools.partial(body, ops[start : start + BATCH]),
                    math.prod(shape),
                    options.backend,
                )
            except AssertionError:
                failures += 1
        raise SystemExit(int(failures > 0))

    gc.freeze()
    shares = [fork(functools.partial(run_share, share)) for share in range(options.jobs)]
    raise SystemExit(sum(os.waitpid(each, 0)[1] != 0 for each in shares))


if __name__ == "__main__":
    main()
