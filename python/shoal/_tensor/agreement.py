"""Small collectives by which all ranks of a mesh compare what they hold, or learn of a failure."""

import contextlib
import hashlib
import itertools
from collections.abc import Iterator

import torch
import torch.distributed as dist
from torch import Tensor

from shoal._layouts import LayoutError, Mesh
from shoal._tensor import collectives
from shoal._tensor.tags import tag_of


def _device() -> torch.device:
    """A device whose tensors the backend can send."""
    if not collectives.current_dry_run.get():
        kinds = [each.type for each in dist.group.WORLD._device_types]
        if kinds and "cpu" not in kinds:
            return torch.device(kinds[0])
    return torch.device("cpu")


def digest(data: bytes) -> int:
    return int.from_bytes(hashlib.sha256(data).digest()[:8], "little", signed=True)


def gather_numbers(mesh: Mesh, numbers: list[int], purpose: str) -> list[list[int]]:
    """Every rank's numbers, in the mesh's order."""
    if len(mesh.ranks) == 1:
        return [numbers]
    ranks, own = tuple(sorted(mesh.ranks)), torch.tensor(numbers, device=_device())
    rows = collectives.all_gather(own, ranks, tag_of(purpose)).view(len(ranks), -1).tolist()
    return [rows[ranks.index(rank)] for rank in mesh.ranks]


def gather_texts(mesh: Mesh, text: str, purpose: str) -> list[str]:
    data = text.encode(errors="replace")
    lengths = [length for (length,) in gather_numbers(mesh, [len(data)], purpose)]
    rows = gather_numbers(mesh, list(data.ljust(max(lengths) + 1)), purpose)
    return [bytes(row[:length]).decode() for row, length in zip(rows, lengths, strict=True)]


def from_first_rank(mesh: Mesh, tensor: Tensor, purpose: str) -> Tensor:
    """The values that the mesh's first rank has. The result may share the tensor's memory."""
    ranks, first = tuple(sorted(mesh.ranks)), mesh.ranks[0]
    if len(ranks) == 1 or not tensor.numel() or collectives.current_dry_run.get():
        return tensor
    device = _device() if tensor.is_cpu else tensor.device
    if dist.get_rank() == first:
        values = tensor.detach().resolve_conj().resolve_neg().contiguous().to(device)
    else:
        values = torch.empty(tensor.shape, dtype=tensor.dtype, device=device)
    data = values.as_strided([values.numel()], [1]).view(torch.uint8)
    collectives._tagged(tag_of(purpose), dist.broadcast, data, first, collectives.group_of(ranks))
    return values.to(tensor.device)


@contextlib.contextmanager
def on_all_ranks(mesh: Mesh, action: str) -> Iterator[list[str]]:
    """Raises on every rank if the block fails on any, or if the lines that the ranks add to the
    list differ. The block must make no collective."""
    lines: list[str] = []
    failure = None
    try:
        yield lines
    except Exception as error:
        failure = error
    text = "\n".join(lines)
    try:
        found = gather_numbers(mesh, [failure is not None, digest(text.encode())], action)
    except dist.DistError as error:
        raise type(error)(
            f"all ranks of {mesh!r} must call {action} together. {error}"
        ) from failure
    if any(failed for failed, _ in found):
        own = f"{type(failure).__name__}: {failure}" if failure else ""
        texts = gather_texts(mesh, own, action)
        if failure:
            raise failure
        rank, cause = next(each for each in zip(mesh.ranks, texts, strict=True) if each[1])
        raise LayoutError(f"{action} failed on rank {rank}, with {cause}")
    if (other := next((i for i, each in enumerate(found) if each != found[0]), None)) is not None:
        texts = gather_texts(mesh, text, action)
        sides = texts[0].splitlines(), texts[other].splitlines()
        pairs = itertools.zip_longest(*sides, fillvalue="nothing more")
        ours, theirs = next(pair for pair in pairs if pair[0] != pair[1])
        raise LayoutError(
            f"{action} needs the same model and arguments on all ranks, but rank {mesh.ranks[0]} "
            f"has {ours}, where rank {mesh.ranks[other]} has {theirs}"
        )
