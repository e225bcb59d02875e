"""Which rules are tried for a failure, and in which order."""

from __future__ import annotations

from typing import Any, Callable, Mapping, Sequence

from truestep.diagnosis import gradients, optimizers, runs, slips, states
from truestep.diagnosis.evidence import Evidence
from truestep.errors import Unsupported
from truestep.findings import Finding, in_order
from truestep.reference.checks import open_models
from truestep.worker.serve import Rank

Rule = Callable[[Evidence], "str | None"]
_STEP: tuple[Rule, ...] = (
    *(gradients.loss_alone, gradients.other_rows, gradients.scaled, gradients.left_over),
    *(gradients.micro_batches_mixed, gradients.padding_row, gradients.few_elements),
    *(gradients.tie_broken, gradients.some_layers),
)
_UPDATE: tuple[Rule, ...] = (
    *(optimizers.plain_facts, optimizers.undivided),
    *(optimizers.other_settings, optimizers.before_the_schedule, optimizers.scaled),
)
_RULES: Mapping[str, Sequence[Rule]] = {
    "start": (states.at_the_start,),
    "judge_gradients": _STEP,
    "judge_updates": _UPDATE,
    "judge_buffers": (states.buffers_twice,),
    "judge_evaluations": (gradients.evaluated_in_training_mode,),
    "judge_replicas": (states.one_rank_scaled,),
    "judge_same": (runs.what_sets_them_apart, optimizers.other_settings),
    "judge_saves": (states.changed_by_a_save,),
    "judge_load": (states.not_loaded,),
    "judge_handover": (states.changed_on_the_way,),
    "judge_export": (states.stale_export,),
    "judge_masks": (runs.whose_mask,),
}


def likely_cause(
    this: Rank,
    check: str,
    traces: Sequence[Mapping[str, Any]],
    settings: Mapping[str, Any],
    findings: Sequence[Mapping[str, Any]],
) -> str:
    ordered = in_order([Finding(**finding) for finding in findings])
    evidence = Evidence(check.rpartition(":")[2], open_models(this, traces), settings, ordered)
    rules = _RULES.get("start" if evidence.stage == "start" else evidence.check, ())
    for rule in (slips.renamed, slips.aliased, slips.empty, *rules):
        try:
            if cause := rule(evidence):
                return cause
        except (Unsupported, LookupError, RuntimeError):
            continue  # a trace with missing or misshapen tensors fits no hypothesis
    return ""
