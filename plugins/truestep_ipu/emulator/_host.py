"""Makes a training model's host tensors fetch the device's values when they are read."""

from __future__ import annotations

import copy
import weakref
from typing import Any, Callable

import torch

from ._batching import tensors_in
from ._capture import named_weights

_links: weakref.WeakKeyDictionary[torch.nn.Module, HostLink] = weakref.WeakKeyDictionary()


class _Watched(torch.Tensor):
    """A host tensor that may be behind the device. What is computed from it is a plain tensor."""

    @classmethod
    def __torch_function__(
        cls, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        for link in [link for link in _links.values() if link.stale]:
            if any(id(tensor) in link.watched for tensor in tensors_in((args, kwargs))):
                link.refresh()
        with torch._C.DisableTorchFunctionSubclass():
            return func(*args, **(kwargs or {}))

    def _plain(self) -> torch.Tensor:
        if isinstance(self, torch.nn.Parameter):
            return torch.nn.Parameter(self.detach(), self.requires_grad)
        return self.detach()

    def __deepcopy__(self, memo: dict[int, Any]) -> torch.Tensor:
        return copy.deepcopy(self._plain(), memo)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._plain().__reduce_ex__(protocol)


class _WatchedParameter(_Watched, torch.nn.Parameter):
    pass


class HostLink:
    """Ties a module to the training executor that wraps it, without keeping either alive."""

    def __init__(self, download: Callable[[], None]) -> None:
        self._download = weakref.WeakMethod(download)
        self.watched: dict[int, torch.Tensor] = {}
        self.stale = False
        # Counts read-backs, which is how an inference wrapper notices training.
        self.version = 0

    def refresh(self) -> None:
        """Read the weights back if the device has newer ones."""
        download = self._download()
        if self.stale and download is not None:
            download()

    def watch(self, module: torch.nn.Module) -> None:
        """Mark the module as wrapped, and watch the tensors it has now."""
        _links[module] = self
        for tensor in named_weights(module).values():
            if type(tensor) in (torch.nn.Parameter, torch.Tensor):
                is_parameter = isinstance(tensor, torch.nn.Parameter)
                tensor.__class__ = _WatchedParameter if is_parameter else _Watched
            self.watched[id(tensor)] = tensor

    def release(self, module: torch.nn.Module) -> None:
        """Leave the module and its tensors as they were before wrapping."""
        del _links[module]
        for key, tensor in self.watched.items():
            shared = any(key in link.watched for link in _links.values())
            if isinstance(tensor, _Watched) and not shared:
                is_parameter = isinstance(tensor, torch.nn.Parameter)
                plain: Any = torch.nn.Parameter if is_parameter else torch.Tensor
                tensor.__class__ = plain
        self.watched.clear()


def link_of(module: torch.nn.Module) -> HostLink | None:
    """Return the link to the training executor that wraps this very module, if one does."""
    return _links.get(module)
