"""`parallelize` with a plan by hand, on models that need only PyTorch."""

import copy
import io
import itertools
import re
import weakref
from pathlib import Path
from random import Random

import pytest
import shoal
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from layouts import counting, numbers
from ranks import on_ranks, run_job
from safetensors.torch import save_file
from shoal import DistTensor, LayoutError, parallelize
from shoal._parallel import stored
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

IDS = torch.arange(12).view(2, 6) * 5 % 11
PLAN = {"embed.weight": "tp, -", "up.weight": "tp segments(4 6), -", "down.weight": "-, tp"}


class Model(nn.Module):
    def __init__(self, seed=0, p=0.0):
        super().__init__()
        torch.manual_seed(seed)
        self.embed, self.head = nn.Embedding(11, 6), nn.Linear(6, 11, bias=False)
        self.up, self.down, self.drop = nn.Linear(6, 10), nn.Linear(10, 6), nn.Dropout(p)
        self.head.weight = self.embed.weight
        self.register_buffer("shift", torch.randn(6))
        self.run, self.noisy = None, False

    def block(self, x):
        return x + self.drop(self.down(self.drop(self.up(x).tanh())))

    def forward(self, ids):
        x = self.drop(self.embed(ids) + self.shift)
        x = x + torch.randn_like(x) if self.noisy else x
        return self.head(self.run(self.block, x) if self.run else self.block(x))


def line():
    return shoal.Mesh((dist.get_world_size(),), ("tp",))


def whole(tensor):
    return tensor.full() if isinstance(tensor, DistTensor) else tensor


def assert_same(model, alone):
    assert model.head.weight is model.embed.weight and isinstance(model.up.weight, DistTensor)
    assert_close({key: whole(x) for key, x in model.state_dict().items()}, alone.state_dict())
    assert_close(whole(model(IDS)), alone(IDS))


def assert_equal_on_ranks(tensor):
    dist.broadcast(first := tensor.detach().clone(), 0)
    assert torch.equal(first, tensor)


def step(model, optimizer):
    whole(model(IDS)).square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()


def check_training(mesh):
    model, alone = Model(dist.get_rank() if dist.is_initialized() else 0), Model(mesh.ranks[0])
    optimizers = [torch.optim.SGD(each.parameters(), 0.1, 0.9) for each in (model, alone)]
    for each in model, alone:
        each.down.weight.requires_grad_(False)
        each.up.weight.register_hook(lambda gradient: gradient * 3)
    seen, model.up.weight.note = [], "kept"
    handle = model.up.weight.register_post_accumulate_grad_hook(seen.append)
    memory, earlier = weakref.ref(model.down.weight.untyped_storage()), model.up(numbers(6))
    assert parallelize(model, mesh, PLAN | {"down.bias": "-"}) is model
    assert memory() is None and earlier.requires_grad and model.up.weight.note == "kept"
    assert type(model.down.bias) is nn.Parameter and isinstance(model.up.bias, nn.Parameter)
    assert model.up.bias.sharding == shoal.Layout(mesh, "tp segments(4 6)")
    for _ in range(2):
        step(model, optimizers[0])
        step(alone, optimizers[1])
        handle.remove()
    assert len(seen) == 1 and seen[0] is model.up.weight
    assert_same(model, alone)


@pytest.mark.usefixtures("first_use")
@pytest.mark.parametrize("backend", ["shoal", "gloo"])
def test_ranks_train_the_first_ranks_model_with_the_optimizer_and_hooks_that_it_had(backend):
    def body():
        check_training(line())
        part = shoal.Mesh((2,), ("tp",), (2, 1))
        if dist.get_rank():
            check_training(part)
        else:
            with pytest.raises(LayoutError, match="rank 0 is not on"):
                parallelize(Model(), part, PLAN)
            dist.destroy_process_group()
            check_training(shoal.Mesh((1,), ("tp",)))

    run_job(body, 3, backend)


@on_ranks(2)
def test_a_refusal_names_the_cause_on_all_ranks_and_leaves_the_model_whole():
    model, mesh, rank = Model(), line(), dist.get_rank()
    refused = {
        "write 'up.weight'": {"up": "tp, -"},
        "nearest name is 'down.weight'": {"dwon.weight": "tp, -"},
        "names a buffer": {"shift": "tp"},
        r"does not suit up.bias, of \(10,\)": {"up.*": "tp, -"},
        "is partial": {"up.weight": "-, -; sum(tp)"},
        "is no layout": {"up.weight": ("tp", None)},
        "its layout is on": {"up.weight": shoal.Mesh((2,), ("x",)).layout("x", None)},
        "one tied parameter": {"head.weight": "-, tp"},
        r"rank 0 has up.weight.*tp, -.*rank 1 has.*-, tp": {"up.weight": ["tp,-", "-,tp"][rank]},
        "'lone' matches no parameter": {"lone": "tp"} if rank else {},
    }
    for message, plan in refused.items():
        with pytest.raises(LayoutError, match=message):
            parallelize(model, mesh, PLAN | plan)
    with pytest.raises(LayoutError, match="must be a shoal.Mesh"):
        parallelize(model, (2,), PLAN)
    with pytest.raises(LayoutError, match=r"weight of \(2, 2\).*weight of \(3, 2\)"):
        parallelize(nn.Linear(2, 2 + rank), mesh, {})
    assert all(type(each) is nn.Parameter for each in model.parameters())
    assert_same(parallelize(model, mesh, PLAN), Model())
    with pytest.raises(LayoutError, match="only once"):
        parallelize(model, mesh, PLAN)


@on_ranks(2)
def test_parameters_that_share_their_memory_go_on_sharing_it():
    torch.manual_seed(dist.get_rank())
    model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4))
    model[1].weight.data, model[1].bias.data = model[0].weight.data, model[0].bias.data
    model.register_buffer("rows", torch.randn(4).expand(3, 4))
    with pytest.raises(LayoutError, match="share their memory"):
        parallelize(model, line(), {"0.weight": "-, tp"})
    parallelize(model, line(), {"*.weight": "-, tp"})
    with torch.no_grad():
        for first, second in zip(model[0].parameters(), model[1].parameters(), strict=True):
            assert torch.equal(whole(first.add_(1)), whole(second))
            assert_equal_on_ranks(whole(second))
    assert_equal_on_ranks(model.rows.contiguous())


@on_ranks(2)
def test_copies_conversions_and_state_dicts_keep_layouts_and_ties():
    model, other = parallelize(Model(), line(), PLAN), Model(1)
    duplicate = copy.deepcopy(model)
    crosswise = parallelize(Model(1), line(), {"up.weight": "-, tp", "down.bias": "tp"})
    for assign in False, True:
        for source, alone in (other, other), (duplicate, Model()), (crosswise, other):
            model.load_state_dict(copy.deepcopy(source.state_dict()), assign=assign)
            assert_same(model, alone)
            assert model.down.weight.sharding == duplicate.down.weight.sharding
    assert_same(duplicate, Model())
    assert_same(model.to(torch.float64), other.double())
    for saved in model, model.state_dict():
        torch.save(saved, file := io.BytesIO())
        found = torch.load(io.BytesIO(file.getvalue()), weights_only=saved is not model)
        duplicate.double().load_state_dict(found.state_dict() if saved is model else found)
        assert_same(found if saved is model else duplicate, other)


def empty_model():
    with torch.device("meta"):
        return Model()


@on_ranks(2)
def test_a_rank_reads_only_its_part_and_holds_little_more(tmp_path):
    def counter(file, name):
        return int(re.search(rf"{name}:\s+(\d+)", Path(file).read_text())[1])

    path, weight = tmp_path / "model.safetensors", torch.arange(1 << 24).view(4096, 4096).float()
    if dist.get_rank() == 0:
        save_file({"weight": weight}, path)
    parallelize(Model(), line(), PLAN)
    for layout, dtype in itertools.product(
        ["-, tp", "tp segments(1000 3096), -"], [torch.float32, torch.float64]
    ):
        model = nn.Linear(4096, 4096, False, "meta", dtype)
        Path("/proc/self/clear_refs").write_text("5")
        resident, read = counter("/proc/self/status", "VmRSS"), counter("/proc/self/io", "rchar")
        part = parallelize(model, line(), {"weight": layout}, checkpoint=path).weight
        assert 1024 * (counter("/proc/self/status", "VmHWM") - resident) < 1.3 * part.local.nbytes
        assert counter("/proc/self/io", "rchar") - read < 0.51 * weight.nbytes
        assert torch.equal(part.local, shoal.distribute(weight, part.sharding).local.to(dtype))


@on_ranks(3)
def test_a_meta_model_loads_or_says_why_not(tmp_path):
    alone, rank = Model(4), dist.get_rank()
    state = {key: x for key, x in alone.state_dict().items() if key != "embed.weight"}

    def load(tensors, cut=0):
        save_file(tensors, path := tmp_path / f"{rank}.safetensors")
        path.write_bytes(path.read_bytes()[: -cut or None])
        return parallelize(model, line(), PLAN, checkpoint=path)

    model = empty_model()
    refused = {
        "lacks 1 of the model's tensors: shift": {k: x for k, x in state.items() if k != "shift"},
        r"up.bias has the shape \(3,\)": state | {"up.bias": torch.ones(3)},
        "up.bias is of torch.int8": state | {"up.bias": torch.ones(10, dtype=torch.int8)},
        "tied in the model, but differ": state | {"embed.weight": torch.ones(11, 6)},
    }
    for message, tensors in refused.items():
        with pytest.raises(LayoutError, match=message):
            load(tensors)
    with pytest.raises(LayoutError, match="1.safetensors.*truncated"):
        load(state, cut=rank == 1)
    assert_same(load({key: x.double() for key, x in state.items()}), alone)

    model = parallelize(empty_model(), line(), PLAN)
    with pytest.raises(LayoutError, match="embed.weight has no values"):
        model(IDS)
    model.load_state_dict(alone.state_dict(), assign=True)
    assert_same(model, alone)

    (folder := tmp_path / f"folder{rank}").mkdir()
    save_file({k: x.clone() for k, x in alone.state_dict().items()}, folder / "model.safetensors")
    model = parallelize(empty_model(), line(), PLAN).to_empty(device="cpu")
    dcp.load(model.state_dict(), storage_reader=dcp.HuggingFaceStorageReader(str(folder)))
    assert_same(model, alone)


@pytest.mark.usefixtures("first_use")
def test_training_resumes_from_a_checkpoint_on_another_mesh(tmp_path):
    def start(seed, mesh, plan=PLAN):
        model = parallelize(Model(seed), mesh, plan) if mesh else Model(seed)
        return model, torch.optim.AdamW(model.parameters(), 0.01)

    def save():
        step(*(both := start(0, line())))
        state = dict(enumerate(get_state_dict(*both)))
        pending = dcp.async_save({"model": state[0], "optimizer": state[1]}, checkpoint_id=tmp_path)
        step(*both)
        pending.result()

    def resume(mesh, plan=PLAN):
        both, reference = start(1, mesh, plan), start(0, None)
        state = dict(zip(("model", "optimizer"), get_state_dict(*both), strict=True))
        dcp.load(state, checkpoint_id=tmp_path)
        set_state_dict(*both, model_state_dict=state["model"], optim_state_dict=state["optimizer"])
        for each in both, reference, reference:
            step(*each)
        assert_close([whole(x) for x in both[0].parameters()], [*reference[0].parameters()])

    # Once here, and not in every rank.
    torch.optim.AdamW([torch.ones(1)])
    run_job(save, 2)
    run_job(lambda: resume(line()), 3)
    run_job(lambda: resume(shoal.Mesh((2, 2), ("tp", "b")), PLAN | {"up.weight": "tp, b"}), 4)
    run_job(lambda: resume(None), 1)


@on_ranks(2)
def test_dropout_follows_the_first_ranks_seed_also_when_it_is_recomputed():
    model, rank = parallelize(Model(p=0.3), line(), PLAN), dist.get_rank()

    def run(seed, outer=None):
        torch.manual_seed(seed)
        model.zero_grad()
        with counting() as received:
            output = outer(model, IDS) if outer else model(IDS)
        (output := output.full()).square().sum().backward()
        assert_equal_on_ranks(model.down.bias.grad)
        return [output, *(whole(each.grad) for each in model.parameters())], len(received)

    expected, count = run(7)
    assert count == 4 and not torch.equal(model(IDS).full(), expected[0])
    assert_close(run(7 + rank)[0], expected)
    assert torch.initial_seed() == 7 + rank
    assert_close(run(7 + rank, lambda *x: checkpoint(*x, use_reentrant=False))[0], expected)
    for reentrant in False, True:
        model.run = lambda *x, reentrant=reentrant: checkpoint(*x, use_reentrant=reentrant)
        assert_close(run(7 + rank)[0], expected)
    model.run = None
    model.eval()
    assert run(rank)[1] == 3


@on_ranks(2)
def test_a_draw_that_nothing_announced_is_shared_or_refused():
    early, late, alone = Model(), parallelize(Model(), line(), PLAN), Model()
    early.noisy = late.noisy = alone.noisy = True
    torch.manual_seed(0)
    expected = alone(IDS)
    torch.manual_seed(dist.get_rank())
    assert_close(parallelize(early, line(), PLAN)(IDS).full(), expected)
    with pytest.raises(LayoutError, match="seeded differently"):
        late(IDS)
    torch.manual_seed(dist.get_rank())
    assert_close(late(IDS).full(), expected)

    model = parallelize(Model(), line(), PLAN)
    model.up.register_forward_hook(lambda module, args, x: nn.functional.dropout(x))
    outputs = []
    for _ in range(2):
        torch.manual_seed(dist.get_rank())
        outputs.append(model(IDS).full())
    assert_close(*outputs)


def test_any_box_of_joined_split_and_transposed_tensors_is_read_rightly(tmp_path, monkeypatch):
    def converted(tensors):
        joined = torch.cat([torch.stack([tensors[x], tensors[y]], 1) for x, y in ("ab", "cd")], -1)
        return torch.chunk(torch.transpose(joined, dim0=0, dim1=2).contiguous(), 3, dim=0)[1]

    tensors = {key: numbers(4, 5, 7)[index].clone() for index, key in enumerate("abcd")}
    save_file(tensors, path := tmp_path / "model.safetensors")
    monkeypatch.setattr(stored, "_STAGING_BYTES", 16)
    found, expected, random = converted(stored.open_checkpoint(path)), converted(tensors), Random(0)
    assert found.shape == expected.shape
    for _ in range(50):
        box = [sorted(random.sample(range(length + 1), 2)) for length in expected.shape]
        part = expected[tuple(slice(*each) for each in box)]
        found.read(out := torch.empty(part.shape), [start for start, _ in box])
        assert torch.equal(out, part)
