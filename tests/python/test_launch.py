"""Each launcher and rendezvous starts a job, and other jobs do not notice Shoal."""

import os
import sys

import pytest
import torch
import torch.distributed as dist
from ranks import EXAMPLES, ROOT, command, on_ranks, run_job, torchrun

PROGRAMS = ROOT / "tests/python/programs"
SUMS = [f"rank {rank} of 2: [3.0, 3.0, 3.0, 3.0]" for rank in range(2)]


def test_shoal_run(first_use):
    assert sorted(first_use.stdout.splitlines()) == SUMS


@pytest.mark.usefixtures("first_use")
def test_torchrun():
    job = torchrun(EXAMPLES / "all_reduce.py")
    assert sorted(job.stdout.splitlines()) == SUMS
    assert "shoal" not in job.stderr


@pytest.mark.usefixtures("first_use")
def test_spawn_with_the_tcp_rendezvous():
    assert command(sys.executable, PROGRAMS / "spawned.py").stdout == "shoal 3\n" * 2


def test_other_jobs_are_unchanged_even_beside_a_module_named_shoal(tmp_path):
    (tmp_path / "shoal.py").write_text("raise SystemExit('the wrong module')")
    program = [sys.executable, "-c", (PROGRAMS / "tables.py").read_text()]
    installed = command(*program, cwd=tmp_path)
    elsewhere = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    absent = command(*program, env=elsewhere | {"TORCH_DEVICE_BACKEND_AUTOLOAD": "0"})
    assert installed.stdout == absent.stdout
    assert installed.stdout.startswith("gloo gloo False")


@pytest.mark.usefixtures("first_use")
@pytest.mark.parametrize("backend", ["SHOAL", "cpu:shoal", "cpu:shoal,cuda:gloo"])
def test_other_spellings_of_the_backend(backend, capfd):
    def body():
        assert dist.is_backend_available("shoal")
        for group in (dist.group.WORLD, dist.new_group()):
            assert group._get_backend(torch.device("cpu")).name() == "shoal"
            dist.all_reduce(data := torch.tensor([dist.get_rank() + 1]), group=group)
            assert data.item() == 3
            dist.barrier(group)

    run_job(body, 2, backend)
    assert "No backend of type" not in capfd.readouterr().err


@pytest.mark.usefixtures("first_use")
def test_shoal_is_accepted_beside_nccl():
    def body():
        if not torch.cuda.is_available():
            # NCCL cannot start here, so only PyTorch's reading of the string is left to check.
            config = dist.BackendConfig("cpu:shoal,cuda:nccl")
            assert config.get_device_backend_map() == {"cpu": "shoal", "cuda": "nccl"}
            assert "SHOAL" in dist.Backend._plugins
            return
        group = dist.new_group(backend="cpu:shoal,cuda:nccl")
        dist.all_reduce(data := torch.tensor([dist.get_rank() + 1]), group=group)
        assert data.item() == 3

    run_job(body, 2, "gloo")


@on_ranks(2)
def test_a_job_may_start_again_through_the_same_store():
    store = dist.distributed_c10d._get_default_store()
    rank = dist.get_rank()
    for attempt in range(3):
        dist.destroy_process_group()
        dist.init_process_group("shoal", store=store, world_size=2, rank=rank)
        dist.all_reduce(data := torch.tensor([rank + attempt]), group=dist.new_group())
        assert data.item() == 1 + 2 * attempt
