"""The list of operators that a user requires, and what a table lacks of it."""

from __future__ import annotations

import collections
import csv
import difflib
import io
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from truestep.errors import SetupError
from truestep.findings.operators import WAYS
from truestep.results.operators.table import NO_TYPE, STATES, state_of, worst_state
from truestep.results.storage.records import OperatorRow
from truestep.userfiles import read_user_file

_MOST_BYTES = 32 << 20
_LONGEST_REASON = 200
_TYPES = {
    spelling: names.split()[0]
    for names in (
        *("float32 fp32 f32 float", "bfloat16 bf16", "float16 fp16 f16 half", "bool"),
        *("float64 fp64 f64 double", "int64 i64 long", "int32 i32 int", "int16 short", "int8 i8"),
        *("uint8 u8", "uint16", "uint32", "uint64", "complex32", "complex64", "complex128"),
        *("float8_e4m3fn", "float8_e5m2", "float8_e4m3fnuz", "float8_e5m2fnuz"),
    )
    for spelling in names.split()
}
_LIKE_A_TYPE = re.compile(r"(b?float|b?fp?|u?int|complex)\d\w*")
_COLUMNS = {
    "operator": "operator operators op ops name",
    "type": "type types dtype dtypes",
    **{name: name for name in ("way", "status", "target")},
}
_TITLES = {title: column for column, titles in _COLUMNS.items() for title in titles.split()}
_NAME = re.compile(r"[a-z_]\w*(?:(?:\.|::)\w+){0,2}", re.ASCII)
_COMMENT = re.compile(r"#.*|//.*")
# A schema's arguments and results, as torch prints them, and a list's bullet or number.
_IGNORED = re.compile(r"\(.*\)\s*->.*|^\s*(?:[-*•]|\d+[.)])\s+")
_CURE = "write one operator on a line, with any types after it, as in 'aten.mm bf16 fp16'"


class Requirement(NamedTuple):
    name: str
    """As it was written, in lower case and with dots. It may lack `aten`, or have an overload."""
    dtype: str = ""
    way: str = ""
    """Without a type or a way, all that were tried are required."""
    target: str = ""
    """The target of an exported row."""

    def operators(self) -> list[str]:
        """What the name may mean: `add.tensor` has an overload, and `mylib.add` a namespace."""
        parts = self.name.split(".")
        if len(parts) == 3 or (len(parts) == 2 and parts[0] == "aten"):
            return [".".join(parts[:2])]
        return [f"aten.{parts[0]}", self.name] if parts[1:] else [f"aten.{self.name}"]


def read_required(path: Path) -> list[Requirement]:
    """Read a plain list, or a table whose header has a column `operator`.

    Of a table with a column `status`, as `truestep operators` exports it, the right rows count.
    """
    text = read_user_file(path, "list of operators", _MOST_BYTES)
    found: list[Requirement] = []
    number = 0
    try:
        for number, entry, way, target in _entries(text):  # noqa: B007
            found += (
                need._replace(way=need.way or way, target=target.lower()) for need in _parsed(entry)
            )
    except (ValueError, csv.Error) as problem:
        raise SetupError(f"{path}, line {number or 1}: {problem}; {_CURE}") from None
    if not found:
        raise SetupError(f"{path} requires no operator; {_CURE}")
    return list(dict.fromkeys(found))


def _entries(text: str) -> Iterator[tuple[int, str, str, str]]:
    """Each line's number, its operators with their types, and a table's way and target."""
    lines = text.split("\n")
    for start, line in enumerate(lines[:20]):
        for delimiter in ",;\t|":
            cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
            titles = [_TITLES.get(cell.strip().lower()) for cell in cells]
            if "operator" in titles and not line.lstrip().startswith("#"):
                yield from _table("\n".join(lines[start + 1 :]), delimiter, titles, start + 1)
                return
    yield from ((number, line, "", "") for number, line in enumerate(lines, 1))


def _table(
    text: str, delimiter: str, titles: Sequence[str | None], skipped: int
) -> Iterator[tuple[int, str, str, str]]:
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
    for cells in reader:
        # The first column of a name wins, and cells beyond the header are further types.
        row = {title: cell.strip() for title, cell in reversed(list(zip(titles, cells)))}
        name, status = row.get("operator", ""), row.get("status", "").lower()
        is_remark = not name.strip("-:") or cells[0].lstrip().startswith("#")
        is_header = _TITLES.get(name.lower()) == "operator"
        if not (is_remark or is_header or (status in STATES.values() and status != "right")):
            entry = " ".join([name, row.get("type", ""), *cells[len(titles) :]])
            yield (
                skipped + reader.line_num,
                entry,
                row.get("way", "").lower(),
                row.get("target", ""),
            )


def _parsed(line: str) -> Iterator[Requirement]:
    """Operators have commas between them, and the types and ways of each follow it."""
    entries: list[tuple[str, list[str], list[str]]] = []
    for part in re.split(r"[,;\t|]", _IGNORED.sub("", _COMMENT.sub("", line)).lower()):
        for place, word in enumerate(re.findall(r"(?:::|[^\s:/'\"`()\[\]])+", part)):
            bare = re.sub(r"^torch\.(ops\.|nn\.functional\.)?", "", word)
            if entries and bare in _TYPES:
                entries[-1][1].append(_TYPES[bare])
            elif entries and bare in WAYS:
                entries[-1][2].append(bare)
            elif entries and (place or _LIKE_A_TYPE.fullmatch(bare)):
                raise ValueError(f"{word[:40]!r} is no type")
            elif bare in _TYPES or not _NAME.fullmatch(bare):
                raise ValueError(f"{word[:40]!r} is no operator's name")
            else:
                entries.append((bare.replace("::", "."), [], []))
    for name, types, ways in entries:
        yield from (Requirement(name, t, way) for t in types or [""] for way in ways or [""])


class Lack(NamedTuple):
    """How one required operator falls short."""

    operator: str
    verb: str
    where: tuple[str, ...]
    why: str

    @property
    def was_tried(self) -> bool:
        return self.verb != _NEVER

    def __str__(self) -> str:
        where = f" in {', '.join(self.where)}" * bool(self.where)
        why = self.why.strip().partition("\n")[0]
        why = why if len(why) <= _LONGEST_REASON else f"{why[:_LONGEST_REASON]}…"
        return f"{self.operator} is required, and was {self.verb}{where}" + f" ({why})" * bool(why)


_NEVER = "never tried"
_VERBS = {"known": "wrong", "partly": "refused", "not_tried": _NEVER}


def unmet(required: Sequence[Requirement], target: str, rows: Sequence[OperatorRow]) -> list[Lack]:
    """What a target's rows lack, with the operators that were never tried last.

    An export with rows of this target requires only those of it.
    """
    is_listed = any(need.target == target for need in required)
    table: dict[str, list[OperatorRow]] = collections.defaultdict(list)
    for row in rows:
        table[row.operator.lower()].append(row)
    lacks: dict[tuple[str, str], Lack] = {}
    for need in (need for need in required if not is_listed or need.target in ("", target)):
        name = next((name for name in need.operators() if name in table), None)
        own = [
            row
            for row in table.get(name or "", ())
            if (need.dtype in ("", row.dtype) and need.way in ("", row.way))
            or (row.dtype == NO_TYPE and row.status == "wrong")
        ]
        if (state := worst_state(own)) == "right":
            continue
        bad = [row for row in own if state_of(row) == state]
        places = [(row.dtype, row.way) for row in bad] or [(need.dtype, need.way)]
        where = [f"{dtype} {way}".removesuffix(WAYS[0]).strip() for dtype, way in places]
        shown = table[name][0].operator if name else need.operators()[-1]
        verb = _VERBS.get(state, STATES[state])
        if (lack := lacks.get((shown, verb))) is None:
            why = _why(bad[0]) if bad else "" if name else _why_absent(shown, list(table))
            lack = Lack(shown, verb, (), why)
        lacks[shown, verb] = lack._replace(
            where=tuple(dict.fromkeys(filter(None, (*lack.where, *where))))
        )
    return sorted(lacks.values(), key=lambda lack: not lack.was_tried)


def _why(row: OperatorRow) -> str:
    return f"a known failure: {row.known}" if row.known else row.reason * (row.status != "wrong")


def _why_absent(name: str, tried: Sequence[str]) -> str:
    if not tried:
        return "no case of the suite `operators` judged this target"
    bare = [own.removeprefix("aten.") for own in tried]
    if close := difflib.get_close_matches(name.removeprefix("aten."), bare, n=1, cutoff=0.8):
        return f"is {close[0]} meant?"
    return "no input reached it; torch may make it of other operators"
