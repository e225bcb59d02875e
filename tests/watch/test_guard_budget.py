"""The budget of a guarded job, on a clock of our own."""

import itertools

import pytest

from truestep.protocol.guarded import Judged
from truestep.watch.inside.guard.budget import Budget

SHARE, STEP = 0.02, 0.2


def looks_of(cost, steps, reasons_at=lambda step: ()):
    """The steps that are looked at, and the share spent. The judge takes half of each `cost`."""
    budget, now, looked = Budget(SHARE), 1.0, []
    budget.begin(now)
    for step in range(steps):
        now += STEP
        if not budget.allows(now, reasons := reasons_at(step)):
            budget.note_plain_step(STEP)
            continue
        looked.append(step)
        now += cost / 2
        budget.note_reasons(reasons)
        budget.note_look(STEP + cost / 2, 1)
        budget.note_judged(Judged(len(looked) * cost / 2, len(looked)))
    return looked, len(looked) * cost / (steps * STEP)


@pytest.mark.parametrize("cost", [0.05, 0.3, 5])
@pytest.mark.parametrize("reasons", [(), ("evaluation",), ("doubt",)])
def test_a_long_job_uses_most_of_its_budget_and_no_more(cost, reasons):
    _, spent = looks_of(cost, 50_000, lambda step: reasons)
    assert 0.6 * SHARE < spent < SHARE


@pytest.mark.parametrize("cost", [0.3, 5])
def test_no_stretch_without_a_look_is_much_longer_than_the_rest(cost):
    looked, _ = looks_of(cost, 20_000)
    gaps = [later - step for step, later in itertools.pairwise(looked)]
    assert max(gaps) < 1.15 * gaps[-1]


def test_a_first_evaluation_is_looked_at_though_the_job_is_in_debt():
    looked, _ = looks_of(5, 100, lambda step: ["evaluation"] * (step in (40, 60)))
    assert looked[1:] == [40]
