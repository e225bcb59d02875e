"""Reading a results file that may be damaged, and writing a file that a kill cannot damage."""

from __future__ import annotations

import datetime
import os
import secrets
from pathlib import Path
from typing import Any

from truestep.errors import SetupError
from truestep.report.compare import read_results

# A dict gives the shapes of optional keys ("*" is any key, "!" lists the required ones), a list the
# shape of every item, and a tuple of shapes those of a row.
_NUMBER = int | float
_TARGET = {
    **dict.fromkeys(("backend", "description", "machine"), str),
    "hardware": bool,
    "options": dict,
    "notes": [str],
}
_MEASURE = {"stage": str, "step": int, "tensor": str, "error": _NUMBER, "limit": _NUMBER}
_THROUGHPUT = {
    "!": ["samples_per_second"],
    "samples_per_second": _NUMBER,
    **dict.fromkeys(("tokens_per_second", "spread", "step_seconds", "peak_memory"), _NUMBER),
    **{f"{part}_seconds": _NUMBER for part in ("startup", "data", "compile", "warmup")},
    **dict.fromkeys(("valid", "confirmed"), bool),
    "invalid_because": str,
    "again": [_NUMBER],
    "sweep": {"speed": _NUMBER, "memory": _NUMBER},
}
_CASE = {
    "!": ["target"],
    **dict.fromkeys(("target", "config", "reason", "rerun"), str),
    "seconds": _NUMBER,
    "more_findings": int,
    "findings": [_MEASURE],
    "layers": [_MEASURE],
    "curves": {"*": [(_NUMBER, _NUMBER | None)]},
    "throughput": _THROUGHPUT,
}
_RUN = {"!": ["started"], "started": str, "complete": bool, "problems": [str], "targets": [_TARGET]}


def read_run(path: Path) -> dict[str, Any]:
    """A results file in which everything that a report shows has the right type."""
    run = read_results(path)
    # Most of a night's cases have only an id, an outcome and a target.
    unusual = (c for c in run["cases"] if len(c) > 3 or not isinstance(c.get("target"), str))
    wrong = _misfit(run, _RUN)
    for case in unusual:
        if wrong is None and (found := _misfit(case, _CASE)) is not None:
            wrong = f"{found} of {case['id']}"
    if wrong is None:
        unlisted = {case["target"] for case in run["cases"]} - {t["name"] for t in run["targets"]}
        wrong = f".the target {min(unlisted)!r}" if unlisted else None
        try:
            started(run)
        except (ValueError, OverflowError):
            wrong = ".started"
    if wrong is not None:
        raise SetupError(
            f"{path} is damaged: {wrong[1:]} is missing or has the wrong type; "
            "restore the file, or make it again with --truestep-json"
        )
    return run


def started(run: dict[str, Any]) -> datetime.datetime:
    moment = datetime.datetime.fromisoformat(run["started"].replace("Z", "+00:00"))
    return moment.astimezone(datetime.timezone.utc)


def _misfit(value: Any, shape: Any) -> str | None:
    """The path to the first part of `value` that does not have its shape."""
    if isinstance(shape, dict):
        if not isinstance(value, dict):
            return ""
        for name in shape.get("!", ()):
            if value.get(name) is None:
                return f".{name}"
        for name, item in value.items():
            part = shape.get(name) or shape.get("*")
            if part is None or (item is None and "*" not in shape):
                continue
            is_plain = type(part) not in (dict, list, tuple) and isinstance(item, part)
            if not is_plain and (found := _misfit(item, part)) is not None:
                return f".{name}{found}"
        return None
    if not isinstance(shape, list | tuple):
        return None if isinstance(value, shape) else ""
    if not isinstance(value, list) or (isinstance(shape, tuple) and len(value) != len(shape)):
        return ""
    misfits = map(_misfit, value, shape * len(value) if isinstance(shape, list) else shape)
    return next((found for found in misfits if found is not None), None)


def check_writable(path: Path, flag: str) -> None:
    """Fail before the run rather than after it."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise SetupError(f"{path} cannot be written ({error.strerror}); change {flag}") from None
    if path.is_dir() or not os.access(path if _is_special(path) else path.parent, os.W_OK):
        raise SetupError(f"{path} cannot be written; give {flag} the path of a file")


def _is_special(path: Path) -> bool:
    """A link, a pipe or a device such as /dev/stdout, which must be written to, not replaced."""
    return path.exists() and (path.is_symlink() or not path.is_file())


def write_whole(path: Path, text: str) -> None:
    """Readers see the old file or the new one, never a part."""
    data = text.encode("utf-8", "backslashreplace")
    try:
        if _is_special(path):
            path.write_bytes(data)
            return
        draft = path.with_name(f".{path.name}.{secrets.token_hex(4)}")
        try:
            with draft.open("xb") as file:
                file.write(data)
                file.flush()
                os.fsync(file.fileno())
            draft.replace(path)
        finally:
            draft.unlink(missing_ok=True)
    except OSError as error:
        raise SetupError(f"{path} cannot be written: {error.strerror}") from None
