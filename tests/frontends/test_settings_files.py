"""The settings file holds whatever the options name, in a rerun too, and its values have bounds."""

import json
import shlex
import subprocess
import sys

import pytest
from _pytest.config import _prepareconfig
from driving import command, environment

from truestep import RunSpec, SetupError
from truestep.frontends.pytest_glue.options import read_settings
from truestep.runs.planning.registry import Registry
from truestep.runs.planning.selection import select

OLD_TABLE = "[tool.pytest.ini_options]\n"
native = pytest.mark.skipif(pytest.version_tuple[0] < 9, reason="pytest 9 brought native TOML")


@pytest.fixture
def project(tmp_path):
    """Beside another project, into which options point."""
    for name, target in (("mine", "ipu:single"), ("other", "cpu:ddp")):
        (tmp_path / name).mkdir()
        text = f'{OLD_TABLE}target = ["{target}"]\ntruestep_seed = 7\n'
        (tmp_path / name / "pyproject.toml").write_text(text)
    (tmp_path / "other/old.json").touch()
    return tmp_path / "mine"


@pytest.mark.parametrize(
    "words",
    [
        ("run", "--truestep-json", "../other/old.json"),
        ("run", "--benchmark-storage", "../other"),
        ("nightly", "--target-python", sys.executable),
    ],
)
def test_a_path_among_the_options_keeps_the_settings(project, words):
    run = command(project, "truestep", *words, "--plan", "-k", "gradients")
    assert run.status == 0, run.output
    assert "[ipu:single-" in run.output
    assert "seed 7" in run.output


def test_selftest_keeps_them_too(project):
    (project / "pyproject.toml").write_text(f'{OLD_TABLE}target = ["abacus"]')
    run = command(project, "truestep", "selftest", "--truestep-workdir", "../other")
    assert "unknown target 'abacus'" in run.output


def test_pytest_itself_refuses_to_go_on_with_other_settings(project):
    words = ("--pyargs", "truestep_suites", "--truestep-workdir", "../other", "--co")
    run = command(project, "pytest", *words)
    assert run.status == pytest.ExitCode.USAGE_ERROR
    assert "join each option to its value with =" in run.output


@pytest.mark.parametrize(
    ("key", "meant"),
    [("targets", "target"), ("TARGET", "target"), ("truestep-level", "truestep_level")],
)
def test_a_misspelt_key_is_refused(project, key, meant):
    (project / "pyproject.toml").write_text(f'{OLD_TABLE}{key} = "ipu"\nasyncio_mode = "auto"')
    run = command(project, "truestep", "run", "--plan")
    assert (run.status, f"unknown key {key!r}; write {meant!r}" in run.output) == (4, True)


def test_a_value_that_is_a_folder_does_not_hide_the_conftest(project):
    for name in ("ipu", "tests"):
        (project / name).mkdir()
    (project / "tests/conftest.py").write_text(
        "def pytest_addoption(parser): parser.addoption('--a')"
    )
    (project / "tests/test_it.py").write_text("def test_it(device): pass")
    run = command(project, "pytest", "--target", "ipu", "--a=1", "--co", "-q")
    assert "test_it[ipu:pipelined" in run.output


def test_the_rerun_command_has_the_same_settings(project):
    (project / "conftest.py").write_text(
        "import json, sys\n"
        "def pytest_collection_finish(session):\n"
        "    item = session.items[0]\n"
        "    run = item.config.pluginmanager.get_plugin('truestep-session').run\n"
        "    s, own = run.settings, item.callspec.params['truestep_case'].scope.selection\n"
        "    seen = [item.name, sys.prefix, s.seed, s.timeout, s.ranks, own.python, own.options]\n"
        "    print(json.dumps(seen), file=open('seen', 'a'))\n"
    )
    (project / "python").write_text("#!/bin/sh\nexit 1\n")
    (project / "python").chmod(0o755)
    (project / "pyproject.toml").write_text(
        f'{OLD_TABLE}addopts = "--target cpu:eager --target ipu:single"\ntruestep_seed = 7\n'
        'target_python = ["./python"]\ntarget_option = ["ipus=4", "profile=here"]\n'
        'truestep_json = "all.json"\n'
    )
    words = ("--target-timeout=77", "-o", "target_ranks=4", "-k", "test_gradients", "-x")
    command(project, "truestep", "run", *words)
    results = (project / "all.json").read_text()
    rerun = shlex.split(json.loads(results)["cases"][0]["rerun"])
    again = subprocess.run(rerun, cwd=project, env=environment(), capture_output=True, text=True)
    first, second = map(json.loads, (project / "seen").read_text().splitlines())
    assert first == second, again.stdout
    assert first[2:6] == [7, 77, 4, str(project / "python")]
    assert (project / "all.json").read_text() == results


@pytest.fixture
def chosen(tmp_path, monkeypatch):
    """The settings and the first selection, for a run started in a folder below the file."""

    def choose(text="", *words):
        (tmp_path / "pyproject.toml").write_text(text or OLD_TABLE)
        (tmp_path / "below").mkdir(exist_ok=True)
        monkeypatch.chdir(tmp_path / "below")
        config = _prepareconfig(["-s", *words])
        try:
            settings = read_settings(config)
        finally:
            config._ensure_unconfigure()
        return settings, select(Registry(), settings)[0]

    return choose


def test_paths_in_target_options_start_at_the_file(chosen, tmp_path):
    options = '["corpus=text", "profile=/p", "wandb=a/b", "mount_dirs=a, ../b"]'
    text = f'{OLD_TABLE}target = ["cerebras"]\ntarget_option = {options}'
    own = chosen(text)[1].options
    assert (own["corpus"], own["profile"], own["wandb"]) == (f"{tmp_path}/text", "/p", "a/b")
    assert own["mount_dirs"] == f"{tmp_path}/a,{tmp_path}/../b"
    assert chosen(text, "--target-option=corpus=typed")[1].options["corpus"] == "typed"


@native
def test_native_numbers_and_booleans(chosen):
    settings, _ = chosen(
        '[tool.pytest]\ntarget = "ipu"\ntruestep_seed = 0x10\ntarget_timeout = 1.5\n'
        'target_compile_timeout = 9\nrequire_hardware = true\ntruestep_fresh_workers = "false"\n'
    )
    assert (settings.seed, settings.timeout, settings.compile_timeout) == (16, 1.5, 9)
    assert (settings.require_hardware, settings.fresh_workers) == (True, False)
    assert settings.targets == ["ipu"]


@native
@pytest.mark.parametrize(
    "line",
    [
        "target = [1]",
        "target_ranks = true",
        "target_ranks = 2.5",
        "truestep_json = 3",
        "workload = 1",
    ],
)
def test_a_native_value_of_the_wrong_kind(chosen, line):
    with pytest.raises(SetupError, match=line.split()[0].replace("_", ".")):
        chosen(f"[tool.pytest]\n{line}")


@pytest.mark.parametrize(
    ("word", "most"),
    [
        ("--target-option=accumulation=1000000000", 4096),
        ("--target-option=batch=65537", 65536),
        (f"--target-option=batch={'9' * 5000}", 65536),
        ("--target-option=devices=5000", 4096),
        ("--target-ranks=10000", 1024),
        ("--target-ranks=65", 64),
        ("--target-nodes=2000", 1024),
        (f"--truestep-seed={2**63}", 2**63 - 1),
    ],
    ids=lambda value: str(value)[:40],
)
def test_a_count_past_its_bound_is_refused(chosen, word, most):
    with pytest.raises(SetupError, match=rf"at most {most}\b"):
        chosen("", word)


@pytest.mark.parametrize("count", ["accumulation=4096", "batch=65536"])
def test_a_count_at_its_bound_is_planned(tmp_path, count):
    words = ("--target=cpu:ddp", "--truestep-level=full", f"--target-option={count}")
    run = command(tmp_path, "truestep", "run", "--plan", *words)
    assert (run.status, "test_any_split" in run.output) == (0, True), run.output[-999:]


def test_a_specs_counts_have_bounds():
    with pytest.raises(SetupError, match="at most 262144"):
        RunSpec(accumulation=10**9)
