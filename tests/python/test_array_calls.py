"""The calls of `shoal.init()`'s communicator give what NumPy computes, blocking or not."""

import ast
import inspect
import pickle
from pathlib import Path

import numpy as np
import pytest
import shoal
from array_jobs import fails, in_world
from numpy.testing import assert_array_equal
from shoal._core import AsyncCalls

TYPES = [np.dtype(letter) for letter in "?bBhHiIlLqQefdFD"]
# Each makes an array of the same values, which lie differently in memory.
LAYOUTS = {
    "plain": np.copy,
    "strided": lambda values: np.repeat(values, 3)[::3],
    "reversed": lambda values: values[::-1].copy()[::-1],
    "fortran": lambda values: np.asfortranarray(values.reshape(2, -1)).copy("F"),
    "sliced": lambda values: np.tile(values.reshape(2, -1, 2), (2, 1, 2))[2:, :, :2],
    "swapped": lambda values: values.astype(values.dtype.newbyteorder()),
    "unaligned": lambda values: np.frombuffer(
        bytearray(b"x" + values.tobytes()), values.dtype, offset=1
    ),
}


def values(rank, count, dtype="f"):
    numbers = (np.arange(count) * 5 + 3 * rank) % 23
    if np.dtype(dtype).kind == "c":
        return (numbers + 1j * (numbers[::-1] + rank)).astype(dtype)
    return (numbers % 3 if np.dtype(dtype).kind == "b" else numbers).astype(dtype)


class Waited:
    """A communicator's asynchronous calls, each followed by its wait."""

    def __init__(self, world):
        self._calls = world.async_

    def __getattr__(self, name):
        return lambda *given, **named: getattr(self._calls, name)(*given, **named).wait()


def check_collectives(world, calls, dtype, lay_out, count=4):
    rank, size, root = world.rank, world.size, world.size - 1
    wholes = np.stack([values(each, count * size, dtype) for each in range(size)])
    parts, total = wholes.reshape(size, size, count), wholes.sum(0, dtype=dtype)
    own, blank = wholes[rank], np.ones(count * size, dtype)

    def check(call, given, start, expected):
        data, out = lay_out(given), lay_out(start)
        call(data, out)
        assert_array_equal(out.ravel(), expected.ravel())
        assert_array_equal(data.ravel(), given)

    def on_root(result, otherwise):
        return result if rank == root else otherwise

    check(calls.all_reduce, own, blank, total)
    check(lambda _, out: calls.all_reduce(out), own, own, total)
    check(lambda data, out: calls.reduce(data, out, root), own, blank, on_root(total, blank))
    check(lambda _, out: calls.reduce(out, root=root), own, own, on_root(total, own))
    check(lambda _, out: calls.broadcast(out, root), own, own, wholes[root])
    check(calls.all_gather, own[:count], blank, parts[:, 0])
    check(calls.reduce_scatter, own, blank[:count], total.reshape(size, count)[rank])
    check(calls.all_to_all, own, blank, parts[:, rank])
    check(lambda _, out: calls.all_to_all(out), own, own, parts[:, rank])
    check(
        lambda part, whole: calls.gather(part, on_root(whole, None), root),
        *(own[:count], blank, on_root(parts[:, 0], blank)),
    )
    check(
        lambda whole, part: calls.scatter(on_root(whole, None), part, root),
        *(own, blank[:count], parts[root, rank]),
    )
    calls.barrier()


@in_world(1, 3)
def test_collectives_take_every_type(world):
    for dtype in TYPES:
        check_collectives(world, world, dtype, np.copy)
    check_collectives(world, Waited(world), "f", np.copy)
    check_collectives(world, world, "f", np.copy, count=0)


@in_world(2)
def test_ranks_may_lay_their_arrays_out_differently(world):
    for lay_out in LAYOUTS.values():
        for dtype in "BefdFD":
            check_collectives(world, world, dtype, lay_out if world.rank else np.copy)
        check_collectives(world, Waited(world), "i", lay_out)
    check_collectives(world, world, "f", LAYOUTS["sliced"], count=100_000)


@in_world(3)
def test_every_operator_reduces(world):
    inputs = np.stack([values(rank, 9, "i") + 1 for rank in range(3)])
    references = {
        "sum": inputs.sum(0),
        "prod": inputs.prod(0),
        "min": inputs.min(0),
        "max": inputs.max(0),
        "avg": inputs.sum(0) // 3,
        "bit_and": np.bitwise_and.reduce(inputs),
        "bit_or": np.bitwise_or.reduce(inputs),
        "bit_xor": np.bitwise_xor.reduce(inputs),
    }
    for op, expected in references.items():
        out, part = np.zeros(9, "i"), np.zeros(3, "i")
        world.all_reduce(inputs[world.rank], out, op)
        world.reduce_scatter(op=op, part=part, whole=inputs[world.rank])
        assert_array_equal(out, expected)
        assert_array_equal(part, expected.reshape(3, 3)[world.rank])
    mean = np.array((3 + 6j) * world.rank)
    world.all_reduce(mean, op="avg")
    assert mean == 3 + 6j


@pytest.mark.parametrize("dtype", "iD")
@in_world(3)
def test_uneven_parts_leave_the_gaps_alone(world, dtype):
    rank, counts, offsets = world.rank, [2, 0, 3], np.array([5, 0, 1])
    inputs = [values(each, 8, dtype) for each in range(3)]
    for calls, lay_out in ((world, np.copy), (Waited(world), LAYOUTS["strided"])):
        whole = lay_out(np.full(8, -1, dtype))
        calls.all_gather_v(lay_out(inputs[rank][: counts[rank]]), whole, counts, offsets)
        assert_array_equal(whole, [-1, *inputs[2][:3], -1, *inputs[0][:2], -1])
        calls.all_gather_v(inputs[rank][: counts[rank]], whole[:5], counts)
        assert_array_equal(whole[:5], [*inputs[0][:2], *inputs[2][:3]])

        part = lay_out(np.zeros(counts[rank], dtype))
        calls.reduce_scatter_v(lay_out(inputs[rank]), counts, part, offsets=offsets)
        assert_array_equal(part, sum(inputs)[offsets[rank] :][: counts[rank]])

        # Each rank sends `to` elements to rank `to`, which stores them in reverse rank order.
        out = lay_out(np.full(7, -1, dtype))
        backward = [2 * rank, rank, 0]
        calls.all_to_all_v(inputs[rank], range(3), out, [rank] * 3, [0, 6, 2], backward)
        sent = [each[[0, 6, 2][rank] :][:rank] for each in reversed(inputs)]
        assert_array_equal(out, [*np.concatenate(sent), *[-1] * (7 - 3 * rank)])


@in_world(2)
def test_a_part_may_lie_in_its_whole_but_nothing_else_may_overlap(world):
    expected = np.stack([values(rank, 4) for rank in range(2)])
    for whole in (np.zeros((2, 4), "f"), np.zeros((4, 2), "f").T):
        whole[world.rank] = expected[world.rank]
        world.all_gather(whole[world.rank], whole)
        assert_array_equal(whole, expected)
    data = values(world.rank, 4)
    with fails("invalid_argument", "overlap"):
        world.all_reduce(data[:3], data[1:])
    # One of them is copied, so that the overlap does no harm.
    world.all_reduce(data, data[::-1])
    assert_array_equal(data, expected.sum(0)[::-1])


@in_world(3)
def test_messages_match_by_source_and_tag(world):
    if world.rank != 0:
        world.send(values(world.rank, 4), 0, tag=1)
        world.send(values(world.rank + 10, 4), to=0, tag=2)
        world.send(values(world.rank, 100_000), 0)
        return world.barrier()
    grid = np.zeros((4, 3), "f")
    assert world.recv(grid[:, 0], 2, tag=2) == 2
    assert_array_equal(grid, np.stack([values(12, 4), np.zeros(4), np.zeros(4)], 1))
    handles = [world.async_.recv(grid[:, column], tag=1) for column in (1, 2)]
    for column, handle in enumerate(handles, 1):
        assert handle.wait() and handle.test()
        assert_array_equal(grid[:, column], values(handle.source, 4))
    assert {handle.source for handle in handles} == {1, 2}
    large = np.zeros(100_000, "f")
    for _ in range(2):
        sender = world.recv(large)
        assert_array_equal(large, values(sender, 100_000))
    world.barrier()


@in_world(4)
def test_groups_have_their_own_ranks(world):
    def members(group):
        found = np.zeros(group.size, "l")
        group.all_gather(np.int64(world.rank), found)
        assert tuple(found) == group.world_ranks and found[group.rank] == world.rank
        return list(found)

    if world.rank in (0, 3):
        pair = world.subgroup(np.array([3, 0]), name="ends", algorithm="ring", reproducible=True)
        assert (members(pair), pair.name) == ([3, 0], "ends")
    assert members(world.split(world.rank % 2, key=-world.rank)) == [[2, 0], [3, 1]][world.rank % 2]
    most = world.split(None if world.rank == 1 else 7)
    assert most is None if world.rank == 1 else members(most) == [0, 2, 3]
    if world.rank != 2:
        rest = world.shrink([2], name="rest")
        assert (members(rest), rest.name) == ([0, 1, 3], "rest")
    world.barrier()


@in_world(2)
def test_a_bad_argument_is_named_and_sends_nothing(world):
    data, pairs = np.ones(4, "f"), np.ones(3, "F")
    type_errors = {
        "missing required argument 'whole'": lambda: world.all_gather(data),
        "at most 4 arguments": lambda: world.all_reduce(data, data, "sum", None, 0),
        "`quantization` must be a string": lambda: world.all_reduce(data, quantization=8),
        "at most 6 arguments": lambda: world.all_to_all_v(*[data] * 7),
        "unexpected keyword argument 'root'": lambda: world.async_.all_reduce(data, root=0),
        "multiple values for argument 'data'": lambda: world.all_reduce(data, data=data),
        "`out` must be an array .*, not str": lambda: world.all_reduce(data, "max"),
        "`data` must be an array .*, not list": lambda: world.broadcast([1.0]),
        "`whole` must be an array .*, not NoneType": lambda: world.gather(data, None, world.rank),
        "`op` must be a string": lambda: world.all_reduce(data, op=max),
        "`root` must be an integer, not float": lambda: world.broadcast(data, 0.0),
        "`counts` must be a sequence": lambda: world.all_gather_v(data, data, None),
        "`ranks` must be a sequence": lambda: world.subgroup({0, 1}),
        "`timeout` must be a number": lambda: shoal.init(timeout="5"),
        "cannot create": shoal.Communicator,
        "cannot pickle": lambda: pickle.dumps(world),
    }
    for message, call in type_errors.items():
        with pytest.raises(TypeError, match=message):
            call()
    invalid = {
        "bit_xor": lambda: world.all_reduce(data, op="mean"),
        "root is rank 2": lambda: world.broadcast(data, 2),
        "`tag` does not fit": lambda: world.send(data, 0, 1 << 70),
        "`source` is negative": lambda: world.recv(data, -1),
        "is float32, but `out` is complex64": lambda: world.all_reduce(data, pairs[:2]),
        "3 elements, which do not divide": lambda: world.all_to_all(pairs),
        "`counts` is negative for rank 1": lambda: world.all_gather_v(data, data, [4, -1]),
        "`offsets` needs an entry": lambda: world.all_gather_v(data[:0], data, [0, 0], []),
        "needs 4 for each of 2 ranks": lambda: world.async_.all_gather(data, data.copy()),
        "NaN": lambda: world.set_timeout(float("nan")),
        "`excluded` must come with": lambda: world.shrink(name="rest"),
        "nhr": lambda: world.subgroup([0, 1], algorithm="fastest"),
    }
    for message, call in invalid.items():
        with fails("invalid_argument", message):
            call()
    for op in ("prod", "min", "max"):
        with fails("unsupported", "complex64 has only sum and avg"):
            world.all_reduce(pairs, op=op)
    world.all_reduce(data)
    assert_array_equal(data, 2)


def test_the_stubs_have_the_real_signatures():
    stubs = ast.parse((Path(shoal.__file__).parent / "_core.pyi").read_text())
    (calls,) = (each for each in stubs.body if getattr(each, "name", "") == "_Calls")
    real = {name for name in vars(AsyncCalls) if not name.startswith("_")}
    assert {each.name for each in calls.body} == real
    for stub in calls.body:
        parameters = inspect.signature(getattr(shoal.Communicator, stub.name)).parameters.values()
        assert [each.arg for each in stub.args.args] == [each.name for each in parameters]
        defaults = [each.default for each in parameters if each.default is not each.empty]
        assert [each.value for each in stub.args.defaults] == defaults
