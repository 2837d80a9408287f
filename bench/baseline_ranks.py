"""The grid through torch.distributed, taking orders as grid/driver.hpp does."""

import socket
import struct
import sys

import torch.distributed as dist
from jobs import COLLECTIVES
from pytorch_ranks import checked_call, sample


def main() -> None:
    dist.init_process_group("shoal")
    calls = {}
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as line:
        line.connect(sys.argv[1])
        while order := line.recv(24):
            collective, size, count = struct.unpack("qqq", order)
            if (collective, size) not in calls:
                calls[collective, size] = checked_call(COLLECTIVES[collective], size, None, True)
            # `checked_call` has ended the job if an element was wrong.
            line.send(struct.pack("dq", sample(calls[collective, size], count), 0))
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
