"""`truestep watch` changes no file that was there, and leaves no half of a save."""

import pickle
import signal
import subprocess
import sys

import file_games
import pytest
import torch
from driving import SUPPORT
from watching import (
    SCRIPT,
    assert_nothing_is_left,
    finish,
    log_of,
    set_aside,
    start,
    variables,
    wait_until,
    watch,
)

SAVING = ("--", "python", SUPPORT / "saving_script.py")
REAL = (
    *("best.pt", "last.pt", "old.pt", "copy.pt", "model.safetensors", "scripted.pt", "latest"),
    *("tokenizer.json", "array.npy", "raw.bin", "mapped.bin", "log.gz", "plain", "train.log"),
    *("child", "checkpoint-9/state.pt"),
)


def state(folder):
    """Enough to show a write that was undone again."""
    found = {path: path.lstat() for path in folder.rglob("*")}
    return {
        path: (own.st_mode, own.st_ino, None if path.is_dir() else own.st_ctime_ns)
        for path, own in found.items()
    }


@pytest.fixture
def out(tmp_path):
    """The folder of a real run."""
    (tmp_path / "out/checkpoint-9").mkdir(parents=True)
    for name in REAL:
        (tmp_path / "out" / name).write_text(f"real out/{name}")
    (tmp_path / "out/runs.db").touch()
    return tmp_path / "out"


def pieces(path):
    with path.open("rb") as file:
        return [pickle.load(file) for _ in range(9)]


def test_a_script_sees_what_it_would_have_done_to_its_files_and_none_of_it_is_done(tmp_path):
    for name in ("alone", "watched"):
        file_games.fill(tmp_path / name)
    words = [sys.executable, file_games.__file__]
    alone = subprocess.run(words, cwd=tmp_path / "alone", capture_output=True, text=True).stdout
    before = state(tmp_path / "watched")
    watch(tmp_path, "--", f"cd watched && {' '.join(words)}")
    assert alone.count("\n") == file_games.GAMES * file_games.MOVES
    assert alone.count("\n") - alone.count(") fails ") > 200
    for right, found in zip(alone.splitlines(), log_of(tmp_path).splitlines(), strict=True):
        assert found == right
    assert state(tmp_path / "watched") == before


@pytest.mark.slow
def test_no_library_or_child_changes_a_real_runs_files(tmp_path, out):
    before = state(out)
    run = watch(tmp_path, *SAVING, "every_library")
    assert run.status == 0, run.output
    assert state(out) == before
    saved = set_aside(tmp_path)
    assert torch.load(saved["out/checkpoint-1/state.pt"])["weight"].tolist() == [0, 1, 2, 3]
    assert {f"out/{name}" for name in REAL} - saved.keys() == {
        *("out/last.pt", "out/old.pt", "out/checkpoint-9/state.pt")
    }
    assert [name for name in saved if name not in run.output] == []
    assert "out/checkpoint-9" in run.output.partition("left as they were")[2]


@pytest.mark.slow
def test_caches_and_temporary_files_work_and_trackers_are_quiet(tmp_path):
    (project := tmp_path / "project").mkdir()
    env = variables(XDG_CACHE_HOME=str(tmp_path / "own"), NEPTUNE_MODE="sync")
    env.pop("WANDB_MODE", None)
    env.pop("HF_HUB_OFFLINE", None)
    run = watch(project, *SAVING, "caches", env=env)
    assert run.status == 0, run.output
    kept = {path.name for path in (tmp_path / "own").rglob("*") if path.is_file()}
    assert {"net.pth", "index"} <= kept
    assert [path.name for path in set_aside(project).values()] == ["step.pt"]
    assert "trackers: disabled sync\noffline: None" in log_of(project)
    assert "WANDB_MODE=disabled" in run.output
    assert "as you set them by NEPTUNE_MODE" in run.output


@pytest.mark.parametrize(
    ("line", "named"),
    [
        ("python -c \"import _io; _io.open('out/best.pt', 'w')\"", "out/best.pt"),
        ("python -c \"import posix; posix.unlink('out/last.pt')\"", "out/last.pt"),
        ("python -c \"open('out/huge', 'r+')\"", "out/huge"),
        ("mv --backup=numbered out/last.pt out/best.pt", "out/last.pt"),
        pytest.param(f"python {SAVING[2]} upload", "me/model", marks=pytest.mark.verify),
    ],
)
def test_a_change_that_cannot_be_diverted_ends_the_command_before_it(tmp_path, out, line, named):
    with (out / "huge").open("wb") as sparse:
        sparse.truncate(2 << 30)
    before = state(out)
    run = watch(tmp_path, "--", f"{line}; touch finished")
    assert run.status == 3, run.output
    assert named in run.output.partition("was ended before it could")[2]
    assert "--allow-writes" in run.output
    assert state(out) == before
    assert_nothing_is_left(tmp_path)


def test_a_real_run_is_safe_on_a_disk_that_a_variable_names_as_a_cache(tmp_path, out):
    (project := tmp_path / "project").mkdir()
    before = state(out)
    code = """if True:
        import os
        os.chdir(os.environ["TOOL_CACHE"])
        for name in ("train.log", "best.pt", "step-3.pt", "draft"):
            open(name, "w").close()
        os.replace("draft", "index")
    """
    watch(project, "--", "python", "-c", code, env=variables(TOOL_CACHE=str(out)))
    (out / "index").unlink()
    assert state(out) == before


def test_a_shell_script_that_clears_its_folder_first_loses_nothing(tmp_path, out):
    before = state(out)
    lines = "mv out/best.pt out/first.pt; echo new | tee out/train.log; rm -rf out/checkpoint-9"
    seen = "python -c \"import os; print(sorted(os.listdir('out')))\""
    watch(tmp_path, "--", f"{lines}; {seen}")
    assert state(out) == before
    assert "'first.pt'" in log_of(tmp_path)
    assert "best.pt" not in log_of(tmp_path)
    assert "checkpoint-9" not in log_of(tmp_path)


def test_children_keep_their_words_and_find_what_the_script_wrote(tmp_path):
    code = """if True:
        import os, subprocess, sys
        for name in ("log", "made1.py"):
            open(name, "w").write("import sys; print('child', sys.argv[1:])")
        subprocess.run([sys.executable, "made1.py", "made1.py"])
        subprocess.run(["echo", "log"])
        subprocess.run(["grep", "-c", "child", "made1.py"])
        os.environ["PYTHONPATH"] = "src"
        os.system(f"{sys.executable} -c \\"import json; open('late1', 'w')\\"")
    """
    env = variables(PYTHONPYCACHEPREFIX=str(tmp_path.parent / "bytecode"))
    env.pop("PYTHONDONTWRITEBYTECODE", None)
    watch(tmp_path, "--", "python", "-c", code, env=env)
    assert log_of(tmp_path).splitlines() == ["child ['made1.py']", "log", "1"]
    assert set_aside(tmp_path).keys() == {"log", "made1.py", "late1"}


def test_a_python_that_has_not_begun_to_train_gets_no_sigterm_either(tmp_path, out):
    before = state(out)
    rotate = "signal.signal(signal.SIGTERM, lambda *_: os.remove('out/last.pt'))"
    code = f"import os, signal, time; {rotate}; open('ready', 'w').close(); time.sleep(600)"
    process = start(tmp_path, "--allow-writes", "--", "python", "-c", code)
    wait_until((tmp_path / "ready").exists)
    process.send_signal(signal.SIGTERM)
    assert finish(tmp_path, process).status == 3
    assert state(out) == before


def test_a_real_runs_new_files_stay_even_in_a_folder_that_the_script_made(tmp_path):
    code = "import os, time; os.mkdir('out'); open('out/ready', 'w').close(); time.sleep(600)"
    process = start(tmp_path, "--", "python", "-c", code)
    wait_until((tmp_path / "out/ready").exists)
    (tmp_path / "out/real.pt").write_text("of the real run")
    process.send_signal(signal.SIGTERM)
    run = finish(tmp_path, process)
    assert [path.name for path in (tmp_path / "out").iterdir()] == ["real.pt"]
    assert (run.status, run.results["complete"]) == (3, False)
    assert "cut short" in run.case("watch::update")["reason"]


@pytest.mark.slow
@pytest.mark.parametrize("flags", [(), ("--allow-writes",)])
def test_a_save_in_a_thread_or_a_child_is_never_cut_off(tmp_path, out, flags):
    run = watch(tmp_path, *flags, *SAVING, "in_the_background")
    assert run.status == 0, run.output
    saved = {f"out/{path.name}": path for path in out.iterdir()} if flags else set_aside(tmp_path)
    assert pieces(saved["out/best.pt"])[-1] == pieces(saved["out/last.pt"])[-1] == "end"
    assert saved["out/metrics.csv"].read_text() == "step,loss\n"
    if not flags:
        assert "out/stream.bin" not in saved
        assert "had not finished writing them: out/stream.bin" in run.output


@pytest.mark.slow
def test_stopping_the_watcher_starts_no_save(tmp_path, out):
    before = state(out)
    process = start(tmp_path, "--allow-writes", *SAVING, "on_preemption")
    wait_until((tmp_path / "hanging").exists)
    process.send_signal(signal.SIGINT)
    assert finish(tmp_path, process).status == 3
    assert state(out) == before
    assert_nothing_is_left(tmp_path)


@pytest.mark.slow
def test_a_comparison_does_not_resume_from_what_the_first_command_saved(tmp_path):
    again = f"python -c \"import os; assert not os.path.exists('saved')\" && python {SCRIPT}"
    run = watch(tmp_path, "--same-as", again, "--", "python", SCRIPT, "save=2")
    assert run.status == 0, run.output
    assert not (tmp_path / "step2.pt").exists()
