"""Harming copies of a checkpoint, and judging what the target makes of them."""

from __future__ import annotations

import contextlib
import os
import re
import shutil
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from truestep.errors import Unsupported, WorkerError
from truestep.findings import Finding, Verdict
from truestep.judging.device import Device
from truestep.running.postmortem import TimedOut
from truestep.trace import Trace

__tracebackhide__ = True

TRIALS = {
    "truncated file": None,
    "missing file": None,
    "another model": None,
    "flipped bit": "detects_corruption",
    "full disk": "atomic_saves",
    "kill in mid-save": "atomic_saves",
}
"""Each with the guarantee without which it cannot fail; None where every stack must pass."""
_SKIPPED = "the load goes on without what it cannot read"
_QUIET = "reports success for a broken checkpoint"
_MOST_TRIED = {False: 2, True: 8}
_WINDOWS, _NOISE = 200, 120
"""How many stretches of 256 bytes are looked at, and how many different bytes make one noise."""
# One flip may break the format by luck.
_FLIP_AT = (0.5, 0.37, 0.71)


@dataclass(frozen=True)
class _Load:
    refusal: str = ""
    state: dict[str, str] = field(default_factory=dict)
    """A digest of every tensor and counter on every rank."""

    def differences(self, other: _Load) -> list[str]:
        names = {**other.state, **self.state}
        return [name for name in names if self.state.get(name) != other.state.get(name)]


def assert_damage_is_refused(saving: Trace, thorough: bool = False) -> None:
    """With a file cut short or gone, a load raises, or else gives exactly the saved state.

    So does one with a flipped bit, where the target claims `detects_corruption`. `thorough` adds
    the small files, and one rank's shard alone, which may cost a new worker.
    """
    whole, findings = _whole(saving), []
    victims = _victims(saving, thorough)

    def attempt(trial: str, harms: Sequence[tuple[list[Path], Callable[[Path], None]]]) -> None:
        does, breach = "loads the saved state", ""
        for files, harm in harms:
            with _copy_of(saving) as folder:
                for file in files:
                    harm(folder / file)
                load = _load(saving, folder / _place(saving))
            if load.refusal:
                does = "refused"
            elif changed := load.differences(whole):
                does = "loads silently"
                breach = f"({files[0].name}) loads without a word, and {_listed(changed)} wrong"
                break
        cause = "nothing verifies the contents" if trial == "flipped bit" else _SKIPPED
        findings.extend(_noted(saving, trial, does, "load", breach, cause))

    attempt("truncated file", [(files, _truncate) for files in victims])
    attempt("missing file", [(files, Path.unlink) for files in victims])
    attempt("flipped bit", [(victims[0], _flipper(share)) for share in _FLIP_AT])
    saving.device.report("", saving, Verdict(findings, judged=2 * len(victims)))


def assert_foreign_is_refused(ours: Trace, foreign: Trace) -> None:
    """The model of `ours` does not take the checkpoint of `foreign`, nor its weights alone."""
    _whole(ours)
    breach = ""
    for weights_only in (True, False):
        with _copy_of(foreign) as folder:
            if not _load(ours, folder / _place(foreign), weights_only).refusal:
                how = "as weights alone" if weights_only else "whole"
                breach = f"({foreign.spec.workload}) loads {how} without a word"
                break
    does = "loads silently" if breach else "refused"
    cause = "the load does not check the tensors' names"
    findings = _noted(ours, "another model", does, "load", breach, cause)
    ours.device.report("", ours, Verdict(findings, judged=1))


def assert_saves_are_atomic(saving: Trace, kill: bool = False) -> None:
    """A save onto a full disk raises, and a resume still finds a whole checkpoint.

    With `kill`, also after the process dies in mid-save. Each trial costs a new worker. Any
    target is tried, and one that does not claim `atomic_saves` is then `unsupported`.
    """
    whole, findings = _whole(saving), []
    for trial in ("full disk", "kill in mid-save")[: 1 + kill]:
        with _copy_of(saving) as folder:
            does, breach = _cut_short(saving, folder, whole, kill=trial != "full disk")
        cause = "the save hides its error" if does == _QUIET else ""
        findings += _noted(saving, trial, does, "save", breach, cause)
    if not saving.device.config.has("atomic_saves"):
        raise Unsupported("it does not offer atomic saves")
    saving.device.report("", saving, Verdict(findings, judged=1 + kill))


def _cut_short(saving: Trace, folder: Path, whole: _Load, kill: bool) -> tuple[str, str]:
    """What the target does, for the table; and the same in detail, if that is not atomic."""
    device: Device = saving.device
    path, root = folder / _place(saving), folder / "checkpoints"
    half = (folder / _victims(saving, False)[0][0]).stat().st_size // 2
    arguments = {"path": str(path), "root": str(root), "most_bytes": half, "kill": kill}
    try:
        replies = device.request(saving.spec, "damage:try_save", **arguments)
    except WorkerError as error:
        if isinstance(error, TimedOut) or "saving" not in os.listdir(folder):
            raise
        replies = [{"raised": str(error)}]
    # A failed write can leave a library unsound: HDF5 then crashes at its next use.
    device.replace_workers()
    if "path" in replies[0]:
        load = _load(saving, Path(replies[0]["path"]))
        if load.refusal or load.differences(_merged(replies)):
            return _QUIET, _QUIET
        raise Unsupported("its save is out of the reach of a limit on the worker's files")
    load = _load(
        saving, path, latest_under=root if device.config.has("checkpoint_listing") else None
    )
    if load.refusal:
        does = "leaves a latest checkpoint that is refused"
        return does, f"{does} ({load.refusal.splitlines()[0].replace(str(folder), '')})"
    if changed := load.differences(whole):
        does = "leaves a latest checkpoint that half loads"
        return does, f"{does}: {_listed(changed)} not as before"
    return "leaves the earlier checkpoint to resume from", ""


def _noted(
    trace: Trace, trial: str, does: str, stage: str, breach: str, cause: str = ""
) -> list[Finding]:
    """Enter the trial in the table. A breach is a finding if the target must not allow it."""
    device: Device = trace.device
    guarantee = TRIALS[trial]
    is_binding = guarantee is None or device.config.has(guarantee)
    promise = "required" if guarantee is None else "guaranteed" if is_binding else "not guaranteed"
    device.damage[trial] = {"does": does, "promise": promise}
    finding = Finding(stage, trace.checkpoint.before.step, trial, detail=breach, hint=cause)
    return [finding] if breach and is_binding else []


def _whole(saving: Trace) -> _Load:
    """Without this, a target that can load nothing would pass."""
    with _copy_of(saving) as folder:
        load = _load(saving, folder / _place(saving))
    if load.refusal:
        why = load.refusal.partition("\n")[0].replace(str(folder), "")
        raise Unsupported(f"even an unharmed copy of its checkpoint is refused: {why}")
    return load


def _load(
    trace: Trace, path: Path, weights_only: bool = False, latest_under: Path | None = None
) -> _Load:
    try:
        replies = trace.device.request(
            trace.spec.with_other_weights(),
            "damage:try_load",
            path=str(path),
            weights_only=weights_only,
            latest_under=latest_under and str(latest_under),
        )
    except TimedOut:
        raise
    except WorkerError as error:  # a crash is a rude refusal, but nobody trains on after it
        return _Load(str(error))
    return _Load(replies[0]["raised"]) if "raised" in replies[0] else _merged(replies)


def _merged(replies: Sequence[Any]) -> _Load:
    return _Load(
        state={
            f"{name} on rank {rank}" if rank else name: digest
            for rank, reply in enumerate(replies)
            for name, digest in reply["state"].items()
        }
    )


def _listed(names: Sequence[str]) -> str:
    return f"{names[0]} and {len(names) - 1} more are" if names[1:] else f"{names[0]} is"


def _place(saving: Trace) -> Path:
    return saving.checkpoint.path.relative_to(saving.folder)


@contextlib.contextmanager
def _copy_of(saving: Trace) -> Iterator[Path]:
    """With all that the stack wrote around the checkpoint. Other cases share the original."""

    def ours(folder: str, names: list[str]) -> list[str]:
        return [n for n in names if Path(folder) == saving.folder and n.endswith(".safetensors")]

    folder = saving.device.workdir.new("damaged")
    try:
        yield shutil.copytree(saving.folder, folder, ignore=ours)
    finally:
        shutil.rmtree(folder, ignore_errors=True)


def _victims(saving: Trace, thorough: bool) -> list[list[Path]]:
    """Sets of files to harm together, the largest first.

    The ranks' counterparts of a file are one set: if one rank alone refuses, the rest may hang.
    """
    path = saving.checkpoint.path
    files = [f for f in sorted(path.rglob("*")) or [path] if f.is_file() and f.stat().st_size]
    if not files:
        raise Unsupported("its checkpoint is not in the file or folder that save returned")
    sets: dict[str, list[Path]] = {}
    for file in sorted(files, key=lambda file: -file.stat().st_size):
        name = file.relative_to(saving.folder)
        key = re.sub(r"\d+", "", str(name)) if saving.ranks > 1 else str(name)
        sets.setdefault(key, []).append(name)
    chosen = list(sets.values())[: _MOST_TRIED[thorough]]
    alone = [shards[-1:] for shards in chosen if thorough and shards[1:]]
    return chosen + alone[:1]


def _truncate(file: Path) -> None:
    os.truncate(file, file.stat().st_size // 2)


def _flipper(share: float) -> Callable[[Path], None]:
    def flip(path: Path) -> None:
        size = path.stat().st_size
        with path.open("r+b") as file:
            # Much of a file may be padding and tables. Weights look like noise.
            starts = [int(size * (share + turn / _WINDOWS)) % size for turn in range(_WINDOWS)]
            windows = {start: os.pread(file.fileno(), 256, start) for start in starts}
            noisy = (start for start, data in windows.items() if len(set(data)) > _NOISE)
            start = next(noisy, starts[0])
            place = start + len(windows[start]) // 2
            (byte,) = os.pread(file.fileno(), 1, place)
            os.pwrite(file.fileno(), bytes([byte ^ 0x10]), place)

    return flip
