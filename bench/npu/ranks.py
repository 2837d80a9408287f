"""The ranks of the benchmark of the device "npu" beside the CPU."""

import copy
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from transformers import LlamaConfig, LlamaForCausalLM

from bench.pytorch.timing import Call, checked_call, take_turns, write_report

DEVICES = ("cpu", "npu")
# A sample's own loop costs as much as an operator, so each call makes this many.
REPEATS = 100
OPERATORS: dict[str, Callable[[Any], object]] = {
    "x + x": lambda x: x + x,
    "x.add_(x)": lambda x: x.add_(x),
    "x * 2": lambda x: x * 2,
    "x @ x": lambda x: x @ x,
    "x.view(-1)": lambda x: x.view(-1),
    "x.sum()": lambda x: x.sum(),
    "x.softmax(-1)": lambda x: x.softmax(-1),
    "x.bfloat16()": lambda x: x.bfloat16(),
    "zeros_like(x)": torch.zeros_like,
    "cat([x, x])": lambda x: torch.cat([x, x]),
    "layer_norm(x)": lambda x: torch.layer_norm(x, (4,), None, None),
    "x.uniform_()": lambda x: x.uniform_(),
}


def repeat(operator: Callable[[Any], object], tensor: Any) -> None:
    for _ in range(REPEATS):
        operator(tensor)


def training_step(model: Any, tokens: Any) -> Call:
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4, foreach=False)

    def step() -> float:
        loss = model(tokens, labels=tokens).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return float(loss.item())

    return step


def llama_steps() -> dict[str, Call]:
    config = LlamaConfig(
        vocab_size=2048,
        hidden_size=512,
        intermediate_size=1376,
        num_hidden_layers=4,
        num_attention_heads=8,
    )
    model, tokens = LlamaForCausalLM(config), torch.randint(2048, (2, 64))
    steps = {
        each: training_step(copy.deepcopy(model).to(each), tokens.to(each)) for each in DEVICES
    }
    for _ in range(2):
        torch.testing.assert_close(*(step() for step in steps.values()), rtol=1e-5, atol=0)
    return steps


def measure(rounds: int) -> list[tuple[str, int, dict[str, list[float]]]]:
    torch.npu.set_device(dist.get_rank())
    cells = []
    for name, operator in OPERATORS.items():
        calls: dict[str, Call] = {
            each: partial(repeat, operator, torch.zeros(4, 4, device=each)) for each in DEVICES
        }
        times = take_turns(calls, rounds).items()
        cells.append((name, 0, {each: [time / REPEATS for time in all] for each, all in times}))
    groups = {"cpu": dist.group.WORLD, "npu": dist.new_group(backend="hccl")}
    for size in (64 << 10, 1 << 20, 16 << 20):
        calls = {
            each: checked_call("all_reduce", size, groups[each], True, each) for each in DEVICES
        }
        cells.append(("all_reduce", size, take_turns(calls, rounds)))
    return [*cells, ("A Llama's training step", 1, take_turns(llama_steps(), rounds))]


if __name__ == "__main__":
    write_report(measure)
