"""Drawing from one random operator. Repeat scripts hold this text, so it imports only torch."""

from __future__ import annotations

import contextlib
from dataclasses import dataclass
from typing import Any, Callable

import torch
from torch import Tensor

COLUMNS, SEEDED_ROWS = 255, 4
TINY_CALLS, TINY_COLUMNS = 128, 3
"""The layout `tiny` is many calls, since a counter that moves by whole blocks may stay put."""
_HEAD = 64
_LACKING = (RuntimeError, TypeError, AttributeError)


@dataclass(frozen=True)
class Drawing:
    """One call of a random operator, and what it must give."""

    operator: str
    call: str
    """An expression in the names of `_Inputs`. Several results must all be the same draw."""
    law: str
    """An expression for the law. With several laws, the elements take turns."""
    dtype: str
    layout: str
    rows: int


class _Inputs:
    def __init__(self, drawing: Drawing, device: torch.device, rows: int) -> None:
        self.size = (1, TINY_COLUMNS) if drawing.layout == "tiny" else (rows, COLUMNS)
        self.count = self.size[0] * self.size[1]
        self.dtype, self.device = getattr(torch, drawing.dtype), device
        self.like = {"dtype": self.dtype, "device": device}
        self._layout = drawing.layout

    def given(self, *values: float) -> Tensor:
        """A tensor whose elements take turns among `values`."""
        row = torch.tensor(values, dtype=self.dtype).repeat(self.size[1] // len(values))
        whole = row.repeat(self.size[0], 1)
        if self._layout == "transposed":
            return whole.t().contiguous().to(self.device).t()
        if self._layout == "sliced":
            return whole.repeat_interleave(2, 1).to(self.device)[:, 1::2]
        return whole.to(self.device)

    def blank(self) -> Tensor:
        """A tensor to fill, in which an element that is left out shows."""
        return self.given(torch.nan if self.dtype.is_floating_point else -100)

    def rows_of(self, *rows: list[float], count: int) -> Tensor:
        return torch.tensor(rows, dtype=self.dtype).repeat(count // len(rows), 1).to(self.device)

    def attention(self, rate: float) -> tuple[Tensor, Tensor]:
        """What dropout leaves of equal weights, as the forward and the backward pass see it."""

        def weights(rate: float) -> tuple[Tensor, Tensor]:
            shape = (2, max(1, self.count // (2 * _HEAD**2)), _HEAD, _HEAD)
            zeros = torch.zeros(shape, dtype=self.dtype).to(self.device)
            eye = torch.eye(_HEAD).to(self.dtype).expand(shape).contiguous().to(self.device)
            with torch.enable_grad():
                values = eye.clone().requires_grad_()
                attend = torch.nn.functional.scaled_dot_product_attention
                result = attend(zeros, zeros, values, dropout_p=rate)
                (gradient,) = torch.autograd.grad(result, values, eye)
            return result.detach().cpu() * _HEAD, gradient.cpu().mT * _HEAD

        if not all((own.float() - 1).abs().median() < 0.1 < own.min() for own in weights(1e-12)):
            raise ArithmeticError("it is wrong even where it drops nothing")
        return weights(rate)


def caller(drawing: Drawing, device: torch.device, rows: int) -> Callable[..., Tensor]:
    """A function that makes the call, and gives each of its results as a row on the CPU."""
    inputs, code = _Inputs(drawing, device, rows), compile(drawing.call, drawing.operator, "eval")
    names = {name: getattr(inputs, name) for name in dir(inputs) if not name.startswith("_")}

    def once(generator: Any) -> Tensor:
        made = eval(code, {**names, "torch": torch, "F": torch.nn.functional, "g": generator})
        results = [own.cpu().flatten() for own in (made if isinstance(made, tuple) else [made])]
        return torch.stack([own.to(results[0].dtype) for own in results])

    turns = range(TINY_CALLS if drawing.layout == "tiny" else 1)
    return lambda **generator: torch.cat([once(generator) for _ in turns], 1)


def controls(device: torch.device) -> dict[str, Callable[..., Any]]:
    """The ways to steer this device's random numbers that torch offers."""
    module: Any = torch if device.type == "cpu" else getattr(torch, device.type, None)
    found: dict[str, Callable[..., Any]] = {}

    def seed(number: int) -> None:
        torch.default_generator.manual_seed(number)  # a device may take its numbers from the CPU
        if module is not torch:
            (getattr(module, "manual_seed_all", None) or module.manual_seed)(number)

    def mark() -> Callable[[], object]:
        own, hosts = module.get_rng_state(), torch.get_rng_state()

        def restore() -> None:
            module.set_rng_state(own)
            torch.set_rng_state(hosts)

        return restore

    def generator(number: int) -> torch.Generator:
        return torch.Generator(device).manual_seed(number)

    with contextlib.suppress(*_LACKING):
        seed(0)
        found["seed"] = seed
    with contextlib.suppress(*_LACKING):
        mark()()
        found["state"] = mark
    with contextlib.suppress(*_LACKING):
        generator(0)
        found["generator"] = generator
    return found


def take_draws(
    drawing: Drawing, device: torch.device, seed: int, steer: dict[str, Callable[..., Any]]
) -> dict[str, Tensor]:
    """Two calls in a row, and pairs of smaller ones under each of the controls in `steer`."""
    reseed: Callable[[int], object] = steer.get("seed", torch.manual_seed)
    reseed(seed)
    call = caller(drawing, device, drawing.rows)
    draws = {"first": call(), "next": call()}
    if drawing.layout != "contiguous":
        return draws
    call = caller(drawing, device, SEEDED_ROWS)
    if "seed" in steer:
        for name, number in ("seed", seed), ("seed again", seed), ("other seed", seed + 1):
            reseed(number)
            draws[name] = call()
    if "state" in steer:
        restore = steer["state"]()
        draws["state"] = call()
        restore()
        draws["state again"] = call()
    if "generator" in steer and "**g" in drawing.call:
        with contextlib.suppress(*_LACKING):  # it may refuse one, but not ignore it
            pair = [call(generator=steer["generator"](seed)) for _ in range(2)]
            draws.update(zip(("generator", "generator again"), pair))
    return draws
