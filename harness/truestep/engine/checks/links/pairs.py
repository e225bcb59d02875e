"""One step of two runs, side by side, and how far apart rounding may take their gradients."""

from __future__ import annotations

import math
from typing import Iterable, Iterator, Mapping, Sequence

import torch
from torch import Tensor

from truestep.capture.samples import sample
from truestep.engine.checks.links.record import Script, epsilon
from truestep.engine.checks.links.replays import Replayed
from truestep.engine.measure.exact import rounded_to
from truestep.engine.measure.floors import Gauge, distance, joint_norm, norm, settle, tally
from truestep.engine.views import Owned, StepView, Tensors
from truestep.errors import Unsupported
from truestep.findings import Finding, Verdict
from truestep.protocol.observed import Backward
from truestep.protocol.order import Headway

_SETTINGS = ("lr", "weight_decay", "betas", "eps", "momentum", "dampening", "nesterov", "amsgrad")
_ROUNDINGS_WITHOUT_A_TAPE = 64


class Side:
    """A run's step on all its ranks, with its tensors under the names that they are shown by."""

    def __init__(self, script: Script, place: int) -> None:
        self.script, self.views = script, script.at(place)
        self.view, self.step = self.views[0], self.views[0].step
        self.rank = script.ranks[self.view.rank]
        self.holders = {self._shown(w, n): (w, n) for w in self.views for n in w.step.held}
        self.before = self._whole((view.before, view.owned) for view in self.views)
        self.after = self._whole((view.after, view.owned) for view in self.views)
        self.gradients = self._whole((view.gradients, view.owned) for view in self.views)
        self.state = self._whole(((v.state_before, v.owned) for v in self.views), has_slots=True)
        """The optimizer's state by slot and name, as the step found it."""

    def opening(self) -> Tensors:
        ranks = self.script.ranks.values()
        return self._whole(rank.between_steps(self.step.number - 1) for rank in ranks)

    def _shown(self, view: StepView, name: str) -> str:
        """Stages of a pipeline may give their own weights the same names."""
        stages = self.script.ranks[view.rank].stages
        holder = next((w for w in self.views if name in w.step.held), view) if stages else view
        if name not in view.step.held or self.script.ranks[holder.rank].stages == stages:
            return self.script.shown(name)
        return f"{self.script.shown(name)} of stage {min(own.index for own in stages)}"

    def _whole(self, parts: Iterable[Owned], has_slots: bool = False) -> Tensors:
        """Samples put together from each rank's values and the elements that it owns."""
        found: dict[str, Tensor] = {}
        for view, (values, masks) in zip(self.views, parts):
            for key, value in values.items():
                slot, slash, name = key.partition("/") if has_slots else ("", "", key)
                key, owned = slot + slash + self._shown(view, name), masks.get(name)
                if key in found and owned is not None and owned.shape == value.shape:
                    found[key] = torch.where(owned, value, found[key])
                found.setdefault(key, value)
        return found

    def settings(self, name: str) -> dict[str, object]:
        view, own = self.holders[name]
        return {key: value for key, value in view.hyperparameters(own).items() if key in _SETTINGS}

    @property
    def rows(self) -> int:
        """A digest of the step's rows, which is the same however they are split."""
        passes = (own for own in self._passes if not (own.stage and own.stage.index))
        return sum(call.digest for backward in passes for call in backward.forwards) % 2**64

    @property
    def row_digests(self) -> list[int]:
        """Its rows in the order of their use, with the ranks in turn. Empty if some are unknown."""
        passes = [own for own in self._passes if not (own.stage and own.stage.index)]
        calls = [
            call for own in sorted(passes, key=lambda own: own.number) for call in own.forwards
        ]
        is_known = all(call.row_digests for call in calls)
        return [row for call in calls for row in call.row_digests] if is_known else []

    @property
    def headway(self) -> Headway:
        return next((own.headway for own in self.view.passes), Headway())

    @property
    def draws(self) -> tuple[str, ...]:
        return tuple(b.random_state for b in self._passes if b.draws)

    @property
    def _passes(self) -> list[Backward]:
        """Those of all ranks, with a team's counted once."""
        leaders = (view for view in self.views if self.script.ranks[view.rank].team[0] == view.rank)
        return [backward for view in leaders for backward in view.passes]


def other_settings(one: Side, other: Side, stage: str) -> Iterator[Finding]:
    for name in (name for name in one.holders if name in other.holders):
        found = other.settings(name)
        for key, right in one.settings(name).items():
            if key in found and not is_same(found[key], right):
                where = (stage, one.step.number, f"{key} of {name}")
                yield Finding.of(
                    "other_setting", where, found=_text(found[key]), right=_text(right)
                )


def is_same(one: object, other: object) -> bool:
    if isinstance(one, list) and isinstance(other, list):
        return all(map(is_same, one, other))
    if isinstance(one, (int, float)) and isinstance(other, (int, float)):
        return math.isclose(one, other, rel_tol=1e-5)
    return one == other


def _text(value: object) -> str:
    return f"{value:.6g}" if isinstance(value, float) else str(value)


class _Noise:
    """A step's rounding noise, from twins of one pass, scaled to the gradient of the whole step."""

    def __init__(self, side: Side) -> None:
        self._script, view = side.script, side.view
        self.size = joint_norm(side.gradients.values())
        types = [kind for backward in view.passes for kind in backward.types.values()]
        turns = math.sqrt(len(view.passes) * len(side.views))
        self.of_sums = epsilon(*types, view.step.reduced_in) / 2 * turns
        self._replayed: Replayed | None = None
        self._exact: dict[str, Tensor] | None = None
        self._scale = self.size * _cancellation(view) * math.sqrt(len(side.views))
        for backward in view.passes:
            if backward.number in side.rank.tapes:
                self._replayed = Replayed(side.rank, backward)
                break

    @property
    def is_smooth(self) -> bool:
        return self._replayed is None or self._replayed.is_smooth

    def of_twin(self, number: int) -> dict[str, float] | None:
        if (replayed := self._replayed) is None:
            return None
        try:
            self._exact = self._exact or replayed.gradients(replayed.replay.run(), sample)
            noisy = replayed.gradients(replayed.twin(number), sample)
        except Unsupported:
            self._replayed = None
            return None
        scale = self._scale / (joint_norm(self._exact.values()) or math.inf)
        return {
            self._script.shown(n): scale * distance(g, self._exact[n]) for n, g in noisy.items()
        }


def _cancellation(view: StepView) -> float:
    """The factor by which the passes' gradients cancel. Their noise adds up all the same."""
    total: dict[str, Tensor] = {}
    squares = 0.0
    for backward in view.passes:
        own = view.of_pass[backward.number]
        for key in (key for key in own if key.startswith("gradient/")):
            squares += norm(own[key]) ** 2
            total[key] = total[key] + own[key] if key in total else own[key]
    return max(1.0, math.sqrt(squares) / (joint_norm(total.values()) or math.inf))


def compare_gradients(one: Side, other: Side, names: Sequence[str], drift: float = 0.0) -> Verdict:
    """Compare the gradients of two runs' steps.

    `drift` is how far their weights have parted, as a share of how far they have moved.
    """
    verdict, gauges = Verdict(), {}
    noises = [_Noise(one), _Noise(other)]
    for name in names:
        right, found = (side.gradients.get(name, 0 * one.before[name]) for side in (one, other))
        gauges[name] = gauge = Gauge.measure("gradient", one.step.number, name, found, right)
        gauge.widen(math.hypot(*(noise.of_sums for noise in noises)) * gauge.size)
        gauge.widen(drift * max(gauge.size, noises[0].size / len(names)))

    def run_twin(number: int) -> None:
        found = [own for noise in noises if (own := noise.of_twin(number)) is not None]
        if not found:
            verdict.note("neither run has a tape, so the limits come from the types alone")
            _widen_by_types(gauges, (one, other), noises[0].size)
        for name, gauge in gauges.items() if found else ():
            gauge.widen(math.hypot(*(own.get(name, 0.0) for own in (found * 2)[:2])))
        whole = math.sqrt(sum(noise**2 for own in found for noise in own.values()))
        for gauge in gauges.values():  # clipping hands every tensor's noise to all
            gauge.widen(whole / (noises[0].size or math.inf) * gauge.size)

    if any(gauge.over for gauge in gauges.values()):
        is_smooth = all(noise.is_smooth for noise in noises)
        verdict.twins = settle(list(gauges.values()), run_twin, is_smooth)
    tally(verdict, list(gauges.values()))
    return verdict


def _widen_by_types(gauges: Mapping[str, Gauge], sides: Sequence[Side], size: float) -> None:
    passes = [backward for side in sides for backward in side.view.passes]
    coarsest = max(epsilon(*own.types.values(), own.narrowest) for own in passes) if passes else 0
    share = min(2.0**-4, max(_ROUNDINGS_WITHOUT_A_TAPE * coarsest, 2.0**-10))
    for gauge in gauges.values():
        gauge.widen(share * max(gauge.size, size / len(gauges)))


def rounding_between(right: Tensor, found: Tensor) -> str | None:
    """The type that one of two tensors has passed through; empty if equal; None if they differ."""
    if right.shape != found.shape:
        return None
    if torch.equal(right.double().nan_to_num(), found.double().nan_to_num()):
        return ""
    if not right.is_floating_point():
        return None
    return rounded_to([(found, right)]) or rounded_to([(right, found)])
