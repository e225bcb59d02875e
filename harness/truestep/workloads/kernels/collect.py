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
from typing import Any, Mapping

import torch

from truestep.errors import Unsupported
from truestep.workloads.kernels import opinfo
from truestep.workloads.kernels.choice import Pool, Pools
from truestep.workloads.kernels.examples import Example, Examples, write_examples
from truestep.workloads.kernels.variations import in_place_twin, variations

_MOST_CRASHES = 8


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


def _write(
    file: Path, pools: Mapping[str, Pool], is_full: bool, left_out: Mapping[str, str], turn: Any
) -> None:
    calls: list[Example] = []
    names = {operator.rpartition(".")[0] for operator in pools}
    for turn.value, (operator, pool) in enumerate(pools.items()):
        calls += pool.few(8) if operator in left_out else variations(pool, is_full, names)
    write_examples(file, Examples(calls, left_out))


def _main(level: str, file: Path) -> None:
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    gc.disable()  # importing OpInfo makes millions of lasting objects
    found = Pools(keeps_all=level == "full")
    left_out = opinfo.walk(found.notice)
    pools, forks = _with_twins(found.by_operator), multiprocessing.get_context("fork")
    for _ in range(_MOST_CRASHES):  # the CPU's kernels may not survive an input that is new to them
        turn: Any = forks.RawValue("i")
        child = forks.Process(target=_write, args=(file, pools, level == "full", left_out, turn))
        child.start()
        child.join()
        if (status := child.exitcode or 0) >= 0:
            os._exit(status)
        left_out[list(pools)[turn.value]] = "the CPU's kernel crashes on inputs beyond OpInfo's own"
    sys.exit("the CPU's kernels keep crashing")


if __name__ == "__main__":
    _main(sys.argv[1], Path(sys.argv[2]))
