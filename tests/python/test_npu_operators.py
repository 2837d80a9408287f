"""The single-device operators of the torch_npu stand-in, against definitions in float64."""

# Each lambda is used within its own turn of the loop.
# ruff: noqa: B023

import itertools
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch
from npus import FOLDER, python_with, with_npu
from torch.nn.functional import rms_norm, silu
from torch.testing import assert_close

TOLERANCES = {torch.float32: 2e-5, torch.float16: 2e-3, torch.bfloat16: 2e-2}
# From BNSD, and back.
LAYOUTS = {
    "BNSD": (lambda t: t, lambda t, heads: t),
    "BSND": (lambda t: t.transpose(1, 2), lambda t, heads: t.transpose(1, 2)),
    "BSH": (
        lambda t: t.transpose(1, 2).flatten(2),
        lambda t, heads: t.unflatten(2, (heads, -1)).transpose(1, 2),
    ),
    "SBH": (
        lambda t: t.permute(2, 0, 1, 3).flatten(2),
        lambda t, heads: t.unflatten(2, (heads, -1)).permute(1, 2, 0, 3),
    ),
}


@pytest.fixture(autouse=True)
def same_inputs():
    torch.manual_seed(0)


def check(operator, definition, *shapes, dtype=torch.float32):
    """Compares the result, and the gradient of each input."""
    values = [torch.randn(shape).to(dtype) for shape in shapes]
    ours = [each.npu(1).requires_grad_() for each in values]
    exact = [each.double().requires_grad_() for each in values]
    result, expected = operator(*ours), definition(*exact)
    assert (result.dtype, result.device) == (dtype, ours[0].device)
    seed = torch.randn(expected.shape).to(dtype)
    results = result, *torch.autograd.grad(result, ours, seed.npu(1))
    wanted = expected, *torch.autograd.grad(expected, exact, seed.double())
    for got, want in zip(results, wanted, strict=True):
        bound = TOLERANCES[dtype] * want.abs().max().item()
        assert_close(got.cpu().double(), want, rtol=0, atol=bound)


def rotated(x, cos, sin, mode):
    """Multiplies pairs of elements as complex numbers."""
    size = x.size(-1)
    order = torch.arange(size).view(2, -1) if mode == "half" else torch.arange(size).view(-1, 2).t()
    turned = torch.complex(x[..., order[0]], x[..., order[1]]) * 1j
    return x * cos + torch.cat((turned.real, turned.imag), -1)[..., order.flatten().argsort()] * sin


@with_npu
def test_the_norm_swiglu_and_rotation_match_their_definitions():
    import torch_npu

    for ops, dtype in itertools.product((torch_npu, torch.ops.npu), TOLERANCES):
        for normed in (16,), (5, 16):
            check(
                lambda x, gamma: ops.npu_rms_norm(x, gamma, epsilon=0.5)[0],
                lambda x, gamma: rms_norm(x, gamma.shape, gamma, 0.5),
                (3, 5, 16),
                normed,
                dtype=dtype,
            )
        check(ops.npu_swiglu, lambda x: silu(x[:, :3]) * x[:, 3:], (4, 6), dtype=dtype)
        check(lambda x: ops.npu_swiglu(x, 0), lambda x: silu(x[:2]) * x[2:], (4, 6), dtype=dtype)
        for mode in "half", "interleave":
            check(
                lambda *given: ops.npu_rotary_mul(*given, mode),
                lambda *given: rotated(*given, mode),
                (2, 5, 3, 8),
                *[(1, 5, 1, 8)] * 2,
                dtype=dtype,
            )
    x = torch.tensor([[3.0, 4], [300, 400]]).half().npu()
    rstd = torch_npu.npu_rms_norm(x, x[0], 0)[1]
    assert_close(rstd.cpu(), torch.tensor([[1], [0.01]]) / 12.5**0.5)


def scores_of(q, k, hidden=None, pse=0, scale=0.3):
    scores = (q @ k.repeat_interleave(q.size(1) // k.size(1), 1).mT + pse) * scale
    return scores if hidden is None else scores.masked_fill(hidden, -1e30)


def attention(q, k, v, hidden=None, pse=0, kept=1):
    weights = scores_of(q, k, hidden, pse).softmax(-1) * kept
    if hidden is not None:
        weights = weights.masked_fill(hidden, 0)
    return weights @ v.repeat_interleave(q.size(1) // v.size(1), 1)


def outside(rows, keys, before, after):
    every = torch.ones(rows, keys, dtype=torch.bool)
    return every.triu(after + 1) | every.tril(-before - 1)


@with_npu
def test_attention_takes_every_layout_with_grouped_heads_a_bias_and_a_mask():
    from torch_npu import npu_fusion_attention

    hidden = torch.rand(2, 1, 131, 9) < 0.4
    hidden[1, 0, 130] = True
    for (layout, (into, back)), dtype in itertools.product(LAYOUTS.items(), TOLERANCES):

        def ours(q, k, v, pse):
            given = (into(each).contiguous() for each in (q, k, v))
            mask = hidden.npu(1)
            return back(npu_fusion_attention(*given, 6, layout, pse, None, mask, 0.3)[0], 6)

        for pse_shape in (1, 6, 131, 9), (2, 6, 1, 9):
            shapes = (2, 6, 131, 8), (2, 2, 9, 8), (2, 2, 9, 4), pse_shape
            check(ours, lambda q, k, v, pse: attention(q, k, v, hidden, pse), *shapes, dtype=dtype)


@with_npu
def test_attention_hides_what_each_sparse_mode_says():
    from torch_npu import npu_fusion_attention

    compressed = outside(2048, 2048, 2048, 0).npu(1)
    for rows, keys in (140, 270), (270, 133):
        shift, random = keys - rows, torch.rand(rows, keys) < 0.3
        causal = outside(rows, keys, 999, shift)
        with_prefix = causal & (torch.arange(keys) >= torch.tensor([3, 131]).view(2, 1, 1, 1))
        band = {"pre_tockens": 20, "next_tockens": 3}
        for mode, mask, named, hidden in (
            (0, None, band, None),
            (0, random.npu(1), band, random | outside(rows, keys, 20, 3)),
            (1, random.byte().npu(1), band, random),
            (2, compressed, {}, outside(rows, keys, 999, 0)),
            (3, compressed, {}, causal),
            (3, None, {}, causal),
            (4, compressed, band, outside(rows, keys, 20 - shift, 3 + shift)),
            (5, with_prefix.npu(1), {"prefix": [3, 131]}, with_prefix),
            (6, compressed.new_ones(3072, 2048), {"prefix": [3, 131]}, with_prefix),
        ):
            named = {"atten_mask": mask, "scale": 0.3, "sparse_mode": mode, **named}
            check(
                lambda *given: npu_fusion_attention(*given, 2, "BNSD", **named)[0],
                lambda *given: attention(*given, hidden),
                (2, 2, rows, 4),
                *[(2, 1, keys, 4)] * 2,
            )


@with_npu
def test_attention_keeps_packed_sequences_apart_and_returns_the_softmax_statistics():
    import torch_npu

    ends = {"actual_seq_qlen": (3, 3, 140, 145), "actual_seq_kvlen": (5, 6, 150, 152)}
    hidden = torch.block_diag(
        *(
            ~outside(rows, keys, 999, keys - rows)
            for rows, keys in ((3, 5), (0, 1), (137, 144), (5, 2))
        )
    ).logical_not()

    def bnsd(tensor):
        return tensor.transpose(0, 1)[None]

    for ops in torch_npu, torch.ops.npu:
        check(
            lambda *given: bnsd(
                ops.npu_fusion_attention(*given, 4, "TND", scale=0.3, sparse_mode=3, **ends)[0]
            ),
            lambda *given: attention(*map(bnsd, given), hidden),
            (145, 4, 8),
            *[(152, 2, 8)] * 2,
        )

    q = torch.randn(7, 4, 8)
    scores = scores_of(bnsd(q), bnsd(q), torch.block_diag(torch.ones(2, 2), torch.ones(5, 5)) == 0)
    largest = scores.amax(-1, keepdim=True).expand(1, 4, 7, 8)
    total = (scores - largest[..., :1]).exp().sum(-1, keepdim=True).expand_as(largest)
    q, attend = q.npu(), torch_npu.npu_fusion_attention
    ends = {"actual_seq_qlen": [2, 7], "actual_seq_kvlen": [2, 7], "scale": 0.3}
    by_token = attend(q, q, q, 4, "TND", softmax_layout="TND", **ends)
    by_sequence = attend(q, q, q, 4, "TND", **ends)
    batched = attend(*[q[None, 2:]] * 3, 4, "BSND", scale=0.3)
    for index, expected in (1, largest), (2, total):
        assert_close(bnsd(by_token[index]).cpu(), expected)
        joined = torch.cat([each.flatten() for each in expected.split([2, 5], 2)])
        assert_close(by_sequence[index].cpu(), joined.view(7, 4, 8))
        assert_close(batched[index].cpu(), expected[:, :, 2:])
    assert (batched[3].numel(), *batched[4:]) == (0, 0, 0, 100)


@with_npu
def test_attention_drops_the_same_scores_in_both_passes():
    from torch_npu import npu_fusion_attention

    def dropped(q, k, v, seed=5):
        torch.npu.manual_seed_all(seed)
        with torch.autocast("npu"):
            return npu_fusion_attention(q, k, v, 2, "BNSD", scale=0.3, keep_prob=0.75)[0]

    # With these inputs, the result shows which scores were kept.
    blank = torch.zeros(1, 2, 200, 8).npu(1), torch.zeros(1, 2, 8, 8).npu(1)
    identity = torch.eye(8).expand(1, 2, 8, 8).npu(1)
    kept = dropped(*blank, identity).cpu() != 0
    assert 0.7 < kept.float().mean() < 0.8
    assert not torch.equal(kept[:, :, :72], kept[:, :, 128:])
    assert not torch.equal(kept, dropped(*blank, identity, seed=6).cpu() != 0)
    shapes = (1, 2, 200, 8), *[(1, 2, 8, 8)] * 2
    check(dropped, lambda *given: attention(*given, kept=kept / 0.75), *shapes)


@with_npu
def test_an_int8_product_is_exact_before_it_is_scaled():
    from torch_npu import npu_quant_matmul

    x1 = torch.randint(100, 128, (2, 3, 2500), dtype=torch.int8)
    x2 = torch.randint(100, 128, (2500, 5), dtype=torch.int8)
    exact = x1.long() @ x2.long()
    # The bias leaves a small remainder, in which any rounding of the sum would show.
    bias, rows, columns = -exact[0, 0].int() + 1, torch.rand(3), torch.rand(5)
    expected = (exact + bias).double() * rows[:, None] * columns
    named = {"pertoken_scale": rows.npu(), "bias": bias.npu()}
    for scale in columns, columns.view(torch.int32).long() | 1 << 46:
        given = x1.npu(), x2.npu(), scale.npu()
        result = torch.ops.npu.npu_quant_matmul(*given, **named, output_dtype=torch.float32)
        assert_close(result.cpu(), expected.float())
        assert_close(npu_quant_matmul(*given, **named).cpu(), expected.bfloat16())


@with_npu
def test_a_refusal_names_the_argument():
    import torch_npu
    from torch_npu.optim import NpuFusedAdamW

    x, codes = torch.ones(1, 2, 4, 4).npu(), torch.ones(4, 4).char().npu()

    def attend(key=x, heads=2, layout="BNSD", **named):
        torch_npu.npu_fusion_attention(x, key, key, heads, layout, **named)

    def packed(ends):
        named = {"actual_seq_qlen": ends, "actual_seq_kvlen": [2]}
        torch_npu.npu_fusion_attention(x[0], x[0], x[0], 4, "TND", **named)

    for words, call in {
        "input is on cpu": lambda: torch_npu.npu_swiglu(x.cpu()),
        "input is torch.float64": lambda: torch_npu.npu_swiglu(x.double()),
        "dimension 0 of input is 1": lambda: torch_npu.npu_swiglu(x, 0),
        "gamma on npu:1": lambda: torch_npu.npu_rms_norm(x, x[0].npu(1)),
        "gamma has shape": lambda: torch_npu.npu_rms_norm(x, x[0, 0, 0, :1]),
        "rotary_mode is 'quarter'": lambda: torch_npu.npu_rotary_mul(x, x, x, "quarter"),
        "r1 has shape": lambda: torch_npu.npu_rotary_mul(x[:, :1], x, x),
        "implement offset": lambda: torch_npu.npu_quant_matmul(codes, codes, x, offset=x),
        "implement padding_mask": lambda: attend(padding_mask=x),
        "implement sink": lambda: attend(sink=x),
        "implement sparse_mode 7": lambda: attend(sparse_mode=7),
        "head_num is 4": lambda: attend(heads=4),
        "key has 4 heads": lambda: attend(x.repeat(1, 2, 1, 1)),
        "key has shape": lambda: attend(x.repeat(2, 1, 1, 1)),
        "atten_mask is torch.float32": lambda: attend(atten_mask=x),
        "atten_mask has shape": lambda: attend(atten_mask=x[..., :3].bool()),
        "keep_prob is 0": lambda: attend(keep_prob=0),
        "needs actual_seq_qlen": lambda: packed(None),
        "running sums that end at 2": lambda: packed([1]),
        "parameter is on cpu": lambda: NpuFusedAdamW([torch.ones(1)]).step(),
    }.items():
        with pytest.raises(RuntimeError, match=words):
            call()


def compare_transformers_attentions():
    import transformers
    from torch_npu.optim import NpuFusedAdamW

    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "vocab_size": 50}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2}
    config = transformers.LlamaConfig(**sizes, **heads, initializer_range=0.3)
    model = transformers.LlamaForCausalLM(config).half().npu()
    tokens = torch.randint(50, (2, 9)).npu()
    padded = torch.arange(9).npu() >= torch.tensor([[0], [3]]).npu()
    for mask in torch.ones_like(padded), padded:
        results = []
        for implementation in "eager", "flash_attention_2":
            model.set_attn_implementation(implementation)
            assert model.config._attn_implementation == implementation
            model.zero_grad()
            logits = model(tokens, attention_mask=mask).logits[mask]
            logits.float().square().mean().backward()
            results.append((logits, model.model.layers[0].self_attn.k_proj.weight.grad))
        assert_close(*results, atol=0.03, rtol=0.01)
    NpuFusedAdamW(model.parameters(), lr=0.1, eps=1e-3).step()
    assert not torch.equal(model(tokens, attention_mask=mask).logits[mask], logits)


@pytest.mark.skipif(not find_spec("transformers"), reason="it needs transformers")
@pytest.mark.usefixtures("first_use")
def test_transformers_flash_attention_agrees_with_its_eager_attention(monkeypatch):
    # In a new process, since transformers looks for torch_npu only when it is first imported.
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    program = f"import {__name__} as tests; tests.compare_transformers_attentions()"
    python_with([FOLDER, Path(__file__).parent], program)
