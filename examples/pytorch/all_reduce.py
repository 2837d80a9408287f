"""The smallest job. Start it with `shoal run -n 2 python all_reduce.py`, or with torchrun."""

import torch
import torch.distributed as dist

dist.init_process_group("shoal")
data = torch.full((4,), dist.get_rank() + 1.0)
dist.all_reduce(data)
print(f"rank {dist.get_rank()} of {dist.get_world_size()}: {data.tolist()}\n", end="")
dist.destroy_process_group()
