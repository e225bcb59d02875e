"""Reading files that people write, however their editor saved them."""

from __future__ import annotations

import json
from pathlib import Path

from truestep.errors import SetupError


def read_user_file(path: Path, kind: str, most_bytes: int) -> str:
    try:
        with path.open("rb") as file:
            data = file.read(most_bytes + 1)
    except OSError as error:
        raise SetupError(f"the {kind} {path} cannot be read: {error.strerror}") from None
    if len(data) > most_bytes:
        raise SetupError(f"the {kind} {path} is over the limit of {most_bytes >> 20} MiB")
    try:
        # JSON's rule fits any text that starts in ASCII: UTF-8, 16 or 32, with a mark or without.
        text = data.decode(json.detect_encoding(data))
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise SetupError(
            f"{path}, line {line}: this is not UTF-8; save the file as UTF-8"
        ) from None
    return text.replace("\r\n", "\n").replace("\r", "\n")
