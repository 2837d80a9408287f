"""Ranks queue tensors and exit before the parent reads any. It never imports torch_npu itself."""

import sys

import torch
import torch.multiprocessing as mp
from torch.utils.data import DataLoader


def run_rank(queue, counter, given):
    counter += 1
    large = torch.arange(100_000.0)
    shared = torch.full((3,), 7).share_memory_()
    queue.put(
        (large, large[5::2], large.bfloat16().npu(2)[1:], torch.empty(0).npu(), shared, given)
    )
    queue.put(torch.ones(5))


def share_and_wait(queue, changed):
    shared = torch.zeros(1).share_memory_()
    queue.put(shared)
    assert changed.wait(60)
    sys.exit(int(shared))


def main(method):
    context = mp.get_context(method)
    queue, counter, large = context.Queue(), torch.zeros(1).share_memory_(), torch.arange(100_000.0)
    rank = context.Process(target=run_rank, args=(queue, counter, torch.tensor([4, 2]).npu(1)))
    rank.start()
    rank.join()
    assert (rank.exitcode, counter.item()) == (0, 1)
    whole, view, on_npu, empty, shared, given = queue.get(timeout=10)
    assert torch.equal(whole, large) and torch.equal(view, large[5::2])
    assert view.data_ptr() == whole[5:].data_ptr()
    assert torch.equal(on_npu, large.bfloat16().npu(2)[1:])
    assert (empty.numel(), empty.is_npu, shared.tolist()) == (0, True, [7, 7, 7])
    assert torch.equal(given, torch.tensor([4, 2]).npu(1))
    # The last message is never read.


if __name__ == "__main__":
    main("spawn")
    main("fork")
    context = mp.get_context("fork")
    queue, changed = context.SimpleQueue(), context.Event()
    rank = context.Process(target=share_and_wait, args=(queue, changed))
    rank.start()
    queue.get().fill_(42)
    changed.set()
    rank.join()
    assert rank.exitcode == 42
    (batch,) = DataLoader(range(4), 4, num_workers=1, multiprocessing_context=context)
    assert batch.is_shared() and batch.tolist() == [0, 1, 2, 3]
    print(mp.current_process().pid)
