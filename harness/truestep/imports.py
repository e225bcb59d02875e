"""Objects named as `module:attribute`, so that pytest need not import what a worker will."""

from __future__ import annotations

import importlib
import os
import sys
from types import ModuleType
from typing import Any

from truestep.errors import SetupError


def resolve(reference: str) -> Any:
    module, _, attribute = reference.partition(":")
    return getattr(importlib.import_module(module), attribute)


def import_users(name: str) -> ModuleType:
    """An installed module, or the path of one with `.py` at its end."""
    folder, module = os.path.split(name[:-3]) if name.endswith(".py") else ("", name)
    if folder and folder not in sys.path:
        sys.path.append(folder)
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise SetupError(
            f"{name} cannot be imported ({error}); install it in the target's interpreter, or give "
            "the path of its file"
        ) from None


def top_package(reference: str) -> str:
    return reference.partition(":")[0].partition(".")[0]
