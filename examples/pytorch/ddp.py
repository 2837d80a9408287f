"""Data-parallel training of a small network: `shoal run -n 2 python ddp.py [--backend gloo]`."""

import argparse
import time

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel


class Trainer:
    """Teaches a perceptron to reverse its input. The defaults give 4.2 million parameters."""

    def __init__(
        self, group: dist.ProcessGroup | None = None, width: int = 1024, layers: int = 4
    ) -> None:
        parts = [part for _ in range(layers) for part in (nn.Linear(width, width), nn.GELU())]
        self.model = DistributedDataParallel(nn.Sequential(*parts[:-1]), process_group=group)
        self._optimiser = torch.optim.SGD(self.model.parameters(), lr=0.5)
        self._random = torch.Generator().manual_seed(dist.get_rank())
        self._width = width

    def step(self, batch: int = 32) -> float:
        inputs = torch.randn(batch, self._width, generator=self._random)
        loss = nn.functional.mse_loss(self.model(inputs), inputs.flip(1))
        self._optimiser.zero_grad()
        loss.backward()
        self._optimiser.step()
        return float(loss.item())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--backend", default="shoal")
    parser.add_argument("--steps", type=int, default=100)
    arguments = parser.parse_args()

    dist.init_process_group(arguments.backend)
    trainer = Trainer()
    first = last = trainer.step()
    start = time.perf_counter()
    for _ in range(arguments.steps):
        last = trainer.step()
    milliseconds = (time.perf_counter() - start) / arguments.steps * 1e3
    if dist.get_rank() == 0:
        print(f"loss {first:.4f} to {last:.4f}, {milliseconds:.1f} ms a step")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
