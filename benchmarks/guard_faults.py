"""The planted faults of `watch`, each begun at a random late step of a guarded job.

    python benchmarks/guard_faults.py [--seed N] [--at-once N] [FAULT ...]

Each step is padded to 0.2 s with a sleep. One job runs for each core, since a look that waits for a
core costs more of the budget. A fault counts if it is named within 200 steps, and placed between
the last sound look and the first bad one. The exit status is 1 if fewer than 95% do.
"""

from __future__ import annotations

import argparse
import concurrent.futures
import json
import os
import random
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

SUPPORT = Path(__file__).parents[1] / "tests" / "support"
STEP_SECONDS, WITHIN, LATE = 0.2, 200, (40, 140)
FAULTS = {
    # The fault, with the flags that hold from the start, and the kind of finding that names it.
    "wrong_kernel": ("", "wrong_result"),
    "wrong_backward": ("", "not_the_derivative"),
    "wrong_in_place": ("autocast", "not_the_derivative"),
    "straight_through": ("", "not_the_derivative"),
    "reversed": ("", "not_the_derivative"),
    "fresh_mask": ("recompute dropout", "unlike_its_forward"),
    "undivided": ("two_terms clip", "weights_sum"),
    "divided_twice": ("", "weights_sum"),
    "divided_again": ("fp16", "weights_sum"),
    "ragged": ("", "mean_of_means"),
    "ragged by_padded_length": ("", "other_divisor"),
    "stale": ("clip autocast", "stale"),
    "cleared_each_turn": ("", "dropped"),
    "cleared_before_step": ("", "dropped"),
    "stray_factor": ("", "stray_factor"),
    "clipped_too_soon": ("fp16", "clipped_early"),
    "clipped_each_turn": ("", "clipped_early"),
    "wrong_update": ("", "over_limit"),
    "one_master_unused": ("masters", "not_its_master"),
    "freezes": ("", "stops_training"),
    "left_in_eval": ("dropout", "left_in_evaluation"),
    "evaluates_noisily": ("dropout", "noisy_evaluation"),
    "same_batch": ("", "batch_repeats"),
    "same_rows": ("ddp", "same_rows"),
    "never_synced": ("ddp", "unreduced"),
    "drifts": ("ddp", "unlike_rank_0"),
    "but_one": ("by_hand", "unreduced"),
}
ON_RANKS = {"ddp", "by_hand"}


def train(fault: str, late: int) -> None:
    sys.path.insert(0, str(SUPPORT))
    import torch
    from training_loops import language_model

    def at_step(step: int, flags: set) -> None:
        time.sleep(STEP_SECONDS)
        if step != late:
            return
        flags.update(fault.split())
        if fault == "wrong_kernel":
            library.impl("tanh", lambda x: 2.02 * torch.sigmoid(2 * x) - 1.01, "CPU")
        if fault == "wrong_update":
            real = (adam := sys.modules["torch.optim.adam"]).adam
            adam.adam = lambda *args, **kwargs: real(*args, **{**kwargs, "beta1": 0.89})

    library = torch.library.Library("aten", "IMPL")
    if "RANK" in os.environ:
        torch.distributed.init_process_group("gloo")
    flags = *FAULTS[fault][0].split(), "steady"
    language_model(*flags, steps=late + WITHIN, at_step=at_step)


def found_after(fault: str, late: int) -> int | None:
    both, kind = FAULTS[fault]
    launcher = ["-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"]
    job = [sys.executable, *launcher * (both in ON_RANKS), __file__, "--train", fault, str(late)]
    guard = [sys.executable, "-m", "truestep", "guard", "--strict", "--stop", "--truestep-json=r"]
    with tempfile.TemporaryDirectory() as folder:
        env = {**os.environ, "OMP_NUM_THREADS": "1"}
        done = subprocess.run([*guard, "--", *job], cwd=folder, env=env, capture_output=True)
        results = json.loads(Path(folder, "r").read_text())
    findings = [own for case in results["cases"] for own in case["findings"]]
    (timeline,) = results["scripts"][0]["timelines"]
    placed = [own for own in findings if own["kind"] == kind]
    placed = [own for own in placed if (own.get("sound_at") or 0) <= late <= own["step"]]
    bad = (look["last"] for look in timeline["looks"] if look["failed"] or look["warned"])
    after = next(bad, late + WITHIN) - late if placed else None
    said = f"placed from {placed[0].get('sound_at')} to {placed[0]['step']}" if placed else "MISSED"
    print(f"{fault:24} begins at {late:3}, {said}, sure after {after} steps", flush=True)
    if not placed:
        print(done.stderr.decode()[-3000:])
    return after


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("faults", nargs="*", default=list(FAULTS), metavar="FAULT")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--at-once", type=int, default=os.cpu_count())
    given = parser.parse_args()
    draws = random.Random(given.seed)
    lates = [draws.randrange(*LATE) for _ in given.faults]
    with concurrent.futures.ThreadPoolExecutor(given.at_once) as pool:
        found = [own for own in pool.map(found_after, given.faults, lates) if own is not None]
    print(f"{len(found)} of {len(lates)} found within {WITHIN} steps", end="")
    print(f", half within {statistics.median(found):.0f} and all within {max(found)}" * bool(found))
    return int(len(found) < 0.95 * len(lates))


if __name__ == "__main__":
    if sys.argv[1:2] == ["--train"]:
        train(sys.argv[2], int(sys.argv[3]))
    else:
        sys.exit(main())
