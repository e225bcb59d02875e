"""`truestep watch` as a user runs it: its verdicts, its outputs, and every way in which it ends."""

import json
import signal
import subprocess
import sys

import pytest
import torch
from driving import ROOT, command
from watching import (
    SCRIPT,
    assert_nothing_is_left,
    finish,
    log_of,
    processes_of,
    set_aside,
    start,
    variables,
    wait_until,
    watch,
)

TRAIN = ("python", SCRIPT)


def test_the_readmes_example_prints_what_the_readme_shows(tmp_path):
    (tmp_path / "train.py").write_text((ROOT / "examples/watch/train.py").read_text())
    run = watch(tmp_path, "--truestep-html=page.html", "--", "python", "train.py")
    assert run.status == 1, run.output
    shown = (ROOT / "README.md").read_text().partition("$ truestep watch -- python train.py\n")[2]
    lines = [line for line in shown.partition("```")[0].splitlines() if "calls of" not in line]
    assert len(lines) > 8
    assert [line for line in lines if line not in run.output.splitlines()] == []
    assert run.case("watch::combine")["cause"] == "cleared_too_soon"
    assert run.case("watch::kernels")["operators"]["aten.addmm"] > 0
    assert "train.py:" in (tmp_path / "page.html").read_text()
    assert_nothing_is_left(tmp_path)


@pytest.mark.slow
def test_a_shell_script_with_loader_workers_a_daemon_and_its_own_sitecustomize(tmp_path):
    (tmp_path / "own").mkdir()
    (tmp_path / "own/sitecustomize.py").write_text("open('customized', 'a').close()\n")
    lines = f"export PYTHONPATH=own\npython {SCRIPT} workers daemon\ntouch finished\n"
    (tmp_path / "train.sh").write_text(lines)
    run = watch(tmp_path, "--", "bash", "train.sh")
    assert run.status == 0, run.output
    assert run.output.startswith("SOUND: 8 links judged, 0 not judged")
    assert "customized" in set_aside(tmp_path)
    assert "step 3 is done" in log_of(tmp_path)
    assert "is done" not in run.output
    assert_nothing_is_left(tmp_path)


@pytest.mark.slow
def test_a_resume_names_what_was_lost_and_another_split_is_the_same(tmp_path):
    resume, split = (f"python {SCRIPT} {words}" for words in ("from=2 no_momentum", "split=4"))
    run = watch(tmp_path, "--resume", resume, "--same-as", split, "--", *TRAIN, "save=2")
    assert run.status == 1, run.output
    assert run.case("watch::resume")["cause"] == "optimizer_not_loaded"
    assert run.verdicts["watch::same-as"] == "passed"


@pytest.mark.slow
def test_a_known_failure_excuses_one_finding_and_strict_fails_on_a_warning(tmp_path):
    entry = {"target": "watch", "cases": "watch::combine", "stage": "combine"}
    entry.update(cause="never_cleared", reason="meant, for once")
    versions = 'versions = { torch = ">=2" }'
    lines = [f'{key} = "{text}"' for key, text in entry.items()]
    (tmp_path / "known.toml").write_text("\n".join(["format = 1", "[[failure]]", *lines, versions]))
    flags = ("--known-failures=known.toml", "--strict", "--steps=2")
    run = watch(tmp_path, *flags, "--", *TRAIN, "stale", "forgotten")
    assert run.status == 1, run.output
    assert (run.verdicts["watch::combine"], run.verdicts["watch::update"]) == ("known", "failed")
    assert "meant, for once" in run.output


@pytest.mark.verify
def test_compiled_compares_the_script_with_itself(tmp_path):
    run = watch(tmp_path, "--compiled", "--", *TRAIN, "compile")
    assert (run.status, run.verdicts["watch::same-as"]) == (0, "passed"), run.output
    assert "judged uncompiled" in run.output
    run = watch(tmp_path, "--compiled", "--", *TRAIN)
    assert run.status == 3
    assert "compiles nothing" in run.output


@pytest.mark.parametrize(
    ("words", "said"),
    [
        (("true",), "started no Python program"),
        (("python", "-c", "print('hello')"), "is no PyTorch program"),
        (("python", "missing.py"), "can't open file"),
        pytest.param((*TRAIN, "crash=2"), "the corpus has a hole", marks=pytest.mark.slow),
        pytest.param((*TRAIN, "idle", "steps=2"), "never stepped", marks=pytest.mark.verify),
        (("python", "-I", SCRIPT), "without the recorder"),
    ],
)
def test_a_script_that_cannot_be_judged_gets_status_3(tmp_path, words, said):
    run = watch(tmp_path, "--", *words)
    assert run.status == 3, run.output
    assert run.output.startswith("NOT JUDGED") or "\nNOT JUDGED" in run.output
    assert said in run.output
    assert processes_of(tmp_path) == []


@pytest.mark.parametrize(
    ("words", "said"),
    [
        ((), "give the command"),
        (("--steps=0", "--", "true"), "from 1 to"),
        (("--memory=12 apples", "--", "true"), "--memory"),
        (("--timeout=soon", "--", "true"), "--timeout"),
        (("--truestep-accept-gap=backwards", "--", "true"), "one of the links"),
        (("--stepz=3", "--", "true"), "--stepz"),
        (("--", "sbatch", "job.sh"), "inside the batch script"),
        (("--", "./absent"), "cannot be run"),
    ],
)
def test_bad_options_get_status_4(tmp_path, words, said):
    run = watch(tmp_path, *words)
    assert (run.status, said in run.output) == (4, True), run.output


@pytest.mark.slow
def test_ctrl_c_waits_for_a_save_to_finish(tmp_path):
    process = start(tmp_path, "--", *TRAIN, "save=1", "slow", "hang=1")
    wait_until((tmp_path / "saving").exists)
    process.send_signal(signal.SIGINT)
    wait_until(lambda: "outside a save" in (tmp_path / "output.txt").read_text())
    (tmp_path / "let_go").touch()
    assert finish(tmp_path, process).status == 3
    assert torch.load(set_aside(tmp_path)["step1.pt"], weights_only=False)["slow"] == 0
    assert_nothing_is_left(tmp_path)


@pytest.mark.slow
def test_a_killed_watcher_leaves_no_process(tmp_path):
    (tmp_path / "results.json").write_text('{"yesterday": "green"}')
    process = start(tmp_path, "--", *TRAIN, "hang=1", "daemon")
    wait_until((tmp_path / "hanging").exists)
    assert len(processes_of(tmp_path)) == 2
    process.kill()
    process.wait()
    wait_until(lambda: not processes_of(tmp_path))
    wait_until(lambda: not (tmp_path / "hanging").is_symlink())
    results = json.loads((tmp_path / "results.json").read_text())
    assert (results["complete"], results["judged"]) == (False, [])


def test_a_command_that_runs_out_of_time_is_ended(tmp_path):
    run = watch(tmp_path, "--timeout=0.2s", "--memory=12GiB", "--", "sleep", "600")
    assert (run.status, "ran out of time" in run.output) == (3, True), run.output
    assert_nothing_is_left(tmp_path)


@pytest.mark.slow
def test_the_fixture_puts_the_links_into_a_runs_results(tmp_path):
    words = [sys.executable, str(SCRIPT), "stale"]
    test = f"def test_mine(truestep_watch):\n    truestep_watch({words!r}, steps=2)\n"
    (tmp_path / "test_mine.py").write_text(test)
    done = command(tmp_path, "pytest", "--truestep-json=results.json", env=variables())
    assert done.status == 1, done.output
    assert "combine fails at step 2" in done.output
    assert "watch::combine[" in (tmp_path / "results.json").read_text()
    (script,) = json.loads((tmp_path / "results.json").read_text())["scripts"]
    assert (script["label"], script["command"][-5:]) == ("mine::test_mine", "stale")


@pytest.mark.slow
def test_a_gap_gives_status_3_until_it_is_accepted(tmp_path):
    flags = ("--steps=1", "--memory=0.05KiB")
    run = watch(tmp_path, *flags, "--", *TRAIN)
    assert (run.status, "NO VERDICT without backward" in run.output) == (3, True), run.output
    assert [(gap["name"], gap["named"]) for gap in run.results["gaps"]] == [
        ("watch::backward", True)
    ]
    run = watch(tmp_path, *flags, "--truestep-accept-gap=backward", "--", *TRAIN)
    assert (run.status, run.results["gaps"][0]["accepted"]) == (0, True), run.output
    assert "7 links judged, 1 not judged" in run.output


@pytest.mark.slow
@pytest.mark.parametrize(
    ("line", "said"),
    [
        (f"python {SCRIPT} rate=0.0 steps=2", "had a rate of zero"),
        (f"python {SCRIPT} give_up=1 | cat", "exited with status 7"),
        (f"python {SCRIPT} crash=1 threaded", "the corpus has a hole"),
        (f"python {SCRIPT} killed=1; true", "was killed by a signal"),
    ],
)
def test_too_few_updates_are_not_sound_whatever_the_shell_says(tmp_path, line, said):
    run = watch(tmp_path, "--", line)
    assert (run.status, said in run.output) == (3, True), run.output


@pytest.mark.slow
def test_each_job_is_judged_or_named(tmp_path):
    jobs = [f"python {SCRIPT} {words}" for words in ("steps=1", "stale", "rate=0.2")]
    run = watch(tmp_path, "--steps=2", "--", " && ".join(jobs))
    assert run.status == 1, run.output
    assert run.case("watch::combine")["findings"][0]["line"].endswith(f"of `{jobs[1]}`")
    assert f"`{jobs[0]}` is judged on 1 update" in run.output
    assert f"not judged, since the command was ended first: `{jobs[2]}`" in run.output


@pytest.mark.slow
def test_jobs_that_run_side_by_side_are_all_judged(tmp_path):
    run = watch(tmp_path, "--steps=2", "--", f"python {SCRIPT} & python {SCRIPT} late stale & wait")
    assert (run.status, run.verdicts["watch::combine"]) == (1, "failed"), run.output


@pytest.mark.slow
def test_jobs_that_share_their_weights_take_turns_and_are_judged(tmp_path):
    run = watch(tmp_path, "--", *TRAIN, "hogwild")
    assert (run.status, ", 0 not judged" in run.output) == (0, True), run.output


@pytest.mark.slow
def test_the_script_that_repeats_a_wrong_call_runs_afterwards(tmp_path):
    planted = 'import torch\nown = torch.library.Library("aten", "IMPL")\n'
    planted += 'own.impl("tanh", lambda x: 2.1 * torch.sigmoid(2 * x) - 1, "CPU")\n'
    (tmp_path / "kernel.py").write_text(planted)
    code = f"import kernel, runpy; runpy.run_path({str(SCRIPT)!r}, run_name='__main__')"
    run = watch(tmp_path, "--steps=1", "--", "python", "-c", code)
    line = run.output.partition("to repeat a call without truestep: ")[2].splitlines()[0]
    for more, status in (("kernel", 1), ("", 0)):
        done = subprocess.run(f"{line} {more}", shell=True, cwd=tmp_path, capture_output=True)
        assert (done.returncode, done.stdout[:6]) == (status, b"off by"), done.stderr


def test_no_secret_of_a_command_is_in_what_it_prints_or_writes(tmp_path):
    code = "import sys; sys.exit('no login with ' + sys.argv[2])"
    words = ("python", "-c", code, "--hub_token", "hf_MADEUP1", "--tokenizer", "gpt2")
    run = watch(tmp_path, "--truestep-html=page.html", "--", *words)
    for text in (run.output, json.dumps(run.results), (tmp_path / "page.html").read_text()):
        assert ("no login with" in text, "MADEUP" in text) == (True, False)
    assert '--hub_token "$HUB_TOKEN" --tokenizer gpt2' in run.case("watch::loss")["rerun"]
