"""Compares DistTensors with plain tensors on the samples of PyTorch's operator database.

`./dev python tests/python/operator_sweep.py [SEED [PATTERN]]` tries every operator, for minutes.
"""

import re
import sys
import warnings
from collections import Counter
from random import Random

import torch
import torch.distributed as dist
from layouts import line, random_layout, scatter
from ranks import run_job
from shoal import DistTensor, LayoutError, distribute
from torch.testing import assert_close
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils._pytree import tree_leaves, tree_map_only

# Their results are random or undefined, or they read the storage around a sample.
UNCOMPARABLE = re.compile(
    r"rand|dropout|empty|normal$|uniform|bernoulli|multinomial|exponential$|cauchy|geometric|rrelu"
    r"|lowrank|attention|fractional|jiterator|as_strided|resize|sparse|unpool|^to$"
)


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
        result.fill_(1)
    return [whole(each) for each in tensors_of(arguments)]


def compare(check, call, arguments, seed, partial):
    """Says what came of it, or raises if it was silently wrong."""
    random = Random(seed)

    def dense(x):
        return x.detach().clone(memory_format=torch.contiguous_format)

    def spread(x):
        # The noise in partial values would round what is not a multiple of it.
        exact = partial and x.dtype == torch.float64 and bool((x * 2**20).frac().eq(0).all())
        layout = random_layout(random, line(), x.shape, ("sum", "max") if exact else ())
        return scatter(random, dense(x), layout) if exact else distribute(dense(x), layout)

    try:
        expected = check(call, tree_map_only(torch.Tensor, dense, arguments))
    except Exception:
        return "torch raises"
    sharded = tree_map_only(torch.Tensor, spread, arguments)
    layouts = [f"{tuple(x.shape)} [{x.sharding}]" for x in tensors_of(sharded)]
    try:
        found = check(call, sharded)
    except dist.DistError:
        raise
    except Exception as error:
        return "refused" if isinstance(error, LayoutError) else f"raises {error!r:.90}"
    for ours, theirs in zip(tree_leaves(found), tree_leaves(expected), strict=True):
        try:
            if isinstance(theirs, torch.Tensor | float):
                close = {"rtol": 1e-6, "atol": 1e-6} if check is derivatives else {}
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
        out = tree_map_only(torch.Tensor, torch.zeros_like, calling(op.op)(given))
        op.op(given[0], *given[1], **given[2], out=out)
        return out

    for check in (values, derivatives, aliasing):
        yield check.__name__, check, calling(op.op)
    if op.inplace_variant:
        yield "in place", values, calling(op.inplace_variant)
    if op.supports_out:
        yield "out", values, into_out


def sweep(ops, seed, samples=2):
    """How often each outcome came, and a line for each wrong result."""
    warnings.simplefilter("ignore")
    outcomes, wrong = Counter(), []
    for op in (op for op in ops if not UNCOMPARABLE.search(op.name)):
        random = Random(f"{seed} {op.full_name}")
        types = op.supported_dtypes("cpu")
        others = [x for x in (torch.int64, torch.complex128, torch.bool) if x in types]
        choices = [torch.float64] * (torch.float64 in types) + random.sample(
            others, len(others[:1])
        )
        for dtype in choices:
            given = list(op.sample_inputs("cpu", dtype))
            for sample in random.sample(given, min(samples, len(given))):
                arguments = sample.input, sample.args, sample.kwargs
                if any(x.layout != torch.strided for x in tensors_of(arguments)):
                    continue
                if partial := dtype == torch.float64 and random.random() < 0.4:
                    arguments = tree_map_only(torch.Tensor, _rounded, arguments)
                for name, check, call in forms_of(op):
                    try:
                        outcome = compare(check, call, arguments, random.random(), partial)
                        outcomes[
                            outcome
                            if " " not in outcome[:7] or outcome == "torch raises"
                            else f"{op.full_name} {name} {outcome}"
                        ] += 1
                    except WrongError as error:
                        options = f"{sample.args!r:.60} {sample.kwargs!r:.60}"
                        wrong.append(f"{op.full_name} {name} {dtype} {options} of {error}")
    return outcomes, wrong


def _rounded(x):
    return (x * 2**20).round() / 2**20 if x.dtype == torch.float64 else x


def main(seed="0", pattern=""):
    def body():
        outcomes, wrong = sweep([op for op in op_db if re.search(pattern, op.name)], seed)
        if dist.get_rank() == 0:
            print(*(f"{count} {outcome}" for outcome, count in outcomes.most_common()), sep="\n")
            print(*(" ".join(each.split()) for each in wrong), sep="\n")
        assert not wrong

    run_job(body, 2)


if __name__ == "__main__":
    main(*sys.argv[1:])
