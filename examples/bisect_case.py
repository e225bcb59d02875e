"""Judge one case on the commit that is checked out, with the statuses of `git bisect run`.

    git bisect run python ~/bisect_case.py --build 'make install' CASE_ID --target npu

Keep this file outside the repository, where a checkout cannot change it. Other options go to
`truestep run`.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

GOOD, BAD, SKIP, STOP = 0, 1, 125, 128
# A cache whose key leaves out your stack's code would run the last commit's kernels.
CACHES = ("TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR", "TORCH_EXTENSIONS_DIR", "CUDA_CACHE_PATH")


def drop_bytecode():
    """Python takes a file of the same size and second for unchanged."""
    listed = subprocess.check_output(["git", "ls-files", "-z", ":/*.py"])
    for source in (Path(os.fsdecode(name)) for name in listed.split(b"\0") if name):
        for compiled in source.parent.glob(f"__pycache__/{source.stem}.*.pyc"):
            compiled.unlink()


def judge(given, options, folder):
    caches = {name: str(folder / name) for name in (*CACHES, *given.cache)}
    env = {**os.environ, **caches}
    drop_bytecode()
    if given.build and subprocess.run(given.build, shell=True, env=env).returncode:
        return SKIP, "it does not build"
    results = folder / "results.json"
    command = [sys.executable, "-m", "truestep", "run", *options, f"--truestep-case={given.case}"]
    # The work folder holds the graphs that a target has compiled.
    command += [f"--truestep-workdir={folder / 'work'}", f"--truestep-json={results}"]
    status = subprocess.run(command, env=env).returncode
    if status == 2 or status < 0:
        return STOP, "the run was interrupted"
    cases = json.loads(results.read_text())["cases"] if results.exists() else []
    # The status of the run is 1 for a crash and for a case that was not judged, too.
    outcome = next((case["outcome"] for case in cases if case["id"] == given.case), "not run")
    if outcome in (given.bad or ["failed"]):
        return BAD, outcome
    return (GOOD if status == 0 and outcome in ("passed", "known") else SKIP), outcome


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0], allow_abbrev=False)
    parser.add_argument("case", metavar="CASE_ID", help="it must come before truestep's options")
    parser.add_argument("--build", help="a shell command that builds and installs this commit")
    outcomes = ("failed", "error", "unsupported")
    parser.add_argument("--bad", action="append", choices=outcomes, help="default: failed")
    parser.add_argument(
        "--cache", action="append", default=[], help="a variable that names a cache of your stack"
    )
    try:
        given, options = parser.parse_known_args()
        # Here and not in /tmp, which a cluster's workers may not see.
        with tempfile.TemporaryDirectory(prefix=".bisect-", dir=".") as folder:
            status, why = judge(given, options, Path(folder).resolve())
    except SystemExit as end:  # git would take argparse's status for a bad commit
        return STOP if end.code else 0
    except Exception as error:  # and Python's too
        status, why = STOP, repr(error)
    word = {GOOD: "good", BAD: "bad", SKIP: "skipped", STOP: "stopping"}[status]
    print(f"bisect_case: {word}: {why}")
    return status


if __name__ == "__main__":
    sys.exit(main())
