"""Following the calls with which a script writes tensors, for the link `saved`."""

from __future__ import annotations

import sys
from typing import Any, Callable

import torch

from truestep.watch.inside.session import ScriptRecorder
from truestep.watch.writes.imports import after_import


def follow_saves(around: Callable[..., Any]) -> None:
    def save(session: ScriptRecorder, real: Any, /, *args: Any, **kwargs: Any) -> Any:
        session.note_save()
        return real(*args, **kwargs)

    around(torch, "save")(save)
    package = "safetensors"
    after_import(package, lambda: around(sys.modules[package], "serialize_file")(save))
