"""What the recorder notes of a script's saves, and of its averaged copies of the weights."""

from __future__ import annotations

import re
from dataclasses import dataclass

SHARD = re.compile(r"\d+-of-(\d+)")
"""In the name of a file that is one of several."""
GOOD = ("trained", "average", "snapshot", "near")
"""What a section may hold that has come from training."""


@dataclass(frozen=True)
class Unlike:
    """Tensors of a section that are unlike the trained ones, all in one way."""

    way: str
    """One of `not_finite`, `zeros`, `far`, `off`, `swapped`, `older`, `initial_buffers`, `empty`,
    `other_scale`, `tied_merge`, `tied_by_config`, `unmerged` and `beside_factors`."""
    keys: tuple[str, ...]
    size: float = 0.0
    """For the first key: its relative error, or the factor by which its adapter is off."""
    other: str = ""
    """The key or weight with which the first is mixed up."""


@dataclass(frozen=True)
class Absent:
    """A trained tensor that belongs to a section's module, and is not in the section."""

    name: str
    elements: int
    was_held: bool = False
    """Whether a file of an earlier step held it."""
    is_buffer: bool = False


@dataclass(frozen=True)
class SavedSection:
    """One mapping of names to tensors in a file, or one module."""

    name: str
    holds: str
    """`trained`, another live model's `average`, an earlier `snapshot`, values `near` the trained
    ones, `initial` weights, an `untrained` twin, `unlike` values, `frozen` weights alone, `other`
    tensors, or `nothing`."""
    compared: int = 0
    held: tuple[str, ...] = ()
    """The trained weights for which it has a tensor, right or wrong."""
    oddities: tuple[Unlike, ...] = ()
    lacks: tuple[Absent, ...] = ()
    strange: int = 0
    """The elements that belong to no known weight, and may be some in another form."""
    is_a_part: bool = False
    """It holds all of one submodule, and nothing else."""
    taken_at: int = 0
    """For a snapshot, its step."""
    was_evaluated: bool = False


@dataclass(frozen=True)
class SavedFile:
    """One file of tensors that the script has written."""

    steps: int
    path: str = ""
    """Empty for a buffer in memory."""
    line: str = ""
    site: str = ""
    sections: tuple[SavedSection, ...] = ()
    is_async: bool = False
    has_optimizer: bool = False
    has_shapes: bool = False
    """It lists the weights' shapes, as a checkpoint does whose values lie in flat shards."""
    follows_state_dict: bool = False
    """A trained model was asked for its state in this step."""


@dataclass(frozen=True)
class Average:
    """A copy of trained weights between two steps.

    The opening holds samples of each tensor as `average/NAME/TENSOR/copy` and `.../trained`.
    """

    name: str
    weights: tuple[str, ...] = ()
    buffers: tuple[str, ...] = ()
    is_written: bool = False
    """An operator has written to it since the opening before."""
