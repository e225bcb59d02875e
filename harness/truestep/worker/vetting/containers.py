"""Finding the pickles in a checkpoint's files: bare, in a row, in archives, or compressed."""

from __future__ import annotations

import bz2
import gzip
import io
import lzma
import pickle
import re
import tarfile
import zipfile
from pathlib import Path
from typing import IO, Any, Callable, Collection

from numpy.lib import format as npy

from truestep.worker.vetting.pickles import DryRun, Refused

_MOST_DEPTH = 8
_COMPRESSED: dict[bytes, Callable[[IO[bytes]], Any]] = {
    b"\x1f\x8b\x08": gzip.open,
    b"BZh9": bz2.open,
    b"\xfd7zXZ": lzma.open,
}
_TORCH_STORAGE = re.compile(r"[^/]+/data/\d+")


class Search:
    """A search that raises `Foreign` or `Refused` at the first pickle that is not plain data."""

    def __init__(self, allowed: Collection[str]) -> None:
        self._allowed, self._depth = allowed, 0

    def file(self, path: Path) -> None:
        with path.open("rb") as stream:
            # A shard of torch.distributed.checkpoint is many archives in a row.
            self._stream(stream, is_shard=path.suffix == ".distcp")
        if path.name.endswith(".metadata"):
            self._shards(path)

    def content(self, data: bytes) -> None:
        self._stream(io.BytesIO(data))

    def _stream(self, stream: IO[bytes], is_shard: bool = False) -> None:
        if self._depth == _MOST_DEPTH:
            raise Refused("is nested too deeply to be a checkpoint")
        self._depth += 1
        head = stream.read(512)
        stream.seek(0)
        if head.startswith(b"PK\3\4"):
            self._zip(stream, is_shard)
        elif opener := next(
            (o for magic, o in _COMPRESSED.items() if head.startswith(magic)), None
        ):
            self._stream(opener(stream))
        elif head.startswith(npy.MAGIC_PREFIX):
            self._array(stream)
        else:
            self._pickles(stream)
            if _is_tar(head):
                stream.seek(0)
                self._tar(stream)
        self._depth -= 1

    def _pickles(self, stream: IO[bytes]) -> None:
        """Vet each pickle in a stream: torch's older format has five in a row."""
        while DryRun(stream, self._allowed, self.content).is_pickle():
            pass

    def _zip(self, stream: IO[bytes], is_shard: bool) -> None:
        with zipfile.ZipFile(stream) as archive:
            members, names = archive.infolist(), archive.namelist()
            if min(member.header_offset for member in members) and not is_shard:
                raise Refused("has a second archive before its own")
            if any(name.endswith("/constants.pkl") for name in names):
                raise Refused("is a TorchScript program")
            is_torchs = any(name.endswith("/data.pkl") for name in names)
            for member in members:
                if not (is_torchs and _TORCH_STORAGE.fullmatch(member.filename)):
                    del member.CRC  # torch may write none, and checks none
                    self.content(archive.read(member))

    def _tar(self, stream: IO[bytes]) -> None:
        with tarfile.open(fileobj=stream) as archive:
            if "storages" in archive.getnames():
                raise Refused("has torch's tar format, whose pickles cannot be told from its data")
            for member in archive:
                if content := archive.extractfile(member):
                    self._stream(content)

    def _array(self, stream: IO[bytes]) -> None:
        is_first = npy.read_magic(stream) == (1, 0)
        header = npy.read_array_header_1_0 if is_first else npy.read_array_header_2_0
        if header(stream)[2].hasobject:
            self._pickles(stream)

    def _shards(self, index: Path) -> None:
        """Vet each item where torch.distributed.checkpoint's index, itself vetted, says it is."""
        with index.open("rb") as stream:
            if not DryRun(stream, self._allowed, self.content).is_pickle():
                return
        metadata = pickle.loads(index.read_bytes())
        for place in (getattr(metadata, "storage_data", None) or {}).values():
            shard = index.parent / place.relative_path
            if index.parent.resolve() not in shard.resolve().parents:
                raise Refused("points to a file outside its folder")
            if getattr(place, "transform_descriptors", None):
                raise Refused("has items that are encoded, and so cannot be looked into")
            with shard.open("rb") as stream:
                stream.seek(place.offset)
                self.content(stream.read(place.length))


def _is_tar(head: bytes) -> bool:
    try:
        tarfile.TarInfo.frombuf(head, "utf-8", "surrogateescape")
    except tarfile.HeaderError:
        return False
    return True
