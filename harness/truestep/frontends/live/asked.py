"""From a run's settings to the plain record of what it was asked to judge."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from truestep.results.operators.required import Requirement
from truestep.results.report.gaps import Asked, JudgedPlace, Setting
from truestep.runs.planning.selection import Selection
from truestep.runs.planning.settings import Settings
from truestep.runs.running.run import Run

_READ_BY_CHECKS = {
    "corpus": "only the convergence suite reads it, at --truestep-level full",
    "wandb": "only the convergence suite logs there, at --truestep-level full",
    "profile": "only benchmarks and the convergence suite write profiles",
}


@dataclass(frozen=True)
class Narrowing:
    """How the user kept a run to some of its cases."""

    means: tuple[str, ...] = ()
    """Each means of narrowing in words, such as `-k`."""
    is_picked: bool = False
    judged_before: frozenset[str] = frozenset()
    typed_options: frozenset[str] = frozenset()
    """The keys of the target options that are on the command line."""
    benchmarks_left_out: int = 0

    def sets_aside(self, key: str) -> bool:
        """Whether the narrowing excuses the run from using the option `key`.

        An option that is typed beside `-k` is meant for this run; a settings file's is not.
        """
        if self.is_picked or ("--benchmark-skip" in self.means and key == "profile"):
            return True
        if "--benchmark-only" in self.means and key in ("corpus", "wandb"):
            return True
        return bool({*self.means} - {"--benchmark-skip"}) and key not in self.typed_options


def lists_in(settings: Settings) -> list[Path]:
    """The files that list required operators."""
    return [given.folder / Path(given.text).expanduser() for given in settings.operator_lists]


def asked_of(
    run: Run, narrowing: Narrowing, is_stopped: bool, required: Sequence[Requirement] = ()
) -> Asked:
    named = {text.strip().lower().removesuffix(":") for text in run.settings.targets}
    places = [JudgedPlace(s.name) for s in run.selections if s.name in named]
    places += [JudgedPlace(s.selection.name, s.config.name, s.name in named) for s in run.scopes]
    own = run.workloads.own
    is_typed = any(given.is_typed for given in run.settings.operator_lists)
    is_aside = narrowing.is_picked or "--benchmark-only" in narrowing.means
    return Asked(
        places,
        workloads={name: own[name].title if name in own else name for name in run.chosen},
        settings=[s for selection in run.selections for s in _settings(run, selection, narrowing)],
        cases=run.settings.cases,
        accepted=run.settings.accepted_gaps,
        is_narrowed=bool({*narrowing.means} - {"--benchmark-skip"}),
        is_picked=narrowing.is_picked,
        judged_before=narrowing.judged_before,
        is_stopped=is_stopped,
        benchmarks_left_out=narrowing.benchmarks_left_out,
        operators=required,
        may_skip_operators=is_aside or (narrowing.sets_aside("operators") and not is_typed),
    )


def _settings(run: Run, selection: Selection, narrowing: Narrowing) -> Iterator[Setting]:
    name, given = selection.name, selection.options
    reasons = {key: why for key, why in _READ_BY_CHECKS.items() if given.get(key)}
    for option in selection.target.options:
        if option.configs and given.get(option.name) != option.default:
            users = " and ".join(f"{name}:{config}" for config in option.configs)
            reasons[option.name] = f"it is for {users}, of which no case ran"
    for key, why in reasons.items():
        yield Setting(name, key, why, is_set_aside=narrowing.sets_aside(key))
    is_aside = narrowing.is_picked or "--benchmark-only" in narrowing.means
    if run.settings.save_to:
        yield Setting(name, "save_to", "no case kept a checkpoint there", is_set_aside=is_aside)
    if run.settings.resume_from:
        why = "no case resumed a checkpoint from there"
        yield Setting(name, "resume_from", why, is_set_aside=is_aside)
    if run.settings.soak:
        why = "no case of operators::test_soak ran"
        yield Setting(name, "soak", why, is_set_aside=is_aside)
    if run.settings.require_hardware:
        yield Setting(name, "require_hardware", "no case gave a verdict on the real device")
    for config in selection.configs:
        for key, why in config.unjudged.items():
            yield Setting(name, key, why, is_declared=True)
