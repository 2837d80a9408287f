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
    """A block in which, once `agree` is called, every rank draws from the first rank's generators.
    A rank whose own differed gets them back at the end."""

    def __init__(self, mesh: Mesh, device: torch.device) -> None:
        self.mesh, self.agreed, self.differed, self.drew = mesh, False, False, False
        self._generators, self._borrowed = _generators(device), False
        self._own = self._start = self._states()

    def _states(self) -> list[Tensor]:
        return [each.get_state() for each in self._generators]

    def _set_states(self, states: list[Tensor]) -> None:
        for generator, state in zip(self._generators, states, strict=True):
            generator.set_state(state)

    def has_drawn(self) -> bool:
        return not all(map(torch.equal, self._start, self._states()))

    def compare(self) -> None:
        """Finds whose generators differed from the first rank's at the start, by one collective."""
        data = b"".join(ctypes.string_at(each.data_ptr(), each.nbytes) for each in self._own)
        found = agreement.gather_numbers(self.mesh, [own := agreement.digest(data)], _PURPOSE)
        self.differed, self._borrowed = any(x != found[0] for x in found), [own] != found[0]

    def agree(self) -> None:
        if self.agreed:
            return
        self.compare()
        self.agreed = True
        if self.differed and self.has_drawn():
            raise LayoutError(
                "the model drew random numbers where Shoal expected none, and the ranks were "
                "seeded differently, so their results differ. Call torch.manual_seed with one "
                "seed on all ranks, or repeat the call, since Shoal now expects the draw"
            )
        if self.differed:
            self._start = [agreement.from_first_rank(self.mesh, x, _PURPOSE) for x in self._own]
            self._set_states(self._start)

    def __enter__(self) -> "SharedRng":
        self._token = _current.set(self)
        return self

    def __exit__(self, failure: object, *details: object) -> None:
        _current.reset(self._token)
        self.drew = self.has_drawn()
        try:
            if self.drew and not failure:
                self.agree()
        finally:
            if self._borrowed:
                self._set_states(self._own)


_current: ContextVar[SharedRng | None] = ContextVar("shoal.shared_rng", default=None)


def enclosing_rng(mesh: Mesh) -> SharedRng | None:
    found = _current.get()
    return found if found and (found.mesh is mesh or found.mesh == mesh) else None


@contextlib.contextmanager
def synchronized_rng(device: torch.device, *specs: Spec) -> Iterator[None]:
    """In this block two ranks draw the same random numbers if and only if they hold the same shards
    of all these tensors, however they were seeded. Replicas get those of a single process."""
    spec, axes = specs[0], sorted({axis for each in specs for axis in each.sharded_axes})
    if shared := enclosing_rng(spec.mesh):
        shared.agree()
    else:
        collectives.ensure_groups(spec, device)
    if not axes:
        with contextlib.nullcontext(shared) if shared else SharedRng(spec.mesh, device) as shared:
            shared.agree()
            yield
        return
    # A dry run leaves the program's generator alone.
    seed = 0 if device.type == "meta" else int(torch.randint(1 << 62, (), device="cpu"))
    if not shared:
        seed = agreement.gather_numbers(spec.mesh, [seed], _PURPOSE)[0][0]
    state = (generator := _generators(device)[-1]).get_state()
    generator.manual_seed(seed + spec.group(axes).index(spec.rank))
    try:
        yield
    finally:
        generator.set_state(state)
