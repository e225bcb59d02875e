"""What a step should have made of each weight and its state, and how far rounding may take that.

A trace is held to truestep's own rules, and a script to torch's class or to a trial of its own.
"""

from __future__ import annotations

import inspect
import math
from dataclasses import dataclass
from typing import Any, Iterator, Mapping, Protocol, Sequence

import torch
from torch import Tensor

from truestep.capture.script.trials import ELEMENTWISE, PLAINEST, RUNS, Trial
from truestep.engine.measure.floors import (
    FLOAT32_EPSILON,
    MARGIN,
    distance,
    forgiven_norm,
    joint_norm,
    norm,
    pieces,
    spacing,
)
from truestep.engine.oracles.model import CpuModel
from truestep.engine.views import Section, StepView, Tensors
from truestep.errors import Unsupported
from truestep.protocol.observed import BY_HAND
from truestep.toolkit import DTYPES


@dataclass(frozen=True)
class Expected:
    """A weight's right move, or a slot's right value. `floor` and `slack` are a `Gauge`'s."""

    value: Tensor
    noises: Sequence[float] = ()
    floor: float | None = None
    slack: Tensor | None = None
    mask: Tensor | None = None
    """The elements that count, if not all."""


class UpdateOracle(Protocol):
    def move(self, name: str, old: Tensor, new: Tensor) -> Expected | None:
        """None for a weight on which the oracle has nothing to say."""

    def state(self) -> Iterator[tuple[str, Expected]]:
        """The slots as `SLOT/NAME`, once every weight has had its turn."""


class ByRule:
    """Runs a spec's rule beside a trace, with a state of its own. Call `begin` at each step."""

    def __init__(self, cpu: CpuModel, has_twin: bool) -> None:
        """Without a twin, the floors are the least that there can be."""
        self.cpu, self._has_twin = cpu, has_twin
        self.exact, self.twin = cpu.optimizer(is_twin=False), cpu.optimizer(is_twin=True)
        self.generator = torch.Generator().manual_seed(0)
        self.has_clipped = False
        # On a tensor of a few elements, the one twin may happen to round almost perfectly.
        self.rounding = torch.finfo(DTYPES[cpu.numerics.optimizer]).eps / 2

    def begin(self, view: StepView) -> None:
        cpu, gradients = self.cpu, view.gradients
        self._view, self._masks = view, cpu.weight_masks(view.step.number)
        unclipped = not (cpu.shows_gradients and cpu.numerics.gradients_clipped)
        self._clip, self._twin_clip = (
            optimizer.clip_factor(gradients.values()) if unclipped else 1.0
            for optimizer in (self.exact, self.twin)
        )
        if cpu.spec.clip is not None and not self.has_clipped:
            # Gradients that are shown clipped have about the threshold's norm.
            threshold = cpu.spec.clip * (1.0 if unclipped else 0.95)
            self.has_clipped = joint_norm(gradients.values()) > threshold

    def move(self, name: str, old: Tensor, new: Tensor) -> Expected | None:
        if not self._view.step.held[name].is_trainable:
            return None
        gradient = self._view.gradients.get(name)
        right, noise = self._masked(name, self.exact.update(name, old, gradient, self._clip)), 0.0
        if self._has_twin:
            twin = self.twin.update(name, old, self._blur(gradient), self._twin_clip)
            noise = distance(self._masked(name, twin), right)
        stride = self.exact.rate(old) if self.cpu.spec.algorithm.is_adaptive else 0.0
        slack = None
        if new.element_size() < 4:
            gaps = 1.0 if self.cpu.numerics.stochastic_rounding else 0.5
            slack = spacing(torch.maximum(right.abs(), new.double().abs()), new.dtype) * gaps
        move = right - old.double()
        floor = max(
            noise,
            FLOAT32_EPSILON * _norm_with(right, stride),
            self.rounding * _norm_with(move, stride),
        )
        return Expected(move, floor=floor, slack=slack)

    def _masked(self, name: str, weight: Tensor) -> Tensor:
        return weight * self._masks[name] if name in self._masks else weight

    def state(self) -> Iterator[tuple[str, Expected]]:
        if not self._view.step.is_skipped:
            self.exact.finish_step()
            self.twin.finish_step()
        for slot, exact in self.exact.state.items():
            for name, right in exact.items() if Section(self._view.state_after, slot) else ():
                noise = distance(self.twin.state[slot][name], right) if self._has_twin else 0.0
                noises = noise, self.rounding * self.exact.bulk[slot, name]
                # Behind a mask, a stack may keep old momentum or clear it.
                yield f"{slot}/{name}", Expected(right, noises, mask=self._masks.get(name))

    def _blur(self, gradient: Tensor | None) -> Tensor | None:
        """Move the twin's gradient as far as the optimizer's may be from the one we hold.

        Adam magnifies that wherever an element is about as small as eps.
        """
        numerics = self.cpu.numerics
        if gradient is None or (self.cpu.shows_gradients and not numerics.gradients_recombined):
            return gradient
        signs = torch.randint(2, gradient.shape, generator=self.generator) * 2 - 1
        if not self.cpu.shows_gradients:
            info = torch.finfo(DTYPES[numerics.compute])
            underflow = info.tiny / self.cpu.spec.first_loss_scale
            return gradient + (gradient.abs() + underflow) * (gradient != 0) * signs * info.eps
        present = gradient != 0
        typical = norm(gradient) / math.sqrt(max(1, int(present.sum())))
        blur = present * (4 * FLOAT32_EPSILON * typical)
        if numerics.reduction != "fp32":
            # The sum is rounded once, and from three replicas on its partial sums are too.
            info, spec = torch.finfo(DTYPES[numerics.reduction]), self.cpu.spec
            sizes = gradient.abs() + info.tiny / spec.first_loss_scale
            blur = blur + present * (sizes + typical * (spec.replicas > 2)) * info.eps / 2
        return gradient + signs * blur


def _norm_with(tensor: Tensor, stride: float) -> float:
    """The norm of the elements' sizes, each with `stride` added."""
    return math.hypot(*(norm(piece.abs().add_(stride)) for piece in pieces(tensor)))


class ByClass:
    """Runs one step of an optimizer's class from the state that was observed."""

    def __init__(self, view: StepView) -> None:
        self._view, self.rule = view, view.step.rule
        self._results = {} if view.step.is_skipped else _results(view)
        self.tried = set(Section(self._results, "exact/after"))
        self.moves: dict[str, Tensor] = {}
        self.unfit: list[str] = []
        """The weights for which the class gives nothing finite, or another shape."""

    def _runs(self, key: str) -> list[Tensor]:
        return [self._results[f"{run}/{key}"].double().flatten() for run in RUNS]

    def move(self, name: str, old: Tensor, new: Tensor) -> Expected | None:
        if name not in self.tried:
            return None
        exact, *twins = self._runs(f"after/{name}")
        if not _is_fit(exact, new):
            self.unfit += [name] * bool(len(exact))
            return None
        slack = torch.maximum(spacing(old, new.dtype), spacing(exact, new.dtype))
        move = self.moves[name] = exact - old.double()
        bias = _bias_rounding(self._view.hyperparameters(name)) * norm(move)
        return Expected(
            move, [bias, *(forgiven_norm(t - exact, slack) for t in twins)], None, slack
        )

    def state(self) -> Iterator[tuple[str, Expected]]:
        view = self._view
        for key in filter(
            view.state_after.__contains__, Section(self._results, "exact/state_after")
        ):
            exact, *twins = self._runs(f"state_after/{key}")
            own = view.own(key.partition("/")[2], view.state_after[key])
            # Each device's kernel rounds to quantized state in its own way.
            if _is_fit(exact, own) and not (view.step.is_native and own.element_size() == 1):
                slack = spacing(own, own.dtype) if own.is_floating_point() else None
                # A kernel that takes a beta in float32 also takes 1 - beta from that.
                beta = _bias_rounding(view.hyperparameters(key.partition("/")[2]))
                noises = [distance(twin, exact) for twin in twins]
                noises.append(beta / MARGIN * norm(exact))
                yield key, Expected(exact.view(own.shape), noises, None, slack)


def _is_fit(exact: Tensor, actual: Tensor) -> bool:
    return 0 < len(exact) == actual.numel() and bool(torch.isfinite(exact).all())


def _bias_rounding(group: Mapping[str, Any]) -> float:
    """The relative rounding of a bias correction.

    Kernels take beta to the power in float32, and 1 - beta^t magnifies that rounding.
    """
    betas = [beta for beta in group.get("betas") or () if isinstance(beta, float) and beta < 1]
    return FLOAT32_EPSILON / 2 / (1 - max(betas, default=0.0))


def _results(view: StepView) -> Tensors:
    if not all(torch.isfinite(gradient).all() for gradient in view.gradients.values()):
        raise Unsupported("its gradients are not finite")
    if view.step.rule:
        return _by_torchs_rule(view)
    if view.step.no_trial:
        raise Unsupported(view.step.no_trial)
    return view.tried


def _fitted_rate(view: StepView) -> float:
    along = size = 0.0
    for name, gradient in view.gradients.items():
        along += float((view.before[name].double() - view.after[name].double()) @ gradient.double())
        size += norm(gradient) ** 2
    return max(0.0, along / (size or math.inf))


def _by_torchs_rule(view: StepView) -> Tensors:
    """The results of torch's rule, which moves each element alone and so can run on samples."""
    step = view.step
    if step.rule not in ELEMENTWISE:
        raise Unsupported(f"{step.rule} is no rule of torch.optim")
    kind = getattr(torch.optim, step.rule)
    weights = {name: view.own(name, view.before[name]) for name in view.before}
    state: dict[Tensor, dict[str, Tensor]] = {}
    for key, value in view.state_before.items():
        slot, _, name = key.partition("/")
        state.setdefault(weights[name], {})[slot] = view.own(name, value)
    attributes = vars(kind([torch.zeros(1, requires_grad=True)], lr=1.0))
    groups = [
        {
            **attributes["defaults"],
            **({"lr": _fitted_rate(view)} if step.kind == BY_HAND else group),
            **PLAINEST,
            "params": [own for name, own in weights.items() if step.held[name].group == place],
        }
        for place, group in enumerate(step.groups)
    ]
    attributes = {**attributes, "param_groups": groups, "state": state}
    trial = Trial(kind, inspect.unwrap(kind.step), attributes, weights)
    gradients = {n: view.own(n, own).to(weights[n].dtype) for n, own in view.gradients.items()}
    trial.evaluations.append((gradients, None))
    try:
        return trial.results()
    except (KeyError, RuntimeError, TypeError, ValueError) as error:
        raise Unsupported(f"its state is not that of torch's {step.rule} ({error!r})") from None
