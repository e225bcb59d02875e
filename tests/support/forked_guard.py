"""Guard a function in forked processes, and judge its looks here as `truestep guard` does."""

import atexit
import os
import time
from dataclasses import dataclass, field

from forked_watch import run_rank

from truestep.codec import encode
from truestep.protocol.channel import Channel
from truestep.protocol.watched import WatchSettings
from truestep.watch.inside.guard.budget import Budget
from truestep.watch.inside.guard.plans import Plans
from truestep.watch.outside.guard.findings import Findings
from truestep.watch.outside.guard.looks import Looks
from truestep.worker.looks import verdict_on


@dataclass
class Guarded:
    links: dict
    timeline: object
    told: list = field(default_factory=list)

    @property
    def outcome(self):
        """Such as `combine:stale ?loop:batch_repeats ~backward`: a failure, a warning and a gap."""
        words = []
        for name, link in self.links.items():
            words += [f"{name}:{finding.kind}" for finding in link.failures]
            words += [f"?{name}:{finding.kind}" for finding in link.warnings]
            words += [f"~{name}"] * link.is_left_out
        return " ".join(dict.fromkeys(words))

    @property
    def findings(self):
        return [own for link in self.links.values() for own in (*link.failures, *link.warnings)]


def _by_steps(every):
    """In place of the clock: a look for each sign, and one after so many plain steps."""
    choose = Plans._choose

    def at_every_step(plans, now):
        choose(plans, now)
        plans._next_choice = plans._next_poll = 0

    def allows(budget, now, reasons):
        budget.asked = getattr(budget, "asked", 0) + 1
        is_due = bool(reasons) or budget.asked > every
        budget.asked *= not is_due
        return is_due

    Plans._choose, Budget.allows, Budget.step_seconds = at_every_step, allows, 1.0
    listen = Plans._listen_to_the_ranks
    Plans._listen_to_the_ranks = lambda plans, now: (
        listen(plans, now),
        vars(plans).update(_next_poll=0),
    )


def record(folder, train, ranks=1, every=4):
    def whole():
        _by_steps(every)
        train()
        atexit._run_exitfuncs()

    def child(rank):
        atexit._clear()
        run_rank(folder, whole, rank, ranks)

    folder.mkdir(parents=True)
    Channel(folder).put("settings", encode(WatchSettings(budget=0.02)))
    Channel(folder).put("heartbeat", time.time())
    for pid in [os.fork() or child(rank) for rank in range(ranks)]:
        assert not os.waitpid(pid, 0)[1], (folder / "log").read_text()[-3000:]
    assert not (folder / "recorder.log").exists(), (folder / "recorder.log").read_text()


def guard(folder, train, ranks=1, every=4):
    record(root := folder / "guarded", train, ranks, every)
    told, looks = [], Looks(root)
    findings = Findings((), False, folder / "kept", told.append)
    for own in looks.ready(has_ended=True):
        course = findings.course_of(own)
        findings.take(own, verdict := verdict_on(course.request(own)))
        assert "fault of truestep" not in repr(verdict)
        course.put_away(own, verdict)
    findings.settle()
    ((job, course),) = findings.courses.items()
    return Guarded(findings.links((), True), course.timeline(looks.pulse(job)), told)
