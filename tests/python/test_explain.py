"""`shoal.explain` predicts what real ranks send and hold, and changes nothing."""

import copy
import random
import threading
import warnings
from unittest import mock
from xml.etree import ElementTree

import pytest
import shoal
import torch
import torch.distributed as dist
from layouts import counting, numbers
from ranks import on_ranks
from shoal import moe
from shoal._tensor import collectives
from torch import nn
from transformers import (
    BertConfig,
    BertForMaskedLM,
    GPT2Config,
    GPT2LMHeadModel,
    LlamaConfig,
    LlamaForCausalLM,
    MixtralConfig,
    MixtralForCausalLM,
    T5Config,
    T5ForConditionalGeneration,
    ViTConfig,
    ViTForImageClassification,
)

pytestmark = pytest.mark.in_child

PAIR = shoal.Mesh((2,), ("tp",))
SIZES = {"hidden_size": 32, "intermediate_size": 50, "num_attention_heads": 4, "vocab_size": 61}
SIZES |= {"num_hidden_layers": 2}
MLP_PLAN = {"0.weight": "tp, -", "2.weight": "-, tp"}


def mlp():
    return nn.Sequential(nn.Linear(8, 13), nn.GELU(), nn.Linear(13, 8))


def llama():
    return LlamaForCausalLM(LlamaConfig(**SIZES, num_key_value_heads=2, use_cache=False))


def gpt2():
    return GPT2LMHeadModel(GPT2Config(n_embd=32, n_layer=1, n_head=4, vocab_size=61, n_positions=9))


def bert():
    return BertForMaskedLM(BertConfig(**SIZES)).eval()


def tokens():
    ids = torch.arange(30).view(5, 6)
    return {"input_ids": ids, "labels": ids, "attention_mask": (ids % 6 < 5).long()}


def local(tensor):
    return getattr(tensor, "local", tensor)


def measured(model, inputs):
    """What this rank receives in each pass, and the bytes of parameters and saved activations."""
    saved, start_sum = {}, collectives.start_sum

    def pack(tensor):
        saved[tensor.untyped_storage()._cdata] = tensor.untyped_storage()
        return tensor.detach()

    def bucket(data, ranks, tag):
        back.append(2 * (len(ranks) - 1) * -(-data.numel() // len(ranks)) * data.itemsize)
        return start_sum(data, ranks, tag)

    with counting() as forth, torch.autograd.graph.saved_tensors_hooks(pack, lambda x: x):
        result = model(**inputs).loss if isinstance(inputs, dict) else model(inputs)
    with counting() as back, mock.patch.object(collectives, "start_sum", bucket):
        result.backward(torch.ones_like(result))
    held = [local(each) for each in (*model.parameters(), *model.buffers())]
    for each in held:
        saved.pop(each.untyped_storage()._cdata, None)
    memory = (
        sum(each.nbytes for each in held),
        sum(local(each.grad).nbytes for each in model.parameters() if each.grad is not None),
        sum(each.nbytes() for each in saved.values()),
    )
    return len(forth), sum(forth), len(back), sum(back), memory


def check_prediction(model, mesh, plan, inputs):
    found = shoal.explain(model, mesh, plan, inputs=inputs)
    shoal.parallelize(model, mesh, found.plan)
    own = measured(model, inputs)
    if dist.get_rank() == 1:
        with counting() as sent:
            assert str(shoal.explain(model, mesh, inputs=inputs)) == str(found)
        assert not sent
    by_rank = [None] * dist.get_world_size()
    dist.all_gather_object(by_rank, own)
    *traffic, memories = zip(*by_rank, strict=True)
    predicted = [
        figure
        for each in (found.forward, found.backward)
        for figure in (len(each.collectives), each.bytes_received)
    ]
    name = type(model).__name__
    assert predicted == [max(each) for each in traffic], name
    parameters, gradients, activations = max(memories, key=lambda x: sum(x) + 2 * x[1])
    assert found.memory[:3] == (parameters, gradients, 2 * gradients), name
    assert found.memory.activations == pytest.approx(activations, rel=0.02), name


@on_ranks(2, 3, 4)
def test_predictions_come_true():
    size = dist.get_world_size()
    mesh = shoal.Mesh((2, 2), ("dp", "tp")) if size == 4 else shoal.Mesh((size,), ("tp",))
    torch.manual_seed(0)
    check_prediction(mlp(), mesh, MLP_PLAN, numbers(5, 8))
    for make in (llama, gpt2, bert):
        check_prediction(make(), mesh, None, tokens())


@on_ranks(2)
def test_the_busiest_rank_need_not_be_the_first():
    plan = {"0.weight": PAIR.layout("tp", None, cuts={0: [2]})}
    check_prediction(mlp(), PAIR, plan, numbers(5, 8))


@on_ranks(2)
def test_the_collectives_of_experts_are_predicted():
    torch.manual_seed(0)
    config = MixtralConfig(**SIZES, num_key_value_heads=2, num_local_experts=4)
    check = shoal.explain(model := MixtralForCausalLM(config), PAIR, inputs=tokens())
    *traffic, _ = measured(shoal.parallelize(model, PAIR), tokens())
    assert (traffic[0] + traffic[2], traffic[1] + traffic[3]) == (
        len(check.collectives),
        check.bytes_received,
    )
    mesh = shoal.Mesh((2,), ("ep",))
    found = shoal.explain(model := MixtralForCausalLM(config), mesh, inputs=tokens())
    with mock.patch.object(moe, "dispatch", wraps=moe.dispatch) as dispatch:
        shoal.parallelize(model, mesh)(**tokens())
    assert found.forward.collectives.count("dispatch") == dispatch.call_count == 2
    assert "equally often" in str(found)


def test_a_large_model_folds_into_a_screen():
    with torch.device("meta"):
        found = shoal.explain(LlamaForCausalLM(LlamaConfig()), shoal.Mesh((4,), ("tp",)))
    lines = str(found).splitlines()
    assert len(lines) < 35 and max(map(len, lines)) <= 100
    assert (
        "model.layers.0-31" in str(found) and "Assumed inputs: input_ids=int64[8, 128]" in lines[1]
    )
    all_reduce = 2 * 3 * (8 * 128 * 4096 // 4) * 4
    for name in ("model.layers.7.mlp", "model.layers.31.self_attn"):
        layer = found.layers[name]
        assert layer.forward == layer.backward == (("all_reduce",), all_reduce)
    assert found.layers["lm_head"].backward.bytes_received == all_reduce
    assert str(found.layers["lm_head"].output) == "-, -, tp"
    assert len(found.collectives) == 4 * 32 + 3


def test_buckets_of_gradients_belong_to_the_whole_model():
    with torch.device("meta"):
        model = nn.Sequential(*[nn.Linear(1000, 1000) for _ in range(9)])
    found = shoal.explain(model, shoal.Mesh((2,), ("dp",)), {})
    assert found.backward.bytes_received == found.memory.gradients == 9 * 1001 * 1000 * 4
    assert len(found.collectives) > 1 and "0-8" in str(found)


def test_checkpoints_save_memory_and_repeat_collectives():
    model, mesh = llama(), shoal.Mesh((2, 2), ("dp", "tp"))
    plain = shoal.explain(model, mesh)
    model.gradient_checkpointing_enable({"use_reentrant": False})
    found = shoal.explain(model, mesh)
    assert found.memory.activations < plain.memory.activations / 2
    assert found.layers["model.layers.1.self_attn.o_proj"].backward.collectives == ("all_reduce",)


def test_inputs_are_guessed_with_labels():
    t5 = T5Config(d_model=16, d_kv=4, d_ff=8, num_layers=1, num_heads=4, vocab_size=61)
    guesses = {
        "input_ids=int64[8, 9], labels=int64[8, 9]": gpt2(),
        "decoder_input_ids=int64[8, 128]": T5ForConditionalGeneration(t5),
        "pixel_values=float32[8, 3, 32, 32], labels=int64[8]": ViTForImageClassification(
            ViTConfig(**SIZES, image_size=32)
        ),
        "bfloat16[8, 128, 8]": mlp().bfloat16(),
    }
    for expected, model in guesses.items():
        assert expected in shoal.explain(model, PAIR, {}).inputs


class Awkward(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.norm = nn.Linear(8, 6), nn.BatchNorm1d(6)
        self.register_buffer("repeats", torch.tensor(3))
        self.state = {"lock": threading.Lock(), "calls": [], "last": self.first.weight * 2}

    def forward(self, x, mask):
        self.state["calls"].append(random.random() + torch.rand(()).item())
        x = x[mask > 0]
        for _ in range(self.repeats.item()):
            y = self.first(x)
            assert y.isfinite().all() and not y.isnan().any()
        return torch.special.bessel_j0(self.norm(y).detach()), torch.linalg.pinv(y.detach())


def test_a_model_may_branch_on_values_and_is_left_untouched():
    model, inputs = Awkward(), (numbers(5, 8), torch.tensor([1, 0, 1, 1, 0]))
    model.first.register_forward_hook(lambda *call: pytest.fail("a hook ran"))
    before = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    attributes, python_state = repr([vars(each) for each in model.modules()]), random.getstate()
    with warnings.catch_warnings(), torch.inference_mode(), torch.autocast("cpu"):
        warnings.simplefilter("error")
        found = shoal.explain(model, PAIR, {"first.weight": "-, tp"}, inputs=inputs)
    assert found.layers["first"].forward == (("all_reduce",) * 3, 3 * 3 * 6 * 4)
    assert "a real run may differ" in str(found) and "hooks were not run" in str(found)
    torch.testing.assert_close((model.state_dict(), torch.get_rng_state()), before, rtol=0, atol=0)
    assert repr([vars(each) for each in model.modules()]) == attributes
    assert random.getstate() == python_state


class Inverse(nn.Module):
    def forward(self, x):
        return torch.linalg.inv(x)


@on_ranks(2)
def test_a_missing_rule_is_named_and_the_real_run_still_warns():
    model, x = nn.Sequential(nn.Linear(8, 6), Inverse()), numbers(6, 8)
    found = shoal.explain(model, PAIR, {"0.weight": "tp, -"}, inputs=x)
    assert found.gathered == found.layers["1"].gathered == ("linalg_inv",)
    assert "no rule: linalg_inv" in str(found)
    with pytest.warns(UserWarning, match="linalg_inv"):
        shoal.parallelize(model, PAIR, found.plan)(x)


def test_frozen_weights_need_no_gradients():
    memory = shoal.explain(mlp().requires_grad_(False), PAIR, MLP_PLAN).memory
    assert memory == (4 * (7 * 8 + 7 + 8 * 7 + 8), 0, 0, 0)


def test_the_plan_keeps_a_whole_bias_whole():
    found = shoal.explain(mlp(), PAIR, MLP_PLAN | {"0.bias": "-"})
    assert str(shoal.explain(mlp(), PAIR, found.plan)) == str(found)


def test_names_stay_text():
    name, mesh = "<b>&amp;层" + "长" * 70, shoal.Mesh((2,), ("a_b",))
    model = nn.Sequential()
    model.add_module(name, nn.Linear(4, 4))
    model.add_module("bell\a\n", nn.Linear(4, 4))
    found = shoal.explain(model, mesh, {f"{name}.weight": mesh.layout(None, "a_b")})
    texts = [each.text for each in ElementTree.fromstring(found._repr_svg_()).iter()]
    assert {name, "bell\\x07\\n", "fwd all_reduce a_b"} <= {*texts}
    assert max(len(line.encode("gbk")) for line in str(found).splitlines()) <= 100


class Selecting(nn.Linear):
    def forward(self, x):
        return (y := super().forward(x))[y > 0]


def test_errors_name_the_cause():
    cases = {
        "failed in 1: it selects by a mask": (nn.Sequential(nn.Linear(4, 4), Selecting(4, 4)), {}),
        r"(?s)failed in 0.*float32\[2, 3\]": (mlp(), {"inputs": torch.ones(2, 3)}),
        "cannot guess": (nn.LayerNorm(3), {}),
        "has no shape yet": (nn.LazyLinear(3), {}),
        "must be a torch.nn.Module": ("gpt2", {}),
    }
    for message, (model, options) in cases.items():
        with pytest.raises(shoal.LayoutError, match=message):
            shoal.explain(model, PAIR, {}, **options)
