"""Each device's default generator. Its state is 16 bytes: the seed, and then the offset."""

from collections.abc import Iterable

import torch
from torch import Tensor

from torch_npu._device import index_of, native

__all__ = [
    "get_rng_state",
    "get_rng_state_all",
    "initial_seed",
    "manual_seed",
    "manual_seed_all",
    "seed",
    "seed_all",
    "set_rng_state",
    "set_rng_state_all",
]


def _generator(device: torch.device | str | int | None = None) -> torch.Generator:
    return native().default_generator(index_of(device))


def _generators() -> tuple[torch.Generator, ...]:
    return tuple(map(_generator, range(torch.npu.device_count())))


def get_rng_state(device: torch.device | str | int = "npu") -> Tensor:
    return _generator(device).get_state()


def get_rng_state_all() -> list[Tensor]:
    return [each.get_state() for each in _generators()]


def set_rng_state(new_state: Tensor, device: torch.device | str | int = "npu") -> None:
    _generator(device).set_state(new_state.cpu().contiguous())


def set_rng_state_all(new_states: Iterable[Tensor]) -> None:
    for index, state in enumerate(new_states):
        set_rng_state(state, index)


def manual_seed(seed: int) -> None:
    _generator().manual_seed(int(seed))


def manual_seed_all(seed: int) -> None:
    for each in _generators():
        each.manual_seed(int(seed))


def seed() -> None:
    _generator().seed()


def seed_all() -> None:
    manual_seed_all(_generator().seed())


def initial_seed() -> int:
    return int(_generator().initial_seed())
