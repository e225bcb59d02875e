"""`truestep judge`: a bundle's check again, with neither the device nor its SDK."""

from __future__ import annotations

import contextlib
import dataclasses
import json
import os
import re
import tempfile
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

from truestep.errors import SetupError, Unsupported, WorkerError
from truestep.findings import Verdict, in_order
from truestep.imports import top_package
from truestep.judging.messages import describe_findings
from truestep.planning import capacity
from truestep.planning.own_models import Catalog, OwnModel
from truestep.planning.registry import Registry
from truestep.report.terminal import runs_on
from truestep.running.logs import printable
from truestep.running.process import Worker
from truestep.running.workdir import Workdir, new_run_folder
from truestep.storage.bundle import Bundle
from truestep.target import Backend, WorkloadInfo
from truestep.trace import Trace
from truestep.workloads.catalog import BUILT_IN

Ask = Callable[..., Any]
_CHECK = re.compile(r"truestep\.reference\.[a-z_]+:judge_[a-z_]+")
_NAME = re.compile(r"\w+", re.ASCII)
_SECONDS = 3600.0
# Entries of a transformers config that name code, or other files.
_ACTIVE_KEYS = re.compile(r"^_|auto_map|implementation|quantization|_weights$|_files$|custom")
_MALFORMED = (AttributeError, LookupError, OSError, RecursionError, TypeError, ValueError)


def judge_again(path: Path, workload: str | None, python: str, say: Callable[[str], None]) -> int:
    """1 if the failure stands, and 0 if this machine finds nothing."""
    with Bundle(path) as bundle, tempfile.TemporaryDirectory(prefix="truestep-") as temporary:
        workdir = Workdir(new_run_folder(Path(temporary)), "judge")
        try:
            status, lines = _judge(bundle, workdir, workload, python)
        except _MALFORMED as error:
            raise bundle.refusal(
                f"its contents are not as truestep writes them ({error!r})"
            ) from None
        except (WorkerError, Unsupported) as error:
            raise SetupError(printable(f"{path} cannot be judged: {error}")) from None
    for line in lines:
        say(printable(line))
    return status


def _judge(bundle: Bundle, workdir: Workdir, own: str | None, python: str) -> tuple[int, list[str]]:
    case, check, folder = bundle.manifest, bundle.manifest["check"], workdir.new("traces")
    backend, where = case["backend"], f"{case['target']}:{case['config']}"
    lines = [str(case["id"]), f"recorded: {case['target']} {runs_on(Backend(**backend))}"]
    if check and not _CHECK.fullmatch(check["check"]):
        raise bundle.refusal(f"{check['check']!r} is not one of truestep's checks")
    bundle.unpack(folder)
    if why := _beyond_a_cpu(bundle, folder):
        return 1, [*lines, f"not judged again, since {why}; it said:", str(case["reason"])]
    catalog = Registry().workloads if own else {}
    named = catalog.get(own.lower()) if own else None
    with _reference(workdir, python, named, offline=not own) as ask:
        info = own and Catalog(catalog, Path.cwd(), lambda m: _surveyed(ask, m, workdir))[own]
        for trace in folder.iterdir():
            _make_safe(bundle, trace, info or None)
        views = [
            {**view, "folder": str(folder / _name(view["folder"]))} for view in check["traces"]
        ]
        settings = dict(check["settings"])
        if "feed" in settings:  # where a long check reports its progress
            settings["feed"] = tempfile.mkdtemp(dir=workdir.run)
        request = {"check": check["check"], "traces": views, "settings": settings}
        verdict = Verdict.from_json(ask("truestep.reference.checks:judge", **request))
        known = {tuple(place) for place in check["known"]}
        verdict.findings = [f for f in verdict.findings if (f.stage, f.step, f.tensor) not in known]
        if not verdict.findings:
            found = f"judged again: nothing differs in {verdict.judged} tensors; it said:"
            return 0, [*lines, found, str(case["reason"])]
        _diagnose(ask, request, verdict, any(finding["module"] for finding in case["findings"]))
    where += "" if backend["hardware"] else f" [{backend['name']}]"
    subject = Trace.read(Path(views[0]["folder"]))
    return 1, [*lines, "judged again:", describe_findings(verdict, check["what"], where, subject)]


def _beyond_a_cpu(bundle: Bundle, folder: Path) -> str:
    check = bundle.manifest["check"]
    if not check:
        return "this check watches the device itself"
    first = folder / _name(check["traces"][0]["folder"])
    workload = Trace.read(first).workload
    if check["check"].endswith("_export") and not (first / "export/model.safetensors").exists():
        return "the export is not one safetensors file"
    if workload.name in {info.name for info in BUILT_IN} and workload.arguments != "{}":
        return "it trained on a corpus that the bundle does not hold"
    return ""


def _name(text: str) -> str:
    if not _NAME.fullmatch(text):
        raise ValueError(f"{text} is not a plain name")
    return text


def _make_safe(bundle: Bundle, trace: Path, own: WorkloadInfo | None) -> None:
    """Leave nothing in a trace that names code, or a path outside it."""
    data = json.loads((trace / "trace.json").read_bytes())
    given = data["workload"]
    info = own or next((info for info in BUILT_IN if info.name == given["name"]), None)
    if info is None:
        raise SetupError(
            f"{bundle.path} is of the model {printable(repr(given['summary']))}, and no code that "
            "a bundle names is run; give your copy of that model with --workload"
        )
    for name in (*data["states"], *(str(e["batch"]) for e in data["steps"] + data["evaluations"])):
        _name(name)
    if data["resumed_from"] and int(_name(data["resumed_from"])) >= int(trace.name):
        raise ValueError("a trace resumes a later one")
    data["workload"] = dataclasses.asdict(info)
    (trace / "trace.json").write_text(json.dumps(data), encoding="utf-8")
    if (config := trace / "export/config.json").exists():
        entries = json.loads(config.read_bytes()).items()
        config.write_text(json.dumps({k: v for k, v in entries if not _ACTIVE_KEYS.search(k)}))


@contextlib.contextmanager
def _reference(
    workdir: Workdir, python: str, named: WorkloadInfo | None, offline: bool
) -> Iterator[Ask]:
    boot = workdir.stage([top_package(named.factory)] if named else [])
    settings = {
        **{"distributed": False, "ranks": 1, "nodes": 1, "threads": capacity.cores()},
        "environment": {"HF_HUB_OFFLINE": "1"} if offline else {},
    }
    program = os.path.join(python, "bin", "python") if os.path.isdir(python) else python
    worker = Worker("the reference", [program, str(boot)], workdir.new("workers"), settings)

    def ask(function: str, **arguments: Any) -> Any:
        return worker.receive(worker.send(function, **arguments), _SECONDS)[0]

    try:
        yield ask
    finally:
        worker.stop(force=True)


def _surveyed(ask: Ask, model: OwnModel, workdir: Workdir) -> WorkloadInfo:
    info = model.unsurveyed(workdir.new("sources"))
    workload = dataclasses.asdict(info)
    found = ask("truestep.worker.survey:survey", workload=workload, title=info.summary)
    arguments = {**json.loads(info.arguments), **found.pop("arguments")}
    return WorkloadInfo.from_json({**workload, **found, "arguments": json.dumps(arguments)})


def _diagnose(ask: Ask, request: Mapping[str, Any], verdict: Verdict, has_outputs: bool) -> None:
    first, *rest = in_order(verdict.findings)
    with contextlib.suppress(Unsupported, WorkerError):  # the failure itself must still be told
        listed = [dataclasses.asdict(finding) for finding in verdict.findings]
        hint = ask("truestep.diagnosis.explain:likely_cause", findings=listed, **request)
        first = dataclasses.replace(first, hint=first.hint or hint)
        where = {"folder": request["traces"][0]["folder"], "number": first.step}
        if has_outputs and (found := ask("truestep.diagnosis.modules:first_to_differ", **where)):
            hint = first.hint or found["cause"]
            first = dataclasses.replace(first, module=found["module"], hint=hint)
    verdict.findings = [first, *rest]
