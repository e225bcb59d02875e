"""truestep's entry into pytest: its options and fixtures. A run that uses neither is untouched."""

from __future__ import annotations

import contextlib
import importlib.util
import os
from collections.abc import Generator, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pytest

from truestep.errors import SetupError
from truestep.frontends.pytest_glue import fixtures, flags, hooks, options, startup
from truestep.frontends.pytest_glue.hooks import SESSION
from truestep.runs.running.screen import Screen, printable

if TYPE_CHECKING:
    from truestep.frontends.pytest_glue.session import Session
    from truestep.frontends.pytest_glue.watching import WatchFixture
    from truestep.runs.judging.device import Device
    from truestep.runs.judging.stopwatch import Stopwatch
    from truestep.runs.planning.scope import Case
    from truestep.spec import RunSpec


def pytest_addhooks(pluginmanager: pytest.PytestPluginManager) -> None:
    pluginmanager.add_hookspecs(hooks)


def pytest_addoption(parser: pytest.Parser, pluginmanager: pytest.PytestPluginManager) -> None:
    flags.add_full_names(parser)
    if pluginmanager._confcutdir is not None:  # a conftest loads us, so the next hook is past
        flags.add_short_names(parser)


@pytest.hookimpl(wrapper=True)
def pytest_load_initial_conftests(
    early_config: pytest.Config, args: list[str], parser: pytest.Parser
) -> Generator[None, None, None]:
    try:
        yield
        startup.look_again(early_config, args, parser)
    finally:
        flags.add_short_names(parser)


@pytest.hookimpl(wrapper=True)
def pytest_cmdline_main(config: pytest.Config) -> Generator[None, Any, Any]:
    if config.getoption("truestep:--truestep-plan") and hasattr(config.option, "numprocesses"):
        config.option.numprocesses = 0
    if not config.option.help:
        flags.release_short_names(config._parser)
    try:
        return (yield)
    except pytest.UsageError as error:
        if _is_ours(config):
            error.args = tuple(printable(str(text)) for text in error.args)
        raise


def _is_ours(config: pytest.Config) -> bool:
    named = {_part_of_the_suites(config, argument) for argument in config.args}
    return bool(named - {"none"}) or options.any_given(config)


@pytest.hookimpl(optionalhook=True, tryfirst=True)
def pytest_xdist_auto_num_workers(config: pytest.Config) -> int | None:
    if not _is_ours(config) or os.environ.get("PYTEST_XDIST_AUTO_NUM_WORKERS"):
        return None
    from truestep.runs.planning import capacity
    from truestep.runs.running.run import Run
    from truestep.worker.host import limits

    with _as_usage_error():
        run = Run(options.read_settings(config), {})
        try:
            return capacity.auto_workers(run.scopes, limits.cores(), capacity.free_memory())
        finally:
            run.retire()
            run.close_workdir()


@contextlib.contextmanager
def _as_usage_error() -> Iterator[None]:
    try:
        yield
    except SetupError as error:
        raise pytest.UsageError(printable(str(error))) from None


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line("markers", "truestep_cases: set by truestep.testing.cases")
    config.addinivalue_line(
        "markers", "truestep_new_process: the check replaces its worker, so start one early"
    )
    config.addinivalue_line(
        "markers", "truestep_rehearsed: the check may be called ahead, to learn what it will train"
    )
    if config.option.help:
        return
    named = [_part_of_the_suites(config, argument) for argument in config.args]
    if "all" in named:
        _session(config).collection.add_plugins_checks()
    elif "some" in named or options.any_given(config):
        _session(config)


def _part_of_the_suites(config: pytest.Config, argument: str) -> str:
    spec = importlib.util.find_spec("truestep_suites")
    if spec is None or spec.origin is None:
        return "none"
    suites = Path(spec.origin).resolve().parent
    path = (config.invocation_params.dir / argument.partition("::")[0]).resolve()
    is_checkout = path == suites.parent and path.name == "suites"
    if argument == "truestep_suites" or path == suites or is_checkout:
        return "all"
    return "some" if argument.startswith("truestep_suites.") or suites in path.parents else "none"


def _session(config: pytest.Config) -> Session:
    from truestep.frontends.pytest_glue.session import Session

    session = config.pluginmanager.get_plugin(SESSION)
    if not isinstance(session, Session):
        with _as_usage_error():
            startup.refuse_misspelt_keys(config)
            remarks = startup.clashes(config)
            session = Session(config)
            session.run.remarks += remarks
            config.pluginmanager.register(session, SESSION)
            _guard_terminal(config)
            config.add_cleanup(session.run.close_workdir)
            config.add_cleanup(session.run.retire)
            if not session.is_xdist_worker:
                workers = len(config.getoption("tx", None) or [None])
                session.run.look_models_over(workers)
    return session


def _guard_terminal(config: pytest.Config) -> None:
    if config.pluginmanager.has_plugin(SESSION):
        reporter = config.pluginmanager.get_plugin("terminalreporter")
        if reporter and not isinstance(reporter._tw._file, Screen):
            reporter._tw._file = Screen(reporter._tw._file, reporter._tw.hasmarkup)


@pytest.hookimpl(tryfirst=True)
def pytest_sessionstart(session: pytest.Session) -> None:
    _guard_terminal(session.config)  # pytest has no terminal yet when it configures us
    fixtures.offer(session.config.pluginmanager, _FIXTURES)


@pytest.hookimpl(wrapper=True, specname="pytest_generate_tests")
def pytest_generate_tests_around(metafunc: pytest.Metafunc) -> Generator[None, Any, Any]:
    fixtures.claim(metafunc, _FIXTURES)
    result = yield
    # Only now is it known that no other plugin gives this test's `device` its values.
    if not _is_known_as_ours(metafunc) and fixtures.needs_a_case(metafunc):
        _session(metafunc.config).collection.parametrize(metafunc)
    return result


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    if _is_known_as_ours(metafunc) and fixtures.needs_a_case(metafunc):
        _session(metafunc.config).collection.parametrize(metafunc)


def _is_known_as_ours(metafunc: pytest.Metafunc) -> bool:
    return "truestep_case" in metafunc.fixturenames and (
        fixtures.is_check(metafunc) or fixtures.imports_truestep(metafunc.module)
    )


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item: pytest.Item) -> Generator[None, None, None]:
    session = item.config.pluginmanager.get_plugin(SESSION)
    if session is None or "truestep_case" not in getattr(item, "fixturenames", ()):
        return (yield)
    __tracebackhide__ = True
    with session.run.workdir.watching_space():
        return (yield)


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_logreport(report: pytest.TestReport) -> None:
    """xdist's controller collects nothing, so it learns only here that a test watches a script."""
    node = getattr(report, "node", None)
    is_watched = hasattr(report, "truestep_watched")
    if is_watched and node and not node.config.pluginmanager.has_plugin(SESSION):
        _session(node.config).pytest_runtest_logreport(report)


@pytest.fixture
def truestep_case(request: pytest.FixtureRequest) -> Case:
    """The target, configuration and specs of the current case."""
    case: Case = request.param
    return case


@pytest.fixture
def truestep_watch(request: pytest.FixtureRequest) -> WatchFixture:
    """`truestep_watch("python train.py")` runs that command, and fails unless it is sound."""
    from truestep.frontends.pytest_glue.watching import WatchFixture

    return WatchFixture(_session(request.config).run, request.node)


def device(request: pytest.FixtureRequest, truestep_case: Case) -> Device:
    """The target under test: `device.train(spec, steps)` gives a trace."""
    return _session(request.config).device(request.node, truestep_case)


def spec(truestep_case: Case) -> RunSpec:
    """What the current case trains."""
    return truestep_case.specs[0]


def other_spec(truestep_case: Case) -> RunSpec:
    """The second spec of a case that compares two."""
    return truestep_case.specs[1]


def stopwatch(device: Device, benchmark: Any) -> Iterator[Stopwatch]:
    """Times the target's steps, for pytest-benchmark to show and store."""
    from truestep.runs.judging.stopwatch import Stopwatch

    stopwatch = Stopwatch(device, benchmark)
    yield stopwatch
    # After a worker's error, pytest-benchmark would blame the test for timing nothing.
    benchmark.skipped |= stopwatch.was_started


# Other projects use these names too, so `fixtures` decides which test gets whose.
_FIXTURES = (stopwatch, device, spec, other_spec)
