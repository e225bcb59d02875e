"""Reading a ds_config.json as DeepSpeed does, and taking checked values from it."""

from __future__ import annotations

import collections
import json
import math
from pathlib import Path
from typing import Any, TypeAlias

import hjson
import msgspec

from truestep import SetupError, read_user_file

Section: TypeAlias = dict[str, Any]
"""Part of the user's file, whose shape is DeepSpeed's to define."""

AUTO = "auto"
_MOST_BYTES = 1 << 20
_MOST_DEPTH = 20
_MOST_KEYS = 2000


def read_config_file(path: Path) -> Section:
    text = read_user_file(path, "DeepSpeed config", _MOST_BYTES)
    try:
        # hjson fails without a message on a comment or a long string that is never closed.
        config = hjson.loads(text, object_pairs_hook=_without_repeats)
        _check_depth(config, _MOST_DEPTH)
    except hjson.HjsonDecodeError as error:
        raise SetupError(f"{path}, line {error.lineno}: {error.msg}") from None
    except RecursionError:
        raise SetupError(f"{path} is nested too deeply to be a DeepSpeed config") from None
    except (IndexError, OverflowError, ValueError):
        raise SetupError(
            f"{path} has an unclosed comment or string, or too large a number"
        ) from None
    except SetupError as error:
        raise SetupError(f"{path}: {error}") from None
    if not (isinstance(config, dict) and config):
        raise SetupError(f"{path}: it must be one JSON object, in braces, with settings in it")
    return config


def _without_repeats(pairs: list[tuple[str, object]]) -> Section:
    if len(pairs) > _MOST_KEYS:
        raise SetupError(f"an object has more than {_MOST_KEYS} keys; this is no DeepSpeed config")
    for key, count in collections.Counter(key for key, _ in pairs).items():
        if count > 1:
            raise SetupError(f"{key} is given twice; keep one")
    return dict(pairs)


def _check_depth(value: object, left: int) -> None:
    if not left:
        raise RecursionError
    if isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            _check_depth(item, left - 1)


def shown(value: object) -> str:
    text = json.dumps(value)
    return text if len(text) <= 80 else f"{text[:77]}..."


def section(table: Section, key: str) -> Section:
    """The object under `key`, which is added if it is missing."""
    if table.get(key) is None:
        table[key] = {}
    if not isinstance(found := table[key], dict):
        like = f', such as {{"enabled": {shown(found)}}}' if key in ("fp16", "bf16") else ""
        raise SetupError(f"{key} is {shown(found)}; give an object, in braces{like}")
    return found


def number(table: Section, key: str, default: float, least: float = 0) -> float:
    value = table.get(key, default)
    if isinstance(value, bool) or not isinstance(value, int | float) or not least <= value < 1e30:
        raise SetupError(f'{key} is {shown(value)}; give "auto" or a number from {least} up')
    return value


def count(table: Section, key: str) -> int:
    """A whole number above zero, or 0 if the file leaves it open."""
    if table.get(key) in (None, AUTO):
        return 0
    if (value := number(table, key, 1, least=1)) != math.floor(value):
        raise SetupError(f"{key} is {value}; give a whole number")
    return int(value)


def coerced(value: object, kind: type) -> object:
    """In its typed sections DeepSpeed takes "2" for 2, and 1 or "true" for true."""
    try:
        return msgspec.convert(value, kind, strict=False)
    except msgspec.ValidationError:
        return value
