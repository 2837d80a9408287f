"""Checks `parallelize` on tiny random models of transformers, against one process and Megatron.

./dev python tests/python/model_zoo.py [--ranks 2 3] [--plan auto] [NAME...]
"""

import argparse
import copy
import sys
import warnings
from typing import NamedTuple
from unittest import mock

import shoal
import torch
import torch.distributed as dist
import transformers
from layouts import counting
from ranks import run_job
from shoal._tensor import collectives
from torch.testing import assert_close

LAYERS, BATCH, LENGTH, WIDTH, VOCABULARY = 2, 2, 8, 72, 101
SIZES = {"hidden_size": WIDTH, "num_hidden_layers": LAYERS, "vocab_size": VOCABULARY}
TOKENS = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
MHA = {"num_attention_heads": 9, "intermediate_size": 100}
GQA = MHA | {"num_key_value_heads": 3}
ROTARY = GQA | {"head_dim": 8}


class Entry(NamedTuple):
    """`extra` counts each layer's collectives that its shape needs beyond Megatron's four. None of
    them is larger than those."""

    kind: str
    options: dict
    extra: int = 0


ZOO = {
    "llama": Entry("llama", GQA),
    "llama-tied": Entry("llama", GQA | {"tie_word_embeddings": True, "attention_bias": True}),
    "mistral-2kv": Entry("mistral", ROTARY | {"num_attention_heads": 16, "num_key_value_heads": 2}),
    # The gradients of the lone key and value are summed.
    "llama-mqa": Entry("llama", MHA | {"num_key_value_heads": 1}, 2),
    "mistral": Entry("mistral", ROTARY | {"sliding_window": 4}),
    "qwen2": Entry("qwen2", GQA),
    # So are those of the two norms' weights, which all heads share, in a bucket.
    "qwen3": Entry("qwen3", ROTARY, 1),
    "gemma2": Entry("gemma2", ROTARY),
    "gemma3": Entry("gemma3_text", ROTARY, 1),
    "phi": Entry("phi", GQA),
    "phi3": Entry("phi3", GQA),
    # Two norms span all heads, forward and backward.
    "olmo2": Entry("olmo2", GQA, 4),
    "gpt2": Entry("gpt2", {"num_attention_heads": 9}),
    "gpt-neox": Entry("gpt_neox", MHA),
    "gptj": Entry("gptj", {"num_attention_heads": 9, "rotary_dim": 4}),
    "opt": Entry("opt", {"num_attention_heads": 9, "ffn_dim": 100, "word_embed_proj_dim": WIDTH}),
    "bloom": Entry("bloom", {"num_attention_heads": 9}),
    "falcon": Entry("falcon", MHA | {"new_decoder_architecture": True, "num_kv_heads": 3}),
    "falcon-alibi": Entry("falcon", MHA | {"multi_query": False, "alibi": True}),
    # One rank computes the lone key and value, since they share a weight with the queries.
    "falcon-mqa": Entry("falcon", MHA, 3),
    "starcoder2": Entry("starcoder2", GQA),
    "granite": Entry("granite", GQA),
    "cohere": Entry("cohere", GQA),
    "stablelm": Entry("stablelm", GQA | {"partial_rotary_factor": 0.5}),
    "glm": Entry("glm", ROTARY),
    "bert": Entry("bert", MHA),
}


def auto_class(kind):
    if kind == "bert":
        return transformers.AutoModelForMaskedLM
    return transformers.AutoModelForCausalLM


def build(name, attention="sdpa"):
    """Returns None if the model lacks that kind of attention."""
    kind, options, _ = ZOO[name]
    config = transformers.AutoConfig.for_model(kind, **SIZES, **TOKENS, **options)
    auto = auto_class(kind)
    if attention == "sdpa" and not auto._model_mapping[type(config)]._supports_sdpa:
        return None
    torch.manual_seed(0)
    model = auto.from_config(config, attn_implementation=attention).eval()
    with torch.no_grad():
        # Biases start as zeros and norms as ones, which would hide a wrong part.
        for each in model.parameters():
            each += 0.1 * torch.randn_like(each)
    return model


def batch(padded):
    ids = torch.randint(3, VOCABULARY, (BATCH, LENGTH), generator=torch.Generator().manual_seed(1))
    if not padded:
        return {"input_ids": ids, "labels": ids}
    mask = torch.arange(LENGTH) < torch.tensor([[LENGTH], [LENGTH - 3]])
    labels = ids.masked_fill(~mask, -100)
    return {"input_ids": ids * mask, "attention_mask": mask.long(), "labels": labels}


def whole(tensor):
    return tensor.full() if isinstance(tensor, shoal.DistTensor) else tensor


def megatron(ranks, layers=LAYERS, tokens=BATCH * LENGTH, width=WIDTH):
    """The bytes of each collective: the embedding's, four a layer, the head's and the loss's."""
    activation = 2 * (ranks - 1) * -(-tokens * width // ranks) * 4
    return [activation] * (2 + 4 * layers) + [(ranks - 1) * tokens * 32]


def step_matches(reference, model, inputs, loss_of=lambda output: output.loss):
    """Returns both outputs, and the bytes of each collective in a forward and a backward pass."""
    reference.zero_grad()
    model.zero_grad()
    (expected_loss := loss_of(expected := reference(**inputs))).backward()
    start_sum = collectives.start_sum

    def bucket(data, ranks, tag):
        received.append(2 * (len(ranks) - 1) * -(-data.numel() // len(ranks)) * data.itemsize)
        return start_sum(data, ranks, tag)

    buckets = mock.patch.object(collectives, "start_sum", bucket)
    with warnings.catch_warnings(), counting() as received, buckets:
        warnings.filterwarnings("error", ".*no (sharding )?rule.*")
        (loss := loss_of(found := model(**inputs))).backward()
    assert_close(whole(loss), expected_loss)
    for (name, ours), theirs in zip(model.named_parameters(), reference.parameters(), strict=True):
        assert_close(whole(ours.grad), theirs.grad, rtol=1e-4, atol=1e-5, msg=lambda x: name + x)  # noqa: B023
    return found, expected, received


def check(name, reference, plan=None):
    ranks = dist.get_world_size()
    model = shoal.parallelize(copy.deepcopy(reference), shoal.Mesh((ranks,), ("tp",)), plan)
    plain = [n for n, x in model.named_parameters() if not isinstance(x, shoal.DistTensor)]
    matrices = [each for each in plain if model.get_parameter(each).ndim > 1]
    spared = (
        "position",
        "wpe",
        "token_type",
        "transform.dense",
        *["k_proj", "v_proj"] * ("mqa" in name),
    )
    assert all(any(word in each for word in spared) for each in matrices), matrices
    allowed = megatron(ranks)
    allowed += allowed[:1] * LAYERS * ZOO[name].extra
    for padded in (False, True):
        found, expected, received = step_matches(reference, model, batch(padded))
        assert_close(whole(found.logits), expected.logits, rtol=1e-4, atol=1e-5)
        assert len(received) <= len(allowed) and sum(received) <= sum(allowed), received
    return received


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join(ZOO))
    parser.add_argument("--ranks", nargs="+", type=int, default=[2, 3])
    parser.add_argument("--plan", choices=["auto"])
    options = parser.parse_args()
    torch.set_num_threads(1)
    transformers.logging.set_verbosity_error()
    failures = 0
    for name in options.names or ZOO:
        models = {x: model for x in ("sdpa", "eager") if (model := build(name, x))}

        def body(name=name, models=models):
            for attention, model in models.items():
                received = check(name, model, options.plan)
                if dist.get_rank() == 0:
                    usual = megatron(ranks := dist.get_world_size())
                    print(
                        f"{name:13} {attention:6}{ranks} ranks: {len(received)} collectives, "
                        f"{sum(received) / sum(usual):.2f} of Megatron's bytes"
                    )

        for ranks in options.ranks:
            try:
                run_job(body, ranks)
            except AssertionError:
                print(f"{name} FAILED on {ranks} ranks")
                failures += 1
    return failures > 0


if __name__ == "__main__":
    sys.exit(main())
