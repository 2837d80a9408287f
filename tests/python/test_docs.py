"""The manual's PyTorch jobs, and its Python snippets on 8 ranks. tests/docs checks the rest."""

import functools
import os
import socket
import sys

import pytest
import shoal
import torch
import torch.distributed as dist
from manual import blocks, check_transcript
from ranks import fork, need_onednn, statuses
from transformers import LlamaConfig, LlamaForCausalLM

SIZE = 8
SNIPPETS = [block for block in blocks("python") if not block.file]


def check_fused(names):
    assert torch.equal(names["residual"], torch.full((4, 64), SIZE + 1.0))
    sums = names["projection"].weight.sum(1).expand(4, 32)
    torch.testing.assert_close(names["y"], SIZE * sums)


def check_int8(names):
    exact = names["x"] @ names["weight"].t()
    torch.testing.assert_close(names["y"].float(), exact.repeat(SIZE, 1), rtol=0, atol=0.5)
    torch.testing.assert_close(names["z"] / SIZE, exact, rtol=0, atol=0.5)


def check_layouts(names):
    values, indices = torch.topk(names["logits"], 5)
    assert torch.equal(names["values"].full(), values)
    assert torch.equal(names["indices"].full(), indices)
    assert names["model"].weight.local.shape == (2, 4)


def check_generation(names):
    assert torch.equal(names["tokens"], tiny_llama().generate(names["ids"], max_new_tokens=4))


def check_plan(names):
    assert names["model"].model.layers[0].mlp.down_proj.weight.local.shape == (16, 4)


def tiny_llama():
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_attention_heads": 8}
    return LlamaForCausalLM(LlamaConfig(vocab_size=64, num_hidden_layers=1, **sizes))


def check_backend(names):
    assert dist.get_backend() == "shoal"


CHECKS = {
    "fused/in-python": check_fused,
    "fused/int8-matrices-and-scales": check_int8,
    "layouts/in-python": check_layouts,
    "models/the-call": check_generation,
    "models/a-plan-by-hand": check_plan,
}


def run_rank(code, port, rank):
    os.environ.update(
        RANK=str(rank), WORLD_SIZE=str(SIZE), MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port)
    )
    torch.manual_seed(0)
    # What the snippets take for granted.
    names = {"os": os, "torch": torch, "dist": dist, "shoal": shoal}
    names |= {"logits": torch.randn(4, 64), "model": torch.nn.Linear(4, 8)}
    if code.co_filename.startswith("models/"):
        names |= {"model": tiny_llama(), "ids": torch.tensor([[3, 4, 5]])}
    exec(code, names)
    CHECKS.get(code.co_filename, check_backend)(names)
    if dist.is_initialized():
        dist.barrier()
        dist.destroy_process_group()


@pytest.mark.usefixtures("first_use")
@pytest.mark.parametrize("block", SNIPPETS, ids=lambda block: block.name)
def test_a_snippet_runs(block):
    code = compile(block.text, block.name, "exec")
    # By the count, since a child cannot use CUDA once its parent has started it.
    if "torch.cuda" in block.text and not torch.cuda.device_count():
        pytest.skip("there is no GPU")
    if "fused.matmul" in block.text:
        need_onednn()
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    pids = [fork(functools.partial(run_rank, code, port, rank)) for rank in range(SIZE)]
    assert statuses(pids) == [0] * SIZE


@pytest.mark.usefixtures("first_use")
def test_the_jobs_print_what_is_shown(tmp_path):
    jobs = [block for block in blocks("console") if block.runs_python]
    assert jobs
    path = os.pathsep.join([os.path.dirname(sys.executable), os.environ["PATH"]])
    for job in jobs:
        check_transcript(job, tmp_path, os.environ | {"PATH": path})
