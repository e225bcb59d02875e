"""Making the file of examples, in a process of its own, once for each build of torch."""

from __future__ import annotations

import contextlib
import gc
import hashlib
import multiprocessing
import os
import shutil
import subprocess
import sys
import tempfile
import warnings
from pathlib import Path
from typing import Any, Callable, Mapping

import torch

from truestep.errors import Unsupported
from truestep.workloads.kernels import opinfo
from truestep.workloads.kernels.choice import Pool, Pools
from truestep.workloads.kernels.examples import Example, Examples, write_examples
from truestep.workloads.kernels.variations import in_place_twin, variations

_MOST_CRASHES = 8
_OPERATORS_OF_A_PROCESS = 100
"""A crash loses the work on at most so many."""


def cached_file(level: str, cache: Path) -> Path:
    """Where the examples lie that this code makes with this torch."""
    code = b"".join(file.read_bytes() for file in sorted(Path(__file__).parent.glob("*.py")))
    build = f"{torch.__version__} {torch.version.git_version}".encode()
    return cache / f"{level}-{hashlib.sha256(build + code).hexdigest()[:16]}.json"


def examples_file(level: str, cache: Path) -> Path:
    """The file in `cache`, which the target can read. A copy stays for the user's other folders."""
    if (file := cached_file(level, cache)).exists():
        return file
    home = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"))
    kept = home / "truestep" / "operators" / file.name
    with contextlib.suppress(OSError):
        _publish(kept, file)
        return file
    with tempfile.TemporaryDirectory(dir=cache) as folder:
        draft = Path(folder, file.name)
        done = subprocess.run(
            [sys.executable, "-m", __name__, level, str(draft)],
            env={**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)},
            capture_output=True,
            text=True,
            errors="replace",
        )
        if done.returncode:
            why = done.stderr.strip().rpartition("\n")[2] or f"status {done.returncode}"
            raise Unsupported(
                f"OpInfo's inputs cannot be made with torch {torch.__version__} ({why:.200}), "
                "so only the tour and real steps call operators"
            )
        _publish(draft, file)
    with contextlib.suppress(OSError):  # a node may have no home to write to
        _publish(file, kept)
    return file


def _publish(source: Path, file: Path) -> None:
    """Copy the examples so that another run, which may be reading them, never sees a part."""
    file.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=file.parent) as folder:
        for suffix in (".safetensors", ".json"):
            os.replace(shutil.copy(source.with_suffix(suffix), folder), file.with_suffix(suffix))


def _with_twins(pools: Mapping[str, Pool]) -> dict[str, Pool]:
    """With the form of each operator that works in place."""
    found = dict(pools)
    for operator, pool in pools.items():
        if twin := in_place_twin(operator):
            own = found.setdefault(twin, Pool()).examples
            for key, (traits, size, example) in pool.examples.items():
                own[key] = traits, size, example.replace(operator=twin)
    return dict(sorted(found.items()))


def _go_on_in_a_child(blame: Callable[[], None]) -> None:
    """Return in a new process, and after a crash of that one in another. This one only waits."""
    for _ in range(_MOST_CRASHES):
        if not (child := os.fork()):
            return
        if os.WIFEXITED(status := os.waitpid(child, 0)[1]):
            os._exit(os.WEXITSTATUS(status))
        blame()
    sys.exit("the CPU's kernels keep crashing")


def write_variations(
    file: Path, pools: Mapping[str, Pool], is_full: bool, left_out: dict[str, str]
) -> None:
    """Write the examples, and end the process. The CPU's kernels may not survive a new input."""
    calls: list[Example] = []
    names = {operator.rpartition(".")[0] for operator in pools}
    turn: Any = multiprocessing.RawValue("i")

    def blame() -> None:
        left_out[list(pools)[turn.value]] = "the CPU's kernel crashes on inputs beyond OpInfo's own"

    for number, (operator, pool) in enumerate(pools.items()):
        if not number % _OPERATORS_OF_A_PROCESS:
            _go_on_in_a_child(blame)
        turn.value = number
        calls += pool.few(8) if operator in left_out else variations(pool, is_full, names)
    write_examples(file, Examples(calls, left_out))
    os._exit(0)


def _main(level: str, file: Path) -> None:
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    gc.disable()  # importing OpInfo makes millions of lasting objects
    found = Pools(keeps_all=level == "full")
    left_out = opinfo.walk(found.notice)
    write_variations(file, _with_twins(found.by_operator), level == "full", left_out)


if __name__ == "__main__":
    _main(sys.argv[1], Path(sys.argv[2]))
