"""Tiny models, and their comparison with copies that one process trains."""

import contextlib
import copy
import warnings
from unittest import mock

import shoal
import torch
import torch.distributed as dist
import transformers
from shoal._tensor import collectives
from torch import nn
from torch.testing import assert_close
from torch.utils._pytree import tree_map_only

# Named here, so that they are imported once and not in each forked rank.
from transformers import BertForMaskedLM, GPT2LMHeadModel, LlamaForCausalLM, Qwen3ForCausalLM

SIZES = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 4, "vocab_size": 37}
_DECODER = {"intermediate_size": 24, "num_key_value_heads": 2, "head_dim": 4}
_KINDS = {
    "llama": (LlamaForCausalLM, _DECODER | {"tie_word_embeddings": True}),
    "qwen3": (Qwen3ForCausalLM, _DECODER),
    "gpt2": (GPT2LMHeadModel, {"n_positions": 16, "bos_token_id": 0, "eos_token_id": 1}),
    "bert": (BertForMaskedLM, {"intermediate_size": 24, "max_position_embeddings": 16}),
}
transformers.logging.set_verbosity_error()


def language_model(name):
    """It is in evaluation mode only so that it drops nothing out."""
    kind, options = _KINDS[name]
    torch.manual_seed(0)
    return kind(kind.config_class(**SIZES, **options)).eval()


def batch(size, seed=0):
    """The samples differ in their padding, and in how many labels they have."""
    generator = torch.Generator().manual_seed(seed)
    ids = torch.randint(2, SIZES["vocab_size"], (size, 7), generator=generator)
    mask = (torch.arange(7) < 7 - torch.arange(size)[:, None] % 4).long()
    return {"input_ids": ids, "attention_mask": mask, "labels": ids.masked_fill(mask == 0, -100)}


def mesh(**axes):
    return shoal.Mesh(tuple(axes.values()), tuple(axes))


def grid_of_job():
    size = dist.get_world_size()
    return mesh(dp=2, tp=2) if size == 4 else mesh(dp=size)


def network():
    torch.manual_seed(0)
    layers = nn.Linear(6, 11), nn.Tanh(), nn.Linear(11, 6), nn.LayerNorm(6), nn.Linear(6, 3)
    return nn.Sequential(*layers).double()


def network_plan(grid):
    if "tp" not in grid.names:
        return {}
    columns, rows = grid.layout("tp", None), grid.layout(None, "tp")
    return {"0.weight": columns, "0.bias": grid.layout("tp"), "2.weight": rows}


def samples(size, seed=0):
    return torch.randn(size, 6, generator=torch.Generator().manual_seed(seed)).double()


def whole(values):
    return tree_map_only(shoal.DistTensor, shoal.DistTensor.full, values)


def gradients(model):
    return {name: each.grad for name, each in model.named_parameters()}


def compare(run, model, grid, plan=None, **tolerance):
    """`run` must give the same for a parallelized copy of the model as for a plain one."""
    expected = run(copy.deepcopy(model))
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "shoal: no rule")
        found = run(shoal.parallelize(copy.deepcopy(model), grid, plan))
    assert_close(whole(found), expected, **tolerance)


@contextlib.contextmanager
def collectives_made():
    """Lists the name of each collective, and the elements that this rank passes to it."""
    made = []

    def spy(name, real):
        def call(data, *arguments):
            made.append((name, data.numel()))
            return real(data, *arguments)

        return call

    with contextlib.ExitStack() as patches:
        for name in ("all_reduce", "start_sum", "all_gather", "reduce_scatter", "all_to_all"):
            replacement = spy(name, getattr(collectives, name))
            patches.enter_context(mock.patch.object(collectives, name, replacement))
        yield made
