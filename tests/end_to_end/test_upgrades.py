"""Checkpoints that cross from one release of a stack, or one number of ranks, to another."""

import pytest
from driving import TESTBED, command, environment, run_suites

CHOSEN = ("-k", "another_release and (awkward or fp16)")
FORGETFUL = """
from truestep_torch.trainer import TorchTrainer
load = TorchTrainer.load
def forgetful(self, path, weights_only):
    progress = load(self, path, weights_only)
    self.optimizer.state.clear()
    return progress
TorchTrainer.load = forgetful
"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("upgrade")
    saved = run_suites(folder, "--target=cpu:eager", "--truestep-save-to=kept", *CHOSEN)
    assert list(saved.verdicts.values()) == ["passed"] * 2
    return folder


def test_a_release_that_drops_the_old_optimizer_state_is_caught_and_compared(folder):
    arguments = ("--target=cpu:eager", "--truestep-resume-from=kept", *CHOSEN)
    sound = run_suites(folder, *arguments)
    assert list(sound.verdicts.values()) == ["passed"] * 2
    assert "resumed checkpoints that were saved under python 3." in sound.output
    (folder / "results.json").rename(folder / "old.json")

    (folder / "release").mkdir()
    (folder / "release" / "sitecustomize.py").write_text(
        "import sys\nif sys.orig_argv[1].endswith('boot.py'):\n" + FORGETFUL.replace("\n", "\n    ")
    )
    broken = run_suites(folder, *arguments, env=environment(folder / "release"))
    assert list(broken.verdicts.values()) == ["failed"] * 2
    assert {finding["stage"] for finding in broken.case("fp16")["findings"]} == {"load"}

    compared = command(folder, "truestep", "compare", "old.json", "results.json")
    assert compared.status == 1
    assert "2 broke, 0 dropped, 0 fixed" in compared.output


def test_a_case_that_was_not_saved_is_unsupported(folder):
    arguments = ("--target=cpu:eager", "--truestep-resume-from=kept", "-k", "release and probe")
    assert list(run_suites(folder, *arguments).verdicts.values()) == ["unsupported"]


def test_an_empty_folder_is_refused(tmp_path):
    run = run_suites(tmp_path, "--truestep-resume-from=.")
    assert run.status == pytest.ExitCode.USAGE_ERROR
    assert "fill it with --truestep-save-to" in run.output


def test_a_save_that_changes_the_run_is_not_kept(tmp_path):
    arguments = ("--target=faulty:save_decays", "--truestep-save-to=kept")
    run = run_suites(tmp_path, *TESTBED, *arguments, "-k", "another_release and awkward")
    assert list(run.verdicts.values()) == ["failed"]
    assert not (tmp_path / "kept").exists()


def test_state_lost_on_another_number_of_ranks_is_caught(tmp_path):
    arguments = ("--target=faulty_ranks", "--truestep-level=full", "-k", "number_of_ranks")
    run = run_suites(tmp_path, *TESTBED, *arguments)
    assert set(run.verdicts.values()) == {"failed"}
    assert "exp_avg" in run.cases[0]["reason"]
