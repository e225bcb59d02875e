"""The levels cover what they promise."""

import itertools
import re

import pytest
from driving import ROOT, command
from hypothesis import given, settings
from hypothesis import strategies as st

from truestep_suites.pairwise import cover, pairs_in


@settings(derandomize=True, max_examples=40, deadline=None, database=None)
@given(st.lists(st.integers(1, 4), min_size=3, max_size=5), st.data())
def test_every_possible_pair_is_covered(sizes, data):
    rows = list(itertools.product(*map(range, sizes)))
    pairs = sorted({pair for row in rows for pair in pairs_in(row)})
    clashes = [pair for pair in pairs if pair[0][1] and pair[1][1]]
    banned = data.draw(st.sets(st.sampled_from(clashes), max_size=4)) if clashes else set()

    def allowed(row):
        return not pairs_in(row) & banned

    chosen = cover(sizes, allowed)
    assert all(map(allowed, chosen))
    assert {pair for row in chosen for pair in pairs_in(row)} == set(pairs) - banned


def planned(folder, target, level, *options):
    arguments = ("run", "--plan", f"--target={target}", f"--truestep-level={level}")
    lines = command(folder, "truestep", *arguments, *options).output.splitlines()
    return [line for line in lines if "::test_" in line]


@pytest.mark.parametrize("target", ["cpu:eager", "ipu"])
def test_the_quick_level_touches_every_check_and_setting(tmp_path, target):
    quick, full = (planned(tmp_path, target, level) for level in ("quick", "full"))
    slow = ("convergence::", "throughput::", "damage::test_a_save_that_is_cut_short")
    full = [case for case in full if not case.startswith(slow)]
    quick = [case for case in quick if not case.startswith(slow)]

    def words(cases):
        runnable = [case for case in cases if "unsupported" not in case]
        found = {word for case in runnable for word in re.split(r"[-\[\]]", case)}
        return {re.sub(r"^(acc|mb|clip|no_|sparse|serial|rounding).*", r"\1", w) for w in found}

    # On an IPU each of these would be one more build.
    spared = (
        {"probe", "dropout_probe", "rounding"}
        if target == "ipu"
        else {"static_scale", "format.dcp"}
    )
    assert words(full) - words(quick) == spared


def test_the_scenario_table_names_real_cases(tmp_path):
    targets = ("cpu", "ipu", "deepspeed", "cerebras")
    ids = [c.split()[0] for t in targets for c in planned(tmp_path, t, "full")]
    cluster = ["--target-option=mgmt_address=127.0.0.1:9", "--target-option=compile_only=true"]
    ids += planned(tmp_path, "cerebras", "full", *cluster)
    named = re.findall(r"`(\w+::test_[^`]+)`", (ROOT / "docs" / "scenarios.md").read_text())
    assert len(named) >= 7
    for pattern in named:
        expression = re.escape(pattern).replace(r"\*", ".*")
        assert any(re.match(expression, case) for case in ids), pattern
