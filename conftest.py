# Named here too, so that the suites run with PYTEST_DISABLE_PLUGIN_AUTOLOAD.
pytest_plugins = ["truestep.pytest_plugin"]
