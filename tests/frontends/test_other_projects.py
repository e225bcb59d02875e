"""A project's own options, keys and fixtures stay its own, and truestep's stay within reach."""

import pytest
from driving import command, environment

NAMES = ("target", "workload", "target-python", "known-failures")
OPTIONS = f"""
def pytest_addoption(parser):
    for name in {NAMES}:
        parser.addoption("--" + name, default="staging")
    parser.addoption("--require-hardware", default="no")
    parser.addini("target", "theirs", default="unset")
    parser.addini("target_ranks", "theirs", type="args")
"""
FIXTURES = """
import pytest

@pytest.fixture(params=["a", "b"])
def device(request): return request.param

@pytest.fixture(name="spec")
def their_spec(): return "their spec"

@pytest.fixture
def stopwatch(): return "their stopwatch"
"""
THEIR_TEST = """
def test_theirs(request, device, stopwatch):
    assert device in "ab"
    assert (request.getfixturevalue("spec"), stopwatch) == ("their spec", "their stopwatch")
    assert request.config.getoption("--target") == request.config.option.target == WANTED
    assert request.config.getoption("workload") == "staging"
    assert request.config.getini("target") == "moon"
"""
OUR_TEST = """
from truestep.testing import cases
from truestep import RunSpec

@cases(lambda scope: [scope.shape(RunSpec("probe"))], labels=False)
def test_ours(device, spec):
    assert (device.name, spec.workload) == ("cpu:eager", "probe")
"""
OURS = ("-p", "truestep.pytest_plugin")
ORDERS = {
    "conftest.py": (),
    "before.py": ("-p", "before", *OURS),
    "after.py": (*OURS, "-p", "after"),
    "deep/conftest.py": (),
}


def project(folder, file, wanted="prod"):
    (folder / "deep").mkdir()
    (folder / file).write_text(FIXTURES + OPTIONS)
    (folder / "deep/test_theirs.py").write_text(f"WANTED = {wanted!r}{THEIR_TEST}")
    (folder / "pytest.ini").write_text("[pytest]\ntarget = moon\ntarget_ranks = a b\n")


@pytest.mark.parametrize("file", ORDERS)
def test_a_project_keeps_its_options_keys_and_fixtures(tmp_path, file):
    is_late = file.startswith("deep")  # pytest finds this conftest only as it collects
    project(tmp_path, file, "staging" if is_late else "prod")
    run = command(tmp_path, "pytest", *ORDERS[file], *([] if is_late else ["--target", "prod"]))
    assert (run.status, "2 passed" in run.output) == (0, True), run.output
    assert not (tmp_path / ".truestep").exists()


@pytest.mark.parametrize("words", [("-p", "theirs", *OURS), (*OURS, "-p", "theirs")])
def test_a_device_that_a_hook_gives_values_starts_no_run(tmp_path, words):
    hook = "def pytest_generate_tests(metafunc): metafunc.parametrize('device', ['cpu', 'meta'])"
    (tmp_path / "theirs.py").write_text(hook)
    (tmp_path / "test_it.py").write_text("def test_it(device): assert device in ('cpu', 'meta')")
    run = command(tmp_path, "pytest", *words)
    assert (run.status, "2 passed" in run.output) == (0, True), run.output
    assert not (tmp_path / ".truestep").exists()


@pytest.mark.parametrize("file", ["conftest.py", "before.py"])
def test_a_project_can_have_both(tmp_path, file):
    project(tmp_path, file)
    (tmp_path / "test_ours.py").write_text(OUR_TEST)
    words = ("pytest", *ORDERS[file], "--target=prod")
    run = command(tmp_path, *words, "--truestep-target=cpu:eager")
    assert (run.status, "3 passed" in run.output) == (0, True), run.output


def test_a_target_that_went_to_the_project_is_not_replaced_by_the_cpu(tmp_path):
    project(tmp_path, "conftest.py")
    run = command(tmp_path, "pytest", "--pyargs", "truestep_suites", "--target=ipu", "--co")
    assert run.status == pytest.ExitCode.USAGE_ERROR
    assert "truestep's own is --truestep-target" in run.output
    plan = command(
        tmp_path, "truestep", "run", "--plan", "--target", "ipu:single", "-k", "gradients"
    )
    assert (plan.status, "[ipu:single-" in plan.output) == (0, True), plan.output


@pytest.mark.parametrize("autoload", [True, False])
def test_a_plain_test_and_a_conftest_that_builds_on_our_fixture(tmp_path, autoload):
    (tmp_path / "conftest.py").write_text(
        "import pytest\npytest_plugins = ['truestep.pytest_plugin']\n"
        "@pytest.fixture\ndef spec(spec): return spec.replace(lr=0.5)\n"
    )
    (tmp_path / "test_it.py").write_text("def test_it(spec): assert spec.lr == 0.5")
    env = environment(PYTEST_DISABLE_PLUGIN_AUTOLOAD="" if autoload else "1")
    run = command(tmp_path, "pytest", "--target", "ipu:single", "--co", "-q", env=env)
    assert "test_it[ipu:single-bert-fp32" in run.output
