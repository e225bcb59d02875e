"""Faults that DeepSpeed really shipped: each must fail on its release and pass on the fixed one.

    python benchmarks/released_faults.py

Each release runs the loss-match suite of one configuration, at the quick level.
"""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).parents[1]
FAULTS = [
    ("ZeRO 2 with accumulation", "zero2", "0.18.2", "0.18.3"),
    ("ZeRO 1, `scale_wrt_gas=False`", "zero1", "0.18.3", "0.18.4"),
    ("ZeRO 0 in bf16", "zero0", "0.18.5", "0.18.6"),
    ("ZeRO 2, offload, the caller sets the boundary", "offload", "0.18.6", "0.19.0"),
]


def run(release, config):
    command = [ROOT / "scripts" / "deepspeed-env", sys.executable, release]
    python = subprocess.check_output(command, text=True).strip()
    with tempfile.TemporaryDirectory() as folder:
        results = Path(folder, "results.json")
        options = [f"--target=deepspeed:{config}", f"--target-python={python}"]
        options += [f"--truestep-json={results}", "-k", "test_gradients or test_updates"]
        subprocess.run(
            [sys.executable, "-m", "truestep", "run", *options],
            cwd=folder,
            stdout=subprocess.DEVNULL,
        )
        return {case["id"]: case for case in json.loads(results.read_text())["cases"]}


def main():
    print("| Fault | Wrong in | Fixed in | Cases that fail, then pass | The first one says |")
    print("|---|---|---|---|---|")
    missed = False
    for fault, config, wrong, right in FAULTS:
        before, after = run(wrong, config), run(right, config)
        caught = [
            case
            for name, case in before.items()
            if (case["outcome"], after[name]["outcome"]) == ("failed", "passed")
        ]
        hints = [finding["hint"] for case in caught for finding in case["findings"]]
        says = next(filter(None, hints), "") if caught else "MISSED"
        print(f"| {fault} | {wrong} | {right} | {len(caught)} | {says} |", flush=True)
        missed |= not caught
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
