"""A script's models and optimizers, and a name for each weight that holds on every rank."""

from __future__ import annotations

import collections
import contextlib
import math
import sys
from typing import Any, Iterable, Iterator, Sequence

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.weak import WeakIdKeyDictionary

from truestep.capture.meaning.variables import Variables
from truestep.capture.meshes import layout_of, part_of, ranks_in
from truestep.capture.samples import Part, unwrapped
from truestep.capture.script.flats import Flats, Member
from truestep.capture.tape.slots import is_plain, storage_of
from truestep.errors import Unsupported
from truestep.stack_view import Share, StackView

_WRAPPED = {
    *("module", "_orig_mod", "_forward_module"),
    *("_checkpoint_wrapped_module", "_fsdp_wrapped_module"),
}


class Models:
    def __init__(self) -> None:
        self.modules: Any = WeakIdKeyDictionary()
        """Each module with its own weights' names, since sharding puts others in their place."""
        self.optimizers: Any = WeakIdKeyDictionary()
        self.wrappers: Any = WeakIdKeyDictionary()
        """The instances of `DistributedDataParallel`."""
        self.flats = Flats()
        self.variables = Variables(_unwrapped)
        self.views: list[StackView] = []
        self.waiting_views: list[StackView] = []
        self._labels: Any = WeakIdKeyDictionary()
        self._label_counts: collections.Counter[str] = collections.Counter()
        self._names: dict[int, tuple[Any, str]] = {}
        self._taken: set[str] = set()
        self._paths: dict[int, str] = {}
        self._prefixes: dict[int, str] = {}
        """By module, how the names of its weights begin."""
        self._groups: dict[int, tuple[Any, tuple[int, ...]]] = {}
        self._loose: dict[int, Any] = {}
        """The tensors that optimizers were given, which need not be parameters."""

    def attach_views(self) -> None:
        for view in [view for view in self.waiting_views if view.package in sys.modules]:
            self.waiting_views.remove(view)
            view.attach()
            self.views.append(view)

    def note_module(self, module: nn.Module) -> None:
        self.modules.setdefault(module, {})

    def note_optimizer(self, optimizer: Optimizer) -> None:
        self.optimizers[optimizer] = None
        self._loose.update((weight._cdata, _mark(weight)) for weight in weights_of(optimizer))

    @property
    def has_had_optimizer(self) -> bool:
        return bool(self._loose)

    def note_group(self, weight: Tensor, ranks: tuple[int, ...]) -> None:
        self._groups[weight._cdata] = _mark(weight), ranks

    @contextlib.contextmanager
    def swapping(self, tensors: Sequence[Tensor]) -> Iterator[None]:
        """torch swaps no tensors that have a weak reference, as `model.to` may have it do."""
        names = [self._names.pop(tensor._cdata, (None, ""))[1] for tensor in tensors]
        groups = [self._groups.pop(tensor._cdata, (None, ()))[1] for tensor in tensors]
        are_loose = [self._loose.pop(tensor._cdata, None) is not None for tensor in tensors]
        try:
            yield
        finally:
            for tensor, name, ranks, is_loose in zip(tensors, names, groups, are_loose):
                self._names.update({tensor._cdata: (_mark(tensor), name)} if name else {})
                self._groups.update({tensor._cdata: (_mark(tensor), ranks)} if ranks else {})
                self._loose.update({tensor._cdata: _mark(tensor)} if is_loose else {})

    def name_of(self, tensor: Tensor) -> str | None:
        """A weight's name, or None for a tensor that is no weight."""
        if tensor._cdata not in self._names:
            if not (isinstance(tensor, nn.Parameter) or tensor._cdata in self._loose):
                member = self.flats.viewed_by(tensor)
                return self.name_of_member(member) if member and member.is_trainable else None
            self._scan()
        if tensor._cdata not in self._names:
            self._names[tensor._cdata] = _mark(tensor), f":{self._numbered('tensor')}"
        return self._names[tensor._cdata][1]

    def name_behind(self, tensor: Tensor) -> str | None:
        """A weight's name, also for the detached alias of one that `torch.func.grad` is given."""
        if (inner := unwrapped(tensor)) is tensor or not is_plain(inner):
            return self.name_of(tensor)
        where = storage_of(inner), inner.storage_offset(), inner.shape
        plain = ((name, weight) for name, weight in self.weights() if is_plain(weight))
        alike = (n for n, w in plain if (storage_of(w), w.storage_offset(), w.shape) == where)
        return None if inner.requires_grad else next(alike, None)

    def members(self, tensor: Tensor) -> dict[str, Member]:
        """By name, the weights inside a tensor of the first FSDP. Any other has none."""
        return {self.name_of_member(own): own for own in self.flats.members.get(tensor, ())}

    def name_of_member(self, member: Member) -> str:
        if member.module not in self._prefixes:
            self._scan()
        return self._prefixes[member.module] + member.short

    def named(self, tensors: Iterable[Tensor]) -> Iterator[tuple[str, Tensor]]:
        """Each weight's name with its tensor, which for a flat parameter is that of several."""
        for tensor in tensors:
            names = self.members(tensor) or filter(None, [self.name_of(tensor)])
            yield from ((name, tensor) for name in names)

    def path_of(self, module: nn.Module) -> str:
        return self._paths.get(id(module)) or type(module).__name__

    def roots(self) -> dict[str, nn.Module]:
        """The outermost models by label. Trained ones come first, so theirs have no number."""
        modules = [m for m in list(self.modules) if "_modules" in vars(m)]
        children = {id(child) for module in modules for child in module._modules.values()}
        found = [m for m in modules if id(m) not in children and any(True for _ in _own(m))]
        found.sort(key=lambda root: not any(t._cdata in self._loose for _, _, _, t in _own(root)))
        for inner in map(_unwrapped, found):
            if inner not in self._labels:
                kind = type(inner).__name__
                self._labels[inner] = self._numbered(kind[4:] if kind.startswith("FSDP") else kind)
        return {self._labels[inner]: inner for inner in map(_unwrapped, found)}

    def _numbered(self, kind: str) -> str:
        self._label_counts[kind] += 1
        return kind if self._label_counts[kind] == 1 else f"{kind}#{self._label_counts[kind]}"

    def _scan(self) -> None:
        for label, root in self.roots().items():
            for path, module in root.named_modules():
                self._paths[id(module)] = own = _plain(path)
                self._prefixes[id(module)] = f"{label}:{own}{'.' * bool(own)}"
            for module, short, path, tensor in _own(root):
                places = self.modules.setdefault(module, {})
                if tensor._cdata in self._names:
                    places.setdefault(short, self._names[tensor._cdata][1])
                    continue
                if short not in places:
                    places[short] = f"{label}:{path}"
                    while places[short] in self._taken:
                        places[short] += "'"
                    self._taken.add(places[short])
                self._names[tensor._cdata] = _mark(tensor), places[short]

    def weights(self) -> Iterator[tuple[str, Tensor]]:
        for root in self.roots().values():
            for _, _, _, tensor in _own(root):
                yield self.name_of(tensor) or "", tensor

    def buffers(self) -> Iterator[tuple[str, Tensor]]:
        """The buffers that a checkpoint should hold."""
        for label, root in self.roots().items():
            for path, module in root.named_modules():
                for short, tensor in module._buffers.items():
                    if tensor is not None and short not in module._non_persistent_buffers_set:
                        yield f"{label}:{_plain(f'{path}.{short}')}", tensor

    def part_between_steps(self, weight: Any) -> tuple[Tensor, Part]:
        """The tensor that holds this rank's part of a model's weight, and which part that is."""
        for view in self.views:
            if share := view.held(weight):
                return share.holder, part_in(share)
        return weight, part_of(weight)

    def parts_between_steps(self) -> Iterator[tuple[str, Tensor, Part]]:
        """The same for every weight and buffer that holds data, by name."""
        shards = {self.name_of_member(m): (own, m.part) for m, own in self.flats.shards()}
        yield from ((name, *held) for name, held in shards.items())
        for name, tensor in {**dict(self.weights()), **dict(self.buffers())}.items():
            with contextlib.suppress(Unsupported):
                if name not in shards and tensor not in self.flats.members:
                    yield (name, *self.part_between_steps(tensor))

    def ranks_of(self, weight: Any) -> tuple[int, ...]:
        """The ranks that are known to average the weight's gradient."""
        noted, layout = self._groups.get(weight._cdata, (None, ()))[1], layout_of(weight)
        return noted or (ranks_in(layout) if layout else ())


def is_shared(weight: Tensor) -> bool:
    """Whether other processes can write the weight, as in Hogwild training."""
    return weight.is_cpu and is_plain(weight) and weight.is_shared()


def weights_of(optimizer: Optimizer) -> list[Tensor]:
    return [weight for group in optimizer.param_groups for weight in group["params"]]


def part_in(share: Share) -> Part:
    return Part(math.prod(share.shape), share.start, share.count, share.offset)


def _mark(tensor: Tensor) -> Any:
    """A weak reference that keeps the tensor's address from being used again."""
    return torch._C._WeakTensorRef(tensor)  # type: ignore[attr-defined]


def _own(root: nn.Module) -> Iterator[tuple[nn.Module, str, str, Tensor]]:
    for path, module in root.named_modules():
        for short, tensor in module._parameters.items():
            if tensor is not None:
                yield module, short, _plain(f"{path}.{short}"), tensor


def _plain(path: str) -> str:
    return ".".join(word for word in path.split(".") if word and word not in _WRAPPED)


def _unwrapped(module: Any) -> Any:
    inner = [child for name, child in module._modules.items() if name in _WRAPPED]
    is_wrapper = len(inner) == 1 == len(module._modules) and not module._parameters
    return _unwrapped(inner[0]) if is_wrapper and inner[0] is not None else module
