"""A guarantee that is kept passes, and one that is not claimed is only reported."""

import pytest
from driving import SUITES, TESTBED, run_suites


def test_the_table_shows_what_each_stack_does(tmp_path):
    targets = ("--target=careful", "--target=cpu:eager")
    chosen = "(careful or cpu:eager and damaged_files) and not format"
    run = run_suites(
        tmp_path,
        *(*TESTBED, *targets, "--truestep-level=full", "-k", chosen),
        paths=[SUITES / "truestep_suites" / "test_damage.py"],
    )
    assert list(run.verdicts.values()) == ["passed"] * 4, run.output
    careful, plain = run.output.split("damaged checkpoints on ")[1:]
    assert "full disk, kill in mid-save: leaves the earlier checkpoint to resume from (g" in careful
    assert "flipped bit: refused (guaranteed; in default)" in careful
    assert "flipped bit: loads silently (not guaranteed; in eager)" in plain
    assert run.case("cpu:eager")["damage"]["missing file"] == {
        "does": "refused",
        "promise": "required",
    }


@pytest.mark.slow
def test_a_crash_after_a_hidden_error_is_no_refusal(tmp_path):
    run = run_suites(
        tmp_path,
        *(*TESTBED, "--target=hiding", "-k", "damaged_files or cut_short"),
        paths=[SUITES / "truestep_suites" / "test_damage.py"],
    )
    assert list(run.verdicts.values()) == ["failed"] * 2, run.output
    assert "full disk: reports success for a broken checkpoint" in run.output
    assert "truncated file, missing file: loads silently" in run.output
