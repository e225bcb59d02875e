"""The damage suite sees a lost random state, and a save is one checkpoint on all ranks."""

from pathlib import Path
from types import SimpleNamespace

import pytest
from driving import SUITES, run_suites

from truestep.runs.judging import harm
from truestep.runs.judging.paths import judge_paths

PLUGIN = ("--truestep-plugin", "testbed.streams_plugin")


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return run_suites(
        tmp_path_factory.mktemp("streams"),
        *(*PLUGIN, "--target=streams", "--target=accelerated", "--target=paths"),
        *("-k", "damaged_files and not [paths: or earlier_of and [paths:"),
        paths=[SUITES / "truestep_suites" / f"test_{name}.py" for name in ("damage", "checkpoint")],
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("target", "says"),
    [
        ("accelerated", "(random_states_0.pkl) loads without a word, and the random state is"),
        ("streams:lax", "(device.bin) loads without a word, and the losses after it are"),
    ],
)
def test_a_load_without_the_random_state_is_silent(run, target, says):
    case = run.case(f"[{target}")
    assert case["outcome"] == "failed", case["reason"]
    assert says in case["reason"]
    assert case["damage"]["missing file"]["does"] == "loads silently"


@pytest.mark.slow
@pytest.mark.parametrize("config", ["strict", "unseeded"])
def test_a_file_that_no_load_needs_is_neither_a_breach_nor_refused(run, config):
    case = run.case(f"[streams:{config}")
    assert case["outcome"] == "passed", case["reason"]
    assert case["damage"]["missing file"]["does"].startswith("some are refused")
    assert (f"on streams:{config} two loads" in run.output) == (config == "unseeded")


@pytest.mark.slow
@pytest.mark.parametrize("config", ["numbered", "claimed"])
def test_a_path_for_each_rank_can_be_meant(run, config):
    case = run.case(f"[paths:{config}")
    assert case["outcome"] == "passed", case["reason"]
    assert f"on paths:{config} each rank saves to a path of its own" in run.output


@pytest.mark.parametrize(
    ("paths", "ranks"),
    [
        (["s/rank00.pt", "s/rank01.pt", "s/rank02.pt"], []),
        (["step_3", "step_3", "step_3.1"], [2]),
        (["at_1200", "at_1201"], [1]),
        (["step_0/a", "step_0/b"], [1]),
    ],
)
def test_which_paths_follow_from_rank_0s(paths, ranks):
    first, *others = (Path("/t") / path for path in paths)
    saved = SimpleNamespace(path=first, other_paths=others, before=SimpleNamespace(step=3))
    trace = SimpleNamespace(folder=Path("/t"), features=(), checkpoints=[saved])
    assert [finding.rank for finding in judge_paths(trace).findings] == ranks


def test_among_many_files_the_largest_the_smallest_and_the_random_state_are_harmed(tmp_path):
    for size in range(1, 40):
        (tmp_path / ("rng.pt" if size == 20 else f"part{size}")).write_bytes(b"x" * size)
    saving = SimpleNamespace(folder=tmp_path, ranks=1, checkpoint=SimpleNamespace(path=tmp_path))
    names = [files[0].name for files in harm.victims(saving, thorough=False)]
    assert (len(names), names[0], names[-1]) == (8, "part39", "part1")
    assert "rng.pt" in names
