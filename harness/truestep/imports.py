"""Objects named as `module:attribute`, so that pytest need not import what a worker will."""

from __future__ import annotations

import importlib
import inspect
import os
import sys
from types import ModuleType
from typing import Any, TypeVar

from truestep.errors import SetupError

_Base = TypeVar("_Base")


def resolve(reference: str) -> Any:
    module, _, attribute = reference.partition(":")
    return getattr(importlib.import_module(module), attribute)


def resolve_class(reference: str, base: type[_Base], what: str) -> type[_Base]:
    """A plugin's class that the reference runs. `what` names it in an error."""
    try:
        kind = resolve(reference)
    except (ImportError, AttributeError) as error:
        cure = "it must exist, and need only torch and numpy"
        raise SetupError(f"{what}, {reference}, cannot be imported ({error}); {cure}") from None
    if not (isinstance(kind, type) and issubclass(kind, base)) or inspect.isabstract(kind):
        lacking = "".join(
            f" and define {name}()" for name in getattr(base, "__abstractmethods__", ())
        )
        raise SetupError(f"{what}, {reference}, must extend truestep.{base.__name__}{lacking}")
    return kind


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
