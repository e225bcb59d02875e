"""Finding a script's averaged copies of its weights, and sampling them between steps."""

from __future__ import annotations

import collections
import contextlib
import gc
import weakref
from typing import Any, Iterator, Sequence, TypeVar

from torch import Tensor, nn

from truestep.capture.samples import Part
from truestep.capture.saved.weights import Glimpse, Inventory, Live, Remembered, Words
from truestep.capture.script.models import Models, weights_of
from truestep.capture.tape.slots import is_plain, storage_of
from truestep.errors import Unsupported
from truestep.protocol.saved import Average

_MOST_COPIES, _MOST_TENSORS = 4, 8
_LEAST_SHARE = 0.02
"""Of the trained elements. Small layers are alike by chance."""
_Item = TypeVar("_Item")


class Averages:
    def __init__(self, models: Models) -> None:
        self._models, self._inventory = models, Inventory(models)
        self._shadows: list[list[tuple[Any, Remembered]]] | None = None
        """For each list or dict of copies, some of its tensors, weakly, each with its weight."""
        self._storages: dict[int, str] = {}
        self._written: set[str] = set()
        self._originals: dict[str, tuple[str, Words]] = {}

    def note_writes(self, tensors: Sequence[Tensor]) -> None:
        """An operator outside any model writes to these tensors."""
        for tensor in tensors if self._storages else ():
            own = getattr(tensor, "_local_tensor", tensor)
            if is_plain(own) and (name := self._storages.get(storage_of(own))):
                self._written.add(name)

    def take(self) -> tuple[tuple[Average, ...], dict[str, Tensor]]:
        """The copies as they stand between two steps. The tensors' keys begin with `average/`."""
        live, averages, tensors = self._inventory.take(), [], {}
        written, self._written, self._storages = self._written, set(), {}
        for name, pairs in (*self._twins(live), *self._shadows_of(live)):
            kept: dict[bool, list[str]] = {False: [], True: []}
            for holder, copy, own in pairs:
                key = ".".join(own.words)
                ours, theirs = copy.beside(own.now)
                if len(ours):
                    tensors[f"average/{name}/{key}/copy"] = ours
                    tensors[f"average/{name}/{key}/trained"] = theirs.clone()
                    kept[own.is_buffer].append(key)
                    if not own.is_buffer:
                        self._storages[storage_of(getattr(holder, "_local_tensor", holder))] = name
            if kept[False]:
                averages.append(
                    Average(name, tuple(kept[False]), tuple(kept[True]), name in written)
                )
        return tuple(averages), tensors

    def _twins(
        self, live: Sequence[Live]
    ) -> Iterator[tuple[str, list[tuple[Tensor, Glimpse, Live]]]]:
        """The outermost untrained modules that have a trained one's names and shapes."""
        if all(own.is_trained or own.is_buffer for own in live):
            return
        under: dict[tuple[str, Words], dict[Words, Live]] = collections.defaultdict(dict)
        for own in live:
            for cut in range(len(own.words)):
                under[own.root, own.words[:cut]][own.words[cut:]] = own
        least = _LEAST_SHARE * sum(own.part.total for own in live if own.is_trained)
        trained: dict[object, list[tuple[str, Words]]] = collections.defaultdict(list)
        untrained = []
        for place, tensors in under.items():
            build = frozenset((w, e.part.total) for w, e in tensors.items() if not e.is_buffer)
            if any(each.is_trained for each in tensors.values()):
                trained[build].append(place)
            elif (size := sum(total for _, total in build)) > least:
                untrained.append((-size, len(place[1]), place, build))
        found: list[tuple[str, Words]] = []
        originals, self._originals = self._originals, {}
        for _, _, (root, words), build in sorted(untrained, key=lambda each: each[:2]):
            is_inside = any(root == r and words[: len(w)] == w for r, w in found)
            # The frozen layers of a stack are no copies of its trained ones.
            options = [] if any(map(str.isdigit, words)) else trained.get(build, [])
            if options and not is_inside and len(found) < _MOST_COPIES:
                found.append((root, words))
                copy, name = under[root, words], ".".join((root, *words))
                if (place := originals.get(name, ("", ()))) not in options:
                    place = min(options, key=lambda own: _apart(copy, under[own]))
                self._originals[name] = place
                pairs = [(copy[w], own) for w, own in under[place].items() if w in copy]
                weights = _spread([pair for pair in pairs if pair[1].is_trained])
                buffers = [p for p in pairs if p[1].is_buffer and p[0].fits(p[1].tensor.shape)]
                yield name, [(e.holder, e.now, own) for e, own in weights + _spread(buffers)]

    def _shadows_of(
        self, live: Sequence[Live]
    ) -> Iterator[tuple[str, list[tuple[Tensor, Glimpse, Live]]]]:
        if self._shadows is None:
            self._shadows = self._find_shadows(live)
        by_known = {id(own.known): own for own in live}
        for number, shadows in enumerate(self._shadows, 1):
            pairs = []
            for reference, known in shadows:
                copy, own = reference(), by_known.get(id(known))
                with contextlib.suppress(Unsupported):
                    if copy is not None and own is not None and own.fits(copy.shape):
                        pairs.append((copy, Glimpse.of(copy, Part.whole(copy)), own))
            if pairs:
                yield f"copy {number} of {pairs[0][2].root}'s weights", pairs

    def _find_shadows(self, live: Sequence[Live]) -> list[list[tuple[Any, Remembered]]]:
        """Lists and dicts of exact copies. Only the collector knows where a script keeps them."""
        by_shape = collections.defaultdict(list)
        for own in _spread(
            [e for e in live if e.is_trained and e.part.is_whole], 4 * _MOST_TENSORS
        ):
            if not own.now.is_constant:
                by_shape[own.tensor.shape].append(own)
        masters = (w for each in list(self._models.optimizers) for w in weights_of(each))
        taken = {storage_of(t) for t in (*(own.holder for own in live), *masters) if is_plain(t)}
        found = []
        for tensors in _collections_of_tensors() if by_shape else ():
            shadows = []
            for copy in tensors:
                if copy.shape in by_shape and is_plain(copy) and storage_of(copy) not in taken:
                    with contextlib.suppress(Unsupported):
                        sampled = Glimpse.of(copy, Part.whole(copy))
                        alike = (e for e in by_shape[copy.shape] if sampled.equals(e.now))
                        if copy.is_floating_point() and (weight := next(alike, None)):
                            shadows.append((weakref.ref(copy), weight.known))
                            taken.add(storage_of(copy))
            if shadows:
                found.append(_spread(list({id(each[1]): each for each in shadows}.values())))
        return sorted(found, key=len, reverse=True)[:_MOST_COPIES]


def _collections_of_tensors() -> Iterator[list[Tensor]]:
    kinds: dict[type, Any] = {
        list: list.__iter__,
        dict: dict.values,
        collections.OrderedDict: dict.values,
    }
    plain = (Tensor, nn.Parameter)
    for each in gc.get_objects():
        if (values := kinds.get(type(each))) is not None and len(each):
            with contextlib.suppress(RuntimeError):  # another thread changes it
                if type(next(iter(values(each)), None)) in plain:
                    yield [own for own in list(values(each)) if type(own) in plain]


def _spread(items: list[_Item], most: int = _MOST_TENSORS) -> list[_Item]:
    """The first, the last and some between."""
    if len(items) <= most:
        return items
    return [items[round(place * (len(items) - 1) / (most - 1))] for place in range(most)]


def _apart(copy: dict[Words, Live], original: dict[Words, Live]) -> float:
    largest = max(
        (w for w, own in copy.items() if not own.is_buffer), key=lambda w: copy[w].part.total
    )
    return copy[largest].now.distance(original[largest].now)
