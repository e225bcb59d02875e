"""Which of a check's findings a likely cause really explains."""

from __future__ import annotations

import dataclasses
import itertools
import math

from truestep.engine.causes.evidence import Evidence
from truestep.engine.causes.explain import explain
from truestep.engine.causes.gradients import common_factor
from truestep.findings import Finding
from truestep.findings.causes import Cause
from truestep.findings.imitated import STATE_STAGES
from truestep.protocol.requests import Attributed


def attribute(whole: Evidence) -> Attributed:
    findings = whole.findings
    explained: list[Finding] = []
    for (_, stage), alike in itertools.groupby(findings, lambda f: (f.step, f.stage)):
        group, later = list(alike), findings[len(explained) :]
        if stage in STATE_STAGES:
            alone = (dataclasses.replace(whole, findings=[finding]) for finding in group)
            explained += [e.findings[0].because(explain(e, with_slips=False).cause) for e in alone]
        else:
            why = explain(dataclasses.replace(whole, findings=later)).cause
            factor = common_factor(group)
            explained += [f.because(why) if why and _fits(f, why, factor) else f for f in group]
    return Attributed(tuple(explained))


def _fits(finding: Finding, why: Cause, shared: float | None) -> bool:
    """Whether a cause fits this finding.

    A rule goes by most of the tensors. One that is off in another way has another cause.
    """
    if finding.kind == "not_finite":
        return False
    if why.id == "gradient_lost":
        return finding.kind == "missing" or (finding.factor is not None and not finding.factor)
    if shared is None:
        return True
    factor = math.nan if finding.factor is None else finding.factor
    return math.isclose(factor, shared, rel_tol=0.03, abs_tol=1e-6)
