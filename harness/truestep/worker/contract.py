"""Holding a trainer to what its plugin claims. Each message says what to change."""

from __future__ import annotations

import difflib
from typing import Any, Iterable, Mapping

from torch import Tensor

from truestep.errors import SetupError
from truestep.features import TRAINER_METHODS
from truestep.numerics import Numerics
from truestep.trainer import Trainer


def check_class(reference: str, trainer: Any, features: Iterable[str]) -> None:
    if not (isinstance(trainer, type) and issubclass(trainer, Trainer)):
        raise SetupError(f"{reference} must be a subclass of truestep.Trainer")
    own = [name for name in dir(trainer) if not hasattr(Trainer, name)]

    def lacks(method: str) -> str:
        close = difflib.get_close_matches(method, own, n=1, cutoff=0.8)
        return f"{reference} has no {method}()" + (f" (is {close[0]}() meant?)" if close else "")

    for method in sorted(trainer.__abstractmethods__):
        raise SetupError(f"{lacks(method)}; every trainer must define it")
    if trainer.step is Trainer.step and trainer.run is Trainer.run:
        raise SetupError(f"{lacks('step')}; define it, or run() if the stack owns its loop")
    for feature in features:
        name = TRAINER_METHODS.get(feature)
        if name and getattr(trainer, name) is getattr(Trainer, name):
            raise SetupError(
                f"{lacks(name)}, but its plugin claims {feature!r}; "
                "define the method or drop the claim"
            )


def check_built(trainer: Trainer) -> None:
    if not hasattr(trainer, "context"):
        raise SetupError(
            f"{type(trainer).__name__}.__init__ must call super().__init__(model, spec, context)"
        )
    returned("Trainer.numerics", trainer.numerics, Numerics, "a truestep.Numerics")
    precision, compute = trainer.spec.precision, trainer.numerics.compute
    if precision != "fp32" and compute != precision:
        raise SetupError(
            f"the plugin claims {precision!r}, but its trainer declares that it computes in "
            f"{compute}; use spec.precision and set self.numerics = Numerics(compute="
            "spec.precision, ...), or drop the claim"
        )


def returned(source: str, value: Any, kind: type, wanted: str) -> None:
    if not isinstance(value, kind):
        raise SetupError(f"{source} gave {type(value).__name__}; it must give {wanted}")


def tensors(source: str, value: Any) -> Mapping[str, Tensor]:
    returned(f"Trainer.{source}", value, Mapping, "a dict of tensors by name")
    for name, tensor in value.items():
        if not isinstance(tensor, Tensor):
            raise SetupError(
                f"Trainer.{source} gave {type(tensor).__name__} for {name}; "
                "give a torch tensor, or leave the name out"
            )
    checked: Mapping[str, Tensor] = value
    return checked


def number(source: str, value: Any) -> float:
    try:
        return float(value)
    except (TypeError, ValueError, RuntimeError):
        raise SetupError(
            f"{source} gave {type(value).__name__}; it must give one number, as a float"
        ) from None
