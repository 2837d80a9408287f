"""The ranks of the model benchmark: one Llama, sharded in three ways, taking turns."""

import contextlib
import copy
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import shoal
import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Replicate, Shard, parallel
from torch.nn import functional
from transformers import DynamicCache, LlamaConfig, LlamaForCausalLM

from bench.models import by_hand
from bench.pytorch.timing import Call, write_report

# SmolLM2-135M's sizes, but with heads that DTensor can divide between two ranks.
CONFIG = LlamaConfig(
    vocab_size=49152,
    hidden_size=576,
    intermediate_size=1536,
    num_hidden_layers=30,
    num_attention_heads=8,
    num_key_value_heads=2,
    tie_word_embeddings=True,
)
PROMPT, TOKENS_PER_SAMPLE = 32, 8


@dataclass
class Contender:
    model: Any
    argmax: Callable[[Tensor], Tensor] = lambda logits: logits.argmax(-1)
    loss: Callable[[Tensor, Tensor], Tensor] = functional.cross_entropy
    training_context: Callable[[], Any] = contextlib.nullcontext


def with_dtensor(model: Any) -> Contender:
    """The plan of PyTorch's tutorial, with the loss computed on sharded logits."""
    plan = {
        "model.embed_tokens": parallel.RowwiseParallel(input_layouts=Replicate()),
        "lm_head": parallel.ColwiseParallel(output_layouts=Shard(-1), use_local_output=False),
    }
    for name in "self_attn.q self_attn.k self_attn.v mlp.gate mlp.up".split():
        plan[f"model.layers.*.{name}_proj"] = parallel.ColwiseParallel()
    for name in ("self_attn.o", "mlp.down"):
        plan[f"model.layers.*.{name}_proj"] = parallel.RowwiseParallel()
    parallel.parallelize_module(model, init_device_mesh("cpu", (dist.get_world_size(),)), plan)
    model.lm_head.weight = model.model.embed_tokens.weight
    return Contender(
        model, lambda x: x.full_tensor().argmax(-1), training_context=parallel.loss_parallel
    )


def contenders(whole: Any) -> dict[str, Contender]:
    mesh = shoal.Mesh((dist.get_world_size(),), ("tp",))
    return {
        "dtensor": with_dtensor(copy.deepcopy(whole)),
        "by hand": Contender(
            by_hand.shard(copy.deepcopy(whole)), by_hand.argmax, by_hand.cross_entropy
        ),
        "parallelize": Contender(shoal.parallelize(copy.deepcopy(whole), mesh)),
    }


def decoder(contender: Contender, prompt: Tensor) -> Callable[[], list[int]]:
    """Each call goes on from the last, so that no length of the cache occurs twice."""
    cache, ids = DynamicCache(config=CONFIG), prompt

    def decode() -> list[int]:
        nonlocal ids
        tokens = []
        for _ in range(TOKENS_PER_SAMPLE):
            with torch.no_grad():
                logits = contender.model(ids, cache=cache, logits_to_keep=1).logits
                tokens.append(int(contender.argmax(logits[:, -1])))
            ids = torch.tensor([tokens[-1:]])
        return tokens

    return decode


def trainer(contender: Contender, optimizer: Any, batch: Tensor) -> Callable[[], float]:
    def step() -> float:
        with contender.training_context():
            logits = contender.model(batch[:, :-1], use_cache=False).logits
            loss = contender.loss(logits.flatten(0, 1), batch[:, 1:].flatten())
            loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return float((loss.full_tensor() if isinstance(loss, DTensor) else loss).detach())

    return step


def checked_turns(calls: dict[str, Call], reference: Call, rounds: int) -> dict[str, list[float]]:
    """Each sample is one call. The first two calls must agree with a single process's."""
    for _ in range(2):
        expected = reference()
        for call in calls.values():
            torch.testing.assert_close(call(), expected, rtol=1e-3, atol=0)
    samples: dict[str, list[float]] = {name: [] for name in calls}
    for turn in range(rounds):
        for name in list(calls)[:: -1 if turn % 2 else 1]:
            dist.barrier()
            start = time.perf_counter()
            calls[name]()
            dist.barrier()
            samples[name].append(time.perf_counter() - start)
    return samples


def decoding(whole: Any, rounds: int) -> dict[str, list[float]]:
    prompt = torch.randint(CONFIG.vocab_size, (1, PROMPT))
    calls: dict[str, Call] = {
        name: decoder(each, prompt) for name, each in contenders(whole.eval()).items()
    }
    samples = checked_turns(calls, decoder(Contender(whole), prompt), rounds)
    return {name: [each / TOKENS_PER_SAMPLE for each in times] for name, times in samples.items()}


def training(whole: Any, sequences: int, rounds: int) -> dict[str, list[float]]:
    batch = torch.randint(CONFIG.vocab_size, (sequences, 129))

    def steps(each: Contender) -> Call:
        return trainer(each, torch.optim.AdamW(each.model.parameters(), 1e-5), batch)

    calls = {name: steps(each) for name, each in contenders(whole.train()).items()}
    return checked_turns(calls, steps(Contender(whole)), rounds)


def measure(rounds: int) -> Any:
    torch.manual_seed(0)
    whole = LlamaForCausalLM(CONFIG)
    return [
        ("A token of a decode", decoding(whole, rounds)),
        ("A training step of 128 tokens", training(whole, 1, rounds)),
        ("A training step of 512 tokens", training(whole, 4, rounds)),
    ]


if __name__ == "__main__":
    write_report(measure)
