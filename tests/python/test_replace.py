"""SHOAL_REPLACE serves requests for other backends, and the job cannot tell by their names."""

import functools
import itertools
import os
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from ranks import fork, run_job, statuses, store_barrier
from torch.distributed.device_mesh import init_device_mesh

pytestmark = pytest.mark.usefixtures("first_use")
NOTICE = "shoal: serving this job's requests for {} (SHOAL_REPLACE).\n"


def server_of(group, device="cpu"):
    return (group or dist.group.WORLD)._get_backend(torch.device(device)).name()


def check_sum(group):
    dist.all_reduce(data := torch.tensor([2 ** dist.get_rank()]), group=group)
    assert data.item() == sum(2**rank for rank in dist.get_process_group_ranks(group))


def shoals_lines(capfd):
    return [line for line in capfd.readouterr().err.splitlines(True) if "shoal" in line]


@pytest.mark.parametrize("backend", [None, "gloo", "GLOO", "cpu:gloo", "cpu:gloo,cuda:gloo"])
def test_every_request_for_gloo_is_served_under_gloos_name(backend, monkeypatch, tmp_path, capfd):
    if backend is None and torch.cuda.device_count():
        pytest.skip("the default backend is NCCL here")

    def body(server):
        mesh = init_device_mesh("cpu", (1, 3))
        groups = [dist.group.WORLD, dist.new_group([0, 2]), dist.new_group(backend="gloo")]
        names = []
        for group in [*groups, *mesh.get_all_groups()]:
            if group is not dist.GroupMember.NON_GROUP_MEMBER:
                assert server_of(group) == server
                check_sum(group)
                dist.barrier(group)
                names += [dist.get_backend(group), dist.get_backend_config(group)]
        assert groups[2].name() == groups[2]._get_backend_name() == "gloo"
        dist.monitored_barrier(groups[2])
        (tmp_path / f"{server}{dist.get_rank()}").write_text(repr(names))

    run_job(functools.partial(body, "gloo"), 3, backend)
    assert shoals_lines(capfd) == []
    monkeypatch.setenv("SHOAL_REPLACE", "gloo")
    run_job(functools.partial(body, "shoal"), 3, backend)
    assert shoals_lines(capfd) == [NOTICE.format("Gloo")]
    for rank in range(3):
        assert (tmp_path / f"shoal{rank}").read_text() == (tmp_path / f"gloo{rank}").read_text()


@pytest.mark.parametrize("debug", ["OFF", "DETAIL"])
def test_ddp_trains_and_logs(debug, monkeypatch):
    def body():
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 1, bias=False))
        model(torch.full((1, 2), dist.get_rank() + 1.0)).sum().backward()
        assert model.module.weight.grad.tolist() == [[1.5, 1.5]]
        assert model._get_ddp_logging_data()["world_size"] == 2

    monkeypatch.setenv("SHOAL_REPLACE", "gloo")
    level = getattr(dist.DebugLevel, debug)
    run_job(body, 2, "gloo", prepare=lambda: dist.set_debug_level(level))


def test_shoals_own_calls_work_on_a_replaced_group(monkeypatch):
    def body():
        import shoal
        from shoal import fused

        part = torch.tensor([dist.get_rank() + 1.0])
        fused.all_gather_add(part, torch.ones(2), out=(out := torch.empty(2)))
        assert out.tolist() == [2, 3]
        whole = torch.arange(6.0)
        assert shoal.distribute(whole, shoal.Mesh((2,), ("x",)).layout("x")).max().full() == 5

    monkeypatch.setenv("SHOAL_REPLACE", "gloo")
    run_job(body, 2, "gloo")


@pytest.mark.parametrize("setting", ["gloo,nccl", " NCCL, Gloo\n"])
def test_nccl_is_served_too(setting, monkeypatch, capfd):
    def body():
        assert server_of(None) == server_of(None, "cuda") == "shoal"
        assert dist.get_backend_config() == "cpu:gloo,cuda:nccl"
        check_sum(dist.group.WORLD)
        group = dist.new_group(backend="nccl")
        assert server_of(group, "cuda") == "shoal"
        assert dist.get_backend(group) == group.name() == "nccl"

    monkeypatch.setenv("SHOAL_REPLACE", setting)
    run_job(body, 2, "cpu:gloo,cuda:nccl")
    assert shoals_lines(capfd) == [NOTICE.format("Gloo and NCCL")]


def test_a_backend_that_is_not_named_stays(monkeypatch, capfd):
    def body():
        assert server_of(None) == "gloo"
        group = dist.new_group([1, 2], backend="cpu:nccl")
        if dist.get_rank() > 0:
            assert server_of(group) == "shoal"
            check_sum(group)
        dist.barrier()

    monkeypatch.setenv("SHOAL_REPLACE", "nccl")
    run_job(body, 3, "gloo")
    assert shoals_lines(capfd) == [NOTICE.format("NCCL")]


def test_a_timeout_that_is_set_later_holds(monkeypatch):
    def body():
        group = dist.new_group()
        dist.distributed_c10d._set_pg_timeout(timedelta(seconds=0.2), group)
        if dist.get_rank() == 0:
            with pytest.raises(dist.DistBackendError, match=r"0\.2 s"):
                dist.barrier(group)
        store_barrier("timed out")

    monkeypatch.setenv("SHOAL_REPLACE", "gloo")
    run_job(body, 2, "gloo")


@pytest.mark.skipif(not hasattr(dist, "_reconfigure"), reason="this PyTorch cannot reconfigure")
def test_a_group_that_awaits_reconfiguration_is_served(monkeypatch):
    def body():
        store = dist.HashStore()
        dist.init_process_group("gloo", store=store, world_size=3, rank=2, enable_reconfigure=True)
        assert (server_of(None), dist.get_backend()) == ("shoal", "gloo")
        dist._reconfigure(1, [dist._get_reconfigure_handle()]).wait()
        assert (dist.get_rank(), dist.get_world_size()) == (0, 1)
        dist.all_reduce(data := torch.tensor([5]))
        assert data.item() == 5

    monkeypatch.setenv("SHOAL_REPLACE", "gloo")
    assert statuses([fork(body)]) == [0]


def test_a_receive_takes_a_shorter_message_but_no_longer_one(monkeypatch):
    def body():
        for count, step in itertools.product((0, 3, 30_000, 99_999), (1, 2)):
            message, space = torch.arange(float(count)), torch.full((100_000 * step,), -1.0)
            if dist.get_rank() == 0:
                dist.send(message, 1)
            else:
                assert dist.recv(space[::step]) == 0
                assert torch.equal(space[::step][:count], message)
                assert space.eq(-1).sum() == len(space) - count
        if dist.get_rank() == 0:
            dist.send(torch.ones(3), 1)
        else:
            with pytest.raises(dist.DistBackendError, match="sent 3 x float32"):
                dist.recv(torch.ones(2), 0)
        store_barrier("refused")

    monkeypatch.setenv("SHOAL_REPLACE", "gloo")
    run_job(body, 2, "gloo")


def test_an_unknown_name_is_refused(monkeypatch):
    monkeypatch.setenv("SHOAL_REPLACE", "gloo,mpi")
    with pytest.raises(ValueError, match='SHOAL_REPLACE: Shoal cannot replace "mpi"'):
        dist.init_process_group("gloo", store=dist.HashStore(), world_size=1, rank=0)
    assert not dist.is_initialized()


@pytest.mark.parametrize("replacing", [0, 1])
def test_a_rank_without_the_setting_is_named(replacing, tmp_path):
    def start(rank):
        dist.init_process_group("gloo", f"file://{tmp_path}/store", timedelta(seconds=60), 2, rank)

    def with_setting():
        os.environ["SHOAL_REPLACE"] = "gloo"
        with pytest.raises(dist.DistBackendError, match=f"rank {1 - replacing} is starting Gloo"):
            start(replacing)

    waiting = fork(functools.partial(start, 1 - replacing))
    found = statuses([fork(with_setting)])
    statuses([waiting], limit=0)
    assert found == [0]


def test_an_absent_rank_is_named(monkeypatch):
    monkeypatch.setenv("SHOAL_REPLACE", "gloo")
    with pytest.raises(dist.DistBackendError, match=r"rank 1 did not join the job within 0\.1 s"):
        dist.init_process_group("gloo", None, timedelta(seconds=0.1), 2, 0, dist.HashStore())
