"""Healthy jobs of 10,000 steps under `truestep guard --strict`, with evaluations and saves.

    python benchmarks/guard_alarms.py [--steps N] [--budget SHARE] [RECIPE ...]

Their steps take milliseconds, so the default budget here is far above guard's own. That gives each
job as many looks as a real one of that length would get. A finding or a gap gives the status 1.
"""

from __future__ import annotations

import argparse
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

SCRIPT = Path(__file__).with_name("healthy") / "long_recipes.py"
RECIPES = {"gpt": 1, "vision": 1, "gan": 1, "lora": 1, "policy": 1, "ranks": 2}


def is_quiet(recipe: str, steps: int, budget: str) -> bool:
    launcher = ["-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"]
    job = [sys.executable, *launcher * (RECIPES[recipe] > 1), SCRIPT, recipe, str(steps)]
    options = ["--strict", f"--budget={budget}", "--truestep-json=results.json"]
    with tempfile.TemporaryDirectory() as folder:
        words = [sys.executable, "-m", "truestep", "guard", *options, "--", *job]
        env = {**os.environ, "OMP_NUM_THREADS": "1"}
        done = subprocess.run(words, cwd=folder, env=env, capture_output=True, text=True)
        (script,) = json.loads(Path(folder, "results.json").read_text())["scripts"]
    looks = [look for own in script["timelines"] for look in own["looks"]]
    saves = sum(look["looks"] for look in looks if look["judged"] == ["saved"])
    said = f"{sum(look['looks'] for look in looks)} looks, about {saves} of them at saves"
    print(f"{recipe}: {script['headline']}; {said}; {script['steps']} steps judged", flush=True)
    if done.returncode:
        print(done.stderr[-6000:])
    return not done.returncode


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("recipes", nargs="*", default=list(RECIPES), metavar="RECIPE")
    parser.add_argument("--steps", type=int, default=10_000)
    parser.add_argument("--budget", default="100%")
    given = parser.parse_args()
    quiet = [is_quiet(recipe, given.steps, given.budget) for recipe in given.recipes]
    return int(not all(quiet))


if __name__ == "__main__":
    sys.exit(main())
