"""From how a test ended to truestep's five outcomes, and the record of a case."""

from __future__ import annotations

import dataclasses
import hashlib
import math
import os
import shlex
from pathlib import Path
from typing import Any

import pytest

from truestep.errors import SetupError, Unsupported, WorkerError
from truestep.judging.device import Device, Mismatch
from truestep.planning.scope import Case
from truestep.pytest_glue.options import given_flags
from truestep.report.grouping import settings_of
from truestep.running.run import Run
from truestep.storage.bundle import bundle_of, with_ancestors, write_bundle

OUTCOMES = ("passed", "failed", "known", "unsupported", "error")
DEVICE = pytest.StashKey[Device]()
_REPEATED_FLAGS = (
    "--target-python",
    "--target-launcher",
    "--target-ranks",
    "--target-nodes",
    "--workload",
    "--known-failures",
    "--truestep-level",
    "--truestep-seed",
    "--truestep-plugin",
    "--truestep-save-to",
    "--truestep-resume-from",
)


class TargetStopped(Exception):
    """The preflight failed, and another case has already said why."""


def case_of(item: pytest.Item | None) -> Case | None:
    callspec = getattr(item, "callspec", None)
    case = callspec.params.get("truestep_case") if callspec else None
    return case if isinstance(case, Case) else None


def suite_of(item: pytest.Item) -> str:
    return item.path.stem.removeprefix("test_")


def case_id(item: pytest.Item) -> str:
    """The same wherever the suites are installed and however pytest was started."""
    classes = [node.name for node in item.listchain() if isinstance(node, pytest.Class)]
    return "::".join([suite_of(item), *classes, item.name])


def rerun_command(run: Run, item: pytest.Item, case: Case) -> str:
    path = Path(os.path.relpath(item.path, item.config.invocation_params.dir))
    test = case_id(item).partition("::")[2]
    words = ["pytest", f"{item.path if '..' in path.parts else path}::{test}"]
    words += ["--target", case.scope.name, *given_flags(item.config, _REPEATED_FLAGS)]
    selection = case.scope.selection
    defaults = {option.name: option.default for option in selection.target.options}
    for key, value in selection.options.items():
        if value != defaults.get(key):
            words.append(f"--target-option={key}={value}")
    return shlex.join(words)


def settle_report(
    run: Run, item: pytest.Item, error: BaseException | None, report: pytest.TestReport
) -> None:
    """Rewrite the report for its outcome, and attach the case's record as `report.truestep`."""
    case = case_of(item)
    is_set_up = report.when == "setup" and error is None
    if case is None or is_set_up or report.when == "teardown":
        return
    device = item.stash.get(DEVICE, None)
    outcome, reason = _outcome(error, report, device)
    record = _record(run, item, case, device)
    record.update(outcome=outcome, seconds=round(report.duration, 3), reason=reason)
    if device and (outcome == "failed" or device.keeps_curves):
        record.update(layers=device.verdict.layers, curves=_curves(device))
    if device and device.throughput:
        record["throughput"] = device.throughput
    if device and device.damage:
        record["damage"] = device.damage
    if outcome in ("known", "unsupported") or isinstance(error, TargetStopped):
        report.outcome = "skipped"
        report.longrepr = (str(item.path), (item.location[1] or 0) + 1, f"{outcome}: {reason}")
        record["quiet"] = isinstance(error, TargetStopped)
    elif outcome != "passed":
        record["rerun"] = rerun_command(run, item, case)
        footer = [f"rerun: {record['rerun']}"]
        if outcome == "failed" and device and not run.client(case.scope).planted:
            footer[:0] = _keep(run, case, device, record)
        if isinstance(error, Mismatch | WorkerError | SetupError):
            report.longrepr = "\n  ".join([reason, *footer])
        else:
            report.sections.append(("truestep", "\n".join(footer)))
    report.truestep = record  # type: ignore[attr-defined]


def _keep(run: Run, case: Case, device: Device, record: dict[str, Any]) -> list[str]:
    """Keep the traces and a bundle of them, and return the lines that say where."""
    judged = [Path(view["folder"]) for view in device.failed_check.get("traces", ())]
    try:
        traces = with_ancestors([*device.traces, *judged])
        kept = run.workdir.keep_failure(record["id"], traces)
        line = write_bundle(kept, record, case.specs[0].to_json(), device.failed_check)
    except OSError as error:  # the failure itself must still be told
        return [f"no traces were kept: {error.strerror or error}"]
    record["bundle"] = str(bundle_of(kept))
    return [f"traces: {kept}", line] if traces else [line]


def _outcome(
    error: BaseException | None, report: pytest.TestReport, device: Device | None
) -> tuple[str, str]:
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


def _curves(device: Device) -> dict[str, list[tuple[int, float]]]:
    curves = dict(device.verdict.curves)
    for number, trace in enumerate([] if device.keeps_curves else device.traces.values(), 1):
        label = "target" if len(device.traces) == 1 else f"run {number}"
        curves[label] = [(s.number, s.loss) for s in trace.steps if s.loss is not None]
    # JSON has no NaN.
    finite = {k: [point for point in v if math.isfinite(point[1])] for k, v in curves.items()}
    return {label: points for label, points in finite.items() if points}


def _record(run: Run, item: pytest.Item, case: Case, device: Device | None) -> dict[str, Any]:
    scope = case.scope
    backend = run.client(scope).backend
    record: dict[str, Any] = {
        "id": case_id(item),
        "suite": suite_of(item),
        "target": scope.selection.name,
        "config": scope.config.name,
        "workload": case.specs[0].workload,
        "settings": settings_of(case.specs),
        "findings": [],
        "backend": backend and dataclasses.asdict(backend),
    }
    if device is None:
        return record
    verdict, traces = device.verdict, list(device.traces.values())
    graphs = (f"{scope.name} {graph}".encode() for graph in device.graphs if scope.compiles)
    return {
        **record,
        "findings": [dataclasses.asdict(finding) for finding in verdict.findings],
        "judged": verdict.judged,
        "not_judged": verdict.blind,
        "closest": round(verdict.closest, 3),
        "smallest_caught": {s: float(f"{e:.2g}") for s, e in verdict.smallest_caught.items()},
        "steps_unlike_the_twin": verdict.steps_unlike_the_twin,
        "bit_exact": verdict.bit_exact,
        "numerics": traces[0].numerics.describe() if traces else None,
        "from_plugin": [
            f for f in (*case.specs[0].needs(), *case.needs) if f in scope.config.from_plugin
        ],
        "notes": [*device.notes, *(note for trace in traces for note in trace.notes)],
        "graphs": sorted(hashlib.sha256(graph).hexdigest()[:12] for graph in graphs),
        "known_hit": [entry.origin for entry in device.known_hit],
    }
