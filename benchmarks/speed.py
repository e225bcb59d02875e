"""How long a verdict takes, each time as a ratio to something that runs beside it.

    python benchmarks/speed.py [--pairs N] [--target TARGET] [NAME ...]

Each ratio is the median of three pairs. `bert` downloads BERT-base. `quick`, `parallel` and `lora`
take the release from this repository's history. The exit status is 1 if a run fails or a verdict
differs. A goal that is missed is only printed.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import psutil
from cost import cost_of

REPOSITORY = Path(__file__).resolve().parents[1]
MODELS = str(REPOSITORY / "benchmarks/speed_models.py")
RELEASE = "05fada5"
TARGETS = "ipu", "cpu", "deepspeed", "cerebras"
RUN = sys.executable, "-m", "truestep", "run"
LARGE_CASE = "--target=cpu:eager", "-k", "test_loss_gradients_and_update"
BERT = "google-bert/bert-base-uncased"


def shown(title, *words, **more):
    cost = cost_of(*words, **more)
    print(f"  {title}: {cost}", flush=True)
    return cost


def goal(what, figure, most=None, least=None):
    is_met = figure <= most if most else figure >= least
    wanted = f"at most {most:.3g}" if most else f"at least {least:.3g}"
    print(f"{what}: {figure:.2f} ({wanted}: {'met' if is_met else 'missed'})", flush=True)


def as_released(folder):
    """The variables under which Python runs the release."""
    archive = subprocess.check_output(["git", "archive", RELEASE], cwd=REPOSITORY)
    subprocess.run(["tar", "-x", "-C", folder], input=archive, check=True)
    roots = [str(folder / name) for name in ("harness", "plugins", "suites")]
    subprocess.run([sys.executable, "-m", "compileall", "-q", *roots], check=True)
    return {"PYTHONPATH": os.pathsep.join(roots)}


def verdicts_in(results):
    cases = json.loads(results.read_bytes())["cases"]
    return {case["id"]: case["outcome"] for case in cases if case["outcome"] != "unsupported"}


def pairs(one, other):
    """Each takes its turn, so that a machine's changing speed meets both."""
    return [(one(), other()) for _ in range(given.pairs)]


def ratio(measured, field):
    return statistics.median(getattr(one, field) / getattr(other, field) for one, other in measured)


def bert(folder):
    from huggingface_hub import snapshot_download

    snapshot_download(BERT, allow_patterns=["config.json", "model.safetensors"])
    measured = pairs(
        partial(shown, "today", *RUN, f"--workload=hf:{BERT}", *LARGE_CASE),
        partial(shown, "the bare arithmetic", sys.executable, MODELS, "arithmetic", BERT),
    )
    goal("BERT-base, CPU time against the arithmetic", ratio(measured, "cpu_seconds"), 1.3)
    goal("BERT-base, GB of disk", max(now.disk for now, _ in measured) / 1e9, 1.5)


def first(folder):
    case = "--target=cpu:eager", "-k", "test_gradients and fp32-sgd"
    for model in ("perceptron", "small_llama"):
        measured = pairs(
            partial(shown, "a first verdict", *RUN, f"--workload={MODELS}:{model}", *case),
            partial(shown, "one step in a script", sys.executable, MODELS, "step", model),
        )
        goal(f"{model}, CPU time against a script", ratio(measured, "cpu_seconds"), 2.5)


def quick(folder, *options, least=1.5):
    released, results = as_released(folder), [folder / "then.json", folder / "now.json"]

    def today(*words):
        verdicts = verdicts_in(results[0])
        only = [f"--truestep-case={id}" for id in verdicts]
        cost = shown("today", *words, *only, f"--truestep-json={results[1]}")
        if differing := verdicts_in(results[1]).items() ^ verdicts.items():
            raise SystemExit(f"these differ: {sorted(differing)}")
        return cost

    for target in given.target or TARGETS:
        words = *RUN, f"--target={target}", *options
        if target == "cerebras":
            python = subprocess.check_output([REPOSITORY / "scripts/cerebras-env"], text=True)
            words = *words, f"--target-python={python.strip()}"
        then = partial(shown, RELEASE, *words, f"--truestep-json={results[0]}", **released)
        faster = ratio(pairs(then, partial(today, *words)), "seconds")
        goal(f"{' '.join([target, *options])}, times faster than {RELEASE}", faster, least=least)


def parallel(folder):
    quick(folder, "-n", "2", least=1.25)


def lora(folder):
    words = *RUN, f"--workload={MODELS}:lora_1b", *LARGE_CASE
    then = partial(shown, RELEASE, *words, **as_released(folder))
    measured = pairs(partial(shown, "today", *words), then)
    goal(
        f"LoRA on 1 billion weights, CPU time against {RELEASE}",
        ratio(measured, "cpu_seconds"),
        0.5,
    )
    goal("and its memory", ratio(measured, "memory"), 2 / 3)


def waiting(folder):
    script = sys.executable, Path(MODELS).with_name("guard_jobs.py"), "32", "2", "400"
    words = sys.executable, "-m", "truestep", "watch", "--steps=300", "--", *script
    with psutil.Popen(words, cwd=folder, stdout=subprocess.DEVNULL) as command:
        while command.status() != psutil.STATUS_ZOMBIE:
            time.sleep(0.5)
        seconds = sum(command.cpu_times()[:2])
    if command.returncode:
        raise SystemExit(f"watch ended with status {command.returncode}")
    goal("watch's own process over 300 steps, CPU s", seconds, 2)


if __name__ == "__main__":
    known = {own.__name__: own for own in (bert, first, quick, parallel, lora, waiting)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join(known))
    parser.add_argument("--pairs", type=int, default=3)
    parser.add_argument("--target", action="append", choices=TARGETS)
    given = parser.parse_args()
    if unknown := set(given.names) - set(known):
        parser.error(f"there is no benchmark {min(unknown)}; choose from {', '.join(known)}")
    for name in given.names or known:
        with tempfile.TemporaryDirectory() as temporary:
            known[name](Path(temporary))
