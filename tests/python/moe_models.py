"""Compares parallelized mixtures of experts with one process, on every rank.

As a command, `python moe_models.py [MODEL_TYPE...]` tries more models and meshes than the tests do.
"""

import copy
import functools
import math
import os
import sys
import warnings

import shoal
import torch
from ranks import run_job
from torch.testing import assert_close
from transformers import AutoConfig, AutoModelForCausalLM

VOCABULARY, HIDDEN, WIDTH = 50, 32, 20
IMPLEMENTATIONS = "grouped_mm", "batched_mm", "eager"
TINY = {
    "vocab_size": VOCABULARY,
    "hidden_size": HIDDEN,
    "intermediate_size": WIDTH,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "num_experts_per_tok": 2,
    "initializer_range": 0.2,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": None,
}
LATENT = {"q_lora_rank": 8, "kv_lora_rank": 8, "qk_rope_head_dim": 4, "qk_nope_head_dim": 4}
LATENT |= {"v_head_dim": 8, "num_key_value_heads": 4}
GROUPS = {"n_routed_experts": 8, "n_group": 2, "topk_group": 1, "first_k_dense_replace": 1}
INNER = {"moe_intermediate_size": WIDTH}
MODELS = {
    "mixtral": {"num_local_experts": 5},
    "gpt_oss": {"num_local_experts": 4, "head_dim": 8},
    "qwen2_moe": {"num_experts": 6, "shared_expert_intermediate_size": 24} | INNER,
    "qwen3_moe": {"num_experts": 16} | INNER,
    "olmoe": {"num_experts": 2},
    "deepseek_v3": LATENT | GROUPS | INNER,
    "granitemoe": {"num_local_experts": 7},
    "glm4_moe": {"head_dim": 8} | GROUPS | INNER,
    "phimoe": {"num_local_experts": 4, "router_jitter_noise": 0.0},
    "ernie4_5_moe": {"moe_num_experts": 4, "moe_k": 2} | INNER,
    "llama4_text": {"num_local_experts": 4, "head_dim": 8, "intermediate_size_mlp": 24},
}


@functools.cache
def tiny_model(model_type):
    torch.manual_seed(0)
    config = AutoConfig.for_model(model_type, **TINY | MODELS[model_type])
    model = AutoModelForCausalLM.from_config(config)
    for name, parameter in model.named_parameters():
        # Biases start at zero, which would hide one that counts twice.
        if name.endswith("bias") or not parameter.any():
            torch.nn.init.normal_(parameter, std=0.2)
    return model


def experts_plan(model, mesh, experts=None, width=None):
    """Shards the experts alone: by their number along `experts`, and by their `width`."""
    plan = {}
    for path, module in model.named_modules():
        if not hasattr(module, "gate_up_proj"):
            continue
        inner = 2 if getattr(module, "is_transposed", True) else 1
        half = module.gate_up_proj.shape[inner] // 2
        shards = mesh.shape[mesh.names.index(width)] if width else 1
        pairs = [2 * min(half, -(-half // shards) * each) for each in range(1, shards)]
        concatenated = getattr(module, "is_concatenated", True)
        kind, value = ("segments", (half, half)) if concatenated else ("cuts", pairs)
        for name, parameter in module.named_parameters():
            dim = {"gate_up_proj": inner, "gate_up_proj_bias": 1, "down_proj": 3 - inner}.get(name)
            axes = [width if each == dim else None for each in range(1, parameter.ndim)]
            options = {kind: {dim: value}} if width and name.startswith("gate") else {}
            if experts or any(axes):
                plan[f"{path}.{name}"] = mesh.layout(experts, *axes, **options)
    return plan


def whole(tensor):
    return tensor.full() if isinstance(tensor, shoal.DistTensor) else tensor


def assert_same(found, expected, what, tolerance=1e-4):
    """By the tensor's own scale, since some gradients are smaller than any fixed tolerance."""
    limit = tolerance * float(expected.detach().abs().max()) + 1e-7
    assert_close(whole(found), expected, rtol=0, atol=limit, msg=lambda text: f"{what}: {text}")


def assert_same_gradients(model, alone, tolerance=1e-4):
    for name, parameter in alone.named_parameters():
        found = model.get_parameter(name).grad
        if parameter.grad is None:
            assert found is None or not whole(found).any(), name
        else:
            assert_same(found, parameter.grad, name, tolerance)


def compare(model, alone, implementations=IMPLEMENTATIONS, batch=3, generates=True):
    tokens = torch.randint(2, VOCABULARY, (batch, 5), generator=torch.Generator().manual_seed(1))
    for implementation in implementations:
        outputs = []
        for each in (model, alone):
            if each._can_set_experts_implementation():
                each.set_experts_implementation(implementation)
            each.zero_grad()
            outputs.append(each(tokens, labels=tokens, output_router_logits=True))
            outputs[-1].loss.backward()
        for key in ("logits", "loss", "aux_loss"):
            if outputs[1].get(key) is not None:
                assert_same(outputs[0][key], outputs[1][key], f"{implementation} {key}")
        assert_same_gradients(model, alone)
    if generates:
        found, expected = (x.generate(tokens, max_new_tokens=3) for x in (model, alone))
        assert torch.equal(whole(found), expected)


def _sweep(mesh, model_types):
    warnings.filterwarnings("always", "shoal: no rule")
    for model_type in model_types:
        alone = copy.deepcopy(tiny_model(model_type))
        compare(shoal.parallelize(copy.deepcopy(alone), mesh), alone)
        if torch.distributed.get_rank() == 0:
            print(f"{model_type} on {mesh}: equal to one process", flush=True)


if __name__ == "__main__":
    os.environ["OMP_NUM_THREADS"] = "1"
    torch.set_num_threads(1)
    chosen = sys.argv[1:] or list(MODELS)
    for each in chosen:
        tiny_model(each)
    for shape, names in ((3,), "tp"), ((3,), "ep"), ((2, 2), "ep tp"), ((2, 2), "dp ep"):
        run_job(
            functools.partial(_sweep, shoal.Mesh(shape, names.split()), chosen), math.prod(shape)
        )
