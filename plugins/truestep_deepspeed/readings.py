"""The runs that one config stands for, where "auto" leaves the choice to its launcher."""

from __future__ import annotations

import copy
from dataclasses import dataclass

from truestep_deepspeed.config_file import Section
from truestep_deepspeed.user_config import UserConfig

_LEAST_STAGE = {"offload_optimizer": 1, "offload_param": 3}


@dataclass(frozen=True)
class Reading:
    name: str
    layout: str
    """The built-in configuration that is most like it."""
    config: Section
    fixed: dict[str, object]


def readings_of(user: UserConfig) -> list[Reading]:
    """The first is named `user`, and the others by how they differ from it."""
    found = []
    for stage in user.stages:
        able = [name for name in user.open_offloads if stage >= _LEAST_STAGE[name]]
        for offloaded in ([], able) if able else ([],):
            config = copy.deepcopy(user.config)
            zero = config["zero_optimization"]
            zero["stage"] = stage
            for name in user.open_offloads:
                zero[name]["device"] = "cpu" if name in offloaded else "none"
            layout = "offload" if offloaded else f"zero{stage}"
            stem = "user" if stage == user.stages[0] else f"user_zero{stage}"
            stem += "_offload" if offloaded else ""
            found.append(Reading(stem, layout, config, user.fixed))
            found += [
                Reading(f"{stem}_{precision}", layout, config, {**user.fixed, **fields})
                for precision, fields in user.open_precisions.items()
            ]
    return found


def explain(user: UserConfig, readings: list[Reading]) -> list[str]:
    notes = []
    if len(user.stages) > 1:
        notes.append(
            'zero_optimization.stage is "auto", so every stage is tried: ZeRO 0 as user, and the '
            "others as user_zero1, user_zero2 and user_zero3"
        )
    for name in user.open_offloads:
        notes.append(
            f'{name}.device is "auto", so none is tried, and cpu from ZeRO {_LEAST_STAGE[name]} '
            "on; nvme is not"
        )
    for precision in user.open_precisions:
        names = ", ".join(r.name for r in readings if r.fixed.get("precision") == precision)
        notes.append(
            f'{precision}.enabled is "auto", so fp32 is tried, and every case trains in '
            f"{precision} in {names}"
        )
    return notes
