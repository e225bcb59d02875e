"""Objects named as `module:attribute`, so that pytest need not import what a worker will."""

from __future__ import annotations

import importlib
from typing import Any


def resolve(reference: str) -> Any:
    module, _, attribute = reference.partition(":")
    return getattr(importlib.import_module(module), attribute)


def top_package(reference: str) -> str:
    return reference.partition(":")[0].partition(".")[0]
