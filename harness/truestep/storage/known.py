"""Known failures: faults of a stack that are expected, each with its reason and versions."""

from __future__ import annotations

import fnmatch
import math
import re
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from packaging.specifiers import InvalidSpecifier, SpecifierSet
from packaging.version import InvalidVersion, Version

from truestep.errors import SetupError, unknown
from truestep.findings import STAGES, Finding
from truestep.userfiles import read_user_file

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

KNOWN_FORMAT = 1
_MOST_BYTES = 1 << 20
_KEYS = ("target", "cases", "stage", "tensors", "factor", "raises", "versions", "reason", "script")


def _matches(patterns: Sequence[str], text: str) -> bool:
    """Only `*` is special, since case ids are full of brackets."""
    escaped = (re.sub(r"[\[?]", r"[\g<0>]", pattern.lower()) for pattern in patterns)
    return any(fnmatch.fnmatchcase(text.lower(), pattern) for pattern in escaped)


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

    @property
    def fault(self) -> str:
        """The same for the entries that one fault needs at its several stages."""
        return self.script or self.reason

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

    def covers(self, case: str) -> bool:
        """A pattern that starts with `!` takes cases out again."""
        exceptions = [pattern[1:] for pattern in self.cases if pattern.startswith("!")]
        return _matches(self.cases, case) and not _matches(exceptions, case)

    def expects_exception(self, exception: str) -> bool:
        return bool(exception) and _matches(self.raises, exception.splitlines()[0])

    def expects(self, finding: Finding) -> bool:
        if finding.stage not in self.stages or not _matches(self.tensors, finding.tensor):
            return False
        if self.factor is None:
            return True
        return finding.factor is not None and math.isclose(
            finding.factor, self.factor, rel_tol=0.03, abs_tol=1e-6
        )


def read_known_failures(path: Path) -> list[KnownFailure]:
    try:
        data = _lower_keys(tomllib.loads(read_user_file(path, "known-failures file", _MOST_BYTES)))
    except (ValueError, RecursionError) as error:
        raise SetupError(f"{path} is not valid TOML: {error}") from None
    if data.get("format", KNOWN_FORMAT) not in (KNOWN_FORMAT, str(KNOWN_FORMAT)):
        raise SetupError(
            f"{path} has format {data['format']!r}; this truestep reads format = {KNOWN_FORMAT}"
        )
    for key in data:
        if key not in ("format", "failure"):
            raise SetupError(f"{path}: {unknown('key', key, ('format', 'failure'))}")
    entries = data.get("failure", [])
    if not isinstance(entries, list) or not all(isinstance(entry, dict) for entry in entries):
        raise SetupError(f"{path}: start each entry with [[failure]], in double brackets")
    failures = []
    for number, entry in enumerate(entries, 1):
        origin = f"{path}, entry {number}"
        try:
            failures.append(_entry(origin, _lower_keys(entry)))
        except SetupError as error:
            raise SetupError(f"{origin}: {error}") from None
    return failures


def _lower_keys(table: Mapping[str, Any]) -> dict[str, Any]:
    lowered = {key.lower(): value for key, value in table.items()}
    if len(lowered) < len(table):
        raise SetupError(f"keys differ only in letter case among {', '.join(table)}; use one")
    return lowered


def _entry(origin: str, entry: Mapping[str, Any]) -> KnownFailure:
    for key in entry:
        if key not in _KEYS:
            raise unknown("key", key, _KEYS)
    for key in (
        "target",
        "cases",
        "raises" if "raises" in entry else "stage",
        "versions",
        "reason",
    ):
        if not entry.get(key):
            raise SetupError(f"{key} is missing or empty")
    if "stage" in entry and "tensors" not in entry and "factor" not in entry:
        raise SetupError("name the tensors or the factor that it expects")
    stages = tuple(stage.lower() for stage in _texts(entry, "stage"))
    for stage in stages:
        if stage not in STAGES:
            raise unknown("stage", stage, STAGES)
    factor = entry.get("factor")
    if isinstance(factor, bool) or not isinstance(factor, int | float | None):
        raise SetupError(f"factor is {factor!r}; give a number, without quotes")
    return KnownFailure(
        origin=origin,
        targets=_texts(entry, "target"),
        cases=_texts(entry, "cases"),
        stages=stages,
        tensors=_texts(entry, "tensors") or ("*",),
        factor=factor,
        raises=_texts(entry, "raises"),
        versions=_versions(entry["versions"]),
        reason=" ".join(" ".join(_texts(entry, "reason")).split()),
        script=" ".join(_texts(entry, "script")),
    )


def _texts(entry: Mapping[str, Any], key: str) -> tuple[str, ...]:
    value = entry.get(key, [])
    values = value if isinstance(value, list) else [value]
    if not all(isinstance(text, str) for text in values):
        raise SetupError(f"{key} is {value!r}; give a text in quotes, or a list of them")
    return tuple(text.strip() for text in values)


def _versions(table: Any) -> dict[str, SpecifierSet]:
    try:
        return {name: SpecifierSet(text) for name, text in _lower_keys(table).items()}
    except (AttributeError, TypeError, InvalidSpecifier):
        example = '{ torch = ">=2.0,<2.14" }'
        raise SetupError(f"versions is {table!r}; write ranges, as in {example}") from None
