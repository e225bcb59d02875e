"""Staged as `sitecustomize.py`, which every Python of a watched command runs as it starts.

So it suits any Python 3 and prints nothing. Of truestep it imports only `writes` until torch is
there. It leaves marks in the command's folder, from which the watcher tells why nothing was
recorded. Run as a program, it stands in for `rm` and its like.
"""

import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_HERE = os.path.dirname(os.path.abspath(__file__))


def _folder() -> str:
    """A launcher may hand on only PYTHONPATH, as DeepSpeed's does over pdsh."""
    if "TRUESTEP_WATCH" not in os.environ and __name__ == "sitecustomize":
        try:
            with open(os.path.join(_HERE, ".variables"), "rb") as file:
                for pair in os.fsdecode(file.read()).split("\0"):
                    os.environ.setdefault(*pair.split("=", 1))
        except (OSError, TypeError):
            pass  # the watcher has gone
    return os.environ.get("TRUESTEP_WATCH", "")


_FOLDER = _folder()
_IS_GUARDED = os.path.exists(os.path.join(_FOLDER, "guarded"))
"""Such a job must go on as if it were alone, whatever becomes of the recorder."""


def _mark(name: str, text: str = "") -> None:
    try:
        with open(os.path.join(_FOLDER, name), "wb") as file:
            file.write(text.encode("utf-8", "replace"))
    except OSError:
        pass  # the watcher has gone


def _mark_exception() -> None:
    """A shell script or a launcher may hide it, or bury it under a report of its own."""
    error = getattr(sys, "last_value", None)
    if error is not None:
        line = type(error).__name__ + ": " + str(error).strip().partition("\n")[0]
        _mark("raised." + str(os.getpid()), line)


def _refuse() -> None:
    """The script must not go on, and write where it likes, until the watcher notices."""
    import contextlib
    import time
    import traceback

    _mark("refused.draft", sys.executable + "\n" + traceback.format_exc())
    with contextlib.suppress(OSError):  # the disk is full, or the watcher has gone
        os.rename(os.path.join(_FOLDER, "refused.draft"), os.path.join(_FOLDER, "refused"))
    if _IS_GUARDED:
        return
    while os.path.isdir(_FOLDER):
        time.sleep(0.1)
    os._exit(1)


def _install() -> None:
    try:
        from truestep.watch.inside.install import install

        install()
    except Exception:
        _refuse()


def _guard_writes() -> "Any":
    """Without truestep's own `__init__`, whose imports would slow every program's start."""
    import types

    package = sys.modules["truestep.watch.writes"] = types.ModuleType("truestep.watch.writes")
    package.__path__ = [os.path.join(_HERE, "truestep", "watch", "writes")]
    try:
        from truestep.watch.writes.start import start

        return start(_FOLDER, _HERE)
    except Exception:
        _refuse()


class _AfterTorch:
    """Finds torch as the other finders would, and starts the recorder once it is imported."""

    def find_spec(self, name: str, path: "Any" = None, target: "Any" = None) -> "Any":
        if name != "torch":
            return None
        others = [f for f in sys.meta_path if f is not self and hasattr(f, "find_spec")]
        if getattr(self, "is_asking", False):  # another hook like this one asks us in turn
            return None
        self.is_asking = True
        try:
            spec = next(filter(None, (f.find_spec(name, path, target) for f in others)), None)
        finally:
            self.is_asking = False
        if spec is not None and spec.origin and hasattr(spec.loader, "exec_module"):
            self._follow(spec.loader)
        return spec

    def _follow(self, loader: "Any") -> None:
        execute = loader.exec_module

        def exec_module(module: "Any") -> None:
            if module.__name__ != "torch" or self not in sys.meta_path:
                execute(module)
                return
            _mark("torch")
            execute(module)
            sys.meta_path.remove(self)
            _install()

        loader.exec_module = exec_module


def _begin() -> None:
    import atexit

    _mark("python")
    is_recent = sys.version_info >= (3, 8)  # an older one is a tool of the system's
    if is_recent and os.path.exists(os.path.join(_FOLDER, "writes")):
        _guard_writes()
    atexit.register(_mark_exception)
    sys.meta_path.insert(0, _AfterTorch())
    # The shims have done their work, and the script should find its own programs.
    shims = os.path.join(_HERE, ".shims")
    if shims in os.environ.get("PATH", ""):
        kept = [entry for entry in os.environ["PATH"].split(os.pathsep) if entry != shims]
        os.environ["PATH"] = os.pathsep.join(kept)
    # The script will be ended by a signal, which flushes nothing.
    if hasattr(sys.stdout, "reconfigure") and not _IS_GUARDED:
        sys.stdout.reconfigure(line_buffering=True)


def _run_users_own() -> None:
    import importlib.machinery

    entries = [os.path.abspath(entry) for entry in sys.path]
    later = entries[entries.index(_HERE) + 1 :] if _HERE in entries else entries
    spec = importlib.machinery.PathFinder.find_spec("sitecustomize", later)
    if spec is not None and spec.loader is not None:
        import importlib.util

        module = sys.modules["sitecustomize"] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)


if __name__ == "sitecustomize":
    if os.path.isdir(_FOLDER):
        _begin()
    _run_users_own()
elif __name__ == "__main__":
    _gate = _guard_writes()
    from truestep.watch.writes.programs import stand_in

    stand_in(_gate, sys.argv[1], sys.argv[2:])
