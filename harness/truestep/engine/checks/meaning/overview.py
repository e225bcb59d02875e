"""What a job trains: its trained and frozen weights, and what gets decay."""

from __future__ import annotations

import collections
import re
from typing import Collection, Iterable, Mapping, Sequence

from truestep.engine.checks.links.record import Script
from truestep.findings.phrases import count, listed
from truestep.findings.training import RateCurve, Training, WeightKind

_NUMBER = re.compile(r"(?<=[.:])\d+(?=\.)")
_VECTOR = re.compile(r"(bias|norm\w*\.weight)$", re.IGNORECASE)
"""For weights whose shape a stack hides."""
_MOST_NAMED, _MOST_KINDS = 3, 24


def overview(script: Script, rates: Sequence[str], curves: Sequence[RateCurve]) -> Training:
    sizes: dict[str, int] = {}
    decays: dict[str, float] = {}
    vectors: set[str] = set()
    for view in script.views():
        sizes.update(view.step.setup.sizes)
        vectors.update(view.step.setup.vectors)
        for name, held in view.step.held.items():
            if held.is_trainable:
                decay = view.hyperparameters(name).get("weight_decay")
                decays[name] = decay if isinstance(decay, (int, float)) else 0.0
                sizes.setdefault(name, len(view.before.get(name, ())))
    # A model that is neither trained nor called, such as an average of the weights, is left out.
    lasts = (
        rank.openings[max(rank.openings)][0] for rank in script.ranks.values() if rank.openings
    )
    idle = {label for opening in lasts for label in opening.idle_models}
    idle -= {name.partition(":")[0] for name in decays}
    sizes = {name: size for name, size in sizes.items() if name.partition(":")[0] not in idle}
    frozen = [name for name in sizes if name not in decays]

    kind_of = _kinds(script, sizes)

    def kinds(names: Iterable[str]) -> str:
        found: collections.Counter[str] = collections.Counter()
        for name in names:
            found[kind_of[name]] += sizes[name]
        return listed([name for name, _ in found.most_common()], _MOST_NAMED)

    trained, whole = sum(sizes[name] for name in decays), sum(sizes.values())
    lines = [f"all {trained:,} weights, in {count(len(decays), 'tensor')}"]
    if frozen and whole:
        lines = [
            f"{trained:,} of {whole:,} weights ({100 * trained / whole:.3g}%): {kinds(decays)}",
            f"not trained: {kinds(frozen)}",
        ]
    lines.append(_decay(decays, {n for n in decays if n in vectors or _VECTOR.search(n)}))
    return Training((*lines, *rates), _by_kind(kind_of, sizes, decays), tuple(curves))


def _decay(decays: Mapping[str, float], vectors: set[str]) -> str:
    decayed = {name for name, decay in decays.items() if decay}
    if not decayed:
        return "no weight decay"
    values = listed([f"{decay:.3g}" for decay in sorted({decays[name] for name in decayed})], 4)
    line = f"weight decay of {values} on {len(decayed)} of {count(len(decays), 'tensor')}"
    if among := len(decayed & vectors):
        return f"{line}, with {count(among, 'bias or norm', 'biases and norms')} among them"
    return line + ", and on no bias or norm" * bool(vectors)


def _kinds(script: Script, names: Collection[str]) -> dict[str, str]:
    """For each weight, a short name for its like in every layer. Few are told one by one."""
    is_many = len(names) > _MOST_KINDS // 2
    paths = {n: script.shown(_NUMBER.sub("*", n) if is_many else n).split(".") for n in names}
    while (
        paths
        and all(own[2:] for own in paths.values())
        and len({own[0] for own in paths.values()}) == 1
    ):
        paths = {name: own[1:] for name, own in paths.items()}
    return {name: ".".join(own) for name, own in paths.items()}


def _by_kind(
    kind_of: Mapping[str, str], sizes: Mapping[str, int], decays: Mapping[str, float]
) -> tuple[WeightKind, ...]:
    counts: dict[str, list[int]] = collections.defaultdict(lambda: [0, 0, 0])
    for name, size in sizes.items():
        column = 2 if name not in decays else 0 if decays[name] else 1
        counts[kind_of[name]][column] += size
    # What is trained comes first where not all kinds can be shown.
    ranked = sorted(counts, key=lambda kind: (-sum(counts[kind][:2]), -counts[kind][2]))
    rest = ranked[_MOST_KINDS - 1 :] if len(ranked) > _MOST_KINDS else []
    kinds = [WeightKind(kind, *own) for kind, own in counts.items() if kind not in rest]
    totals = map(sum, zip(*(counts[kind] for kind in rest)))
    return (*kinds, *([WeightKind(f"{len(rest)} other kinds", *totals)] if rest else []))
