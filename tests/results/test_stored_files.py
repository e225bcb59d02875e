"""Results on their way to a file and back, and the one way in which files are written."""

import json
import math
import os
import stat

import pytest
from nights import benchmark, case, failure, record, run, store, target

from truestep import SetupError
from truestep.results.storage.files import check_writable, write_whole, writing
from truestep.results.storage.results import read_run, write_results


def holds(whole, part):
    """Every key and value of `part` is in `whole`."""
    if isinstance(part, dict):
        return all(key in whole and holds(whole[key], value) for key, value in part.items())
    if isinstance(part, list):
        return len(whole) == len(part) and all(map(holds, whole, part))
    return whole == part or (math.isnan(whole) and math.isnan(part))


def test_results_keep_every_key_and_add_none_that_does_not_apply(tmp_path):
    damage = {"flipped bit": {"does": "refused", "promise": "guaranteed"}}
    data = run(failure(), benchmark(5, again=[4.0]), case(damage=damage, reason="\udc80"))
    write_results(tmp_path / "first", record(data))
    write_results(tmp_path / "second", read_run(tmp_path / "first"))
    written = json.loads((tmp_path / "second").read_text())
    assert holds(written, data)
    assert not {"throughput", "rerun", "bundle", "cause"} & written["cases"][2].keys()


def test_a_null_counts_as_an_absent_key(tmp_path):
    bare = case(reason=None, seconds=None, findings=[{"error": 1, "hint": None}])
    data = run(bare, benchmark(5, valid=None), targets=[target(notes=None)], complete=None)
    (tmp_path / "file").write_text(json.dumps(data))
    read = read_run(tmp_path / "file")
    assert (read.complete, read.cases[0].reason, read.cases[0].findings[0].error) == (True, "", 1)
    assert read.cases[1].valid_speed


def test_damage_is_named_with_its_file_place_and_cure(tmp_path):
    (tmp_path / "file").write_text(json.dumps(run(case(), benchmark(5, spread="wide"))))
    with pytest.raises(SetupError, match=r"/file .*cases\[1\]\.throughput\.spread.*restore"):
        read_run(tmp_path / "file")


@pytest.mark.parametrize(("more", "cause"), [({}, "see blocks"), ({"hint": ""}, "")])
def test_only_a_file_without_the_cause_takes_it_from_its_findings(tmp_path, more, cause):
    data = run({**failure(), **more})
    assert record(data).cases[0].likely_cause == cause
    assert store(tmp_path, data).read(1).last_run.cases[0].likely_cause == cause


@pytest.mark.parametrize("exists", [True, False])
def test_a_link_stays_a_link(tmp_path, exists):
    real, link = tmp_path / "real", tmp_path / "link"
    link.symlink_to(real)
    if exists:
        real.write_text("old and longer")
    check_writable(link, "--flag")
    write_whole(link, "new")
    assert (link.is_symlink(), real.read_text()) == (True, "new")


def test_a_link_into_a_missing_folder_is_refused_beforehand(tmp_path):
    (tmp_path / "link").symlink_to(tmp_path / "missing" / "real")
    with pytest.raises(SetupError, match="give --flag the path of a file"):
        check_writable(tmp_path / "link", "--flag")


def test_a_pipe_is_written_to(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    with open(os.open(pipe, os.O_RDONLY | os.O_NONBLOCK)) as reader:
        check_writable(pipe, "--flag")
        write_whole(pipe, "through")
        assert (reader.read(), stat.S_ISFIFO(pipe.stat().st_mode)) == ("through", True)


@pytest.mark.parametrize("name", ["real", "link"])
def test_an_error_in_mid_write_leaves_the_old_file(tmp_path, name):
    def fail():
        with writing(tmp_path / name) as file:
            file.write(b"half")
            raise OSError(28, "No space left on device")

    (tmp_path / "real").write_text("old")
    (tmp_path / "link").symlink_to("real")
    with pytest.raises(SetupError, match=f"{name} cannot be written: No space left"):
        fail()
    assert {file.name: file.read_text() for file in tmp_path.iterdir()} == {
        "real": "old",
        "link": "old",
    }
