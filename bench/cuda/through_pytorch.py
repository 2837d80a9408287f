"""Times processes that share a GPU through PyTorch: Shoal's two paths, Gloo and a device copy.

shoal run -n 2 python -m bench.cuda.through_pytorch
"""

import argparse
import os
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from bench.harness.jobs import COLLECTIVES, SIZES
from bench.pytorch.timing import SECONDS_PER_SAMPLE, Call, checked_call


@dataclass
class Bench:
    device: torch.device
    groups: dict[str, Any]
    rounds: int

    def wait(self) -> None:
        torch.get_device_module(self.device).synchronize()

    def sample(self, call: Call, count: int) -> float:
        """The slowest rank's mean, of calls made back to back, until the GPU has finished."""
        self.wait()
        dist.barrier()
        start = time.perf_counter()
        for _ in range(count):
            call()
        self.wait()
        mean = torch.tensor((time.perf_counter() - start) / count, dtype=torch.float64)
        dist.all_reduce(mean, dist.ReduceOp.MAX)
        return float(mean.item())

    def take_turns(self, samplers: dict[str, Callable[[], float]]) -> dict[str, float]:
        samples: dict[str, list[float]] = {name: [] for name in samplers}
        for turn in range(self.rounds):
            for name in list(samplers)[:: -1 if turn % 2 else 1]:
                samples[name].append(samplers[name]())
        return {name: statistics.median(times) for name, times in samples.items()}

    def back_to_back(self, calls: dict[str, Call]) -> dict[str, float]:
        def sampler(call: Call) -> Callable[[], float]:
            self.sample(call, 2)
            return partial(self.sample, call, 2 + int(SECONDS_PER_SAMPLE / self.sample(call, 2)))

        return self.take_turns({name: sampler(call) for name, call in calls.items()})

    def checked(self, collective: str, size: int, name: str) -> Call:
        return checked_call(collective, size, self.groups[name], True, self.device)

    def copy(self, collective: str, size: int) -> Call:
        """By rank 0 alone. It reads and writes as many bytes as all ranks' calls must."""
        ranks = dist.get_world_size()
        wholes = {"broadcast": ranks, "all_gather": ranks + 1, "reduce_scatter": ranks + 1}
        if dist.get_rank() != 0:
            return lambda: None
        moved = size * wholes.get(collective, 2 * ranks)
        source, target = torch.zeros(2, moved // 2, dtype=torch.uint8, device=self.device)
        return partial(target.copy_, source)

    def grid_cell(self, collective: str, size: int) -> dict[str, float]:
        calls: dict[str, Call] = {}
        for name in self.groups:
            try:
                calls[name] = self.checked(collective, size, name)
            except RuntimeError as error:
                # Which calls Gloo has for CUDA tensors depends on PyTorch's version.
                if name != "gloo" or "support" not in str(error):
                    raise
        return self.back_to_back(calls | {"copy": self.copy(collective, size)})

    def with_own_kernels(self, size: int) -> dict[str, float]:
        own = torch.zeros(1024, device=self.device)

        def after_kernel(call: Call) -> Call:
            return lambda: (own.add_(1), call())

        calls = {name: self.checked("all_reduce", size, name) for name in self.groups}
        return self.back_to_back({name: after_kernel(call) for name, call in calls.items()})

    def on_new_buffers(self, size: int) -> dict[str, float]:
        # Cached blocks have been shared already. Held ones keep the next from taking their place.
        held = []
        torch.cuda.empty_cache()

        def first_call(group: Any) -> float:
            # As large as the blocks that the allocator never packs with others.
            held.append(torch.ones(max(size, 20 << 20) // 4, device=self.device))
            data = held[-1][: size // 4]
            seconds = self.sample(partial(dist.all_reduce, data, group=group), 1)
            if not bool((data == dist.get_world_size()).all()):
                raise SystemExit("a first call gave a wrong result")
            return seconds

        return self.take_turns({name: partial(first_call, g) for name, g in self.groups.items()})

    def ddp_step(self, group: Any) -> Call:
        """Of 4.2 million parameters."""
        layers = [part for _ in range(4) for part in (nn.Linear(1024, 1024), nn.GELU())]
        model = DistributedDataParallel(nn.Sequential(*layers).to(self.device), process_group=group)
        optimiser = torch.optim.SGD(model.parameters(), lr=0.5)
        inputs = torch.randn(32, 1024).to(self.device)

        def step() -> None:
            optimiser.zero_grad()
            nn.functional.mse_loss(model(inputs), inputs.flip(1)).backward()
            optimiser.step()

        return step


def report(title: str, times: dict[str, float]) -> None:
    cells = [
        f"{times[name] * 1e6:10.1f}" if name in times else f"{'':10}"
        for name in ("copy", "gloo", "through host", "direct")
    ]
    ratios = [
        f"{times['gloo'] / times[name]:7.1f}x"
        for name in ("through host", "direct")
        if "gloo" in times
    ]
    if dist.get_rank() == 0:
        print(f"{title:44}", *cells, *ratios, flush=True)


def shoal_group(device_setting: str) -> Any:
    os.environ["SHOAL_DEVICE"] = device_setting
    return dist.new_group()


def measure(bench: Bench, sizes: list[int]) -> None:
    if dist.get_rank() == 0:
        print(f"{dist.get_world_size()} processes on {bench.device}, PyTorch {torch.__version__}")
        titles = [f"{title:>10}" for title in ("copy", "Gloo", "via host", "direct")]
        print(f"{'microseconds':44}", *titles, "speed over Gloo")
    for collective in COLLECTIVES:
        for size in sizes:
            report(f"{collective} {size} B", bench.grid_cell(collective, size))
    for size in (4 << 10, sizes[-1]):
        report(f"all_reduce {size} B, after own kernels", bench.with_own_kernels(size))
        report(f"all_reduce {size} B, on a new buffer", bench.on_new_buffers(size))
    steps = {name: bench.ddp_step(group) for name, group in bench.groups.items()}
    report("a DDP step", bench.back_to_back(steps))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--largest", type=int, default=SIZES[-1], metavar="BYTES")
    parser.add_argument("--device", default="cuda:0", help="cpu tries this program without a GPU")
    arguments = parser.parse_args()
    device = torch.device(arguments.device)
    torch.get_device_module(device).set_device(device)

    dist.init_process_group("shoal")
    groups = {"through host": shoal_group("cpu"), "direct": shoal_group("cuda")}
    groups["gloo"] = dist.new_group(backend="gloo")
    sizes = [size for size in SIZES if size <= arguments.largest]
    measure(Bench(device, groups, arguments.rounds), sizes)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
