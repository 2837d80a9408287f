"""Real jobs give the result of one process."""

import copy
import sys

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
import torch.distributed.checkpoint as checkpoint
from ranks import EXAMPLES, on_ranks, run_job
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.pipelining import PipelineStage, Schedule1F1B
from torch.distributed.tensor import Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset
from values import rank_and_size

sys.path.append(str(EXAMPLES))
import ddp
import decode


def network():
    torch.manual_seed(1)
    return nn.Sequential(nn.Linear(6, 12), nn.Tanh(), nn.Linear(12, 7), nn.Tanh(), nn.Linear(7, 6))


def batches():
    return torch.randn(3, 12, 6, generator=torch.Generator().manual_seed(2))


def own_share(batch):
    rank, size = rank_and_size()
    return batch[rank::size]


def train(model, inputs):
    optimiser = torch.optim.SGD(model.parameters(), lr=0.5)
    for batch in inputs:
        optimiser.zero_grad()
        model(batch).square().mean().backward()
        optimiser.step()
    return [getattr(each, "full_tensor", each.detach)() for each in model.parameters()]


@on_ranks(2, 3)
def test_ddp():
    for options in ({"bucket_cap_mb": 0.0001}, {"find_unused_parameters": True}):
        model = network()
        # Rank 0's parameters must replace these.
        model[0].weight.data += dist.get_rank()
        model = DistributedDataParallel(model, **options)
        assert_close(train(model, map(own_share, batches())), train(network(), batches()))


@on_ranks(2)
def test_ddp_with_sparse_gradients():
    torch.manual_seed(1)
    alone = nn.Sequential(nn.Embedding(20, 6, sparse=True), network())
    tokens = torch.randint(20, (3, 8))
    model = DistributedDataParallel(copy.deepcopy(alone))
    assert_close(train(model, map(own_share, tokens)), train(alone, tokens))


@on_ranks(2)
def test_ddp_with_a_forking_data_loader():
    data = TensorDataset(batches().flatten(0, 1))
    sampler = DistributedSampler(data, shuffle=False)
    loader = DataLoader(data, 6, sampler=sampler, num_workers=2, multiprocessing_context="fork")
    model, alone = DistributedDataParallel(network()), network()
    # The second epoch forks after Shoal's threads have started.
    for _ in range(2):
        assert_close(train(model, (batch for (batch,) in loader)), train(alone, batches()))


@on_ranks(2, 3)
@pytest.mark.parametrize("premultiplied", [False, True])
def test_fsdp2(premultiplied):
    model, mesh = network(), init_device_mesh("cpu", (dist.get_world_size(),))
    for part in (model[0], model[2], model):
        fully_shard(part, mesh=mesh)
        if premultiplied:
            part.set_gradient_divide_factor(2.0 * mesh.size())
    alone = network()
    for parameter in alone.parameters() if premultiplied else []:
        parameter.register_hook(lambda gradient: gradient / 2)
    assert_close(train(model, map(own_share, batches())), train(alone, batches()))


@on_ranks(4)
def test_tensor_parallelism_inside_fsdp2():
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
    model = parallelize_module(
        network(), mesh["tp"], {"0": ColwiseParallel(), "2": RowwiseParallel()}
    )
    fully_shard(model, mesh=mesh["dp"])
    shares = (batch[mesh["dp"].get_local_rank() :: 2] for batch in batches())
    assert_close(train(model, shares), train(network(), batches()))


@on_ranks(3)
def test_dtensor_redistributes():
    mesh, whole = init_device_mesh("cpu", (3,)), torch.arange(35.0).view(7, 5)
    given = whole if dist.get_rank() == 0 else torch.zeros(7, 5)
    rows = distribute_tensor(given, mesh, [Shard(0)])
    columns = rows.redistribute(mesh, [Shard(1)])
    assert torch.equal(columns.to_local(), whole.chunk(3, 1)[dist.get_rank()])
    partial = columns @ columns.t()
    for placement in (Replicate(), Shard(0)):
        assert torch.equal(partial.redistribute(mesh, [placement]).full_tensor(), whole @ whole.t())


@on_ranks(3)
def test_a_pipeline_schedule():
    rank, size = rank_and_size()
    own = slice(2 * rank, 2 * rank + 2)
    inputs, targets, _ = batches()
    alone, part = network(), network()[own]
    loss = nn.MSELoss()
    loss(alone(inputs), targets).backward()
    schedule = Schedule1F1B(PipelineStage(part, rank, size, torch.device("cpu")), 4, loss)
    schedule.step(*([inputs] if rank == 0 else []), target=targets if rank == size - 1 else None)
    gradients = [[each.grad for each in model.parameters()] for model in (part, alone[own])]
    assert_close(*gradients)


@on_ranks(2)
def test_a_compiled_function():
    def sharded(left, right):
        total = functional.all_reduce(left @ right, "sum", dist.group.WORLD)
        rows = functional.reduce_scatter_tensor(total, "avg", 0, dist.group.WORLD)
        return functional.all_gather_tensor(rows, 0, dist.group.WORLD)

    left, right, _ = batches()
    compiled = torch.compile(sharded, fullgraph=True)
    assert_close(compiled(own_share(left).t(), own_share(right)), left.t() @ right)


def test_a_checkpoint_is_loaded_by_another_number_of_ranks(first_use, tmp_path):
    def sharded():
        return fully_shard(network(), mesh=init_device_mesh("cpu", (dist.get_world_size(),)))

    @on_ranks(3)
    def save():
        train(model := sharded(), map(own_share, batches()))
        checkpoint.async_save(model.state_dict(), checkpoint_id=tmp_path).result()

    @on_ranks(2)
    def load():
        checkpoint.load(state := sharded().state_dict(), checkpoint_id=tmp_path)
        assert_close([each.full_tensor() for each in state.values()], train(network(), batches()))

    save()
    load()


@on_ranks(2)
def test_the_ddp_example_learns_alike_on_all_ranks():
    trainer = ddp.Trainer(width=16, layers=2)
    losses = [trainer.step() for _ in range(30)]
    assert sum(losses[-5:]) < sum(losses[:5])
    weights = nn.utils.parameters_to_vector(trainer.model.parameters()).detach()
    dist.broadcast(first := weights.clone(), 0)
    assert torch.equal(weights, first)


@pytest.mark.usefixtures("first_use")
def test_the_decoding_example_gives_the_tokens_of_transformers():
    from transformers import LlamaConfig, LlamaForCausalLM

    torch.manual_seed(3)
    # Neither the heads nor their groups divide evenly among two ranks.
    heads = {"num_attention_heads": 9, "num_key_value_heads": 3}
    sizes = {"vocab_size": 101, "hidden_size": 36, "intermediate_size": 47, "num_hidden_layers": 2}
    whole = LlamaForCausalLM(LlamaConfig(**heads, **sizes, initializer_range=0.5))
    tokens = [5, 7, 11]
    for _ in range(20):
        tokens.append(int(whole(torch.tensor([tokens])).logits[0, -1].argmax()))
    assert len(set(tokens)) > 8

    def check():
        for sums in (decode.Fused(), decode.Plain(dist.all_reduce)):
            assert decode.Decoder(whole).generate(tokens[:3], 20, sums) == tokens[3:]

    for size in (2, 4):
        run_job(check, size)
