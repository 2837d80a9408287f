"""A typical training program for CUDA. Each step must match one process's on the CPU."""

import copy
import io
import os

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset


def train(model, batches, device, mixed=False):
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.03)
    scaler = torch.cuda.amp.GradScaler(init_scale=64, enabled=mixed)
    losses = []
    for inputs, labels in batches:
        inputs, labels = inputs.to(device, non_blocking=True), labels.to(device)
        with torch.cuda.amp.autocast(enabled=mixed):
            logits = model(inputs)
            loss = nn.functional.cross_entropy(logits, labels)
        assert logits.dtype == (torch.float16 if mixed else torch.float32)
        optimizer.zero_grad()
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        losses.append(loss.detach())
    return torch.stack(losses)


assert torch.cuda.is_available() and dist.is_nccl_available()
rank = int(os.environ["LOCAL_RANK"])
device = torch.device("cuda", rank)
torch.cuda.set_device(device)
dist.init_process_group("nccl", device_id=device)
size = dist.get_world_size()

torch.manual_seed(0)
torch.backends.cudnn.benchmark = torch.backends.cuda.matmul.allow_tf32 = True
data = TensorDataset(torch.randn(32, 8), torch.randint(3, (32,)))
first = nn.Sequential(nn.Linear(8, 16), nn.GELU(), nn.Linear(16, 3))
expected = train(copy.deepcopy(first), DataLoader(data, 4 * size), "cpu")
loader = DataLoader(data, 4, sampler=DistributedSampler(data, shuffle=False), pin_memory=True)
assert next(iter(loader))[0].is_pinned()

models = [
    DistributedDataParallel(copy.deepcopy(first).cuda(), device_ids=[rank]),
    DistributedDataParallel(copy.deepcopy(first).to(device), [device], output_device=device),
    FullyShardedDataParallel(copy.deepcopy(first), device_id=device),
    fully_shard(copy.deepcopy(first), mesh=init_device_mesh("cuda", (size,))),
]
group = dist.new_group(backend=dist.Backend.NCCL)
for index, model in enumerate(models):
    losses = train(model, loader, device, mixed=index == 0)
    assert losses.is_cuda
    dist.all_reduce(losses, group=group)
    torch.testing.assert_close(losses.cpu() / size, expected, rtol=0, atol=1e-5 if index else 2e-3)

file = io.BytesIO()
torch.save(models[0].module.state_dict(), file)
file.seek(0)
first.cuda().load_state_dict(torch.load(file, map_location=f"cuda:{rank}"))
assert torch.equal(first[0].weight, models[0].module[0].weight)
settings = [f"from rank {rank}"]
dist.broadcast_object_list(settings, device=device)
dist.barrier(device_ids=[rank])
print(f"rank {rank} trained on {losses.device}, {settings[0]}")
dist.destroy_process_group()
