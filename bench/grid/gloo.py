"""The grid's all_reduce on Gloo, timed as driver.hpp times it. Gloo works in place."""

import time

import torch
import torch.distributed as dist

from bench.harness.worker import serve


def sample(collective: int, size: int, calls: int) -> tuple[float, int]:
    if collective != 0:
        raise SystemExit("this driver has only all_reduce")
    rank, ranks = dist.get_rank(), dist.get_world_size()
    base = (torch.arange(size // 4) % 65536).float()
    data, spent, warm_up = torch.empty_like(base), 0.0, 1 + calls // 8
    for call in range(warm_up + calls):
        torch.add(base, 7 * rank, out=data)
        dist.barrier()
        start = time.perf_counter()
        dist.all_reduce(data)
        spent += time.perf_counter() - start if call >= warm_up else 0
    dist.barrier()
    return spent / calls, int((data != base * ranks + 7 * sum(range(ranks))).sum())


def main() -> None:
    torch.set_num_threads(1)
    dist.init_process_group("gloo")
    serve(sample)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
