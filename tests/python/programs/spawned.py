"""A job from mp.spawn with the TCP rendezvous, which never imports Shoal."""

import socket

import torch
import torch.distributed as dist
import torch.multiprocessing as mp


def main(rank, port):
    dist.init_process_group("shoal", f"tcp://127.0.0.1:{port}", world_size=2, rank=rank)
    dist.all_reduce(data := torch.tensor([rank + 1]))
    print(f"{dist.get_backend()} {data.item()}\n", end="")
    dist.destroy_process_group()


if __name__ == "__main__":
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    mp.spawn(main, args=(port,), nprocs=2)
