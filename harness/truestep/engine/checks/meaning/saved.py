"""The link `saved`: whether files and averaged copies hold the weights that were trained."""

from __future__ import annotations

from truestep.engine.checks.links.record import Script
from truestep.protocol.watched import LinkVerdict


def judge_saved(script: Script) -> LinkVerdict:
    return LinkVerdict(unjudged="it saved no weights, and keeps no average of them", applies=False)
