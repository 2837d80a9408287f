"""New groups, split groups and device meshes."""

import os
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from ranks import on_ranks, run_job, store_barrier
from torch.distributed._shard import sharded_tensor
from torch.distributed.device_mesh import init_device_mesh

CPU = torch.device("cpu")


def members_of(group):
    """As the group itself reports them, in its order."""
    found = torch.empty(group.size(), dtype=torch.int64)
    dist.all_gather(list(found.split(1)), torch.tensor([dist.get_rank()]), group)
    return found.tolist()


def some_groups(**options):
    for ranks in ([0, 2], [1, 2, 3], [3], [0, 2], None):
        group = dist.new_group(ranks, **options)
        if ranks is None or dist.get_rank() in ranks:
            assert members_of(group) == (ranks or [0, 1, 2, 3])


@pytest.mark.usefixtures("first_use")
def test_a_new_group_is_derived_from_the_world(monkeypatch, capfd):
    monkeypatch.setenv("SHOAL_LOG", "info")
    run_job(some_groups, 4)
    log = capfd.readouterr().err
    assert (log.count('derived from "world"'), log.count("full start")) == (12, 4)


@pytest.mark.usefixtures("first_use")
def test_a_new_group_starts_afresh_if_the_world_is_not_shoal(capfd):
    run_job(lambda: some_groups(backend="shoal"), 4, "gloo")
    assert capfd.readouterr().err.count("falls back on a full start") == 12


@pytest.mark.usefixtures("first_use")
def test_a_new_group_starts_afresh_if_the_world_has_failed(capfd):
    def body():
        if dist.get_rank() == 0:
            dist.group.WORLD.abort()
        store_barrier("aborted")
        assert members_of(dist.new_group()) == [0, 1, 2]

    run_job(body, 3)
    assert capfd.readouterr().err.count("its parent has failed") == 3


@on_ranks(3)
def test_only_members_need_to_make_a_locally_synchronised_group():
    if dist.get_rank() > 0:
        assert members_of(dist.new_group([1, 2], use_local_synchronization=True)) == [1, 2]


@on_ranks(2)
def test_groups_cost_no_threads_or_descriptors():
    def held():
        return [len(os.listdir(Path("/proc/self") / name)) for name in ("task", "fd")]

    before = held()
    groups = [dist.new_group() for _ in range(100)]
    assert all(members_of(group) == [0, 1] for group in groups)
    assert held() == before
    for group in groups:
        dist.destroy_process_group(group)
    with pytest.raises(dist.DistBackendError, match="has been destroyed"):
        groups[0].barrier()
    assert members_of(dist.group.WORLD) == [0, 1]


@on_ranks(4)
def test_a_device_mesh_has_a_group_along_each_axis():
    rank = dist.get_rank()
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
    assert members_of(mesh.get_group("dp")) == [rank % 2, rank % 2 + 2]
    assert members_of(mesh.get_group("tp")) == [rank // 2 * 2, rank // 2 * 2 + 1]


@on_ranks(2)
def test_a_sharded_tensor_is_gathered_without_a_gpu():
    """PyTorch gathers on a GPU if the backend names one."""
    rank = dist.get_rank()
    own = sharded_tensor.Shard.from_tensor_and_offsets(torch.full((2,), 7 + rank), [2 * rank], rank)
    whole = torch.zeros(4, dtype=torch.int64) if rank == 0 else None
    sharded_tensor.init_from_local_shards([own], 4).gather(0, whole, dtype=torch.int64)
    assert rank != 0 or whole.tolist() == [7, 7, 8, 8]


@on_ranks(4)
def test_a_group_splits_and_so_does_its_part():
    backend = dist.group.WORLD._get_backend(CPU)
    assert backend.supports_splitting
    backend.perform_nocolor_split(CPU)
    rank = dist.get_rank()
    # `dist.split_group` wants an accelerator in PyTorch 2.14, but this is what it calls.
    three = dist.group.WORLD.split_group([0, 2, 3], group_name="three")
    assert (three is None) == (rank == 1)
    if rank != 1:
        assert members_of(three) == [0, 2, 3]
        two = three.split_group([1, 2], group_name="two")
        assert two is None if rank == 0 else members_of(two) == [2, 3]


@pytest.mark.usefixtures("first_use")
def test_groups_work_inside_pytorchs_debugging_wrapper(capfd):
    def body():
        dist.set_debug_level(dist.DebugLevel.DETAIL)
        store, rank = dist.distributed_c10d._get_default_store(), dist.get_rank()
        dist.destroy_process_group()
        dist.init_process_group("shoal", store=store, world_size=4, rank=rank)
        some_groups()

    run_job(body, 4)
    assert "full start" not in capfd.readouterr().err


def groups_after_different_histories(**options):
    for ranks in ([0, 1], [0, 1], [1, 2], [0, 2], [0, 1, 2], [1, 2]):
        if dist.get_rank() in ranks:
            group = dist.new_group(ranks, use_local_synchronization=True, **options)
            assert members_of(group) == ranks
    assert members_of(dist.new_group(**options)) == [0, 1, 2]


@pytest.mark.usefixtures("first_use")
@pytest.mark.parametrize("world", ["shoal", "gloo"])
def test_a_group_forms_whatever_groups_its_members_have_made(world):
    run_job(lambda: groups_after_different_histories(backend="shoal"), 3, world)


@on_ranks(3)
def test_a_split_and_a_shrunk_group_obey_the_timeout_setting():
    os.environ["SHOAL_TIMEOUT"] = "77"
    name, default = f"named by rank {dist.get_rank()}", dist.default_pg_timeout
    groups = [dist.group.WORLD.split_group([0, 1, 2], timeout=default, group_name=name)]
    assert members_of(groups[0]) == [0, 1, 2]
    if dist.get_rank() != 2:
        options = torch._C._distributed_c10d.Backend.Options("shoal", default)
        groups.append(dist.shrink_group([2], dist.new_group(), pg_options=options))
    else:
        dist.new_group()
    assert {group._get_backend(CPU).options._timeout.total_seconds() for group in groups} == {77}
