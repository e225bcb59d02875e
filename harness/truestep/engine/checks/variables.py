"""Showing a model by the script's own variable, in place of a label such as `Sequential#3`.

Checks go by labels, since those agree between ranks and between two different scripts.
"""

from __future__ import annotations

import dataclasses
import re
from typing import Iterable

from truestep.engine.views import RankRecord
from truestep.findings import Verdict
from truestep.protocol.watched import LinkVerdict

_LABEL = re.compile(r"(?<![\w.])\w+(?:#\d+|(?=[.:]\w| is ))")


def with_variables(link: LinkVerdict, ranks: Iterable[RankRecord]) -> LinkVerdict:
    openings = (own for rank in ranks for own, _ in rank.openings.values())
    names = {label: name for own in openings for label, name in own.variables.items()}

    def text(words: str) -> str:
        return _LABEL.sub(lambda label: names.get(label[0], label[0]), words)

    def renamed(own: Verdict) -> Verdict:
        findings = [dataclasses.replace(each, tensor=text(each.tensor)) for each in own.findings]
        return dataclasses.replace(own, findings=findings, notes=list(map(text, own.notes)))

    return dataclasses.replace(
        link,
        verdict=renamed(link.verdict),
        warnings=renamed(link.warnings),
        gaps=tuple(map(text, link.gaps)),
    )
