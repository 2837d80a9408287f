"""Random numbers that are equal on replicas and differ between shards.

However the ranks were seeded, the numbers follow from the generators of the mesh's first rank.
"""

import contextlib
import ctypes
from collections.abc import Iterator
from contextvars import ContextVar

import torch
from torch import Tensor

from shoal._layouts import LayoutError, Mesh
from shoal._tensor import agreement, collectives
from shoal._tensor.spec import Spec

_PURPOSE = "random"


def _generators(device: torch.device) -> list[torch.Generator]:
    """The default generators of the CPU and, last, of the device."""
    if device.type in ("cpu", "meta"):
        return [torch.default_generator]
    theirs = getattr(torch.get_device_module(device), "default_generators", None)
    return [torch.default_generator, *([theirs[device.index]] if theirs else [])]


class SharedRng:
    """A block in which, if it starts with `agree`, every rank draws from the first rank's
    generators. A rank whose own differed gets them back at the end.

    Without `agree` the block sends nothing, unless it draws plain numbers. It then checks at its
    end that the generators had been equal.
    """

    def __init__(self, mesh: Mesh, device: torch.device) -> None:
        self.mesh, self.agreed, self.drew = mesh, False, False
        self._generators, self._borrowed, self._drew_plain = _generators(device), False, False
        self._own = self._seen = self._states()

    def _states(self) -> list[Tensor]:
        return [each.get_state() for each in self._generators]

    def _set_states(self, states: list[Tensor]) -> None:
        for generator, state in zip(self._generators, states, strict=True):
            generator.set_state(state)

    def _note_draws(self) -> None:
        self._drew_plain |= not all(map(torch.equal, self._seen, self._states()))
        self.drew |= self._drew_plain

    def differing_ranks(self) -> list[int]:
        """Those whose generators began unlike the first rank's. It takes one collective."""
        data = b"".join(ctypes.string_at(each.data_ptr(), each.nbytes) for each in self._own)
        found = agreement.gather_numbers(self.mesh, [agreement.digest(data)], _PURPOSE)
        return [rank for rank, x in zip(self.mesh.ranks, found, strict=True) if x != found[0]]

    def agree(self) -> None:
        self.agreed = True
        if ranks := self.differing_ranks():
            self._borrowed = collectives.own_rank(self.mesh) in ranks
            self._seen = [agreement.from_first_rank(self.mesh, x, _PURPOSE) for x in self._own]
            self._set_states(self._seen)

    @contextlib.contextmanager
    def synchronized_call(self) -> Iterator[None]:
        """The draws in this inner block are right whatever the generators' states."""
        self._note_draws()
        yield
        self._seen, self.drew = self._states(), True

    def __enter__(self) -> "SharedRng":
        self._token = _current.set(self)
        return self

    def __exit__(self, failure: object, *details: object) -> None:
        _current.reset(self._token)
        self._note_draws()
        if self._borrowed:
            self._set_states(self._own)
        if self._drew_plain and not (self.agreed or failure) and self.differing_ranks():
            raise LayoutError(
                "the model drew random numbers where Shoal expected none, and the ranks were "
                "seeded differently, so their results differ. Call torch.manual_seed with one "
                "seed on all ranks, or repeat the call, since Shoal now expects the draw"
            )


_current: ContextVar[SharedRng | None] = ContextVar("shoal.shared_rng", default=None)


def enclosing_rng(mesh: Mesh) -> SharedRng | None:
    found = _current.get()
    return found if found and (found.mesh is mesh or found.mesh == mesh) else None


@contextlib.contextmanager
def synchronized_rng(device: torch.device, *specs: Spec) -> Iterator[None]:
    """In this block two ranks draw the same random numbers if and only if they hold the same shards
    of all these tensors, however they were seeded. Replicas get those of a single process."""
    spec, axes = specs[0], sorted({axis for each in specs for axis in each.sharded_axes})
    shared = enclosing_rng(spec.mesh)
    with contextlib.ExitStack() as stack:
        if not (agreed := shared and shared.agreed):
            collectives.ensure_groups(spec, device)
            if shared:
                stack.enter_context(shared.synchronized_call())
        if axes:
            # A dry run leaves the program's generator alone.
            seed = 0 if device.type == "meta" else int(torch.randint(1 << 62, (), device="cpu"))
            if not agreed:
                seed = agreement.gather_numbers(spec.mesh, [seed], _PURPOSE)[0][0]
            generator = _generators(device)[-1]
            stack.callback(generator.set_state, generator.get_state())
            generator.manual_seed(seed + spec.group(axes).index(spec.rank))
        elif not agreed:
            stack.enter_context(SharedRng(spec.mesh, device)).agree()
        yield
