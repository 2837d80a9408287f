"""`torch_npu.contrib.transfer_to_npu`, which runs CUDA programs on the stand-in."""

import copy
import functools
import io
import os
import pickle
import runpy
import socket
from importlib import import_module
from pathlib import Path

import pytest
import torch
from npus import start_npu, with_npu
from ranks import fork, statuses
from torch import nn


def transfer():
    import_module("torch_npu.contrib.transfer_to_npu")


@pytest.mark.usefixtures("first_use")
def test_a_cuda_training_program_runs_unedited(capfd):
    def run_rank(rank, port):
        place = {"RANK": str(rank), "LOCAL_RANK": str(rank), "WORLD_SIZE": "2"}
        os.environ.update(place, MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port))
        start_npu()
        transfer()
        runpy.run_path(Path(__file__).parent / "programs/cuda_training.py")

    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    assert statuses([fork(functools.partial(run_rank, rank, port)) for rank in (0, 1)]) == [0, 0]
    assert "rank 1 trained on npu:1, from rank 0" in capfd.readouterr().out


def scaled_ones(x: torch.Tensor):
    return torch.ones(2, device=x.device) * x.to(torch.float64)


@with_npu
def test_every_way_to_name_a_cuda_device_gives_the_npu():
    transfer()
    host, second = torch.ones(2), torch.device("npu", 1)
    for cuda in "cuda:1", torch.device("cuda", 1), 1:
        with torch.cuda.device(cuda):
            current = [host.cuda(), host.to("cuda"), torch.cuda.FloatTensor([1, 2])]
            current += [host.type(torch.cuda.HalfTensor), host.type("torch.cuda.LongTensor")]
        with torch.device(cuda):
            by_default = torch.zeros(2)
        generator = torch.Generator(device=cuda)
        for tensor in (
            *current,
            by_default,
            host.cuda(cuda),
            host.to(cuda, torch.float16),
            host.to(device=cuda),
            host.new_zeros(2, device=cuda),
            torch.tensor([1], device=cuda),
            torch.randn(2, device=cuda, generator=generator),
            torch.ones_like(host, device=cuda),
            nn.Linear(2, 2, device=cuda).weight,
            nn.Linear(2, 2).to(cuda).weight,
            nn.Linear(2, 2).cuda(cuda).weight,
            nn.Linear(2, 2, device="meta").to_empty(device=cuda).weight,
        ):
            assert tensor.device == second and tensor.is_cuda
        assert isinstance(torch.default_generator, torch.Generator)
        assert pickle.loads(pickle.dumps(generator)).device == second
        assert torch.cuda.Stream(cuda).device == second
        assert torch.cuda.memory_allocated(cuda) == torch.npu.memory_allocated(1) > 0
    assert not host.is_cuda and host.to("cpu") is host and host.type() == "torch.FloatTensor"
    assert isinstance(torch.cuda.current_stream(), torch.cuda.Stream)
    assert torch.cuda.get_device_properties("cuda").name == torch.npu.get_device_name()
    assert torch.jit.script(scaled_ones)(host.cuda(1)).device == second
    torch.set_default_device("cuda:1")
    assert torch.empty(1).device == second


@with_npu
def test_checkpoints_for_cuda_load_on_the_npu():
    transfer()

    def reloaded(**named):
        torch.save(torch.arange(3), file := io.BytesIO())
        tensor = torch.load(io.BytesIO(file.getvalue()), **named)
        assert tensor.tolist() == [0, 1, 2]
        return str(tensor.device)

    assert reloaded() == "cpu"
    for place in "cuda:2", torch.device("cuda:2"), {"cpu": "cuda:2"}, lambda each, _: each.cuda(2):
        assert reloaded(map_location=place) == "npu:2"
    # Files now look as if they had been saved on a GPU.
    torch.serialization.register_package(0, lambda storage: "cuda:3", lambda *_: None)
    assert (reloaded(), reloaded(map_location="cpu")) == ("npu:3", "cpu")


@with_npu
def test_cudas_autocast_scaler_and_random_state_are_the_npus():
    transfer()
    x = torch.ones(2, 2, device="cuda")
    with torch.autocast("cuda", dtype=torch.bfloat16):
        assert (x @ x).dtype == torch.get_autocast_dtype("cuda") == torch.bfloat16
        assert torch.is_autocast_enabled() and torch.is_autocast_enabled("cuda")
        in_float32 = torch.amp.custom_fwd(device_type="cuda", cast_inputs=torch.float32)
        assert in_float32(lambda ctx, y: y @ y)(nn.Module(), x.half()).dtype == torch.float32
    assert not torch.is_autocast_enabled()
    for scaler in torch.amp.GradScaler(init_scale=4), torch.amp.GradScaler("cuda", 4):
        assert scaler.scale(x.sum()) == 16
    torch.cuda.manual_seed(3)
    with torch.random.fork_rng([0]):
        first = torch.rand(4, device="cuda")
    assert torch.equal(first, torch.rand(4, device="cuda"))
    assert torch.npu.initial_seed() == 3


@with_npu
def test_data_parallel_spreads_a_batch_over_the_devices():
    transfer()
    model, x, devices = nn.Linear(4, 3), torch.randn(7, 4), set()
    replicated = copy.deepcopy(model).cuda()
    replicated.register_forward_hook(lambda _, inputs, result: devices.add(result.device.index))
    result, expected = nn.DataParallel(replicated, [0, 2, 5])(x.cuda()), model(x)
    (result.square().sum() + expected.square().sum().cuda()).backward()
    assert devices == {0, 2, 5}
    torch.testing.assert_close(result.cpu(), expected)
    torch.testing.assert_close(replicated.weight.grad.cpu(), model.weight.grad)
