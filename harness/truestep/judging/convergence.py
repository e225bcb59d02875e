"""A long run on real text, from the corpus to the verdict."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from truestep.errors import SetupError, Unsupported
from truestep.judging.device import Device
from truestep.judging.progress import Bar, Listener, WandbLog, following
from truestep.protocol.feed import Point, mean_loss
from truestep.spec import RunSpec
from truestep.trace import Trace
from truestep.workloads.corpus import Corpus

__tracebackhide__ = True


def assert_converges(
    device: Device, spec: RunSpec, *, evaluate_every: int, resume_after: int
) -> None:
    """Over `spec.total_steps` the losses stay in the band of CPU runs, and really fall.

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
    if device.config.has("evaluation"):
        device.graphs.add((spec.graph(), "evaluation"))
    else:
        evaluate_at = []
        device.notes.append(f"{device.name} offers no evaluation, so it has no validation curve")
    with _watched(device, spec) as feed:
        start = device.train(spec, steps=0)
        _require_whole_schedule(start)
        points = _train(device, start, resume_after, evaluate_at, feed)
        device.judge(
            f"{steps} steps with CPU runs from the same start",
            "truestep.reference.band:judge_band",
            start,
            points=points,
            resumed_after=resume_after,
            feed=str(feed),
        )


def _bring_corpus(device: Device, spec: RunSpec) -> None:
    if not (given := device.options.get("corpus")):
        return
    corpus = Corpus.read(Path(given).expanduser())
    # Through the work folder, which is all that the worker can be sure to see.
    folder = device.workdir.new("corpora")
    corpus.write(folder)
    device.give_workload(spec.workload, folder=str(folder))
    vocabulary = corpus.vocabulary
    device.notes.append(
        f"the corpus {given} gave {len(corpus.train):,} training and {len(corpus.validation):,} "
        f"validation tokens, with {len(vocabulary):,} different ids up to {vocabulary[-1]}"
    )


def _require_whole_schedule(start: Trace) -> None:
    declared = start.numerics.rate_factors
    if declared and len(declared) < start.spec.total_steps:
        raise Unsupported(f"its own scheduler's rates are declared for {len(declared)} steps only")


def _train(
    device: Device, start: Trace, resume_after: int, evaluate_at: Sequence[int], feed: Path
) -> list[Point]:
    spec, common = start.spec, {"evaluate_at": evaluate_at, "feed": str(feed)}
    # Inside the trace, so that it is kept with a failure and deleted otherwise.
    root = start.folder / f"checkpoints{feed.name}"
    root.mkdir()
    before = device.request(
        spec, "long_run:train", first=0, last=resume_after, save_under=str(root), **common
    )
    after = device.request(
        spec.with_other_weights(),
        "long_run:train",
        first=resume_after,
        last=spec.total_steps,
        load=before[0]["checkpoint"],
        **common,
    )
    return [*_over_ranks(before), *_over_ranks(after)]


def _over_ranks(replies: Sequence[Any]) -> Iterator[Point]:
    for same in zip(*(reply["points"] for reply in replies)):
        curve, step, _ = same[0]
        yield Point(curve, step, mean_loss([loss for _, _, loss in same]))


@contextlib.contextmanager
def _watched(device: Device, spec: RunSpec) -> Iterator[Path]:
    """Give the folder in which workers announce their losses."""
    feed = device.workdir.new("feeds")
    feed.mkdir(parents=True)
    bar, log = Bar(device.workdir, device.name, spec.total_steps), None
    listeners: list[Listener] = [bar]
    if project := device.options.get("wandb"):
        config = {**spec.to_json(), "backend": dataclasses.asdict(device.backend)}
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
