"""A long run on real text, from the corpus to the verdict."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Iterator
from pathlib import Path

from truestep.errors import SetupError, Unsupported
from truestep.protocol.requests import Plan, Resume
from truestep.runs.judging.device import Device
from truestep.runs.judging.progress import Bar, Listener, WandbLog, following
from truestep.spec import RunSpec
from truestep.trace import Trace
from truestep.workloads.corpus import Corpus

__tracebackhide__ = True


def assert_converges(
    device: Device, spec: RunSpec, *, evaluate_every: int, resume_after: int
) -> None:
    """Assert that over `spec.total_steps` the losses stay in the band of CPU runs, and really fall.

    After `resume_after` steps the run is saved, and a new trainer with other weights goes on
    from the checkpoint. The workload is `gpt_text` or `gpt_unit_text`.
    """
    steps = spec.total_steps
    if not (0 < resume_after < steps and evaluate_every > 0):
        raise SetupError(
            f"resume_after must lie inside the run's {steps} steps, and evaluate_every above 0"
        )
    if spec.loss_scaling == "dynamic" or spec.dropout:
        raise Unsupported("a CPU can follow neither a moving loss scale nor dropout for long")
    device.keeps_curves = True
    _bring_corpus(device, spec)
    evaluate_at = [*range(evaluate_every, steps, evaluate_every), steps]
    if not device.config.has("evaluation"):
        evaluate_at = []
        device.notes.append(f"{device.name} offers no evaluation, so it has no validation curve")
    with _watched(device, spec) as feed:

        def stretch(first: int, last: int) -> Plan:
            evaluate = tuple(step - first for step in evaluate_at if first < step <= last)
            return Plan(last - first, observe=False, evaluate=evaluate, validates=True, feed=feed)

        saving = dataclasses.replace(stretch(0, resume_after), save=(resume_after,))
        before = device.record(spec, saving)
        _require_whole_schedule(before)
        # The data goes on from where the checkpoint says, which is on trial too.
        resume = Resume.of(before.checkpoint)
        resuming = dataclasses.replace(stretch(resume_after, steps), resume=resume)
        after = device.record(spec.with_other_weights(), resuming)
        what = f"{steps} steps with CPU runs from the same start"
        device.judge(what, "band", before, after, feed=str(feed))


def _bring_corpus(device: Device, spec: RunSpec) -> None:
    if not (given := device.options.get("corpus")):
        return
    corpus = Corpus.read(Path(given).expanduser(), device.options.get("corpus_dtype", "uint16"))
    # Through the work folder, which is all that the worker can be sure to see.
    folder = device.workdir.new("corpora")
    corpus.write(folder)
    device.give_workload(spec.workload, folder=str(folder), dtype=corpus.dtype)
    vocabulary = corpus.vocabulary
    device.notes.append(
        f"the corpus {given} gave {len(corpus.train):,} training and {len(corpus.validation):,} "
        f"validation tokens, with {len(vocabulary):,} different ids up to {vocabulary[-1]}"
    )


def _require_whole_schedule(start: Trace) -> None:
    declared = start.numerics.rate_factors
    if declared and len(declared) < start.spec.total_steps:
        raise Unsupported(f"its own scheduler's rates are declared for {len(declared)} steps only")


@contextlib.contextmanager
def _watched(device: Device, spec: RunSpec) -> Iterator[Path]:
    """Give the folder in which workers announce their losses."""
    feed = device.workdir.made("feeds")
    bar, log = Bar(device.workdir, device.name, spec.total_steps), None
    listeners: list[Listener] = [bar]
    if project := device.options.get("wandb"):
        config = {**dataclasses.asdict(spec), "backend": dataclasses.asdict(device.backend)}
        log = WandbLog(project, f"{device.name}-{spec.label}", config, device.workdir.root)
        listeners.append(log)
    failed = True
    try:
        with following(feed, listeners):
            yield feed
        failed = False
    finally:
        bar.close()
        if log:
            log.close(failed)
            gap = f"; it is incomplete ({log.problem})" if log.problem else ""
            device.notes.append(f"a run of Weights & Biases is in {log.place}{gap}")
