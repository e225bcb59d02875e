"""The operator table: its files, its command, its page, and lists of required operators."""

import csv
import json

import browser
import pytest
from driving import ROOT, TESTBED, run_suites
from nights import case, record, run, store, target
from report_page import Page

from truestep import SetupError
from truestep.cli import main
from truestep.findings.operators import Tried, tally
from truestep.results.operators.required import read_required, unmet
from truestep.results.operators.table import rows_of
from truestep.results.report import html
from truestep.results.report.digest import Digest
from truestep.results.report.gaps import Asked, JudgedPlace, balance
from truestep.results.storage.records import LiveCase, OperatorRow
from truestep.results.storage.results import plain, write_results

ROWS = [
    OperatorRow("aten.mm", "float32", "right", "eager", 4, 0.25, ("empty", "sliced")),
    OperatorRow("aten.mm", "bfloat16", "right", "eager", 2, 0.5),
    OperatorRow("aten.add", "float32", "right", calls=1),
    OperatorRow("aten.add", "float16", "refused", reason="=no half"),
    OperatorRow("mylib.rope", "float32", "right", calls=1),
    OperatorRow("aten.erf", "float32", "wrong", call="<b>erf</b>", known="old", script="erf.py"),
]
EMULATOR = target(backend="emulator", hardware=False)


def results(rows=ROWS, on=EMULATOR):
    return run(case(on=on["name"]), targets=[on], operators={on["name"]: plain(rows)})


def saved(path, *arguments):
    write_results(path, record(results(*arguments)))
    return str(path)


def said(capsys, *words, status=0):
    assert main(list(map(str, words))) == status
    return "".join(capsys.readouterr())


def test_the_table_prints_and_exports_each_cell_and_labels_a_stand_in(tmp_path, capsys):
    file, export = saved(tmp_path / "r.json"), tmp_path / "t.csv"
    lines = [" ".join(line.split()) for line in said(capsys, "operators", file).splitlines()]
    assert "aten.mm right 0.25 right 0.5 - empty sliced" in lines
    assert "aten.erf wrong (known) - -" in lines
    assert lines[-1].endswith("known failure; 1 refused; 2 right [emulator, not hardware]")
    said(capsys, "operators", file, "--csv", export)
    cells = {(r["operator"], r["type"]): r for r in csv.DictReader(export.read_text().splitlines())}
    assert cells["aten.mm", "float16"]["status"] == "not tried"
    assert cells["aten.add", "float16"]["reason"] == "'=no half"
    assert cells["aten.erf", "float32"]["status"] == "wrong, as a known failure"
    assert all("not hardware" in cell["runs_on"] for cell in cells.values())
    assert "is an input" in said(capsys, "operators", file, "--csv", file, status=4)


def test_two_releases_or_two_targets_are_compared(tmp_path, capsys):
    worse = [OperatorRow("aten.mm", "float32", "refused", reason="gone"), *ROWS[1:]]
    old, new = saved(tmp_path / "old.json"), saved(tmp_path / "new.json", worse)
    assert "aten.mm right refused float32 gone" in " ".join(
        said(capsys, "operators", old, new, status=1).split()
    )
    assert "1 differ, and 0 are worse" in said(capsys, "operators", new, old)
    assert "aten.mm on npu" in said(capsys, "compare", old, new, status=1)
    both = results()
    both["targets"].append(target("other"))
    both["operators"]["other"] = plain(worse)
    (file := tmp_path / "both.json").write_text(json.dumps(both))
    words = ("operators", file, "--target", "npu", "--target", "other", "--csv", "-")
    assert ",aten.mm,float32,eager,right,refused," in said(capsys, *words, status=1)
    assert "it has: npu, other" in said(capsys, "operators", file, "--target=gpu", status=4)


def test_older_files_give_what_they_have(capsys):
    folder = ROOT / "tests/released/written-05fada5"
    assert "320 calls of 19 were judged" in said(capsys, "operators", folder / "watch.json")
    assert "no operator table" in said(capsys, "operators", folder / "results.json", status=4)


def test_a_night_keeps_a_wide_table_whole_and_small(tmp_path, capsys):
    rows = [
        OperatorRow(f"aten.op{n}", dtype, "right", "eager", n % 40, n % 97 / 100, ("contiguous",))
        for n in range(600)
        for dtype in ("float32", "bfloat16", "float16", "int64", "bool")
    ]
    store(tmp_path, results(rows))
    (night,) = tmp_path.glob("nights/*")
    assert night.stat().st_size < 40_000
    assert said(capsys, "operators", night) == said(
        capsys, "operators", saved(tmp_path / "r.json", rows)
    )
    assert len(html.render(Digest.of_run(record(results(rows))))) < 150_000


def test_each_of_many_wrong_operators_is_on_the_page_with_its_call_and_script():
    rows = [
        OperatorRow(f"aten.op{n}", "float32", "wrong", call=f"<call {n}>", script=f"/r_{n}.py")
        for n in range(300)
    ]
    page = html.render(Digest.of_run(record(results(rows))))
    assert all(f"&lt;call {n}&gt;" in page and f"/r_{n}.py" in page for n in range(300))


def test_a_known_failure_in_one_case_does_not_cover_for_another_case():
    new = OperatorRow("aten.erf", "float32", "wrong", call="new")
    cases = [LiveCase(id="a", outcome="known", tried=[row]) for row in (ROWS[-1], new)]
    assert [(row.call, row.known) for row in rows_of(cases)] == [("new", "")]


def required(folder, text):
    (folder / "list").write_text(text)
    return read_required(folder / "list")


def lacks(folder, text, rows=ROWS):
    return list(map(str, unmet(required(folder, text), "npu", rows)))


@pytest.mark.parametrize(
    "text",
    [
        *("mm", "aten.mm", "aten::mm", "torch.ops.aten.mm.default", "mm.out", "- `MM`  # ours"),
        *("mm bf16 torch.float32", "aten::mm: fp32, bfloat16", "mm, mylib::rope", "mylib.rope"),
        "aten::mm(Tensor self, Tensor mat2) -> Tensor",
        "Our list\n\nType;Op\nfp32;add.Tensor\n;mm\n",
    ],
)
def test_a_list_is_read_as_people_write_it(tmp_path, text):
    assert lacks(tmp_path, text) == []
    assert lacks(tmp_path, text, rows=ROWS[-1:]) != []


@pytest.mark.parametrize(
    ("text", "why"),
    [
        ("add", "aten.add is required, and was refused in float16 (=no half)"),
        ("mm half", "aten.mm is required, and was never tried in float16"),
        ("mm compiled", "aten.mm is required, and was never tried in compiled"),
        ("erf", "aten.erf is required, and was wrong in float32 (a known failure: old)"),
        ("addd", "aten.addd is required, and was never tried (is add meant?)"),
    ],
)
def test_what_a_table_lacks_is_said_with_its_reason(tmp_path, text, why):
    assert lacks(tmp_path, text) == [why]


def test_one_refused_call_among_right_ones_is_a_refusal(tmp_path):
    right, refused = Tried("aten.mm", "float32", "right"), Tried("aten.mm", "float32", "refused")
    for calls in ([right, refused, right], [refused, right]):
        rows = [OperatorRow(**vars(row)) for row in tally(calls)]
        assert "was refused" in lacks(tmp_path, "mm", rows)[0]


@pytest.mark.parametrize(
    ("text", "problem"),
    [("mm\nmm, float23", "line 2: 'float23' is no type"), ("# none", "requires no operator")],
)
def test_a_bad_list_is_refused(tmp_path, text, problem):
    with pytest.raises(SetupError, match=problem):
        required(tmp_path, text)


def test_an_export_requires_what_was_right_in_it(tmp_path, capsys):
    old, export = saved(tmp_path / "old.json"), tmp_path / "t.csv"
    said(capsys, "operators", old, "--csv", export)
    said(capsys, "operators", old, "--require-operators", export)
    new = saved(tmp_path / "new.json", ROWS[1:])
    assert "aten.mm is required" in said(
        capsys, "operators", new, "--require-operators", export, status=1
    )


@pytest.mark.parametrize(
    ("text", "may_skip", "is_green"),
    [("mm", False, True), ("sort", False, False), ("sort", True, True), ("add", True, False)],
)
def test_a_narrowed_run_need_not_try_them_but_may_not_refuse_them(
    tmp_path, text, may_skip, is_green
):
    own = LiveCase(id="a", target="npu", outcome="passed", has_verdict=True, tried=ROWS)
    needs = required(tmp_path, text)
    places = [JudgedPlace("npu")]
    found = balance(
        Asked(places, is_narrowed=True, operators=needs, may_skip_operators=may_skip), [own]
    )
    assert found.is_green == is_green
    assert Digest.of_run(record({**results(), "gaps": plain(found.gaps)})).status == int(
        not is_green
    )


@pytest.mark.slow
def test_a_run_fills_the_table_and_holds_it_against_the_list(tmp_path):
    (tmp_path / "list").write_text("fft_r2c\n")
    words = ("--target=faulty:wrong_kernels", "-k", "test_operators[ and awkward")
    done = run_suites(tmp_path, *TESTBED, *words, "--require-operators=list")
    assert "aten.fft_r2c is required, and was never tried" in done.output
    wrong = [row for row in done.results["operators"]["faulty"] if row["status"] == "wrong"]
    assert wrong
    for row in wrong:
        assert "called on" in row["call"]
        assert f"torch.ops.{row['operator']}." in (tmp_path / row["script"]).read_text()


@pytest.mark.browser
def test_the_page_searches_the_table(tmp_path):
    with browser.chromium() as driver:
        page = Page(driver, tmp_path)
        page.after(results())
        assert "<b>erf</b>" in page[".faults"]
        assert "not hardware" in page[".operators"]
        assert len(page.every(".grid tbody")) == 4
        page.find(".sieve input").send_keys("float16 refused")
        assert page.every(".grid code") == ["aten.add"]
        page.find("#find").send_keys("aten::mm")
        page.click("#operators-found a")
        assert page.every(".grid code") == ["aten.mm"]
        page.click(".operators a.refused")
        assert page.every(".grid code") == ["aten.add"]
        assert browser.faint_text(driver) == []
        rare = [OperatorRow("aten.add", name, "right", calls=1) for name in ("int8", "bool")]
        page.after(results([*ROWS, *rare, OperatorRow("aten.add", "uint16", "refused")]))
        assert page.every(".grid .shared p") == ["refused in uint16", "right in bool, int8"]
