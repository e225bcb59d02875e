"""No output of truestep replaces an input or another release's data, or opens up a private file."""

import shutil
import stat

import pytest
from driving import ROOT, command

from truestep import SetupError, cli
from truestep.results.storage import kept
from truestep.results.storage.files import check_writable, copy_into, writing

WRITTEN = ROOT / "tests/released/written"


def mode_of(path):
    return stat.S_IMODE(path.stat().st_mode)


@pytest.mark.parametrize("mode", [0o600, 0o640, 0o666])
def test_a_file_that_is_written_again_keeps_its_mode_even_as_a_draft(tmp_path, mode):
    (file := tmp_path / "results.json").write_text("old")
    file.chmod(mode)
    with writing(file) as draft:
        assert [mode_of(path) for path in tmp_path.iterdir()] == [mode] * 2
        draft.write(b"new")
    assert (file.read_text(), mode_of(file)) == ("new", mode)


@pytest.fixture
def trace(tmp_path):
    (tmp_path / "trace").mkdir()
    (tmp_path / "trace/trace.json").write_text("old")
    kept.keep(tmp_path / "trace", {"stack": "1"}, tmp_path / "kept/case")
    (tmp_path / "trace/trace.json").write_text("new")
    return tmp_path / "trace"


def test_only_the_same_release_replaces_a_kept_checkpoint(tmp_path, trace):
    case = tmp_path / "kept/case"
    with pytest.raises(SetupError, match=r"another release's checkpoint \(stack 1 -> 2\)"):
        kept.keep(trace, {"stack": "2"}, case)
    with pytest.raises(SetupError, match="is in the way"):
        kept.keep(trace, {"stack": "1"}, tmp_path / "kept")
    with pytest.raises(SetupError, match="cannot be written"):
        kept.keep(tmp_path / "gone", {"stack": "1"}, case)
    assert (case / "trace.json").read_text() == "old"
    case.chmod(0o700)
    (case / "trace.json").chmod(0o600)
    kept.keep(trace, {"stack": "1"}, case)
    assert (case / "trace.json").read_text() == "new"
    copy_into(trace, case)
    assert (mode_of(case), mode_of(case / "trace.json")) == (0o700, 0o600)
    assert list(case.parent.iterdir()) == [case]


def test_one_folder_is_not_both_resumed_and_saved_to_however_it_is_spelt(tmp_path, trace):
    (tmp_path / "link").symlink_to("kept")
    (tmp_path / "picked").mkdir()
    (tmp_path / "picked/case").symlink_to(tmp_path / "kept/case")
    for name in ("kept", "link", "absent/../kept", "picked"):
        with pytest.raises(SetupError, match="give --truestep-save-to another folder"):
            kept.check_folders(tmp_path / name, tmp_path / "kept")
    shutil.copytree(trace, tmp_path / "kept/case/older/case")
    with pytest.raises(SetupError, match="another folder"):
        kept.check_folders(tmp_path / "kept", tmp_path / "kept/case/older")
    kept.check_folders(tmp_path / "kept/new", tmp_path / "kept")


@pytest.mark.parametrize(
    ("words", "says"),
    [
        ("--truestep-save-to=kept --truestep-resume-from=./kept/", "another folder"),
        ("--known-failures=known --truestep-json=known", "is an input"),
        ("--target=deepspeed --target-option=config=ds.json --truestep-html=ds.json", "an input"),
    ],
)
def test_a_run_that_would_replace_its_input_is_refused(tmp_path, trace, words, says):
    (tmp_path / "known").write_text("format = 1\n")
    (tmp_path / "ds.json").write_text('{"gradient_clipping": 1}')
    run = command(tmp_path, "truestep", "run", "-k", "no_such_case", *words.split())
    assert (run.status, says in run.output) == (4, True), run.output


def test_a_report_replaces_no_source_file_and_no_night(tmp_path, capsys):
    (tmp_path / "train.py").touch()
    with pytest.raises(SetupError, match="is no report"):
        check_writable(tmp_path / "train.py", "--truestep-json")
    history = shutil.copytree(WRITTEN / "history", tmp_path / "history")
    night = next((history / "nights").iterdir())
    assert cli.main(["report", str(history), "--html", str(night)]) == 4
    assert "is an input" in capsys.readouterr().err
