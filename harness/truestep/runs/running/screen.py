"""The one way to the terminal: text from users, plugins and workers cannot steer it."""

from __future__ import annotations

import contextlib
import errno
import re
from collections.abc import Iterator
from typing import Any, TextIO

# All controls but tab and newline, the marks that reorder text, and bytes that are not text.
_CONTROL = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
# What pytest writes: weights and colours, and a return to the start of its own line.
_CODE = r"(?:0?[0-4]|[349][0-79])"
_COLOUR = rf"\x1b\[{_CODE}(?:;{_CODE})*m"
_PYTESTS = re.compile(rf"(^(?:{_COLOUR})*\r|{_COLOUR})")
_RETURN = re.compile(r"(^\r)")


def printable(text: str) -> str:
    """`text` with whatever a terminal would obey spelt out, as in `\\x1b`."""
    lines = text.replace("\r\n", "\n")
    return _CONTROL.sub(lambda found: found[0].encode("unicode_escape").decode(), lines)


class Screen:
    """Stands in for a stream. A terminal that has hung up does not stop a run's winding up."""

    def __init__(self, stream: TextIO, has_colours: bool = False) -> None:
        self._stream = stream
        self._kept = _PYTESTS if has_colours else _RETURN if stream.isatty() else None

    def write(self, text: str) -> int:
        parts = self._kept.split(text) if self._kept else [text]
        parts[::2] = map(printable, parts[::2])
        with _despite_hang_up():
            self._stream.write("".join(parts))
        return len(text)

    def flush(self) -> None:
        with _despite_hang_up():
            self._stream.flush()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)


@contextlib.contextmanager
def _despite_hang_up() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno != errno.EIO:
            raise
