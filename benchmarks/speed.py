"""How long a verdict takes, each time as a ratio to something that runs beside it.

    python benchmarks/speed.py [bert] [first] [quick] [lora] [parallel]

`bert` downloads BERT-base. It and `quick` take the first release from this repository's history.
The exit status is 1 if a run fails. A goal that is missed is only printed.
"""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from cost import cost_of

REPOSITORY = Path(__file__).resolve().parents[1]
MODELS = str(REPOSITORY / "benchmarks/speed_models.py")
RELEASE = "0398580"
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
    """The variables under which Python runs the first release."""
    archive = subprocess.check_output(["git", "archive", RELEASE], cwd=REPOSITORY)
    subprocess.run(["tar", "-x", "-C", folder], input=archive, check=True)
    roots = [str(folder / name) for name in ("harness", "plugins", "suites")]
    subprocess.run([sys.executable, "-m", "compileall", "-q", *roots], check=True)
    return {"PYTHONPATH": os.pathsep.join(roots)}


def verdicts_in(results):
    cases = json.loads(results.read_bytes())["cases"]
    return {case["id"]: case["outcome"] for case in cases if case["outcome"] != "unsupported"}


def bert(folder):
    from huggingface_hub import snapshot_download

    snapshot_download(BERT, allow_patterns=["config.json", "model.safetensors"])
    words = *RUN, f"--workload=hf:{BERT}", *LARGE_CASE
    now = shown("today", *words)
    bare = shown("the bare arithmetic", sys.executable, MODELS, "arithmetic", BERT)
    then = shown(RELEASE, *words, **as_released(folder))
    goal("BERT-base, CPU time against the arithmetic", now.cpu_seconds / bare.cpu_seconds, 1.5)
    goal(f"BERT-base, disk against {RELEASE}", now.disk / then.disk, 0.5)


def first(folder):
    for model in ("perceptron", "small_llama"):
        script = shown("one step in a script", sys.executable, MODELS, "step", model)
        case = "--target=cpu:eager", "-k", "test_gradients and fp32-sgd"
        verdict = shown("a first verdict", *RUN, f"--workload={MODELS}:{model}", *case)
        goal(f"{model}, CPU time against a script", verdict.cpu_seconds / script.cpu_seconds, 2.5)


def quick(folder):
    released, results = as_released(folder), [folder / "then.json", folder / "now.json"]
    for target in ("ipu", "cpu", "deepspeed"):
        words = *RUN, f"--target={target}"
        then = shown(RELEASE, *words, f"--truestep-json={results[0]}", **released)
        verdicts = verdicts_in(results[0])
        only = [f"--truestep-case={id}" for id in verdicts]
        now = shown("today", *words, *only, f"--truestep-json={results[1]}")
        today = verdicts_in(results[1])
        if today != verdicts:
            raise SystemExit(f"these differ: {sorted(today.items() ^ verdicts.items())}")
        goal(f"{target}, times faster than {RELEASE}", then.seconds / now.seconds, least=1.5)


def lora(folder):
    small, large = (
        shown(model, *RUN, f"--workload={MODELS}:{model}", *LARGE_CASE)
        for model in ("lora_100m", "lora_1b")
    )
    goal("LoRA on 1 billion weights, GB of memory", large.memory / 1e9, 20)
    goal("and its CPU time against 100 million", large.cpu_seconds / small.cpu_seconds, 10)
    goal("and its memory against 100 million", large.memory / small.memory, 10)


def parallel(folder):
    words = *RUN, "--target=cpu:eager", "--truestep-level=full", "--benchmark-skip"
    alone, shared = shown("without -n", *words), shown("with -n 2", *words, "-n", "2")
    goal("the full level, times faster with -n 2", alone.seconds / shared.seconds, least=1.6)


if __name__ == "__main__":
    known = {function.__name__: function for function in (bert, first, quick, lora, parallel)}
    if not set(sys.argv[1:]) <= set(known):
        sys.exit(__doc__)
    for name in sys.argv[1:] or known:
        with tempfile.TemporaryDirectory() as temporary:
            known[name](Path(temporary))
