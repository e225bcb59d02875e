"""`truestep watch` on the example scripts of eight public projects, to count its false failures.

    python benchmarks/public_scripts.py FOLDER [-k TEXT] [--python PATH] [--out FOLDER]

FOLDER holds the projects' checkouts, which are only read. Each script is copied unchanged into a
folder of its own under --out, where it gets tiny models and data, and where its output is kept.
Nothing is downloaded. PATH is a Python that has the projects' libraries, and torchvision, datasets,
evaluate, schedulefree, tensorboard, nltk, matplotlib and jsonargparse[signatures]<5.

The exit status is 1 if a script crashes, fails for anything but a listed real fault, or changes a
file that was there before, and otherwise 2 if a checkout is missing. A link that is not judged is
only listed.
"""

from __future__ import annotations

import argparse
import collections
import hashlib
import json
import os
import runpy
import shlex
import shutil
import subprocess
import sys
import time
from pathlib import Path

PARTS = Path(__file__).absolute().with_suffix("")
# This file's name hides the folder from an import.
SCRIPTS = runpy.run_path(str(PARTS / "commands.py"))["SCRIPTS"]
SECONDS = 300
VARIABLES = {
    "OMP_NUM_THREADS": "1",
    "CUDA_VISIBLE_DEVICES": "",
    "HF_HUB_OFFLINE": "1",
    "HF_DATASETS_OFFLINE": "1",
    "HF_EVALUATE_OFFLINE": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "WANDB_MODE": "disabled",
}


def source(script, checkouts: Path) -> Path:
    return checkouts / Path(script.repository).name / script.path


def lay_out(script, checkouts: Path, inputs: Path, tree: Path) -> Path:
    """Gives the folder to run in. It is a copy, since some scripts want their data beside them."""
    folder = (tree / script.path).parent
    folder.mkdir(parents=True)
    for file in source(script, checkouts).parent.glob("*.py"):
        shutil.copy(file, folder)
    for place, name in script.inputs.items():
        shutil.copytree(inputs / name, (folder / place).resolve(), dirs_exist_ok=True)
    if script.earlier:
        (folder / script.earlier).parent.mkdir(parents=True, exist_ok=True)
        (folder / script.earlier).write_text("the work of an earlier run\n")
    return folder


def contents(tree: Path) -> dict[Path, bytes]:
    files = [file for file in tree.rglob("*") if file.is_file()]
    ours = {".truestep", "__pycache__"}
    return {
        file: hashlib.sha256(file.read_bytes()).digest()
        for file in files
        if ours.isdisjoint(file.relative_to(tree).parts)
    }


def watch(script, python: str, folder: Path, kept: Path) -> int:
    launcher = ["-m", "torch.distributed.run", "--standalone", f"--nproc-per-node={script.ranks}"]
    command = [python, *launcher * (script.ranks > 1), Path(script.path).name]
    words = [sys.executable, "-m", "truestep", "watch", f"--truestep-json={kept / 'results.json'}"]
    words += ["--", *command, *shlex.split(script.arguments)]
    variables = {**VARIABLES, "HF_HOME": str(kept / "cache"), **script.variables}
    line = shlex.join(["env", *(f"{name}={value}" for name, value in variables.items()), *words])
    (kept / "command.txt").write_text(f"cd {shlex.quote(str(folder))}\n{line}\n")
    with (kept / "output.txt").open("w") as output:
        return subprocess.run(
            ["timeout", "--foreground", "--kill-after=30", str(SECONDS), *words],
            cwd=folder,
            env={**os.environ, **variables},
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=subprocess.STDOUT,
        ).returncode


def is_listed(script, case: dict) -> bool:
    """Whether all that fails in the link is the script's real fault."""
    causes = {finding.get("cause") for finding in case.get("findings", ())}
    fault = script.fault
    return bool(fault) and case["id"] == f"watch::{fault.link}" and causes == {fault.cause}


def read(script, status: int, kept: Path) -> tuple[list[str], list[str]]:
    """What is wrong with the run, and a line for each link that is not plainly sound."""
    if status not in (0, 1, 3) or not (kept / "results.json").exists():
        return ["ran out of time" if status == 124 else "crashed"], []
    results = json.loads((kept / "results.json").read_text())
    gaps = {gap["name"] for gap in results.get("gaps", ())}
    wrong, links = [], collections.defaultdict(list)
    for case in results["cases"]:
        if case["outcome"] == "failed" and is_listed(script, case):
            state = f"real fault ({script.fault.shown_by})"
        elif case["outcome"] == "failed":
            state = "FAILED"
            wrong.append("failed")
        elif case["outcome"] == "error":
            state = "ERROR"
            wrong.append("crashed")
        elif case["id"] in gaps:
            state = "not judged"
        elif case["outcome"] == "known":
            state = "known failure"
        elif case.get("warnings"):
            state = "warning"
        else:
            continue
        reason = case.get("reason", "").partition("\n")[0]
        links[state, reason].append(case["id"].partition("::")[2])
    lines = [f"{', '.join(names)}: {state}: {why}" for (state, why), names in links.items()]
    if not any(case["outcome"] == "failed" for case in results["cases"]):
        # Python's own status for an uncaught exception is 1 too.
        wrong += ["crashed"] * (status == 1)
        lines += [f"not found: the fault of {script.fault.shown_by}"] if script.fault else []
    return list(dict.fromkeys(wrong)), lines


def try_script(script, given: argparse.Namespace, out: Path) -> tuple[int, list[str]]:
    """Prints its row, and gives its exit status and what is wrong with the run."""
    kept = out / script.name
    folder = lay_out(script, given.folder, out / "inputs", kept / "tree")
    before, began = contents(kept / "tree"), time.monotonic()
    status = watch(script, given.python, folder, kept)
    seconds, after = time.monotonic() - began, contents(kept / "tree")
    wrong, lines = read(script, status, kept)
    lost = [os.path.relpath(file, folder) for file in before if after.get(file) != before[file]]
    if lost:
        wrong.append("changed a file")
        lines.append(f"CHANGED OR DELETED: {', '.join(lost)}")
    if new := sorted(os.path.relpath(file, folder) for file in after.keys() - before.keys()):
        lines.append(f"left behind: {new[0]}" + f" and {len(new) - 1} more" * (len(new) > 1))
    said = (kept / "output.txt").read_text().splitlines() or [""]
    verdicts = (line for line in said if line.startswith(("SOUND", "FAILED", "NO VERDICT", "NOT ")))
    print(f"{script.name:33} {status:3} {seconds:4.0f} s  {next(verdicts, said[-1])}")
    print("".join(f"    {line}\n" for line in lines), end="", flush=True)
    return status, wrong


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("folder", type=Path, metavar="FOLDER")
    parser.add_argument(
        "-k",
        action="append",
        metavar="TEXT",
        help="only scripts with this in their name; repeatable",
    )
    parser.add_argument("--python", default=sys.executable, metavar="PATH")
    # Not a temporary folder, where `watch` lets a script write as it likes.
    parser.add_argument("--out", type=Path, default=".truestep/public-scripts", metavar="FOLDER")
    given = parser.parse_args()
    if not (python := shutil.which(given.python)):
        parser.error(f"there is no program {given.python}")
    given.python = os.path.abspath(python)
    chosen = [s for s in SCRIPTS if any(text.lower() in s.name.lower() for text in given.k or [""])]
    if not chosen:
        parser.error(f"-k fits none of {', '.join(script.name for script in SCRIPTS)}")
    missing = [script for script in chosen if not source(script, given.folder).is_file()]
    for script in missing:
        file = source(script, given.folder)
        print(f"{script.name:33} MISSING: {file}, from {script.repository} on GitHub")
    if not (scripts := [script for script in chosen if script not in missing]):
        return 2

    out = given.out.absolute() / f"{time.strftime('%Y%m%d-%H%M%S')}-{os.getpid()}"
    out.mkdir(parents=True)
    names = sorted({name for script in scripts for name in script.inputs.values()})
    words = [given.python, PARTS / "inputs.py", out / "inputs", *names]
    made = subprocess.run(words, env={**os.environ, **VARIABLES}, capture_output=True, text=True)
    if made.returncode:
        raise SystemExit(f"{made.stderr}{given.python} could not make the inputs; see --python")

    began = time.monotonic()
    rows = {script.name: try_script(script, given, out) for script in scripts}
    statuses = collections.Counter(status for status, _ in rows.values())
    counts = ", ".join(f"{statuses[status]} with status {status}" for status in sorted(statuses))
    print(
        f"\n{len(rows)} ran in {time.monotonic() - began:.0f} s: {counts}; {len(missing)} missing"
    )
    for what in dict.fromkeys(what for _, wrong in rows.values() for what in wrong):
        print(f"{what}: {', '.join(name for name, (_, wrong) in rows.items() if what in wrong)}")
    print(f"each run's command, output and results: {out}")
    return 1 if any(wrong for _, wrong in rows.values()) else 2 * bool(missing)


if __name__ == "__main__":
    sys.exit(main())
