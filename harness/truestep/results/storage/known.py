"""Known failures: faults of a stack that are expected, each with its reason and versions."""

from __future__ import annotations

import collections
import functools
import math
import reprlib
import sys
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TypeVar

import msgspec
from packaging.specifiers import InvalidSpecifier, SpecifierSet
from packaging.version import InvalidVersion, Version

from truestep.errors import SetupError, unknown
from truestep.findings import STAGES, Finding
from truestep.findings.kinds import KINDS
from truestep.userfiles import read_user_file

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

KNOWN_FORMAT = 1
_MOST_BYTES = 1 << 20
_Texts = str | list[str]
_Table = TypeVar("_Table", bound=msgspec.Struct)


class _File(msgspec.Struct):
    format: int | float | str | bool = KNOWN_FORMAT
    failure: list[dict[str, object]] = []
    """The raw entries. Each is checked on its own, so that an error can give its number."""


class _Entry(msgspec.Struct):
    target: _Texts = []
    cases: _Texts = []
    stage: _Texts | None = None
    tensors: _Texts | None = None
    factor: float | None = None
    cause: str = ""
    kind: _Texts = []
    raises: _Texts | None = None
    versions: dict[str, str] = {}
    backend: _Texts = []
    options: dict[str, _Texts] = {}
    reason: _Texts = []
    script: _Texts = []


_CURES = {
    "failure": "start each entry with [[failure]], in double brackets",
    "cause": "give one cause's id, in quotes",
    "factor": "give a number, without quotes",
    "versions": 'write ranges, as in { torch = ">=2.0,<2.14" }',
    "options": 'give each option its values in quotes, as in { compiler = "inductor" }',
}


@functools.cache
def _pieces(pattern: str) -> list[str]:
    return pattern.lower().split("*")


def _fits(pieces: Sequence[str], text: str) -> bool:
    if len(pieces) == 1:
        return text == pieces[0]
    if not (text.startswith(pieces[0]) and text.endswith(pieces[-1])):
        return False
    start, end = len(pieces[0]), len(text) - len(pieces[-1])
    for piece in pieces[1:-1]:
        if (found := text.find(piece, start, end)) < 0:
            return False
        start = found + len(piece)
    return start <= end


def _matches(patterns: Sequence[str], text: str) -> bool:
    """Whether any pattern matches `text`, with only `*` special.

    `fnmatch` would compile each pattern, at 100 times the cost.
    """
    text = text.lower()
    return any(_fits(_pieces(pattern), text) for pattern in patterns)


@dataclass(frozen=True)
class KnownFailure:
    origin: str
    targets: tuple[str, ...]
    cases: tuple[str, ...]
    stages: tuple[str, ...]
    tensors: tuple[str, ...]
    factor: float | None
    raises: tuple[str, ...]
    versions: Mapping[str, SpecifierSet]
    reason: str
    script: str
    cause: str = ""
    kinds: tuple[str, ...] = ()
    backends: tuple[str, ...] = ()
    """Patterns for `Backend.name`. Without any, the fault does not depend on the device."""
    options: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    """Patterns for the values of the target's options. One that is not set counts as empty."""

    @property
    def fault(self) -> str:
        """The fault's identity, shared by the entries that it needs at its several stages."""
        return self.script or self.reason

    @property
    def releases(self) -> list[str]:
        """Each package with its range, the lower bound first."""
        return [
            name + ",".join(sorted(map(str, allowed), reverse=True))
            for name, allowed in self.versions.items()
        ]

    def is_for(self, target: str, config: str) -> bool:
        return _matches(self.targets, target) or _matches(self.targets, f"{target}:{config}")

    def holds_for(self, versions: Mapping[str, str]) -> bool:
        present = {name.lower(): version for name, version in versions.items()}
        try:
            return all(
                name in present and allowed.contains(Version(present[name]), prereleases=True)
                for name, allowed in self.versions.items()
            )
        except InvalidVersion:
            return False

    def fits(self, backend: str, options: Mapping[str, str]) -> bool:
        """Whether the entry is about a target that runs on this backend, with these options."""
        return _matches(self.backends or ("*",), backend) and all(
            _matches(values, options.get(name, "")) for name, values in self.options.items()
        )

    def covers(self, case: str) -> bool:
        return _matches(self.cases, case) and not self.takes_out(case)

    def takes_out(self, case: str) -> bool:
        """Whether a pattern that starts with `!` takes the case out of this entry."""
        return _matches([text[1:] for text in self.cases if text.startswith("!")], case)

    def may_cover(self, cases: str) -> bool:
        """False if the entry covers none of these ids; far quicker than asking about each."""
        return any(all(piece in cases for piece in _pieces(text)) for text in self.cases)

    def expects_exception(self, exception: str) -> bool:
        return bool(exception) and _matches(self.raises, exception.splitlines()[0])

    def _names(self, tensor: str) -> bool:
        return any(pattern.lower() == tensor.lower() for pattern in self.tensors)

    def expects(self, finding: Finding) -> bool:
        if finding.stage not in self.stages or not _matches(self.tensors, str(finding.tensor)):
            return False
        if self.cause not in ("", finding.cause.lower()):
            return False
        if self.kinds and finding.kind not in self.kinds:
            return False
        if finding.is_grave and not (self.kinds or self._names(str(finding.tensor))):
            return False
        if self.factor is None:
            return True
        return finding.factor is not None and math.isclose(
            finding.factor, self.factor, rel_tol=0.03, abs_tol=1e-6
        )


Excused = tuple[Finding, KnownFailure]


def sort_out(
    findings: Sequence[Finding], entries: Sequence[KnownFailure]
) -> tuple[list[Finding], list[Excused]]:
    """The findings that no entry expects, and the others, each with the first entry that does."""
    pairs = [(f, next((entry for entry in entries if entry.expects(f)), None)) for f in findings]
    return [f for f, entry in pairs if not entry], [(f, entry) for f, entry in pairs if entry]


class CaseIndex:
    """Finds a case's entries. Most are ruled out by a search for their pattern's rarest piece."""

    def __init__(self, entries: Sequence[KnownFailure]) -> None:
        self._entries = entries
        patterns = [(_pieces(text), n) for n, entry in enumerate(entries) for text in entry.cases]
        uses = collections.Counter(piece for pieces, _ in patterns for piece in pieces)
        self._needles = [
            (min(pieces, key=lambda piece: (not piece, uses[piece])), number)
            for pieces, number in patterns
        ]

    def covering(self, case: str) -> list[KnownFailure]:
        lowered = case.lower()
        numbers = dict.fromkeys([number for needle, number in self._needles if needle in lowered])
        return [self._entries[number] for number in numbers if self._entries[number].covers(case)]


def read_known_failures(path: Path) -> list[KnownFailure]:
    text, place = read_user_file(path, "known-failures file", _MOST_BYTES), str(path)
    try:
        data = tomllib.loads(text)
    except (ValueError, RecursionError) as error:
        raise SetupError(f"{path} is not valid TOML: {error}") from None
    # First, since a later format may have other keys.
    stated = next((value for key, value in data.items() if key.lower() == "format"), KNOWN_FORMAT)
    if stated not in (KNOWN_FORMAT, str(KNOWN_FORMAT)):
        raise SetupError(
            f"{path} has format {stated!r}; this truestep reads format = {KNOWN_FORMAT}"
        )
    failures = []
    try:
        for number, table in enumerate(_validated(data, _File).failure, 1):
            place = f"{path}, entry {number}"
            failures.append(_known_failure(place, _validated(table, _Entry)))
    except SetupError as error:
        raise SetupError(f"{place}: {error}") from None
    return failures


def _validated(table: Mapping[str, object], schema: type[_Table]) -> _Table:
    """Validate a table key by key, so that an error can give the cure for that key."""
    lowered = dict(zip(_lower_keys(table), table.values()))
    for key, value in lowered.items():
        if key not in schema.__struct_fields__:
            raise unknown("key", key, schema.__struct_fields__)
        try:
            msgspec.convert({key: value}, schema)
        except msgspec.ValidationError:
            raise _wrong(key, value) from None
    return msgspec.convert(lowered, schema)


def _wrong(key: str, value: object) -> SetupError:
    cure = _CURES.get(key, "give a text in quotes, or a list of them")
    return SetupError(f"{key} is {reprlib.repr(value)}; {cure}")


def _lower_keys(keys: Collection[str]) -> list[str]:
    lowered = [key.lower() for key in keys]
    if len(set(lowered)) < len(keys):
        raise SetupError(f"keys differ only in letter case among {', '.join(keys)}; use one")
    return lowered


def _known_failure(origin: str, entry: _Entry) -> KnownFailure:
    expected = "stage" if entry.raises is None else "raises"
    # The waiver of a model's own function holds whatever the stack's release.
    is_waiver = entry.cause.strip().lower() == "own_backward" and entry.tensors
    for key in ("target", "cases", expected, "versions", "reason"):
        if not getattr(entry, key) and not (is_waiver and key == "versions"):
            raise SetupError(f"{key} is missing or empty")
    kinds = tuple(kind.lower() for kind in _texts(entry.kind))
    is_bare = entry.tensors is None and entry.factor is None and not (entry.cause or kinds)
    if entry.stage is not None and is_bare:
        raise SetupError("name the tensors or the factor that it expects, or its cause or kind")
    for kind in kinds:
        if kind not in KINDS:
            raise unknown("kind", kind, KINDS)
    stages = tuple(stage.lower() for stage in _texts(entry.stage))
    for stage in stages:
        if stage not in STAGES:
            raise unknown("stage", stage, STAGES)
    try:
        ranges = list(map(SpecifierSet, entry.versions.values()))
    except InvalidSpecifier:
        raise _wrong("versions", entry.versions) from None
    return KnownFailure(
        origin=origin,
        targets=_texts(entry.target),
        cases=_texts(entry.cases),
        stages=stages,
        tensors=_texts(entry.tensors) or ("*",),
        factor=entry.factor,
        raises=_texts(entry.raises),
        versions=dict(zip(_lower_keys(entry.versions), ranges)),
        reason=" ".join(" ".join(_texts(entry.reason)).split()),
        script=" ".join(_texts(entry.script)),
        cause=entry.cause.strip().lower(),
        kinds=kinds,
        backends=_texts(entry.backend),
        options={
            name.replace("-", "_"): _texts(values)
            for name, values in zip(_lower_keys(entry.options), entry.options.values())
        },
    )


def _texts(value: _Texts | None) -> tuple[str, ...]:
    return tuple(text.strip() for text in ([value] if isinstance(value, str) else value or ()))
