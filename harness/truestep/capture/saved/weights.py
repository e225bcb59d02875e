"""The tensors of a script's live models, and what is remembered of each between saves."""

from __future__ import annotations

import collections
import dataclasses
import functools
import math
from dataclasses import dataclass, field
from typing import Any, Iterable, Iterator, Sequence, Tuple

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from truestep.capture.samples import Part, local
from truestep.capture.script.models import Models, _plain, weights_of
from truestep.capture.tape.slots import storage_of
from truestep.errors import Unsupported

Words = Tuple[str, ...]
_THUMB = 128


def words_of(path: str) -> Words:
    return tuple(filter(None, _plain(path).split(".")))


class Glimpse:
    """A sample of a whole tensor, of which this rank may own only a part."""

    __slots__ = ("owned", "values")  # a `__dict__` would pass for a script's copy of its weights

    def __init__(self, values: Tensor, owned: Tensor | None = None) -> None:
        self.values, self.owned = values, owned

    @classmethod
    def of(cls, holder: Tensor, part: Part) -> Glimpse:
        return cls(part.sample(holder), None if part.is_whole else part.owned())

    def thumb(self, most: int = _THUMB) -> Glimpse:
        """A few of its values, to be kept for long."""
        stride = -(-len(self.values) // most) or 1
        owned = None if self.owned is None else self.owned[::stride].clone()
        return Glimpse(self.values[::stride].clone(), owned)

    def beside(self, other: Glimpse) -> tuple[Tensor, Tensor]:
        """Both samples, at the places that both have."""
        masks = [own for own in (self.owned, other.owned) if own is not None]
        if not masks:
            return self.values, other.values
        return self.values[masks[0] & masks[-1]], other.values[masks[0] & masks[-1]]

    def equals(self, other: Glimpse | None) -> bool:
        """Whether one is the other, or its cast to a coarser type."""
        if other is None or len(self.values) != len(other.values):
            return False
        ours, theirs = self.beside(other)
        if ours.dtype == theirs.dtype:
            return _same(ours, theirs)
        return _same(ours.to(theirs.dtype), theirs) or _same(ours, theirs.to(ours.dtype))

    def distance(self, other: Glimpse) -> float:
        ours, theirs = self.beside(other)
        return float((ours.double() - theirs.double()).norm())

    @property
    def is_constant(self) -> bool:
        """Then it equals any number of other tensors, and tells nothing of where it came from."""
        own = self.beside(self)[0]
        return not len(own) or bool((own == own[0]).all() and (len(own) > 1 or own[0] in (0, 1)))


def _same(one: Tensor, other: Tensor) -> bool:
    return torch.equal(one, other) or bool(((one == other) | (one.isnan() & other.isnan())).all())


@dataclass(eq=False)
class Remembered:
    """What is known of one weight or buffer. It goes when its module does."""

    name: str
    elements: int
    start: Glimpse | None = None
    is_trained: bool = False
    held_at: int | None = None
    """The first step at which a file held it."""
    earlier: dict[int, Glimpse] = field(default_factory=dict)
    """By step, a few of its values as the script took a snapshot."""

    def note_held(self, steps: int) -> None:
        self.held_at = steps if self.held_at is None else self.held_at

    def was_held(self, steps: int) -> bool:
        return self.held_at is not None and self.held_at < steps


@dataclass(eq=False)
class Live:
    """A weight or buffer as it stands. It holds the user's tensor, so nothing may keep it."""

    root: str
    words: Words
    module: nn.Module | None
    short: str
    tensor: Tensor
    holder: Tensor
    part: Part
    known: Remembered
    is_buffer: bool
    chosen: Words
    """Its path without the keys of module dicts, by which a library selects one of its adapters."""

    @functools.cached_property
    def now(self) -> Glimpse:
        return Glimpse.of(self.holder, self.part)

    @functools.cached_property
    def has_moved(self) -> bool:
        return not self.now.equals(self.known.start)

    @functools.cached_property
    def memory(self) -> object:
        """The same for tied weights."""
        own = local(self.holder)
        return storage_of(own), own.storage_offset(), self.part.offset, self.part.total

    @property
    def is_trained(self) -> bool:
        return self.known.is_trained

    def remains(self) -> Live:
        """A stand-in with today's sample, which holds nothing of the user's."""
        shape = self.tensor.shape if self.holder is self.tensor else (0,)
        hollow = torch.empty(shape, device="meta", requires_grad=self.tensor.requires_grad)
        own = dataclasses.replace(self, module=None, tensor=hollow, holder=hollow)
        own.now, own.memory = self.now, self.memory
        return own

    def fits(self, shape: Sequence[int]) -> bool:
        is_flat = self.tensor.numel() != self.part.total or self.holder is not self.tensor
        return math.prod(shape) == self.part.total and (is_flat or self.tensor.shape == shape)

    def is_under(self, root: str, words: Words) -> bool:
        return self.root == root and self.words[: len(words)] == words


class Inventory:
    def __init__(self, models: Models) -> None:
        self._models = models
        self._known: Any = WeakIdKeyDictionary()

    def take(self) -> list[Live]:
        """Every floating tensor that a checkpoint may hold. None is sampled until it is needed."""
        roots = self._models.roots().items()
        found = [own for label, root in roots for own in self.under(label, root)]
        self._mark_trained(found)
        return found

    def knows(self, module: nn.Module) -> bool:
        return module in self._known

    def under(self, label: str, root: nn.Module) -> Iterator[Live]:
        shards = collections.defaultdict(list)
        for member, shard in self._models.flats.shards():
            shards[member.module].append((member.short, shard, member.part))
        for path, chosen, module in _modules_of(root):
            buffers, skipped = module._buffers, module._non_persistent_buffers_set
            known = self._known.setdefault(module, {})
            own = [(short, shard, shard, part) for short, shard, part in shards.get(id(module), ())]
            for short, tensor in (*module._parameters.items(), *buffers.items()):
                is_flat = tensor is not None and tensor in self._models.flats.members
                if tensor is None or is_flat or short in skipped or not is_wide(tensor):
                    continue
                try:
                    holder, part = self._models.part_between_steps(tensor)
                    local(holder)
                except Unsupported:
                    continue
                own.append((short, tensor, holder, part))
            for short, tensor, holder, part in own:
                words = (*path, short)
                if short not in known or known[short].elements != part.total:
                    known[short] = Remembered(f"{label}:{'.'.join(words)}", part.total)
                alias = chosen if isinstance(module, nn.ParameterDict) else (*chosen, short)
                held = tensor, holder, part
                yield Live(
                    label, words, module, short, *held, known[short], short in buffers, alias
                )

    def _mark_trained(self, found: list[Live]) -> None:
        given = {id(w) for each in list(self._models.optimizers) for w in weights_of(each)}
        weights = [own for own in found if not own.is_buffer]
        flats = self._models.flats
        flat = {id(shard) for member, shard in flats.shards() if member.is_trainable}
        trained = [o for o in weights if id(o.tensor) in given or id(o.holder) in flat]
        if not (trained or any(own.is_trained for own in weights)):
            trained = _first_of_twins(own for own in weights if own.tensor.requires_grad)
        for own in trained:
            own.known.is_trained |= own.tensor.requires_grad or id(own.holder) in flat


def _first_of_twins(weights: Iterable[Live]) -> list[Live]:
    """Where optimizers hold masters or flat shards, the original is taken for the trained one."""
    firsts: dict[tuple[Words, int], Live] = {}
    for own in sorted(weights, key=lambda own: not (own.module is None or own.module.training)):
        firsts.setdefault((own.words, own.part.total), own)
    return list(firsts.values())


def is_wide(tensor: Tensor) -> bool:
    is_dense = tensor.layout == torch.strided and not tensor.is_nested
    return is_dense and tensor.is_floating_point() and tensor.element_size() > 1


def _modules_of(root: nn.Module) -> Iterator[tuple[Words, Words, nn.Module]]:
    """Each module under every name that it has, without a call of any of its methods."""
    waiting: list[tuple[Words, Words, nn.Module, tuple[int, ...]]] = [((), (), root, ())]
    while waiting:
        path, chosen, module, above = waiting.pop()
        yield path, chosen, module
        for name, child in reversed(list(module._modules.items())):
            if child is not None and id(child) not in above and "_modules" in vars(child):
                word = words_of(name)
                alias = chosen if isinstance(module, nn.ModuleDict) else chosen + word
                waiting.append((path + word, alias, child, (*above, id(module))))
