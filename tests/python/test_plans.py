"""The plans that `parallelize` chooses: a model's own, and those that it searches for."""

import copy
import itertools
import random
import re

import model_zoo
import pytest
import shoal
import torch
import transformers
from model_zoo import megatron, step_matches, whole
from ranks import run_job
from shoal import LayoutError, Mesh
from shoal._parallel.choice import choose_plan
from shoal._parallel.dry_run import dry_run, example_inputs
from shoal._parallel.memory import memory_of
from torch import nn
from torch.nn import functional
from torch.testing import assert_close

pytestmark = pytest.mark.in_child

TP = Mesh((2,), ("tp",))


def layouts(model, mesh=TP, plan=None, **options):
    return {name: str(x) for name, x in choose_plan(model, mesh, plan, **options).layouts.items()}


def mlp(*widths):
    pairs = itertools.pairwise(widths)
    return nn.Sequential(*[x for pair in pairs for x in (nn.Linear(*pair), nn.GELU())][:-1])


class Block(nn.Module):
    """Takes its fused weight apart by a reshape, as vision transformers do."""

    def __init__(self, width, heads):
        super().__init__()
        self.heads, self.norm = heads, nn.LayerNorm(width)
        self.qkv, self.out = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.mlp = mlp(width, 4 * width, width)

    def forward(self, x):
        q, k, v = self.qkv(self.norm(x)).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        mixed = functional.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.out(mixed.transpose(1, 2).flatten(2))
        return x + self.mlp(x)


class Gpt(nn.Module):
    def __init__(self, width=model_zoo.WIDTH, vocabulary=model_zoo.VOCABULARY):
        super().__init__()
        self.positions, self.tokens = nn.Embedding(512, width), nn.Embedding(vocabulary, width)
        self.blocks = nn.Sequential(Block(width, 9), Block(width, 9))
        self.head = nn.Linear(width, vocabulary)

    def forward(self, input_ids, labels=None):
        x = self.positions(torch.arange(input_ids.shape[1])) + self.tokens(input_ids)
        logits = self.head(self.blocks(x)).flatten(0, 1)
        return logits if labels is None else functional.cross_entropy(logits, labels.flatten())


@pytest.mark.usefixtures("first_use")
@pytest.mark.parametrize("ranks", [2, 3])
def test_decoders_match_one_process_at_megatrons_cost(ranks):
    names = "llama-tied", "mistral-2kv", "phi3", "gpt2", "gpt-neox", "bloom", "bert"
    attention = {2: "sdpa", 3: "eager"}[ranks]
    models = {x: model_zoo.build(x, attention) or model_zoo.build(x, "eager") for x in names}

    def body():
        for name, model in models.items():
            model_zoo.check(name, model)

    run_job(body, ranks)


@pytest.mark.usefixtures("first_use")
def test_modules_with_no_plan_match_one_process_at_megatrons_cost():
    torch.manual_seed(0)
    layer = nn.TransformerEncoderLayer(model_zoo.WIDTH, 9, 100, 0.0, batch_first=True)
    encoder, gpt = nn.TransformerEncoder(layer, 2, enable_nested_tensor=False), Gpt()
    x = torch.randn(model_zoo.BATCH, model_zoo.LENGTH, model_zoo.WIDTH)
    padding = model_zoo.batch(padded=True)["attention_mask"] == 0

    def body():
        model = shoal.parallelize(copy.deepcopy(gpt), TP)
        *_, received = step_matches(gpt, model, model_zoo.batch(padded=False), lambda loss: loss)
        assert sorted(received) == sorted(megatron(2))

        model = shoal.parallelize(copy.deepcopy(encoder), TP)
        inputs = {"src": x, "src_key_padding_mask": padding}
        found, expected, received = step_matches(encoder, model, inputs, lambda y: (y * x).mean())
        assert_close(whole(found), expected)
        # Four a layer, but the input needs no gradient.
        assert received == megatron(2)[:7]

    run_job(body, 2)


@pytest.mark.usefixtures("first_use")
def test_plans_on_four_ranks_match_one_process():
    model, inputs = model_zoo.build("mistral-2kv"), model_zoo.batch(padded=False)
    line, grid = Mesh((4,), ("tp",)), Mesh((2, 2), ("dp", "tp"))
    usual = memory_of(model, choose_plan(model, grid, None), ((), inputs)).total

    def body():
        # With two key/value heads, each rank has both and some of their queries.
        for mesh, limit in (line, None), (grid, usual * 3 // 4):
            sharded = shoal.parallelize(
                copy.deepcopy(model), mesh, inputs=inputs, memory_limit=limit
            )
            step_matches(model, sharded, inputs)
            attention = sharded.model.layers[0].self_attn
            assert isinstance(attention.k_proj.weight, shoal.DistTensor) == (mesh is grid)
            assert attention.q_proj.weight.local.numel()

    run_job(body, 4)


def test_cuts_keep_groups_of_heads_together_in_a_fused_weight():
    found = layouts(model_zoo.build("phi3"))
    attention, feed_forward = "model.layers.1.self_attn", "model.layers.1.mlp"
    assert found[f"{attention}.qkv_proj.weight"] == "tp segments(72 24 24) cuts(48 88 112), -"
    assert found[f"{attention}.o_proj.weight"] == "-, tp cuts(48)"
    assert found[f"{feed_forward}.gate_up_proj.weight"] == "tp segments(100 100), -"


def test_a_norm_over_all_heads_follows_them_and_a_lone_key_head_is_replicated():
    assert layouts(model_zoo.build("olmo2"))["model.layers.0.self_attn.k_norm.weight"] == (
        "tp cuts(16)"
    )
    found = layouts(model_zoo.build("llama-mqa"))
    assert found["model.layers.0.self_attn.q_proj.weight"] == "tp cuts(40), -"
    assert not any("k_proj" in name or "v_proj" in name for name in found)


def test_a_models_own_plan_limits_what_is_sharded():
    model = model_zoo.build("llama")
    model.tp_plan = {name: style for name, style in model.tp_plan.items() if "mlp" in name}
    assert {name.split(".")[-2] for name in layouts(model)} == {
        *("embed_tokens", "gate_proj", "up_proj", "down_proj", "lm_head")
    }
    assert "model.layers.0.self_attn.q_proj.weight" in layouts(model, plan="auto")


@pytest.mark.parametrize("name", ["llama", "llama-mqa", "phi3"])
def test_a_model_that_cannot_run_on_meta_tensors_gets_its_own_plan(name):
    model = model_zoo.build(name)
    expected = layouts(model)
    model.model.norm.forward = lambda x: x[x > 0]
    assert layouts(model) == expected
    with pytest.raises(LayoutError, match=r"(?s)failed on meta tensors.*`inputs=`.*`plan=`"):
        layouts(model, plan="auto")


def test_the_search_finds_megatrons_plan_for_a_large_model_on_meta():
    with torch.device("meta"):
        model = transformers.LlamaForCausalLM(transformers.LlamaConfig())
    found = layouts(model, Mesh((8,), ("tp",)), "auto")
    assert found == {
        name: "-, tp" if "o_proj" in name or "down_proj" in name else "tp, -"
        for name, each in model.named_parameters()
        if each.ndim == 2
    }


@pytest.mark.parametrize("kind", ["llama", "gpt2", "bert", "bloom"])
def test_the_search_shards_layers_that_the_head_and_the_mlp_dwarf(kind):
    sizes = {"hidden_size": 64, "num_attention_heads": 4, "num_hidden_layers": 2}
    config = transformers.AutoConfig.for_model(kind, **sizes)
    with torch.device("meta"):
        model = model_zoo.auto_class(kind).from_config(config).eval()
    found = dry_run(model, choose_plan(model, TP, "auto"), ((), model_zoo.batch(padded=False)))
    assert sorted(each.bytes_received for each in found) == sorted(megatron(2, width=64))


def test_a_classifiers_small_layers_are_not_worth_a_collective():
    config = model_zoo.build("bert").config
    model = transformers.BertForSequenceClassification(config).eval()
    assert len(dry_run(model, choose_plan(model, TP, None), example_inputs(model))) == 9


def test_a_chain_of_layers_is_sharded_by_its_wide_dimensions():
    by_output, by_input = "tp, -", "-, tp"
    found = layouts(mlp(16, 256, 16, 256, 16))
    assert [found[f"{x}.weight"] for x in (0, 2, 4, 6)] == [by_output, by_input] * 2
    found = layouts(mlp(256, 16, 256, 16))
    assert [found[f"{x}.weight"] for x in (0, 2, 4)] == [by_input, by_output, by_input]


def test_a_long_loop_over_positions_can_be_searched():
    class Stepwise(nn.Sequential):
        def forward(self, x):
            hidden = self[0](x)
            rows = hidden[:1]
            for index in range(1, len(x)):
                rows = torch.cat([rows, hidden[index : index + 1]])
            return self[2](rows)

    found = layouts(Stepwise(*mlp(8, 64, 8)), inputs=torch.empty(1100, 8))
    assert (found["0.weight"], found["2.weight"]) == ("tp, -", "-, tp")


def test_an_unnamed_axis_takes_the_cheaper_role():
    with torch.device("meta"):
        model = mlp(1024, 4096, 1024)
    mesh = Mesh((2,), ("x",))
    few, many = (
        choose_plan(model, mesh, "auto", torch.empty(n, 1024, device="meta")) for n in (8, 1 << 16)
    )
    assert few.layouts and not few.data_axes
    assert not many.layouts and many.data_axes == ("x",)
    data = choose_plan(model, Mesh((2,), ("dp",)), "auto", torch.empty(8, 1024))
    assert not data.layouts and data.data_axes == ("dp",)


@pytest.mark.parametrize("names", [("dp", "tp"), ("x",)])
def test_every_memory_limit_from_the_least_found_is_met(names):
    model, mesh = Gpt(), Mesh((2,) * len(names), names)
    given = model_zoo.batch(padded=False)
    usual = memory_of(model, choose_plan(model, mesh, "auto", given), ((), given)).total
    with pytest.raises(LayoutError, match="no plan fits") as refusal:
        choose_plan(model, mesh, "auto", given, 1000)
    least = int(re.search(r"found is (\d+) bytes", str(refusal.value))[1])
    assert least < usual
    for limit in least, (least + usual) // 2:
        plan = choose_plan(model, mesh, "auto", given, limit)
        assert memory_of(model, plan, ((), given)).total <= limit


def test_a_users_plan_is_held_to_the_memory_limit():
    with pytest.raises(LayoutError, match="the plan does not fit"):
        layouts(mlp(8, 8), plan={"0.weight": TP.layout("tp", None)}, memory_limit=100)


def test_choosing_leaves_the_model_and_the_generators_alone():
    model, calls = nn.Sequential(nn.Linear(8, 32), nn.Dropout(), nn.Linear(32, 8)), []
    model[0].register_forward_hook(lambda *arguments: calls.append(arguments))
    before = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    state = random.getstate()
    assert layouts(model)
    assert_close((model.state_dict(), torch.get_rng_state()), before, rtol=0, atol=0)
    assert random.getstate() == state and model.training and not calls


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"plan": "fastest"}, 'None, "auto" or a mapping'),
        ({"memory_limit": 0}, "positive number of bytes"),
        ({"memory_limit": "1GB"}, "positive number of bytes"),
        ({"inputs": torch.empty(3, 5)}, r"float32\[3, 5\]"),
    ],
)
def test_bad_arguments_are_named(options, message):
    with pytest.raises(LayoutError, match=message):
        layouts(mlp(8, 8), **options)
