"""Being told when a script has imported a module."""

from __future__ import annotations

import importlib.util
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any, Callable


class _Finder:
    def __init__(self) -> None:
        self.waiting: dict[str, list[Callable[[], None]]] = {}
        self._sought: set[str] = set()

    def find_spec(self, name: str, *_: Any, **__: Any) -> ModuleSpec | None:
        """A name stays on the list, since a library may only look, and import it later."""
        if name not in self.waiting or name in self._sought:
            return None
        self._sought.add(name)
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._sought.discard(name)
        if spec and spec.loader:
            real = spec.loader.exec_module

            def execute(module: ModuleType) -> None:
                real(module)
                for then in self.waiting.pop(name, ()) if module.__name__ == name else ():
                    then()

            spec.loader.exec_module = execute  # type: ignore[method-assign]
        return spec


_FINDER = _Finder()


def after_import(module: str, then: Callable[[], None]) -> None:
    if module in sys.modules:
        then()
        return
    _FINDER.waiting.setdefault(module, []).append(then)
    if _FINDER not in sys.meta_path:
        sys.meta_path.insert(0, _FINDER)
