"""Generates with a model that DeepSpeed's inference engine has split between the ranks."""

import deepspeed
import torch
import torch.distributed as dist
from common import language_model, report, sentences

engine = deepspeed.init_inference(
    language_model(), tensor_parallel={"tp_size": 2}, dtype=torch.float32
)
prompt = sentences(1)[0]["input_ids"][None]
with torch.no_grad(), torch.profiler.profile() as profile:
    logits = engine(prompt).logits
calls = [event.name for event in profile.events() if "all_reduce" in event.name]
backend = dist.group.WORLD._get_backend(torch.device("cpu")).name()
own = "deepspeed::inference_all_reduce_" if backend == "gloo" else f"{backend}:all_reduce"
assert set(calls) == {own}, calls
assert not any(event.name.startswith("c10d::allreduce") for event in profile.events())


@torch.compile(fullgraph=True, backend="aot_eager")
def doubled_sum(x):
    deepspeed.comm.comm.cdb.inference_all_reduce(y := 2 * x, deepspeed.comm.ReduceOp.SUM)
    return y


tokens = engine.generate(prompt, max_new_tokens=8, do_sample=False)
report(logits=logits, tokens=tokens, compiled=doubled_sum(torch.arange(3.0) + dist.get_rank()))
