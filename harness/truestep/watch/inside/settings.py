"""Following a script's schedules, embeddings and ways to clip, for the link `settings`."""

from __future__ import annotations

import functools
from typing import Any, Callable, Iterator

import torch
from torch import nn
from torch.optim import lr_scheduler

from truestep.watch.inside.compiled import is_compiling
from truestep.watch.inside.patcher import Around
from truestep.watch.inside.session import ScriptRecorder

_FOLLOWED: set[tuple[type, str]] = set()


def follow_settings(around: Around, session: Callable[[], ScriptRecorder]) -> None:
    @around(lr_scheduler.LRScheduler, "__init__")
    def build(session: ScriptRecorder, real: Any, /, *args: Any, **kwargs: Any) -> None:
        real(*args, **kwargs)
        session.setups.note_built()

    @around(nn.Embedding, "__init__", is_traced=True)
    def embed(session: ScriptRecorder, real: Any, own: Any, /, *args: Any, **kwargs: Any) -> None:
        real(own, *args, **kwargs)
        session.setups.embeddings.note_rows(own)

    @around(nn.Module, "_load_from_state_dict")
    def load(session: ScriptRecorder, real: Any, own: Any, /, *args: Any, **kwargs: Any) -> Any:
        if isinstance(own, nn.Embedding) and args[1:] and f"{args[1]}weight" in args[0]:
            session.setups.embeddings.note_rows(own)
        session.note_event("load")
        return real(own, *args, **kwargs)

    def note_child(parent: nn.Module, name: str, child: nn.Module | None) -> None:
        if not is_compiling():
            session().setups.embeddings.note_child(parent, name, child)

    nn.modules.module.register_module_module_registration_hook(note_child)


def note_lookup(session: ScriptRecorder, module: nn.Module, args: tuple[Any, ...]) -> None:
    embeddings, callers = session.setups.embeddings, session.thread.modules
    if isinstance(module, nn.Embedding) and args and torch.is_grad_enabled():
        with session.journal.aside("settings"):
            embeddings.note_lookup(module, callers[-1] if callers else None, args[0])


def follow_methods(around: Around, session: ScriptRecorder) -> None:
    """Call it before a backward pass, when a script has built all that it trains with."""
    with session.journal.aside("settings"):
        for kind, name in session.setups.before_backward():
            if (kind, name) not in _FOLLOWED:
                _FOLLOWED.add((kind, name))
                follow, counted = (_step, "tick") if name == "step" else (_clip, "clip")
                around(kind, name, counted=counted)(follow)


def _step(session: ScriptRecorder, real: Any, own: Any, /, *args: Any, **kwargs: Any) -> Any:
    is_told = any(given is not None for given in (*args, *kwargs.values()))
    run = functools.partial(real, own, *args, **kwargs)
    return session.setups.schedules.step(own, run, is_told)


def _clip(
    session: ScriptRecorder, real: Any, own: Any, /, parameters: Any, *args: Any, **kwargs: Any
) -> Any:
    """A library may never get as far as torch's function, if there is nothing to clip."""
    given = list(parameters) if isinstance(parameters, Iterator) else parameters
    with session.journal.aside("settings"):
        threshold = next(iter((*args, *kwargs.values())), None)
        if isinstance(given, (list, tuple)) and isinstance(threshold, (int, float)):
            session.edits.note_if_idle(given, float(threshold))
    return real(own, given, *args, **kwargs)
