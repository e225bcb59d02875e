"""A rise in peak memory is reported, and accepted, as a slowdown is."""

import random
from pathlib import Path

import pytest
from nights import BENCHMARK, benchmark, record, run, store

from truestep.cli import main
from truestep.results.nightly import changes, trends
from truestep.results.nightly.passes import Passes
from truestep.results.report import html, junit, summary

GIB = 1 << 30


def night(peak, whose="device", speed=100):
    return run(benchmark(speed, peak_memory=int(peak * GIB), memory_of=whose))


def digest_of(history):
    return changes.digest(history.read(365))


def measured(folder, first, again, whose="device"):
    """The digest after six nights at 1 GiB and one with these peaks, and how many were not used."""
    history, left = store(folder, *[night(1, whose)] * 6), list(again)
    passes = Passes([], Path())
    passes.run = record({**night(first, whose), "started": run(night=6)["started"]})
    passes._pytest = lambda *_: (0, record(night(left.pop(0), whose)))
    passes.measure_again(trends.lines(history.read(365)))
    history.add(passes.run)
    return digest_of(history), len(left)


def test_a_rise_that_repeats_shows_on_its_first_night_in_every_form(tmp_path):
    digest, _ = measured(tmp_path, 1.25, [1.25] * 3)
    assert (digest.status, digest.headline) == (2, "1 benchmark takes more memory")
    for render in (summary.text, summary.markdown, html.render, junit.render):
        assert "peak memory +25.0%, from 1.00 GiB to 1.25 GiB" in render(digest)


@pytest.mark.parametrize(
    ("first", "again", "whose", "unused"),
    [(1.25, [1, 1], "device", 0), (0.7, [0.7] * 3, "device", 0), (1.25, [1.25], "host", 1)],
)
def test_one_odd_peak_or_a_fall_is_no_alarm(tmp_path, first, again, whose, unused):
    digest, left = measured(tmp_path, first, again, whose)
    assert (digest.status, left) == (0, unused)


def test_a_rise_stands_until_it_is_accepted_apart_from_the_speed(tmp_path, capsys):
    history = store(tmp_path, *[night(1, "host")] * 6, *[night(1.1, "host")] * 4)
    assert "the host's peak memory +10.0%" in summary.text(digest_of(history))
    assert digest_of(store(tmp_path, run(benchmark(100, "throughput::other")))).status == 2
    assert main(["accept", "--history", str(tmp_path)]) == 0
    assert f"accepted {BENCHMARK}: the host's peak memory" in capsys.readouterr().out
    assert digest_of(store(tmp_path, night(1.1, "host"))).status == 0


def test_noise_and_a_change_of_whose_memory_is_measured_are_no_rise(tmp_path):
    rng = random.Random(0)
    noisy = [night(rng.gauss(1, 0.05), "host") for _ in range(40)]
    assert digest_of(store(tmp_path, *noisy)).status == 0
    assert digest_of(store(tmp_path, *[night(3)] * 6)).status == 0
