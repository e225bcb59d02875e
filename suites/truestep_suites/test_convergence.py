"""Over hundreds of steps on real text, the target learns as a CPU does."""

from __future__ import annotations

from collections.abc import Iterator

from truestep import RunSpec
from truestep.testing import Device, Scope, assert_converges, cases
from truestep_suites.themes import COSINE, GROUPS, STATIC_SCALE, Settings

ROWS, EVALUATE_EVERY = 8, 25
RESUME_AFTER = 75
"""Early, while the rate is still high enough for a lost state to show."""
PLAIN = RunSpec("gpt_text", optimizer="adamw", lr=0.005, warmup_steps=20, total_steps=200)
UNIT_SCALED = PLAIN.replace(workload="gpt_unit_text", lr=0.1, weight_decay=0.003)
_BF16: Settings = {"precision": "bf16"}
_FP16: Settings = {"precision": "fp16", **STATIC_SCALE}
RUNS: tuple[tuple[RunSpec, tuple[Settings, ...]], ...] = (
    (PLAIN, ()),
    (UNIT_SCALED, ()),
    (PLAIN, (_BF16, _FP16)),
    (UNIT_SCALED, (_FP16, _BF16)),
)
"""Each with the 16-bit precisions that it would take, the best first."""


def fitted(scope: Scope, spec: RunSpec, *precisions: Settings) -> RunSpec:
    """`spec` in the first of the precisions that can run, with the settings that can."""
    spread = scope.shape(spec, pinned=False)
    spec = spec.replace(micro_batch=max(1, ROWS // (spread.accumulation * spread.replicas)))
    for choices in (precisions, [COSINE], [GROUPS]):
        options = (spec.replace(**settings) for settings in choices)
        spec = next((option for option in options if scope.can_run(scope.shape(option))), spec)
    return scope.shape(spec)


def long_runs(scope: Scope) -> Iterator[RunSpec]:
    """Every configuration trains in fp32, where the band is narrow; they take turns at the rest."""
    if scope.level != "full":
        return
    siblings = scope.siblings()
    for turn, (spec, precisions) in enumerate(RUNS):
        if precisions:
            able = [s for s in siblings if fitted(s, spec, *precisions).precision != "fp32"]
            takers = [able[turn % len(able)]] if able else []
        else:
            takers = siblings[turn::2] or siblings
        if any(taker.name == scope.name for taker in takers):
            yield fitted(scope, spec, *precisions)


@cases(long_runs)
def test_learns_as_the_cpu_does(device: Device, spec: RunSpec) -> None:
    """Scenarios C5 and C6."""
    device.profile(spec)
    assert_converges(device, spec, evaluate_every=EVALUATE_EVERY, resume_after=RESUME_AFTER)
