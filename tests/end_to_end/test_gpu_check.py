"""`make gpu-check`, rehearsed on the CPU."""

import json
import runpy
import subprocess
import sys

import pytest
from driving import ROOT, command, environment

SCRIPT = ROOT / "benchmarks" / "gpu_check.py"


def gpu_check(folder, *words):
    env = environment(CUDA_VISIBLE_DEVICES="")
    words = [sys.executable, SCRIPT, *words]
    return subprocess.run(words, cwd=folder, env=env, capture_output=True, text=True)


def test_without_a_gpu_it_stops_at_once(tmp_path):
    done = gpu_check(tmp_path)
    assert (done.returncode, "torch finds no GPU" in done.stderr) == (1, True)
    assert list(tmp_path.iterdir()) == []


@pytest.mark.verify
@pytest.mark.parametrize("piece", [p for p in runpy.run_path(SCRIPT)["PIECES"] if "watch" not in p])
def test_each_piece_has_cases(tmp_path, piece):
    words = [word for word in runpy.run_path(SCRIPT)["words_of"](piece, False) if word != "-n2"]
    assert "::test_" in command(tmp_path, *words, "--truestep-plan").output


@pytest.mark.slow
def test_a_piece_that_was_cut_short_goes_on_with_what_is_left(tmp_path):
    words = runpy.run_path(SCRIPT)["words_of"]("tape", True)
    plan = command(tmp_path, *words, "--truestep-plan").output.splitlines()
    ids = [line.split()[0] for line in plan if "::test_" in line]
    (folder := tmp_path / ".truestep" / "gpu-check" / "rehearsal").mkdir(parents=True)
    earlier = [{"id": name, "outcome": "passed"} for name in ids[1:]]
    turn = {"complete": False, "targets": [], "cases": earlier}
    (folder / "tape.001.json").write_text(json.dumps(turn))
    assert "tape (not finished)" in gpu_check(tmp_path, "--rehearse", "--most=0", "tape").stdout
    done = gpu_check(tmp_path, "--rehearse", "tape")
    assert [c["id"] for c in json.loads((folder / "tape.002.json").read_text())["cases"]] == ids[:1]
    assert (done.returncode, "| tape | the CPU" in done.stdout) == (0, True), done.stdout
