"""How far each job of a command got, in the words of the verdict."""

from __future__ import annotations

from collections.abc import Iterator

from truestep.findings.phrases import count
from truestep.protocol.watched import exit_status, has_parked, jobs_of
from truestep.watch.outside.script import HowItEnded, Ran
from truestep.watch.outside.trouble import how_it_ended


def missing_updates(ran: Ran) -> Iterator[str]:
    """The gaps of `update`. A job that finishes without an error may make fewer, but not none."""
    trained = {own: p for own, p in ran.processes.items() if p.steps or has_parked(own)}
    for job in (jobs := jobs_of(trained)):
        short = [(p.updates, own) for own, p in job.items() if p.updates < ran.asked]
        short = [(made, own) for made, own in short if not made or exit_status(own) != 0]
        for made, own in sorted(short)[:1]:
            why = "the process was ended or killed first"
            if (has_parked(own) and job[own].steps > made) or exit_status(own) == 0:
                why = "the other steps were skipped or had a rate of zero"
            elif exit_status(own):
                why = how_it_ended(own)
            which = f" of `{job[own].title}`" * (len(jobs) > 1)
            yield f"{ran.asked - made} of the {count(ran.asked, 'update')}{which}, since {why}"


def remarks(ran: Ran) -> Iterator[str]:
    """The notes on which jobs were judged, and which were not."""
    jobs = [next(iter(job.values())) for job in jobs_of(ran.processes)]
    jobs = [job for job in jobs if job.passes or job.steps]
    for job in jobs if len(jobs) > 1 else ():
        done = f"judged on {count(job.updates, 'update')}"
        done = done if job.steps else "not judged, since it never stepped"
        yield f"of {len(jobs)} jobs, `{job.title}` is {done}"
    made = max(process.updates for process in ran.processes.values())
    if 0 < made < ran.asked and ran.ending is HowItEnded.BY_ITSELF:
        yield f"the command ended by itself after {made} of the {ran.asked} updates asked for"
    for what in ran.left_out:
        yield f"not judged, since the command was ended first: {what}"
