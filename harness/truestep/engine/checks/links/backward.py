"""The link `backward`: each pass's gradients against the derivative of its forward pass."""

from __future__ import annotations

import dataclasses

import torch
from torch import Tensor

from truestep.capture.script.samples import sample, sketch
from truestep.capture.tape.recorder import draws_inside
from truestep.engine.checks.links.record import Script
from truestep.engine.checks.links.replays import Replayed
from truestep.engine.measure.floors import LEAST_FLOOR, Gauge, distance, norm, settle, tally
from truestep.engine.oracles.functions import judge_functions, not_replayed
from truestep.engine.oracles.tape import Replay, Result
from truestep.engine.views import RankRecord
from truestep.errors import Unsupported
from truestep.findings import Verdict
from truestep.findings.causes import Cause, cause
from truestep.findings.phrases import count
from truestep.protocol.observed import SAMPLED, Backward
from truestep.protocol.watched import LinkVerdict

_LOSS_MARGIN = 16
_IDLE = _OVERFLOWED, _UNSEEDED, _NOT_FINITE = (
    "their scaled gradients overflowed",
    "no gradient reached their loss",
    "their gradients are not finite in float64 either",
)


def judge_backward(script: Script, wrong_kernel: Cause | None) -> LinkVerdict:
    judge = _BackwardJudge(script, wrong_kernel)
    passes = [(rank, own) for rank in script.ranks.values() for own in rank.passes.values()]
    missed: dict[str, list[Backward]] = {}
    replayed: list[Backward] = []
    for rank, backward in sorted(passes, key=lambda pair: pair[1].number):
        try:
            judge.follow(rank, backward)
            replayed.append(backward)
        except Unsupported as reason:
            missed.setdefault(str(reason), []).append(backward)
        if judge.verdict.findings:
            break  # the later ones would say the same, and a failure's twins are slow
    if not replayed:
        why = script.why_not("backward") or next(iter(missed), "no backward pass ran")
        raise Unsupported(why)
    gaps = list(judge.gaps)
    covered = {name for own in replayed for name in own.types}
    for why, own in missed.items():
        # Others of their kind stand for these, or they have moved no weight.
        if why in (*SAMPLED, *_IDLE) and all(covered.issuperset(each.types) for each in own):
            judge.verdict.note(f"some passes are not replayed: {why}")
        else:
            gaps.append(f"{count(len(own), 'pass', 'passes')}, since {why}")
    every = count(len(passes), "backward pass", "backward passes")
    summary = every if len(replayed) == len(passes) else f"{len(replayed)} of {every}"
    summary += " replayed in float64"
    return LinkVerdict(judge.verdict, judge.warnings, summary, gaps=tuple(gaps))


class _BackwardJudge:
    def __init__(self, script: Script, wrong_kernel: Cause | None) -> None:
        self._script, self._wrong_kernel = script, wrong_kernel
        self.verdict, self.warnings = Verdict(), Verdict()
        self.gaps: dict[str, None] = {}

    def follow(self, rank: RankRecord, backward: Backward) -> None:
        if backward.obstacle or backward.number not in rank.tapes:
            raise Unsupported(backward.obstacle or self._script.why_not("backward"))
        given, step = rank.of_pass[backward.number], rank.step_of(backward)
        has_overflowed = not all(torch.isfinite(given[key]).all() for key in given)
        # Where the steps are not on record, nothing tells whether a stack scaled the loss.
        if has_overflowed and (self._script.why_not("combine") or _is_scaled(rank, backward)):
            raise Unsupported(_OVERFLOWED)
        replayed, own = Replayed(rank, backward), Verdict()
        if None in replayed.replay.seeds():
            raise Unsupported(_UNSEEDED)
        with replayed.as_twin():
            exact = judge_functions(own, replayed.replay, step, replayed.nudge, replayed.is_smooth)
        right = replayed.gradients(exact, sketch)
        seen = {name: given[f"sketch/{name}"] for name in backward.types}
        if not all(torch.isfinite(gradient).all() for gradient in right.values()):
            raise Unsupported(_NOT_FINITE)
        gauges = {
            name: Gauge.measure(
                "gradient",
                step,
                self._script.shown(name),
                seen.get(name, 0 * right.get(name, _NONE)),
                right.get(name, 0 * seen.get(name, _NONE).nan_to_num()),
            )
            for name in (seen if backward.is_for_some else {**right, **seen})
        }
        losses = [0.0]

        def run_twin(number: int) -> None:
            twin = replayed.twin(number)
            losses.append(distance(_losses(twin), _losses(exact)))
            for name, noisy in replayed.gradients(twin, sketch).items():
                if name in gauges and name in right:
                    gauges[name].widen(distance(noisy, right[name]))

        if any(gauge.over for gauge in gauges.values()):
            own.twins += settle(list(gauges.values()), run_twin, replayed.is_smooth)
        if any(gauge.over for gauge in gauges.values()) and not self._wrong_kernel:
            real = torch.cat([given[f"loss/{place}"].double() for place in range(len(exact.roots))])
            floor = max(*losses, LEAST_FLOOR * norm(real))
            if distance(real, _losses(exact)) > _LOSS_MARGIN * floor:
                raise Unsupported("their calls give another loss here than they did in the script")
        tally(own, list(gauges.values()))
        is_lost = any(g.over and name not in seen for name, g in gauges.items())
        self._report(own, rank, backward, replayed.replay, is_lost)

    def _report(
        self, own: Verdict, rank: RankRecord, backward: Backward, replay: Replay, is_lost: bool
    ) -> None:
        found, own.findings = own.findings, []
        for name in (replay.tape.spans[number].name for number in sorted(replay.opaque)):
            if not draws_inside(name):
                own.notes = [line for line in own.notes if line != not_replayed(name)]
                self.gaps[f"{name}, since its forward pass cannot be replayed"] = None
        self.verdict.absorb(own)
        why = self._wrong_kernel or _cause(replay, is_lost)
        for finding in found:
            verdict, because = self.verdict, None if finding.cause else why
            spans = [n for n in replay.cut if replay.tape.spans[n].name == finding.tensor]
            if spans and finding.tensor in backward.communicating:
                self.gaps[f"{finding.tensor}, since its backward pass has a collective"] = None
                continue
            if spans and all(_is_meant(replay, number) for number in spans):
                verdict = self.warnings
                because = cause("passes_gradient_through", function=finding.tensor)
            elif finding.kind == "over_limit":
                finding = dataclasses.replace(finding, kind="unlike_its_forward")
            line = next((replay.tape.spans[n].line for n in spans), "") or backward.line
            self._script.add(verdict, finding, line, because, rank.number)


_NONE = torch.zeros(())


def _losses(result: Result) -> Tensor:
    return torch.cat([sample(root).double() for root in result.roots])


def _is_scaled(rank: RankRecord, backward: Backward) -> bool:
    later = [w.step for w in rank.views if w.step.passes >= backward.number]
    return backward.loss_scale != 1 or any(step.is_skipped for step in later[:1])


def _cause(replay: Replay, is_lost: bool) -> Cause | None:
    if functions := replay.tape.recomputed_functions:
        return cause("own_backward", function=" or ".join(functions) + ", or the recompute,")
    if replay.tape.recomputes:
        return cause("recompute_loses_gradients" if is_lost else "recompute_differs")
    return None


def _is_meant(replay: Replay, number: int) -> bool:
    """Whether a function hands on the gradient that it gets: all of it, some, or a multiple."""
    tensors = replay.tensors
    got, gave = (
        [tensors[name].double() for name in tensors if name.startswith(f"span/{number}/{way}/")]
        for way in ("from", "to")
    )
    pairs = [(one, other) for one in got for other in gave if one.shape == other.shape]
    return any(_is_multiple(one[other != 0], other[other != 0]) for one, other in pairs)


def _is_multiple(got: Tensor, gave: Tensor) -> bool:
    if not got.any():
        return False
    factor = float(got @ gave) / float(got @ got)
    return distance(gave, factor * got) <= 2.0**-7 * norm(gave)
