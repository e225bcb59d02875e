"""Dataclasses to JSON and back, by their annotations.

A vendor's environment has only torch and numpy, so no library can be assumed.
"""

from __future__ import annotations

import builtins
import collections.abc
import dataclasses
import functools
import sys
import typing
from pathlib import Path
from typing import Any, Optional, TypeVar

_Record = TypeVar("_Record")


def encode(value: Any) -> Any:
    if dataclasses.is_dataclass(value):
        return {f.name: encode(getattr(value, f.name)) for f in dataclasses.fields(value)}
    if isinstance(value, collections.abc.Mapping):
        return {key: encode(item) for key, item in value.items()}
    if isinstance(value, (list, tuple)):
        return [encode(item) for item in value]
    return str(value) if isinstance(value, Path) else value


def decode(record: type[_Record], data: Any) -> _Record:
    """Raise `ValueError`, with the place, where `data` does not fit. Other keys are ignored."""
    decoded: _Record = _decode(_Type(record), data, record.__name__)
    return decoded


class _Type:
    """An annotation. Python 3.8 can evaluate neither `list[int]` nor `int | None` by itself."""

    def __init__(self, origin: Any, arguments: tuple[Any, ...] = ()) -> None:
        self.origin, self.arguments = origin, arguments

    def __getitem__(self, arguments: Any) -> _Type:
        origin = typing.get_origin(self.origin) or self.origin
        return _Type(origin, arguments if isinstance(arguments, tuple) else (arguments,))

    def __or__(self, none: None) -> _Type:
        return _Type(Optional, (self,))


@functools.lru_cache(maxsize=None)
def _fields(record: Any) -> dict[str, _Type]:
    names = {**vars(builtins), **vars(sys.modules[record.__module__])}
    types = {name: _Type(value) for name, value in names.items() if not name.startswith("__")}
    return {field.name: eval(str(field.type), types) for field in dataclasses.fields(record)}


def _decode(kind: _Type, data: Any, place: str) -> Any:
    origin, arguments = kind.origin, kind.arguments
    if origin is Any:
        return data
    if origin is Optional:
        return None if data is None else _decode(arguments[0], data, place)
    if hasattr(origin, "__dataclass_fields__") and isinstance(data, dict):
        fields = ((name, own) for name, own in _fields(origin).items() if name in data)
        values = {name: _decode(own, data[name], f"{place}.{name}") for name, own in fields}
        try:
            return origin(**values)
        except TypeError as error:
            raise ValueError(f"{place}: {error}") from None
    if origin in (dict, collections.abc.Mapping) and isinstance(data, dict):
        return {key: _decode(arguments[1], item, f"{place}.{key}") for key, item in data.items()}
    if origin in (list, tuple) and isinstance(data, (list, tuple)):
        is_row = origin is tuple and arguments[-1] is not ...
        kinds = arguments if is_row else arguments[:1] * len(data)
        if len(kinds) == len(data):
            return origin(_decode(own, item, f"{place}[]") for own, item in zip(kinds, data))
    elif origin is Path and isinstance(data, str):
        return Path(data)
    elif origin in _PLAIN and isinstance(data, _PLAIN[origin]):
        return data
    raise ValueError(f"{place} is {data!r:.40}, which is no {origin.__name__}")


_PLAIN: dict[type, Any] = {str: str, bool: int, int: int, float: (int, float)}
