"""Faults that DeepSpeed really shipped: each must fail on its release and pass on the fixed one.

    python benchmarks/released_faults.py [WORD ...]

Each release runs a few checks of one configuration, at the quick level. Words choose the faults
whose names hold one of them.
"""

import json
import subprocess
import sys
import tempfile
from importlib.metadata import distributions
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).parents[1]


class Fault(NamedTuple):
    name: str
    config: str
    wrong: str
    right: str
    checks: str = "test_gradients or test_updates"
    file: str = ""
    """A config of the user's, in `released_faults/`."""


FAULTS = [
    Fault("ZeRO 2 with accumulation", "zero2", "0.18.2", "0.18.3"),
    Fault("ZeRO 1, `scale_wrt_gas=False`", "zero1", "0.18.3", "0.18.4"),
    Fault("ZeRO 0 in bf16", "zero0", "0.18.5", "0.18.6"),
    Fault("ZeRO 2, offload, the caller sets the boundary", "offload", "0.18.6", "0.19.0"),
    Fault("bf16 rounds float32 buffers", "zero2", "0.19.1", "0.19.2", "test_buffers and bf16"),
    Fault(
        "ZeRO 3 without optimizer state loads `latest`, whatever the tag",
        *("zero3", "0.19.3", "0.20.3", "test_the_earlier_of_two_checkpoints_loads"),
    ),
    Fault("ZeRO 1 without contiguous gradients", "zero1", "0.19.4", "0.20.3", "not_contiguous"),
    Fault("ZeRO 2, several `backward` calls to a step", "zero2", "0.19.9", "0.20.2", "repeated"),
    Fault(
        "`WarmupLR` without `warmup_max_lr` gives every group the first one's rate",
        *("zero1", "0.19.3", "0.19.4", "test_updates and WarmupLR"),
    ),
    Fault("Muon at ZeRO 3", "", "0.19.3", "0.20.3", "test_updates and fp32", "muon_zero3.json"),
]


def interpreter(release):
    if any(installed.version == release for installed in distributions(name="deepspeed")):
        return sys.executable
    command = [ROOT / "scripts" / "deepspeed-env", sys.executable, release]
    return subprocess.check_output(command, text=True).strip()


def run(release, fault):
    python = interpreter(release)
    with tempfile.TemporaryDirectory() as folder:
        results = Path(folder, "results.json")
        options = [f"--target=deepspeed:{fault.config}", f"--target-python={python}"]
        options += [f"--truestep-json={results}", "-k", fault.checks]
        if fault.file:
            file = Path(__file__).with_suffix("") / fault.file
            options[:1] = ["--target=deepspeed", f"--target-option=config={file}"]
        subprocess.run(
            [sys.executable, "-m", "truestep", "run", *options],
            cwd=folder,
            stdout=subprocess.DEVNULL,
        )
        return {case["id"]: case for case in json.loads(results.read_text())["cases"]}


def main(words):
    chosen = [fault for fault in FAULTS if not words or any(word in fault.name for word in words)]
    if not chosen:
        return f"no fault's name holds {' or '.join(words)}; give no word to run them all"
    print("| Fault | Wrong in | Fixed in | Cases that fail, then pass | The first one says |")
    print("|---|---|---|---|---|")
    missed = False
    for fault in chosen:
        before, after = run(fault.wrong, fault), run(fault.right, fault)
        caught = [
            case
            for name, case in before.items()
            if (case["outcome"], after[name]["outcome"]) == ("failed", "passed")
        ]
        hints = [finding["hint"] for case in caught for finding in case["findings"]]
        hints += [case["reason"].splitlines()[0] for case in caught]
        says = next(filter(None, hints), "MISSED")
        print(
            f"| {fault.name} | {fault.wrong} | {fault.right} | {len(caught)} | {says} |", flush=True
        )
        missed |= not caught
    return int(missed)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
