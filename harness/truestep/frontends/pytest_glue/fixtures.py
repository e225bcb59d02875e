"""Whose `device`, `spec` or `stopwatch` a test gets, where a project has its own.

A test with `@cases` gets truestep's. Any other gets them only if nobody else has the name.
"""

from __future__ import annotations

import types
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import pytest
from _pytest.fixtures import getfixturemarker

_Functions = Sequence[Callable[..., Any]]


def _hidden(name: str) -> str:
    return f"_truestep_{name}"


def offer(plugins: pytest.PytestPluginManager, functions: _Functions) -> None:
    """Register each fixture under a name of our own, and its plain name if no plugin has it."""
    # A conftest's fixtures come before a plugin's anyway, and may build on ours.
    others = [p for name, p in plugins.list_name_plugin() if p and not name.endswith("conftest.py")]
    taken = {name for plugin in others for name in _fixture_names(plugin)}
    holder = types.ModuleType("truestep.fixtures")
    for function in functions:
        for name in {function.__name__, _hidden(function.__name__)} - taken:
            setattr(holder, name, pytest.fixture(_copy(function), name=name))
    plugins.register(holder, "truestep-fixtures")


def _copy(function: Callable[..., Any]) -> Callable[..., Any]:
    """A copy of `function`, since pytest 8 lets a function be only one fixture."""
    return types.FunctionType(function.__code__, function.__globals__)


def _fixture_names(plugin: object) -> Iterator[str]:
    owners = [plugin] if isinstance(plugin, types.ModuleType | type) else type(plugin).__mro__
    for owner in owners:
        for name, value in list(vars(owner).items()):
            marker = getfixturemarker(value)
            if type(marker).__name__ == "FixtureFunctionMarker":  # a mock has every attribute
                yield getattr(marker, "name", None) or name


def is_check(metafunc: pytest.Metafunc) -> bool:
    has_cases = metafunc.definition.get_closest_marker("truestep_cases") is not None
    return has_cases or "truestep_case" in metafunc.definition._fixtureinfo.initialnames


def imports_truestep(module: object) -> bool:
    for value in vars(module).values():
        is_named = issubclass(type(value), types.FunctionType | type)
        origin = (
            value.__name__ if type(value) is types.ModuleType else is_named and value.__module__
        )
        if str(origin).partition(".")[0] == "truestep":
            return True
    return False


def claim(metafunc: pytest.Metafunc, functions: _Functions) -> None:
    """Give a check our fixtures, in place of others that only share their names."""
    if not is_check(metafunc):
        return
    chains, manager = metafunc._arg2fixturedefs, metafunc.definition.session._fixturemanager
    for name in (function.__name__ for function in functions):
        chain = chains.get(name, ())
        # Those that ask for their own name only build on the one beneath.
        source = next((each for each in reversed(chain) if name not in each.argnames), None)
        is_meant = source and (
            "truestep_case" in source.argnames
            or source.func.__module__ in ("truestep.pytest_plugin", metafunc.module.__name__)
        )
        if not chain or is_meant:
            continue
        names, ours = manager.getfixtureclosure(metafunc.definition, (_hidden(name),), set())
        chains[name] = (*ours.pop(_hidden(name)), *(() if source else chain))
        for needed in names:
            if needed not in (*metafunc.fixturenames, _hidden(name)):
                metafunc.fixturenames.append(needed)
                chains.update({needed: ours[needed]} if needed in ours else {})


def needs_a_case(metafunc: pytest.Metafunc) -> bool:
    """Whether a test's fixtures lead to a case.

    They do not if the fixture that led to one has since been given values directly.
    """
    if "truestep_case" not in metafunc.fixturenames:
        return False
    names, seen = list(metafunc.definition._fixtureinfo.initialnames), set()
    while names:
        if (name := names.pop()) not in seen:
            seen.add(name)
            for each in reversed(metafunc._arg2fixturedefs.get(name, ())):
                names += each.argnames
                if name not in each.argnames:
                    break
    return "truestep_case" in seen
