"""What the programs here share. None of them names Shoal. Each takes a folder for its results."""

import sys
from pathlib import Path

import torch
import torch.distributed as dist

FOLDER = Path(sys.argv[1])


def language_model():
    from transformers import LlamaConfig, LlamaForCausalLM

    torch.manual_seed(0)
    sizes = {"vocab_size": 64, "hidden_size": 32, "intermediate_size": 64}
    return LlamaForCausalLM(LlamaConfig(num_hidden_layers=2, num_attention_heads=4, **sizes))


def sentences(count):
    tokens = torch.randint(64, (count, 12), generator=torch.Generator().manual_seed(count))
    return [{"input_ids": row, "labels": row} for row in tokens]


def classifier():
    torch.manual_seed(0)
    return torch.nn.Sequential(torch.nn.Linear(8, 33), torch.nn.Tanh(), torch.nn.Linear(33, 3))


def labelled_points(count):
    points = torch.randn(count, 8, generator=torch.Generator().manual_seed(count))
    return torch.utils.data.TensorDataset(points, points[:, :3].argmax(1))


def report(**results):
    backend = dist.group.WORLD._get_backend(torch.device("cpu")).name()
    assert dist.get_world_size() == 2
    torch.save((backend, results), FOLDER / f"rank{dist.get_rank()}.pt")
