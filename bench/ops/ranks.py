"""The ranks of the inference benchmark. One job holds every all-reduce, and they take turns."""

import os
import sys
from collections.abc import Callable
from functools import partial
from typing import Any

import shoal.ops
import torch
import torch.distributed as dist

from bench.harness.page import ROOT
from bench.pytorch.timing import take_turns, write_report

sys.path.append(str(ROOT / "examples/pytorch"))
import decode

SIZES = 2 << 10, 8 << 10, 32 << 10, 256 << 10, 2 << 20, 16 << 20
TOKENS = 32
AllReduces = dict[str, Callable[[torch.Tensor], object]]


def load_deepspeed() -> tuple[Any, int]:
    """Its operator, and which instructions that has here: 1 for float32, 2 for 16 bits too."""
    os.environ |= {"DS_ACCELERATOR": "cpu", "LOCAL_SIZE": str(dist.get_world_size())}
    from deepspeed.comm.torch import build_shm_op

    module = build_shm_op()
    module.initialize(dist.get_world_size(), dist.get_rank())
    # Naming the overload is the quickest way to call it.
    return torch.ops.deepspeed.inference_all_reduce_.default, module.vector_kernel_level()


def checked_calls(all_reduces: AllReduces, dtype: torch.dtype, size: int) -> dict[str, Any]:
    ranks = range(dist.get_world_size())
    inputs = [(torch.arange(size // dtype.itemsize) % 50 + 7 * each).to(dtype) for each in ranks]
    data = torch.empty_like(inputs[0])
    for name, all_reduce in all_reduces.items():
        all_reduce(data.copy_(inputs[dist.get_rank()]))
        if not torch.equal(data, sum(inputs)):
            raise SystemExit(f"{name} gave a wrong sum of {size} bytes of {dtype}")
    # Sums in place would grow to infinity.
    data.zero_()
    return {name: partial(all_reduce, data) for name, all_reduce in all_reduces.items()}


def decoders(all_reduces: AllReduces) -> dict[str, Any]:
    from transformers import AutoModelForCausalLM, AutoTokenizer

    model = decode.Decoder(AutoModelForCausalLM.from_pretrained(decode.MODEL, dtype=torch.float32))
    prompt = AutoTokenizer.from_pretrained(decode.MODEL).encode("A shoal of fish moves")
    ways = {"fused": decode.Fused()} | {name: decode.Plain(f) for name, f in all_reduces.items()}
    calls = {name: partial(model.generate, prompt, TOKENS, sums) for name, sums in ways.items()}
    if len({tuple(call()) for call in calls.values()}) != 1:
        raise SystemExit("the all-reduces gave different tokens")
    return calls


def measure(rounds: int) -> Any:
    deepspeed, level = load_deepspeed()
    ours: AllReduces = {"shoal": shoal.ops.all_reduce_, "distributed": dist.all_reduce}
    cells = []
    for dtype, needed in ((torch.float32, 1), (torch.bfloat16, 2)):
        all_reduces = ours | ({"deepspeed": deepspeed} if level >= needed else {})
        for size in SIZES:
            samples = take_turns(checked_calls(all_reduces, dtype, size), rounds)
            cells.append((str(dtype).removeprefix("torch."), size, samples))
    gloo = partial(dist.all_reduce, group=dist.new_group(backend="gloo"))
    calls = decoders({"shoal": shoal.ops.all_reduce_, "deepspeed": deepspeed, "gloo": gloo})
    return [*cells, ("decode", TOKENS, take_turns(calls, rounds, least=1))]


if __name__ == "__main__":
    write_report(measure)
