"""What keeps the tests quick: workers that start warm, and work that is shared out evenly."""

import os
import socket
import subprocess
import sys
import tempfile

import pytest
from driving import WARM


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Under `--dist loadgroup`, a file's tests stay together only where they share a fixture."""
    for item in items:
        fixtures = item._fixtureinfo.name2fixturedefs.values()
        if any(definitions[-1].scope == "module" for definitions in fixtures):
            item.add_marker(pytest.mark.xdist_group(item.path.stem))


@pytest.fixture(scope="session", autouse=True)
def warm_workers():
    """See support/warm/server.py. With TRUESTEP_TEST_COLD set, every worker starts as a user's."""
    if os.environ.get("TRUESTEP_TEST_COLD"):
        yield
        return
    with tempfile.TemporaryDirectory() as folder, pytest.MonkeyPatch.context() as patch:
        with socket.socket(socket.AF_UNIX) as listener:
            listener.bind(f"{folder}/warm")
            listener.listen()
            words = [sys.executable, WARM / "server.py", str(os.getpid())]
            server = subprocess.Popen(words, stdin=listener, start_new_session=True)
        patch.setenv("TESTS_WARM_SOCKET", f"{folder}/warm")
        patch.setenv("TESTS_WARM_PREFIX", sys.prefix)
        yield
        server.kill()
        server.wait()
