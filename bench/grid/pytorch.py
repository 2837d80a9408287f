"""The grid's ranks on Shoal through torch.distributed, for `./dev bench --against`."""

from functools import cache

import torch.distributed as dist

from bench.harness.jobs import COLLECTIVES
from bench.harness.worker import serve
from bench.pytorch.timing import Call, checked_call, sample


@cache
def call_for(collective: int, size: int) -> Call:
    """Ends the job if an element is wrong, so no reply counts any."""
    return checked_call(COLLECTIVES[collective], size, None, True)


if __name__ == "__main__":
    dist.init_process_group("shoal")
    serve(lambda collective, size, calls: (sample(call_for(collective, size), calls), 0))
    call_for.cache_clear()
    dist.destroy_process_group()
