"""What came of running a failure again."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Iterable


@dataclass(frozen=True)
class Recurrence:
    repeats: bool | None = None
    """Whether every run failed in the same place. None if there was no second run."""
    tries: int = 1
    wrong: int = 1
    """How many of the tries went wrong in any place. Both count the first."""
    unit: str = "runs"
    """What was tried: `runs`, or in a soak `steps` or `calls`."""
    steps: int = 0
    """How many steps each run has."""
    remark: str = ""
    """Why there was no second run, or what else the further runs showed."""

    def describe(self) -> str:
        if self.repeats is None:
            return f"not known, since {self.remark}"
        remark = f"; {self.remark}" * bool(self.remark)
        if self.repeats:
            return f"yes, in {self.tries} of {self.tries} runs{remark}"
        each = f" of {self.steps} step{'s' * (self.steps > 1)}" * bool(self.steps)
        apart = ", each in its own way" * (self.wrong == self.tries)
        return f"no; {self.wrong:,} of {self.tries:,} {self.unit}{each} went wrong{apart}{remark}"


def how_often(seen: Iterable[Recurrence]) -> str:
    """The rate of several failures that do not repeat.

    A failed run is known only because it failed, so counting it would overstate the rate.
    """
    totals: dict[str, tuple[int, int]] = {}
    for own in seen:
        (wrong, tries), first = totals.get(own.unit, (0, 0)), own.unit == "runs"
        totals[own.unit] = wrong + own.wrong - first, tries + own.tries - first
    return ", and ".join(
        f"{wrong:,} of {tries:,} repeated {unit} went wrong"
        for unit, (wrong, tries) in totals.items()
    )
