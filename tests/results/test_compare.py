import json

import pytest

from truestep.cli import main

HUNCH = {"stage": "gradient", "step": 1, "tensor": "w", "hint": "a hunch"}


def results(path, version="1.0", complete=True, **outcomes):
    target = {"name": "npu", "backend": "chip", "hardware": True, "versions": {"sdk": version}}
    cases = [
        {"id": name, "outcome": outcome, "reason": f"why {name}", "findings": [HUNCH]}
        for name, outcome in outcomes.items()
    ]
    data = {"format": 1, "complete": complete, "targets": [target], "cases": cases}
    path.write_text(json.dumps(data, indent=1).replace("\n", "\r\n"), encoding="utf-8-sig")
    return str(path)


@pytest.mark.parametrize(
    ("before", "now", "status", "heading"),
    [
        ("passed", "failed", 1, "broke"),
        ("passed", "error", 1, "broke"),
        ("passed", "known", 1, "passed before, a known failure now"),
        ("passed", "unsupported", 1, "passed before, unsupported now"),
        ("failed", "passed", 0, "fixed"),
        ("known", "passed", 0, "fixed"),
        ("unsupported", "passed", 0, "passes now"),
        ("unsupported", "failed", 0, "failing"),
        ("failed", "failed", 0, "still failing"),
    ],
)
def test_each_change_is_named(tmp_path, capsys, before, now, status, heading):
    old = results(tmp_path / "old.json", steady="passed", case=before)
    new = results(tmp_path / "new.json", "2.0", steady="passed", case=now)
    assert main(["compare", old, new]) == status
    lines = capsys.readouterr().out.splitlines()
    assert lines[0] == "npu: sdk 1.0 -> 2.0"
    assert lines[2].startswith(heading)
    assert lines[3] == "  case"
    assert ("      likely cause: a hunch" in lines) == (now == "failed" != before)


@pytest.mark.parametrize(
    ("new", "status"),
    [({"one": "passed"}, 0), ({"one": "passed", "complete": False}, 1), ({"other": "passed"}, 1)],
)
def test_missing_cases_count_only_if_the_new_run_shows_nothing(tmp_path, capsys, new, status):
    old = results(tmp_path / "old.json", one="passed", two="passed")
    assert main(["compare", old, results(tmp_path / "new.json", **new)]) == status
    assert "no longer run" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("text", "says"),
    [
        ("{", "this is not JSON"),
        ("[]", "is not a results file"),
        ('{"benchmarks": []}', "is not a results file"),
        ('{"targets": [], "cases": [{"id": "a", "outcome": "fine"}]}', "is not a results file"),
        ('{"format": 2}', "upgrade truestep"),
        (None, "cannot be read"),
    ],
)
def test_a_wrong_file_is_named(tmp_path, capsys, text, says):
    if text:
        (tmp_path / "new.json").write_text(text)
    assert main(["compare", results(tmp_path / "old.json"), str(tmp_path / "new.json")]) == 4
    assert says in capsys.readouterr().err
