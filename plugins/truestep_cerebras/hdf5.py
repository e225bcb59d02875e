"""What the SDK would unpickle or import as it loads one of its HDF5 checkpoints."""

from __future__ import annotations

import contextlib
import json
from pathlib import Path
from typing import Any, Iterator

import h5py

_FIRST_PLAIN_FORMAT = 0.5
"""Before it, a checkpoint's structure was itself written with dill."""
# With these keys the SDK opens another file, or torch imports a module.
_ACTIVE_KEYS = {"deferred_object_cls", "default_factory_module", "__enum__"}


def pickles_in(file: Path) -> Iterator[bytes]:
    if not h5py.is_hdf5(file):
        return
    with h5py.File(file, "r", locking=False) as root:
        if not root.attrs.get("__version__", 0) >= _FIRST_PLAIN_FORMAT:
            raise ValueError("it has the SDK's legacy format")
        for node in _nodes(root, set()):
            attributes = dict(node.attrs)
            _refuse_active_keys(attributes)
            if "__BYTES__" in attributes:
                yield attributes["__BYTES__"].tobytes()
            if "object_value" in attributes:
                yield bytes.fromhex(attributes["object_value"])


def _nodes(node: Any, seen: set[Any]) -> Iterator[Any]:
    if node.id in seen:
        return
    seen.add(node.id)
    yield node
    for name in node if isinstance(node, h5py.Group) else ():
        if isinstance(node.get(name, getlink=True), h5py.ExternalLink):
            raise ValueError(f"{name} is a link to another file")
        yield from _nodes(node[name], seen)


def _refuse_active_keys(value: object) -> None:
    """The SDK keeps JSON within the strings of JSON."""
    if isinstance(value, (str, bytes)):
        text, value = value, None
        with contextlib.suppress(ValueError):
            value = [json.loads(text)]
    if isinstance(value, dict):
        if active := _ACTIVE_KEYS & value.keys():
            raise ValueError(f"its {min(active)} names other code or another file")
        value = list(value.values())
    for item in value if isinstance(value, list) else ():
        _refuse_active_keys(item)
