"""Does `hf:TYPE:shrunk` get a gradient verdict, for every model type that transformers has?

    python benchmarks/model_sweep.py [--keep FOLDER [--again]] [--precision bf16]
        [--only-objective] [TYPE ...]

Each type is surveyed, trained on `cpu:eager` and judged by the workers' own handlers, with and
without recompute, in a fork of one warm process, and `objective` probes what its predictions see.
With --keep, a later run goes on where this one
stopped, and --again repeats every type that did not pass. The exit status is 1 if fewer than 90%
get a verdict, or if there is a finding that examples/faults/transformers.toml does not expect.
"""

import argparse
import collections
import json
import multiprocessing
import os
import resource
import sys
import tempfile
import time
import warnings
from pathlib import Path

os.environ["HF_HUB_OFFLINE"] = "1"
sys.path.insert(0, str(Path(__file__).parents[1] / "tests" / "support"))

import transformers.modeling_utils
from in_process import Bench

from truestep import RunSpec
from truestep.findings import in_order
from truestep.protocol.influence import ProbeInfluence
from truestep.protocol.requests import Survey
from truestep.results.storage.known import read_known_failures
from truestep.runs.planning.own_models import OwnModel
from truestep.worker.influence import probe_influence
from truestep.worker.survey import survey
from truestep.workloads.pretrained.tasks import classes_for

MAPPINGS = (
    *("CAUSAL_LM", "MASKED_LM", "SEQ_TO_SEQ_CAUSAL_LM", "SEQUENCE_CLASSIFICATION"),
    *("IMAGE_CLASSIFICATION", "CTC", "SPEECH_SEQ_2_SEQ"),
)
KNOWN = read_known_failures(Path(__file__).parents[1] / "examples" / "faults" / "transformers.toml")
GOAL, CPU_SECONDS = 0.9, 60


def objective_of(bench, spec, info):
    """Warnings count as findings here, so that each must be shown to be real."""
    found = probe_influence(bench.rank, bench.job(spec, workload=info), ProbeInfluence())
    result = {"asked": found.asked, "stated": [leak.note for leak in found.leaks if leak.excuse]}
    for leak in (leak for leak in found.leaks if not leak.excuse):
        finding = leak.finding(found.model)
        entry = next((entry for entry in KNOWN if entry.expects(finding)), None)
        if entry is None:
            why = f"{finding.tensor} {finding.kind} in {finding.module}, by {leak.moved:.2g}"
            return {**result, "outcome": "failed", "why": why}
        result.update(outcome="known", why=f"{entry.reason} ({entry.script})")
    return result


def judge(model_type, arguments, folder):
    """The outcome is "passed", "known", "failed" or "missed"."""
    bench, model = Bench(folder), OwnModel(f"hf:{model_type}:shrunk", "swept", folder)
    info = survey(bench.rank, Survey(model.unsurveyed(folder)))
    result = {"outcome": "passed", "why": "", "remarks": info.remarks, "closest": 0.0}
    plain = RunSpec(info.name, arguments.precision, seed=arguments.seed)
    result.update(objective_of(bench, plain, info))
    if result["outcome"] == "failed" or arguments.only_objective:
        return result
    is_taped = bool(info.obstacle) or "routing" in info.traits
    recomputes = "blocks" in info.traits and "unrecomputable" not in info.traits
    for spec in [plain, *[plain.replace(recompute=True)] * recomputes]:
        trace = bench.train(spec, workload=info, steps=1, tape=is_taped)
        verdict = bench.compare("gradients", trace)
        result["closest"] = max(result["closest"], verdict.closest)
        if new := [f for f in verdict.findings if not any(entry.expects(f) for entry in KNOWN)]:
            first = in_order(new)[0]
            way = "with recompute, " * spec.recompute
            size = f", {first.error:.2g} against {first.limit:.2g}" if first.limit else ""
            why = f"{way}{len(new)} findings: {first.tensor} {first.kind}{size}"
            return {**result, "outcome": "failed", "why": why}
        for entry in (entry for entry in KNOWN if any(map(entry.expects, verdict.findings))):
            result.update(outcome="known", why=f"{entry.reason} ({entry.script})")
        if verdict.judged <= verdict.blind:
            return {**result, "outcome": "missed", "why": "most gradients are lost in rounding"}
    return result


def in_a_fork(model_type, arguments, file):
    def child():
        resource.setrlimit(resource.RLIMIT_CPU, (CPU_SECONDS, CPU_SECONDS))
        warnings.simplefilter("ignore")
        with tempfile.TemporaryDirectory() as folder:
            try:
                result = judge(model_type, arguments, Path(folder))
            except Exception as error:
                why = f"{type(error).__name__}: {' '.join(str(error).split())[:260]}"
                result = {"outcome": "missed", "why": why}
        file.write_text(json.dumps({**result, "seconds": time.process_time()}))

    process = multiprocessing.get_context("fork").Process(target=child)
    process.start()
    process.join()
    if process.exitcode:
        why = f"it crashed or took over {CPU_SECONDS} s (status {process.exitcode})"
        file.write_text(json.dumps({"outcome": "missed", "why": why, "seconds": 0}))


def summarize(results):
    counts = collections.Counter(result["outcome"] for result in results.values())
    for name, result in results.items():
        if result["outcome"] != "passed":
            print(f"{result['outcome']} {name}: {result['why']}")
    judged = counts["passed"] + counts["known"]
    idle = sum("no gradient" in " ".join(r.get("remarks", ())) for r in results.values())
    print(
        f"transformers {transformers.__version__}: {judged} of {len(results)} types judged "
        f"({judged / len(results):.1%}); {counts['passed']} passed, {counts['known']} show a "
        f"known fault, {counts['failed']} failed, {counts['missed']} missed; in {idle}, some "
        f"parameter got no gradient; {sum(r['seconds'] for r in results.values()):.0f} CPU seconds"
    )
    probed = sum(bool(result.get("asked")) for result in results.values())
    stated = sum(bool(result.get("stated")) for result in results.values())
    print(f"objective: {probed} types look up tokens and were probed; {stated} got a note")
    return int(counts["failed"] > 0 or judged < GOAL * len(results))


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("types", nargs="*", help="by default, all")
    parser.add_argument("--keep", type=Path, help="a folder for each type's result")
    parser.add_argument("--again", action="store_true")
    parser.add_argument("--only-objective", action="store_true", help="leave the gradients out")
    parser.add_argument("--precision", default="fp32", choices=["fp32", "bf16"])
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    every = sorted({name for mapping in MAPPINGS for name in classes_for(mapping)})
    if unknown := set(arguments.types) - set(every):
        parser.error(f"transformers' mappings have no type {', '.join(sorted(unknown))}")
    results, part = {}, ".objective" * arguments.only_objective
    with tempfile.TemporaryDirectory() as scratch:
        judge("llama", arguments, Path(scratch))  # so that no fork pays for lazy imports
        folder = arguments.keep or Path(scratch)
        folder.mkdir(parents=True, exist_ok=True)
        for name in arguments.types or every:
            file = folder / f"{name}.{arguments.precision}.{arguments.seed}{part}.json"
            kept = json.loads(file.read_text()) if file.exists() else None
            if not kept or (arguments.again and kept["outcome"] != "passed"):
                in_a_fork(name, arguments, file)
            results[name] = json.loads(file.read_text())
    return summarize(results)


if __name__ == "__main__":
    sys.exit(main())
