"""`truestep judge`: a bundle's check again, with neither the device nor its SDK."""

from __future__ import annotations

import contextlib
import dataclasses
import json
import os
import re
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

from truestep import optimizers
from truestep.accelerators.known import NO_GPUS
from truestep.errors import SetupError, Unsupported, WorkerError
from truestep.findings import imitated
from truestep.frontends.live.terminal import runs_on
from truestep.imports import top_package
from truestep.protocol.checks import CHECK_IDS
from truestep.protocol.messages import Ask, ReplyT, Request, WorkerSettings
from truestep.protocol.requests import Compare, Survey
from truestep.results.storage.bundle import OUTPUTS_FILE, Bundle, FailedCheck
from truestep.runs.judging.diagnose import diagnosed
from truestep.runs.judging.messages import describe_findings, place
from truestep.runs.judging.repeats import as_intermittent
from truestep.runs.planning.own_models import Catalog, OwnModel, as_stored
from truestep.runs.planning.registry import Registry
from truestep.runs.running.process import Worker
from truestep.runs.running.screen import printable
from truestep.runs.running.workdir import Workdir, new_run_folder
from truestep.target import WorkloadInfo
from truestep.trace import Trace, TraceFile
from truestep.worker.host import limits
from truestep.workloads.catalog import BUILT_IN

_NAME = re.compile(r"\w+", re.ASCII)
_TORCHS_OPTIMIZER = re.compile(r"torch\.optim(\.[a-z]\w*)?:[A-Z]\w*", re.ASCII)
_SECONDS = 3600.0
# Entries of a transformers config that name code, or other files.
_ACTIVE_KEYS = re.compile(r"^_|auto_map|implementation|quantization|_weights$|_files$|custom")
_MALFORMED = (AttributeError, LookupError, OSError, RecursionError, TypeError, ValueError)


def judge_again(
    path: Path, workload: str | None, python: str, say: Callable[[str], None], optimizer: str = ""
) -> int:
    """Judge a bundle again. Return 1 if the failure stands, and 0 if this machine finds nothing."""
    with Bundle(path) as bundle, tempfile.TemporaryDirectory(prefix="truestep-") as temporary:
        workdir = Workdir(new_run_folder(Path(temporary)), "judge")
        try:
            status, lines = _judge(bundle, workdir, workload, python, optimizer)
        except _MALFORMED as error:
            raise bundle.malformed(error) from None
        except (WorkerError, Unsupported) as error:
            raise SetupError(printable(f"{path} cannot be judged: {error}")) from None
    for line in lines:
        say(printable(line))
    return status


def _judge(
    bundle: Bundle, workdir: Workdir, own: str | None, python: str, optimizer: str
) -> tuple[int, list[str]]:
    case, folder, registry = bundle.manifest, workdir.new("traces"), Registry()
    lines = [case.id, f"recorded: {case.target} {runs_on(case.backend)}"]
    if case.check and case.check.check not in CHECK_IDS:
        raise bundle.refusal(f"{case.check.check!r} is not one of truestep's checks")
    bundle.unpack(folder)
    check = case.check and case.check.moved(lambda name: folder / _name(str(name)))
    why = _beyond_a_cpu(check) if check else "this check watches the device itself"
    if why or not check:
        return 1, [*lines, f"not judged again, since {why}; it said:", case.reason]
    named = registry.workloads.get(own.lower()) if own else None
    with _reference(workdir, python, named, offline=not own) as ask:

        def surveyed(model: OwnModel) -> WorkloadInfo:
            return ask(Survey(model.unsurveyed(workdir.new("sources"))))

        info = Catalog(registry.workloads, Path.cwd(), surveyed)[own] if own else None
        for file in folder.glob("*/trace.json"):
            _make_safe(bundle, file.parent, info, optimizer)
        settings = dict(check.settings)
        if "feed" in settings:  # where a long check reports its progress
            settings["feed"] = str(workdir.made("feeds"))
        request = Compare(check.check, check.traces, settings, check.imitating)
        verdict = ask(request)
        findings = [f for f in verdict.findings if (f.stage, f.step, f.tensor) not in check.known]
        if not findings:
            found = f"judged again: nothing differs in {verdict.judged} tensors; it said:"
            return 0, [*lines, found, case.reason]
        # The first release kept the modules' outputs inside the trace.
        outputs = (check.outputs or check.traces[0].folder) / OUTPUTS_FILE
        calls = check.calls and Compare("operators", (check.calls,))
        broken_rules: tuple[str, ...] = ()
        if case.recurrence and case.recurrence.repeats is False:
            verdict.findings = as_intermittent(findings, case.recurrence)
        else:
            verdict.findings, broken_rules = diagnosed(
                ask,
                request,
                findings,
                lambda step: outputs if outputs.exists() else None,
                lambda first: ask(calls).findings if calls else (),
            )
    where = place(f"{case.target}:{case.config}", case.backend)
    subject = Trace.read(check.traces[0].folder)
    told = describe_findings(verdict, check.what, where, subject, broken_rules, case.recurrence)
    return 1, [*lines, "judged again:", told]


def _beyond_a_cpu(check: FailedCheck) -> str:
    first = check.traces[0].folder
    workload = TraceFile.read(first).workload
    if check.check == "export" and not (first / "export/model.safetensors").exists():
        return "the export is not one safetensors file"
    if workload.name in {info.name for info in BUILT_IN} and workload.arguments != "{}":
        return "it trained on a corpus that the bundle does not hold"
    return ""


def _name(text: str) -> str:
    if not _NAME.fullmatch(text):
        raise ValueError(f"{text} is not a plain name")
    return text


def _make_safe(bundle: Bundle, trace: Path, own: WorkloadInfo | None, optimizer: str) -> None:
    """Leave nothing in a trace that names code, or a path outside it."""
    record = TraceFile.read(trace)
    info = own or next((info for info in BUILT_IN if info.name == record.workload.name), None)
    if info is None:
        raise SetupError(
            f"{bundle.path} is of the model {printable(repr(record.workload.summary))}, and no "
            "code that a bundle names is run; give your copy of that model with --workload"
        )
    for name in record.states:
        _name(name)
    if record.resumed_from and int(_name(record.resumed_from)) >= int(trace.name):
        raise ValueError("a trace resumes a later one")
    spec = record.spec.replace(
        optimizer_class=_optimizer(bundle, record.spec.optimizer_class, optimizer)
    )
    dataclasses.replace(record, spec=spec, workload=as_stored(info, record.workload)).write(trace)
    if (config := trace / "export/config.json").exists():
        entries = json.loads(config.read_bytes()).items()
        config.write_text(json.dumps({k: v for k, v in entries if not _ACTIVE_KEYS.search(k)}))


def _optimizer(bundle: Bundle, named: str, own: str) -> str:
    if named and own:
        module, colon, name = own.rpartition(":")
        file = Path(module if module.endswith(".py") else f"{module}.py").expanduser().absolute()
        return f"{file if file.exists() else module}{colon}{name}"
    if named and not _TORCHS_OPTIMIZER.fullmatch(named):
        raise SetupError(
            f"{bundle.path} is of the optimizer {printable(repr(named))}, and no code that a "
            "bundle names is run; give your copy of that class with --optimizer MODULE:CLASS"
        )
    return named


@contextlib.contextmanager
def _reference(
    workdir: Workdir, python: str, named: WorkloadInfo | None, offline: bool
) -> Iterator[Ask]:
    references = [*(o.rule for o in optimizers.added()), *([named.factory] if named else [])]
    references += [imitation.model for imitation in imitated.added()]
    boot = workdir.stage(map(top_package, references))
    settings = WorkerSettings(
        threads=limits.cores(),
        environment={**NO_GPUS, **({"HF_HUB_OFFLINE": "1"} if offline else {})},
        optimizers=optimizers.added(),
        imitations=imitated.added(),
    )
    program = os.path.join(python, "bin", "python") if os.path.isdir(python) else python
    worker = Worker("the reference", [program, str(boot)], workdir.new("workers"), settings)

    def ask(request: Request[ReplyT]) -> ReplyT:
        return worker.receive(worker.send(request), _SECONDS)[0]

    try:
        yield ask
    finally:
        worker.stop(force=True)
