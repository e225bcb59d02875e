"""Being told when a script has imported a package."""

from __future__ import annotations

import importlib.util
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any, Callable


def after_import(package: str, then: Callable[[], None]) -> None:
    if package in sys.modules:
        then()
    else:
        sys.meta_path.insert(0, _Finder(package, then))


class _Finder:
    def __init__(self, package: str, then: Callable[[], None]) -> None:
        self._package, self._then, self._is_looking = package, then, False

    def find_spec(self, name: str, *_: Any, **__: Any) -> ModuleSpec | None:
        """It stays, since a library may only look for the package, and import it later."""
        if name != self._package or self._is_looking:
            return None
        self._is_looking = True
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._is_looking = False
        if spec and spec.loader:
            real = spec.loader.exec_module

            def execute(module: ModuleType) -> None:
                real(module)
                if module.__name__ == name and self in sys.meta_path:
                    sys.meta_path.remove(self)
                    self._then()

            spec.loader.exec_module = execute  # type: ignore[method-assign]
        return spec
