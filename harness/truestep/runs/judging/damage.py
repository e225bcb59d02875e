"""Judging what a target makes of a damaged checkpoint, and of a save that is cut short."""

from __future__ import annotations

import math
import os
import shutil
from collections.abc import Callable, Sequence
from pathlib import Path

from truestep.codec import decode
from truestep.errors import Unsupported, WorkerError
from truestep.findings import Finding, Verdict
from truestep.findings.causes import cause
from truestep.protocol.channel import Channel
from truestep.protocol.requests import Attempt, TryLoad, TrySave
from truestep.runs.judging import harm
from truestep.runs.judging.device import device_of
from truestep.runs.judging.judge import comparison
from truestep.runs.running.postmortem import TimedOut
from truestep.spec import RunSpec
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
"""Each trial, with the guarantee without which it cannot fail; None where every stack must pass."""
# One flip may break the format by luck.
_FLIP_AT = (0.5, 0.37, 0.71)
_STEPS_AFTER = 2
"""The steps after a load: the first loss shows the random state, and the second the rate too."""


def assert_damage_is_refused(saving: Trace, thorough: bool = False) -> None:
    """Assert that a load with a file cut short or gone raises, or gives exactly the saved state.

    So does one with a flipped bit, where the target claims `detects_corruption`. `thorough` adds
    more files, and one rank's shard alone, which may cost a new worker.
    """
    trials = _Trials(saving)
    victims = harm.victims(saving, thorough)
    trials.harmed("truncated file", [(files, harm.truncate) for files in victims], "load_skips")
    trials.harmed("missing file", [(files, Path.unlink) for files in victims], "load_skips")
    flips = [(victims[0], harm.flipper(share)) for share in _FLIP_AT]
    trials.harmed("flipped bit", flips, "contents_unverified")
    trials.report(judged=2 * len(victims))


def assert_foreign_is_refused(ours: Trace, foreign: Trace) -> None:
    """Assert that the model of `ours` refuses `foreign`'s checkpoint, and its weights alone."""
    trials = _Trials(ours)
    trials.foreign(foreign)
    trials.report(judged=1)


def assert_saves_are_atomic(saving: Trace, kill: bool = False) -> None:
    """Assert that a save onto a full disk raises, and a resume still finds a whole checkpoint.

    With `kill`, also after the process dies in mid-save. Each trial costs a new worker. Any
    target is tried, and one that does not claim `atomic_saves` is then `unsupported`.
    """
    trials = _Trials(saving)
    trials.cut_short("full disk", kill=False)
    if kill:
        trials.cut_short("kill in mid-save", kill=True)
    if not trials.device.config.has("atomic_saves"):
        raise Unsupported("it does not offer atomic saves")
    trials.report(judged=1 + kill)


class _Trials:
    """The trials of one checkpoint.

    Each load leaves a trace, which the reference holds against that of an unharmed load.
    """

    def __init__(self, saving: Trace) -> None:
        self.saving, self.device = saving, device_of(saving)
        self.findings: list[Finding] = []
        self._ranks: dict[Path, list[Attempt]] = {}
        """What each rank said of the load that left a trace."""
        self._unharmed: list[list[Attempt]] = []
        # Without this, a target that can load nothing would pass.
        with harm.copy_of(saving, folder := self._new_folder()) as path:
            whole = self._load(path)
        if isinstance(whole, str):
            why = _brief(whole, folder)
            raise Unsupported(f"even an unharmed copy of its checkpoint is refused: {why}")
        self.whole = whole

    def report(self, judged: int) -> None:
        self.device.report("", self.saving, Verdict(self.findings, judged))

    def harmed(
        self, trial: str, harms: Sequence[tuple[list[Path], Callable[[Path], None]]], why: str
    ) -> None:
        refused = 0
        for files, damage in harms:
            with harm.copy_of(self.saving, folder := self._new_folder()) as path:
                for file in files:
                    damage(folder / file)
                loaded, reason, changed = self._load(path), why, ""
                if isinstance(loaded, Trace):
                    changed = self._differences(loaded, self.whole)
                    if not changed and self._draws_otherwise(loaded):
                        changed = "the random state is"
                        reason = "random_state_skipped" if why == "load_skips" else why
                    elif not changed:
                        loaded = self._load(path, steps=_STEPS_AFTER)
                        if isinstance(loaded, Trace) and self._goes_on_otherwise(loaded):
                            changed = "the losses after it are"
            refused += isinstance(loaded, str)
            if changed:
                where = self._where("load", trial)
                breach = Finding.of("loads_damaged", where, file=files[0].name, tensors=changed)
                return self._note(trial, "loads silently", breach.because(cause(reason)))
        if 0 < refused < len(harms):
            return self._note(trial, "some are refused, and the others load the saved state")
        return self._note(trial, "refused" if refused else "loads the saved state")

    def _draws_otherwise(self, loaded: Trace) -> bool:
        def alike(ours: Attempt, right: Attempt) -> bool:
            return ours.generators == right.generators

        if all(map(alike, self._ranks[loaded.folder], self._ranks[self.whole.folder])):
            return False
        return self._stands_out(loaded, alike)

    def _goes_on_otherwise(self, loaded: Trace) -> bool:
        """Whether the losses after this load differ from those after an unharmed one.

        They reveal what no getter shows, such as a device's own random stream or a schedule.
        """

        def alike(ours: Attempt, right: Attempt) -> bool:
            pairs = zip(ours.losses, right.losses)
            return all(a is None or b is None or math.isclose(a, b, rel_tol=1e-5) for a, b in pairs)

        return self._stands_out(loaded, alike)

    def _stands_out(self, loaded: Trace, alike: Callable[[Attempt, Attempt], bool]) -> bool:
        """Whether `loaded` is unlike three unharmed loads, which agree.

        A stack may never do the same twice.
        """
        for turn in range(3):
            if turn == len(self._unharmed):
                with harm.copy_of(self.saving, self._new_folder()) as path:
                    again = self._load(path, steps=_STEPS_AFTER)
                if isinstance(again, str):
                    raise Unsupported(f"it cannot go on from an unharmed checkpoint: {again}")
                self._unharmed.append(self._ranks[again.folder])
            if all(map(alike, self._ranks[loaded.folder], self._unharmed[turn])):
                return False
            if not all(map(alike, self._unharmed[0], self._unharmed[turn])):
                self.device.notes.append(
                    f"on {self.device.name} two loads of one checkpoint do not go on alike, so a "
                    "random state that a damaged one loses may go unseen"
                )
                return False
        return True

    def foreign(self, other: Trace) -> None:
        trial = "another model"
        for weights_only in (True, False):
            with harm.copy_of(other, self._new_folder()) as path:
                loaded = self._load(path, weights_only)
            if not isinstance(loaded, str):
                how, where = (
                    "as weights alone" if weights_only else "whole",
                    self._where("load", trial),
                )
                breach = Finding.of("loads_foreign", where, workload=other.spec.workload, how=how)
                return self._note(trial, "loads silently", breach.because(cause("names_unchecked")))
        return self._note(trial, "refused")

    def cut_short(self, trial: str, kill: bool) -> None:
        where, lists = self._where("save", trial), self.device.config.has("checkpoint_listing")
        with harm.copy_of(self.saving, folder := self._new_folder()) as path:
            if saved := self._save(folder, path, kill):
                loaded = self._load(saved[1])
                if not isinstance(loaded, str) and not self._differences(loaded, saved[0]):
                    raise Unsupported(
                        "its save is out of the reach of a limit on the worker's files"
                    )
                breach = Finding.of("save_reports_success", where)
                return self._note(trial, breach.detail, breach.because(cause("save_hides_error")))
            loaded = self._load(path, latest_under=folder / "checkpoints" if lists else None)
        if isinstance(loaded, str):
            breach = Finding.of("latest_refused", where, why=_brief(loaded, folder))
            return self._note(trial, "leaves a latest checkpoint that is refused", breach)
        if changed := self._differences(loaded, self.whole):
            breach = Finding.of("latest_half_loads", where, tensors=changed)
            return self._note(trial, "leaves a latest checkpoint that half loads", breach)
        return self._note(trial, "leaves the earlier checkpoint to resume from")

    def _save(self, folder: Path, path: Path, kill: bool) -> tuple[Trace, Path] | None:
        """What was saved and where, if the save claims to have worked."""
        half = (folder / harm.victims(self.saving, False)[0][0]).stat().st_size // 2
        traces = self.device.workdir.made("traces")
        try:
            request = TrySave(traces, path, folder / "checkpoints", half, kill)
            attempt = self._attempt(self.saving.spec, request)[0]
        except WorkerError as error:
            if isinstance(error, TimedOut) or "saving" not in os.listdir(folder):
                raise
            attempt = Attempt(str(error))
        # A failed write can leave a library unsound: HDF5 then crashes at its next use.
        self.device.replace_workers()
        trace = self._trace(attempt, traces)
        return None if isinstance(trace, str) or not attempt.saved else (trace, attempt.saved)

    def _load(
        self,
        path: Path,
        weights_only: bool = False,
        latest_under: Path | None = None,
        steps: int = 0,
    ) -> Trace | str:
        """The trace of the load, or else why it was refused."""
        spec, folder = self.saving.spec, self.device.workdir.made("traces")
        request = TryLoad(folder, path, weights_only, latest_under, steps * spec.device_iterations)
        try:
            self._ranks[folder] = self._attempt(spec.with_other_weights(), request)
        except TimedOut:
            raise
        except WorkerError as error:  # a crash is a rude refusal, but nobody trains on after it
            self._ranks[folder] = [Attempt(str(error))]
        return self._trace(self._ranks[folder][0], folder)

    def _attempt(self, spec: RunSpec, request: TryLoad | TrySave) -> list[Attempt]:
        """Each rank's answer, even if the worker died after all of them had one."""
        channel = Channel(request.folder)
        names = [f"attempt.{rank}" for rank in range(self.saving.ranks)]
        try:
            return self.device.ask(spec, request)
        except WorkerError as error:
            if isinstance(error, TimedOut) or not channel.names() >= set(names):
                raise
            return [decode(Attempt, channel.get(name)) for name in names]
        finally:
            for name in names:
                channel.drop(name)

    def _trace(self, attempt: Attempt, folder: Path) -> Trace | str:
        if attempt.record:
            return self.device.store(attempt.record, folder)
        shutil.rmtree(folder, ignore_errors=True)
        return attempt.raised

    def _differences(self, loaded: Trace, right: Trace) -> str:
        found = self.device.referee.ask(comparison("same_state", loaded, right)).findings
        if not found:
            return ""
        for trace in (loaded, right):
            self.device.hold(trace)
        first = found[0].tensor + (f" on rank {found[0].rank}" if found[0].rank else "")
        return f"{first} and {len(found) - 1} more are" if found[1:] else f"{first} is"

    def _note(self, trial: str, does: str, breach: Finding | None = None) -> None:
        """Enter the trial in the table. A breach is a finding if the target must not allow it."""
        guarantee = TRIALS[trial]
        is_binding = guarantee is None or self.device.config.has(guarantee)
        promise = "required" if not guarantee else "guaranteed" if is_binding else "not guaranteed"
        self.device.damage[trial] = {"does": does, "promise": promise}
        if breach and is_binding:
            self.findings.append(breach)

    def _where(self, stage: str, trial: str) -> tuple[str, int, str]:
        return stage, self.saving.checkpoint.before.step, trial

    def _new_folder(self) -> Path:
        return self.device.workdir.new("damaged")


def _brief(refusal: str, folder: Path) -> str:
    return refusal.partition("\n")[0].replace(str(folder), "")
