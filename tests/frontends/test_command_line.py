"""What users type: short errors for bad input, and silence where truestep is not used."""

import json
import socket

import pytest
from driving import SUITES, command, environment, run_suites


@pytest.mark.parametrize(
    ("arguments", "says"),
    [
        ("--target=tpu", "unknown target 'tpu' (did you mean 'ipu'?); choose from: "),
        ("--target=ipu:piped", "choose from: single, pipelined, replicated"),
        ("--target=ipu --target-option=colour=red", "choose from: backend, ipus, wait, batch"),
        ("--target=ipu --target-option=backend=fpga", "choose from: auto, hardware, ipu_model"),
        ("--target-option=batch", "has no value; write KEY=VALUE"),
        ("--target-option=batch=-4", "give a whole number above zero"),
        ("--target-python=/no/such/python", "/no/such/python is not a Python interpreter"),
        ("--target-launcher=no-such-srun", "the launcher 'no-such-srun' is not on PATH"),
        (
            "--target=cpu:ddp --target-option=batch=10 --target-option=accumulation=3",
            "a batch of 10 does not divide into 3 micro-batches × 2 replicas; "
            "use a multiple of 6, such as 6 or 12",
        ),
        ("--target=cpu:ddp --target-option=batch=7", "a batch of 7 does not divide"),
        ("--target=ipu --target-option=accumulation=4", "to fill the pipeline; use 5 or more"),
        ("--target=ipu --target-option=ipus=4 --target-option=accumulation=8", "use 9 or more"),
        ("--target=ipu --target-ranks=3", "IPUs come in powers of two"),
        ("--target-ranks=0", "give a whole number of at least 1"),
        ("--target-ranks=4 --target-nodes=2", "needs a --target-launcher"),
        ("--target-timeout=soon", "--target-timeout is 'soon'; give a time"),
        ("--truestep-level=thorough", "choose from quick, full"),
        ("--workload=resnet", "unknown workload 'resnet'"),
        ("--known-failures=missing.toml", "missing.toml cannot be read"),
        ("--truestep-json=.", "give --truestep-json the path of a file"),
        ("--truestep-workdir=/dev/null/work", "give another with --truestep-workdir"),
    ],
)
def test_bad_input_gets_one_line_with_the_cure(tmp_path, arguments, says):
    run = run_suites(tmp_path, "-q", *arguments.split())
    assert run.status == pytest.ExitCode.USAGE_ERROR
    (line,) = run.output.strip().splitlines()
    assert says in line


@pytest.mark.parametrize("flag", ["--help", "--collect-only"])
def test_pytest_imports_no_torch(tmp_path, flag):
    for name in ("torch", "numpy", "transformers"):
        (tmp_path / f"{name}.py").write_text(f"raise SystemExit('{name} was imported')")
    run = command(tmp_path, "pytest", SUITES, "--target=ipu", "--target=cpu", flag)
    assert run.status == 0, run.output
    assert ("--target-launcher" if flag == "--help" else "test_gradients[ipu:") in run.output
    assert not (tmp_path / ".truestep").exists()


def test_another_projects_run_is_untouched(tmp_path):
    (tmp_path / "test_theirs.py").write_text(
        "import pytest\n"
        "@pytest.fixture\n"
        "def device(): return 'theirs'\n"
        "def test_it(device): assert device == 'theirs'\n"
    )
    run = command(tmp_path, "pytest", "-p", "no:cacheprovider")
    assert "1 passed" in run.output
    assert [line for line in run.output.splitlines() if "truestep" in line] == [
        line for line in run.output.splitlines() if line.startswith("plugins:")
    ]
    assert not (tmp_path / ".truestep").exists()


def collected(folder, *words):
    run = command(folder, *words)
    assert run.status == 0, run.output
    return [line for line in run.output.splitlines() if "::test_" in line]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("pytest.ini", "[pytest]\ntarget = IPU:Single\ntarget_option = accumulation=7\n"),
        (
            "pyproject.toml",
            '[tool.pytest.ini_options]\ntarget = ["ipu:single"]\ntruestep_seed = 3\n'
            'target_option = ["ipu.accumulation=7", "cpu.batch=2"]\n',
        ),
    ],
)
def test_options_can_stand_in_the_configuration_file(tmp_path, name, text):
    (tmp_path / name).write_text(text)
    cases = collected(tmp_path, "truestep", "run", "--plan", "-k", "gradients")
    assert cases
    assert all("[ipu:single-" in case and "-acc7" in case for case in cases)


def test_case_ids_do_not_depend_on_how_pytest_is_started(tmp_path):
    installed = collected(tmp_path, "truestep", "run", "--plan", "--truestep-level=full")
    arguments = ("--truestep-plan", "--truestep-level=full", "--truestep-seed=5")
    assert installed == collected(SUITES.parent, "pytest", "suites/", *arguments)
    assert len(set(installed)) == len(installed) > 300


def test_a_chosen_workload_replaces_the_others(tmp_path):
    cases = collected(tmp_path, "truestep", "run", "--plan", "--workload=gpt2")
    assert all("-gpt2-" in case for case in cases)
    assert {case.partition("::")[0] for case in cases} >= {"checkpoint", "recompute", "masks"}


def test_targets_lists_configurations_and_options(tmp_path):
    output = command(tmp_path, "truestep", "targets", "--no-probe").output
    for expected in ("cpu:ddp", "ipu:pipelined", "--target-option backend=auto|", "gpt_unit"):
        assert expected in output


def test_a_run_in_which_nothing_was_judged_fails(tmp_path):
    run = run_suites(tmp_path, "--target=ipu", "-k", "bf16")
    assert set(run.verdicts.values()) == {"unsupported"}
    assert run.status == 1
    assert run.output.splitlines()[-1] == "truestep: nothing was judged for ipu"


def test_the_benchmark_is_the_workers_own_timing(tmp_path):
    file = tmp_path / "benchmarks.json"
    run = run_suites(tmp_path, "--target=ipu", "--benchmark-only", f"--benchmark-json={file}")
    assert list(run.verdicts.values()) == ["passed"]
    (benchmark,) = json.loads(file.read_text())["benchmarks"]
    extra, rows = benchmark["extra_info"], 2 * 3 * 2
    assert (extra["backend"], extra["hardware"]) == ("emulator", False)
    assert extra["samples_per_second"] == pytest.approx(rows / benchmark["stats"]["median"])


def test_a_disabled_benchmark_does_not_pass(tmp_path):
    run = run_suites(tmp_path, "--target=cpu:eager", "-k", "throughput", "--benchmark-disable")
    assert list(run.verdicts.values()) == ["unsupported"]


@pytest.mark.slow
def test_offline_only_the_tokenizers_case_is_unsupported(tmp_path):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        nowhere = f"http://127.0.0.1:{closed.getsockname()[1]}"
    offline = environment(cold=True, HF_HOME=str(tmp_path), HF_ENDPOINT=nowhere)
    chosen = "pretraining_losses or test_gradients and bert-"
    run = run_suites(tmp_path, "--target=cpu:eager", "-k", chosen, env=offline)
    assert run.status == 0
    assert {c["workload"]: c["outcome"] for c in run.cases} == {
        "bert": "passed",
        "bert_text": "unsupported",
    }
    assert "tokenizer is not cached and Hugging Face cannot be reached" in run.output
