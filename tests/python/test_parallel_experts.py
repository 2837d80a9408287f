"""Mixtures of experts whose weights are sharded: they equal one process, and no weight moves."""

import copy
import importlib
import itertools
import pickle
import warnings
from random import Random
from unittest import mock

import pytest
import shoal
import torch
from layouts import Case, check, counting, mesh_of, numbers, quarters, random_layout
from ranks import on_ranks, run_job
from shoal._parallel.dry_run import recording
from shoal._parallel.model_plan import ModelPlan
from shoal._parallel.sharding import apply_plan
from torch import nn
from torch.nn import functional
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

TOKENS, TOP_K = 6, 2


@pytest.fixture(scope="module")
def models(first_use):
    pytest.importorskip("transformers")
    module = importlib.import_module("moe_models")
    for each in ("mixtral", "gpt_oss", "qwen2_moe", "olmoe", "deepseek_v3"):
        module.tiny_model(each)
    return module


def experts_of(models, model_type):
    return copy.deepcopy(models.tiny_model(model_type).model.layers[-1].mlp).experts


def sharded(models, alone, mesh, experts=None, width=None):
    holder = nn.Sequential(copy.deepcopy(alone))
    apply_plan(holder, ModelPlan(mesh, models.experts_plan(holder, mesh, experts, width)))
    return holder[0]


def choices(count, tokens=TOKENS):
    return numbers(tokens, count).topk(TOP_K).indices


class Activation(torch.autograd.Function):
    """A leaf would pass for a weight, whose gradient is summed in a bucket."""

    forward = backward = staticmethod(lambda ctx, x: x.clone())


def compare_layer(models, layer, alone, ids, rows=None, run=nn.Module.__call__, tolerance=1e-4):
    """With `rows`, the tokens have that layout. Returns the bytes of each pass's collectives."""
    dtype = alone.down_proj.dtype
    x, weights = numbers(len(ids), models.HIDDEN).to(dtype), numbers(*ids.shape).to(dtype)
    leaves = [each.clone().requires_grad_() for each in (x, weights, x, weights)]
    given = [Activation.apply(leaves[0]), ids, Activation.apply(leaves[1])]
    given = [shoal.distribute(each, rows) for each in given] if rows else given
    layer.zero_grad(), alone.zero_grad()
    with counting() as forward:
        found = models.whole(run(layer, *given))
    with counting() as backward:
        found.backward(x.flip(1))
    (expected := alone(leaves[2], ids, leaves[3])).backward(x.flip(1))
    models.assert_same(found, expected, "the result", tolerance)
    for leaf, reference in zip(leaves[:2], leaves[2:], strict=True):
        models.assert_same(leaf.grad, reference.grad, "an input's gradient", tolerance)
    models.assert_same_gradients(layer, alone, tolerance)
    return forward, backward


@pytest.mark.parametrize(
    ("shape", "names", "model_types"),
    [
        ((3,), "tp", "gpt_oss qwen2_moe"),
        ((3,), "ep", "olmoe deepseek_v3"),
        ((2, 2), "ep tp", "gpt_oss"),
        ((2, 2), "dp ep", "mixtral"),
    ],
)
def test_models_train_and_generate_as_one_process(models, shape, names, model_types):
    def body():
        warnings.filterwarnings("error", "shoal: no rule covers this call of (_grouped|histc)")
        for alone in map(models.tiny_model, model_types.split()):
            models.compare(shoal.parallelize(copy.deepcopy(alone), mesh), alone)

    mesh = shoal.Mesh(shape, names.split())
    run_job(body, len(mesh.ranks))


def test_a_layer_sums_its_tokens_once_in_each_pass(models):
    def body():
        mesh, ids = mesh_of((2,)), choices(4)
        tokens, weights = TOKENS * models.HIDDEN * 4, TOKENS * TOP_K * 4
        alone = experts_of(models, "gpt_oss")
        for implementation in models.IMPLEMENTATIONS:
            alone.config._experts_implementation = implementation
            for axes in ({"width": "a"}, {"experts": "a"}):
                layer = sharded(models, alone, mesh, **axes)
                forward, backward = compare_layer(models, layer, alone, ids)
                assert (forward, sorted(backward)) == ([tokens], [weights, tokens])
        for duplicate in (copy.deepcopy(layer), pickle.loads(pickle.dumps(layer))):
            assert compare_layer(models, duplicate, alone, ids)[0] == [tokens]

    run_job(body, 2)


def in_checkpoint(layer, *inputs):
    return checkpoint(layer, *inputs, use_reentrant=False)


@pytest.mark.parametrize("backend", ["shoal", "gloo"])
def test_experts_and_tokens_may_lie_along_any_axes(models, backend):
    """Some ranks have no tokens, no rows or no experts."""

    def body():
        random, mesh = Random(0), mesh_of((2, 2), (2, 0, 3, 1))
        placements = ("a", None), ("a", "b"), (("b", "a"), None), (None, "b"), (None, None)
        for index in range(25 if backend == "shoal" else 8):
            alone = experts_of(models, random.choice(["mixtral", "gpt_oss", "olmoe"]))
            alone.to(random.choice([torch.float32] * 3 + [torch.float64]))
            kinds = models.IMPLEMENTATIONS[alone.down_proj.dtype == torch.float64 :]
            alone.config._experts_implementation = random.choice(kinds)
            layer = sharded(models, alone, mesh, *placements[index % len(placements)])
            ids = choices(random.choice([2, alone.num_experts]), random.choice([1, 7]))
            rows = mesh.layout(random.choice(["a", "b", ("a", "b")]), None)
            run = random.choice([nn.Module.__call__, in_checkpoint])
            compare_layer(models, layer, alone, ids, rows, run)

    run_job(body, 4, backend)


def test_tokens_travel_by_dispatch_and_a_dry_run_expects_their_bytes(models):
    def body():
        with mock.patch.object(shoal.moe, "dispatch", wraps=shoal.moe.dispatch) as dispatch:
            layer, ids = sharded(models, alone, mesh, "a"), choices(4)
            inputs = numbers(TOKENS, models.HIDDEN), ids, numbers(*ids.shape)
            with counting() as received:
                layer(*(shoal.distribute(each, rows) for each in inputs)).local.sum().backward()
        assert dispatch.call_count == 1 and not received

    mesh, alone = mesh_of((2,)), experts_of(models, "gpt_oss")
    rows = mesh.layout("a", None)
    run_job(body, 2)
    with recording() as found, torch.no_grad():
        layer = sharded(models, alone.to("meta"), mesh, "a")
        inputs = torch.zeros(12, models.HIDDEN), choices(4, 12), torch.zeros(12, TOP_K)
        layer(*(shoal.distribute(each.to("meta"), rows) for each in inputs))
    # Of the six pairs among four experts, five have one of a rank's two.
    size = 5 * models.HIDDEN * 4
    assert [(x.name, x.bytes_received) for x in found] == [("dispatch", size), ("combine", size)]


def test_a_part_of_a_float16_sum_may_overflow(models):
    def body():
        alone = experts_of(models, "mixtral").half()
        alone.config._experts_implementation = "batched_mm"
        nn.init.ones_(alone.gate_up_proj)
        with torch.no_grad():
            alone.down_proj.fill_(8)[..., models.WIDTH // 2 :] = -7.5
            inputs = torch.ones(TOKENS, models.HIDDEN).half(), choices(5), torch.ones(TOKENS, TOP_K)
            expected = alone(*inputs)
            assert expected.isfinite().all()
            assert_close(sharded(models, alone, mesh_of((2,)), width="a")(*inputs), expected)

    run_job(body, 2)


def test_a_gate_that_mixes_its_columns_is_still_right(models):
    def body():
        alone = experts_of(models, "mixtral")
        alone._apply_gate = lambda x: x.chunk(2, 1)[0].softmax(1) * x.chunk(2, 1)[1]
        compare_layer(models, sharded(models, alone, mesh_of((2,)), width="a"), alone, choices(5))

    run_job(body, 2)


@on_ranks(4)
def test_grouped_products_never_move_their_weights():
    def reference(rows, weights):
        return torch.cat([x @ w for x, w in zip(rows.tensor_split(ends), weights, strict=False)])

    random, mesh = Random(0), mesh_of((2, 2))
    warnings.filterwarnings("error", "shoal: no rule")
    for _ in range(40):
        count, inner, columns = random.randint(1, 5), *random.choices([1, 6, 16], k=2)
        ends = [*sorted(random.choices(range(8), k=count - 1)), 7]
        offs = torch.tensor(ends, dtype=torch.int32)
        inputs = [
            quarters(random, 7, inner).float(),
            quarters(random, count, inner, columns).float(),
        ]
        layouts = [random_layout(random, mesh, inputs[0].shape, ["sum"])]
        layouts.append(random_layout(random, mesh, inputs[1].shape, ()))
        case = Case(lambda x, w, offs=offs: functional.grouped_mm(x, w, offs=offs), inputs)
        case.reference = reference
        check(random, case, layouts)
        with counting() as received:
            case.call(inputs[0], shoal.distribute(inputs[1], layouts[1]))
        assert not received


@pytest.mark.parametrize("implementation", ["grouped_mm", "batched_mm", "eager"])
def test_weights_that_were_distributed_by_hand_stay_in_place(models, implementation):
    def body():
        warnings.filterwarnings("error", "shoal: no rule")
        mesh, size = mesh_of((2,)), TOKENS * models.HIDDEN * 4
        for alone in (experts_of(models, each) for each in ("mixtral", "gpt_oss")):
            alone.config._experts_implementation = implementation
            layer = copy.deepcopy(alone)
            for name, layout in models.experts_plan(nn.Sequential(layer), mesh, None, "a").items():
                whole = layer.get_parameter(name[2:]).detach()
                setattr(layer, name[2:], nn.Parameter(shoal.distribute(whole, layout)))
            forward, backward = compare_layer(models, layer, alone, choices(4))
            assert forward == [size] or implementation == "eager"
            assert max(sum(forward), sum(backward)) <= TOP_K * (size + TOKENS * 8)

    run_job(body, 2)


@on_ranks(2)
def test_the_fallback_operator_of_transformers_has_the_same_rule(models):
    warnings.filterwarnings("error", "shoal: no rule")
    rows, weights, offs = numbers(5, 8), numbers(2, 8, 16), torch.tensor([2, 5])
    multiply = torch.ops.transformers.grouped_mm_fallback
    found = multiply(rows, shoal.distribute(weights, mesh_of((2,)).layout(None, None, "a")), offs)
    assert found.local.shape == (5, 8)
    assert_close(found.full(), multiply(rows, weights, offs))


class Mixture(nn.Module):
    """Written by hand, in one of the usual ways."""

    def __init__(self, style, count=3, hidden=16, width=64):
        super().__init__()
        self.style, self.router = style, nn.Linear(hidden, count)
        if style == "modules":
            self.experts = nn.ModuleList(
                nn.Sequential(nn.Linear(hidden, width), nn.ReLU(), nn.Linear(width, hidden))
                for _ in range(count)
            )
        else:
            self.up = nn.Parameter(numbers(count, hidden, width))
            self.down = nn.Parameter(numbers(count, width, hidden))

    def forward(self, x):
        scores = self.router(x).softmax(1)
        weights, ids = scores.topk(TOP_K)
        if self.style == "einsum":
            inner = torch.einsum("th,ehw->tew", x, self.up).relu()
            return torch.einsum("tew,ewh,te->th", inner, self.down, scores)
        if self.style == "indexed":
            rows = (x[:, None, None] @ self.up[ids]).relu() @ self.down[ids]
            return (rows.squeeze(2) * weights[..., None]).sum(1)
        if self.style == "iterated":
            pairs = enumerate(zip(self.up, self.down, strict=True))
            return sum((x @ up).relu() @ down * scores[:, e, None] for e, (up, down) in pairs)
        result = torch.zeros_like(x)
        for e in range(scores.shape[1]):
            tokens, columns = torch.where(ids == e)
            if self.style == "modules":
                rows = self.experts[e](x[tokens])
            else:
                rows = (x[tokens] @ self.up[e]).relu() @ self.down[e]
            result.index_add_(0, tokens, rows * weights[tokens, columns, None])
        return result


@on_ranks(2)
def test_mixtures_written_by_hand_are_right_and_move_no_weight(models):
    plans = {
        "tp": {"up": (None, None, "tp"), "down": (None, "tp", None)},
        "ep": {"up": ("ep", None, None), "down": ("ep", None, None)},
    }
    for axis, style in itertools.product(plans, "einsum indexed iterated loop modules".split()):
        torch.manual_seed(0)
        mesh, alone, x = shoal.Mesh((2,), (axis,)), Mixture(style), numbers(4, 16)
        by_module = {"experts.*.0.weight": (axis, None), "experts.*.2.weight": (None, axis)}
        given = by_module if style == "modules" else plans[axis]
        plan = {name: mesh.layout(*axes) for name, axes in given.items()}
        model = shoal.parallelize(copy.deepcopy(alone), mesh, plan)
        with counting() as received:
            (found := models.whole(model(x))).square().sum().backward()
        (expected := alone(x)).square().sum().backward()
        models.assert_same(found, expected, style)
        models.assert_same_gradients(model, alone)
        assert max(received) < 16 * 64 * 4, f"{style} along {axis}: {received}"
