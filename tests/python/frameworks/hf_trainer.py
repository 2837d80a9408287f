"""Trains, evaluates, and resumes from the middle of the first run."""

import torch
from common import FOLDER, language_model, report, sentences
from transformers import Trainer, TrainingArguments


def train(checkpoint):
    arguments = TrainingArguments(
        FOLDER / "checkpoints",
        use_cpu=True,
        ddp_backend="gloo",
        max_steps=6,
        save_steps=3,
        learning_rate=0.01,
        per_device_train_batch_size=2,
        gradient_accumulation_steps=2,
        report_to="none",
        disable_tqdm=True,
    )
    trainer = Trainer(language_model(), arguments, train_dataset=sentences(40))
    trainer.train(resume_from_checkpoint=checkpoint)
    return trainer


whole = train(None)
resumed = train(FOLDER / "checkpoints/checkpoint-3")
torch.testing.assert_close(resumed.model.state_dict(), whole.model.state_dict())
# The ranks get different numbers of these.
held_out = sentences(11)
report(
    weights=resumed.model.state_dict(),
    loss=resumed.evaluate(held_out)["eval_loss"],
    logits=torch.from_numpy(resumed.predict(held_out).predictions),
)
