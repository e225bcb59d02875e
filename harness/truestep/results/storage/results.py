"""Records to JSON and back, validated by msgspec."""

from __future__ import annotations

import base64
import contextlib
import dataclasses
import json
import zlib
from pathlib import Path
from typing import Any, SupportsFloat, SupportsIndex, TypeVar

import msgspec

from truestep.errors import SetupError
from truestep.results.storage.files import write_whole
from truestep.results.storage.records import RESULTS_FORMAT, CaseRecord, OperatorRow, RunRecord
from truestep.results.storage.secrets import Secrets
from truestep.userfiles import read_user_file

T = TypeVar("T")

_MOST_BYTES = 256 << 20
# A file leaves these keys out where they do not apply. Any other key is written even if null.
_CASE_EXTRAS = (
    *("stage", "cause", "hint", "more_findings", "warnings", "layers", "curves"),
    *("throughput", "damage", "rerun", "bundle"),
)
_SPEED_EXTRAS = ("again", "confirmed", "memory_again", "memory_confirmed")
_ROW_DEFAULTS = {field.name: field.default for field in dataclasses.fields(OperatorRow)}


def plain(record: object) -> Any:
    """`record` in only the types of JSON."""
    return msgspec.to_builtins(record, enc_hook=_plain_value)


def _plain_value(value: object) -> object:
    """A JSON value for a numpy number, or text of its own class, which a user's check may give."""
    if isinstance(value, SupportsFloat) and not isinstance(value, str):
        is_whole = isinstance(value, SupportsIndex) and float(value).is_integer()
        return int(float(value)) if is_whole else float(value)
    return "".join(str(value))


def plain_case(case: CaseRecord) -> Any:
    data = plain(case)
    for part, extras in ((data["throughput"], _SPEED_EXTRAS), (data, _CASE_EXTRAS)):
        for key in extras:
            if part and part[key] is None:
                del part[key]
    return data


def plain_head(run: RunRecord) -> Any:
    """The run as plain data, without its cases and its operator tables."""
    data = plain(msgspec.structs.replace(run, cases=[], operators={}))
    del data["cases"], data["operators"], data["packed_operators"]
    return data


def _operators_text(run: RunRecord) -> str:
    """The operator tables as JSON, one row to a line and without the keys that say nothing."""

    def line(row: OperatorRow) -> str:
        kept = {key: value for key, value in vars(row).items() if value != _ROW_DEFAULTS[key]}
        return json.dumps(kept, separators=(",", ":"))

    tables = (
        json.dumps(target) + ": [\n" + ",\n".join(map(line, rows)) + "\n]"
        for target, rows in operators_in(run).items()
    )
    return "{" + ",\n".join(tables) + "}"


def pack_operators(run: RunRecord) -> str:
    """The operator tables as one short text, which costs nothing to read past in a history."""
    return base64.b64encode(zlib.compress(_operators_text(run).encode(), 9)).decode()


def operators_in(run: RunRecord) -> dict[str, list[OperatorRow]]:
    if not run.packed_operators:
        return run.operators
    try:
        text = zlib.decompressobj().decompress(base64.b64decode(run.packed_operators), _MOST_BYTES)
        return msgspec.json.decode(text, type=dict[str, list[OperatorRow]])
    except (ValueError, zlib.error, msgspec.DecodeError):
        raise SetupError(
            f"the operator table of the night of {run.started} is damaged; restore its file"
        ) from None


def typed(data: object, schema: type[T]) -> T:
    """Validate plain data, in which a null counts as a key that is absent."""
    try:
        return msgspec.convert(data, schema)
    except msgspec.ValidationError:
        return msgspec.convert(_without_nulls(data), schema)


def _without_nulls(data: object) -> object:
    if isinstance(data, dict):
        return {key: _without_nulls(value) for key, value in data.items() if value is not None}
    return list(map(_without_nulls, data)) if isinstance(data, list | tuple) else data


def read_json(path: Path, kind: str, schema: type[T], version: int, cure: str) -> T:
    """A file of format `version`. `kind` names it in an error, as in "a results file"."""
    text = read_user_file(path, kind.partition(" ")[2], _MOST_BYTES)
    with contextlib.suppress(msgspec.DecodeError, ValueError, RecursionError):
        record = msgspec.json.decode(text, type=schema)
        if getattr(record, "format", None) == version:
            return record
    # The slower way takes NaN, stray nulls and lone surrogates, or says what is wrong.
    try:
        data = json.loads(text)
        if isinstance(data, dict) and data.get("format", version) != version:
            raise SetupError(f"{path} has format {data['format']!r}; upgrade truestep to read it")
        return typed(data, schema)
    except json.JSONDecodeError as error:
        problem = f"{path}, line {error.lineno}: this is not JSON ({error.msg})"
    except (msgspec.ValidationError, ValueError, RecursionError) as error:
        problem = f"{path} is not {kind}, or is damaged: {error}"
    raise SetupError(f"{problem}; {cure}")


_CURE = "restore the file, or make it again with --truestep-json"


def read_results(path: Path) -> RunRecord:
    return read_json(path, "a results file", RunRecord, RESULTS_FORMAT, _CURE)


def read_run(path: Path) -> RunRecord:
    """A results file with all that a report needs: its date, and every case's target."""
    run = read_results(path)
    try:
        run.start()
    except (ValueError, OverflowError):
        raise SetupError(f"{path} is damaged: `$.started` is not a date; {_CURE}") from None
    listed = run.targets_by_name()
    if stray := next((case for case in run.cases if case.target not in listed), None):
        raise SetupError(
            f"{path} is damaged: the target {stray.target!r} of {stray.id} is not listed; {_CURE}"
        )
    return run


def without_secrets(run: RunRecord) -> RunRecord:
    """The run masked, for a report of results that may have been stored with their secrets."""
    secrets = Secrets().learn(*{case.rerun for case in run.cases})
    for script in run.scripts:
        secrets.learn(script.command, *(timeline.job for timeline in script.timelines))
    for target in run.targets:
        secrets.learn([f"{name}={value}" for name, value in target.options.items()])
    # Of a table's many texts, only these are free.
    texts = {text for rows in run.operators.values() for row in rows for text in _free(row)}
    is_clean = all(secrets.mask(text) == text for text in texts)
    bare = msgspec.structs.replace(run, operators={}, packed_operators="")
    tables = run.operators if is_clean else secrets.masked(run.operators)
    return msgspec.structs.replace(
        secrets.masked(bare), operators=tables, packed_operators=run.packed_operators
    )


def _free(row: OperatorRow) -> tuple[str, ...]:
    return row.reason, row.call, row.known


def write_results(path: Path, run: RunRecord) -> None:
    data = {**plain_head(run), "cases": list(map(plain_case, run.cases))}
    text = json.dumps(data, indent=1).removesuffix("\n}")
    write_whole(path, f'{text},\n "operators": {_operators_text(run)}\n}}\n')
