"""Which rules are tried for a failure, and in which order."""

from __future__ import annotations

import dataclasses
import traceback
from typing import Callable, Mapping, Sequence

from truestep.engine.causes import (
    as_given,
    gradients,
    mixtures,
    optimizers,
    places,
    runs,
    shortcuts,
    slips,
    states,
)
from truestep.engine.causes.evidence import Evidence
from truestep.errors import Unsupported
from truestep.findings.causes import Cause
from truestep.protocol.requests import Diagnosis

Rule = Callable[[Evidence], "Cause | None"]
_STEP: tuple[Rule, ...] = (
    *(as_given.unlike_its_plain_form, as_given.own_backward_not_run, shortcuts.in_tf32),
    shortcuts.other_gelu,
    *(gradients.loss_alone, gradients.other_rows, gradients.scaled, gradients.left_over),
    *(mixtures.micro_batches_mixed, gradients.padding_row, gradients.few_elements),
    *(mixtures.tie_broken, mixtures.tensors_mixed, shortcuts.log_softmax_left_out),
    *(places.some_layers, shortcuts.narrow_bias_sums),
)
_UPDATE: tuple[Rule, ...] = (
    *(gradients.too_small_to_clip, optimizers.plain_facts, optimizers.undivided),
    *(optimizers.other_settings, optimizers.before_the_schedule, optimizers.scaled),
)
_SHOWN_BY_A_TAPE = ("not_the_derivative", "unlike_its_forward", "other_rows")
_SLIPS: tuple[Rule, ...] = (slips.renamed, slips.aliased, slips.empty)
_RULES: Mapping[str, Sequence[Rule]] = {
    "start": (states.at_the_start,),
    "gradients": _STEP,
    "updates": _UPDATE,
    "buffers": (states.buffers_twice, as_given.passes_as_given),
    "evaluations": (as_given.passes_as_given, gradients.evaluated_in_training_mode),
    "loss_curve": (as_given.passes_as_given,),
    "replicas": (states.one_rank_scaled,),
    "same": (runs.what_sets_them_apart, optimizers.other_settings),
    "saves": (states.changed_by_a_save,),
    "load": (states.not_loaded,),
    "handover": (states.changed_on_the_way,),
    "export": (states.stale_export,),
    "masks": (runs.whose_mask,),
}


def diagnose(evidence: Evidence) -> Diagnosis:
    findings = [finding for finding in evidence.findings if finding.kind not in _SHOWN_BY_A_TAPE]
    return explain(dataclasses.replace(evidence, findings=findings)) if findings else Diagnosis()


def explain(evidence: Evidence, with_slips: bool = True) -> Diagnosis:
    """The cause that the first fitting rule gives. A rule that raises is named, and passed over."""
    why, broken = None, []
    for rule in _rules_for(evidence, with_slips):
        try:
            why = rule(evidence)
        except Unsupported:
            continue  # the trace does not hold what this rule looks at
        except Exception as error:
            traceback.print_exc()
            name = f"{rule.__module__.rpartition('.')[2]}.{rule.__name__}"
            broken.append(f"{name} raised {type(error).__name__}: {error}".splitlines()[0])
        if why:
            break
    # A forward pass that is slightly off may show only in the gradients.
    in_forward = evidence.stage == "forward" or (evidence.stage == "gradient" and not why)
    wants_outputs = in_forward and evidence.check == "gradients"
    wants_outputs |= evidence.check == "evaluations" and not why
    return Diagnosis(why, "", wants_outputs, tuple(broken))


def _rules_for(evidence: Evidence, with_slips: bool) -> Sequence[Rule]:
    if any(finding.kind == "wrong_shape" for finding in evidence.findings):
        return _SLIPS[:1]  # no other hypothesis can be held against such a tensor
    own = _RULES.get("start" if evidence.stage == "start" else evidence.check, ())
    return (*_SLIPS, *own) if with_slips else own
