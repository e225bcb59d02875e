"""One guarded command from start to end. Whatever goes wrong in here, the job goes on."""

from __future__ import annotations

import contextlib
import dataclasses
import sys
import time
import traceback
from collections.abc import Callable, Iterator

from truestep.codec import encode
from truestep.errors import SetupError, Unsupported, WorkerError
from truestep.findings.timeline import Timeline
from truestep.protocol.channel import Channel
from truestep.protocol.guarded import STEPS, JudgeLook, LookVerdict, Pulse
from truestep.protocol.watched import WatchSettings
from truestep.results.storage.records import now
from truestep.runs.planning import capacity
from truestep.runs.running.cleanup import Tenancy, sweep
from truestep.runs.running.process import Worker
from truestep.runs.running.waits import heartbeat
from truestep.runs.running.workdir import Workdir, new_run_folder
from truestep.watch.outside import text
from truestep.watch.outside.aside import Store
from truestep.watch.outside.guard import orphan
from truestep.watch.outside.guard.findings import Findings
from truestep.watch.outside.guard.job import GuardedJob
from truestep.watch.outside.guard.looks import FinishedLook, Looks
from truestep.watch.outside.injection import Injection
from truestep.watch.outside.judging import start_reference
from truestep.watch.outside.request import Watch
from truestep.watch.outside.tree import Tree
from truestep.watch.outside.trouble import why_unguarded
from truestep.watch.outside.verdict import Link, Watched
from truestep.watch.outside.watch import Watcher
from truestep.watch.writes.start import SETTINGS

_POLL_SECONDS = 0.5
_SHARE_OF_MEMORY = 0.25
_JUDGING_SECONDS = 3600.0
_MOST_RESTARTS = 3
_LEAST_WRITE_SECONDS, _WRITE_SHARE = 2, 0.001
_MOST_TIMELINES = 16


def guard(
    watcher: Watcher, watch: Watch, show: Callable[[Watched], None], outputs: list[str]
) -> Watched:
    """`show` gets the verdict so far, now and then, and writes it to the files `outputs`."""
    run = new_run_folder(watcher.root)
    tenancy = Tenancy(run, [sys.executable, "-m", orphan.__name__, str(run), *outputs])
    try:
        sweep(run.parent)
        workdir = Workdir(run, "guard")
        with workdir.watching_space():
            guarding = _Guarding(watcher, watch, workdir, show)
        return guarding.carry_out()
    finally:
        tenancy.end()


class _Guarding:
    def __init__(
        self, watcher: Watcher, watch: Watch, workdir: Workdir, show: Callable[[Watched], None]
    ) -> None:
        self._watcher, self._watch, self._workdir, self._show = watcher, watch, workdir, show
        self._injection = Injection(workdir, watcher.stacks, watch.env or {}, {}, diverts=False)
        self._channel = channel = Channel(workdir.run / orphan.COMMAND)
        channel.folder.mkdir(parents=True)
        memory = int(watch.memory or _SHARE_OF_MEMORY * capacity.free_memory())
        settings = WatchSettings(watch.steps, memory, stacks=tuple(watcher.stacks))
        own = {"shows_tokens": watch.show_tokens, "budget": watch.budget}
        channel.put("settings", encode(dataclasses.replace(settings, **own)))  # type: ignore[arg-type]
        channel.put("guarded", None)
        channel.put("heartbeat", None)
        if watch.stop:  # which has to know of saves
            (store := Store(workdir.run, "command")).open()
            channel.put(SETTINGS, (str(store.folder), str(watch.project), False))
        self._kept = workdir.root / "guard" / f"{time.strftime('%Y%m%d-%H%M%S')}-{workdir.run.name}"
        self._looks, self._tree = Looks(channel.folder), Tree(channel.folder)
        self._findings = Findings(watcher.known, watch.strict, self._kept, self._tell)
        self._worker: Worker | None = None
        self._starts, self._cpu_seconds, self._next_write = 0, 0.0, 0.0
        self._started, self._began = now(), time.monotonic()
        self._broken, self._was_stopped = "", False

    def _tell(self, line: str) -> None:
        self._watcher.tell(self._watcher.secrets.mask(line))

    def carry_out(self) -> Watched:
        words = self._injection.words(self._watch.command)
        job = GuardedJob(words, self._watch.cwd, self._injection.environment(self._channel.folder))
        self._tree.adopt(job.pid)
        beating, status = heartbeat(self._channel), None
        try:
            while (status := job.wait(_POLL_SECONDS)) is None or self._goes_on(status):
                with self._harmlessly(beating.set):
                    self._attend(has_ended=False)
            with self._harmlessly(beating.set):
                self._attend(has_ended=True)
        except KeyboardInterrupt as stop:
            self._broken = f"guard was stopped by {stop.args[0] if stop.args else 'Ctrl-C'}"
        finally:
            beating.set()
            self._stop_reference()
            job.close()
        self._findings.settle()
        return dataclasses.replace(
            self._verdict(is_over=True), job_status=0 if self._was_stopped else status or 0
        )

    def _goes_on(self, status: int) -> bool:
        """Whether a job outlives its command, as after `nohup python train.py &`."""
        if goes_on := not status and self._tree.goes_on_in_the_background():
            time.sleep(2 * _POLL_SECONDS)
        return goes_on

    @contextlib.contextmanager
    def _harmlessly(self, stop_beating: Callable[[], None]) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if isinstance(error, OSError):
                self._broken = f"guard cannot write its files ({error.strerror})"
            elif isinstance(error, (WorkerError, SetupError, Unsupported)):
                self._broken = f"looks could not be judged: {str(error).splitlines()[0]}"
            else:
                self._broken = f"guard broke, which is a fault of truestep: {error!r}"
                self._keep_log(traceback.format_exc())
            stop_beating()
            self._stop_reference()
            with contextlib.suppress(OSError):
                self._channel.drop("heartbeat")
            self._tell(f"{self._broken}; the job goes on")

    def _attend(self, has_ended: bool) -> None:
        if self._broken:
            return
        for own in self._looks.ready(has_ended):
            self._judge(own)
            if self._watch.stop and self._findings.has_failed and not has_ended:
                return self._stop_the_job()
        if self._looks.processes and not (self._starts or has_ended):
            self._reference()  # it takes seconds to start
        is_due = time.monotonic() > self._next_write or self._findings.has_news
        if is_due and self._findings.courses and not has_ended:
            began, self._findings.has_news = time.process_time(), False
            with contextlib.suppress(SetupError):  # the disk may have room again at the end
                self._show(self._verdict(is_over=False))
            pause = max(_LEAST_WRITE_SECONDS, (time.process_time() - began) / _WRITE_SHARE)
            self._next_write = time.monotonic() + min(pause, 60)

    def _stop_the_job(self) -> None:
        self._was_stopped = True
        self._tell("ending the job outside a save, since --stop was given")
        try:
            self._tree.park()
        finally:
            self._tree.end()

    def _reference(self) -> Worker:
        if self._worker is None or not self._worker.alive:
            self._starts, self._cpu_seconds = self._starts + 1, 0.0
            process = next(iter(self._looks.processes.values()))
            where = self._injection.boot, self._workdir.new("workers")
            self._worker = start_reference(process, *where, lambda _: None, is_beside_a_job=True)
        return self._worker

    def _stop_reference(self) -> None:
        if self._worker:
            self._worker.stop(force=True)

    def _ask(self, request: JudgeLook) -> LookVerdict:
        while True:
            try:
                worker = self._reference()
                return worker.receive(worker.send(request), _JUDGING_SECONDS)[0]
            except WorkerError:
                if self._starts > _MOST_RESTARTS:
                    raise

    def _judge(self, own: FinishedLook) -> None:
        self._watcher.secrets.learn(own.first_process.command)
        course = self._findings.course_of(own)
        verdict = self._ask(course.request(own))
        self._findings.take(own, verdict)
        used, before = verdict.seconds + time.process_time(), self._cpu_seconds
        self._cpu_seconds, is_of_steps = used, own.look.kind == STEPS
        if before and "start" not in own.look.reasons:
            course.judged = dataclasses.replace(
                course.judged,
                seconds=course.judged.seconds + (used - before) / own.first_process.ranks,
                looks=course.judged.looks + is_of_steps,
            )
        if course.doubts and is_of_steps:
            course.judged = dataclasses.replace(course.judged, doubts=course.judged.doubts + 1)
        course.put_away(own, verdict)
        with contextlib.suppress(OSError):
            Channel(self._looks.jobs[own.job][0]).put("judged", encode(course.judged))

    def _keep_log(self, lines: str) -> None:
        with contextlib.suppress(OSError):
            self._kept.mkdir(parents=True, exist_ok=True)
            with (self._kept / "truestep.log").open("a", encoding="utf-8") as log:
                log.write(lines)

    def _timelines(self) -> Iterator[Timeline]:
        for job, course in self._findings.courses.items():
            pulses = list(map(self._looks.pulse, self._looks.jobs[job]))
            lost = min((own for own in pulses if own.unguarded_from), key=_since, default=None)
            pulse = dataclasses.replace(lost or pulses[0], spent=pulses[0].spent)
            if self._broken and not (lost and lost.unguarded_from <= course.last_judged):
                since = course.last_judged + 1
                pulse = dataclasses.replace(pulse, unguarded_from=since, why=self._broken)
            yield course.timeline(pulse)

    def _verdict(self, is_over: bool) -> Watched:
        timelines, processes = list(self._timelines()), list(self._looks.processes.values())
        links = self._findings.links(tuple(dict.fromkeys(text.unguarded(timelines))), is_over)
        if not any(own.looks for own in timelines):
            pulses = map(self._looks.pulse, self._looks.processes)
            why = self._broken or next((own.why for own in pulses if own.why), "")
            why = why_unguarded(self._channel.folder, processes, why)
            links = {name: Link(name, "error", why) for name in links}
        if is_over and (log := self._channel.folder / "recorder.log").exists():
            self._keep_log(log.read_text(encoding="utf-8", errors="replace"))
        remarks = ["the job was ended at its first failure, by --stop"] * self._was_stopped
        return Watched(
            self._watch,
            self._started,
            time.monotonic() - self._began,
            links,
            processes,
            list(self._kept.glob("*.log")),
            remarks,
            is_complete=is_over,
            timelines=timelines[-_MOST_TIMELINES:],
        )


def _since(pulse: Pulse) -> int:
    return pulse.unguarded_from
