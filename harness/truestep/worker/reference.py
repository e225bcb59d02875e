"""The requests that the reference worker answers, for which it opens files and sets threads."""

from __future__ import annotations

import re
from pathlib import Path

import torch

from truestep.capture.tape.samples import StoredCalls
from truestep.codec import decode
from truestep.engine.causes import attribution, explain, modules
from truestep.engine.causes.evidence import Evidence
from truestep.engine.checks.catalog import CHECKS
from truestep.engine.checks.kernels.built_script import repeat_built
from truestep.engine.checks.kernels.operators import judge_calls
from truestep.engine.checks.kernels.script import repeat_script
from truestep.engine.checks.links.record import Script
from truestep.engine.checks.script import verdict_on
from truestep.engine.oracles.imitations import imitating
from truestep.engine.oracles.model import CpuModel
from truestep.engine.readers.snapshots import call_logs
from truestep.engine.readers.watched import read_jobs
from truestep.errors import SetupError, unknown
from truestep.findings import Verdict, in_order
from truestep.imports import resolve
from truestep.protocol import requests
from truestep.protocol.chance import DRAWS
from truestep.protocol.channel import Channel
from truestep.protocol.feed import CurvePoint, announce
from truestep.protocol.tensorfile import TensorFile
from truestep.protocol.watched import JudgeScript, ScriptVerdict, WatchSettings
from truestep.trace import Trace
from truestep.worker.chance.draws_script import draws_script
from truestep.worker.rank import Rank
from truestep.workloads.kernels.collect import examples_file
from truestep.workloads.threads import use_threads


def _models(this: Rank, request: requests.Compare) -> list[CpuModel]:
    traces = [Trace.read(view.folder).only(list(view.steps)) for view in request.traces]
    models = list(map(imitating(request.imitating), traces))
    use_threads(models[-1].exact, this.threads)
    return models


def compare(this: Rank, request: requests.Compare) -> Verdict:
    if request.check not in CHECKS and ":" not in request.check:
        raise unknown("check", request.check, CHECKS)
    check, settings = CHECKS.get(request.check) or resolve(request.check), dict(request.settings)
    if request.check in CHECKS and (feed := settings.get("feed")):
        settings["feed"] = lambda *point: announce(Path(feed), CurvePoint(*point))
    return check(*_models(this, request), **settings)


def _evidence(this: Rank, request: requests.Diagnose | requests.Attribute) -> Evidence:
    asked = request.comparison
    return Evidence(asked.check, _models(this, asked), asked.settings, in_order(request.findings))


def diagnose(this: Rank, request: requests.Diagnose) -> requests.Diagnosis:
    return explain.diagnose(_evidence(this, request))


def attribute(this: Rank, request: requests.Attribute) -> requests.Attributed:
    return attribution.attribute(_evidence(this, request))


def find_module(this: Rank, request: requests.FindModule) -> requests.Diagnosis:
    cpu = CpuModel(Trace.read(request.trace))
    use_threads(cpu.exact, this.threads)
    return modules.first_to_differ(
        cpu, request.number, TensorFile.open(request.file), request.tapped
    )


def collect_examples(this: Rank, request: requests.CollectExamples) -> requests.Returned:
    return requests.Returned(str(examples_file(request.level, request.cache)))


def sift_calls(this: Rank, request: requests.SiftCalls) -> Verdict:
    torch.set_num_threads(1)  # the calls are small
    verdict = Verdict()
    for file in sorted(request.folder.glob("*.json")):
        log = StoredCalls.read(stem := file.with_suffix(""))
        verdict.absorb(own := judge_calls({stem.name: log}, 1, request.numerics))
        wrong = log.only([int(finding.call.rpartition("#")[2]) for finding in own.findings])
        for part in request.folder.glob(f"{stem.name}.*"):
            part.unlink()
        if own.findings:
            wrong.write(stem)
    return verdict


def write_repeats(this: Rank, request: requests.WriteRepeats) -> requests.Done:
    trace = Trace.read(request.trace)
    logs = call_logs(stem for step in trace.steps for stem in trace.calls(step.number))
    for finding in request.findings:
        name = "repeat_" + re.sub(r"\W", "_", finding.operator.partition(".")[2])
        if finding.call.startswith(DRAWS):
            Path(request.folder, f"{name}.py").write_text(draws_script(trace, finding), "utf-8")
            continue
        if (log := logs.get(finding.call.rpartition("#")[0])) is None:
            raise SetupError(f"the finding on {finding.tensor} is of no call in these logs")
        script = repeat_script if log.samples.calls[0].way == "eager" else repeat_built
        text, data = script(log, finding, f"{name}.pt", trace.numerics)
        torch.save(data, Path(request.folder, f"{name}.pt"))
        Path(request.folder, f"{name}.py").write_text(text, encoding="utf-8")
    return requests.Done()


def judge_script(this: Rank, request: JudgeScript) -> ScriptVerdict:
    torch.set_num_threads(this.threads)
    resumed, other = (scripts_in(own) if own else [] for own in (request.resumed, request.other))
    return verdict_on(scripts_in(request.folder), resumed, other)


def scripts_in(folder: Path) -> list[Script]:
    def keep(name: str, data: object) -> None:
        torch.save(data, folder / name)

    asked = decode(WatchSettings, Channel(folder).get("settings")).steps
    return [Script(ranks, asked, keep) for ranks in read_jobs(folder)]
