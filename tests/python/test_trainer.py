"""transformers' Trainer with a parallelized model, against the same script in one process."""

import os

import pytest
import shoal
import torch
import torch.distributed as dist
from ranks import fork, run_job, statuses
from test_parallelize_transformers import line, made, whole
from torch.testing import assert_close
from transformers import LlamaForCausalLM, Trainer, TrainingArguments

SENTENCES = torch.randint(37, (14, 6), generator=torch.Generator().manual_seed(0))
DATA = [
    {"input_ids": x, "labels": x.masked_fill(torch.arange(6) < index % 4, -100)}
    for index, x in enumerate(SENTENCES)
]


def trainer_of(model, folder, use_cpu=True):
    arguments = TrainingArguments(
        folder,
        use_cpu=use_cpu,
        max_steps=4,
        learning_rate=0.01,
        adam_epsilon=1e-4,
        per_device_train_batch_size=3,
        gradient_accumulation_steps=2,
        logging_steps=1,
        eval_strategy="steps",
        eval_steps=2,
        save_steps=2,
        load_best_model_at_end=True,
        disable_tqdm=True,
        dataloader_pin_memory=False,
        report_to=[],
    )
    return Trainer(
        model,
        arguments,
        train_dataset=DATA,
        eval_dataset=DATA[:5],
        compute_metrics=lambda found: {"spread": float(found.predictions.std())},
    )


def results(trainer):
    names = "loss", "grad_norm", "eval_loss", "eval_spread"
    log = [{x: each[x] for x in names if x in each} for each in trainer.state.log_history]
    return log, {key: whole(each) for key, each in trainer.model.state_dict().items()}


def as_under_a_launcher():
    rank, size = str(dist.get_rank()), str(dist.get_world_size())
    os.environ.update(RANK=rank, LOCAL_RANK=rank, WORLD_SIZE=size, LOCAL_WORLD_SIZE=size)
    os.environ.update(MASTER_ADDR="127.0.0.1")


@pytest.fixture(scope="module")
def alone(tmp_path_factory):
    folder = tmp_path_factory.mktemp("alone")

    def train():
        (trainer := trainer_of(made(LlamaForCausalLM), folder)).train()
        torch.save(results(trainer), folder / "results")

    assert statuses([fork(train)]) == [0]
    return folder


@pytest.mark.usefixtures("first_use")
@pytest.mark.parametrize(("axis", "use_cpu"), [("tp", True), ("dp", False)])
def test_a_trainer_logs_saves_and_resumes_as_in_one_process(alone, tmp_path, axis, use_cpu):
    if not use_cpu and torch.accelerator.is_available():
        pytest.skip("the Trainer would move the model to the accelerator")
    expected = torch.load(alone / "results")

    def body():
        as_under_a_launcher()
        for checkpoint in None, str(tmp_path / "checkpoint-2"):
            model = shoal.parallelize(made(LlamaForCausalLM), shoal.Mesh((2,), (axis,)))
            trainer = shoal.prepare_trainer(trainer_of(model, tmp_path, use_cpu))
            trainer.train(checkpoint)
            assert_close(results(trainer), expected, rtol=1e-3, atol=1e-4)
            assert trainer.is_world_process_zero() == (dist.get_rank() == 0)
        trainer.save_model(tmp_path / "final")

    run_job(body, 2)
    saved = LlamaForCausalLM.from_pretrained(tmp_path / "final").state_dict()
    assert_close(saved, expected[1], rtol=1e-3, atol=1e-4)
    assert {*os.listdir(tmp_path / "checkpoint-2")} == {*os.listdir(alone / "checkpoint-2")}


@pytest.mark.usefixtures("first_use")
def test_a_missing_step_is_named(tmp_path):
    def body():
        as_under_a_launcher()
        with pytest.raises(shoal.LayoutError, match=r"Call `shoal.parallelize` first"):
            shoal.prepare_trainer(trainer_of(made(LlamaForCausalLM), tmp_path))
        with pytest.raises(shoal.LayoutError, match="prepare_trainer"):
            trainer_of(shoal.parallelize(made(LlamaForCausalLM), line()), tmp_path).train()

    run_job(body, 2)
