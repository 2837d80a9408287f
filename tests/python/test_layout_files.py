"""A DistTensor in checkpoints, pickles and safetensors: all of it is saved, or the save fails."""

import copy
import gc
import io
import pickle
import sys
import warnings
from pathlib import Path
from random import Random

import pytest
import safetensors.torch
import shoal
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from layouts import line, mesh_of, numbers, quarters, random_layout, scatter
from ranks import command, on_ranks, run_job
from shoal import DistTensor, LayoutError, distribute
from shoal._tensor import serialization
from torch import nn
from torch.distributed.checkpoint import state_dict as states
from torch.distributed.checkpoint.state_dict_saver import AsyncCheckpointerType
from torch.testing import assert_close
from torch.utils._pytree import tree_map_only

STORED = Path(__file__).parent / "stored"
SHAPES = [(), (1,), (7,), (3, 5), (2, 0), (5, 1, 4)] * 4


def wholes_of(tree):
    return tree_map_only(DistTensor, DistTensor.full, tree)


def samples():
    random = Random(0)
    return {f"t{index}": quarters(random, *shape) for index, shape in enumerate(SHAPES)}


def scattered(seed, mesh, tensors):
    random = Random(seed)
    return {
        name: scatter(random, x, random_layout(random, mesh, x.shape))
        for name, x in tensors.items()
    }


def blanks():
    return {name: torch.full_like(each, 99) for name, each in samples().items()}


@pytest.mark.usefixtures("first_use")
@pytest.mark.parametrize("backend", ["shoal", "gloo"])
def test_a_checkpoint_loads_on_any_mesh(tmp_path, backend):
    def save():
        state = scattered(1, mesh_of((2, 2), (2, 0, 3, 1)), samples())
        texts = " ".join(str(each.sharding) for each in state.values())
        assert all(word in texts for word in ("cuts", "segments", "sum(", "max("))
        # As in a pipeline, each pair of ranks also has a tensor of its own.
        pair = dist.get_rank() // 2
        layout = mesh_of((2,), (2 * pair, 2 * pair + 1)).layout("a")
        state[f"stage{pair}"] = distribute(numbers(5) + pair, layout)
        dcp.save(state, checkpoint_id=tmp_path)

    def load():
        dcp.load(state := scattered(2, line(), blanks()), checkpoint_id=tmp_path)
        assert_close(wholes_of(state), samples(), atol=0, rtol=0)
        state = blanks() | {"stage0": torch.empty(5), "stage1": torch.empty(5)}
        dcp.load(state, checkpoint_id=tmp_path)
        assert_close(state, samples() | {"stage0": numbers(5), "stage1": numbers(5) + 1})

    run_job(save, 4, backend)
    run_job(load, 3, backend)


@on_ranks(2)
@pytest.mark.parametrize("way", ["default", "writer", "process"])
def test_an_async_checkpoint_has_the_values_of_its_start(tmp_path, way):
    state, expected = scattered(3, line(), samples()), samples()
    halves = torch.tensor([[4e4], [4e4], [-4e4], [-3e4]]).half()
    state["half"], expected["half"] = (
        distribute(halves, line().layout("a", None)).sum(0),
        halves.sum(0),
    )
    options = {"process_group": dist.new_group(), "checkpoint_id": tmp_path}
    if way == "writer":
        options["storage_writer"] = dcp.FileSystemWriter(tmp_path)
    if way == "process":
        options["async_checkpointer_type"] = AsyncCheckpointerType.PROCESS
    saving = dcp.async_save(state, **options)
    for each in state.values():
        each.add_(1).full()
    saving.result()
    dcp.load(
        found := tree_map_only(torch.Tensor, torch.zeros_like, expected), checkpoint_id=tmp_path
    )
    assert_close(found, expected, atol=0, rtol=0)


def trainer(layouts):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(3, 5), nn.Tanh(), nn.Linear(5, 2)).double()
    for layer, text in zip(model[::2], layouts, strict=False):
        layer.weight = nn.Parameter(distribute(layer.weight.data, shoal.Layout(line(), text)))
    return model, torch.optim.Adam(model.parameters(), 0.1)


def step(model, optimiser):
    model(numbers(4, 3).double()).square().sum().backward()
    optimiser.step()
    optimiser.zero_grad()
    return wholes_of(model.state_dict())


@on_ranks(2)
def test_training_resumes_from_a_state_dict(tmp_path):
    saved, alone = trainer(["a, -", "-, a"]), trainer([])
    for _ in range(2):
        step(*saved), step(*alone)
    dcp.save(dict(enumerate(states.get_state_dict(*saved))), checkpoint_id=tmp_path)
    plain = copy.deepcopy(states.get_state_dict(*alone))
    expected = step(*alone)

    resumed = trainer(["-, a", "-, -"])
    dcp.load(state := dict(enumerate(states.get_state_dict(*resumed))), checkpoint_id=tmp_path)
    states.set_state_dict(*resumed, model_state_dict=state[0], optim_state_dict=state[1])
    assert_close(step(*resumed), expected)

    for broadcast in (False, True):
        resumed = trainer(["a, -", "a, -"])
        options = states.StateDictOptions(full_state_dict=True, broadcast_from_rank0=broadcast)
        weights, moments = copy.deepcopy(plain)
        states.set_state_dict(
            *resumed, model_state_dict=weights, optim_state_dict=moments, options=options
        )
        assert_close(step(*resumed), expected)


SAVERS = {
    "torch.save": lambda x, path: torch.save({"x": x}, path),
    "pickle": lambda x, path: path.write_bytes(pickle.dumps(x)),
    "checkpoint": lambda x, path: dcp.save({"x": x}, checkpoint_id=path, no_dist=True),
}


@on_ranks(2)
@pytest.mark.parametrize("saver", SAVERS)
def test_saving_on_one_rank_fails_on_all(tmp_path, saver):
    warnings.simplefilter("ignore")
    x = distribute(numbers(4, 3), line().layout("a", None))
    with pytest.raises((dist.DistBackendError, dcp.CheckpointException), match="same call"):
        SAVERS[saver](x, tmp_path / "file") if dist.get_rank() == 0 else dist.barrier()


@pytest.mark.usefixtures("first_use")
def test_each_ranks_file_holds_the_whole_tensor(tmp_path):
    def save():
        state = scattered(4, mesh_of((3,), (2, 0, 1)), samples())
        state["t2"] = nn.Parameter(state["t2"])
        torch.save(state, tmp_path / str(dist.get_rank()))
        torch.save(state, old := io.BytesIO(), _use_new_zipfile_serialization=False)
        dist.barrier()
        for found in (
            torch.load(tmp_path / "0"),
            torch.load(io.BytesIO(old.getvalue()), weights_only=False),
            pickle.loads(pickle.dumps(state)),
        ):
            assert [x.sharding for x in found.values()] == [x.sharding for x in state.values()]
            assert isinstance(found["t2"], nn.Parameter) and found["t2"].requires_grad
            assert_close(wholes_of(found), samples(), atol=0, rtol=0)
        if dist.get_rank() == 0:
            # These keep the tensors distributed, so one rank may make them alone.
            assert torch.equal(copy.deepcopy(state)["t3"].local, copy.copy(state["t3"]).local)
        dist.barrier()

    run_job(save, 3)
    found = torch.load(tmp_path / "1")
    assert {type(each) for each in found.values()} == {torch.Tensor, nn.Parameter}
    assert_close(found, samples(), atol=0, rtol=0)
    program = "import shoal, torch, sys; print(torch.load(sys.argv[1])['t2'].tolist())"
    assert command(sys.executable, "-c", program, tmp_path / "2").stdout.strip() == str(
        samples()["t2"].tolist()
    )


@on_ranks(2)
def test_files_of_version_1_open():
    whole, rank = torch.arange(30.0).view(5, 6), dist.get_rank()
    for weights_only in (True, False):
        found = torch.load(STORED / f"dist-tensor-1.rank{rank}.pt", weights_only=weights_only)
        assert [str(x.sharding) for x in found.values()] == ["tp, -", "-, tp segments(4 2)"]
        assert isinstance(found["segments"], nn.Parameter)
        assert_close(wholes_of(found), {"rows": whole, "segments": whole})
    with pytest.raises(LayoutError, match=f"cannot load the part that rank {1 - rank} saved"):
        torch.load(STORED / f"dist-tensor-1.rank{1 - rank}.pt")


@on_ranks(3)
def test_safetensors_saves_whole_tensors(tmp_path):
    state, path = scattered(5, line(), samples()), tmp_path / str(dist.get_rank())
    for added in (0, 1):
        safetensors.torch.save_file(state, path)
        found = safetensors.torch.load_file(path)
        assert_close(found, {name: x + added for name, x in samples().items()})
        for each in state.values():
            each.data.add_(1)


@on_ranks(2)
def test_torch_sees_its_own_layout():
    x = distribute(numbers(3, 4), line().layout("a", None))
    assert x.layout is torch.strided and x.sharding == line().layout("a", None)
    warnings.simplefilter("ignore")
    for same in (numbers(3, 4), x.redistribute(line().layout(None, "a"))):
        assert_close(x, same)
        with pytest.raises(AssertionError, match="Mismatched elements: 4 / 12"):
            assert_close(x, same + torch.tensor([[0], [0], [1]]))


@on_ranks(2)
@pytest.mark.parametrize("way", ["no_dist", "own group", "no collectives"])
def test_a_checkpoint_that_each_rank_plans_alone_is_whole(tmp_path, way):
    options = {
        "no_dist": {"no_dist": True},
        "own group": {"process_group": dist.new_subgroups(1)[0]},
        "no collectives": {"use_collectives": False},
    }[way]
    whole, folder = numbers(4, 3), tmp_path / str(dist.get_rank())
    dcp.save({"x": distribute(whole, line().layout("a", None))}, checkpoint_id=folder, **options)
    dcp.load(
        found := {"x": torch.zeros(4, 3)}, checkpoint_id=folder, no_dist=way != "no collectives"
    )
    assert torch.equal(found["x"], whole)


@on_ranks(2)
def test_two_async_checkpoints_may_overlap(tmp_path):
    x = distribute(whole := numbers(4, 3), line().layout("a", None))
    groups = [dist.new_group(), dist.new_group()]
    saves = [
        dcp.async_save(
            {"x": x * i, "sum": x.sum(0) * i}, checkpoint_id=tmp_path / str(i), process_group=group
        )
        for i, group in enumerate(groups, 1)
    ]
    for i, save in enumerate(saves, 1):
        save.result()
        dcp.load(found := {"x": 0 * whole, "sum": 0 * whole[0]}, checkpoint_id=tmp_path / str(i))
        assert_close(found, {"x": whole * i, "sum": whole.sum(0) * i})


@on_ranks(2)
def test_a_writers_gathered_copies_go_when_it_returns(tmp_path):
    x = distribute(numbers(4, 3), line().layout("a", None))
    safetensors.torch.save_file({"x": x}, tmp_path / str(dist.get_rank()))
    dcp.save({"x": x}, checkpoint_id=tmp_path / f"alone {dist.get_rank()}", no_dist=True)
    gc.collect()
    assert not serialization._kept
