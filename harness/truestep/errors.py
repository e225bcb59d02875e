"""The ways in which a case can end other than by passing or finding a difference."""

import difflib
from typing import Iterable


class SetupError(Exception):
    """Bad input or a broken installation. The message names the cause and the cure."""


class Unsupported(Exception):
    """The target or the workload cannot run this case. The message is the reason."""


class WorkerError(Exception):
    """A worker crashed, raised or ran out of time."""

    exception = ""
    """What the worker raised, as `Type: message`, if that is how it ended."""


def unknown(kind: str, name: str, choices: Iterable[str]) -> SetupError:
    names = list(choices)
    close = difflib.get_close_matches(name, names, n=1)
    guess = f" (did you mean {close[0]!r}?)" if close else ""
    return SetupError(f"unknown {kind} {name!r}{guess}; choose from: {', '.join(names) or 'none'}")
