"""torch's optimizers, as a spec names them."""

from __future__ import annotations

import functools
from typing import Any, Callable, Iterable

import torch

import truestep
from truestep import RunSpec, Unsupported
from truestep_torch.abilities import is_refusal


def builders(spec: RunSpec) -> dict[str, Callable[..., torch.optim.Optimizer]]:
    kernel: dict[str, Any] = {spec.variant("update"): True} if spec.variant("update") else {}
    sgd = functools.partial(torch.optim.SGD, lr=spec.rate, **kernel)
    spelt_out: dict[str, Callable[..., torch.optim.Optimizer]] = {
        "sgd": sgd,
        "momentum": functools.partial(sgd, momentum=spec.momentum),
        "adamw": functools.partial(torch.optim.AdamW, betas=spec.betas, eps=spec.eps, **kernel),
        "adafactor": lambda groups: _in_torch("Adafactor")(groups),
        "muon": functools.partial(MuonAndAdamW, spec=spec),
        "given": functools.partial(truestep.given_optimizer, spec),
    }
    if spec.variant("settings") != "default":
        return spelt_out
    bare: dict[str, Callable[..., Any]] = {
        "adamw": functools.partial(torch.optim.AdamW, **kernel),
        "adafactor": spelt_out["adafactor"],
    }
    return {**spelt_out, **{name: _on_bare_weights(build) for name, build in bare.items()}}


def _on_bare_weights(build: Callable[..., Any]) -> Callable[..., torch.optim.Optimizer]:
    """Groups would bring their own rate and decay."""
    return lambda groups: build([weight for group in groups for weight in group["params"]])


def require_kernel(spec: RunSpec, build: Callable[..., Any], like: torch.Tensor) -> None:
    """torch says only at the first step that it has no such kernel for a device, or for shards."""
    if kernel := spec.variant("update"):
        weight = torch.ones_like(like, requires_grad=True)
        weight.grad = torch.ones_like(weight)
        try:
            build([{"params": [weight]}]).step()
        except (RuntimeError, TypeError) as error:
            if not is_refusal(error):
                raise
            why = str(error).partition("\n")[0]
            raise Unsupported(f"there is no {kernel} {spec.optimizer} here: {why}") from None


def _in_torch(name: str) -> Any:
    if not hasattr(torch.optim, name):
        raise Unsupported(f"torch {torch.__version__} has no {name}")
    return getattr(torch.optim, name)


class MuonAndAdamW(torch.optim.Optimizer):
    """torch's Muon takes only matrices. This holds the groups and the state of both."""

    def __init__(self, groups: Iterable[dict[str, Any]], spec: RunSpec) -> None:
        super().__init__(groups, {})
        self._muon: Callable[..., Any] = functools.partial(
            _in_torch("Muon"), momentum=spec.momentum
        )
        if spec.variant("settings") == "default":
            self._muon = lambda weights, **_: _in_torch("Muon")(weights)
        self._adamw = functools.partial(torch.optim.AdamW, betas=spec.betas, eps=spec.eps)

    def step(self, closure: None = None) -> None:  # type: ignore[override]
        for group in self.param_groups:
            for build, is_matrix in ((self._muon, True), (self._adamw, False)):
                if weights := [w for w in group["params"] if (w.ndim == 2) == is_matrix]:
                    inner = build(weights, lr=group["lr"], weight_decay=group["weight_decay"])
                    inner.state = self.state
                    inner.step()
