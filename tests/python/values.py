"""Tensors that differ by rank and by position, and NumPy's reductions of them."""

import functools
import math

import numpy as np
import torch
import torch.distributed as dist
from torch.distributed import ReduceOp

INTEGERS = [getattr(torch, f"{sign}int{bits}") for sign in ("", "u") for bits in (8, 16, 32, 64)]
FLOATS = [torch.float16, torch.bfloat16, torch.float32, torch.float64]
COMPLEX = [torch.complex64, torch.complex128]
FLOAT8 = [torch.float8_e4m3fn, torch.float8_e5m2, torch.float8_e8m0fnu]

UFUNCS = {
    ReduceOp.SUM: np.add,
    ReduceOp.AVG: np.add,
    ReduceOp.PRODUCT: np.multiply,
    ReduceOp.MIN: np.minimum,
    ReduceOp.MAX: np.maximum,
    ReduceOp.BAND: np.bitwise_and,
    ReduceOp.BOR: np.bitwise_or,
    ReduceOp.BXOR: np.bitwise_xor,
}

# PyTorch is renaming these.
all_gather_single = getattr(dist, "all_gather_single", dist.all_gather_into_tensor)
reduce_scatter_single = getattr(dist, "reduce_scatter_single", dist.reduce_scatter_tensor)


def rank_and_size():
    return dist.get_rank(), dist.get_world_size()


def noise(seed, *shape, dtype=torch.float32):
    """Any bits for integers, and for floats small whole numbers, whose reductions are exact."""
    random = np.random.default_rng(seed)
    if dtype == torch.bool:
        return torch.tensor(random.integers(0, 2, shape)).bool()
    if dtype in COMPLEX:
        return torch.complex(*noise(seed, 2, *shape, dtype=dtype.to_real()))
    if dtype in FLOATS:
        return torch.tensor(random.integers(1, 7, shape) * random.choice([-1, 1], shape)).to(dtype)
    count = math.prod(shape)
    raw = torch.tensor(random.integers(0, 256, (count + 1) * dtype.itemsize, dtype=np.uint8))
    return raw.view(dtype)[:count].view(shape)


def operators_for(dtype):
    if dtype in COMPLEX:
        return [ReduceOp.SUM, ReduceOp.AVG]
    if dtype == torch.bool:
        return [op for op in UFUNCS if op != ReduceOp.AVG]
    return list(UFUNCS)[: 5 if dtype in FLOATS else None]


def reduced(tensors, op=ReduceOp.SUM):
    dtype = tensors[0].dtype
    if dtype in COMPLEX:
        return torch.complex(
            *(reduced([part(each) for each in tensors], op) for part in (torch.real, torch.imag))
        )
    arrays = [(each.double() if dtype in FLOATS else each).numpy() for each in tensors]
    result = functools.reduce(UFUNCS[op], arrays)
    if op == ReduceOp.AVG and dtype in FLOATS:
        result = result / len(arrays)
    elif op == ReduceOp.AVG:
        exact = sum(each.astype(object) for each in arrays) // len(arrays)
        result = np.array(exact, dtype=result.dtype)
    return torch.tensor(result).to(dtype)


def bits(tensor):
    plain = tensor.detach().cpu().resolve_conj().resolve_neg()
    if plain.itemsize == 1:
        return plain.view(torch.uint8).flatten().tolist()
    return (
        torch.empty(plain.shape, dtype=plain.dtype).copy_(plain).view(-1).view(torch.uint8).tolist()
    )


def assert_same(actual, expected, note=""):
    """Bit for bit. Takes tensors, or lists of them."""
    if isinstance(expected, list | tuple):
        for one, other in zip(actual, expected, strict=True):
            assert_same(one, other, note)
        return
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape), note
    assert bits(actual) == bits(expected), (note, actual, expected)
