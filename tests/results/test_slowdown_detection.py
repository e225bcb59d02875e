"""The detector on series whose truth is known. `benchmarks/slowdowns.py` measures its rates."""

import random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from truestep.results.nightly import detect


def noisy(*levels, noise=0.02, seed=0):
    rng = random.Random(seed)
    return [value * rng.gauss(1, noise) for nights, value in levels for _ in range(nights)]


def test_a_small_drop_that_lasts_is_found_and_dated():
    reading = detect.read(noisy((30, 100), (10, 95), noise=0.01))
    assert reading.fell.start == 30
    assert reading.fell.value / reading.usual.value == pytest.approx(0.95, abs=0.01)
    assert reading.noise == pytest.approx(0.01, rel=0.3)


def test_the_same_drop_is_nothing_in_a_loud_series():
    assert detect.read(noisy((30, 100), (10, 95), noise=0.08)).fell is None


@pytest.mark.parametrize("outliers", [[39], [38, 39], [37, 38, 39], [0, 1], [5, 17, 18, 30]])
@pytest.mark.parametrize("factor", [0.5, 1.5])
def test_outliers_make_no_level(outliers, factor):
    values = [v * factor if n in outliers else v for n, v in enumerate(noisy((40, 100)))]
    reading = detect.read(values)
    assert [level.value for level in reading.levels] == [pytest.approx(100, abs=1)]
    assert reading.noise < 0.03


def test_a_tiny_drop_in_a_silent_series_is_no_alarm_but_such_drops_add_up():
    assert detect.read([100] * 20 + [98] * 20).fell is None
    assert detect.read([100] * 20 + [98] * 20 + [96] * 20).fell.start == 40


def test_a_lost_gain_and_a_part_recovery_are_slowdowns_and_a_whole_recovery_is_none():
    assert detect.read(noisy((20, 100), (20, 130), (10, 100))).fell.start == 40
    assert detect.read(noisy((20, 100), (10, 70), (10, 85))).fell.start == 20
    assert detect.read(noisy((20, 100), (10, 70), (10, 100))).fell is None


def test_one_slow_night_counts_only_if_confirmed_and_only_while_it_is_borne_out():
    values = noisy((20, 100), (1, 80), (3, 100))
    assert detect.read(values[:21]).fell is None
    assert detect.read(values[:21], confirmed=[20]).fell.start == 20
    assert detect.read(values[:22], confirmed=[20, 21]).fell is None
    assert detect.read(values, confirmed=[20]).fell is None


def test_a_drop_confirmed_a_night_late_is_dated_to_its_first_night():
    assert detect.read(noisy((20, 100), (2, 80)), confirmed=[21]).fell.start == 20


def test_a_further_drop_is_judged_against_the_accepted_level():
    values = noisy((20, 100), (1, 80), (1, 60))
    assert detect.read(values[:21], [20], accepted=20).fell is None
    reading = detect.read(values, [20, 21], accepted=20)
    assert (reading.usual.start, reading.fell.start) == (20, 21)


@pytest.mark.parametrize(
    ("first", "again", "verdict"),
    [
        (99, [], False),
        (80, [], None),
        (80, [100], None),
        (80, [100, 101], False),
        (80, [80, 81], None),
        (80, [80, 81, 79], True),
        (80, [80, 100, 79], None),
        (80, [80, 100, 79, 80, 81], True),
        (80, [80, 100, 79, 80, 99], False),
        (125, [80, 81, 79], True),
        (125, [124, 126, 125], True),
    ],
)
def test_what_confirms_a_change(first, again, verdict):
    assert detect.read(noisy((30, 100))).confirms(first, again) is verdict


def test_three_nights_are_enough_for_a_fifth_and_two_are_not():
    assert detect.read([100, 101, 99]).confirms(80, [80, 80, 80])
    assert not detect.read([100, 101]).is_odd(10)


@settings(derandomize=True, deadline=None, max_examples=150, database=None)
@given(
    st.lists(st.floats(1e-3, 1e7) | st.sampled_from([80, 100]), min_size=1, max_size=40), st.data()
)
def test_levels_cover_any_series_and_every_verdict_comes(values, data):
    nights = st.integers(0, len(values) - 1)
    reading = detect.read(values, data.draw(st.sets(nights)), data.draw(nights))
    covered = [night for level in reading.levels for night in range(level.start, level.end)]
    assert covered == list(range(len(values)))
    assert all(level.earliest <= level.start <= level.latest for level in reading.levels)
    assert all(level.earliest > 0 and level.nights > 0 for level in reading.levels[1:])
    again = data.draw(st.lists(st.sampled_from([*values, 1e-4, 1e8]), min_size=5, max_size=5))
    assert any(reading.confirms(values[0], again[:n]) is not None for n in range(6))
