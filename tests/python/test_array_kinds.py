"""`shoal.init()`'s communicator takes each kind of memory rightly, or says why it cannot."""

import array
import ctypes
import mmap
import sys

import numpy as np
import pytest
import torch
from array_jobs import fails, in_world
from numpy.testing import assert_array_equal


class Exporter:
    """Gives a NumPy array through DLPack alone, after overwriting fields of its description."""

    MAJOR, FLAGS, DEVICE = 0, 24, 40

    def __init__(self, source, changes=()):
        self.source, self.changes = source, changes

    def __dlpack__(self, **options):
        capsule = self.source.__dlpack__(**options)
        pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
            ("PyCapsule_GetPointer", ctypes.pythonapi)
        )
        for offset, value in self.changes:
            address = pointer(capsule, b"dltensor_versioned") + offset
            ctypes.c_int32.from_address(address).value = value
        return capsule


class OldExporter(Exporter):
    def __dlpack__(self):
        return self.source.__dlpack__()


class Wrapper(torch.Tensor):
    """Has no memory of its own, like a distributed tensor."""

    def __new__(cls, offset):
        return cls._make_wrapper_subclass(cls, (4,), strides=(1,), storage_offset=offset)

    @classmethod
    def __torch_dispatch__(cls, *_):
        return NotImplemented


@in_world(2)
def test_the_standard_librarys_buffers_are_arrays(world):
    own = [world.rank + 1, 5, 7]
    for data in (
        bytearray(own),
        array.array("l", own),
        array.array("d", own),
        memoryview(array.array("H", own[::-1]))[::-1],
        (ctypes.c_long * 3)(*own),
        (ctypes.c_int32.__ctype_be__ * 3)(*own),
        np.array(own).view(np.recarray),
    ):
        world.all_reduce(data)
        assert list(data) == [3, 10, 14]
    text, number = bytearray(4), ctypes.c_double(world.rank + 1)
    world.all_gather(b"a%d" % world.rank, text)
    world.all_reduce(number)
    world.all_reduce(b"", bytearray())
    assert (text, number.value) == (b"a0a1", 3)


@in_world(2)
def test_read_only_memory_is_only_read(world, tmp_path):
    content = np.arange(1 << 18, dtype="i").tobytes()
    path = tmp_path / str(world.rank)
    path.write_bytes(content)
    with path.open("rb") as file:
        mapped = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    frozen = np.frombuffer(mapped, "B")
    for data in (mapped, frozen, Exporter(frozen)):
        copy = bytearray(len(content))
        world.broadcast(copy if world.rank else data)
        assert world.rank == 0 or copy == content
        with fails("invalid_argument", "`data` is read-only"):
            world.all_reduce(data)
        with fails("invalid_argument", "`data` is read-only"):
            world.broadcast(data, 1 - world.rank)


@in_world(2)
def test_repeated_elements_are_only_read(world):
    out = np.zeros((2, 3))
    world.all_reduce(np.broadcast_to(np.arange(3.0) + world.rank, (2, 3)), out)
    assert_array_equal(out, [[1, 3, 5]] * 2)
    windows = np.lib.stride_tricks.sliding_window_view(np.zeros(4), 3, writeable=True)
    for shared in (windows, torch.zeros(3, dtype=torch.float64).expand(2, 3)):
        with fails("invalid_argument", "`out` .* share memory"):
            world.all_reduce(out, shared)


@in_world(2)
def test_tensors_go_through_dlpack(world):
    names = (
        "bool int8 int16 int32 int64 uint8 float16 bfloat16 float32 float64 complex64 complex128"
    )
    for dtype in (getattr(torch, name) for name in names.split()):
        inputs = [((torch.arange(24) * 5 + rank) % 7).to(dtype).view(4, 6) for rank in range(2)]
        for select in (lambda x: x, lambda x: x.T, lambda x: x[1:, ::2], lambda x: x[2, 3]):
            data, expected = inputs[world.rank].clone(), inputs[world.rank].clone()
            select(expected).copy_(select(inputs[0] + inputs[1]))
            world.all_reduce(select(data))
            assert torch.equal(data, expected)
    world.all_reduce(torch.empty(0, 3))
    mixed = (torch.arange(3.0), np.arange(3, dtype="f") * 10)[world.rank]
    world.async_.all_reduce(mixed).wait()
    assert mixed.tolist() == [0, 11, 22]


@in_world(2)
def test_an_export_is_released_in_either_version_of_dlpack(world):
    for kind in (Exporter, OldExporter):
        data = np.arange(4.0) + world.rank
        references = sys.getrefcount(data)
        world.all_reduce(kind(data[::-2]))
        assert_array_equal(data, [world.rank, 3, world.rank + 2, 7])
        assert sys.getrefcount(data) == references


@in_world(1)
def test_memory_that_cannot_be_used_is_refused(world):
    data = np.zeros(2)
    for message, refused in (
        ("Python objects", np.array([1, None])),
        ("Python objects", (ctypes.py_object * 1)(1)),
        ("view of it as uint8", np.zeros(2, "i,f")),
        ("view of it as uint8", np.array(["a"])),
        ("view of it as uint8", np.zeros(2, np.longdouble)),
        ("view of it as uint8", torch.zeros(2, dtype=torch.float8_e5m2)),
        ("memory of a device", Exporter(data, [(Exporter.DEVICE, 2)])),
        ("DLPack 2", Exporter(data, [(Exporter.MAJOR, 2)])),
        ("resolve_neg", torch.ones(1, dtype=torch.complex64).conj().imag),
    ):
        with fails("unsupported", message):
            world.all_reduce(refused)
    closed = memoryview(bytearray(2))
    closed.release()
    for message, refused in (
        ("does not give its memory", np.zeros(2, "M8[s]")),
        ("does not give its memory: .*released", closed),
        ("does not give its memory: .*detach", torch.zeros(2, requires_grad=True)),
        ("does not give its memory: .*conj", torch.ones(2, dtype=torch.complex64).conj()),
        ("does not give its memory", torch.zeros(2, device="meta")),
        ("memory", Wrapper(0)),
        ("memory", Wrapper(1 << 20)),
        ("read-only", Exporter(data, [(Exporter.FLAGS, 2)])),
    ):
        with fails("invalid_argument", message):
            world.all_reduce(refused)


@in_world(1)
def test_a_call_keeps_no_reference(world):
    for data in (np.zeros(4), np.zeros(8)[::2], bytearray(4), torch.zeros(4)):
        references = sys.getrefcount(data)
        world.all_reduce(data)
        handle = world.async_.all_reduce(data)
        handle.wait()
        with pytest.raises(TypeError):
            world.all_reduce(data, [])
        with pytest.raises(TypeError):
            world.async_.all_reduce(data, [])
        assert sys.getrefcount(data) == references
