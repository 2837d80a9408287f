"""The grid's all_reduce on Gloo, taking orders as driver.hpp does. Gloo works in place."""

import socket
import struct
import sys
import time

import torch
import torch.distributed as dist


def sample(size: int, calls: int) -> tuple[float, int]:
    rank, ranks = dist.get_rank(), dist.get_world_size()
    base = (torch.arange(size // 4) % 65536).float()
    data, spent, warm_up = torch.empty_like(base), 0.0, 1 + calls // 8
    for call in range(warm_up + calls):
        torch.add(base, 7 * rank, out=data)
        dist.barrier()
        start = time.perf_counter()
        dist.all_reduce(data)
        spent += time.perf_counter() - start if call >= warm_up else 0
    dist.barrier()
    return spent / calls, int((data != base * ranks + 7 * sum(range(ranks))).sum())


def main() -> None:
    torch.set_num_threads(1)
    dist.init_process_group("gloo")
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as line:
        line.connect(sys.argv[1])
        while order := line.recv(24):
            collective, size, calls = struct.unpack("qqq", order)
            if collective != 0:
                raise SystemExit("this driver has only all_reduce")
            line.send(struct.pack("dq", *sample(size, calls)))
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
