"""Tensor files in the safetensors format.

A vendor's environment has only torch and numpy, so the library cannot be assumed.
"""

from __future__ import annotations

import json
import struct
from pathlib import Path
from typing import Any, Iterator, Mapping

import torch
from torch import Tensor

_CODES = {
    torch.float64: "F64",
    torch.float32: "F32",
    torch.float16: "F16",
    torch.bfloat16: "BF16",
    torch.int64: "I64",
    torch.int32: "I32",
    torch.int16: "I16",
    torch.int8: "I8",
    torch.uint8: "U8",
    torch.bool: "BOOL",
}
_DTYPES = {code: dtype for dtype, code in _CODES.items()}
_LENGTH = struct.Struct("<Q")


def write_tensors(path: Path, tensors: Mapping[str, Tensor]) -> None:
    header, offset = {}, 0
    for name, tensor in tensors.items():
        end = offset + tensor.numel() * tensor.element_size()
        header[name] = {
            "dtype": _CODES[tensor.dtype],
            "shape": list(tensor.shape),
            "data_offsets": [offset, end],
        }
        offset = end
    encoded = json.dumps(header).encode()
    with path.open("wb") as file:
        file.write(_LENGTH.pack(len(encoded)) + encoded)
        for tensor in tensors.values():
            flat = torch.empty(tensor.numel(), dtype=tensor.dtype, device="cpu")
            flat.copy_(tensor.detach().reshape(-1))
            file.write(flat.view(torch.uint8).numpy().data)


class TensorFile(Mapping[str, Tensor]):
    """Reads one tensor at a time, so a large model is never held whole."""

    def __init__(self, path: Path, header: Mapping[str, Any], start: int) -> None:
        self._path, self._header, self._start = path, header, start

    @classmethod
    def open(cls, path: Path) -> TensorFile:
        with path.open("rb") as file:
            (length,) = _LENGTH.unpack(file.read(_LENGTH.size))
            return cls(path, json.loads(file.read(length)), _LENGTH.size + length)

    def section(self, name: str) -> TensorFile:
        """The tensors stored as `name/...`, without that prefix."""
        prefix = f"{name}/"
        header = {k[len(prefix) :]: v for k, v in self._header.items() if k.startswith(prefix)}
        return TensorFile(self._path, header, self._start)

    def __getitem__(self, name: str) -> Tensor:
        entry = self._header[name]
        begin, end = entry["data_offsets"]
        dtype = _DTYPES[entry["dtype"]]
        if begin == end:
            return torch.empty(entry["shape"], dtype=dtype)
        data = bytearray(end - begin)
        with self._path.open("rb") as file:
            file.seek(self._start + begin)
            file.readinto(data)
        return torch.frombuffer(data, dtype=dtype).reshape(entry["shape"])

    def __contains__(self, name: object) -> bool:
        return name in self._header

    def __iter__(self) -> Iterator[str]:
        return iter(self._header)

    def __len__(self) -> int:
        return len(self._header)
