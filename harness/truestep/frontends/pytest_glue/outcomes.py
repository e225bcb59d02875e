"""From how a test ended to truestep's five outcomes, and the record of a case."""

from __future__ import annotations

import dataclasses
import functools
import hashlib
import math
import re
from collections.abc import Callable, Iterator

import pytest

from truestep.errors import SetupError, Unsupported, WorkerError
from truestep.findings import in_order
from truestep.frontends.pytest_glue.rerun import rerun_command
from truestep.results.operators.table import NO_TYPE, operator_of
from truestep.results.report.grouping import settings_of
from truestep.results.storage.bundle import bundle_of, manifest_of, with_ancestors, write_bundle
from truestep.results.storage.records import (
    Curves,
    Damage,
    LiveCase,
    OperatorRow,
    Outcome,
    StoredFinding,
    StoredLayer,
    first_explained,
)
from truestep.results.storage.results import plain, plain_case, typed
from truestep.runs.judging.device import Device
from truestep.runs.judging.judge import Mismatch
from truestep.runs.judging.messages import describe_finding
from truestep.runs.planning.scope import Case
from truestep.runs.running.run import Run

DEVICE = pytest.StashKey[Device]()
CENTRAL_CHECKS = {
    "loss_match::test_gradients": "gradients",
    "large::test_loss_gradients_and_update": "gradients",
    "loss_match::test_updates": "updates",
}
"""The central check of each test that has one, by the test's name.

Such a case may end before it has asked for its comparison.
"""


class TargetStopped(Exception):
    """The preflight failed, and another case has already said why."""


def case_of(item: pytest.Item | None) -> Case | None:
    callspec = getattr(item, "callspec", None)
    case = callspec.params.get("truestep_case") if callspec else None
    return case if isinstance(case, Case) else None


def suite_of(item: pytest.Item) -> str:
    return item.path.stem.removeprefix("test_")


def case_id(item: pytest.Item) -> str:
    """A case's id, the same wherever the suites are installed and however pytest was started."""
    classes = [node.name for node in item.listchain() if isinstance(node, pytest.Class)]
    return "::".join([suite_of(item), *classes, item.name])


def record_of(report: object) -> LiveCase | None:
    """The record that `settle_report` attached, in this process or in an xdist worker."""
    data = getattr(report, "truestep", None)
    return typed(data, LiveCase) if data else None


def settle_report(
    run: Run, item: pytest.Item, error: BaseException | None, report: pytest.TestReport
) -> None:
    """Rewrite the report for its outcome, and attach the case's record."""
    case = case_of(item)
    is_set_up = report.when == "setup" and error is None
    if case is None or is_set_up or report.when == "teardown":
        return
    device = item.stash.get(DEVICE, None)
    outcome, reason = _outcome(error, report, device)
    record = LiveCase(
        id=case_id(item),
        suite=suite_of(item),
        target=case.scope.selection.name,
        config=case.scope.config.name,
        workload=case.specs[0].workload,
        outcome=outcome,
        seconds=round(report.duration, 3),
        reason=reason,
        backend=run.client(case.scope).backend,
        settings=tuple(settings_of(case.specs)),
        variants={name: str(value) for name, value in case.specs[0].variants},
        quiet=isinstance(error, TargetStopped),
    )
    if device:
        _add_measurements(record, case, device)
    _add_reach(record, case, device, error)
    if outcome == "failed":
        _add_cause(record, device if isinstance(error, Mismatch) else None)
    is_skipped = outcome in ("known", "unsupported") or record.quiet
    # A benchmark that passes may still turn out to be slower than it was.
    if record.throughput or not (is_skipped or outcome == "passed"):
        record.rerun = rerun_command(run, item, case, record.id)
    secrets = run.secrets.without_env()
    record = secrets.masked(record)
    record.tried = list(_rows(record.id, device, functools.cache(secrets.mask))) if device else []
    if is_skipped:
        report.outcome = "skipped"
        report.longrepr = (str(item.path), (item.location[1] or 0) + 1, f"{outcome}: {reason}")
    elif outcome != "passed":
        footer = [f"rerun: {record.rerun}"]
        if outcome == "failed" and device and not device.wrapper:
            footer[:0] = _keep(run, case, device, record)
        if isinstance(error, Mismatch | WorkerError | SetupError):
            report.longrepr = "\n  ".join([reason, *footer])
        else:
            report.sections.append(("truestep", "\n".join(footer)))
    # As plain data, which is all that xdist and other plugins can serialise.
    report.truestep = plain_case(record)  # type: ignore[attr-defined]


def _keep(run: Run, case: Case, device: Device, record: LiveCase) -> list[str]:
    """Keep the traces and a bundle of them, and return the lines that say where."""
    check = device.referee.failed_check
    judged = [view.folder for view in check.traces] if check else []
    judged += [check.calls.folder] if check and check.calls else []
    outputs = [check.outputs] if check and check.outputs else []
    try:
        traces = with_ancestors([*device.traces, *judged])
        repeats = filter(None, [device.write_repeats()])
        kept = run.workdir.keep_failure(record.id, [*traces, *outputs, *repeats])
        manifest = manifest_of(record, case.specs[0], check)
        line = write_bundle(kept, manifest, run.secrets.without_env())
    except (OSError, SetupError, WorkerError) as error:  # the failure itself must still be told
        return [f"no traces were kept: {getattr(error, 'strerror', None) or error}"]
    record.bundle = str(bundle_of(kept))
    files = sorted(kept.glob("*/repeat_*.py"))
    by_name = {file.stem.removeprefix("repeat_"): str(file) for file in files}
    for place, row in enumerate(record.tried):
        name = re.sub(r"\W", "_", row.operator.partition(".")[2])
        if row.status == "wrong" and not row.known and name in by_name:
            record.tried[place] = dataclasses.replace(row, script=by_name[name])
    others = f", and {len(files) - 1} more beside it" * (len(files) > 1)
    scripts = [f"repeat without truestep: {file}{others}" for file in files[:1]]
    return [*scripts, f"traces: {kept}", line] if traces else [line]


def _rows(case: str, device: Device, mask: Callable[[str], str]) -> Iterator[OperatorRow]:
    """The case's rows of the operator table, each wrong one with its finding."""
    wrong = {tried.operator for tried in device.verdict.tried if tried.status == "wrong"}
    for blamed in {f.operator: f for f in device.referee.unexpected if f.operator}.values():
        if blamed.operator not in wrong:  # by the diagnosis of another check
            yield OperatorRow(blamed.operator, NO_TYPE, "wrong", call=mask(blamed.hint), case=case)
    for tried in device.verdict.tried:
        worst = tried.worst if tried.worst is None else float(f"{tried.worst:.3g}")
        row = {**vars(tried), "reason": mask(tried.reason)}
        row["worst"] = worst if worst is not None and math.isfinite(worst) else None
        found = device.verdict.findings if tried.status == "wrong" else []
        if own := [finding for finding in found if operator_of(finding) == tried.operator]:
            own = [
                finding for finding in own if tried.dtype in re.split(r"\W", finding.detail)
            ] or own
            new = [finding for finding in own if finding in device.referee.unexpected]
            row |= {"case": case, "call": mask(describe_finding((new or own)[0]))}
            hit = [entry for entry in device.known_hit if entry.expects(own[0])] or device.known_hit
            if hit and not new:
                row |= {"known": mask(hit[0].reason), "script": hit[0].script}
        yield OperatorRow(**row)


def _outcome(
    error: BaseException | None, report: pytest.TestReport, device: Device | None
) -> tuple[Outcome, str]:
    is_known = device and isinstance(error, WorkerError) and device.is_known(error)
    if device and device.known_hit and (is_known or isinstance(error, Unsupported | None)):
        return "known", "; ".join(dict.fromkeys(entry.reason for entry in device.known_hit))
    if error is None:
        return ("passed", "") if report.passed else ("failed", str(report.longrepr))
    if isinstance(error, Unsupported) or report.skipped:
        return "unsupported", str(error)
    if isinstance(error, AssertionError | pytest.fail.Exception):
        return "failed", str(error)
    if isinstance(error, WorkerError | SetupError | TargetStopped):
        return "error", str(error)
    return "error", f"{type(error).__name__}: {error}"


def _add_reach(
    record: LiveCase, case: Case, device: Device | None, error: BaseException | None
) -> None:
    """Note what the account needs: how far the case got, and which settings it used."""
    check = CENTRAL_CHECKS.get(record.id.partition("[")[0])
    record.central = {check: False} if check else {}
    record.shows_gradients = case.scope.config.has("gradients")
    used = {o.name for o in case.scope.selection.target.options if record.config in o.configs}
    if device:
        tried = device.central.items()
        record.central |= {check: done for (on, check), done in tried if on == record.workload}
        record.absent_slots = tuple(device.verdict.absent_slots)
        record.unknown_slots = tuple(device.verdict.unknown_slots)
        record.backward_not_judged = tuple(dict.fromkeys(device.verdict.backward_not_judged))
        used |= device.used | ({"require_hardware"} if device.backend.hardware else set())
    record.used = tuple(sorted(map(str, used)))
    is_known_difference = record.outcome == "known" and not isinstance(error, WorkerError)
    record.has_verdict = (
        record.outcome in ("passed", "failed")
        or is_known_difference
        or any(record.central.values())
    )


def _curves(device: Device) -> Curves:
    curves = dict(device.verdict.curves)
    for number, trace in enumerate([] if device.keeps_curves else device.traces.values(), 1):
        label = "target" if len(device.traces) == 1 else f"run {number}"
        curves[label] = [(s.number, s.loss) for s in trace.steps if s.loss is not None]
    # JSON has no NaN.
    finite: Curves = {k: [(x, y) for x, y in v if math.isfinite(y)] for k, v in curves.items()}
    return {label: points for label, points in finite.items() if points}


def _add_cause(record: LiveCase, device: Device | None) -> None:
    """Set a failure's stage and cause from the findings that no known failure expects.

    Without a device, an assert failed.
    """
    unexpected = in_order(device.referee.unexpected if device else [])
    explained = first_explained(unexpected)
    record.recurrence = device.referee.recurrence if device else None
    record.stage = unexpected[0].stage if unexpected else ""
    record.cause, record.hint = (explained.cause, explained.hint) if explained else ("", "")


def _add_measurements(record: LiveCase, case: Case, device: Device) -> None:
    scope, verdict, traces = case.scope, device.verdict, list(device.traces.values())
    # A user's check may name a tensor by its number.
    record.findings = tuple(
        StoredFinding(**{**vars(f), "tensor": str(f.tensor)}) for f in verdict.findings
    )
    record.judged, record.not_judged = verdict.judged, verdict.blind
    record.operators = dict(sorted(verdict.operators.items())) or None
    record.operators_not_judged = verdict.operators_not_judged or None
    record.closest = round(verdict.closest, 3)
    record.smallest_caught = {s: float(f"{e:.2g}") for s, e in verdict.smallest_caught.items()}
    record.steps_unlike_the_twin = verdict.steps_unlike_the_twin
    record.bit_exact = None if verdict.bit_exact is None else bool(verdict.bit_exact)
    record.numerics = traces[0].numerics.describe() if traces else None
    needs = (*case.specs[0].needs(), *case.needs)
    record.from_plugin = tuple(need for need in needs if need in scope.config.from_plugin)
    record.notes = tuple(
        map(str, (*device.notes, *verdict.notes, *(n for trace in traces for n in trace.notes)))
    )
    graphs = (f"{scope.name} {graph}".encode() for graph in device.graphs if scope.compiles)
    record.graphs = tuple(sorted(hashlib.sha256(graph).hexdigest()[:12] for graph in graphs))
    record.known_hit = tuple(entry.origin for entry in device.known_hit)
    record.broken_rules = tuple(device.referee.broken_rules)
    record.throughput = device.throughput
    record.damage = typed(plain(device.damage), dict[str, Damage]) or None
    if record.outcome == "failed" or device.keeps_curves:
        record.layers = typed(plain(verdict.layers), list[StoredLayer])
        record.curves = _curves(device)
