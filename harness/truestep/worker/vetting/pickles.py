"""A dry run of a pickle, in which every class and function that it names is a harmless stand-in.

The unpickler is Python's own, so no spelling of a name can mean one thing here and another there.
"""

from __future__ import annotations

import importlib.util
import pickle
import re
from typing import IO, Any, Callable, Collection

_DCP = "torch.distributed.checkpoint"
_PLAIN_DATA = re.compile(
    r"(builtins|__builtin__)\."
    r"(set|frozenset|list|tuple|dict|slice|x?range|complex|float|int|long|bool|bytes|bytearray)"
    r"|(builtins|__builtin__)\.(str|unicode|object)|copy_?reg\._reconstructor"
    r"|collections\.(OrderedDict|defaultdict|Counter|deque)|argparse\.Namespace"
    r"|pathlib(\._local)?\.(Pure)?PosixPath"
    r"|numpy\.(ndarray|dtype|_?core\.(multiarray\.(_reconstruct|scalar)|numeric\._frombuffer))"
    r"|torch\.(Size|device|Tensor|[A-Za-z0-9]+Storage|storage\.(Untyped|Typed)Storage"
    r"|(b?float|q?u?int|complex)\d\w*|bool|per_(tensor|channel)_affine|nn\.parameter\.Parameter"
    r"|serialization\._get_layout|torch_version\.TorchVersion"
    r"|_utils\._rebuild_(tensor(_v[23])?|parameter(_with_state)?|sparse_tensor|qtensor"
    r"|meta_tensor_no_storage|device_tensor_from_(numpy|cpu_tensor))"
    r"|_tensor\._rebuild_from_type_v2)"
    rf"|{_DCP}\.(filesystem\._StorageInfo|metadata\.(Metadata|MetadataIndex|StorageMeta"
    r"|TensorProperties|(Tensor|Bytes|Chunk)StorageMetadata|_MEM_FORMAT_ENCODING))"
    r"|torch\.distributed\._shard\.sharded_tensor\.metadata\.(TensorProperties|MEM_FORMAT_ENCODING)"
)
"""The classes and functions that any plugin's checkpoints may name."""


class Refused(Exception):
    """A file is refused. The message goes on from the file's name."""


class Foreign(Exception):
    """A pickle names classes or functions that it may not. The message lists them."""


class DryRun(pickle.Unpickler):
    def __init__(
        self, stream: IO[bytes], allowed: Collection[str], nested: Callable[[bytes], None]
    ) -> None:
        super().__init__(stream, encoding="latin1")
        self._allowed, self._nested = allowed, nested
        self._foreign: list[str] = []
        self._has_stand_ins = self._has_acted = False
        # These are harmless with some arguments only, so each call of them is looked at.
        self._guarded: dict[str, Callable[..., object]] = {
            "_codecs.encode": self._encode,
            "torch.storage._load_from_bytes": self._load_from_bytes,
            "builtins.getattr": self._member,
            "__builtin__.getattr": self._member,
        }

    def is_pickle(self) -> bool:
        """Read one pickle. Raise if it would run foreign code, even before its syntax fails."""
        try:
            self._look_at(self.load())
        except (Foreign, Refused):
            raise
        except Exception as error:
            if self._foreign and (self._has_acted or any(map(_is_installed, self._foreign))):
                raise Foreign(", ".join(self._foreign)) from None
            # Where only a stand-in has failed, the real thing would go on. But a text that starts
            # with "c" names a class too, and then has the wrong syntax.
            is_syntax = isinstance(error, (pickle.UnpicklingError, EOFError, ValueError))
            if self._has_acted or (self._has_stand_ins and not is_syntax):
                raise Refused(f"is a pickle that cannot be followed ({error!r})") from None
            return False
        if self._foreign:
            raise Foreign(", ".join(self._foreign))
        return True

    def find_class(self, module: str, name: str) -> Any:
        full = f"{module}.{name}"
        self._has_stand_ins = True
        if full in self._guarded:
            return self._guarded[full]
        if not (full in self._allowed or _PLAIN_DATA.fullmatch(full) or full in self._foreign):
            self._foreign.append(full[:100])
        return self._stand_in()

    def persistent_load(self, pid: object) -> Any:
        self._has_stand_ins = True
        self._look_at(pid)
        return object.__new__(self._stand_in())

    def _stand_in(self) -> type:
        def take(_: object, *arguments: object, **keywords: object) -> None:
            self._has_acted = True
            self._look_at((arguments, keywords))

        def new(kind: type, *arguments: object, **keywords: object) -> object:
            take(kind, *arguments, **keywords)
            return object.__new__(kind)

        methods = ("__init__", "__setstate__", "__setitem__", "append", "extend", "add")
        members: dict[str, object] = dict.fromkeys(methods, take)
        return type("StandIn", (), {**members, "__new__": new})

    def _look_at(self, value: object) -> None:
        """Vet the bytes and functions within a value.

        A stack may unpickle the bytes that it finds, and call the functions that it is given.
        """
        left, seen = [value], set()
        while left:
            if id(item := left.pop()) in seen:
                continue
            seen.add(id(item))
            if isinstance(item, dict):
                left += [*item, *item.values()]
            elif isinstance(item, (list, tuple, set, frozenset)):
                left += item
            elif isinstance(item, (bytes, bytearray)):
                if item.startswith((b"\x80\x02", b"\x80\x03", b"\x80\x04", b"\x80\x05", b"PK\3\4")):
                    self._nested(bytes(item))
            elif callable(item) and item in self._guarded.values():
                raise Refused("hands on a function that can run any code")

    def _encode(self, text: str, encoding: str) -> bytes:
        """Stand in for `_codecs.encode`, only as the older protocols use it to write bytes."""
        self._has_acted = True
        if encoding != "latin1":
            raise Foreign("_codecs.encode")
        return text.encode("latin1")

    def _load_from_bytes(self, content: object) -> object:
        self._has_acted = True
        if not isinstance(content, bytes):
            raise Foreign("torch.storage._load_from_bytes")
        self._nested(content)
        return self._stand_in()()

    def _member(self, owner: object, name: str) -> object:
        """Stand in for `getattr`, only as some releases of Python use it for an enum's member."""
        self._has_acted = True
        if not isinstance(owner, type) or name.startswith("_"):
            raise Foreign("builtins.getattr")
        return owner()


def _is_installed(name: str) -> bool:
    """Whether the module of `name` is installed. That matters, since to import it is to run it."""
    top = name.partition(".")[0]
    return top.isidentifier() and top != "__main__" and importlib.util.find_spec(top) is not None
