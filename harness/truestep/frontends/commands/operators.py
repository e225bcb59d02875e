"""`truestep operators`: print, export and compare the operator tables of results files."""

from __future__ import annotations

import argparse
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from truestep.errors import SetupError
from truestep.results.operators import forms
from truestep.results.operators.required import read_required, unmet
from truestep.results.operators.table import OperatorTable, changes, tables_of
from truestep.results.report import words
from truestep.results.storage.files import check_writable, write_whole
from truestep.results.storage.results import read_results, without_secrets

_EPILOG = """\
Two files, or two targets, are compared.
status: 0 all is well, 1 the second is worse or a required operator is not right, 4 bad options"""


def add_command(commands: Any) -> None:
    parser = commands.add_parser(
        "operators",
        help="print, export or compare the table of operator by type",
        epilog=_EPILOG,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("results", type=Path, metavar="RESULTS.json")
    parser.add_argument("other", type=Path, metavar="NEW.json", nargs="?")
    parser.add_argument(
        "--target", action="append", default=[], metavar="NAME", help="this one; two are compared"
    )
    parser.add_argument("--csv", type=Path, metavar="FILE", help="export it; - is the terminal")
    parser.add_argument(
        "--require-operators",
        type=Path,
        action="append",
        default=[],
        metavar="FILE",
        help="fail unless the operators in this list are right",
    )
    parser.set_defaults(carry_out=carry_out)


def carry_out(parsed: argparse.Namespace) -> int:
    if parsed.target[2:]:
        raise SetupError("give --target once to choose a table, or twice to compare two")
    files = [path for path in (parsed.results, parsed.other) if path]
    is_piped = str(parsed.csv) == "-"
    if parsed.csv and not is_piped:
        check_writable(parsed.csv, "--csv", [*files, *parsed.require_operators])
    required = [need for path in parsed.require_operators for need in read_required(path)]
    lines: list[str] = []
    is_worse = False
    if parsed.other or parsed.target[1:]:
        old, tables = (
            _read(files[0], parsed.target[:1], lines),
            _read(files[-1], parsed.target[-1:], lines),
        )
        pairs = [(a, b, list(changes(a, b))) for a, b in _paired(old, tables)]
        lines += [line for pair in pairs for line in forms.changes_text(*pair)]
        is_worse = any(change.is_loss for _, _, own in pairs for change in own)
        export = forms.changes_csv(pairs)
    else:
        tables = _read(files[0], parsed.target, lines)
        for table in tables:
            short = [f"operators on {table.target.name}: {table.headline()}"]
            lines += short if parsed.csv else [*[""] * bool(lines), *forms.text(table)]
        export = forms.table_csv(tables)
    lacks = [
        f"{t.target.name}: {lack}"
        for t in tables
        for lack in unmet(required, t.target.name, t.rows)
    ]
    lines += lacks or ["every required operator is right"] * bool(required)
    if is_piped:
        print(export, end="")
    else:
        if parsed.csv:
            # With the mark, Excel too reads it as UTF-8.
            write_whole(parsed.csv, "\ufeff" * (not export.isascii()) + words.visible(export))
            lines.append(f"wrote {parsed.csv}")
        print(*map(words.one_line, lines), sep="\n")
    return int(is_worse or bool(lacks))


def _read(path: Path, names: Iterable[str], remarks: list[str]) -> list[OperatorTable]:
    """The tables of these targets, or of all. What limits the run's word is added to `remarks`."""
    run = without_secrets(read_results(path))
    if not (tables := tables_of(run)):
        raise SetupError(
            f"{path} holds no operator table; make it with a run that has the suite `operators`, "
            f"as in: truestep run -k operators --truestep-json FILE"
        )
    limits = [f"{path}: the run stopped early"] * (not run.complete)
    limits += [f"{path}: the run was narrowed by {', '.join(run.narrowed)}"] * bool(run.narrowed)
    remarks += [line for line in limits if line not in remarks]
    chosen = [name.strip().lower() for name in names]
    if absent := [name for name in chosen if name not in tables]:
        raise SetupError(f"{path} has no table of {absent[0]!r}; it has: {', '.join(tables)}")
    return [tables[name] for name in chosen or tables]


def _paired(
    old: Sequence[OperatorTable], new: Sequence[OperatorTable]
) -> list[tuple[OperatorTable, OperatorTable]]:
    if len(old) == len(new) == 1:
        return [(old[0], new[0])]
    if pairs := [(a, b) for a in old for b in new if a.target.name == b.target.name]:
        return pairs
    raise SetupError("the files share no target; give --target twice, once for each file")
