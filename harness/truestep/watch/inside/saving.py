"""Following the calls with which a script writes tensors, for the link `saved`."""

from __future__ import annotations

import io
import os
import pathlib
import sys
import threading
import types
from typing import Any, Callable

import torch
from torch import nn

from truestep.watch.inside.patcher import Around
from truestep.watch.inside.session import ScriptRecorder
from truestep.watch.writes.imports import after_import

_SAFETENSORS = "safetensors.torch"
_DISTRIBUTED = "torch.distributed.checkpoint.state_dict_saver"


class _Depth(threading.local):
    saves = 0
    """A save may make others on its way, which are parts of it."""


_DEPTH = _Depth()


def follow_saves(around: Around) -> None:
    def follow(module: str, name: str, given: Callable[..., tuple[Any, Any]]) -> None:
        """`given` takes the function's arguments, and returns what is saved and where."""

        def save(session: ScriptRecorder, real: Any, /, *args: Any, **kwargs: Any) -> Any:
            if not _DEPTH.saves and session.note_save():
                with session.journal.aside("saved"):
                    saved, target = given(*args, **kwargs)
                    if (path := _path_of(target)) or not isinstance(saved, torch.Tensor):
                        session.note_file(saved, path)
            _DEPTH.saves += 1
            try:
                return real(*args, **kwargs)
            finally:
                _DEPTH.saves -= 1

        def patch() -> None:
            if hasattr(sys.modules[module], name):
                around(sys.modules[module], name)(save)

        after_import(module, patch)

    follow("torch", "save", lambda obj=None, f=None, *_, **__: (obj, f))
    for module in ("safetensors", *filter(sys.modules.get, [_SAFETENSORS])):
        follow(module, "serialize_file", _of_safetensors)
        follow(module, "serialize", _of_safetensors)
    follow(
        _DISTRIBUTED,
        "_save_state_dict",
        lambda state_dict, storage_writer, *_, **__: (state_dict, storage_writer),
    )
    _follow_copies(around)


def _of_safetensors(*_: Any, **__: Any) -> tuple[Any, Any]:
    """The arguments of `save_file` or `save`, whose writer is given only addresses.

    Those two cannot be replaced, since their module may be the one that imports torch.
    """
    frame: types.FrameType | None = sys._getframe(1)
    while frame is not None and frame.f_globals.get("__name__") != _SAFETENSORS:
        frame = frame.f_back
    given = frame.f_locals if frame else {}
    return given.get("tensors"), given.get("filename")


def _path_of(target: Any) -> str:
    if isinstance(target, (io.BufferedWriter, io.BufferedRandom, io.FileIO)):
        target = target.name
    elif not isinstance(target, (str, pathlib.PurePath)):  # the writer of a distributed checkpoint
        target = getattr(target, "__dict__", {}).get("path")
    return os.path.normpath(target) if isinstance(target, (str, pathlib.PurePath)) else ""


def _follow_copies(around: Around) -> None:
    def state_dict(
        session: ScriptRecorder, real: Any, module: nn.Module, /, *args: Any, **kwargs: Any
    ) -> Any:
        if not kwargs.get("prefix"):
            session.saved.note_copy(module)
        return real(module, *args, **kwargs)

    def deepcopy(session: ScriptRecorder, real: Any, /, *args: Any, **kwargs: Any) -> Any:
        session.saved.note_copy(None)
        return real(*args, **kwargs)

    def replace(
        session: ScriptRecorder, _: Any, parent: nn.Module, name: str, new: object, /
    ) -> None:
        """A merge takes an adapter out of its model, and its factors go with it."""
        if adapter := session.saved.adapters.of(parent._modules.get(name)):
            with session.journal.aside("saved"):
                adapter.measure()

    hooks = types.SimpleNamespace(replace=lambda parent, name, new: None)
    around(hooks, "replace", is_traced=True)(replace)
    nn.modules.module.register_module_module_registration_hook(hooks.replace)
    around(nn.Module, "state_dict", is_traced=True)(state_dict)
    around(nn.Parameter, "__deepcopy__", is_traced=True)(deepcopy)
