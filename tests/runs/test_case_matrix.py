"""The levels cover what they promise."""

import dataclasses
import importlib
import itertools
import re
import runpy
from types import SimpleNamespace

import pytest
from driving import ROOT, command
from hypothesis import given, settings
from hypothesis import strategies as st

from truestep import RunSpec, SetupError
from truestep.runs.planning.registry import Registry
from truestep.runs.planning.settings import LEVELS
from truestep.runs.planning.shares import SHARES
from truestep_suites import matrix
from truestep_suites.pairwise import cover, pairs_in
from truestep_suites.rows import Row
from truestep_suites.table import TABLE, from_table

SCRIPT = SimpleNamespace(**runpy.run_path(str(ROOT / "scripts" / "coverage-page")))
REGISTRY = Registry()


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


def test_a_configuration_that_compiles_gets_kernel_workloads_at_the_full_level(tmp_path):
    quick, full = (planned(tmp_path, "cpu:compile", level) for level in ("quick", "full"))
    few, many = (set(re.findall(r"-(kernel_\w+)", " ".join(cases))) for cases in (quick, full))
    assert few == {"kernel_edges"} < many


@pytest.mark.parametrize("target", ["cpu:eager", "ipu"])
def test_the_quick_level_touches_every_check_and_setting(tmp_path, target):
    quick, full = (planned(tmp_path, target, level) for level in ("quick", "full"))
    slow = ("convergence::", "throughput::", "damage::test_a_save_that_is_cut_short", "traps::")
    full = [case for case in full if not case.startswith(slow)]
    quick = [case for case in quick if not case.startswith(slow)]

    def words(cases):
        runnable = [case for case in cases if "unsupported" not in case]
        found = {word for case in runnable for word in re.split(r"[-\[\]]", case)}
        families = r"^(acc|mb|clip|no_|sparse|serial|rounding|scheduler).*"
        return {re.sub(families, r"\1", word) for word in found}

    # On an IPU each of these would be one more build.
    spared = (
        {"dropout_probe", "rounding", "kernel_decoder", "kernel_experts", "kernel_vision"}
        | {"settings.default"}
        if target == "ipu"
        else {"static_scale", "format.dcp"}
    )
    assert words(full) - words(quick) == spared


def test_the_scenario_table_names_real_cases(tmp_path):
    targets = ("cpu", "ipu", "deepspeed", "cerebras")
    ids = [c.split()[0] for t in targets for c in planned(tmp_path, t, "full")]
    cluster = ["--target-option=mgmt_address=127.0.0.1:9", "--target-option=compile_only=true"]
    ids += planned(tmp_path, "cerebras", "full", *cluster)
    named = re.findall(r"`(\w+::test_[^`]+)`", (ROOT / "docs" / "suites.md").read_text())
    assert len(named) >= 7
    for pattern in named:
        expression = re.escape(pattern).replace(r"\*", ".*")
        assert any(re.match(expression, case) for case in ids), pattern


@pytest.fixture(scope="module")
def bundled():
    """Every bundled target's cases, and the rows that gave some of them."""
    giving, pairs, call, all_pairs = set(), {}, Row.__call__, matrix._all_pairs

    def watched(row, scope):
        if specs := call(row, scope):
            giving.add(row)
        return specs

    def pairs_once(scope):  # slow, and worked out from the one configuration alone
        return pairs.get(scope.name) or pairs.setdefault(scope.name, all_pairs(scope))

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Row, "__call__", watched)
        patch.setattr(matrix, "_all_pairs", pairs_once)
        plans = SCRIPT.plans_of(REGISTRY)
        yield SimpleNamespace(plans=plans, giving=set(giving))


def specs_in(cases):
    return {check: [case.specs for case in found] for check, found in cases.items()}


@pytest.mark.parametrize("level", LEVELS)
@pytest.mark.parametrize("target", SCRIPT.TARGETS)
@pytest.mark.parametrize(
    ("place", "takes"), [("first", tuple(SHARES)), ("middle", None), ("last", tuple(SHARES))]
)
@pytest.mark.slow
def test_a_new_configuration_moves_no_others_cases(bundled, target, level, place, takes):
    configs = list(REGISTRY.targets[target].configs)
    new = dataclasses.replace(configs[0], name="new", takes=takes)
    configs.insert({"first": 0, "middle": 1, "last": len(configs)}[place], new)
    scopes = SCRIPT.scopes_of(REGISTRY, target, level, configs)
    after = {s.config.name: specs_in(SCRIPT.cases_of(s)) for s in scopes if s.config.name != "new"}
    assert after == {name: specs_in(cases) for name, cases in bundled.plans[target][level].items()}


@pytest.mark.slow
def test_every_row_is_taken_by_some_configuration(bundled):
    giving = set(bundled.giving)
    [scope] = SCRIPT.scopes_of(REGISTRY, "cpu", "quick", REGISTRY.targets["cpu"].configs[:1])
    asked = dataclasses.replace(
        scope, chosen_workloads=("gpt", "bert_base"), save_to=ROOT, resume_from=ROOT, soak=1
    )

    def rows_in(row):
        return [row, *(r for s in row.sources if isinstance(s, Row) for r in rows_in(s))]

    for name, check in SCRIPT.CHECKS.items():
        rows = [row for top in check.rows for row in rows_in(top)]
        idle = [(row.sources, row.share) for row in rows if row not in giving and not row(asked)]
        assert not idle, name


@pytest.mark.slow
def test_every_share_is_listed_and_decides_some_case(bundled):
    listed = {s for t in SCRIPT.TARGETS for c in REGISTRY.targets[t].configs for s in c.takes or ()}
    assert listed == set(SHARES)
    named = {row.share for row in bundled.giving}
    indirect = ("build_", "lot_", "new_process", "damage_given")
    assert {share for share in SHARES if not share.startswith(indirect)} == named - {None}


def test_the_table_and_the_suites_have_the_same_checks():
    files = (ROOT / "suites" / "truestep_suites").glob("test_*.py")
    modules = {f.stem[5:]: importlib.import_module(f"truestep_suites.{f.stem}") for f in files}
    found = {suite: {n for n in vars(m) if n.startswith("test_")} for suite, m in modules.items()}
    assert found == {suite: set(checks) for suite, checks in TABLE.items()}
    with pytest.raises(LookupError, match="case_matrix::planned has no rows; add them in"):
        from_table(planned)


@pytest.mark.slow
def test_the_coverage_page_is_current(bundled):
    written = SCRIPT.page(bundled.plans)
    assert (ROOT / "docs" / "coverage.md").read_text() == written, "run scripts/coverage-page"


@pytest.mark.parametrize("target", ["cpu", "deepspeed", "ipu", "cerebras"])
@pytest.mark.slow
def test_a_rerun_on_one_configuration_finds_its_case(bundled, target):
    for level, config in itertools.product(LEVELS, REGISTRY.targets[target].configs):
        together = bundled.plans[target][level].get(config.name)
        if together:
            alone = SCRIPT.cases_of(*SCRIPT.scopes_of(REGISTRY, target, level, [config]))
            for check, cases in together.items():
                ids = {case.id for case in cases if not case.why_not()}
                assert ids <= {case.id for case in alone[check]}, check


def takers_of(share, *declared, is_whole=True):
    base = REGISTRY.targets["cpu"].configs[0]
    configs = [dataclasses.replace(base, name=f"c{i}", takes=t) for i, t in enumerate(declared)]
    scopes = SCRIPT.scopes_of(REGISTRY, "cpu", "quick", configs)
    selection = dataclasses.replace(scopes[0].selection, is_whole=is_whole)
    return [dataclasses.replace(scope, selection=selection).takes(share) for scope in scopes]


def test_no_share_is_lost():
    share = "new_process"
    assert takers_of(share, (share,), (), None) == [True, False, True]
    assert takers_of(share, (), ()) == [True, True]
    assert takers_of(share, (share,), (), is_whole=False) == [True, True]


def test_a_run_that_names_some_configurations_gives_them_every_share(tmp_path):
    cases = planned(tmp_path, "cpu:eager", "quick", "--target=cpu:fsdp2", "-k", "new_process")
    assert [re.search(r"cpu:(\w+)", case)[1] for case in cases] == ["eager", "fsdp2"]


@pytest.mark.parametrize(
    ("takes", "message"), [(("damgae",), "cpu:c0.*damgae.*damage"), ("damage", "a tuple of names")]
)
def test_an_unknown_share_is_refused(takes, message):
    with pytest.raises(SetupError, match=message):
        takers_of("damage", takes)


def test_a_batch_that_does_not_divide_is_refused():
    spec = RunSpec(accumulation=3, replicas=2)
    assert spec.split(12, 2).micro_batch == 3
    with pytest.raises(SetupError, match="batch of 12 does not divide into 13 micro-batches"):
        spec.split(12, 13)
