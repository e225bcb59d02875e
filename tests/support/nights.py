"""Simulated nights, in the form that real runs leave."""

import datetime
import math
import random

from truestep.results.storage.history import History
from truestep.results.storage.records import RunRecord
from truestep.results.storage.results import typed

FIRST = datetime.datetime(2026, 1, 1, 2, tzinfo=datetime.timezone.utc)
BENCHMARK = "throughput::test_training_step[npu:default-gpt-fp32-sgd]"
CHECK = "loss_match::test_gradients[npu:default-gpt-fp32-sgd]"


def target(name="npu", sdk="1.0", **changes):
    place = {"backend": "chip", "hardware": True, "machine": "Chip X1; 16 cores"}
    return {"name": name, **place, "description": "a chip", "versions": {"sdk": sdk}, **changes}


def case(name=CHECK, outcome="passed", on="npu", **more):
    reason = "" if outcome == "passed" else f"why it is {outcome}"
    return {"id": name, "target": on, "config": "a", "outcome": outcome, "reason": reason, **more}


def benchmark(speed, name=BENCHMARK, on="npu", **changes):
    throughput = {
        "samples_per_second": speed,
        "tokens_per_second": 128 * speed,
        "spread": 0.012,
        "step_seconds": 32 / speed,
        "rounds": 20,
        "peak_memory": 3 << 29,
        **{f"{part}_seconds": 0.25 for part in ("startup", "data", "compile", "warmup")},
        "valid": True,
        "invalid_because": None,
        "sweep": None,
    }
    return case(name, on=on, throughput={**throughput, **changes})


def failure(name=CHECK, on="npu", text="blocks"):
    layers = [
        {"stage": "gradient", "step": 1, "tensor": f"{text}.{n}", "error": error, "limit": 1.2e-4}
        for n, error in enumerate([0.0, 2e-7, 0.76, 0.3, None, 4e-7])
    ]
    reason = f"gradients differ at step 1 in {text}\n  likely cause: accumulation is lost"
    findings = [{**layer, "hint": f"see {text}"} for layer in layers[2:5]]
    curves = {text: [[1, 4.1], [2, 4.0], [3, math.nan]], "CPU": [[1, 4.1], [2, 3.8], [3, 3.6]]}
    details = {"findings": findings, "layers": layers, "curves": curves}
    return case(name, "failed", on, reason=reason, rerun=f"pytest {text}", **details)


def run(*cases, night=0, targets=None, **more):
    started = (FIRST + datetime.timedelta(days=night)).isoformat()
    head = {"format": 1, "truestep": "0.1.0", "started": started, "complete": True}
    head.update(level="quick", seed=0, targets=targets or [target()])
    return {**head, "cases": list(cases), **more}


def record(data):
    return typed(data, RunRecord)


def store(folder, *runs):
    """Add the runs to the history in `folder`, a day apart."""
    history = History(folder)
    for night, one in enumerate(runs, len(list(folder.glob("nights/*.json")))):
        history.add(record({**one, "started": run(night=night)["started"]}))
    return history


def year(nights=365, series=200, cases=2000):
    """Two noisy targets. Upgrades change some levels, and the last one breaks cases."""
    rng = random.Random(5)
    suites = ("loss_match", "checkpoint", "recompute", "masks")
    names = ("npu", "sim")
    for night in range(nights):
        sdk = (night >= nights // 2) + (night >= nights - 10) + (night == nights - 1)
        rows = []
        for n in range(cases):
            on = names[n % 7 % 2]
            name = (
                f"{suites[n % 4]}::test_resume_continues_the_same_run[{on}:zero2-gpt-bf16-acc{n}]"
            )
            outcome = "unsupported" if n % 41 == 40 else "known" if n % 97 == 96 else "passed"
            is_broken = sdk == 3 and n in (0, 4)
            rows.append(failure(name, on) if is_broken else case(name, outcome, on))
        for n in range(series):
            on = names[n % 2]
            level = 300 * (n + 1) * (1.15 if sdk and n % 4 == 0 else 1)
            level *= 0.92 if sdk >= 2 and n == 0 else 1
            speed = level * rng.gauss(1, 0.02) * (0.8 if rng.random() < 0.05 else 1)
            name = f"throughput::test_sweep[{on}:zero2-gpt_mini-bf16-adamw-batch{n + 1}]"
            sweep = {"axis": "batch", "value": str(n + 1), "speed": 1.31, "memory": 1.8}
            rows.append(benchmark(speed, name, on, sweep=sweep if n % 3 else None))
        stand_in = target("sim", backend="emulator", hardware=False, description="an emulator")
        yield run(*rows, night=night, targets=[target(sdk=f"3.{sdk}"), stand_in])
