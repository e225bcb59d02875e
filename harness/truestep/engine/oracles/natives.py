"""Reading a step of an optimizer whose own code cannot be run as one of torch's rules."""

from __future__ import annotations

import dataclasses
import itertools
import re
from dataclasses import dataclass
from typing import Any, Iterator, Mapping, Sequence

import torch
from torch import Tensor

from truestep.engine.views import Section, StepView

_RULES = {
    "AdamW": ("exp_avg", "exp_avg_sq"),
    "Adam": ("exp_avg", "exp_avg_sq"),
    "SGD": ("momentum_buffer",),
    "Adagrad": ("sum",),
    "RMSprop": ("square_avg",),
}
_PLAIN_NAME = re.compile(
    r"(?:DeepSpeed|Apex|Fused|Native|CPU|Cpu|CUDA|Cuda|Triton|Hybrid)*(AdamW?|SGD|Adagrad|RMSprop)"
)
_KNOWN_OPTIONS = {
    *("lr", "initial_lr", "betas", "eps", "weight_decay", "bias_correction", "correct_bias"),
    *("momentum", "dampening", "nesterov", "alpha", "lr_decay", "maximize", "amsgrad"),
    *("step", "name"),
}
_LONG_AGO = 1e7
"""A step count at which no bias correction is left."""


@dataclass(frozen=True)
class RuleReading:
    view: StepView
    """The step, with the rule's names for its state and its settings."""
    is_claimed: bool
    """Whether the class's name and its settings state this rule, so that a departure is a fault."""


def readings(view: StepView) -> Iterator[RuleReading]:
    """Each rule that the step's state has the slots for, in each way that they may be meant."""
    slots, named = _slots(view), _PLAIN_NAME.fullmatch(view.step.kind)
    stated = named.group(1) if named else ""
    is_stated = all(
        "lr" in group and not any(group[key] for key in group.keys() - _KNOWN_OPTIONS)
        for group in view.step.groups
    )
    for rule, theirs in _RULES.items():
        if stated and not rule.startswith(stated):  # an Adam may decay in either way
            continue
        if rule.startswith("Adam") and any(group.get("amsgrad") for group in view.step.groups):
            theirs = (*theirs, "max_exp_avg_sq")
        if len(slots) != len(theirs) and (slots or rule != "SGD"):
            continue
        is_complete = all(_is_complete(rule, group) for group in view.step.groups)
        for order in [theirs] if set(slots) == set(theirs) else itertools.permutations(slots):
            for own in _as_rule(view, rule, dict(zip(order, theirs))):
                yield RuleReading(
                    own, bool(stated) and is_stated and is_complete and _is_wide(view)
                )


def _is_complete(rule: str, group: Mapping[str, Any]) -> bool:
    return not rule.startswith("Adam") or {"betas", "eps"} <= group.keys()


def _is_wide(view: StepView) -> bool:
    """Kernels round 16-bit state at places of their own."""
    return all(own.element_size() > 2 for own in view.state_after.values())


def _slots(view: StepView) -> list[str]:
    """The slots with a number for each element. The others count steps."""
    return list(dict.fromkeys(k.partition("/")[0] for k, t in view.state_after.items() if t.ndim))


def _as_rule(view: StepView, rule: str, slots: Mapping[str, str]) -> Iterator[StepView]:
    before: dict[str, Tensor] = {}
    after: dict[str, Tensor] = {}
    for ours, theirs in slots.items():
        for name, new in Section(view.state_after, ours).items():
            old = view.state_before.get(f"{ours}/{name}")
            if old is not None or rule != "SGD":  # whose first step is not dampened
                before[f"{theirs}/{name}"] = _wide(torch.zeros_like(new) if old is None else old)
            after[f"{theirs}/{name}"] = new
    weights = {name: _wide(own) for name, own in view.before.items()}
    plain = dataclasses.replace(view, before=weights, state_before=before, state_after=after)
    for counts in _counts(view) if rule != "SGD" else [{}]:
        state = {**before, **{f"step/{n}": torch.tensor(float(t)) for n, t in counts.items()}}
        counted = dataclasses.replace(plain, state_before=state)
        for groups in _settings(view, counted, rule, slots):
            step = dataclasses.replace(view.step, rule=rule, groups=groups)
            yield dataclasses.replace(counted, step=step)


def _wide(tensor: Tensor) -> Tensor:
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def _history(view: StepView) -> list[StepView]:
    """The steps that the optimizer has applied, up to this one."""
    same = (own for own in view.neighbours if own.step.optimizer == view.step.optimizer)
    return [w for w in same if not w.step.is_skipped and w.step.number <= view.step.number]


def _counter(view: StepView, name: str) -> float | None:
    """What the optimizer itself had counted before this step, if it shows that."""
    own = (t for key, t in view.state_before.items() if key.partition("/")[2] == name)
    found = next((float(tensor) for tensor in own if not tensor.ndim), None)
    return view.hyperparameters(name).get("step") if found is None else found


def _counts(view: StepView) -> Iterator[dict[str, float]]:
    """How many steps came before, counted for each tensor or for its whole group.

    The optimizer's own counter is believed only at its first step, which may follow a resume.
    """
    history = _history(view)
    first = next((own for own in history if own.passes), view)
    earlier = [own for own in history if first.step.number <= own.step.number < view.step.number]
    starts = {n: _counter(first, n) or 0 if n in first.step.held else 0 for n in view.gradients}
    each = {n: start + sum(n in w.gradients for w in earlier) for n, start in starts.items()}
    latest: dict[int, float] = {}
    for name, start in starts.items():
        group = view.step.held[name].group
        latest[group] = max(latest.get(group, 0), start + len(earlier))
    shared = {name: latest[view.step.held[name].group] for name in each}
    for counts in [each, shared] if each != shared else [each]:
        yield {n: t if _corrects(view.hyperparameters(n)) else _LONG_AGO for n, t in counts.items()}


def _corrects(group: Mapping[str, Any]) -> bool:
    return bool(group.get("bias_correction", group.get("correct_bias", True)))


def _settings(
    view: StepView, counted: StepView, rule: str, slots: Mapping[str, str]
) -> Iterator[tuple[Mapping[str, Any], ...]]:
    groups = view.step.groups
    if all("lr" in group and _is_complete(rule, group) for group in groups):
        stated = tuple({"weight_decay": 0.0, **group} for group in groups)
        yield stated
        if rule.startswith("Adam") and (steps := Section(counted.state_before, "step")):
            # As in the paper's second form, in which eps is added before the bias correction.
            count = max(map(float, steps.values())) + 1
            yield tuple(
                {**g, "eps": g["eps"] / (1 - g["betas"][1] ** count) ** 0.5} for g in stated
            )
    elif rule == "AdamW":
        first = next((own for own in _history(view) if own.gradients), view)
        for eps in (1e-8, 1e-6, 1e-5, 1e-7):
            fitted = (_fitted(first, n, list(slots), eps) for n in range(len(groups)))
            yield tuple({**own, **group} for own, group in zip(fitted, groups))


def _fitted(view: StepView, group: int, slots: Sequence[str], eps: float) -> dict[str, object]:
    """The settings of an Adam that states none, from its first step. Later steps must keep them."""
    names = [name for name in view.gradients if view.step.held[name].group == group]
    if not names:
        return {}

    def joined(tensors: Mapping[str, Tensor]) -> Tensor:
        parts = (view.own(n, tensors.get(n, 0 * view.before[n])) for n in names)
        return torch.cat([part.double() for part in parts])

    gradient, weight, betas, moments = joined(view.gradients), joined(view.before), [], []
    count = (_counter(view, names[0]) or 0) + 1
    for slot, fed in zip(slots, (gradient, gradient**2)):
        old, new = (joined(Section(own, slot)) for own in (view.state_before, view.state_after))
        share = ((new - old) @ (fed - old) / (fed - old).square().sum()).nan_to_num(1.0)
        betas.append(1 - float(f"{float(share.clamp(1e-6, 1)):.3g}"))
        moments.append(new / (1 - betas[-1] ** count))
    columns = torch.stack([moments[0] / (moments[1].abs().sqrt() + eps), weight], 1)
    rate, decay = (torch.linalg.pinv(columns) @ (weight - joined(view.after))).tolist()
    return {"lr": abs(rate), "betas": betas, "eps": eps, "weight_decay": decay / (rate or 1)}
