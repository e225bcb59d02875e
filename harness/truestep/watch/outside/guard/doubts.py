"""Holding back a finding that a healthy job may show in a few steps, until more looks show it.

Over thousands of steps every job has a short last batch, or two groups in a row with equal rewards.
"""

from __future__ import annotations

import collections
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from truestep.findings import Finding

_LASTING, _SEVERAL, _AGAIN = 5, 3, 2
"""In how many looks in a row a finding must be."""
_ABSENCES = {"trains_on_nothing", "no_targets", "no_gradients", "stops_training", "average_stopped"}
_OF_THE_DATA = {
    *("mean_of_means", "other_divisor", "batch_repeats", "same_rows", "swallowed"),
    *("counts_padding", "never_ends", "misaligned", "schedule_pace"),
}
_ONLY_AS_WARNINGS = {"weights_sum", "dropped", "clips_nothing", "clipped_early", "cut_off"}
_OF_ONE_CALL = ("kernels", "backward", "update", "replicas", "saved")


@dataclass(frozen=True)
class Found:
    link: str
    finding: Finding
    is_failure: bool

    @property
    def key(self) -> tuple[object, ...]:
        """What the findings share that are told as one."""
        own = self.finding
        return self.link, self.is_failure, own.stage, own.kind, own.cause, own.line, own.operator


def looks_needed(found: Found, is_first: bool, steps: int) -> int:
    kind, why = found.finding.kind, found.finding.cause
    if kind in _ABSENCES and why != "trained_set_changes":
        return _LASTING
    if is_first:
        return 1
    if kind in _OF_THE_DATA or (kind in _ONLY_AS_WARNINGS and not found.is_failure):
        return _SEVERAL
    is_by_chance = why == "multiplied_by_hand" or (steps == 1 and found.link not in _OF_ONE_CALL)
    return _AGAIN if is_by_chance else 1


class Doubts:
    """The findings of one job that have not been in enough looks yet."""

    def __init__(self) -> None:
        self._held: dict[tuple[object, ...], tuple[list[Found], int, bool]] = {}
        """Each with the looks in a row that had it, and whether the first look was among them."""
        self._cleared: collections.Counter[tuple[object, ...]] = collections.Counter()

    def __bool__(self) -> bool:
        return bool(self._held)

    def sift(
        self, found: Sequence[Found], judged: Sequence[str], is_first: bool, steps: int
    ) -> Iterator[Found]:
        """The findings that are now sure, each as the first look of its row showed it."""
        groups: dict[tuple[object, ...], list[Found]] = collections.defaultdict(list)
        for own in found:
            groups[own.key].append(own)
        for key in [key for key in self._held if key not in groups and key[0] in judged]:
            del self._held[key]
            self._cleared[key] += 1
        for key, group in groups.items():
            first, looks, was_first = self._held.pop(key, (group, 0, is_first))
            needed = looks_needed(group[0], is_first, steps)
            # What has come and gone before is usual for this job.
            if needed == 1 or looks + 1 >= needed + _AGAIN * self._cleared[key]:
                yield from first
            else:
                self._held[key] = first, looks + 1, was_first

    def standing(self) -> Iterator[tuple[list[Found], bool]]:
        """At a job's end, what no look has cleared, and whether that is enough to tell of it."""
        while self._held:
            key, (group, looks, was_first) = self._held.popitem()
            yield group, was_first or (looks >= _AGAIN and not self._cleared[key])
