"""What the predictions of one row were shown to see, for the report to picture."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class Sight:
    """One pass with the tokens at the positions `changed`.

    A prediction that `moved` sees at least one of them, and one that stayed `still` sees none.
    """

    changed: tuple[int, ...]
    moved: tuple[int, ...]
    still: tuple[int, ...]
