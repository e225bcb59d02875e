"""How the table fits a spec to a check (`then`), and finds what to compare it with (`against`)."""

from __future__ import annotations

from collections.abc import Iterator

from truestep import RunSpec
from truestep.testing import Scope
from truestep_suites.matrix import changed, runnable
from truestep_suites.rows import Pair, compiles_without_shares
from truestep_suites.themes import COSINE, THEMES, builds_are_cheap, themed


def revealing_gradients(scope: Scope, spec: RunSpec) -> list[RunSpec]:
    """Where the target cannot show its gradients, a plain SGD step reveals them."""
    return [spec if scope.config.has("gradients") else changed(scope, spec.revealing_gradients())]


def with_known_gradients(scope: Scope, spec: RunSpec) -> list[RunSpec]:
    """Adam cannot be judged from a real model's weights alone, but on the probe it can."""
    if scope.config.has("gradients"):
        return [spec]
    lr = None if spec.precision == "fp32" else 0.1
    bare = {"recompute": False, "serialization": 1, "weighting": "equal"}
    return [changed(scope, spec, **bare, workload="probe", lr=lr)]


def lasting(scope: Scope, spec: RunSpec) -> list[RunSpec]:
    """With a schedule to outlast, at a rate that the model survives."""
    if not scope.config.has("gradients"):
        spec = changed(scope, spec.revealing_gradients())
    elif scope.can_run(scheduled := scope.shape(spec.replace(**COSINE))):
        spec = scheduled
    return [spec] if spec.rate < 1 else []


def without_recompute(scope: Scope, spec: RunSpec) -> list[RunSpec]:
    return [changed(scope, spec, recompute=False)]


def with_one_pass(scope: Scope, spec: RunSpec) -> list[RunSpec]:
    """Further micro-batches and recompute only make the same operator calls again."""
    return runnable(scope, [changed(scope, spec, recompute=False, accumulation=1)])


def short_at_the_quick_level(scope: Scope, spec: RunSpec) -> list[RunSpec]:
    is_short = scope.level == "quick" and builds_are_cheap(scope)
    return (with_one_pass(scope, spec) if is_short else []) or [spec]


def in_16_bits(scope: Scope, spec: RunSpec) -> list[RunSpec]:
    """A stack that narrows the weights may round the buffers with them."""
    return runnable(scope, [changed(scope, spec, precision="bf16", recompute=False)])


def left_alone(scope: Scope, spec: RunSpec) -> list[RunSpec]:
    """As it runs when nobody looks: several steps to a call, where the target can."""
    return runnable(scope, [spec.replace(device_iterations=2)]) or [spec]


def in_every_layout(scope: Scope, spec: RunSpec) -> list[RunSpec]:
    """Also with and without recompute and a split embedding, unless checks are shared out."""
    if scope.level == "quick" or (scope.shares_checks and scope.has_shares):
        return [spec]
    layouts = [(on, factor) for on in (False, True) for factor in (1, 2)]
    others = (changed(scope, spec, recompute=on, serialization=factor) for on, factor in layouts)
    return [spec, *runnable(scope, others)]


def in_every_format(scope: Scope, spec: RunSpec) -> list[RunSpec]:
    formats = scope.config.variants.get("format", ())[1:] if scope.level == "full" else ()
    return runnable(scope, [spec, *(spec.with_variant("format", name) for name in formats)])


def with_momentum_mask(scope: Scope, spec: RunSpec) -> list[RunSpec]:
    return runnable(scope, [spec.replace(momentum_mask=1)]) if spec.optimizer != "sgd" else []


def itself(scope: Scope, spec: RunSpec) -> list[Pair]:
    return [(spec, spec)]


def itself_left_alone(scope: Scope, spec: RunSpec) -> list[Pair]:
    return [(spec, other) for other in left_alone(scope, spec)]


def another_split(scope: Scope, spec: RunSpec) -> list[Pair]:
    even = spec.weighting == "tokens" or not scope.has_trait(spec, "padding")
    if not (scope.has_trait(spec, "splits") and even and spec.precision == "fp32"):
        return []
    rows = spec.micro_batch * spec.accumulation
    counts = [n for n in range(1, rows + 1) if rows % n == 0 and n != spec.accumulation]
    others = [spec.split(spec.global_batch, count) for count in counts]
    return [(spec, other) for other in (runnable(scope, others) or others)[:1]]


def half_the_ranks(scope: Scope, spec: RunSpec) -> Iterator[Pair]:
    if spec.replicas > 1:
        fewer = spec.replace(replicas=spec.replicas // 2)
        rows = fewer.replicas * spec.micro_batch
        yield spec, fewer.replace(accumulation=spec.global_batch // rows)
    elif (ranks := scope.processes(1)) > 1:
        yield spec, spec.replace(model_ranks=ranks // 2)


def recompute_off(scope: Scope, spec: RunSpec) -> Iterator[Pair]:
    if spec.recompute:
        yield spec, changed(scope, spec, recompute=False, serialization=1)


def recompute_on(scope: Scope, spec: RunSpec) -> list[Pair]:
    return [(spec.replace(recompute=True), spec)]


def other_layouts_both_ways(scope: Scope, spec: RunSpec) -> Iterator[Pair]:
    """Without recompute and a split embedding; at the full level also without each alone."""
    others = [changed(scope, spec, recompute=False, serialization=1)]
    if scope.level == "full":
        others += [changed(scope, spec, recompute=False), changed(scope, spec, serialization=1)]
    for other in others:
        if other != spec:
            yield from ((spec, other), (other, spec))


def another_model(scope: Scope, spec: RunSpec) -> list[Pair]:
    """Those that share no tensor's name first: even a lax load raises on another shape."""
    others = themed(scope, "probe", "everything", "sparse", "bf16", "awkward", "plain")
    if builds_are_cheap(scope):
        others += [THEMES[name].fit(scope) for name in ("probe", "awkward", "plain")]
    if scope.config.spare_workload:  # every theme may have fallen to that one model
        others.append(scope.shape(RunSpec("gpt_mini")))
    # The plain GPTs have the same tensors, so nothing could tell their checkpoints apart.
    kin = {spec.workload, *(("gpt", "gpt_unit") if spec.workload.startswith("gpt") else ())}
    # So may two of the user's models, if they are of one size.
    size = scope.workloads[spec.workload].parameters
    kin |= {name for name in scope.chosen_workloads if scope.workloads[name].parameters == size > 0}
    strangers = runnable(scope, (other for other in others if other.workload not in kin))
    chosen = strangers if compiles_without_shares(scope) else strangers[:1]
    return [(spec, other.replace(variants=spec.variants)) for other in chosen]


def as_the_baseline(scope: Scope, base: RunSpec) -> Iterator[Pair]:
    """Each spec differs from its baseline in one setting."""
    others = [
        base.replace(micro_batch=max(1, base.micro_batch // 2)),
        base.replace(micro_batch=base.micro_batch * 2),
        base.replace(precision="bf16"),
        base.replace(precision="fp16", loss_scaling="static"),
        base.replace(recompute=True),
    ]
    yield from ((other, base) for other in runnable(scope, others) if other != base)
    counts = {base.replicas, *(2**n for n in range(1, base.replicas.bit_length()))} - {1}
    yield from ((base.replace(replicas=n), base.replace(replicas=1)) for n in sorted(counts))
