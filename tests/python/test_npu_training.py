"""PyTorch's ways to train on several devices give one CPU process's results on "npu"."""

import os

import pytest
import torch
import torch._dynamo  # Once here, and not in every rank.
import torch.distributed as dist
from npus import FOLDER, on_npus
from ranks import ROOT, torchrun
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks
from torch.nn.parallel import DistributedDataParallel


def new_model(seed=0):
    torch.manual_seed(seed)
    return torch.nn.Sequential(torch.nn.Linear(8, 32), torch.nn.Tanh(), torch.nn.Linear(32, 3))


def train(model, device, rows=...):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    for step in range(3):
        points = torch.randn(4, 8, generator=torch.Generator().manual_seed(step))[rows].to(device)
        optimizer.zero_grad()
        (model(points) - points[:, :3]).square().mean().backward()
        optimizer.step()
    return optimizer


def own_rows():
    return slice(dist.get_rank(), None, 2)


def check_weights(weights, **tolerance):
    train(reference := new_model(), "cpu")
    whole = [each.full_tensor() if hasattr(each, "full_tensor") else each for each in weights]
    assert {each.device.type for each in whole} == {"npu"}
    found = [each.cpu() for each in whole]
    torch.testing.assert_close(found, list(reference.parameters()), **tolerance)


@on_npus(2)
def test_ddp_with_and_without_hooks():
    for hook in (None, default_hooks.allreduce_hook, default_hooks.fp16_compress_hook):
        # Rank 0's weights replace the others'.
        module = new_model(dist.get_rank()).npu()
        model = DistributedDataParallel(
            module, [dist.get_rank() + 1], bucket_cap_mb=1e-4, find_unused_parameters=not hook
        )
        if hook:
            model.register_comm_hook(None, hook)
        train(model, "npu", own_rows())
        assert model._get_ddp_logging_data()["avg_backward_compute_time"] > 0
        is_rounded = hook is default_hooks.fp16_compress_hook
        check_weights(model.parameters(), **({"atol": 1e-3, "rtol": 0} if is_rounded else {}))


@on_npus(2)
def test_fsdp1():
    from torch.distributed.fsdp import FullyShardedDataParallel
    from torch.distributed.fsdp.wrap import ModuleWrapPolicy

    policy, device = ModuleWrapPolicy([torch.nn.Linear]), torch.npu.current_device()
    model = FullyShardedDataParallel(new_model(), auto_wrap_policy=policy, device_id=device)
    train(model, "npu", own_rows())
    check_weights(model.state_dict().values())


@on_npus(2)
def test_fsdp2_and_its_checkpoint(tmp_path):
    from torch.distributed import checkpoint
    from torch.distributed.fsdp import fully_shard

    def sharded(model):
        for module in (model[0], model[2], model):
            fully_shard(module)
        return model

    train(model := sharded(new_model()), "npu", own_rows())
    check_weights(model.parameters())
    checkpoint.save(model.state_dict(), checkpoint_id=tmp_path)
    checkpoint.load(weights := sharded(new_model(1)).state_dict(), checkpoint_id=tmp_path)
    check_weights(weights.values())


@on_npus(2)
def test_tensor_parallelism_and_functional_collectives():
    from torch.distributed import _functional_collectives as functional
    from torch.distributed.tensor import Shard, distribute_tensor, parallel

    mesh = dist.init_device_mesh("npu", (2,))
    plan = {"0": parallel.ColwiseParallel(), "2": parallel.RowwiseParallel()}
    train(model := parallel.parallelize_module(new_model().npu(), mesh, plan), "npu")
    check_weights(model.parameters())

    rank, whole = dist.get_rank(), torch.arange(24.0).view(4, 6)
    columns = distribute_tensor(whole, mesh, [Shard(0)]).redistribute(mesh, [Shard(1)]).to_local()
    assert columns.tolist() == whole.chunk(2, 1)[rank].tolist()
    other = whole.chunk(2, 1)[1 - rank]
    assert functional.all_reduce(columns, "sum", mesh).tolist() == (columns.cpu() + other).tolist()
    assert functional.permute_tensor(columns.flatten(), [1, 0], mesh).tolist() == [*other.flatten()]


@pytest.mark.on_request
@pytest.mark.usefixtures("first_use")
@pytest.mark.parametrize("way", ["ddp", "fsdp2", "bf16"])
def test_trainer_chooses_the_npu_and_gives_the_cpus_result(way, tmp_path):
    def results_on(device, way):
        (folder := tmp_path / device).mkdir()
        variables = os.environ | {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}
        if device == "npu":
            variables["PYTHONPATH"] = f"{FOLDER}:{variables.get('PYTHONPATH', '')}"
        program = ROOT / "tests/python/frameworks/hf_trainer_npu.py"
        torchrun(program, folder, device, way, env=variables, cwd=folder, limit=900)
        return torch.load(folder / "results.pt")

    found = results_on("npu", way)
    expected = results_on("cpu", "bf16" if way == "bf16" else "ddp")
    assert (found.pop("backend"), expected.pop("backend")) == ("hccl", "gloo")
    tolerance = 2e-2 if way == "bf16" else 1e-5
    torch.testing.assert_close(found, expected, rtol=0, atol=tolerance)
