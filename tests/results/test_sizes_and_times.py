"""Sizes and times are taken as people type them."""

import pytest
from driving import command

from truestep import SetupError
from truestep.results.units import parse_seconds, parse_size


def test_sizes():
    binary = ["12GiB", "12G", "12 g", "12Gi", "12288MiB", "12", 12, 12.0]
    assert {parse_size(text, "--memory", "GiB") for text in binary} == {12 << 30}
    assert parse_size("1.5 GB", "--memory") == 1_500_000_000


def test_times():
    alike = ["90m", "1h30m", "1h 30 min", "1.5 hours", "1:30:00", "90:00", "0-01:30:00", 5400]
    assert {parse_seconds(text, "--timeout") for text in alike} == {5400}


@pytest.mark.parametrize("parse", [parse_size, parse_seconds])
@pytest.mark.parametrize("text", ["", "0", "-1", "nan", "soon", "1,5m", "10x", "1h30", "1:99"])
def test_anything_else_names_the_option_and_the_cure(parse, text):
    with pytest.raises(SetupError, match=r"--it is .*such as"):
        parse(text, "--it")


def test_every_option_with_a_time_takes_one(tmp_path):
    (tmp_path / "pytest.ini").write_text("[pytest]\ntarget_compile_timeout = 2h\n")
    words = ["--target=ipu:single", "--target=cerebras", "--target-timeout=10m"]
    words += [f"--target-option={text}" for text in ("wait=2m", "job_time_sec=1h", "image_wait=0s")]
    run = command(tmp_path, "truestep", "run", "--plan", *words)
    assert run.status == 0, run.output
    assert all(text in run.output for text in ("wait=120", "job_time_sec=3600", "image_wait=0"))
