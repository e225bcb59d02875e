"""What one target would do on this machine: its devices, what it would judge, and for how long."""

from __future__ import annotations

import collections
import contextlib
import dataclasses
import importlib
import pkgutil
import time
from collections.abc import Iterator, Sequence

from truestep.errors import SetupError, Unsupported, WorkerError
from truestep.features import NOT_OFFERED
from truestep.frontends.live import terminal
from truestep.protocol.requests import Equipment, Inspect
from truestep.runs.judging.device import Device
from truestep.runs.planning.scope import Case, Scope, expand
from truestep.runs.planning.settings import Settings
from truestep.runs.running.postmortem import TimedOut
from truestep.runs.running.run import Run
from truestep.spec import RunSpec
from truestep.testing import Mismatch, assert_gradients_match

_MOST_BUILD_SECONDS = 20
_STEPS = 3


def outlook(settings: Settings, name: str) -> Iterator[str]:
    """The lines on what a target would do here. Each comes as soon as it is known."""
    run = None
    quick = dataclasses.replace(settings, targets=[name], workloads=[], level="quick")
    try:
        run = Run(dataclasses.replace(quick, compile_timeout=_MOST_BUILD_SECONDS), {})
        yield from _lines(run) if run.scopes else ["it has no configuration at the quick level"]
    except (SetupError, Unsupported, WorkerError) as problem:
        yield f"cannot run here: {problem}"
    finally:
        if run:
            run.retire()
            run.close_workdir()


def _lines(run: Run) -> Iterator[str]:
    scope = next((s for s in run.scopes if not s.lacks_devices(s.replicas)), run.scopes[0])
    workers, began = run.client(scope).workers, time.monotonic()
    with workers.on_duty():
        worker = workers.worker(scope, scope.shape(RunSpec()))
        start_seconds = time.monotonic() - began
        assert workers.backend is not None
        yield terminal.runs_on(workers.backend)
        equipment = worker.receive(worker.send(Inspect()), run.settings.timeout)[0]
        yield from _machine(run, equipment)
        by_test = _quick_cases(run.scopes)
        cases = [case for own in by_test.values() for case in own]
        able = [case for case in cases if not _why_not(case)]
        samples = [case for case in by_test["test_gradients"] if not _why_not(case)]
        yield from _left_out(cases)
        configs = ", ".join(dict.fromkeys(case.scope.config.name for case in able)) or "nothing"
        duration = (
            _time(run, able, samples[0], start_seconds) if samples else "no gradient is judged"
        )
        yield f"quick level: {len(able)} cases in {configs}; {duration}"


def _machine(run: Run, equipment: Equipment) -> Iterator[str]:
    selection = run.selections[0]
    if pool := selection.pool:
        devices = f"{len(pool.ids)} to lease ({pool.kind} {', '.join(pool.ids)})"
    else:
        devices = "the launcher hands them out" if selection.launcher else "none to lease"
    yield f"devices: {devices}; cores: {equipment.cores}"
    by_count = collections.defaultdict(list)
    for scope in run.scopes:
        by_count[max(scope.replicas, scope.processes(scope.replicas))].append(scope.config.name)
    yield "ranks: " + "; ".join(f"{n} in {', '.join(names)}" for n, names in by_count.items())
    found, missing = (
        ", ".join(name for name, has in equipment.compilers.items() if has == is_there)
        for is_there in (True, False)
    )
    yield f"compilers: {found or 'none'}" + f"; not found: {missing}" * bool(missing)
    yield "precision: " + ", ".join(f"{key}={value}" for key, value in equipment.precision.items())


def _quick_cases(scopes: Sequence[Scope]) -> dict[str, list[Case]]:
    """The quick level's cases, by the name of their test."""
    suites = importlib.import_module("truestep_suites")
    cases: dict[str, list[Case]] = collections.defaultdict(list)
    for module in pkgutil.iter_modules(suites.__path__, f"{suites.__name__}."):
        for name, test in vars(importlib.import_module(module.name)).items():
            for mark in getattr(test, "pytestmark", ()) if callable(test) else ():
                if mark.name == "truestep_cases":
                    cases[name] += [c for scope in scopes for c in expand(scope, **mark.kwargs)]
    return cases


def _why_not(case: Case) -> str | None:
    return case.scope.lacks_devices(case.scope.replicas) or case.why_not()


def _left_out(cases: Sequence[Case]) -> Iterator[str]:
    """A line for each reason that leaves cases out, but for features that are not offered.

    Those are listed further down the output, with what they would unlock.
    """
    reasons: dict[str, list[str]] = collections.defaultdict(list)
    for case in cases:
        if (why := _why_not(case)) and not why.startswith(NOT_OFFERED):
            reasons[why].append(case.scope.config.name)
    for why, configs in reasons.items():
        yield f"left out: {len(configs)} in {', '.join(dict.fromkeys(configs))}, since {why}"


def _time(run: Run, cases: Sequence[Case], sample: Case, start_seconds: float) -> str:
    """The quick level's duration in words, estimated from one small case.

    That case is run twice, so that the second time is a warm worker's.
    """
    scope, spec, seconds = sample.scope, sample.specs[0], []
    client = run.client(scope)
    graphs = {(case.scope.name, spec.graph()) for case in cases for spec in case.specs}
    by_builds = f"it takes as long as about {len(graphs)} builds"
    if scope.compiles and client.backend and client.backend.hardware:
        return by_builds
    device = Device(client, scope, [], run.cpu, None)
    for seed in (spec.seed, spec.seed + 1):
        began = time.monotonic()
        try:
            steps = _STEPS * spec.device_iterations
            with contextlib.suppress(Mismatch):  # a run says what is wrong, and whether it is known
                assert_gradients_match(device.train(spec.replace(seed=seed), steps=steps))
        except TimedOut:
            return by_builds if scope.compiles else "a first case timed out"
        except (Unsupported, WorkerError) as problem:
            return f"a first case did not run: {str(problem).strip().splitlines()[0]}"
        seconds.append(time.monotonic() - began)
    # Each number of ranks starts a worker, and so does the resume in a new process.
    starts = 1 + len({case.scope.processes(case.scope.replicas) for case in cases})
    total = starts * start_seconds + seconds[0] + len(cases) * seconds[1]
    return f"roughly {total:.0f} s without -n, as one small case took {seconds[1]:.2f} s"
