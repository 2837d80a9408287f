"""A transformers mixture-of-experts model, unedited, with its experts spread over the ranks.

`shoal run -n 3 python expert_parallel.py [MODEL_TYPE...]` compares a forward and a backward pass
with those of one process. The models are tiny and random, so nothing is downloaded.
"""

import copy
import sys
from typing import Any

import shoal.moe
import torch
import torch.distributed as dist
from torch import Tensor
from transformers import AutoConfig, AutoModelForCausalLM
from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS

VOCABULARY = 100
TINY = {
    "vocab_size": VOCABULARY,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "num_experts_per_tok": 2,
}
MODELS: dict[str, dict[str, Any]] = {
    "mixtral": {"num_local_experts": 8},
    "qwen3_moe": {"num_experts": 16, "moe_intermediate_size": 16},
    "gpt_oss": {"num_local_experts": 8, "head_dim": 8},
}


def experts_forward(experts: Any, x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
    rows, counts, routing = shoal.moe.dispatch(x, ids, experts.num_global_experts)
    if len(rows):
        # To transformers' own kernel, a row is a token that chose one local expert.
        local_ids = torch.repeat_interleave(counts)[:, None]
        ones = rows.new_ones(local_ids.shape)
        rows = ALL_EXPERTS_FUNCTIONS["grouped_mm"](experts, rows, local_ids, ones)
    return shoal.moe.combine(rows, routing, weights)


def spread_experts(model: Any) -> dict[str, slice]:
    """Keeps only this rank's experts. Returns the part that it kept of each of their parameters."""
    ALL_EXPERTS_FUNCTIONS.register("shoal", experts_forward)
    model.set_experts_implementation("shoal")
    parts = {}
    for path, module in model.named_modules():
        if path.endswith(".experts"):
            own = shoal.moe.local_experts(module.num_experts)
            module.num_global_experts, module.num_experts = module.num_experts, len(own)
            for name, whole in list(module.named_parameters(recurse=False)):
                part = parts[f"{path}.{name}"] = slice(own.start, own.stop)
                setattr(module, name, torch.nn.Parameter(whole[part].detach().clone()))
    return parts


def train_step(model: Any, tokens: Tensor) -> Tensor:
    """Returns the logits, and adds to the gradients."""
    output = model(tokens, labels=tokens)
    output.loss.backward()
    return output.logits


def assert_close(found: Tensor, expected: Tensor) -> None:
    """By the tensor's own scale, since some gradients are smaller than any fixed tolerance."""
    scale = float(expected.detach().abs().max()) if expected.numel() else 0
    torch.testing.assert_close(found, expected, rtol=0, atol=1e-4 * scale)


def compare(model_type: str) -> None:
    rank, ranks = dist.get_rank(), dist.get_world_size()
    torch.manual_seed(0)
    config = AutoConfig.for_model(model_type, **TINY, **MODELS[model_type])
    alone = AutoModelForCausalLM.from_config(config, experts_implementation="eager")
    spread = copy.deepcopy(alone)
    parts = spread_experts(spread)

    # Each rank has its own batch, of its own length. The one process takes them all.
    batches = [torch.randint(VOCABULARY, (2, 5 + each)) for each in range(ranks)]
    expected = [train_step(alone, batch) for batch in batches]
    assert_close(train_step(spread, batches[rank]), expected[rank])
    for name, parameter in spread.named_parameters():
        grad = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
        # An expert has seen all ranks' tokens already. The rest is data-parallel.
        if name not in parts:
            dist.all_reduce(grad)
        assert_close(grad, alone.get_parameter(name).grad[parts.get(name, slice(None))])
    if rank == 0:
        held = sum(spread.get_parameter(name).numel() for name in parts)
        total = sum(alone.get_parameter(name).numel() for name in parts)
        print(f"{model_type}: equal to one process, with {held / total:.0%} of the experts here")


if __name__ == "__main__":
    dist.init_process_group("shoal")
    for each in sys.argv[1:] or MODELS:
        compare(each)
    dist.destroy_process_group()
