"""Lets transformers' `Trainer` drive a parallelized model.

Such a model behaves as one process's, so each rank's Trainer is told that it is alone. They then
all load the same batches, and none wraps the model in DDP. Only the first rank logs and writes.
"""

from typing import Any, TypeVar

from torch.utils._pytree import tree_map_only

from shoal._layouts import LayoutError, Mesh
from shoal._parallel.calls import override
from shoal._parallel.data_parallel import splitter_of
from shoal._parallel.states import gathered
from shoal._tensor import DistTensor, agreement, collectives

Trainer = TypeVar("Trainer", bound=Any)


def prepare_trainer(trainer: Trainer) -> Trainer:
    """Adapts in place, and returns, a `transformers.Trainer` whose model is parallelized. All ranks
    must call this. `per_device_train_batch_size` is then the batch of all ranks together."""
    if not (hasattr(trainer, "accelerator") and hasattr(trainer, "training_step")):
        raise LayoutError(
            f"`trainer` must be a transformers.Trainer, not a {type(trainer).__name__}"
        )
    if (splitter := splitter_of(trainer.model)) is None:
        raise LayoutError("the trainer's model is not parallelized. Call `shoal.parallelize` first")
    if trainer.is_deepspeed_enabled or trainer.is_fsdp_enabled or trainer.args.parallelism_config:
        raise LayoutError(
            "a parallelized model cannot also use `deepspeed`, `fsdp` or `parallelism_config`. "
            "Remove them from the TrainingArguments"
        )
    mesh = splitter.mesh
    _run_alone(trainer, mesh.ranks.index(collectives.own_rank(mesh)))
    if "_save" not in vars(trainer):
        override(trainer, "training_step", _with_plain_results)
        override(trainer, "prediction_step", _with_plain_results)
        override(trainer, "_save", _save_model, mesh)
        override(trainer, "_save_optimizer_and_scheduler", _save_optimizer, mesh)
        override(trainer, "_save_rng_state", _on_writer, mesh)
        # The first rank writes and deletes checkpoints, which the others read.
        override(trainer, "_save_checkpoint", _then_wait, mesh)
        override(trainer, "_load_best_model", _then_wait, mesh)
    return trainer


def _run_alone(trainer: Any, position: int) -> None:
    from accelerate import DistributedType

    accelerator, args = trainer.accelerator, trainer.args
    for state in accelerator.state, args.distributed_state:
        state.distributed_type, state.num_processes = DistributedType.NO, 1
        if state.process_index != position:
            state.process_index = state.local_process_index = position
    # Otherwise the first rank would load an iterable data set for all.
    accelerator.dataloader_config.dispatch_batches = False
    args._n_gpu = min(args.n_gpu, 1)
    trainer.state.is_world_process_zero = trainer.is_world_process_zero()
    trainer.state.is_local_process_zero = trainer.is_local_process_zero()


def _with_plain_results(trainer: Any, original: Any, /, *args: Any, **kwargs: Any) -> Any:
    return tree_map_only(DistTensor, DistTensor.full, original(*args, **kwargs))


def _on_writer(trainer: Any, original: Any, mesh: Mesh, /, *args: Any) -> None:
    with agreement.on_all_ranks(mesh, "the Trainer's saving"):
        if trainer.args.should_save:
            original(*args)


def _then_wait(trainer: Any, original: Any, mesh: Mesh, /, *args: Any, **kwargs: Any) -> None:
    original(*args, **kwargs)
    agreement.gather_numbers(mesh, [0], "checkpoint")


def _save_model(
    trainer: Any, original: Any, mesh: Mesh, /, output_dir: Any = None, state_dict: Any = None
) -> None:
    state = trainer.model.state_dict() if state_dict is None else state_dict
    _on_writer(trainer, original, mesh, output_dir, gathered(state, trainer.args.should_save))


def _save_optimizer(trainer: Any, original: Any, mesh: Mesh, /, output_dir: str) -> None:
    """The file is as one process's, so it loads on any mesh."""
    optimizer = trainer.optimizer
    state = gathered(optimizer.state_dict(), trainer.args.should_save)
    optimizer.state_dict = lambda: state
    try:
        _on_writer(trainer, original, mesh, output_dir)
    finally:
        del optimizer.state_dict
