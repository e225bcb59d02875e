"""Telling experiment trackers not to publish a run that will be cut short."""

from __future__ import annotations

import re
from collections.abc import Mapping

_QUIET = {
    "WANDB_MODE": "disabled",
    "COMET_START_ONLINE": "0",
    "NEPTUNE_MODE": "offline",
    "CLEARML_OFFLINE_MODE": "1",
    "SWANLAB_MODE": "disabled",
    "DVC_STUDIO_OFFLINE": "1",
}
_SAME_CHOICE = {"COMET_START_ONLINE": ("COMET_MODE", "COMET_START_MODE")}
_SERVER = "MLFLOW_TRACKING_URI"
"""MLflow has no such switch. Without a server it writes files, which are set aside."""


class Trackers:
    def __init__(self, variables: Mapping[str, str], line: str) -> None:
        """`variables` and `line` are the user's own, and what they set stays."""
        given = {name for name, value in variables.items() if value}
        given.update(re.findall(r"\b([A-Z_]+)=", line))
        chosen = {name: given & {name, *_SAME_CHOICE.get(name, ())} for name in _QUIET}
        self.variables = {name: value for name, value in _QUIET.items() if not chosen[name]}
        self._users = sorted({_SERVER}.intersection(given).union(*chosen.values()))

    def line(self) -> str:
        told = " ".join(f"{name}={value}" for name, value in self.variables.items())
        parts = [f"told not to publish by {told}"] * bool(told)
        parts += [f"left as you set them by {', '.join(self._users)}"] * bool(self._users)
        return f"trackers were {', and '.join(parts)}"
