"""Trains and resumes. Its arguments are a folder, the expected device, and ddp, fsdp2 or bf16."""

import sys

import torch
import torch.distributed as dist
from common import FOLDER, language_model, sentences
from transformers import Trainer, TrainingArguments

DEVICE, WAY = sys.argv[2:]
WAYS = {
    "ddp": {},
    "bf16": {"bf16": True},
    "fsdp2": {"fsdp": True, "fsdp_config": {"version": 2}},
}


def train(checkpoint):
    arguments = TrainingArguments(
        FOLDER / "checkpoints",
        max_steps=4,
        save_steps=2,
        logging_steps=1,
        adam_epsilon=1e-3,
        learning_rate=0.01,
        per_device_train_batch_size=2,
        gradient_accumulation_steps=2,
        report_to="none",
        disable_tqdm=True,
        **WAYS[WAY],
        **({"use_cpu": True, "ddp_backend": "gloo"} if DEVICE == "cpu" else {}),
    )
    trainer = Trainer(language_model(), arguments, train_dataset=sentences(40))
    trainer.train(resume_from_checkpoint=checkpoint)
    weights = {}
    for name, weight in trainer.model.state_dict().items():
        assert weight.device.type == DEVICE
        weights[name] = (weight.full_tensor() if WAY == "fsdp2" else weight).cpu()
    return weights, [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]


weights, losses = train(None)
resumed, _ = train(FOLDER / "checkpoints/checkpoint-2")
torch.testing.assert_close(resumed, weights)
if dist.get_rank() == 0:
    backend = dist.group.WORLD._get_backend(torch.device(DEVICE)).name()
    torch.save({"backend": backend, "weights": weights, "losses": losses}, FOLDER / "results.pt")
