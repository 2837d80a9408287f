"""Every rule, checked by running it: results, gradients and bytes, on every rank."""

import math
import warnings
from random import Random
from unittest import mock

import pytest
import shoal
import torch
import torch.distributed as dist
from layout_cases import FAMILIES, named, stable_topk
from layouts import MESHES, Case, check, counting, mesh_of, quarters, random_layout, scatter
from ranks import on_ranks, run_job
from shoal._tensor.ops import normalization, sorting
from torch.nn import functional
from torch.testing import assert_close

INF, NAN = math.inf, math.nan


def check_rules(mesh, seeds):
    """Each call runs under the narrowest policy that accepts it, or else under "auto"."""
    warnings.filterwarnings("error", "shoal: no rule")
    used = set()
    for seed in seeds:
        random = Random(f"{mesh.shape} {seed}")
        for case in (case for family in FAMILIES for case in family(random)):
            layouts = [
                random_layout(random, mesh, x.shape, *[()][: not x.is_floating_point()])
                for x in case.inputs
            ]
            gradients = random.random() < 0.7
            for policy in ("strict", "merge", "auto")[random.choice([0, 0, 2]) :]:
                try:
                    if check(random, case, layouts, policy, gradients):
                        used.add(policy)
                        break
                except Exception as error:
                    inputs = [
                        f"{tuple(x.shape)} [{y}]" for x, y in zip(case.inputs, layouts, strict=True)
                    ]
                    call = f"{case.op or case.call} {case.arguments} of {inputs}"
                    raise AssertionError(f"seed {seed}, {policy}: {call}") from error
    assert used == {"strict", "merge", "auto"}


def shuffled(shape):
    """The meshes of two axes also have their ranks out of order."""
    size = math.prod(shape)
    return mesh_of(shape, Random(1).sample(range(size), size) if len(shape) == 2 else ())


@pytest.mark.usefixtures("first_use")
@pytest.mark.parametrize("shape", MESHES, ids=str)
def test_rules_hold(shape):
    size = math.prod(shape)
    run_job(lambda: check_rules(shuffled(shape), range(12 // size)), size)


def test_rules_hold_on_gloo():
    run_job(lambda: check_rules(shuffled((2, 2)), ["gloo"]), 4, "gloo")


@on_ranks(2)
def test_the_check_notices_a_broken_rule():
    random, mesh = Random(1), mesh_of((2,))
    case = Case(torch.Tensor.cummax, [quarters(random, 3, 6)])
    case.call = lambda x: x.cummax(1)
    shoal.register_rule("cummax", "r c -> r c, r c; c: whole")
    assert check(random, case, [mesh.layout(None, "a")])
    shoal.register_rule("cummax", "r c -> r c, r c")
    with pytest.raises(AssertionError, match="not close"):
        check(random, case, [mesh.layout(None, "a")])

    case = named("matmul", quarters(random, 3, 4), quarters(random, 4, 3))
    partial = [mesh.layout(None, None, partial="a")] * 2
    assert check(random, case, partial)
    shoal.register_rule("matmul", "m k, k n -> m n; k: sum; linear: 0 1")
    with pytest.raises(AssertionError, match="not close"):
        check(random, case, partial)


@on_ranks(4, 6)
def test_redistribution_between_any_two_layouts():
    random, mesh = Random(2), shuffled((2, dist.get_world_size() // 2))
    for _ in range(60):
        whole = quarters(
            random, *(random.choice([1, 3, 4, 7]) for _ in range(random.randint(0, 3)))
        )
        source, target = (random_layout(random, mesh, whole.shape) for _ in range(2))
        assert check(
            random,
            Case(lambda x, to=target: x.redistribute(to), [whole], reference=torch.clone),
            [source],
        )
        if not source.partial and not target.partial:
            numbered = torch.arange(whole.numel()).view(whole.shape)
            before = scatter(random, numbered, source)
            with counting() as received:
                after = before.redistribute(target)
            assert sum(received) == 8 * (~torch.isin(after.local, before.local)).sum()


def hard_rows(dtype):
    return torch.tensor(
        [
            [1, 1, 1, 1, 1, 1, 1],
            [0, 5, 2, 5, 2, 2, 5],
            [3, 1, NAN, 4, INF, NAN, -INF],
            [-INF] * 7,
            [-INF, -INF, -INF, -INF, -INF, 2, 1],
            [INF, 0, 0, 0, 0, 0, INF],
            [NAN] * 7,
            [-0.0, 0, -0.0, 0, -1, 0, -0.0],
        ],
        dtype=dtype,
    )


def hard_cases(dtype):
    x = hard_rows(dtype)
    for k, largest in ((1, True), (3, False), (6, True), (7, False)):
        yield named("topk", x, k=k, largest=largest, reference=stable_topk(k, -1, largest))
    for op in ("max", "min", "argmax", "argmin", "softmax", "log_softmax", "logsumexp", "cumsum"):
        yield named(op, x, dim=1)
    for op in ("layer_norm", "rms_norm"):
        yield named(op, x, space=functional, normalized_shape=[7])
    yield Case(lambda x: functional.cross_entropy(x, torch.arange(8) % 7, reduction="none"), [x])


@on_ranks(3)
@pytest.mark.parametrize("kernels", [True, False], ids=["host kernels", "as on a GPU"])
def test_merges_survive_the_known_traps(kernels):
    if not kernels:
        for module in (normalization, sorting):
            mock.patch.object(module, "suits_kernels", lambda _: False).start()
    random, mesh = Random(3), mesh_of((3,))
    texts = "-, a", "-, a cuts(0 5)", "-, a segments(2 5)"
    for layout in (shoal.Layout(mesh, text) for text in texts):
        for dtype in (torch.float32, torch.bfloat16, torch.float16):
            for case in hard_cases(dtype):
                refused = not check(random, case, [layout], "merge", gradients=False)
                assert refused == (case.op == "cumsum" and "segments" in str(layout))

    # A sum of squares about zero would leave none of this variance.
    torch.manual_seed(1)
    x = 1e4 + torch.randn(4, 1000) / 16
    with shoal.policy("merge"):
        found = functional.layer_norm(shoal.distribute(x, mesh.layout(None, "a")), [1000])
    assert_close(found.full(), functional.layer_norm(x.double(), [1000]).float(), atol=1e-4, rtol=0)
