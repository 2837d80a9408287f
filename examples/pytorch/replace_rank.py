"""Training goes on after a rank is killed and replaced: `python replace_rank.py`.

This program is its own supervisor. It starts the ranks, and starts another for one that dies.
It needs PyTorch 2.14 or later.
"""

import argparse
import itertools
import multiprocessing
import os
import signal
import tempfile
from datetime import timedelta
from multiprocessing.connection import wait
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.utils import parameters_to_vector, vector_to_parameters

RANKS, STEPS, WIDTH = 3, 20, 32


def join(store: dist.Store, rank: int, generation: int) -> None:
    """Blocks until every rank has published its handle, and makes those the group's members."""
    store.set(f"handles/{generation}/{rank}", dist._get_reconfigure_handle())
    handles = [store.get(f"handles/{generation}/{each}").decode() for each in range(RANKS)]
    dist._reconfigure(generation, handles).wait()


def catch_up(model: nn.Module, steps_done: int) -> int:
    """Copies the weights of the rank that got furthest. Survivors too may differ, by one step."""
    progress = [torch.tensor(0) for _ in range(RANKS)]
    dist.all_gather(progress, torch.tensor(steps_done))
    leader = int(torch.stack(progress).argmax())
    # An optimiser's state would be sent in the same way.
    weights = parameters_to_vector(model.parameters()).detach()
    dist.broadcast(weights, leader)
    vector_to_parameters(weights, model.parameters())
    return int(progress[leader])


def train_step(model: nn.Module, step: int) -> None:
    """Changes the weights only after the all-reduce, so that a failed step can be repeated."""
    batch = torch.Generator().manual_seed(step * RANKS + dist.get_rank())
    inputs = torch.randn(16, WIDTH, generator=batch)
    loss = nn.functional.mse_loss(model(inputs), inputs.flip(1))
    gradient = parameters_to_vector(torch.autograd.grad(loss, list(model.parameters())))
    dist.all_reduce(gradient, dist.ReduceOp.AVG)
    weights = parameters_to_vector(model.parameters()).detach()
    vector_to_parameters(weights - 0.5 * gradient, model.parameters())


def run_rank(rank: int, first_generation: int, path: str, dies_at: int, save: Path | None) -> None:
    # The store must outlive any rank. Across hosts, the supervisor would serve a TCPStore.
    store = dist.FileStore(path)
    # This waits for no other rank.
    dist.init_process_group(
        "shoal",
        store=store,
        rank=rank,
        world_size=RANKS,
        timeout=timedelta(seconds=60),
        enable_reconfigure=True,
    )
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.GELU(), nn.Linear(WIDTH, WIDTH))
    step = 0
    for generation in itertools.count(first_generation):
        join(store, rank, generation)
        try:
            step = catch_up(model, step)
            if rank == 0:
                print(f"training from step {step}", flush=True)
            while step < STEPS:
                if step == dies_at:
                    os.kill(os.getpid(), signal.SIGKILL)
                train_step(model, step)
                step += 1
            break
        except dist.DistBackendError as error:
            if rank == 0:
                print(str(error).splitlines()[0], flush=True)
    if rank == 0:
        print(f"finished {step} steps")
        if save:
            torch.save(model.state_dict(), save)
    dist.destroy_process_group()


def supervise(victim: int, dies_at: int, save: Path | None) -> None:
    """Replaces one rank at a time. Ranks that die together would have to share a generation."""
    with tempfile.TemporaryDirectory() as folder:
        running = {}

        def start(rank: int, generation: int, dies_at: int) -> None:
            arguments = rank, generation, f"{folder}/store", dies_at, save
            fork = multiprocessing.get_context("fork")
            process = fork.Process(target=run_rank, args=arguments, daemon=True)
            process.start()
            running[process.sentinel] = rank, process

        for rank in range(RANKS):
            start(rank, 0, dies_at if rank == victim else -1)
        generations = itertools.count(1)
        while running:
            ended = wait(list(running))
            rank, process = running.pop(next(each for each in running if each in ended))
            process.join()
            if process.exitcode == -signal.SIGKILL:
                start(rank, next(generations), -1)
            elif process.exitcode != 0:
                raise SystemExit(f"rank {rank} failed")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--victim", type=int, default=1, help="the rank to kill")
    parser.add_argument("--step", type=int, default=8, help="when to kill it, or -1 for never")
    parser.add_argument("--save", type=Path, help="a file for the final weights")
    arguments = parser.parse_args()
    if not hasattr(dist, "_reconfigure"):
        raise SystemExit(f"PyTorch {torch.__version__} cannot reconfigure a group.")
    supervise(arguments.victim, arguments.step, arguments.save)


if __name__ == "__main__":
    main()
