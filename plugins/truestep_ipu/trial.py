"""A copy of the model that runs on the CPU, for what must be known before compiling."""

from __future__ import annotations

import copy
import hashlib
from typing import Any, Iterable, Iterator

import numpy as np
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from truestep import Batch
from truestep_ipu import lacking


class Trial:
    def __init__(self, model: nn.Module, example: Batch) -> None:
        self._model, self._inputs = copy.deepcopy(model), example.micro_batches()[0]

    def _loss(self, training: bool) -> Tensor:
        if not training:
            self._model.eval()
        with lacking.EvenUpsampling():
            loss: Tensor = self._model(dict(self._inputs))
        return loss

    def unused_parameters(self) -> set[str]:
        """The graph has no gradient for these, and an anchor on one would fail to compile."""
        self._loss(training=True).backward()
        unused = {name for name, p in self._model.named_parameters() if p.grad is None}
        self._model.zero_grad(set_to_none=True)
        return unused

    def constants(self, training: bool) -> str:
        """A digest of the numbers that forward uses, other than weights, buffers and inputs.

        Ask about training first, since the copy stays in evaluation mode.
        """
        sources = (*self._model.parameters(), *self._model.buffers(), *self._inputs.values())
        with _Constants(sources) as seen:
            self._loss(training)
        return str(seen.digest.hexdigest())


def bytes_of(tensor: Tensor) -> bytes:
    return bytes(tensor.detach().cpu().double().numpy().tobytes())


class _Constants(TorchFunctionMode):
    def __init__(self, sources: Iterable[Tensor]) -> None:
        super().__init__()
        self.digest = hashlib.sha256()
        self._known: Any = WeakIdKeyDictionary()
        self._known.update((tensor, True) for tensor in sources)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        for value in _leaves((args, kwargs)):
            if isinstance(value, Tensor):
                if not (value in self._known or value.requires_grad):
                    self.digest.update(bytes_of(value))
            elif isinstance(value, (np.ndarray, np.generic)):
                self.digest.update(value.tobytes())
            elif isinstance(value, (int, float, complex, range, slice)):
                self.digest.update(f"{value!r},".encode())
        result = func(*args, **(kwargs or {}))
        self._known.update((value, True) for value in _leaves(result) if isinstance(value, Tensor))
        return result


def _leaves(value: Any) -> Iterator[Any]:
    if isinstance(value, (dict, list, tuple)):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _leaves(item)
    else:
        yield value
