"""The places that a watched script writes to as usual: caches, and its own temporary files."""

from __future__ import annotations

import os
import posix
import re

TEMPORARY = "temporary"
"""The folder of the store that names what `tempfile` has made."""
_SAVED = re.compile(r"checkpoint|ckpt", re.IGNORECASE)
_TENSORS = re.compile(r"\.(pth?|safetensors|bin|distcp|pkl|np[yz]|h5)($|\.)")
_LIBRARIES = ("huggingface", "torch", "torch_extensions")
"""Their folders in the user's cache, where a checkpoint is one that was downloaded."""
_AT_HOME = (".triton", ".nv", ".cupy", ".config/matplotlib")
_HUB_PARTS = ("hub", "datasets", "modules", "xet", "assets", "metrics", "evaluate")
_LIBRARY_VARIABLES = ("TORCH_EXTENSIONS_DIR", "MPLCONFIGDIR")
_LIBRARY_NAME = re.compile(r"__pycache__$|\.locks$|(models|datasets)--|torchinductor_")


def is_like_a_checkpoint(name: str) -> bool:
    """Whether a real run that shares the folder could take this name for one of its own saves."""
    return bool(_SAVED.search(name) or _TENSORS.search(name) or re.search(r"\d", name))


class Places:
    def __init__(self, store: str, project: str) -> None:
        """`project` is the folder in which the command started. No cache may hold it."""
        self._made, self._project = os.path.join(store, TEMPORARY), project
        given, home = os.environ.get, os.path.expanduser("~")
        cache = given("XDG_CACHE_HOME") or os.path.join(home, ".cache")
        self._caches = self._roots(cache, *(v for k, v in os.environ.items() if "CACHE" in k))
        self._libraries = self._roots(
            *(os.path.join(cache, name) for name in _LIBRARIES),
            *(os.path.join(home, name) for name in _AT_HOME),
            *(os.path.join(given("HF_HOME", ""), name) for name in _HUB_PARTS),
            os.path.join(given("TORCH_HOME", ""), "hub"),
            *(given(name, "") for name in _LIBRARY_VARIABLES),
            os.path.join(given("RAY_TMPDIR", "/tmp"), "ray"),
        )
        self._caches += self._roots(given("HF_HOME", ""), given("TORCH_HOME", ""))
        named = (given(name, "") for name in ("TMPDIR", "TEMP", "TMP"))
        roots = filter(os.path.isabs, (*named, "/tmp", "/var/tmp", "/dev/shm"))
        self._temporary = {os.path.realpath(root) + os.sep for root in roots}

    def _roots(self, *folders: str) -> tuple[str, ...]:
        roots = (os.path.realpath(f).rstrip(os.sep) + os.sep for f in folders if os.path.isabs(f))
        return tuple(root for root in roots if not (self._project + os.sep).startswith(root))

    def note_temporary(self, path: str) -> None:
        """`tempfile` is about to make this. The command's other processes must know that too."""
        folder, name = os.path.split(path)
        if os.path.realpath(folder) + os.sep in self._temporary:
            posix.close(posix.open(os.path.join(self._made, name), os.O_CREAT | os.O_WRONLY))

    def is_temporary(self, path: str) -> bool:
        """Not all of /tmp, where people keep real runs too."""
        tops = (path[len(r) :].partition(os.sep)[0] for r in self._temporary if path.startswith(r))
        return any(top and posix.access(os.path.join(self._made, top), os.F_OK) for top in tops)

    def is_open(self, path: str, exists: bool) -> bool:
        """Whether a write to this resolved path goes through."""
        if (path + os.sep).startswith(self._libraries) or self.is_temporary(path):
            return True
        shared = os.path.commonpath([path, self._project])
        names = path[len(shared) :].split(os.sep)
        if any(map(_LIBRARY_NAME.match, names)):
            return True
        root = next((root for root in self._caches if (path + os.sep).startswith(root)), None)
        if root is None and ".cache" not in names:
            return False
        # Some projects keep their runs in the user's cache.
        inner = path[len(root or shared) :]
        return not (_SAVED.search(inner) or (exists and _TENSORS.search(inner)))
