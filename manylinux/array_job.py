"""A rank, one of two, that makes errors cross between libshoal, `shoal._core` and Python."""

import os
import signal
import threading
from array import array

import shoal

world = shoal.init()
data = array("f", [world.rank + 1, 10 * (world.rank + 1)])
world.all_reduce(data)
assert list(data) == [3, 30]

try:
    world.subgroup([0, 1]).async_.all_reduce(array("f", range(5 + world.rank))).wait()
except shoal.Error as error:
    assert error.code == "mismatch" and "6 x float32" in str(error), error
else:
    raise AssertionError("the mismatch was not raised")

group = world.subgroup([0, 1])
if world.rank == 0:
    signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        threading.Timer(0.5, os.kill, (os.getpid(), signal.SIGINT)).start()
        group.all_reduce(data)
    except KeyboardInterrupt:
        pass
    else:
        raise AssertionError("Ctrl-C was not raised")
world.barrier()
