"""Tensor files in the safetensors format.

A vendor's environment has only torch and numpy, so the library cannot be assumed.
"""

from __future__ import annotations

import functools
import json
import mmap
import struct
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Container, Iterator, Mapping, Tuple

import numpy
import torch
from torch import Tensor

_CODES = {
    torch.float64: "F64",
    torch.float32: "F32",
    torch.float16: "F16",
    torch.bfloat16: "BF16",
    torch.complex128: "C128",
    torch.complex64: "C64",
    torch.int64: "I64",
    torch.int32: "I32",
    torch.int16: "I16",
    torch.int8: "I8",
    torch.uint8: "U8",
    torch.bool: "BOOL",
}
_NEWER = {
    **{"uint16": "U16", "uint32": "U32", "uint64": "U64", "complex32": "C32"},
    **{"float8_e4m3fn": "F8_E4M3", "float8_e5m2": "F8_E5M2", "float8_e8m0fnu": "F8_E8M0"},
    **{"float8_e4m3fnuz": "F8_E4M3FNUZ", "float8_e5m2fnuz": "F8_E5M2FNUZ"},
}
_CODES.update((getattr(torch, name), code) for name, code in _NEWER.items() if hasattr(torch, name))
_DTYPES = {code: dtype for dtype, code in _CODES.items()}
_SIZES = {dtype: torch.empty(0, dtype=torch.uint8).view(dtype).element_size() for dtype in _CODES}
_LENGTH = struct.Struct("<Q")
_SMALL_BYTES, _BLOCK_BYTES = 1 << 20, 1 << 16
_METADATA = "__metadata__"


def array_of(tensor: Tensor) -> Any:
    """The tensor as an array. Unlike `Tensor.numpy`, this lets sharding resize its memory later."""
    return numpy.from_dlpack(tensor.detach())


def bytes_of(tensor: Tensor) -> Any:
    """The tensor's bytes, as an array on the CPU."""
    flat = tensor.detach().resolve_conj().reshape(-1)
    if type(flat) is not Tensor or not flat.is_cpu or flat.stride() != (1,):
        flat = torch.empty(flat.shape, dtype=flat.dtype, device="cpu").copy_(flat)
    return array_of(flat.view(torch.uint8))


def write_tensors(
    path: Path, tensors: Mapping[str, Tensor], elsewhere: Mapping[str, str] | None = None
) -> None:
    """Write a tensor file. `elsewhere` maps more tensors to the files beside it that hold them."""
    header: dict[str, object] = {_METADATA: elsewhere} if elsewhere else {}
    offset = 0
    for name, tensor in tensors.items():
        end = offset + tensor.numel() * tensor.element_size()
        header[name] = {
            "dtype": _CODES[tensor.dtype],
            "shape": list(tensor.shape),
            "data_offsets": [offset, end],
        }
        offset = end
    encoded = json.dumps(header).encode()
    encoded += b" " * (-len(encoded) % 8)  # so that the tensors can be used where they lie
    with path.open("wb") as file:
        file.write(_LENGTH.pack(len(encoded)) + encoded)
        for tensor in tensors.values():
            file.write(bytes_of(tensor).data)


@dataclass(frozen=True, eq=False)
class _Contents:
    path: Path
    start: int
    data: bytes | memoryview | None
    """All that follows the header, if the file is small or mapped."""

    def mapped(self) -> _Contents:
        if self.data is not None:
            return self
        with self.path.open("rb") as file:
            whole = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY)
        return _Contents(self.path, self.start, memoryview(whole)[self.start :])

    def read(self, begin: int, end: int, alignment: int) -> Any:
        if isinstance(self.data, memoryview) and (self.start + begin) % alignment == 0:
            return self.data[begin:end]
        if self.data is not None:
            return bytearray(self.data[begin:end])
        data = torch.empty(end - begin, dtype=torch.uint8).numpy().data  # not zeroed first
        with self.path.open("rb") as file:
            file.seek(self.start + begin)
            file.readinto(data)
        return data


_Entries = Mapping[str, Tuple[_Contents, Any]]


def _index(path: Path) -> tuple[_Entries, Mapping[str, str]]:
    """The tensors that the file holds itself, and where its others are."""
    status = path.stat()
    return _read_index(path, status.st_size, status.st_mtime_ns)


@functools.lru_cache(maxsize=64)
def _read_index(path: Path, size: int, modified: int) -> tuple[_Entries, Mapping[str, str]]:
    with path.open("rb") as file:
        (length,) = _LENGTH.unpack(file.read(_LENGTH.size))
        header = json.loads(file.read(length))
        data = file.read() if size <= _SMALL_BYTES else None
    contents, elsewhere = _Contents(path, _LENGTH.size + length, data), header.pop(_METADATA, {})
    return {name: (contents, entry) for name, entry in header.items()}, elsewhere


class TensorFile(Mapping[str, Tensor]):
    """Reads one tensor at a time, so a large model is never held whole."""

    def __init__(self, entries: _Entries) -> None:
        self._entries = entries

    @classmethod
    def open(cls, path: Path) -> TensorFile:
        own, elsewhere = _index(path)
        others = {name: _index(path.with_name(file))[0][name] for name, file in elsewhere.items()}
        return cls({**others, **own} if others else own)

    def section(self, name: str) -> TensorFile:
        """The tensors stored as `name/...`, without that prefix."""
        prefix, entries = f"{name}/", self._entries.items()
        return TensorFile({k[len(prefix) :]: v for k, v in entries if k.startswith(prefix)})

    def without(self, names: Container[str]) -> TensorFile:
        return TensorFile({k: v for k, v in self._entries.items() if k not in names})

    def mapped(self) -> TensorFile:
        """The same tensors without a copy of each. A change to one shows only in this mapping."""
        maps = {own: own.mapped() for own in {own for own, _ in self._entries.values()}}
        return TensorFile({k: (maps[own], entry) for k, (own, entry) in self._entries.items()})

    def holds(self, name: str, tensor: Tensor) -> bool:
        """Whether what is stored as `name` is this tensor, bit for bit."""
        contents, entry = self._entries[name]
        if (_DTYPES[entry["dtype"]], self.shape(name)) != (tensor.dtype, tensor.shape):
            return False
        ours = bytes_of(tensor)
        blocks = (
            ours[at : at + _BLOCK_BYTES].tobytes() for at in range(0, len(ours), _BLOCK_BYTES)
        )
        with contents.path.open("rb") as file:
            file.seek(contents.start + entry["data_offsets"][0])
            return all(file.read(len(block)) == block for block in blocks)

    def shares(self, name: str, other: TensorFile) -> bool:
        """Whether both have this tensor from one place, so that it is equal without being read."""
        if name not in self or name not in other:
            return False
        (here, entry), (there, its) = self._entries[name], other._entries[name]
        return here.path == there.path and entry == its

    def shape(self, name: str) -> torch.Size:
        """A tensor's shape, found without reading the tensor."""
        return torch.Size(self._entries[name][1]["shape"])

    def __getitem__(self, name: str) -> Tensor:
        contents, entry = self._entries[name]
        (begin, end), dtype = entry["data_offsets"], _DTYPES[entry["dtype"]]
        if not (data := contents.read(begin, end, _SIZES[dtype])):
            return torch.empty(entry["shape"], dtype=dtype)
        return torch.frombuffer(data, dtype=dtype).view(entry["shape"])

    def __contains__(self, name: object) -> bool:
        return name in self._entries

    def __iter__(self) -> Iterator[str]:
        return iter(self._entries)

    def __len__(self) -> int:
        return len(self._entries)
