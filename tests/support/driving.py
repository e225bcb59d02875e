"""Running truestep as a user does, and reading what the user would read."""

import json
import os
import re
import signal
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).parents[2]
SUITES = ROOT / "suites"
SUPPORT = Path(__file__).parent
WARM = SUPPORT / "warm"
TESTBED = ("--truestep-plugin", "testbed.plugin")
PYTESTS_OWN = re.compile(r"PYTEST_.*|CI|BUILD_NUMBER|PY_COLORS|FORCE_COLOR")
# Only the development tools bring these plugins, and each run would pay for their imports.
WITHOUT_OTHERS = "-p no:anyio -p no:hypothesispytest"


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


def environment(*paths, cold=False, **variables):
    """Without what makes pytest print otherwise on one machine than on another.

    Workers are forked by `warm/server.py`, unless `cold` is set. Set it to test how processes live
    and die, their memory, or a variable that torch or transformers reads on import.
    """
    inherited = {k: v for k, v in os.environ.items() if not PYTESTS_OWN.fullmatch(k)}
    path = os.pathsep.join(map(str, (SUPPORT, *paths, *([] if cold else [WARM]))))
    own = {"PYTHONPATH": path, "COLUMNS": "200", "PYTEST_ADDOPTS": WITHOUT_OTHERS}
    return {**inherited, **own, **variables}


def heed_signals():
    """A shell's background jobs inherit an ignored SIGINT, and those of nohup an ignored SIGHUP."""
    for ignored in (signal.SIGINT, signal.SIGHUP):
        signal.signal(ignored, signal.SIG_DFL)


def command(folder, *words, env=None):
    words = words[2:] if words[:2] == (sys.executable, "-m") else words  # as a rerun may start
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
