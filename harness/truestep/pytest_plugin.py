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
from truestep.pytest_glue import hooks, options

if TYPE_CHECKING:
    from truestep.judging.device import Device
    from truestep.judging.stopwatch import Stopwatch
    from truestep.planning.scope import Case
    from truestep.pytest_glue.session import Session
    from truestep.spec import RunSpec

SESSION = "truestep-session"


def pytest_addhooks(pluginmanager: pytest.PytestPluginManager) -> None:
    pluginmanager.add_hookspecs(hooks)


def pytest_addoption(parser: pytest.Parser) -> None:
    options.add_options(parser)


@pytest.hookimpl(wrapper=True)
def pytest_cmdline_main(config: pytest.Config) -> Generator[None, Any, Any]:
    if config.getoption("truestep:--truestep-plan") and hasattr(config.option, "numprocesses"):
        config.option.numprocesses = 0
    return (yield)


@pytest.hookimpl(optionalhook=True, tryfirst=True)
def pytest_xdist_auto_num_workers(config: pytest.Config) -> int | None:
    named = {_part_of_the_suites(config, argument) for argument in config.args}
    is_ours = named - {"none"} or options.any_given(config)
    if not is_ours or os.environ.get("PYTEST_XDIST_AUTO_NUM_WORKERS"):
        return None
    from truestep.planning import capacity
    from truestep.running.run import Run

    with _as_usage_error():
        run = Run(options.read_settings(config), {})
        try:
            return capacity.auto_workers(run.scopes, capacity.cores(), capacity.free_memory())
        finally:
            run.retire()
            run.close_workdir()


@contextlib.contextmanager
def _as_usage_error() -> Iterator[None]:
    try:
        yield
    except SetupError as error:
        raise pytest.UsageError(str(error)) from None


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line("markers", "truestep_cases: set by truestep.testing.cases")
    config.addinivalue_line(
        "markers", "truestep_new_process: the check replaces its worker, so start one early"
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
    from truestep.pytest_glue.session import Session

    session = config.pluginmanager.get_plugin(SESSION)
    if not isinstance(session, Session):
        with _as_usage_error():
            session = Session(config)
            config.pluginmanager.register(session, SESSION)
            config.add_cleanup(session.run.close_workdir)
            config.add_cleanup(session.run.retire)
            if not session.is_xdist_worker:
                workers = len(config.getoption("tx", None) or [None])
                session.run.look_models_over(workers)
    return session


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    if "truestep_case" in metafunc.fixturenames:
        _session(metafunc.config).collection.parametrize(metafunc)


@pytest.fixture
def truestep_case(request: pytest.FixtureRequest) -> Case:
    """The target, configuration and specs of the current case."""
    case: Case = request.param
    return case


@pytest.fixture
def device(request: pytest.FixtureRequest, truestep_case: Case) -> Device:
    """The target under test: `device.train(spec, steps)` gives a trace."""
    return _session(request.config).device(request.node, truestep_case)


@pytest.fixture
def spec(truestep_case: Case) -> RunSpec:
    """What the current case trains."""
    return truestep_case.specs[0]


@pytest.fixture
def other_spec(truestep_case: Case) -> RunSpec:
    """The second spec of a case that compares two."""
    return truestep_case.specs[1]


@pytest.fixture
def stopwatch(device: Device, benchmark: Any) -> Iterator[Stopwatch]:
    """Times the target's steps, for pytest-benchmark to show and store."""
    from truestep.judging.stopwatch import Stopwatch

    stopwatch = Stopwatch(device, benchmark)
    yield stopwatch
    # After a worker's error, pytest-benchmark would blame the test for timing nothing.
    benchmark.skipped |= stopwatch.was_started
