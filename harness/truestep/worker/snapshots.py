"""Writing a run's snapshots, with each large tensor stored only when it has changed."""

from __future__ import annotations

from pathlib import Path
from typing import Mapping

from torch import Tensor, nn

from truestep.protocol.tensorfile import TensorFile, write_tensors

_WORTH_SHARING = 1 << 16


class SnapshotWriter:
    def __init__(self, model: nn.Module) -> None:
        self._frozen = {
            f"weights/{name}"
            for name, parameter in model.named_parameters(remove_duplicate=False)
            if not parameter.requires_grad
        }
        self._latest: dict[str, Path] = {}
        self.has_shared = False

    def write(
        self, path: Path, sections: Mapping[str, Mapping[str, Tensor]], has_trained: bool = True
    ) -> None:
        """If it `has_trained` since the last snapshot, only frozen weights are worth comparing."""
        tensors = {
            f"{section}/{name}": tensor
            for section, named in sections.items()
            for name, tensor in named.items()
        }
        elsewhere = {
            key: file.name
            for key, file in self._latest.items()
            if key in tensors and file != path and (key in self._frozen or not has_trained)
            if TensorFile.open(file).holds(key, tensors[key])
        }
        own = {key: tensor for key, tensor in tensors.items() if key not in elsewhere}
        write_tensors(path, own, elsewhere)
        self._latest.update({key: path for key in own if own[key].numel() >= _WORTH_SHARING})
        self.has_shared |= bool(elsewhere)
