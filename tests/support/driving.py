"""Running truestep as a user does, and reading what the user would read."""

import json
import os
import re
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).parents[2]
SUITES = ROOT / "suites"
SUPPORT = Path(__file__).parent
TESTBED = ("--truestep-plugin", "testbed.plugin")
PYTESTS_OWN = re.compile(r"PYTEST_.*|CI|BUILD_NUMBER|PY_COLORS|FORCE_COLOR")


@dataclass
class Outcome:
    status: int
    output: str
    results: dict

    @property
    def cases(self):
        return self.results["cases"]

    @property
    def verdicts(self):
        return {case["id"]: case["outcome"] for case in self.cases}

    def case(self, *parts):
        (found,) = [case for case in self.cases if all(part in case["id"] for part in parts)]
        return found


def environment(*paths, **variables):
    """Without what makes pytest print otherwise on one machine than on another."""
    inherited = {k: v for k, v in os.environ.items() if not PYTESTS_OWN.fullmatch(k)}
    path = os.pathsep.join(map(str, (SUPPORT, *paths)))
    return {**inherited, "PYTHONPATH": path, "COLUMNS": "200", **variables}


def command(folder, *words, env=None):
    done = subprocess.run(
        [sys.executable, "-m", *map(str, words)],
        cwd=folder,
        env=env or environment(folder),
        text=True,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
    )
    return Outcome(done.returncode, done.stdout, {})


def run_suites(folder, *arguments, paths=(SUITES,), env=None):
    results = Path(folder) / "results.json"
    results.unlink(missing_ok=True)
    words = ["pytest", *paths, "-p", "no:cacheprovider", f"--truestep-json={results}", *arguments]
    outcome = command(folder, *words, env=env)
    if results.exists():
        outcome.results = json.loads(results.read_text())
    return outcome
