"""`truestep selftest` on a few faults. `make verify` plants them all in every target."""

import inspect

import pytest
from driving import SUITES, TESTBED, command

from truestep.frontends.selftest.catalog import FAULTS
from truestep.imports import resolve


def selftest(folder, *words, faults):
    return command(folder, "truestep", "selftest", *words, *(f"--fault={f}" for f in faults))


def test_every_fault_has_a_lever_and_names_real_checks():
    source = "".join(path.read_text() for path in SUITES.rglob("test_*.py"))
    for fault in FAULTS:
        assert inspect.isclass(resolve(f"truestep.frontends.selftest.{fault.lever}"))
        assert all(f"def {check}(" in source for check in fault.suspects)
    assert len({fault.name for fault in FAULTS}) == len(FAULTS) >= 40


def test_faults_are_caught_and_explained_in_a_target_that_shows_only_weights(tmp_path):
    faults = ["last_only", "default_beta2", "nothing_loaded", "mask_late"]
    done = selftest(tmp_path, *TESTBED, "--target=appliance:healthy", faults=faults)
    assert done.status == 0, done.output
    assert "caught by loss_match::test_updates[appliance:healthy-probe" in done.output
    assert "cannot be planted in appliance\n  mask_late: it does not offer sparsity" in done.output
    assert "3 of 3 faults caught; likely cause right for 3, wrong for 0" in done.output
    assert not (tmp_path / ".truestep" / "failures").exists()


@pytest.mark.slow
def test_likely_causes_and_the_first_wrong_module(tmp_path):
    faults = ["norm_eps", "one_block", "step_ahead", "stale_checkpoint", "statistics_twice"]
    done = selftest(tmp_path, "--target=cpu:eager", faults=[*faults, "attention_leaks"])
    assert "6 of 6 faults caught; likely cause right for 6" in done.output
    assert "caught by loss_match::test_objective" in done.output
    assert "goes wrong in bert.encoder.layer.0.attention.output.LayerNorm" in done.output


@pytest.mark.slow
def test_a_catch_beside_a_known_failure_and_a_cause_beneath_clipping(tmp_path):
    faults = ["unscaled_twice", "left_out", "head_share_lost"]
    done = selftest(tmp_path, "--target=deepspeed:zero1", faults=faults)
    assert "3 of 3 faults caught; likely cause right for 3" in done.output


def test_a_miss_fails_and_so_does_a_case_that_fails_anyway(tmp_path):
    words = [*TESTBED, "--target=appliance:summed", "-k", "test_gradients and gpt-fp32"]
    done = selftest(tmp_path, *words, faults=["one_percent"])
    assert (done.status, "MISSED: one_percent" in done.output) == (1, True), done.output


@pytest.mark.parametrize(
    ("words", "says"),
    [(["--fault=sumed"], "did you mean 'summed'"), (["-k", "no_such_case"], "no case of cpu")],
)
def test_bad_input(tmp_path, words, says):
    done = selftest(tmp_path, *words, faults=[])
    assert (done.status != 0, says in done.output) == (True, True), done.output
