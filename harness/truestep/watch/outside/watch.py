"""One watch from start to end: run each command once, judge the records, and remove them."""

from __future__ import annotations

import dataclasses
import os
import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path

from truestep.errors import SetupError, Unsupported, WorkerError
from truestep.protocol.watched import (
    JudgeScript,
    LinkVerdict,
    Process,
    WatchSettings,
)
from truestep.results.storage.known import KnownFailure
from truestep.results.storage.records import now
from truestep.results.storage.secrets import Secrets
from truestep.runs.planning import capacity
from truestep.runs.running.cleanup import Tenancy, sweep
from truestep.runs.running.workdir import Workdir, new_run_folder
from truestep.watch.outside import jobs, text, tree
from truestep.watch.outside.aside import SetAside, Store
from truestep.watch.outside.injection import Injection
from truestep.watch.outside.judging import entries_for, keep_repeats, start_reference
from truestep.watch.outside.request import Command, Watch, as_line
from truestep.watch.outside.script import CommandRunner, HowItEnded, Ran
from truestep.watch.outside.trackers import Trackers
from truestep.watch.outside.trouble import trouble
from truestep.watch.outside.verdict import Link, Watched, case_id, sort_link

_SHARE_OF_MEMORY = 0.8
_JUDGING_SECONDS = 24 * 3600.0
_OVERLAP = "it must go on from a checkpoint of the first command, and have a step left to take"


@dataclasses.dataclass(frozen=True)
class Watcher:
    root: Path
    """The work folder."""
    stacks: Sequence[str]
    known: Sequence[KnownFailure]
    tell: Callable[[str], None]
    """Shows the user a line at once."""
    secrets: Secrets
    """The secrets to mask, which gain those of each command and of each process that trains."""

    def watch(self, watch: Watch, label: str = "") -> Watched:
        """`label` is that of its cases, for known failures that name it."""
        self.secrets.learn(*watch.commands, env=watch.env)
        run = new_run_folder(self.root)
        tenancy = Tenancy(run, [sys.executable, "-m", tree.__name__, str(run / "commands")])
        try:
            sweep(run.parent)
            workdir = Workdir(run, "watch")
            with workdir.watching_space():
                return _Watching(self, watch, workdir, label).carry_out()
        finally:
            tenancy.end()


class _Watching:
    def __init__(self, watcher: Watcher, watch: Watch, workdir: Workdir, label: str) -> None:
        self._watcher, self._watch, self._workdir, self._label = watcher, watch, workdir, label
        given = watch.env or {}
        self._trackers = Trackers({**os.environ, **given}, " ".join(map(as_line, watch.commands)))
        ours = self._trackers.variables
        self._injection = Injection(workdir, watcher.stacks, given, ours, not watch.allow_writes)
        self._kept = workdir.root / "watch" / f"{time.strftime('%Y%m%d-%H%M%S')}-{workdir.run.name}"
        self._kept.mkdir(parents=True)
        self._runs: dict[str, Ran] = {}
        self._stores: dict[str, Store] = {}
        self._broken: dict[str, str] = {}
        """By link, what went wrong with the command or the judge that it needs."""

    def carry_out(self) -> Watched:
        started, began, watch = now(), time.monotonic(), self._watch
        names = watch.links
        judged: Mapping[str, LinkVerdict] = {}
        try:
            problem = self._run_commands()
        except BaseException:
            for line in text.files(self._set_aside()):
                self._tell(line)
            raise
        set_aside = self._set_aside()
        if problem:
            self._broken = dict.fromkeys(names, problem)
        else:
            try:
                judged = self._judge()
            except (WorkerError, Unsupported, SetupError) as error:
                self._broken = dict.fromkeys(names, f"the record could not be judged: {error}")
        links = {name: self._link(name, judged.get(name)) for name in names}
        logs = [ran.log for ran in self._runs.values()]
        remarks = list(self._remarks(links)) if judged else []
        seconds = time.monotonic() - began
        outside = set_aside, self._trackers.line()
        return Watched(watch, started, seconds, links, self._processes, logs, remarks, *outside)

    def _set_aside(self) -> list[SetAside]:
        folders = {name: "saved" if name == "command" else f"saved-{name}" for name in self._stores}
        project = self._watch.project
        return [own.set_aside(self._kept / folders[n], project) for n, own in self._stores.items()]

    def _run_commands(self) -> str:
        """Return what went wrong with the first. Where another fails, only its link is lost."""
        watch = self._watch
        memory = watch.memory or _SHARE_OF_MEMORY * capacity.free_memory()
        stacks, is_compared = tuple(self._watcher.stacks), bool(watch.comparisons)
        usual = WatchSettings(watch.steps, int(memory), compared=is_compared, stacks=stacks)
        first = dataclasses.replace(
            usual,
            compiles=not watch.compiled,
            one_more=watch.resume is not None,
            shows_tokens=watch.show_tokens,
        )
        usual = dataclasses.replace(usual, replayed=False)  # only the first command has links
        if problem := self._run("command", "the command", watch.command, first):
            return problem
        others: list[tuple[str, str, Command, WatchSettings]] = []
        if watch.resume is not None:
            resumed = dataclasses.replace(usual, compared=False)
            others.append(("resume", "the command of --resume", watch.resume, resumed))
        if watch.same_as is not None:
            others.append(("same-as", "the command of --same-as", watch.same_as, usual))
        if watch.compiled and not any(process.calls_compile for process in self._processes):
            self._broken["same-as"] = "the script compiles nothing; switch its torch.compile on"
        elif watch.compiled:
            others.append(("same-as", "the compiled run", watch.command, usual))
        for link, title, command, settings in others:
            if problem := self._run(link, title, command, settings):
                ran = self._runs[link]
                is_idle = link == "resume" and ran.ending is HowItEnded.BY_ITSELF and not ran.status
                self._broken[link] = problem.replace("\n", f"; {_OVERLAP}\n", is_idle)
        return ""

    def _run(self, name: str, title: str, command: Command, settings: WatchSettings) -> str:
        folder = self._workdir.run / "commands" / name
        # A resume needs the first command's saves. A comparison must start as that one did.
        owner = "command" if name == "resume" else name
        for other in self._stores.values() if owner not in self._stores else ():
            other.withdraw()
        store = self._stores.setdefault(owner, Store(self._workdir.run, owner))
        script = CommandRunner(self._watch, self._injection, folder, store, self._tell)
        log = self._kept / f"{name}.log"
        try:
            ran = self._runs[name] = script.run(title, command, settings, log)
        except KeyboardInterrupt:
            self._watcher.tell(f"{title} has been ended; its log is {log}")
            raise
        self._watcher.secrets.learn(*(process.command for process in ran.processes.values()))
        return trouble(ran, self._watch.timeout, store.is_used)

    def _tell(self, line: str) -> None:
        self._watcher.tell(self._watcher.secrets.mask(line))

    @property
    def _processes(self) -> list[Process]:
        return list(self._runs["command"].processes.values())

    def _judge(self) -> Mapping[str, LinkVerdict]:
        folders = {name: ran.folder for name, ran in self._runs.items() if name not in self._broken}
        request = JudgeScript(folders["command"], folders.get("resume"), folders.get("same-as"))
        where = self._injection.boot, self._workdir.new("workers")
        worker = start_reference(self._processes[0], *where, self._watcher.tell)
        try:
            return worker.receive(worker.send(request), _JUDGING_SECONDS)[0].links
        finally:
            worker.stop(force=True)

    def _entries(self, name: str) -> list[KnownFailure]:
        return entries_for(name, self._watcher.known, self._processes, self._label)

    def _link(self, name: str, judged: LinkVerdict | None) -> Link:
        if name in self._broken or judged is None:
            return Link(name, "error", self._broken.get(name, "the reference said nothing of it"))
        if name == "update" and (missing := tuple(jobs.missing_updates(self._runs["command"]))):
            judged = dataclasses.replace(judged, gaps=(*judged.gaps, *missing))
        link = sort_link(name, judged, self._entries(name), self._watch.strict)
        where = self._runs["command"].folder, self._kept / name, self._processes[0].python
        return dataclasses.replace(link, repeats=list(keep_repeats(judged.scripts, *where)))

    def _remarks(self, links: Mapping[str, Link]) -> Iterator[str]:
        yield from jobs.remarks(self._runs["command"])
        met = {entry.origin for link in links.values() for _, entry in link.known}
        passed = (name for name, link in links.items() if link.outcome == "passed")
        idle = {entry.origin: name for name in passed for entry in self._entries(name)}
        # Among the scripts of a pytest run, an entry may be meant for another.
        for origin, name in idle.items() if not self._label else ():
            if origin not in met:
                yield f"a known failure now passes ({origin}): {case_id(name)}"
