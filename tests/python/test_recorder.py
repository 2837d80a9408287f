"""PyTorch's flight recorder shows Shoal's calls, and its analyser finds the rank at fault."""

import json
import pickle
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from ranks import eventually, fork, on_ranks, run_job, statuses, store_barrier
from torch._C._distributed_c10d import _dump_fr_trace, _dump_fr_trace_json
from values import all_gather_single, reduce_scatter_single

pytestmark = pytest.mark.usefixtures("first_use")


def entries(**options):
    return pickle.loads(_dump_fr_trace(**options))["entries"]


def states(found):
    names = [each["profiling_name"].split(":")[1].removeprefix("all_reduce_") for each in found]
    return [(name, each["state"], each["retired"]) for name, each in zip(names, found, strict=True)]


@on_ranks(2)
def test_finished_hung_and_failed_calls_are_told_apart():
    done = ("all_reduce", "completed", True)
    dist.all_reduce(torch.ones(2, 3))
    unawaited = dist.all_reduce(torch.ones(4, dtype=torch.int64), async_op=True)
    eventually(lambda: states(entries()) == [done, done])
    first, second = entries()
    assert (first["input_sizes"], first["output_dtypes"]) == ([[2, 3]], ["Float"])
    assert (second["collective_seq_id"], second["input_dtypes"]) == (2, ["Long"])
    assert first["process_group"] == (dist.group.WORLD.group_name, "default_pg")
    assert first["timeout_ms"] == 60_000
    assert first["time_created_ns"] <= first["time_discovered_completed_ns"]
    assert first["frames"] == [] and unawaited.wait()
    (dist.recv if dist.get_rank() else dist.send)(torch.ones(1), 1 - dist.get_rank())
    store_barrier("finished")

    if dist.get_rank() == 0:
        works = [dist.irecv(torch.ones(1), 1), dist.barrier(async_op=True)]
        hung = [("recv 0<-1", "scheduled", False), ("barrier", "scheduled", False)]
        assert states(entries()) == [done, done, *hung]
        assert states(entries(onlyActive=True)) == hung
        as_json = json.loads(_dump_fr_trace_json())
        assert states(as_json["entries"]) == [done, done, *hung]
        [status] = as_json["pg_status"].values()
        assert status["last_enqueued_collective"] == "3"
        assert status["last_completed_collective"] == "2"
        assert "entries" not in json.loads(_dump_fr_trace_json(includeCollectives=False))

        dist.group.WORLD.set_timeout(timedelta(seconds=0.1))
        for call in (works[1].wait, dist.barrier):
            with pytest.raises(dist.DistBackendError):
                call()
        assert states(entries()[-2:]) == [("barrier", "scheduled", True)] * 2
    store_barrier("checked")


@on_ranks(2)
def test_gloos_calls_are_listed_in_order_with_shoals():
    gloo = dist.new_group(backend="gloo")
    for size, group in enumerate([None, gloo, None, gloo], 1):
        dist.all_reduce(torch.ones(size), group=group)
    found = entries(includeStackTraces=False)
    assert [each["input_sizes"] for each in found] == [[[1]], [[2]], [[3]], [[4]]]
    assert [each["record_id"] for each in found] == [0, 1, 2, 3]
    assert found[0]["pg_id"] != found[1]["pg_id"]


def make_every_call():
    rank, ones = dist.get_rank(), torch.ones
    uneven = [ones(1), ones(2), ones(3)]
    dist.all_reduce(ones(2))
    dist.group.WORLD.allreduce_coalesced([ones(2), ones(3)]).wait()
    dist.broadcast(ones(2), 1)
    dist.reduce(ones(2), 1)
    if rank < 2:
        (dist.recv if rank else dist.send)(ones(1), 1 - rank)
    dist.all_gather([ones(2) for _ in range(3)], ones(2))
    dist.all_gather(uneven, ones(rank + 1))
    all_gather_single(ones(6), ones(2))
    dist.reduce_scatter(ones(2), [ones(2)] * 3)
    dist.reduce_scatter(ones(rank + 1), uneven)
    reduce_scatter_single(ones(2), ones(6))
    dist.gather(ones(2), [ones(2) for _ in range(3)] if rank == 0 else None)
    dist.scatter(ones(2), [ones(2)] * 3 if rank == 0 else None)
    dist.all_to_all([ones(rank + 1) for _ in range(3)], uneven)
    dist.all_to_all_single(ones(3), ones(3))
    dist.barrier()


def test_the_analyser_names_the_absent_rank_and_nothing_else(tmp_path):
    from torch.distributed.flight_recorder.components.builder import build_db
    from torch.distributed.flight_recorder.components.config_manager import JobConfig
    from torch.distributed.flight_recorder.components.loader import read_dir

    def body():
        make_every_call()
        pair = dist.new_group([1, 2])
        if dist.get_rank() == 1:
            work = dist.all_reduce(torch.ones(5), group=pair, async_op=True)
        (tmp_path / f"rank_{dist.get_rank()}").write_bytes(_dump_fr_trace())
        store_barrier("dumped")
        if dist.get_rank() == 1:
            work.wait()
        if dist.get_rank() == 2:
            dist.all_reduce(torch.ones(5), group=pair)

    run_job(body, 3)
    arguments = JobConfig().parse_args([str(tmp_path), "--prefix", "rank_"])
    details, version = read_dir(arguments)
    *matched, hung = build_db(details, arguments, version).collectives
    assert [each.missing_ranks or each.type_of_mismatch for each in matched] == [None] * 15
    assert all(each.pass_check for each in matched)
    assert hung.collective_name.endswith(":all_reduce") and hung.input_sizes == [[5]]
    assert (hung.collective_state, hung.missing_ranks) == ("scheduled", {2})


def test_pytorchs_setting_sizes_the_record_and_adds_stacks(monkeypatch):
    def records_three():
        for size in range(8):
            dist.all_reduce(torch.ones(size))
        assert [each["input_sizes"] for each in entries()] == [[[5]], [[6]], [[7]]]
        assert [each["record_id"] for each in entries()] == [5, 6, 7]
        assert "records_three" in [frame["name"] for frame in entries()[0]["frames"]]
        assert "frames" not in entries(includeStackTraces=False)[0]

    def records_nothing():
        dist.barrier()
        assert entries() == []

    def is_refused():
        with pytest.raises(ValueError, match='TORCH_FR_BUFFER_SIZE .* not "many"'):
            dist.init_process_group("shoal", store=dist.HashStore(), world_size=1, rank=0)

    for size, body in (("3", records_three), ("0", records_nothing)):
        monkeypatch.setenv("TORCH_FR_BUFFER_SIZE", size)
        run_job(body, 1)
    monkeypatch.setenv("TORCH_FR_BUFFER_SIZE", "many")
    assert statuses([fork(is_refused)]) == [0]


@pytest.mark.skipif(
    not hasattr(torch._C._distributed_c10d, "_reset_fr_trace"),
    reason="this PyTorch cannot reset its recorder, or dump it to a file",
)
def test_the_record_can_be_reset_and_written_to_a_file(tmp_path, monkeypatch):
    def body():
        core = torch._C._distributed_c10d
        assert not dist.distributed_c10d._world.pg_flight_recorder_hooks
        dist.barrier()
        core._reset_fr_trace()
        dist.all_reduce(torch.ones(1))
        core._dump_fr_trace_file(dist.get_rank())
        written = pickle.loads((tmp_path / f"rank_{dist.get_rank()}").read_bytes())["entries"]
        assert states(written) == [("all_reduce", "completed", True)]
        assert written == entries(backend="shoal") and entries(backend="nccl2") == []

    monkeypatch.setenv("TORCH_FR_DUMP_TEMP_FILE", str(tmp_path / "rank_"))
    run_job(body, 2)
