"""Keeping secrets out of all that is made to be sent to others.

    secrets = Secrets()  # knows this process's secret variables; in pytest, use `run.secrets`
    secrets.learn(command, other_command, env=env)  # lines or words; None is passed over
    secrets.mask(text)  # HF_TOKEN=<HF_TOKEN>; what follows "rerun: " is masked as a command
    secrets.command(line)  # HF_TOKEN="$HF_TOKEN", which runs once that variable is set
    secrets.masked(record)  # a copy of a record, with its ids and numbers as they were

Masking twice does no harm. A pytest run masks each test's report by what `run.secrets` has learnt.
"""

from __future__ import annotations

import copy
import dataclasses
import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple, TypeVar, cast
from urllib.parse import quote, unquote

from msgspec import Struct, structs

from truestep.findings import STAGES
from truestep.results.storage import credentials
from truestep.results.storage.credentials import Credential

T = TypeVar("T")

_IDS = frozenset(
    {"id", "suite", "target", "config", "workload", "outcome", "stage", "cause", "kind", "name"}
    | {"tensor", "judged", "started", "level", "truestep", "backend", "known_hit", "bundle"}
    | {"label", "reasons", "failed", "warned"}
)
"""The fields whose text programs read."""
# To mask these wherever they occur would shred a log, and hide nothing.
_ORDINARY = re.compile(
    r".{0,3}|[\d.,e+-]{1,7}|true|false|none|null|auto|offline|online|disabled|debug|info|warning"
    r"|error|cuda|gloo|nccl|eager|torch|python|train|test|script|watch|step|backward|resume|sound"
    rf"|b?float\d\d|[bf][fp]\d\d|{'|'.join(STAGES)}",
    re.IGNORECASE,
)
_QUOTING = r"""['"\\]*"""
_PLACEHOLDER = r"<[A-Z_][A-Z0-9_]*>|\$\{?[A-Z_][A-Z0-9_]*\}?"
_RERUN = re.compile(r"(?<=rerun: )(.*)")
_SHORTEST_PART = 6


class _Place(NamedTuple):
    start: int
    end: int
    name: str


class Secrets:
    """The secrets of a run, and the masking of them in text and in records."""

    def __init__(self) -> None:
        self._known: dict[Credential, bool] = {}
        """Each credential, with True if it is surely a secret and False if only given in `env=`."""
        for name, value in os.environ.items():
            self._add(credentials.in_urls(value))
            self._add([Credential(name, value)] if credentials.is_secret(name, value) else [])

    def learn(
        self, *commands: str | Sequence[object] | None, env: Mapping[str, object] | None = None
    ) -> Secrets:
        """Learn the secrets in these commands, and take every value of `env` for one."""
        for command in filter(None, commands):
            self._add(credentials.in_command(command))
        for name, value in (env or {}).items():
            self._add(credentials.in_command([f"{name}={value}"]))
            if str(value):
                self._known.setdefault(Credential(name, str(value)), False)
        return self

    def without_env(self) -> Secrets:
        """A copy that knows only the sure secrets.

        It is for a target's cases, in which the words of a script's `env=` mean something else.
        """
        other = copy.copy(self)
        other._known = {secret: True for secret, is_sure in self._known.items() if is_sure}
        return other

    def may_be_in(self, text: str) -> bool:
        """Whether a known secret may be in `text`.

        This is a quick look, for a text that is too long to mask in vain.
        """
        return any(re.search(_spelling(secret.value), text) for secret in self._known)

    def _add(self, found: Iterable[Credential]) -> None:
        self._known.update(dict.fromkeys(found, True))

    def mask(self, text: str) -> str:
        """`text` with `<NAME>` in place of each secret."""
        parts = _RERUN.split(text)
        parts[1::2] = map(self.command, parts[1::2])
        for index, part in list(enumerate(parts))[::2]:
            for start, end, name in reversed(self._places(part, is_command=False)):
                part = f"{part[:start]}<{name}>{part[end:]}"
            parts[index] = part
        return "".join(parts)

    def command(self, line: str) -> str:
        """A line for the shell, with a variable in place of each secret."""
        for start, end, name in reversed(self._places(line, is_command=True)):
            head, tail = line[:start], line[end:]
            opened, still_open = _open_quote(head), _open_quote(line[:end])
            # A variable is expanded only outside single quotes.
            head = head[:-1] if opened and _open_quote(head[:-1]) == "" else head + opened
            tail = tail[1:] if still_open and tail[:1] == still_open else still_open + tail
            line = f'{head}"${name}"{tail}'
        return line

    def masked(self, record: T) -> T:
        """A copy of a struct, a dataclass or plain data, with all its free text masked."""
        return cast(T, self._masked(record, ""))

    def _masked(self, value: object, field: str) -> object:
        if isinstance(value, str):
            if field == "rerun":
                return self.command(value)
            if credentials.is_secret(field, value):
                return f"<{_variable(field)}>"
            return value if field in _IDS or not value else self.mask(value)
        if isinstance(value, Mapping):
            return {key: self._masked(item, _key(key, field)) for key, item in value.items()}
        if type(value) in (list, tuple):
            items = (self._masked(item, field) for item in cast(Iterable[object], value))
            return list(items) if isinstance(value, list) else tuple(items)
        if isinstance(value, Struct):
            fields = structs.asdict(value).items()
            return structs.replace(value, **{name: self._masked(v, name) for name, v in fields})
        if dataclasses.is_dataclass(value) and not isinstance(value, type):
            value = copy.copy(value)
            for name in (field.name for field in dataclasses.fields(value)):
                object.__setattr__(value, name, self._masked(getattr(value, name), name))
        return value

    def _places(self, text: str, is_command: bool) -> list[_Place]:
        """The places of the secrets in `text`, in order and without overlaps."""
        known = self._known | dict.fromkeys(credentials.in_text(text), True)
        found = [
            _Place(*span, _variable(secret.name))
            for secret, is_sure in known.items()
            # A command must still name its folder, though a variable does too.
            for span in _spans(text, secret, is_sure, may_recur=is_sure or not is_command)
        ]
        done = [match.span() for match in re.finditer(_PLACEHOLDER, text)] if found else []
        places: list[_Place] = []
        for place in sorted(found, key=lambda place: (place.start, -place.end)):
            if any(start <= place.start and place.end <= end for start, end in done):
                continue
            if places and place.start < places[-1].end:
                places[-1] = places[-1]._replace(end=max(place.end, places[-1].end))
            else:
                places.append(place)
        return places


def _key(key: object, field: str) -> str:
    """The field name under which a table's value is masked.

    The keys of `options` and `versions` are the user's or a plugin's, and name no field of ours.
    """
    return f"{field}.{key}" if field in ("options", "versions") else str(key)


def _variable(name: str) -> str:
    name = re.sub(r"[^A-Z0-9]+", "_", name.removeprefix("options.").upper()).strip("_")
    return name if name[:1].isalpha() else f"_{name}"


def _spans(
    text: str, secret: Credential, is_sure: bool, may_recur: bool
) -> Iterator[tuple[int, int]]:
    name, value, before = secret
    if before or name in text:
        lead = re.escape(before) or rf"""(?<!\w){re.escape(name)}['"\\\]]*(?:\s*[=:,]\s*|\s+)"""
        given = rf"{lead}{_QUOTING}({_spelling(value)})(?![\w]|[.,]\d)"
        yield from (match.span(1) for match in re.finditer(given, text))
    if not may_recur:
        return
    for form in {value, unquote(value), quote(value, safe=""), *value.splitlines()}:
        is_pin = is_sure and form.isdecimal() and len(form) > 3
        if is_pin or not _ORDINARY.fullmatch(form.strip()):
            is_long = is_sure and len(form) >= 8
            spelt = _spelling(form) if is_long else rf"(?<!\w)(?<!\d\.){_spelling(form)}(?!\w)"
            yield from (match.span() for match in re.finditer(spelt, text))
    if is_sure and len(value) >= 2 * _SHORTEST_PART:
        yield from _cut_short(text, value)


def _spelling(value: str) -> str:
    """A pattern for `value`, however shells, JSON and `repr` have quoted it."""
    letters = [c for c in value if c not in "'\"\\"]
    spelt = ({"\n": "[\nn]", "\t": "[\tt]"}.get(c, re.escape(c)) for c in letters)
    return _QUOTING.join(spelt) or re.escape(value)


def _cut_short(text: str, value: str) -> Iterator[tuple[int, int]]:
    """The spans of `text` that hold only the start or the end of `value`.

    A long line of a log loses its end, and pytest leaves out the middle of a long value.
    """
    for match in re.finditer(
        rf"({re.escape(value[:_SHORTEST_PART])}\S*?)(?:\.\.\.|…|$)", text, re.M
    ):
        if value.startswith(match[1]):
            yield match.span(1)
    for match in re.finditer(rf"(?:\.\.\.|…)(\S*?{re.escape(value[-_SHORTEST_PART:])})", text):
        if value.endswith(match[1]):
            yield match.span(1)


def _open_quote(line: str) -> str:
    """The quote within which this start of a shell's line ends, if any."""
    closed = re.match(r"""(?:[^'"\\]|\\.|'[^']*'|"(?:[^"\\]|\\.)*")*""", line, re.DOTALL)
    assert closed is not None
    return line[closed.end() :][:1].strip("\\")
