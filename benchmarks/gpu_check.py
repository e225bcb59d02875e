"""Run on a GPU what has never run on one, the most telling first.

    python benchmarks/gpu_check.py [--folder DIR] [--most N] [--list] [--rehearse] [PIECE ...]

A turn at a piece is stopped before 8 minutes, and leaves its results and its log in the folder.
The next turn, in this run or a later one, takes the cases that are left. Nothing is downloaded.
It ends with a table for docs/hardware.md. The exit status is 1 if anything failed or is left.
"""

import argparse
import collections
import json
import os
import shlex
import signal
import subprocess
import sys
from pathlib import Path

HERE = Path(__file__).resolve().parent
TURN_SECONDS, WINDING_UP_SECONDS = 430, 30
RUN, FULL = "truestep run --require-hardware", "--truestep-level=full"
HEALTHY = f"pytest {shlex.quote(str(HERE / 'healthy'))} --require-hardware --truestep-seed=70000"
WATCH = f"truestep watch -- {shlex.join([sys.executable, str(HERE / 'gpu_script.py')])} cuda"
JOB = WATCH.replace("gpu_script.py", "gpu_jobs.py")
GUARDED = JOB.replace("truestep watch", "truestep guard --budget=30%")
PIECES = {
    **{f"watch_{job}": f"{JOB} {job}" for job in ("trainer", "flash", "compiled", "triton")},
    "watch_largest": f"{JOB} largest",
    **{f"guard_{job}": f"{GUARDED} {job}" for job in ("flash", "compiled", "triton")},
    "deepspeed": f"{RUN} --target=deepspeed --benchmark-skip",
    "operators": f"{RUN} --target=gpu:eager {FULL} --target-option=deterministic=off -k operators",
    "tape": f"{RUN} --target=gpu:eager --target=gpu:ddp -k 'dropout or kernel_'",
    "watch_bf16": f"{WATCH} bfloat16",
    "watch_fp16": f"{WATCH} float16",
    "watch_tf32": f"{WATCH} float32",
    "false_alarms": f"{HEALTHY} --target=gpu:eager -k 'test_no_alarm and (bf16 or tf32)'",
    "timing": f"{RUN} --target=gpu:eager --target=deepspeed:zero2 {FULL} --benchmark-only",
    "gpu": f"{RUN} --target=gpu --benchmark-skip",
    "meshes": f"{RUN} --target=gpu:tensor_parallel --target=gpu:pipeline --benchmark-skip",
    "leases": f"{RUN} --target=gpu:eager --target=gpu:ddp -n2 -k test_gradients",
    "long_runs": f"{RUN} --target=gpu:eager {FULL} -k 'convergence or damage or handover'",
    "deepspeed_ops": f"{RUN} --target=deepspeed:zero2 {FULL} -k optimizer.deepspeed",
    "all_devices": f"{RUN} --target=gpu --target=deepspeed --target-ranks=all -k test_gradients",
}
ON_THE_CPU = {"--require-hardware": "", "--target=gpu": "--target=cpu", " cuda ": " cpu "}
ON_THE_CPU["--target-option=deterministic=off"] = ""
OUTCOMES = ("passed", "known", "unsupported", "failed", "error")
PROBE = "import torch, truestep; assert torch.cuda.is_available(), 'torch finds no GPU'"


def pytest_collection_modifyitems(config, items):
    """As a pytest plugin, this file leaves out what earlier turns have judged."""
    from truestep.frontends.pytest_glue.outcomes import case_id

    judged = set(json.loads(Path(os.environ["GPU_CHECK_JUDGED"]).read_text()))
    config.hook.pytest_deselected(items=[item for item in items if case_id(item) in judged])
    items[:] = [item for item in items if case_id(item) not in judged]


def words_of(piece, rehearse):
    line = PIECES[piece]
    for old, new in ON_THE_CPU.items() if rehearse else ():
        line = line.replace(old, new)
    return shlex.split(line)


def turns(folder, piece):
    files = sorted(folder.glob(f"{piece}.[0-9]*.json"))
    return [json.loads(file.read_text()) for file in files]


def cases_of(results):
    return {case["id"]: case for turn in results for case in turn["cases"]}


def take_turn(folder, piece, words, seconds):
    """Whether it got any further."""
    earlier = turns(folder, piece)
    stem = f"{folder / piece}.{len(earlier) + 1:03}"
    (judged := folder / "judged.json").write_text(json.dumps(list(cases_of(earlier))))
    more = [f"--truestep-json={stem}.json", f"--truestep-workdir={folder / 'work'}"]
    more += ["-pgpu_check"] * (words[1] not in ("watch", "guard"))
    path = os.pathsep.join([str(HERE), *filter(None, [os.environ.get("PYTHONPATH")])])
    variables = {"HF_HUB_OFFLINE": "1", "MOST_SEEDS": "10", "GPU_CHECK_JUDGED": str(judged)}
    with open(f"{stem}.log", "w") as log:
        process = subprocess.Popen(
            [sys.executable, "-m", *words[:2], *more, *words[2:]],
            env={**os.environ, **variables, "PYTHONPATH": path},
            stdout=log,
            stderr=subprocess.STDOUT,
        )
    try:
        process.wait(seconds)
    except subprocess.TimeoutExpired:
        process.send_signal(signal.SIGTERM)  # it then writes what it has, as on Ctrl-C
        try:
            process.wait(WINDING_UP_SECONDS)
        except subprocess.TimeoutExpired:
            process.kill()
    return len(cases_of(turns(folder, piece))) > len(cases_of(earlier))


def is_done(folder, piece):
    return any(turn["complete"] for turn in turns(folder, piece))


def report(folder, pieces):
    """Whether all is done and nothing failed."""
    print(f"| Piece | Ran on | {' | '.join(map(str.capitalize, OUTCOMES))} | Closest |")
    print("|---" * (len(OUTCOMES) + 3) + "|")
    troubles = []
    for piece in pieces:
        results = turns(folder, piece)
        cases = cases_of(results).values()
        counts = collections.Counter(case["outcome"] for case in cases)
        places = {t["description"] for turn in results for t in turn["targets"] if t.get("backend")}
        closest = max((c.get("closest") or 0 for c in cases if c["outcome"] == "passed"), default=0)
        title = piece if is_done(folder, piece) else f"{piece} (not finished)"
        cells = [title, "; ".join(sorted(places)) or "nothing", *(counts[o] for o in OUTCOMES)]
        print(f"| {' | '.join(map(str, cells))} | {closest:.2f} |")
        troubles += [f"{c['id']}: {c['reason']}" for c in cases if c["outcome"] in OUTCOMES[-2:]]
        if not (is_done(folder, piece) and counts["passed"]):
            troubles.append(f"{piece} is not finished, or nothing in it passed; see its logs")
    for trouble in troubles[:40]:
        print(trouble.splitlines()[0])
    print(f"{len(troubles)} things need a look. The results and logs are in {folder}")
    return not troubles


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("pieces", nargs="*", default=list(PIECES), metavar="PIECE")
    parser.add_argument("--folder", type=Path, default=Path(".truestep/gpu-check"))
    parser.add_argument("--most", type=int, default=1000, help="how many turns to take")
    parser.add_argument("--seconds", type=float, default=TURN_SECONDS, help="the limit of a turn")
    parser.add_argument("--list", action="store_true", help="print each piece's command")
    parser.add_argument("--rehearse", action="store_true", help="on the CPU, to try this script")
    arguments = parser.parse_args()
    if strangers := set(arguments.pieces) - set(PIECES):
        parser.error(f"no piece is {min(strangers)}; choose from {', '.join(PIECES)}")
    if arguments.list:
        for piece in arguments.pieces:
            print(f"{piece}: {shlex.join(words_of(piece, arguments.rehearse))}")
        return 0
    if not arguments.rehearse:
        probe = subprocess.run([sys.executable, "-c", PROBE], capture_output=True, text=True)
        if probe.returncode:
            return (
                f"{sys.executable} cannot run this ({probe.stderr.strip().splitlines()[-1]}); give "
                "GPU_PYTHON an interpreter that has truestep and a torch that finds a GPU"
            )
    folder = arguments.folder.resolve() / ("rehearsal" if arguments.rehearse else "")
    folder.mkdir(parents=True, exist_ok=True)
    left = arguments.most
    for piece in arguments.pieces:
        while left and not is_done(folder, piece):
            print(f"running {piece}", flush=True)
            left -= 1
            if not take_turn(folder, piece, words_of(piece, arguments.rehearse), arguments.seconds):
                break
    return int(not report(folder, arguments.pieces))


if __name__ == "__main__":
    sys.exit(main())
