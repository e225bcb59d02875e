"""The help and a green run's summary are short, and what they leave out can still be had."""

from driving import command, environment, run_suites

from truestep.frontends.pytest_glue.flags import OPTIONS

GREEN = (
    *("--truestep-plugin=testbed.gappy", "--target=gappy:picky", "-k"),
    "(test_gradients and (gpt-fp32-sgd or awkward)) "
    "or (awkward and (test_operators[ or test_unobserved))",
)


def test_the_help_of_run_has_every_option_of_ours_on_two_screens(tmp_path):
    ours = command(tmp_path, "truestep", "run", "--help", env=environment(COLUMNS="80"))
    assert (ours.status, [flag for flag in OPTIONS if flag not in ours.output]) == (0, [])
    assert len(ours.output.splitlines()) <= 60
    assert "--pytest-help" in ours.output
    assert "--maxfail" in command(tmp_path, "truestep", "run", "--pytest-help").output


def test_a_green_summary_keeps_its_details_for_verbose_runs_and_the_results(tmp_path):
    short, long = (run_suites(tmp_path, *GREEN, *more) for more in ((), ("-v",)))
    assert (short.status, long.status) == (0, 0), short.output
    for detail in ("native_batch_norm", "bit-exact", "left out: gappy:picky/gpt: no case gave"):
        assert (detail in short.output, detail in long.output) == (False, True), detail
    for said in ("were judged", "in picky: it cannot", "left out as unsupported: gappy:picky/gpt"):
        assert said in short.output
    assert "aten.native_batch_norm" in short.case("test_operators")["operators"]
    assert any(case["bit_exact"] for case in short.cases)
    assert "it cannot" in short.results["gaps"][0]["reason"]
