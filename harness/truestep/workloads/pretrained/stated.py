"""What a transformers config states, as `to_dict` gives it."""

from __future__ import annotations

import re
from typing import Any, Dict


class Stated(Dict[str, object]):
    """One name is a number in one model type, and a list or None in the next."""

    def integer(self, name: str) -> int:
        """0 if it is anything else."""
        value = self.get(name)
        return value if type(value) is int else 0

    def integers(self, pattern: str) -> dict[str, int]:
        return {n: v for n, v in self.items() if type(v) is int and re.search(pattern, n)}

    def named(self, pattern: str) -> str:
        """The first integer's name that fits, or none."""
        return next(iter(self.integers(pattern)), "")

    def lists(self) -> dict[str, list[Any]]:
        return {name: value for name, value in self.items() if isinstance(value, list)}

    def by_layer(self) -> dict[int, Stated]:
        """Where single layers have settings of their own."""
        own = self.get("per_layer_config")
        return {int(n): Stated(v) for n, v in own.items()} if isinstance(own, dict) else {}
