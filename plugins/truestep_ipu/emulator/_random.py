"""The device's random stream, and stochastic rounding."""

from __future__ import annotations

import hashlib

import torch

from ._types import Error


class RandomStream:
    """A seed and a position. Every draw derives from the two, so they are the whole state."""

    def __init__(self, state: list[int]) -> None:
        if not 1 <= len(state) <= 2 or not all(isinstance(number, int) for number in state):
            raise Error(f"{state!r} is not an rng_state of this device")
        self._seed = state[0]
        self._position = state[1] if len(state) == 2 else 0

    @property
    def state(self) -> list[int]:
        """What to pass to the constructor to continue from here."""
        return [self._seed, self._position]

    @property
    def current_key(self) -> str:
        """The key of the latest micro-batch."""
        return f"{self._seed}/{self._position}"

    def next_key(self) -> str:
        """Move on by one micro-batch and return its key."""
        self._position += 1
        return self.current_key


def seed_for(key: str, draw: int) -> int:
    """Derive a generator's seed. Hashing keeps the stream apart from a CPU's with the same seed."""
    digest = hashlib.sha256(f"{key}/{draw}".encode()).digest()
    return int.from_bytes(digest[:7], "little")


def round_stochastically(exact: torch.Tensor, generator: torch.Generator) -> torch.Tensor:
    """Round float32 to one of the two nearest float16 values, so that the mean is exact."""
    size = exact.abs()
    nearest = size.half()
    # Positive floats are ordered like their bit patterns, so a neighbour is one integer away.
    lower_bits = nearest.view(torch.int16) - (nearest.float() > size).to(torch.int16)
    lower = lower_bits.view(torch.float16).float()
    upper = (lower_bits + 1).view(torch.float16).float()
    goes_up = torch.rand(size.shape, generator=generator) * (upper - lower) < size - lower
    rounded = torch.where(goes_up, upper, lower).copysign(exact)
    return torch.where(nearest.float().isfinite(), rounded, exact).half()
