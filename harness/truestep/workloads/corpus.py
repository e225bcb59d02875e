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
_FORMAT = "token ids as unsigned 16-bit little-endian numbers, as numpy's tofile writes uint16"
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
    def read(cls, folder: Path) -> Corpus:
        if not os.path.isdir(folder):
            raise SetupError(
                f"the corpus {folder} is not a folder; give the one that holds train.bin and "
                "val.bin, or leave the option out to use the built-in text"
            )
        return cls(_read_ids(folder / "train.bin"), _read_ids(folder / "val.bin"))

    def write(self, folder: Path) -> None:
        """Make a folder from which `read` gives this corpus again."""
        folder.mkdir(parents=True, exist_ok=True)
        (folder / "train.bin").write_bytes(_packed(self.train))
        (folder / "val.bin").write_bytes(_packed(self.validation))

    @property
    def vocabulary(self) -> list[int]:
        return sorted({*self.train, *self.validation})

    @property
    def digest(self) -> str:
        parts = (_packed(self.train), _packed(self.validation))
        return hashlib.sha256(b"%d " % len(self.train) + b"".join(parts)).hexdigest()[:16]


def _packed(ids: tuple[int, ...]) -> bytes:
    return struct.pack(f"<{len(ids)}H", *ids)


def _passages(tokens: int) -> list[tuple[int, int]]:
    length = min(tokens, PASSAGE)
    count = min(tokens // length, _MOST_PASSAGES)
    starts = (number * (tokens - length) // max(1, count - 1) for number in range(count))
    # Even, so that the zero halves of wider numbers keep their places and can be recognised.
    return [(start // 2 * 2, start // 2 * 2 + length) for start in starts]


def _read_ids(path: Path) -> tuple[int, ...]:
    try:
        with path.open("rb") as file:
            size = os.fstat(file.fileno()).st_size
            _check(path, size, file.read(32))
            # Mapped, so that only the passages of a file of many gigabytes are ever read.
            with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as mapped:
                data = b"".join(mapped[2 * start : 2 * end] for start, end in _passages(size // 2))
    except OSError as error:
        raise SetupError(
            f"{path} cannot be read ({error.strerror}); a corpus is a folder with train.bin and "
            f"val.bin, which hold {_FORMAT}"
        ) from None
    ids = struct.unpack(f"<{len(data) // 2}H", data)
    if len(set(ids)) == 1:
        raise SetupError(f"every id in {path} is {ids[0]}; fill it with the ids of a text")
    if not any(ids[1::2]) and size % 4 == 0:
        raise SetupError(f"every second id in {path} is 0, as in wider numbers; write {_FORMAT}")
    return ids


def _check(path: Path, size: int, head: bytes) -> None:
    for magic, kind in _NOT_IDS.items():
        if head.startswith(magic):
            raise SetupError(f"{path} is {kind}; write bare {_FORMAT}")
    if size == 0:
        raise SetupError(f"{path} is empty; write {_FORMAT}")
    if size % 2:
        raise SetupError(f"{path} has {size} bytes, an odd number; write {_FORMAT}")
    if size // 2 <= ROW:
        raise SetupError(f"{path} has {size // 2} ids; one row takes {ROW + 1}, so give more text")
