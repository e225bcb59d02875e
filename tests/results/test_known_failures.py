import fnmatch
import random
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
from driving import ROOT, TESTBED, run_suites

from truestep import Config, Finding, SetupError
from truestep.frontends.live.account import Account
from truestep.results.storage.known import CaseIndex, read_known_failures
from truestep.results.storage.records import LiveCase
from truestep.runs.planning.registry import Registry
from truestep.runs.running.run import Run
from truestep.target import Backend

ENTRY = """
[[failure]]
target = "faulty"
cases = "loss_match::test_gradients[faulty:CONFIG-*"
stage = "gradient"
factor = 3
versions = { torch = ">=2.0" }
reason = "sums, café"
"""


def read(tmp_path, data):
    path = tmp_path / "known.toml"
    path.write_bytes(data if isinstance(data, bytes) else data.encode())
    return read_known_failures(path)


@pytest.mark.parametrize(
    "saved",
    [
        ENTRY.encode("utf-8-sig"),
        ENTRY.encode("utf-16"),
        ENTRY.replace("\n", "\r\n").encode(),
        ENTRY.replace('stage = "gradient"', 'Stage = ["Gradient"]').replace("failure", "Failure"),
        'Format = "1"\n' + ENTRY.replace("torch", "Torch").replace("= 3", "= 3.0"),
    ],
)
def test_files_work_as_editors_save_them(tmp_path, saved):
    assert read(tmp_path, saved) == read(tmp_path, ENTRY)


@pytest.mark.parametrize(
    ("text", "says"),
    [
        (ENTRY.replace("factor = 3", ""), "entry 1: name the tensors or the factor"),
        (ENTRY.replace("factor = 3", "factor = '3'"), "give a number"),
        (ENTRY.replace("reason", "raeson"), "did you mean 'reason'"),
        (ENTRY.replace('"gradient"', '"backward"'), "unknown stage 'backward'"),
        (ENTRY.replace('">=2.0"', '"two"'), "write ranges"),
        (ENTRY.replace('{ torch = ">=2.0" }', '">=2.0"'), "write ranges"),
        (ENTRY.replace("[[failure]]", "[failure]"), "double brackets"),
        (ENTRY.replace("[[failure]]", "[[failures]]"), "did you mean 'failure'"),
        ("format = 2\n" + ENTRY, "this truestep reads format = 1"),
        (ENTRY + "Reason = 'two'", "entry 1: keys differ only in letter case"),
        (ENTRY + ENTRY + "tensors = [7]", r"entry 2: tensors is \[7\]; give a text in quotes"),
        (ENTRY.replace("factor = 3", "factor = true"), "give a number"),
        (ENTRY.replace('"faulty"', "[]"), "target is missing or empty"),
        (ENTRY.replace('versions = { torch = ">=2.0" }', ""), "versions is missing or empty"),
        (ENTRY + "kind = 'not_finit'", "did you mean 'not_finite'"),
        (ENTRY + "options = 'inductor'", "give each option its values"),
        (ENTRY + "oops", "is not valid TOML"),
        (ENTRY.encode("latin-1"), "line 8: this is not UTF-8"),
        pytest.param("#" * 2**21, "over the limit of 1 MiB", id="huge"),
    ],
)
def test_a_wrong_file_is_refused_with_the_cure(tmp_path, text, says):
    with pytest.raises(SetupError, match=says):
        read(tmp_path, text)


def test_an_entry_expects_only_what_it_names(tmp_path):
    (entry,) = read(tmp_path, ENTRY + 'tensors = "blocks.*"')
    assert entry.expects(Finding("gradient", 1, "blocks.0.up.weight", factor=3.001))
    assert not entry.expects(Finding("gradient", 1, "norm.weight", factor=3.0))
    assert not entry.expects(Finding("gradient", 1, "blocks.0.up.weight", factor=2.0))
    assert not entry.expects(Finding("gradient", 1, "blocks.0.up.weight"))
    assert not entry.expects(Finding("update", 1, "blocks.0.up.weight", factor=3.0))
    assert entry.holds_for({"torch": "2.13.0+cpu"})
    assert not entry.holds_for({"torch": "1.13.1"})
    assert not entry.holds_for({})


def known_in(config, case, backend="cpu", release="2.13.0", **options):
    """The scripts of the bundled entries that excuse a case of the target `torch`."""
    run = Run.__new__(Run)
    run._known_index = CaseIndex(Registry().read_known_failures())
    ran_on = Backend(backend, True, "", {"torch": release})
    run.client = lambda scope: SimpleNamespace(backend=ran_on)
    selection = SimpleNamespace(name="torch", options=options)
    entries = run.known_for(SimpleNamespace(selection=selection, config=Config(config)), case)
    return [Path(entry.script).stem for entry in entries]


def test_a_bundled_entry_is_about_one_compiler_device_and_range_of_releases():
    edges = ("compile", "loss_match::test_gradients[torch:compile-kernel_edges-fp32-sgd]")
    assert known_in(*edges, compiler="inductor") == ["torch_inductor_pooling_edge"]
    assert known_in(*edges, compiler="theirs") == []
    assert known_in(*edges, "npu", compiler="inductor") == []
    assert known_in(*edges, release="3.0", compiler="inductor") == []
    fused = ("eager", "test_updates[torch:eager-probe-bf16-momentum-update.fused-weights.bf16]")
    assert known_in(*fused) == ["torch_fused_sgd_16_bits"]
    assert known_in(*fused, "npu") == known_in(*fused, release="2.14.0") == []
    norm = ("compile", "loss_match::test_buffers[torch:compile-awkward-fp32-sgd-recompute]")
    assert known_in(*norm, compiler="eager") == ["torch_compile_eager_recompute"]
    assert known_in(*norm, compiler="theirs") == []


def test_no_bundled_entry_excuses_a_release_that_is_yet_to_come():
    folders = (
        "plugins/*/known*",
        "examples/*/*/known*",
        "benchmarks/*/known*",
        "examples/faults/*",
    )
    for file in (file for folder in folders for file in ROOT.glob(f"{folder}.toml")):
        for entry in read_known_failures(file):
            assert not entry.holds_for(dict.fromkeys(entry.versions, "99")), entry.origin


def test_a_pattern_with_an_exclamation_mark_takes_cases_out(tmp_path):
    text = ENTRY.replace('"loss_match::test_gradients[faulty:CONFIG-*"', '["*fp16*", "!*zero1*"]')
    (entry,) = read(tmp_path, text)
    assert [entry.covers(case) for case in ("zero0-fp16", "zero1-fp16", "zero0")] == [
        True,
        False,
        False,
    ]


@pytest.mark.slow
def test_known_other_stale_and_unmatched_entries_in_one_run(tmp_path):
    configs = ("summed", "one_percent", "beta2", "no_such_case")
    entries = [ENTRY.replace("CONFIG", config) for config in configs]
    entries.append(ENTRY.replace("CONFIG", "ten_percent").replace("3", "1.1").replace(">=", "<"))
    (tmp_path / "known.toml").write_text("".join(entries))
    targets = [f"--target=faulty:{config}" for config in (*configs[:3], "ten_percent")]
    chosen = "test_gradients and gpt-fp32"
    run = run_suites(tmp_path, *TESTBED, *targets, "--known-failures=known.toml", "-k", chosen)
    assert {case["config"]: case["outcome"] for case in run.cases} == {
        "summed": "known",
        "one_percent": "failed",
        "beta2": "passed",
        "ten_percent": "failed",
    }
    assert run.case("summed")["reason"] == "sums, café"
    assert f"a known failure now passes ({tmp_path}/known.toml, entry 3)" in run.output
    assert f"matches no case of this run ({tmp_path}/known.toml, entry 4)" in run.output
    assert f"is known only for torch<2.0 ({tmp_path}/known.toml, entry 5)" in run.output


@pytest.mark.parametrize(
    ("first", "second", "level", "all_suites", "says"),
    [
        ("known", "passed", "full", True, []),
        ("known", None, "full", True, []),
        ("passed", "passed", "full", False, []),
        ("passed", None, "quick", True, ["now passes"]),
        ("passed", None, "full", True, ["now passes", "matches no case"]),
    ],
)
def test_a_plugins_entry_is_stale_only_if_all_suites_miss_its_fault(
    tmp_path, first, second, level, all_suites, says
):
    entries = read(tmp_path, ENTRY.replace("CONFIG", "a") + ENTRY.replace("CONFIG", "b"))
    settings = SimpleNamespace(operator_lists=(), level=level)
    run = SimpleNamespace(known=entries, users_known=[], settings=settings, scopes=[])
    results = Account(run)
    backend = Backend("testbed", False, "a testbed", {"torch": "2.4"})
    for entry, config, outcome in zip(entries, "ab", (first, second)):
        record = {"target": "faulty", "config": config, "backend": backend}
        record["id"] = f"loss_match::test_gradients[faulty:{config}-gpt]"
        if outcome:
            hit = [entry.origin] * (outcome == "known")
            results.add(LiveCase(**record, outcome=outcome, known_hit=hit))
    lines = list(results.stale_known_failures(all_suites))
    assert len(lines) == len(says)
    assert all(part in line for part, line in zip(says, lines))
    for name in "ab":  # on one rank, the fault may only lack the others
        config = Config(name, replicated=True)
        selection = SimpleNamespace(name="faulty", options={})
        run.scopes.append(SimpleNamespace(selection=selection, config=config, ranks=1))
    assert list(results.stale_known_failures(all_suites)) == []


def test_a_plugins_entry_that_takes_a_configuration_out_is_not_stale_there(tmp_path):
    text = ENTRY.replace('"loss_match::test_gradients[faulty:CONFIG-*"', '["*", "!*:a-*"]')
    settings = SimpleNamespace(operator_lists=(), level="full")
    results = Account(
        SimpleNamespace(known=read(tmp_path, text), users_known=[], settings=settings, scopes=[])
    )
    backend = Backend("testbed", False, "a testbed", {"torch": "2.4"})
    case = "loss_match::test_gradients[faulty:a-gpt]"
    results.add(LiveCase(id=case, target="faulty", config="a", backend=backend, outcome="passed"))
    assert list(results.stale_known_failures(all_suites=True)) == []


SCRIPTS = sorted(
    {entry.script for path in Registry().known_failures for entry in read_known_failures(path)}
)


# test_cerebras_target.py and test_ipu_trainer.py run those that need a vendor's SDK.
@pytest.mark.parametrize("script", [s for s in SCRIPTS if not ("cerebras" in s or "poptorch" in s)])
@pytest.mark.slow
def test_each_bundled_entry_has_a_script_that_shows_the_fault(script, tmp_path):
    assert "import truestep" not in (ROOT / script).read_text()
    done = subprocess.run(
        [sys.executable, ROOT / script], cwd=tmp_path, capture_output=True, text=True
    )
    assert done.stdout.splitlines()[-1].startswith("FAULT"), done.stdout + done.stderr


@pytest.mark.slow
@pytest.mark.parametrize(("raises", "outcome"), [("*tile 7*", "known"), ("*tile 8*", "error")])
def test_an_exception_can_be_known(tmp_path, raises, outcome):
    entry = ENTRY.replace('stage = "gradient"\nfactor = 3', f'raises = "{raises}"')
    (tmp_path / "known.toml").write_text(
        entry.replace("faulty", "fragile").replace("CONFIG", "raises")
    )
    arguments = ("--target=fragile:raises", "--known-failures=known.toml")
    run = run_suites(tmp_path, *TESTBED, *arguments, "-k", "test_gradients and awkward")
    assert list(run.verdicts.values()) == [outcome]


def test_patterns_match_as_fnmatch_does(tmp_path):
    draw = random.Random(0)
    words = ["".join(draw.choices("ab**", k=draw.randint(1, 6))) for _ in range(200)]
    old = "loss_match::test_gradients[faulty:CONFIG-*"
    entries = read(tmp_path, "".join(ENTRY.replace(old, word) for word in words))
    index = CaseIndex(entries)
    for _ in range(100):
        case = "".join(draw.choices("ab", k=draw.randint(1, 7)))
        right = [entry for entry in entries if fnmatch.fnmatchcase(case, entry.cases[0])]
        assert index.covering(case.upper()) == right
