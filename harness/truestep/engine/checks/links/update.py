"""The link `update`: each step against its optimizer's rule, run in float64 on the same state."""

from __future__ import annotations

import inspect
import math
from typing import Any, Mapping

import torch
from torch import Tensor

from truestep.capture.script.trials import ELEMENTWISE, PLAINEST, RUNS, Trial
from truestep.engine.checks.links.record import Script, Window, count, gaps_by_reason, name_in
from truestep.engine.measure.floors import (
    FLOAT32_EPSILON,
    Gauge,
    distance,
    forgiven_norm,
    norm,
    spacing,
    tally,
)
from truestep.errors import Unsupported
from truestep.findings import Finding, Verdict
from truestep.findings.causes import Cause, cause
from truestep.protocol.observed import BY_HAND
from truestep.protocol.watched import LinkVerdict

_MOSTLY = 0.5


def judge_update(script: Script, wrong_kernel: Cause | None) -> LinkVerdict:
    script.require("update")
    judge = _StepJudge(script, wrong_kernel)
    reasons: dict[str, set[int]] = {}
    for window in script.windows():
        try:
            judge.follow(window)
        except Unsupported as reason:
            why = f"{window.step.kind} cannot be run in float64: {reason}"
            reasons.setdefault(why, set()).add(window.step.number)
    judge.look_at_all_steps()
    if not (judge.steps or judge.verdict.findings):
        raise Unsupported(next(iter(reasons), "no step had a gradient to apply"))
    gaps = [f"{count(len(steps), 'step')}, since {why}" for why, steps in reasons.items()]
    gaps += gaps_by_reason(judge.unjudged)
    kinds = " and ".join(dict.fromkeys(judge.steps.values()))
    summary = f"{count(len(judge.steps), 'step')} of {kinds} on {count(len(judge.names), 'tensor')}"
    return LinkVerdict(judge.verdict, judge.warnings, summary, gaps=tuple(gaps))


class _StepJudge:
    def __init__(self, script: Script, wrong_kernel: Cause | None) -> None:
        self._script, self._wrong_kernel = script, wrong_kernel
        self.verdict, self.warnings = Verdict(), Verdict()
        self.steps: dict[int, str] = {}
        self.names: set[str] = set()
        self.unjudged: dict[str, list[str]] = {}
        """The weights whose updates were not judged, by reason."""
        self._swallowed: dict[str, tuple[Window, float, float]] = {}
        """For each 16-bit weight at its last step, the squares of its update: lost, and in all."""

    def _add(self, verdict: Verdict, window: Window, finding: Finding, why: Cause | None) -> None:
        self._script.add(verdict, finding, window.step.line, why, window.rank.number)

    def _leave_out(self, name: str, why: str) -> None:
        self.unjudged.setdefault(why, []).append(self._script.shown(name))

    def _where(self, window: Window, name: str, stage: str = "update") -> tuple[str, int, str]:
        return stage, window.step.number, self._script.shown(name)

    def follow(self, window: Window) -> None:
        step, tensors = window.step, window.tensors
        self._judge_masters(window)
        if step.is_skipped:
            for name in step.held:
                if not torch.equal(tensors[f"before/{name}"], tensors[f"after/{name}"]):
                    finding = Finding.of("moved_on_overflow", self._where(window, name))
                    self._add(self.verdict, window, finding, None)
            return
        gradients = [tensors[key] for key in tensors if key.startswith("gradient/")]
        if not all(torch.isfinite(gradient).all() for gradient in gradients):
            raise Unsupported("its gradients are not finite")
        results = _by_torchs_rule(window) if step.rule else _by_its_own_rule(window)
        keys = [key[len("exact/") :] for key in results if key.startswith("exact/")]
        gauges = [g for key in keys if (g := self._gauge(window, key, results)) is not None]
        own = Verdict()
        tally(own, gauges)
        if own.findings and step.kind == BY_HAND:
            raise Unsupported("it is not plain SGD, and no other rule is known")
        if own.findings and step.is_trial_partial:
            raise Unsupported("it moves a tensor by what other tensors or ranks hold")
        for name in step.held:
            if f"gradient/{name}" in tensors and f"after/{name}" not in keys:
                self._leave_out(name, f"{step.kind} is tried only on the smallest tensors")
        found, own.findings = own.findings, []
        self.verdict.absorb(own)
        for finding in found:
            self._add(self.verdict, window, finding, self._wrong_kernel)
        if gradients:
            self.steps[step.number] = step.kind
            self.names.update(name_in(key) for key in keys)
        if not (step.rule or hasattr(torch.optim, step.kind)):
            self.verdict.note(f"{step.kind} is held to its own code, run in float64")

    def _gauge(self, window: Window, key: str, results: Mapping[str, Tensor]) -> Gauge | None:
        name, tensors = name_in(key), window.tensors
        exact, *twins = (results[f"{run}/{key}"].double().flatten() for run in RUNS)
        stored = tensors.get(key)
        if stored is None or not len(exact):
            return None
        actual = _own(window, name, stored).double().flatten()
        if actual.shape != exact.shape or not torch.isfinite(exact).all():
            if key.startswith("after/"):
                self._leave_out(name, "the rule gives no finite weights of that shape")
            return None
        slack = spacing(actual, stored.dtype) if stored.is_floating_point() else None
        if key.startswith("after/"):
            before = _own(window, name, tensors[f"before/{name}"]).double()
            slack = torch.maximum(spacing(before, stored.dtype), spacing(exact, stored.dtype))
            where = self._where(window, name)
            gauge = Gauge.measure(*where, actual - before, exact - before, slack=slack)
            gauge.widen(_bias_rounding(window.hyperparameters(name)) * gauge.size)
            if stored.element_size() == 2 and gauge.size:
                lost = norm((exact - before)[actual == before])
                self._swallowed[name] = window, lost**2, gauge.size**2
        else:
            stage, step, shown = self._where(window, name, "optimizer")
            gauge = Gauge.measure(
                stage, step, f"{key.split('/')[1]}/{shown}", actual, exact, slack=slack
            )
        for twin in twins:
            gauge.widen(forgiven_norm(twin - exact, None if key.startswith("state") else slack))
        return gauge

    def _judge_masters(self, window: Window) -> None:
        opening = window.rank.openings.get(window.step.number)
        for name, held in window.step.held.items() if opening else ():
            assert opening is not None
            working, master = opening[1].get(f"value/{name}"), window.tensors[f"after/{name}"]
            if working is None or working.shape != master.shape:
                continue
            both = torch.ones_like(master, dtype=torch.bool)
            for tensors in (window.tensors, opening[1]):
                both &= tensors.get(f"owned/{name}", both)
            off = (working.double() - master.double())[both]
            if not forgiven_norm(off, spacing(master[both], working.dtype)) > 0:
                continue
            if held.is_master:
                finding = Finding.of("not_its_master", self._where(window, name))
                self._add(self.verdict, window, finding, None)
            else:
                self.verdict.note("the script itself changes weights between steps")

    def look_at_all_steps(self) -> None:
        lost = sum(squares for _, squares, _ in self._swallowed.values())
        whole = sum(squares for _, _, squares in self._swallowed.values())
        for name, (window, own_lost, own_whole) in self._swallowed.items():
            if lost > _MOSTLY * whole and own_lost > _MOSTLY * own_whole:
                share, dtype = math.sqrt(own_lost / own_whole), window.step.held[name].dtype
                finding = Finding.of(
                    "swallowed", self._where(window, name), share=share, dtype=dtype
                )
                self._add(self.warnings, window, finding, cause("needs_masters"))
        windows = list(self._script.windows())
        for number in dict.fromkeys(window.step.optimizer for window in windows):
            own = [window for window in windows if window.step.optimizer == number]
            if not any(w.passes or any(k.startswith("gradient/") for k in w.tensors) for w in own):
                is_only = not self.steps and bool(own[0].rank.passes)
                finding = Finding.of(
                    "no_gradients", ("update", own[0].step.number, own[0].step.kind)
                )
                why = cause("optimizer_holds_others") if is_only else None
                self._add(self.verdict if is_only else self.warnings, own[0], finding, why)
        if windows:
            self._judge_strays(windows)

    def _judge_strays(self, windows: list[Window]) -> None:
        rank, held = windows[0].rank, {name for window in windows for name in window.step.held}
        if self._script.why_not("update") or not rank.openings:
            return
        (opening, first), (_, last) = (rank.openings[at(rank.openings)] for at in (min, max))
        models = {name.partition(":")[0] for name in held}
        for backward in rank.passes.values():
            for name in (
                name for name in backward.types if name not in held and backward.accumulates
            ):
                model, key = name.partition(":")[0], f"value/{name}"
                if key in first and key in last and distance(first[key], last[key]):
                    self._leave_out(name, "the script moves these weights, and no optimizer does")
                elif model in opening.resting_models and model not in models:
                    self.verdict.note(f"{model} is not trained, and its gradients go unused")
                else:
                    where = ("update", rank.step_of(backward), self._script.shown(name))
                    self._script.add(
                        self.warnings, Finding.of("in_no_optimizer", where), backward.line
                    )


def _own(window: Window, name: str, tensor: Tensor) -> Tensor:
    owned = window.tensors.get(f"owned/{name}")
    return tensor[owned] if owned is not None and owned.shape == tensor.shape else tensor


def _bias_rounding(group: Mapping[str, Any]) -> float:
    """The relative rounding of a bias correction.

    Kernels take beta to the power in float32, and 1 - beta^t magnifies that rounding.
    """
    betas = [beta for beta in group.get("betas") or () if isinstance(beta, float) and beta < 1]
    return FLOAT32_EPSILON / 2 / (1 - max(betas, default=0.0))


def _by_its_own_rule(window: Window) -> Mapping[str, Tensor]:
    if window.step.no_trial:
        raise Unsupported(window.step.no_trial)
    tensors, prefix = window.tensors, "own_rule/"
    found = {key[len(prefix) :]: tensors[key] for key in tensors if key.startswith(prefix)}
    # A part was sampled at other places than the whole.
    parts = {name_in(key) for key in tensors if key.startswith("owned/")}
    if parts:
        raise Unsupported("each rank has only a part of its tensors")
    return found


def _fitted_rate(window: Window) -> float:
    along = size = 0.0
    for name in window.step.held:
        if (gradient := window.tensors.get(f"gradient/{name}")) is not None:
            before, after = (window.tensors[f"{at}/{name}"].double() for at in ("before", "after"))
            along, size = (
                along + float((before - after) @ gradient.double()),
                size + norm(gradient) ** 2,
            )
    return max(0.0, along / (size or math.inf))


def _by_torchs_rule(window: Window) -> Mapping[str, Tensor]:
    """The results of torch's rule, which moves each element alone and so can run on samples."""
    step, tensors = window.step, window.tensors
    if step.rule not in ELEMENTWISE:
        raise Unsupported(f"{step.rule} is no rule of torch.optim")
    kind = getattr(torch.optim, step.rule)
    weights = {name: _own(window, name, tensors[f"before/{name}"]) for name in step.held}
    state: dict[Tensor, dict[str, Tensor]] = {}
    for key in (key for key in tensors if key.startswith("state_before/")):
        name = name_in(key)
        state.setdefault(weights[name], {})[key.split("/")[1]] = _own(window, name, tensors[key])
    attributes = vars(kind([torch.zeros(1, requires_grad=True)], lr=1.0))
    groups = [
        {
            **attributes["defaults"],
            **({"lr": _fitted_rate(window)} if step.kind == BY_HAND else group),
            **PLAINEST,
            "params": [weights[name] for name, held in step.held.items() if held.group == place],
        }
        for place, group in enumerate(step.groups)
    ]
    attributes = {**attributes, "param_groups": groups, "state": state}
    trial = Trial(kind, inspect.unwrap(kind.step), attributes, weights)
    gradients = {
        name: _own(window, name, tensors[key]).to(weights[name].dtype)
        for name in step.held
        if (key := f"gradient/{name}") in tensors
    }
    trial.evaluations.append((gradients, None))
    try:
        return trial.results()
    except (KeyError, RuntimeError, TypeError, ValueError) as error:
        raise Unsupported(f"its state is not that of torch's {step.rule} ({error!r})") from None
