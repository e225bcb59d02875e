"""The link `saved`: whether files and averaged copies hold the weights that were trained."""

from __future__ import annotations

import collections
import re
from dataclasses import dataclass
from typing import Iterator, Sequence

from truestep.engine.checks.links.record import Script, some
from truestep.engine.checks.meaning.averages import judge_averages
from truestep.findings import Finding, Verdict
from truestep.findings.causes import Cause, cause
from truestep.findings.phrases import count, listed
from truestep.protocol.saved import GOOD, SHARD, Absent, SavedFile, SavedSection, Unlike
from truestep.protocol.watched import LinkVerdict


def _words(*words: str) -> re.Pattern[str]:
    return re.compile(rf"(?<![a-z])({'|'.join(words)})s?(?![a-z])", re.IGNORECASE)


# What a file's or a section's name says of its purpose.
_BEST = _words("best", "top", "prev", "previous", "old", "snapshot", "good")
_FIRST = _words("init", "initial", "original", "pretrained", "base", "ref", "reference", "anchor")
_AVERAGE = _words("ema", "swa", "avg", "average", "averaged", "shadow", "teacher", "target", "soup")
_DERIVED = _words(
    *("grad", "gradient", "fisher", "mask", "delta", "diff", "update", "momentum", "moment"),
    *("importance", "score", "vector", "stat", "var", "variance", "omega", "noise", "direction"),
    *("exp_avg", "buffer", "residual", "error", "control", "pruned", "quantized", "quantised"),
)
_WEIGHTS = _words("model", "adapter", "lora", "weight", "state_dict")
_CHECKPOINT = _words("checkpoint", "ckpt", "final", "best", "last", "export")
_ONLY_WEIGHTS = re.compile(r"(\w+_model|model|adapter|lora|weights|state_dict)(\.\w+)?")
_DAMAGE = {"zeros": "zeros", "not_finite": "NaN or infinity"}


@dataclass(frozen=True, eq=False)
class _Saved:
    """A section in its file."""

    file: SavedFile
    section: SavedSection
    rank: int

    @property
    def title(self) -> str:
        file = self.file.path or "the file"
        return f"{self.section.name!r} in {file}" if self.section.name else file

    @property
    def whole(self) -> tuple[str, str]:
        """The same for all shards of one section."""
        return SHARD.sub("", self.file.path), self.section.name

    def is_called(self, words: re.Pattern[str]) -> bool:
        """It goes by the file's own name and its folder's, since those above say nothing of it."""
        return bool(words.search(" ".join([*self.file.path.split("/")[-2:], self.section.name])))


def judge_saved(script: Script) -> LinkVerdict:
    verdict, warnings, files = Verdict(), Verdict(), 0
    by_step: dict[int, dict[object, tuple[SavedFile, int]]] = collections.defaultdict(dict)
    for rank in script.ranks.values():
        for file in rank.saves:  # a later save to one path replaces the earlier
            by_step[file.steps][rank.number, file.path or id(file)] = file, rank.number
    for _, own in sorted(by_step.items()):
        files += _SavesOfStep(script, list(own.values()), verdict, warnings).judge()
    averages = judge_averages(script, verdict, warnings)
    counts = {"file": files, "average": averages}
    if not (files or averages or verdict.findings or warnings.findings):
        why = script.why_not("saved")
        what = "nothing that can be compared with its weights" if by_step else "no weights"
        unjudged = why or f"it saved {what}, and keeps no average of them"
        return LinkVerdict(verdict, unjudged=unjudged, applies=bool(why))
    verdict.judged = max(verdict.judged, 1)
    summary = listed([count(number, what) for what, number in counts.items() if number])
    return LinkVerdict(verdict, warnings, summary)


class _SavesOfStep:
    def __init__(
        self,
        script: Script,
        files: Sequence[tuple[SavedFile, int]],
        verdict: Verdict,
        warnings: Verdict,
    ) -> None:
        self._script, self._verdict, self._warnings = script, verdict, warnings
        self._files = [file for file, _ in files]
        self._is_a_checkpoint = any(file.has_optimizer for file in self._files)
        """Such a one is loaded into the model that wrote it, and not by its config."""
        self._all = [_Saved(file, own, rank) for file, rank in files for own in file.sections]
        self._good = [own for own in self._all if own.section.holds in GOOD and own.section.held]

    def judge(self) -> int:
        """Return the number of files that were judged."""
        judged = set()
        for own in self._all:
            before = len(self._verdict.findings) + len(self._warnings.findings)
            if own.section.holds == "nothing":
                self._judge_empty(own)
            elif not self._is_derived(own):
                self._judge_moment(own)
                for oddity in own.section.oddities:
                    self._judge_oddity(own, oddity)
                self._judge_lacks(own)
            has_found = len(self._verdict.findings) + len(self._warnings.findings) > before
            if has_found or (own.section.compared and own.section.holds != "nothing"):
                self._verdict.judged += own.section.compared
                judged.add(own.file.path or id(own.file))
        return len(judged)

    def _add(
        self, own: _Saved, is_sure: bool, kind: str, why: Cause | None = None, /, **values: object
    ) -> None:
        finding = Finding.of(kind, ("saved", own.file.steps, own.title), **values)  # type: ignore[arg-type]
        into = self._verdict if is_sure else self._warnings
        self._script.add(into, finding, own.file.line, why, own.rank)

    def _note(self, own: _Saved, words: str) -> None:
        """It goes by the line, so that a long job's saves share a note."""
        part = f"{own.section.name!r} in " * bool(own.section.name)
        self._verdict.note(f"{part}the save at {own.file.line} {words}")

    def _beside(self, own: _Saved) -> list[_Saved]:
        """The other sections of this step that have the same weights, as training left them."""
        names = set(own.section.held)
        others = (other for other in self._good if other.whole != own.whole or not own.file.path)
        return [o for o in others if o is not own and not names.isdisjoint(o.section.held)]

    def _is_derived(self, own: _Saved) -> bool:
        """Gradients, masks and the like go by the names of the weights too."""
        if own.section.holds not in ("unlike", "initial", "untrained", "near"):
            return False
        is_average = own.section.holds == "unlike" and own.is_called(_AVERAGE)
        is_average &= all(oddity.way != "not_finite" for oddity in own.section.oddities)
        if is_derived := own.is_called(_DERIVED) or is_average:
            self._note(own, "holds other values than the weights, as its name says")
        return is_derived

    def _judge_moment(self, own: _Saved) -> None:
        section, beside = own.section, self._beside(own)
        if section.holds == "near":
            self._note(own, "is no further from the trained weights than an average could be")
        elif section.holds == "other" and not any(each.section.compared for each in self._all):
            self._note(own, "holds nothing that can be compared with a weight")
        # One line that saves each of a job's models has not mistaken one for another.
        if any(other.file.site == own.file.site for other in beside):
            return
        if section.holds == "snapshot":
            is_recent = own.file.is_async or section.taken_at == own.file.steps
            if section.was_evaluated or is_recent or own.is_called(_BEST):
                self._note(own, "holds a snapshot that was taken earlier")
            elif not own.is_called(_AVERAGE):
                self._add(own, False, "saves_older", earlier=section.taken_at)
        elif section.holds in ("initial", "untrained"):
            may_wait = own.is_called(_AVERAGE) or own.is_called(_BEST)
            if own.is_called(_FIRST) or (may_wait and beside):
                return
            kind = "saves_initial" if section.holds == "initial" else "saves_untrained"
            self._add(own, not (beside or may_wait), kind, cause("other_copy_saved"))

    def _judge_empty(self, own: _Saved) -> None:
        if any(file.has_shapes for file in self._files if file is own.file or not own.section.held):
            return
        if oddities := own.section.oddities:
            why = cause("shards_not_gathered")
            self._add(own, True, "saves_placeholders", why, keys=some(oddities[0].keys))
            return
        name = own.section.name or own.file.path.rpartition("/")[2]
        is_alone = not any(other.section.compared for other in self._all)
        # Beside the weights, a file for whatever else is trained may well be empty.
        is_named = bool(_WEIGHTS.search(name) if is_alone else _ONLY_WEIGHTS.fullmatch(name))
        is_meant = is_named or (is_alone and own.file.follows_state_dict and own.file.path)
        if is_meant and not any(other.file is own.file for other in self._good):
            self._add(own, is_alone and is_named, "saves_nothing", cause("keys_filtered"))

    def _judge_oddity(self, own: _Saved, oddity: Unlike) -> None:
        way, key = oddity.way, oddity.keys[0]
        keys = some([k for each in own.section.oddities if each.way == way for k in each.keys])
        if way in _DAMAGE:
            self._add(own, True, "saves_changed", what=_DAMAGE[way], keys=keys)
        elif way in ("far", "off"):
            is_all = own.section.holds == "unlike"
            if not (is_all and (own.is_called(_BEST) or own.is_called(_FIRST))):
                what = f"values that are {oddity.size:.2g} of their norm from the trained ones"
                is_sure = way == "far" and not (is_all and self._beside(own))
                if is_sure or not (own.file.is_async or own.is_called(_AVERAGE)):
                    self._add(own, is_sure, "saves_changed", what=what, keys=keys)
        elif way == "initial_buffers":
            self._add(own, False, "saves_changed", what="the initial values", keys=keys)
        elif way == "older" and not own.file.is_async:
            self._add(own, True, "saves_mixed", keys=keys)
        elif way == "swapped":
            self._add(own, True, "saves_swapped", key=key, other=oddity.other)
        elif way == "other_scale":
            self._add(own, True, "merged_wrongly", times=oddity.size, keys=keys)
        elif way in ("tied_merge", "tied_by_config"):
            # Some loaders keep two matrices that differ, whatever the config says.
            kind = "merged_into_tied" if way == "tied_merge" else "tied_by_config"
            why = cause("untie_first")
            self._add(own, way == "tied_merge", kind, why, key=key, other=oddity.other)
        elif way in ("unmerged", "beside_factors") and not self._is_a_checkpoint:
            self._add(own, way == "unmerged", "not_merged", cause("merge_first"), keys=keys)

    def _judge_lacks(self, own: _Saved) -> None:
        shards = [other for other in self._all if other.whole == own.whole and own.file.path]
        shards = shards if (shard := SHARD.search(own.file.path)) else [own]
        if shard and len({other.file.path for other in shards}) < int(shard[1]):
            return  # the rest is written by another rank, or at another step
        together = {name for other in self._parts(own, shards) for name in other.section.held}
        lacks = [lack for lack in own.section.lacks if lack.name not in together]
        if not lacks or any(file.has_shapes for file in self._files if file is own.file):
            return
        if 2 * sum(o.section.strange for o in shards) >= sum(lack.elements for lack in lacks):
            self._note(own, f"has {self._names(lacks)} in another form, if at all")
            return
        is_meant = bool(shard) or own.is_called(_WEIGHTS) or own.is_called(_CHECKPOINT)
        if not is_meant and own.section.compared <= len(lacks):
            self._note(own, "holds a few chosen weights")
            return
        elsewhere = {name for other in self._good for name in other.section.held}
        lost = [lack for lack in lacks if not (lack.was_held or lack.name in elsewhere)]
        # Such a section is an average or a derived value as often as it is a model.
        is_in_file = any(other.file is own.file for other in self._beside(own))
        if lost or not (own.section.is_a_part or is_in_file):
            is_sure = not own.section.is_a_part and any(not lack.is_buffer for lack in lost)
            words = "" if lost else " and another file holds"
            names = self._names(lost or lacks)
            self._add(own, is_sure, "saves_too_little", names=names, elsewhere=words)

    def _parts(self, own: _Saved, shards: Sequence[_Saved]) -> Iterator[_Saved]:
        """Its shards, and the sections that complete it rather than repeat it."""
        yield from shards
        names = {name for each in shards for name in each.section.held}
        for other in self._good:
            if not (names and names <= set(other.section.held)):
                yield other

    def _names(self, lacks: Sequence[Absent]) -> str:
        return some([lack.name.partition(":")[2] for lack in lacks])
