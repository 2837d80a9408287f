"""The device "npu" of the torch_npu stand-in, in one process."""

import copy
import io
import random
import struct
import threading
import time

import pytest
import torch
from npus import FOLDER, python_with, start_npu, with_npu
from ranks import on_ranks
from torch import nn
from torch.testing import assert_close


@with_npu
def test_a_sample_of_operators_agrees_with_the_cpu():
    from npu_sweep import op_db, sweep

    chosen = random.Random(0).sample(op_db, 60)
    counts, faults = sweep(chosen, limit=2)
    assert not faults
    assert counts["operators"] > 50


@with_npu
def test_operators_work_in_place_on_shared_and_resized_memory():
    whole = torch.arange(6.0, device="npu:2")
    row = whole.view(2, 3)[1]
    address = whole.data_ptr()
    assert row.mul_(2) is row
    assert (whole.tolist(), whole.data_ptr()) == ([0, 1, 2, 6, 8, 10], address)
    whole.resize_(100_000)[3] = -1
    assert row.tolist() == [-1, 8, 10]
    with pytest.raises(RuntimeError, match="single memory location"):
        whole[1:].add_(whole[:-1])
    other = torch.empty(0, device="npu:2").set_(whole.untyped_storage(), 3, (2,))
    assert other.is_set_to(whole[3:5])
    # As FSDP does between its passes.
    whole.untyped_storage().resize_(0)
    assert torch.npu.memory_allocated(2) == 0
    whole.untyped_storage().resize_(400_000)
    whole.fill_(4)
    assert other.tolist() == [4, 4]


@with_npu
def test_mixing_devices_is_an_error_but_for_scalars_indices_and_copies():
    first, second, host = torch.ones(2).npu(), torch.ones(2).npu(1), torch.ones(2)
    for a, b in (first, second), (first, host), (host, first), (first, second[0]):
        for call in torch.add, torch.equal, lambda *both: torch.stack(both):
            with pytest.raises(RuntimeError, match="same device"):
                call(a, b)
    with pytest.raises(RuntimeError, match="same device"):
        host[0].add_(first[0])
    with pytest.raises(RuntimeError):
        host[torch.tensor([0]).npu()]
    with pytest.raises(RuntimeError, match="same device"):
        first[torch.tensor([0]).npu(1)]
    with pytest.raises(RuntimeError, match="same device"):
        torch.stack([first[0], host[0]])
    with pytest.raises(RuntimeError, match="same device"):
        nn.functional.cross_entropy(first, torch.tensor(1))
    with pytest.raises(TypeError, match="cpu"):
        first.numpy()
    assert (host[0] + second).device == second.device
    assert first[torch.tensor([1])].device == first.device
    assert first.copy_(second * 3).tolist() == [3, 3]
    assert second.to(0).device == first.device
    with pytest.raises(RuntimeError, match="no npu:8"):
        torch.ones(1, device="npu:8")


@with_npu
def test_each_thread_has_a_current_device_and_stream():
    torch.npu.set_device("npu:3")
    side = torch.npu.Stream(1)
    with torch.npu.stream(side):
        assert (torch.npu.current_stream(), torch.ones(1).npu().device.index) == (side, 1)
        start, end = (side.record_event(torch.npu.Event(enable_timing=True)) for _ in range(2))
        seen = []
        thread = threading.Thread(target=lambda: seen.append(torch.npu.current_stream()))
        thread.start()
        thread.join()
    assert seen == [torch.npu.default_stream(0)]
    assert torch.npu.current_stream() == torch.npu.default_stream(3)
    assert torch.npu.current_stream(1) == torch.npu.default_stream(1) != side
    assert end.query() and 0 < start.elapsed_time(end) < 1000
    with torch.npu.device(5):
        assert torch.zeros(1, device="npu").device.index == 5
    assert torch.npu.current_device() == torch.accelerator.current_device_index() == 3


@with_npu
def test_random_numbers_come_from_each_devices_own_generator():
    def draw(device="npu"):
        ones = torch.ones(1, 2, 8, 8, device=device)
        attention = nn.functional.scaled_dot_product_attention(ones, ones, ones, dropout_p=0.5)
        parts = [
            torch.randn_like(ones),
            nn.functional.dropout(ones),
            attention,
            ones.bernoulli(0.5),
        ]
        return torch.cat([*map(torch.flatten, parts), torch.randperm(9, device=device)]).cpu()

    torch.manual_seed(7)
    on_cpu, saved = torch.get_rng_state(), torch.npu.get_rng_state()
    assert struct.unpack("QQ", saved.numpy().tobytes()) == (7, 0)
    first = draw()
    assert torch.equal(torch.get_rng_state(), on_cpu)
    assert not torch.equal(draw(), first)
    assert torch.equal(draw("npu:1"), first)
    torch.npu.random.set_rng_state(saved)
    assert torch.equal(draw(), first)
    own = torch.Generator("npu").manual_seed(1 << 40)
    many = torch.stack([torch.randn(500, device="npu", generator=own) for _ in range(400)])
    assert abs(many.mean()) < 0.01 and abs(many.std() - 1) < 0.01
    assert (torch.corrcoef(many) - torch.eye(400, device="npu")).abs().max() < 0.3
    for device, generator in ("npu", torch.Generator()), ("cpu", own):
        with pytest.raises(RuntimeError, match="generator"):
            torch.rand(1, device=device, generator=generator)


@with_npu
def test_checkpointing_replays_dropout():
    from torch.utils.checkpoint import checkpoint

    x = torch.ones(64, device="npu:1", requires_grad=True)
    y = checkpoint(lambda each: nn.functional.dropout(each).square(), x, use_reentrant=False)
    y.sum().backward()
    assert torch.equal(x.grad, 2 * y) and 0 < y.count_nonzero() < 64


@with_npu
def test_autocast_and_the_gradient_scaler():
    layer, x = nn.Linear(4, 4).npu(), torch.randn(3, 4).npu()
    with torch.autocast("npu", torch.bfloat16):
        y = layer(x)
        kinds = [y, y.softmax(-1), y.exp(), torch.addcmul(y, x, y), y.sum(dtype=torch.half)]
        assert torch.ones(2, 2).mm(torch.ones(2, 2)).dtype == torch.float32
    assert [each.dtype for each in kinds] == [torch.bfloat16, *[torch.float32] * 3, torch.half]
    with torch.autocast("cpu"):
        assert layer(x).dtype == torch.float32
    scaler, optimizer = torch.npu.amp.GradScaler(2.0**30), torch.optim.SGD(layer.parameters(), 0.1)
    before = layer.bias.clone()
    with torch.npu.amp.autocast():
        scaler.scale(layer(x).sum()).backward()
    scaler.step(optimizer)
    scaler.update()
    assert torch.equal(layer.bias, before) and scaler.get_scale() == 2.0**29


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU])
@with_npu
def test_recurrent_modules_train_as_on_the_cpu(kind):
    def gradients(model, x):
        packed = nn.utils.rnn.pack_padded_sequence(x, [5, 3])
        nn.utils.rnn.pad_packed_sequence(model(packed)[0])[0].square().sum().backward()
        return [each.grad for each in model.parameters()]

    model, x = kind(3, 4, 2, bidirectional=True), torch.randn(5, 2, 3)
    found = gradients(copy.deepcopy(model).npu(), x.npu())
    assert_close(found, gradients(model, x), check_device=False)


@with_npu
def test_calls_that_libraries_make_only_on_accelerators():
    assert torch.histc(torch.tensor([1, 2, 2]).npu(), 4, 0, 3).tolist() == [0, 1, 2, 0]
    encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, batch_first=True), 2).eval()
    x, padding = torch.randn(2, 3, 8), torch.tensor([[False, False, True], [False] * 3])
    with torch.no_grad():
        expected = encoder(x, src_key_padding_mask=padding)
        found = encoder.npu()(x.npu(), src_key_padding_mask=padding.npu())
    assert_close(found[~padding].cpu(), expected[~padding])


@with_npu
def test_saving_pinning_and_counting_memory():
    torch.npu.reset_peak_memory_stats(1)
    whole = torch.arange(1024.0, device="npu:1")
    (whole + 1).sum()
    assert (torch.npu.memory_allocated(1), torch.npu.memory_allocated(0)) == (4096, 0)
    assert torch.npu.max_memory_allocated(1) == 2 * 4096 + 512
    free, total = torch.npu.mem_get_info(1)
    assert total - free == 4096 and torch.npu.get_device_properties(1).total_memory == total
    torch.save([whole, whole[2:4]], file := io.BytesIO())
    loaded, part = torch.load(io.BytesIO(file.getvalue()))
    assert part.zero_().device == whole.device and loaded[:5].tolist() == [0, 1, 0, 0, 4]
    assert torch.load(io.BytesIO(file.getvalue()), map_location="cpu")[0].is_cpu
    pinned = torch.ones(8).pin_memory()
    assert pinned[3:].is_pinned() and not torch.ones(8).is_pinned()
    batches = torch.utils.data.DataLoader(torch.ones(4, 2), 2, pin_memory=True)
    assert [each.is_pinned() for each in batches] == [True, True]
    parameter = nn.Parameter(torch.ones(2))
    parameter.data = whole
    assert parameter.is_npu and isinstance(parameter, torch.npu.FloatTensor)
    assert whole.type(torch.npu.LongTensor).type() == "torch.npu.LongTensor"


@with_npu
def test_formats_belong_to_storages_and_unknown_operators_are_named():
    import torch_npu

    plain = torch.arange(6.0).view(2, 3).npu()
    cast = torch_npu.npu_format_cast(plain, 29)
    assert torch.equal(cast, plain)
    assert [torch_npu.get_npu_format(each) for each in (plain, cast, cast[1])] == [2, 29, 29]
    with pytest.raises(NotImplementedError, match="npu_anchor_response_flags"):
        torch_npu.npu_anchor_response_flags(plain)
    with pytest.raises(NotImplementedError):
        plain.to_sparse()


@pytest.mark.usefixtures("first_use")
@pytest.mark.parametrize("first", ["torch", "torch_npu", "shoal.fused", "shoal.pytorch"])
def test_it_loads_whatever_is_imported_first(first):
    program = (
        f"import {first}, torch; print(torch.ones(1).npu().device, torch.distributed.Backend.HCCL)"
    )
    assert python_with([FOLDER], program).stdout == "npu:0 hccl\n"


def test_it_cannot_be_imported_unasked_or_beside_the_real_one(tmp_path):
    assert "No module" in python_with([], "import torch_npu", status=1).stderr
    (tmp_path / "torch_npu").mkdir()
    (tmp_path / "torch_npu/__init__.py").touch()
    error = python_with([FOLDER, tmp_path], "import torch_npu", status=1).stderr
    assert f"The real torch_npu is installed, in {tmp_path}" in error


@on_ranks(3, backend="hccl", prepare=start_npu)
def test_sync_batch_norm_equals_one_batch_norm_over_all_ranks():
    torch.manual_seed(0)
    x, weights = torch.randn(5, 3, 2) * 3 + 1, torch.randn(5, 3, 2)
    own = [slice(0, 2), slice(2, 2), slice(2, 5)][torch.distributed.get_rank()]
    plain = nn.BatchNorm1d(3)
    nn.init.normal_(plain.weight)
    synced = nn.SyncBatchNorm.convert_sync_batchnorm(copy.deepcopy(plain)).npu()
    part = x[own].npu().requires_grad_()
    expected, found = plain(x.requires_grad_()), synced(part)
    (expected * weights).sum().backward()
    (found * weights[own].npu()).sum().backward()
    total = torch.zeros(3).npu() if synced.weight.grad is None else synced.weight.grad
    torch.distributed.all_reduce(total)
    assert_close([found, total], [expected[own], plain.weight.grad], check_device=False)
    if len(part):
        assert_close(part.grad.cpu(), x.grad[own])
        assert_close(synced.running_var.cpu(), plain.running_var)


@on_ranks(2, backend="hccl", prepare=start_npu)
def test_synchronizing_and_freeing_wait_for_collectives():
    def late_sum():
        tensor = torch.ones(1 << 18).npu()
        time.sleep(0.05 * torch.distributed.get_rank())
        return tensor, torch.distributed.all_reduce(tensor, async_op=True)

    for synchronize in torch.npu.synchronize, torch.accelerator.synchronize:
        tensor, _ = late_sum()
        synchronize()
        assert tensor.min() == 2
    tensor, work = late_sum()
    tensor.untyped_storage().resize_(0)
    assert work.is_completed()
    # The second sum queues behind the callback, which must not wait for it.
    future = late_sum()[1].get_future().then(lambda _: torch.npu.synchronize())
    tensor, _ = late_sum()
    torch.npu.synchronize()
    assert tensor.min() == 2
    future.wait()
