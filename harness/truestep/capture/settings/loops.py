"""How long a script means to train, as far as its own `for` loops tell.

Nothing of the script is run for this but `len` of what it loops over. What is unclear counts as
one turn, so the result is a least number.
"""

from __future__ import annotations

import ast
import contextlib
import functools
import inspect
import linecache
import operator
import sys
from types import FrameType
from typing import Any, Collection, Iterator, Mapping

from truestep.capture import lines
from truestep.protocol.setups import Loops

_ARITHMETIC = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.FloorDiv: operator.floordiv,
}
_JUMPS = (ast.Break, ast.Continue, ast.Return, ast.Yield, ast.Raise)
_LEAVES = ("exit", "quit", "_exit")


def own_frames() -> Iterator[FrameType]:
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        if lines.is_own(frame.f_code.co_filename):
            yield frame
        frame = frame.f_back


def loops_here(built_at: Collection[tuple[str, int]]) -> Loops:
    """The running loops, up to one that builds an optimizer or a schedule, as a sweep does."""
    turns: list[int] = []
    counter = None
    for frame in own_frames():
        file = frame.f_code.co_filename
        for loop, may_miss in _loops_round(file, frame.f_code.co_firstlineno, frame.f_lineno):
            if any(file == other and _holds(loop, line) for other, line in built_at):
                return _together(turns, counter)
            length, count = _read(loop, _names_in(frame))
            counter = counter if turns else count
            turns.append(1 if may_miss else length)
    return _together(turns, counter)


def _names_in(frame: FrameType) -> Mapping[str, object]:
    """Before Python 3.13, reading a function's locals fills the dict that `locals()` gives."""
    is_function = frame.f_code.co_flags & inspect.CO_OPTIMIZED
    if is_function and not {"locals", "vars"}.isdisjoint(frame.f_code.co_names):
        return {}
    own = frame.f_locals
    names = {**frame.f_globals, **own}
    if is_function and type(own) is dict:
        own.clear()  # or it would keep the script's tensors alive
    return names


def _together(turns: list[int], counter: int | None) -> Loops:
    return Loops(functools.reduce(operator.mul, turns, 1), counter)


def _holds(node: Any, line: int) -> bool:
    return bool(node.lineno <= line <= node.end_lineno)


@functools.lru_cache(maxsize=256)
def _loops_round(file: str, first: int, line: int) -> list[tuple[ast.For, bool]]:
    """A function's loops round a line, from the inside, and whether each may miss that line."""
    try:
        nodes = ast.walk(ast.parse("".join(linecache.getlines(file))))
    except (SyntaxError, ValueError):
        return []
    loops = [n for n in nodes if isinstance(n, ast.For) and n.lineno >= first and _holds(n, line)]
    return [(loop, any(_evades(n, line) for n in ast.walk(loop))) for loop in reversed(loops)]


def _evades(node: ast.AST, line: int) -> bool:
    is_optional = isinstance(node, ast.If) and not node.orelse and _holds(node, line)
    return is_optional or isinstance(node, _JUMPS) or _name(node) in _LEAVES


def _name(node: ast.AST) -> str:
    return str(getattr(node, "id", getattr(node, "attr", "")))


def _read(loop: ast.For, names: Mapping[str, object]) -> tuple[int, int | None]:
    """A loop's length, and its count so far."""
    length, count = 1, None
    with contextlib.suppress(Exception):
        over = _value(loop.iter, names)
        length = max(len(over), 1)
        if isinstance(over, range):
            count = over.index(_value(loop.target, names))
        elif isinstance(loop.iter, ast.Call) and _name(loop.iter.func) == "enumerate":
            count = operator.index(_value(loop.target.elts[0], names))  # type: ignore[attr-defined]
    return length, count


def _value(node: ast.AST, names: Mapping[str, object]) -> Any:
    if isinstance(node, ast.Constant):
        return node.value
    if isinstance(node, ast.Name):
        return names[node.id]
    if isinstance(node, ast.Attribute):
        return inspect.getattr_static(_value(node.value, names), node.attr)
    if isinstance(node, ast.Subscript) and type(whole := _value(node.value, names)) is dict:
        return whole[_value(node.slice, names)]
    if isinstance(node, ast.BinOp):
        sides = (operator.index(_value(side, names)) for side in (node.left, node.right))
        return _ARITHMETIC[type(node.op)](*sides)
    if isinstance(node, ast.Call):
        if (name := _name(node.func)) in ("range", "trange"):
            return range(*(_value(each, names) for each in node.args))
        if name in ("enumerate", "tqdm"):
            return _value(node.args[0], names)
        if name == "len":
            return len(_value(node.args[0], names))
    raise LookupError(ast.dump(node))
