"""`truestep watch` on public reports of silent faults that were not chosen for what it can catch.

    python benchmarks/unseen_faults.py [NAME ...] [--set A|B] [--twins] [--truestep WORDS]

Each script is watched as by a user who does not know its fault. The findings are printed beside
the report's cause and what naming it would have to say. Whether they say it is for a person to
judge, so the score only counts what kind of answer came. unseen_faults/README.md says how the
reports were found.

The exit status is 1 if a healthy twin is not plainly sound. A missed fault does not change it.
"""

from __future__ import annotations

import argparse
import ast
import collections
import json
import os
import shlex
import shutil
import subprocess
import sys
import time
from pathlib import Path

from public_scripts import SECONDS, VARIABLES

SCRIPTS = sorted(Path(__file__).absolute().with_suffix("").glob("*.py"))
ABOUT_RESUMING = {"b09_progan_6"}
MOST_FINDINGS = 3


def watch(script: Path, twin: bool, how: str, folder: Path) -> int:
    folder.mkdir(parents=True)
    shutil.copy(script, folder / "train.py")
    command = [sys.executable, "train.py", *["healthy"] * twin]
    words = [sys.executable, "-m", "truestep", *shlex.split(how), "--truestep-json=results.json"]
    if script.stem in ABOUT_RESUMING:
        words += ["--resume", shlex.join([*command, "resume"])]
    with (folder / "output.txt").open("w") as output:
        return subprocess.run(
            ["timeout", "--foreground", "--kill-after=30", str(SECONDS), *words, "--", *command],
            cwd=folder,
            env={**os.environ, **VARIABLES},
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=subprocess.STDOUT,
        ).returncode


def described(label: str, findings: list[dict]) -> list[str]:
    parts = ("tensor", "detail", "hint")
    said = dict.fromkeys("; ".join(filter(None, map(one.get, parts))) for one in findings)
    lines = [f"{label}: {text}" for text in said]
    more = len(lines) - MOST_FINDINGS
    return lines[:MOST_FINDINGS] + [f"{label}: and {more} more"] * (more > 0)


def read(status: int, folder: Path) -> tuple[str, list[str]]:
    """The kind of answer, and a line for each finding and gap."""
    file = folder / "results.json"
    results = json.loads(file.read_text()) if file.exists() else {}
    cases = results.get("cases", [])
    gaps = {gap["name"] for gap in results.get("gaps", ())}
    lines = []
    for case in cases:
        link = case["id"].partition("::")[2]
        if case["outcome"] == "failed":
            found = described(f"{link} fails", case.get("findings") or [])
            lines += found or [f"{link} fails: {case.get('reason', '')}"]
        elif case["outcome"] == "error" or case["id"] in gaps:
            lines.append(f"{link} is not judged: {case.get('reason', '')}")
        lines += described(f"{link} warns", case.get("warnings") or [])
    if any(case["outcome"] == "failed" for case in cases):
        return "failed", lines
    if any(case.get("warnings") for case in cases):
        return "warned", lines
    if status:
        return "no verdict", lines or (folder / "output.txt").read_text().splitlines()[-3:]
    return "sound", lines


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("names", nargs="*", metavar="NAME", help="any part of a script's name")
    parser.add_argument("--set", type=str.upper, choices=["A", "B"], help="both by default")
    parser.add_argument("--twins", action="store_true", help="watch the healthy twins instead")
    parser.add_argument(
        "--truestep", default="watch", metavar="WORDS", help='as "watch --steps 50"'
    )
    # Not a temporary folder, where `watch` lets a script write as it likes.
    parser.add_argument("--out", type=Path, default=".truestep/unseen-faults", metavar="FOLDER")
    given = parser.parse_args()
    scripts = [script for script in SCRIPTS if given.set in (None, script.stem[0].upper())]
    names = [name.lower().removesuffix(".py") for name in given.names]
    for name in names:
        if not any(name in script.stem for script in scripts):
            parser.error(f"{name} fits none of {', '.join(script.stem for script in scripts)}")
    scripts = [script for script in scripts if any(name in script.stem for name in names or [""])]

    out = given.out.absolute() / f"{time.strftime('%Y%m%d-%H%M%S')}-{os.getpid()}"
    answers = collections.defaultdict(list)
    for script in scripts:
        status = watch(script, given.twins, given.truestep, out / script.stem)
        answer, lines = read(status, out / script.stem)
        answers[answer].append(script.stem)
        print(f"{script.stem}{' (healthy)' * given.twins}: status {status}, {answer}")
        report = (
            [] if given.twins else ast.get_docstring(ast.parse(script.read_text())).split("\n\n")
        )
        for line in [*report[:3], *(f"> {line}" for line in lines)]:
            print("   ", *line.split())
        print(flush=True)
    for answer in ("failed", "warned", "no verdict", "sound"):
        print(f"{answer}: {len(answers[answer])} of {len(scripts)}", *answers[answer])
    print(f"each run's output and results: {out}")
    return int(given.twins and len(answers["sound"]) < len(scripts))


if __name__ == "__main__":
    sys.exit(main())
