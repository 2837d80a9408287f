"""Models and scripts as their authors write them, with no hint for Shoal."""

import copy

import pytest
import shoal
import torch
from layouts import counting
from ranks import on_ranks
from shoal import Mesh, parallelize
from test_parallelize_transformers import IDS, line, made, whole
from torch import nn
from torch.nn import functional
from torch.testing import assert_close
from transformers import LlamaForCausalLM

pytestmark = pytest.mark.in_child

PAIR = Mesh((2,), ("tp",))


class Rotary(nn.Module):
    """Attention with complex rotations, for at most 40 positions."""

    def __init__(self):
        super().__init__()
        self.q, self.k, self.v, self.out = (nn.Linear(64, 64, bias=False) for _ in range(4))
        self.angles = torch.polar(torch.ones(40, 1, 8), torch.randn(40, 1, 8))

    def rotated(self, x, start):
        pairs = torch.view_as_complex(x.unflatten(-1, (4, 8, 2)))
        with torch.autocast(x.device.type, enabled=False):
            return torch.view_as_real(pairs * self.angles[start : start + x.shape[1]]).flatten(3)

    def forward(self, x, start: int):
        q, k = self.rotated(self.q(x), start), self.rotated(self.k(x), start)
        heads = (each.transpose(1, 2) for each in (q, k, self.v(x).unflatten(-1, (4, 16))))
        return self.out(functional.scaled_dot_product_attention(*heads).transpose(1, 2).flatten(2))


class Keywords(nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, **named):
        return self.inner(**named)


class Required(Keywords):
    def forward(self, input_ids, attention_mask, labels):
        return self.inner(input_ids=input_ids, attention_mask=attention_mask, labels=labels).loss


def gradients(model):
    return [whole(each.grad) for each in model.parameters()]


@on_ranks(2)
def test_complex_rotations_and_autocast_leave_the_heads_sharded():
    torch.manual_seed(0)
    alone, x = Rotary(), torch.randn(2, 5, 64)
    model = parallelize(copy.deepcopy(alone), PAIR)
    alone(x, 3).square().sum().backward()
    with counting() as received:
        model(x, 3).square().sum().backward()
    assert received == [x.nbytes]
    assert [2 * each.local.numel() for each in model.parameters()] == [64 * 64] * 4
    assert_close(gradients(model), gradients(alone), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("wrapper", [Keywords, Required])
def test_a_wrapped_model_gets_its_inner_models_inputs(wrapper):
    found = shoal.explain(wrapper(made(LlamaForCausalLM)), PAIR, "auto")
    assert len(found.collectives) == len(shoal.explain(made(LlamaForCausalLM), PAIR).collectives)


def test_the_guessed_inputs_are_the_first_that_the_model_accepts():
    digits = nn.Sequential(nn.Conv2d(1, 8, 3), nn.Flatten(), nn.Linear(8 * 26 * 26, 10))
    assert shoal.explain(digits, PAIR).inputs == "float32[8, 1, 28, 28]"
    assert shoal.explain(Rotary(), PAIR).inputs == "float32[8, 32, 64], 0"
    both = nn.Transformer(16, 2, 1, 1, 32, batch_first=True)
    assert shoal.explain(both, PAIR).inputs == "float32[8, 128, 16], float32[8, 128, 16]"


@pytest.mark.parametrize(
    ("shape", "names", "plan"),
    [
        ((2, 2), ("model", "data"), None),
        ((2, 2), ("mp", "dp"), "auto"),
        ((2, 1), ("a", "b"), None),
    ],
)
def test_the_weights_lie_along_the_axis_that_is_meant(shape, names, plan):
    found = shoal.explain(made(LlamaForCausalLM), Mesh(shape, names), plan).plan
    assert str(found["model.layers.0.mlp.up_proj.weight"]) == f"{names[0]}, -"


@on_ranks(2)
def test_a_sampling_loop_draws_one_processs_tokens():
    alone, model = made(LlamaForCausalLM), parallelize(made(LlamaForCausalLM), line())
    found = []
    for each in alone, model:
        torch.manual_seed(1)
        found.append(torch.multinomial(each(IDS).logits[:, -1].softmax(-1), 9).tolist())
    assert found[0] == found[1]


@on_ranks(2)
def test_a_list_of_losses_makes_a_tensor():
    alone, model = made(LlamaForCausalLM), parallelize(made(LlamaForCausalLM), line())
    with torch.no_grad():
        losses = [[each(x, labels=x).loss for x in IDS.split(1)] for each in (model, alone)]
    assert_close(*map(torch.tensor, losses))


@on_ranks(3)
def test_an_empty_model_is_initialised_without_gathering_a_weight():
    with torch.device("meta"):
        model = made(LlamaForCausalLM, pad_token_id=30, hidden_size=96, tie_word_embeddings=False)
    parallelize(model, line()).to_empty(device="cpu")
    up = model.model.layers[0].mlp.up_proj
    with counting() as received:
        model.init_weights()
        up.reset_parameters()
    table = model.get_input_embeddings().weight.full()
    assert max(received) <= 2 * table[0].nbytes
    assert table.any(1).tolist() == [row != 30 for row in range(37)]
    assert 0.018 < table.std() < 0.022
    assert 0.99 < up.weight.full().abs().max() * 96**0.5 <= 1


@on_ranks(2, 3)
def test_a_write_to_one_row_reaches_its_sharded_weight():
    torch.manual_seed(0)
    alone = nn.Embedding(5, 3)
    model = parallelize(copy.deepcopy(alone), line(), {"weight": "tp, -"})
    rows = []
    for weight in alone.weight, model.weight:
        with torch.no_grad():
            weight[0].zero_()
            weight.data[3].fill_(2)
            (row := weight[4].add_(1).exp_())[1:].mul_(3)
            rows.append(whole(row).clone())
    assert_close(rows[1], rows[0])
    assert_close(model.weight.full(), alone.weight)


@on_ranks(2)
def test_a_compiled_layer_gives_one_processs_gradients():
    alone, model = made(LlamaForCausalLM), parallelize(made(LlamaForCausalLM), line())
    model.model.layers[0].mlp.compile(backend="aot_eager")
    for each in alone, model, alone, model:
        each(IDS, labels=IDS).loss.backward()
    assert_close(gradients(model), gradients(alone))
