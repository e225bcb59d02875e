"""The libraries that open files in native code, where replacing Python's `open` does not reach."""

from __future__ import annotations

import contextlib
import functools
import os
import sys
from typing import Any, Callable, Iterator, NamedTuple

from truestep.watch.writes.calls import subclass
from truestep.watch.writes.gate import Gate, is_path, naming
from truestep.watch.writes.imports import after_import

_READS, _WRITES, _UPDATES = os.O_RDONLY, os.O_CREAT | os.O_TRUNC, os.O_CREAT | os.O_RDWR
_FILLS = os.O_DIRECTORY
"""The path is a folder, in which the library writes files whose names it chooses."""


class _Argument(NamedTuple):
    place: int
    name: str
    flags: int = _READS
    """Unless the next argument, `mode`, says otherwise."""
    has_mode: bool = False


_NATIVES: dict[str, dict[str, _Argument]] = {
    "torch": {
        "_C.PyTorchFileWriter.__init__": _Argument(1, "name", _WRITES),
        "_C.PyTorchFileReader.__init__": _Argument(1, "name"),
        "_C.ScriptModule.save": _Argument(1, "filename", _WRITES),
        "_C.ScriptModule._save_for_mobile": _Argument(1, "filename", _WRITES),
        "_C.ScriptFunction.save": _Argument(1, "filename", _WRITES),
        "_C.import_ir_module": _Argument(1, "filename"),
        "_C._autograd._ProfilerResult.save": _Argument(1, "path", _WRITES),
        "_C._distributed_c10d.FileStore.__init__": _Argument(1, "file_name", _UPDATES),
        "UntypedStorage.from_file": _Argument(0, "filename"),
        "from_file": _Argument(0, "filename"),
    },
    "safetensors._safetensors_rust": {
        "serialize_file": _Argument(1, "filename", _WRITES),
        "safe_open": _Argument(0, "filename"),
    },
    "tokenizers": {
        "Tokenizer.save": _Argument(1, "path", _WRITES),
        "Tokenizer.from_file": _Argument(0, "path"),
        "models.Model.save": _Argument(1, "folder", _FILLS),
    },
    "sentencepiece": {"SentencePieceProcessor.Load": _Argument(1, "model_file")},
    "h5py": {"File.__init__": _Argument(1, "name", has_mode=True)},
    "sqlite3.dbapi2": {"connect": _Argument(0, "database", _UPDATES)},
    "pyarrow.lib": {
        "memory_map": _Argument(0, "path", has_mode=True),
        "create_memory_map": _Argument(0, "path", _WRITES),
        "OSFile": _Argument(0, "path", has_mode=True),
        "output_stream": _Argument(0, "source", _WRITES),
    },
    "pyarrow.ipc": {
        "RecordBatchFileWriter.__init__": _Argument(1, "sink", _WRITES),
        "RecordBatchStreamWriter.__init__": _Argument(1, "sink", _WRITES),
    },
    "pyarrow.feather": {
        "write_feather": _Argument(1, "dest", _WRITES),
        "read_table": _Argument(0, "source"),
    },
    "pyarrow.parquet.core": {
        "ParquetWriter.__init__": _Argument(1, "where", _WRITES),
        "ParquetFile.__init__": _Argument(1, "source"),
        "read_table": _Argument(0, "source"),
    },
    "cv2": {"imwrite": _Argument(0, "filename", _WRITES), "imread": _Argument(0, "filename")},
    "huggingface_hub.file_download": {"xet_get": _Argument(0, "incomplete_path", _UPDATES)},
}
_BY_MODE = {"w": _WRITES, "x": os.O_CREAT | os.O_EXCL, "a": _UPDATES, "+": os.O_RDWR}


def follow_natives(gate: Gate) -> None:
    for module, functions in _NATIVES.items():
        after_import(module, functools.partial(_replace, gate, module, functions))
    if gate.diverts:
        after_import("huggingface_hub.hf_api", functools.partial(_forbid_uploads, gate))


def _replace(gate: Gate, module: str, functions: dict[str, _Argument]) -> None:
    for path, argument in functions.items():
        *outer, name = path.split(".")
        with contextlib.suppress(AttributeError):  # this release has no such function
            owner = functools.reduce(getattr, outer, sys.modules[module])
            real = getattr(owner, name)
            own: Any = _through(gate, real, argument)
            if name == "OSFile":  # which others test for, and derive from
                new = _through(gate, real.__new__, argument._replace(place=1))
                own = subclass(real, "__new__", new)
            is_static = isinstance(owner, type) and argument.place == 0
            setattr(owner, name, staticmethod(own) if is_static else own)


def _through(gate: Gate, real: Any, argument: _Argument) -> Callable[..., Any]:
    @functools.wraps(real, updated=())
    def call(*args: Any, **kwargs: Any) -> Any:
        def given(later: int, name: str, default: Any = None) -> Any:
            place = argument.place + later
            return args[place] if place < len(args) else kwargs.get(name, default)

        def call_with(path: Any) -> Any:
            if argument.place < len(args):
                return real(*args[: argument.place], path, *args[argument.place + 1 :], **kwargs)
            return real(*args, **{**kwargs, argument.name: path})

        path, flags = given(0, argument.name), argument.flags
        if not is_path(path) or _is_no_file(os.fsdecode(path)):
            return real(*args, **kwargs)
        if argument.has_mode:
            mode = str(given(1, "mode") or "r").replace("w-", "x")
            flags = next((own for letter, own in _BY_MODE.items() if letter in mode), _READS)
        elif real.__name__ == "from_file" and given(1, "shared"):
            flags = _UPDATES
        if flags == _UPDATES and os.path.exists(path) and not os.access(path, os.W_OK):
            flags = _READS  # as sqlite would fall back to
        with _leading(gate, path, flags) as actual:
            return call_with(actual)

    return call


def _is_no_file(text: str) -> bool:
    return text in ("", ":memory:") or ("://" in text and not text.startswith("file:"))


@contextlib.contextmanager
def _leading(gate: Gate, path: Any, flags: int) -> Iterator[Any]:
    """Give the path that the library must use."""
    if isinstance(path, str) and path.startswith("file:"):
        from urllib.parse import quote, unquote, urlsplit

        parts = urlsplit(path)
        is_read = "mode=ro" in parts.query or "mode=memory" in parts.query
        with _leading(gate, unquote(parts.path) or path[5:], _READS if is_read else flags) as own:
            yield f"file:{quote(os.fsdecode(own))}" + f"?{parts.query}" * bool(parts.query)
    elif flags == _READS:
        with contextlib.suppress(OSError):  # the library says so in its own way
            path = gate.for_reading(path)
        yield path
    elif flags == _FILLS:
        yield gate.in_layer(gate.entry(path)) if gate.diverts else path
    else:
        with naming(path):
            actual, matters = gate.for_writing(path, flags)
        is_save = matters and flags != _UPDATES
        with gate.saves.natively(os.path.realpath(actual)) if is_save else contextlib.nullcontext():
            yield type(path)(actual) if hasattr(path, "with_name") else actual


def _forbid_uploads(gate: Gate) -> None:
    def refuse(_: Any, repo_id: str = "", *__: Any, **___: Any) -> None:
        gate.saves.refuse(f"push to {repo_id} on the Hugging Face Hub; switch its pushing off")

    api = sys.modules["huggingface_hub.hf_api"]
    for name in ("create_commit", "preupload_lfs_files", "upload_folder", "upload_large_folder"):
        if hasattr(api.HfApi, name):
            setattr(api.HfApi, name, refuse)
        if hasattr(api, name):  # a method of the module's own client
            setattr(api, name, functools.partial(refuse, None))
