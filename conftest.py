"""Loads truestep's pytest plugin in the checkout, even with autoloading off."""

import pytest


# Not `pytest_plugins`, which pytest refuses when a run from elsewhere reaches this file late.
def pytest_addoption(pluginmanager: pytest.PytestPluginManager) -> None:
    pluginmanager.import_plugin("truestep.pytest_plugin")
