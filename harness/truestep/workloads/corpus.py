"""Text to train on: a user's `train.bin` and `val.bin`, or the book that ships with truestep.

pytest and the workers both use this, so it needs neither torch nor numpy.
"""

from __future__ import annotations

import hashlib
import mmap
import os
import struct
from dataclasses import dataclass
from pathlib import Path

from truestep.errors import SetupError

ROW = 16
"""Tokens that the model sees at once. A row needs one more, as its last label."""
PASSAGE = 256
"""Tokens that are known to follow each other. No row crosses from one passage to the next."""
_MOST_PASSAGES = 1024
_BOOK = Path(__file__).parent / "alice.txt"
ID_TYPES = {"uint16": "H", "uint32": "I", "int32": "i", "uint64": "Q", "int64": "q"}
"""numpy's names, with `struct`'s letters."""
MOST_ID = 2**22 - 1
_SAMPLE_BYTES = 1 << 16
_FORMAT = "token ids as little-endian numbers with no header, as numpy's tofile writes them"
_NAME_IT = "name the file's type with --target-option corpus_dtype="
# Such files are often of even size, and would be read as ids without any error.
_NOT_IDS = {
    b"\x93NUMPY": "a .npy file",
    b"PK\x03\x04": "a zip archive, such as torch.save writes",
    b"version https://git-lfs": "a Git LFS pointer",
    b"MMIDIDX": "the index of a Megatron data set",
}


@dataclass(frozen=True)
class Corpus:
    """As much of a text as a run can use: whole passages, taken evenly from first to last."""

    train: tuple[int, ...]
    validation: tuple[int, ...]

    @classmethod
    def default(cls) -> Corpus:
        """One byte to a token, and the last tenth for validation."""
        _credit, _, story = _BOOK.read_text(encoding="ascii").partition("\n\n")
        text = " ".join(story.split()).encode()
        cut = len(text) * 9 // 10
        train, validation = (
            tuple(token for start, end in _passages(len(part)) for token in part[start:end])
            for part in (text[:cut], text[cut:])
        )
        return cls(train, validation)

    @classmethod
    def read(cls, folder: Path, dtype: str = "uint16") -> Corpus:
        if not os.path.isdir(folder):
            raise SetupError(
                f"the corpus {folder} is not a folder; give the one that holds train.bin and "
                "val.bin, or leave the option out to use the built-in text"
            )
        return cls(_read_ids(folder / "train.bin", dtype), _read_ids(folder / "val.bin", dtype))

    def write(self, folder: Path) -> None:
        """Make a folder from which `read` gives this corpus again, if told its `dtype`."""
        folder.mkdir(parents=True, exist_ok=True)
        (folder / "train.bin").write_bytes(_packed(self.train, self.dtype))
        (folder / "val.bin").write_bytes(_packed(self.validation, self.dtype))

    @property
    def dtype(self) -> str:
        """The narrowest type that holds its ids."""
        return "uint16" if max(*self.train, *self.validation) < 2**16 else "uint32"

    @property
    def vocabulary(self) -> list[int]:
        return sorted({*self.train, *self.validation})

    @property
    def digest(self) -> str:
        parts = (_packed(self.train, self.dtype), _packed(self.validation, self.dtype))
        return hashlib.sha256(b"%d " % len(self.train) + b"".join(parts)).hexdigest()[:16]


def _packed(ids: tuple[int, ...], dtype: str) -> bytes:
    return struct.pack(f"<{len(ids)}{ID_TYPES[dtype]}", *ids)


def _width(dtype: str) -> int:
    return struct.calcsize(f"<{ID_TYPES[dtype]}")


def _unpacked(data: bytes, dtype: str) -> tuple[int, ...]:
    return struct.unpack_from(f"<{len(data) // _width(dtype)}{ID_TYPES[dtype]}", data)


def _passages(tokens: int) -> list[tuple[int, int]]:
    length = min(tokens, PASSAGE)
    count = min(tokens // length, _MOST_PASSAGES)
    starts = (number * (tokens - length) // max(1, count - 1) for number in range(count))
    # Even starts are part of a corpus's digest.
    return [(start // 2 * 2, start // 2 * 2 + length) for start in starts]


def _read_ids(path: Path, dtype: str) -> tuple[int, ...]:
    width = _width(dtype)
    try:
        with path.open("rb") as file:
            size = os.fstat(file.fileno()).st_size
            _check(path, size, file.read(32), dtype)
            # Mapped, so that only the passages of a file of many gigabytes are ever read.
            with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as mapped:
                data = b"".join(mapped[width * a : width * b] for a, b in _passages(size // width))
                places = {0, size // 16 * 8, max(0, size - _SAMPLE_BYTES) // 8 * 8}
                sample = b"".join(
                    mapped[at : min(at + _SAMPLE_BYTES, size // 8 * 8)] for at in places
                )
    except OSError as error:
        raise SetupError(
            f"{path} cannot be read ({error.strerror}); a corpus is a folder with train.bin and "
            f"val.bin, which hold {_FORMAT}"
        ) from None
    ids = _unpacked(data, dtype)
    if len(set(ids)) == 1:
        raise SetupError(f"every id in {path} is {ids[0]}; fill it with the ids of a text")
    seen = _apparent_type(sample, size)
    if seen and _width(seen) != width:
        kind = "wider" if _width(seen) > width else "narrower"
        raise SetupError(
            f"{path} is read as {dtype}, but its bytes fall as in {kind} numbers; {_NAME_IT}{seen}"
        )
    if stray := next((token for token in ids if not 0 <= token <= MOST_ID), None):
        raise SetupError(
            f"{path} is read as {dtype}, and then has the id {stray}; "
            f"ids go from 0 to {MOST_ID:,}, so {_NAME_IT}TYPE, or write {_FORMAT}"
        )
    return ids


def _apparent_type(sample: bytes, size: int) -> str | None:
    """The type that the bytes show, if they show one.

    In a text of 16-bit ids, those at even and at odd places are alike. In wider ids the upper
    halves are few and small, since no vocabulary goes far beyond 16 bits.
    """
    halves = _unpacked(sample, "uint16")
    lower, upper = halves[::2], halves[1::2]
    top, kinds = max(upper), len(set(upper))
    if top > MOST_ID >> 16:
        return None
    if kinds > 1 and set(lower) == set(upper):
        return "uint16"
    if size % 8 == 0 and any(halves) and not any(halves[2::4] + halves[3::4]):
        return "int64"
    is_lopsided = len(set(lower)) > kinds and sum(half > top for half in lower) > len(lower) / 4
    return "uint32" if size % 4 == 0 and any(halves) and (is_lopsided or not top) else None


def _check(path: Path, size: int, head: bytes, dtype: str) -> None:
    for magic, kind in _NOT_IDS.items():
        if head.startswith(magic):
            raise SetupError(f"{path} is {kind}; write bare {_FORMAT}")
    if size == 0:
        raise SetupError(f"{path} is empty; write {_FORMAT}")
    if size % 2:
        raise SetupError(f"{path} has {size} bytes, an odd number; write {_FORMAT}")
    count, rest = divmod(size, _width(dtype))
    if rest:
        raise SetupError(
            f"{path} has {size} bytes, which is no whole number of {dtype}; {_NAME_IT}TYPE"
        )
    if count <= ROW:
        raise SetupError(f"{path} has {count} ids; one row takes {ROW + 1}, so give more text")
