"""How many ranks each configuration gets, from `--target-ranks` and the devices that there are."""

from __future__ import annotations

import dataclasses
import math

from truestep.errors import SetupError
from truestep.runs.planning.leases import DevicePool
from truestep.runs.planning.settings import Settings
from truestep.target import Config


def target_ranks(target: str, settings: Settings, pool: DevicePool | None, is_far: bool) -> int:
    """The number of ranks for a target.

    `is_far` says that a launcher takes the worker to devices that pytest cannot count.
    """
    if settings.ranks_rule == "all" and is_far and not pool:
        raise SetupError(
            f"--target-ranks all cannot count the devices behind the launcher of {target}; "
            "give their number in its place"
        )
    if pool and settings.ranks_rule == "all":
        return len(pool.ids)
    if pool and settings.ranks_rule == "default" and settings.nodes == 1:
        return min(settings.ranks, len(pool.ids))
    return settings.ranks


def config_ranks(config: Config, ranks: int, settings: Settings, pool: DevicePool | None) -> int:
    if pool and settings.ranks_rule == "all":
        ranks = max(1, ranks // (config.devices * math.prod(config.mesh.values())))
    return min(ranks, config.most_ranks or ranks)


def with_what_it_lacks(config: Config, ranks: int, of: int) -> Config:
    """`config` with a caveat or a note if it has few ranks, so that a pass on them says so."""
    if ranks == 1 and (config.replicated or config.distributed) and not config.mesh:
        lone = "there was one rank, so nothing was split or reduced"
        return dataclasses.replace(config, caveat="; ".join(filter(None, (config.caveat, lone))))
    if ranks == config.most_ranks and ranks < of:
        note = f"{config.name} takes {ranks} of the {of} ranks, which is its most"
        return dataclasses.replace(config, notes=(*config.notes, note))
    return config
