"""The hooks that truestep offers to pytest plugins."""

from __future__ import annotations

from typing import TYPE_CHECKING

import pytest

if TYPE_CHECKING:
    from truestep.protocol.messages import TrainerWrapper

SESSION = "truestep-session"
"""The name under which truestep's session is registered with pytest."""


@pytest.hookspec(firstresult=True)
def pytest_truestep_wrap_trainer(item: pytest.Item) -> TrainerWrapper | None:
    """Name a class for the worker to build around the target's trainer in this case.

    `truestep selftest` plants its faults so. Such a case's failure keeps no bundle.
    """
