"""The places that a watched script writes to as usual: caches, and its own temporary files."""

from __future__ import annotations

import contextlib
import hashlib
import os
import posix
import re

MADE = "made"
"""The folder of the store that marks what the command has made in these places."""
_SAVED = re.compile(r"checkpoint|ckpt", re.IGNORECASE)
_TENSORS = re.compile(r"\.(pth?|safetensors|bin|distcp|pkl|np[yz]|h5)($|\.)")
_LIBRARIES = ("huggingface", "torch", "torch_extensions")
"""Their folders in the user's cache, where a checkpoint is one that was downloaded."""
_AT_HOME = (".triton", ".nv", ".cupy", ".config/matplotlib")
_CACHE_VARIABLES = ("HF_HOME", "TORCH_HOME", "MPLCONFIGDIR")
_LIBRARY_NAME = re.compile(r"__pycache__$|\.locks$|(models|datasets)--|torchinductor_")


def is_like_a_checkpoint(name: str) -> bool:
    """Whether a real run that shares the folder could take this name for one of its own saves."""
    return bool(_SAVED.search(name) or _TENSORS.search(name) or re.search(r"\d", name))


class Places:
    def __init__(self, store: str, project: str) -> None:
        """`project` is the folder in which the command started. No cache may hold it."""
        self._made, self._project = os.path.join(store, MADE), project
        given, home = os.environ.get, os.path.expanduser("~")
        cache = given("XDG_CACHE_HOME") or os.path.join(home, ".cache")
        named = (v for k, v in os.environ.items() if "CACHE" in k or k in _CACHE_VARIABLES)
        self._caches = self._roots(cache, *named)
        self._libraries = self._roots(
            *(os.path.join(cache, name) for name in _LIBRARIES),
            *(os.path.join(home, name) for name in _AT_HOME),
            os.path.join(given("TORCH_HOME", ""), "hub"),
            given("TORCH_EXTENSIONS_DIR", ""),
            os.path.join(given("RAY_TMPDIR", "/tmp"), "ray"),
        )
        named = (given(name, "") for name in ("TMPDIR", "TEMP", "TMP"))
        roots = filter(os.path.isabs, (*named, "/tmp", "/var/tmp", "/dev/shm"))
        self._temporary = {os.path.realpath(root) + os.sep for root in roots}

    def _roots(self, *folders: str) -> tuple[str, ...]:
        roots = (os.path.realpath(f).rstrip(os.sep) + os.sep for f in folders if os.path.isabs(f))
        return tuple(root for root in roots if not (self._project + os.sep).startswith(root))

    def _mark_of(self, path: str) -> str:
        return os.path.join(self._made, hashlib.sha256(os.fsencode(path)).hexdigest())

    def _note(self, path: str) -> None:
        """The command's other processes must know too that it has made this."""
        with contextlib.suppress(OSError):
            posix.close(posix.open(self._mark_of(path), os.O_CREAT | os.O_WRONLY))

    def _is_noted(self, path: str) -> bool:
        return posix.access(self._mark_of(path), os.F_OK)

    def note_temporary(self, path: str) -> None:
        """`tempfile` is about to make this."""
        folder, name = os.path.split(path)
        if (root := os.path.realpath(folder) + os.sep) in self._temporary:
            self._note(root + name)

    def note_new(self, path: str) -> None:
        """The command is about to make this, in a place that is open."""
        if path.startswith(self._caches) and not path.startswith(self._libraries):
            self._note(path)

    def is_temporary(self, path: str) -> bool:
        """Whether `tempfile` made a path. People keep real runs in /tmp too."""
        roots = (root for root in self._temporary if path.startswith(root))
        return any(self._is_noted(r + path[len(r) :].partition(os.sep)[0]) for r in roots)

    def is_open(self, path: str, exists: bool) -> bool:
        """Whether a write to this resolved path goes through."""
        if (path + os.sep).startswith(self._libraries) or self.is_temporary(path):
            return True
        shared = os.path.commonpath([path, self._project])
        names = path[len(shared) :].split(os.sep)
        if any(map(_LIBRARY_NAME.match, names)):
            return True
        roots = [root for root in self._caches if (path + os.sep).startswith(root)]
        inner = path[len(max(roots, key=len, default=shared)) :]
        # Some projects keep their runs in the user's cache.
        if not (roots or ".cache" in names) or _SAVED.search(inner):
            return False
        is_tensors = bool(_TENSORS.search(inner))
        if ".cache" in names or any("cache" in root.split(os.sep)[-2].lower() for root in roots):
            return not (exists and is_tensors) or self._is_noted(path)
        # A variable may name all of a scratch disk as its cache.
        return not is_tensors and (not exists or self._is_noted(path))
