"""What a script itself calls the models that their classes do not tell apart."""

from __future__ import annotations

import sys
from types import FrameType, ModuleType
from typing import Any, Callable, Iterator, Mapping

from torch import nn

from truestep.capture import lines

_MOST_ITEMS = 256


class Variables:
    def __init__(self, unwrapped: Callable[[nn.Module], nn.Module]) -> None:
        self._unwrapped = unwrapped
        self._sought: set[str] = set()
        self._names: dict[str, str] = {}

    def of(self, roots: Mapping[str, nn.Module]) -> dict[str, str]:
        """By label, the variables of those models that share their class with another."""
        shared = {label.partition("#")[0] for label in roots if "#" in label}
        wanted = {
            id(root): label
            for label, root in roots.items()
            if label.partition("#")[0] in shared and label not in self._sought
        }
        # Each is sought once, since to read a frame's variables keeps their values alive.
        self._sought.update(wanted.values())
        for name, value in _in_sight() if wanted else ():
            is_free = issubclass(type(value), nn.Module) and name not in self._names.values()
            if is_free and (label := wanted.pop(id(self._unwrapped(value)), None)):
                self._names[label] = name
        return dict(self._names)


def _in_sight() -> Iterator[tuple[str, Any]]:
    """The script's variables, the outermost first, and then what those hold."""
    frames: list[FrameType] = []
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        frames += [frame] * lines.is_own(frame.f_code.co_filename)
        frame = frame.f_back
    scopes = [scope for own in reversed(frames) for scope in (own.f_globals, own.f_locals)]
    plain = [(n, v) for scope in scopes for n, v in list(scope.items()) if not n.startswith("_")]
    yield from plain
    for name, value in plain:
        yield from ((name + suffix, inner) for suffix, inner in _held_by(value))


def _held_by(value: Any) -> list[tuple[str, Any]]:
    """It goes by the real type, since to ask a proxy or a lazy module anything runs its code."""
    kind = type(value)
    if kind in (list, tuple) and len(value) <= _MOST_ITEMS:
        return [(f"[{place}]", inner) for place, inner in enumerate(value)]
    if kind is dict and len(value) <= _MOST_ITEMS:
        return [(f"[{key!r}]", inner) for key, inner in value.items() if type(key) in (str, int)]
    if issubclass(kind, (type, ModuleType)):
        return []
    try:
        attributes = object.__getattribute__(value, "__dict__")
    except AttributeError:
        return []
    return [(f".{key}", inner) for key, inner in list(attributes.items())]
