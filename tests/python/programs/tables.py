"""Prints what a job that never asks for Shoal can see of PyTorch's backends."""

import sys

import torch.distributed as dist

dist.init_process_group("cpu:gloo", store=dist.HashStore(), world_size=1, rank=0)
print(dist.group.WORLD.name(), dist.new_group().name(), "shoal" in sys.modules)
print(dist.Backend.backend_list, list(dist.Backend._plugins), dist.Backend.backend_type_map)
print(dist.Backend.default_device_backend_map, dist.Backend.backend_capability)
dist.destroy_process_group()
