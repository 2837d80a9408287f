"""Decodes, and takes a backward pass, with a model that transformers shards by its own plan."""

import os
import tempfile

import torch
from common import language_model, report, sentences
from torch.distributed.tensor import DTensor
from transformers import AutoModelForCausalLM

whole = language_model()
with tempfile.TemporaryDirectory() as folder:
    whole.save_pretrained(folder)
    model = AutoModelForCausalLM.from_pretrained(folder, tp_plan="auto")


def local(tensor):
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


assert len(local(model.model.layers[0].mlp.up_proj.weight)) == 64 // int(os.environ["WORLD_SIZE"])
batch = torch.stack([each["input_ids"] for each in sentences(3)])
output = model(batch, labels=batch)
torch.testing.assert_close(output.logits, whole(batch).logits)
output.loss.backward()
report(
    logits=output.logits.detach(),
    gradients={name: local(each.grad) for name, each in model.named_parameters()},
    tokens=model.generate(batch, max_new_tokens=8, do_sample=False),
)
