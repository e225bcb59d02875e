"""The requests by which operator calls go through a target's compiler."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path

from truestep.findings.operators import Tried
from truestep.protocol.messages import JobRequest, Request


@dataclass(frozen=True)
class Chosen:
    """A call that is to be built."""

    number: int
    operator: str
    dtype: str
    uses: tuple[str, ...]
    """The operators that carry its tensors."""
    is_empty: bool


@dataclass(frozen=True)
class Choice:
    calls: tuple[Chosen, ...]
    left_out: tuple[Tried, ...]
    """The operators of which no call can be built."""


@dataclass(frozen=True)
class ChooseCalls(Request[Choice]):
    """Choose among the examples, and write the calls with the CPU's results into `plan`."""

    examples: Path
    plan: Path
    types: tuple[str, ...]
    """The floating types to try. Whole numbers are always tried."""
    each: int
    """How many calls of an operator to take in its first type. Any other type gets one."""
    is_full: bool
    only_common: bool = False
    """Take only core ATen, and the other operators that most models call."""


@dataclass(frozen=True)
class Built:
    error: str = ""
    """Why the build failed, if it did."""
    traceback: str = ""
    """All that is known of the failure, in which to look for the calls at fault."""


@dataclass(frozen=True)
class Build(JobRequest[Built]):
    """Take a step of the job's model of many calls, and write what they gave to the stem `log`."""

    plan: Path
    log: Path
    way: str
