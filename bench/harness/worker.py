"""A Python rank's side of jobs.py, as worker.hpp is a C++ rank's."""

import socket
import sys
from collections.abc import Callable

from bench.harness.jobs import REPLY, REQUEST


def serve(sample: Callable[[int, int, int], tuple[float, int]]) -> None:
    """`sample` maps an operation, bytes and calls to the mean seconds and the wrong elements."""
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as connection:
        connection.connect(sys.argv[1])
        while request := connection.recv(REQUEST.size):
            connection.send(REPLY.pack(*sample(*REQUEST.unpack(request))))
