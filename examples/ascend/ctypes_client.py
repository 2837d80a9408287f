"""Loads libhccl.so through ctypes, and makes no ACL call: buffers are ordinary memory, and with a
null stream each call has completed when it returns. Source set_env.sh first."""

import ctypes
import multiprocessing
import sys
from concurrent.futures import ProcessPoolExecutor

RANKS = 3
ROOT_INFO_BYTES = 4108
HCCL_DATA_TYPE_INT32 = 2

hccl = ctypes.CDLL("libhccl.so")
hccl.HcclGetErrorString.restype = ctypes.c_char_p


def check(code: int) -> None:
    if code != 0:
        sys.exit(f"error {code}: {hccl.HcclGetErrorString(code).decode()}")


def gather_squares(rank: int, root_info: bytes) -> list[int]:
    comm = ctypes.c_void_p()
    check(hccl.HcclCommInitRootInfo(RANKS, root_info, rank, ctypes.byref(comm)))
    own = ctypes.c_int32((rank + 1) ** 2)
    squares = (ctypes.c_int32 * RANKS)()
    count = ctypes.c_uint64(1)
    check(hccl.HcclAllGather(ctypes.byref(own), squares, count, HCCL_DATA_TYPE_INT32, comm, None))
    check(hccl.HcclCommDestroy(comm))
    return list(squares)


def main() -> None:
    root_info = ctypes.create_string_buffer(ROOT_INFO_BYTES)
    check(hccl.HcclGetRootInfo(root_info))
    with ProcessPoolExecutor(RANKS - 1, multiprocessing.get_context("spawn")) as pool:
        others = [pool.submit(gather_squares, rank, root_info.raw) for rank in range(1, RANKS)]
        results = [gather_squares(0, root_info.raw), *(each.result() for each in others)]
    for rank, squares in enumerate(results):
        print(f"rank {rank}: {squares}")


if __name__ == "__main__":
    main()
