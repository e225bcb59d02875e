"""The requests that the reference worker answers, each of which it hands to the engine."""

from __future__ import annotations

import torch

from truestep.engine.causes import attribution, explain, modules
from truestep.engine.checks.catalog import compare as run_check
from truestep.engine.checks.kernels import traces
from truestep.engine.checks.links.script import verdict_on
from truestep.findings import Verdict
from truestep.protocol import requests
from truestep.protocol.watched import JudgeScript, ScriptVerdict
from truestep.worker.rank import Rank


def compare(this: Rank, request: requests.Compare) -> Verdict:
    return run_check(request, this.threads)


def diagnose(this: Rank, request: requests.Diagnose) -> requests.Diagnosis:
    return explain.diagnose(request, this.threads)


def attribute(this: Rank, request: requests.Attribute) -> requests.Attributed:
    return attribution.attribute(request, this.threads)


def find_module(this: Rank, request: requests.FindModule) -> requests.Diagnosis:
    return modules.first_to_differ(request, this.threads)


def write_repeats(this: Rank, request: requests.WriteRepeats) -> requests.Done:
    return traces.write_repeats(request)


def judge_script(this: Rank, request: JudgeScript) -> ScriptVerdict:
    torch.set_num_threads(this.threads)
    return verdict_on(request)
