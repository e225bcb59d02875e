"""Does `hf:TYPE:shrunk` get a gradient verdict, for every model type that transformers has?

    python benchmarks/model_sweep.py [--keep FOLDER [--again]] [--precision bf16] [TYPE ...]

Each type is surveyed, trained on `cpu:eager` and judged by the workers' own handlers, with and
without recompute, in a fork of one warm process. With --keep, a later run goes on where this one
stopped, and --again repeats every type that did not pass. The exit status is 1 if fewer than 90%
get a verdict, or if a type fails that FAULTS does not explain.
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
from truestep.planning.own_models import OwnModel
from truestep.protocol.requests import Survey
from truestep.worker.survey import survey
from truestep.workloads.pretrained.tasks import classes_for

MAPPINGS = (
    *("CAUSAL_LM", "MASKED_LM", "SEQ_TO_SEQ_CAUSAL_LM", "SEQUENCE_CLASSIFICATION"),
    *("IMAGE_CLASSIFICATION", "CTC", "SPEECH_SEQ_2_SEQ"),
)
FAULTS = {
    "transformers_phimoe_estimator": ["phimoe"],
    "transformers_yoso_backward": ["yoso"],
}
"""By script in examples/faults/, the types in which it shows a fault without truestep."""
GOAL, CPU_SECONDS = 0.9, 60


def judge(model_type, arguments, folder):
    """The outcome is "passed", "failed" or "missed"."""
    bench, model = Bench(folder), OwnModel(f"hf:{model_type}:shrunk", "swept", folder)
    info = survey(bench.rank, Survey(model.unsurveyed(folder)))
    result = {"outcome": "passed", "why": "", "remarks": info.remarks, "closest": 0.0}
    plain = RunSpec(info.name, arguments.precision, seed=arguments.seed)
    is_taped = bool(info.obstacle) or "routing" in info.traits
    recomputes = "blocks" in info.traits and "unrecomputable" not in info.traits
    for spec in [plain, *[plain.replace(recompute=True)] * recomputes]:
        trace = bench.train(spec, workload=info, steps=1, tape=is_taped)
        verdict = bench.compare("gradients", trace)
        result["closest"] = max(result["closest"], verdict.closest)
        if verdict.findings:
            first = in_order(verdict.findings)[0]
            way = "with recompute, " * spec.recompute
            size = f", {first.error:.2g} against {first.limit:.2g}" if first.limit else ""
            why = f"{way}{len(verdict.findings)} findings: {first.tensor} {first.kind}{size}"
            return {**result, "outcome": "failed", "why": why}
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
    explained = {name: script for script, names in FAULTS.items() for name in names}
    counts = collections.Counter(result["outcome"] for result in results.values())
    for name, result in results.items():
        if result["outcome"] != "passed":
            script = f" (examples/faults/{explained[name]}.py)" if name in explained else ""
            print(f"{result['outcome']} {name}: {result['why']}{script}")
    alarms = [n for n, r in results.items() if r["outcome"] == "failed" and n not in explained]
    judged = counts["passed"] + counts["failed"] - len(alarms)
    idle = sum("no gradient" in " ".join(r.get("remarks", ())) for r in results.values())
    print(
        f"transformers {transformers.__version__}: {judged} of {len(results)} types judged "
        f"({judged / len(results):.1%}); {counts['passed']} passed, "
        f"{counts['failed'] - len(alarms)} show a confirmed fault, {len(alarms)} failed "
        f"unexplained, {counts['missed']} missed; in {idle}, some parameter got no gradient; "
        f"{sum(result['seconds'] for result in results.values()):.0f} CPU seconds"
    )
    return int(bool(alarms) or judged < GOAL * len(results))


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("types", nargs="*", help="by default, all")
    parser.add_argument("--keep", type=Path, help="a folder for each type's result")
    parser.add_argument("--again", action="store_true")
    parser.add_argument("--precision", default="fp32", choices=["fp32", "bf16"])
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    every = sorted({name for mapping in MAPPINGS for name in classes_for(mapping)})
    if unknown := set(arguments.types) - set(every):
        parser.error(f"transformers' mappings have no type {', '.join(sorted(unknown))}")
    results = {}
    with tempfile.TemporaryDirectory() as scratch:
        judge("llama", arguments, Path(scratch))  # so that no fork pays for lazy imports
        folder = arguments.keep or Path(scratch)
        folder.mkdir(parents=True, exist_ok=True)
        for name in arguments.types or every:
            file = folder / f"{name}.{arguments.precision}.{arguments.seed}.json"
            kept = json.loads(file.read_text()) if file.exists() else None
            if not kept or (arguments.again and kept["outcome"] != "passed"):
                in_a_fork(name, arguments, file)
            results[name] = json.loads(file.read_text())
    return summarize(results)


if __name__ == "__main__":
    sys.exit(main())
