"""`shoal.stragglers` and `shoal status` name the late rank of a Python job."""

import json
import os
import re
import time

import numpy as np
import pytest
import shoal
import torch
import torch.distributed as dist
from array_jobs import in_world
from ranks import command, eventually, on_ranks, store_barrier


def repeat(call, is_late):
    for _ in range(16):
        if is_late:
            time.sleep(0.03)
        call()


@in_world(3)
def test_a_communicator_names_its_straggler(world):
    assert shoal.stragglers(world) == []
    world.barrier()
    repeat(lambda: world.all_reduce(np.ones(8, "f")), world.rank == 1)
    (found,) = shoal.stragglers(world)
    assert (found.rank, found.collective) == (1, "all_reduce")
    assert 0.5 < found.share <= 1 and 0.015 < found.lateness < 0.09
    assert re.fullmatch(r"rank 1 arrived last in \d+% of all-reduces, by \d+ ms", str(found))
    world.barrier()


@on_ranks(3)
def test_a_process_group_names_its_straggler():
    group = dist.new_group([1, 2])
    if dist.get_rank() == 0:
        with pytest.raises(TypeError, match="process group of this rank"):
            shoal.stragglers(group)
    else:
        repeat(lambda: dist.all_reduce(torch.ones(8), group=group), dist.get_rank() == 2)
        (found,) = shoal.stragglers(group)
        assert found.rank == 1 and str(found).startswith("rank 1 (rank 2 of the job) arrived")
    assert shoal.stragglers() == []
    dist.barrier()


@on_ranks(4)
def test_status_follows_waits_through_process_groups():
    def shows_the_chain():
        output = command(shoal._PREFIX / "bin/shoal", "status", os.getpid(), "--json").stdout
        status = json.loads(output)
        waits = [
            [peer for group in each["groups"] for peer in group["waits_for"]]
            for each in status["ranks"]
        ]
        return (waits, status["awaited"]) == ([[], [2], [3], []], [3])

    first, second, rank = dist.new_group([1, 2]), dist.new_group([2, 3]), dist.get_rank()
    if rank == 3:
        eventually(shows_the_chain)
    if rank in (2, 3):
        dist.all_reduce(torch.ones(8), group=second)
    if rank in (1, 2):
        dist.all_reduce(torch.ones(8), group=first)
    store_barrier("done")
