"""What a suite is written with. Each assertion has the reference worker judge traces."""

from __future__ import annotations

from truestep.findings import Finding, Verdict
from truestep.findings.causes import CAUSES, Cause
from truestep.runs.judging.convergence import assert_converges
from truestep.runs.judging.damage import (
    assert_damage_is_refused,
    assert_foreign_is_refused,
    assert_saves_are_atomic,
)
from truestep.runs.judging.device import Device, device_of
from truestep.runs.judging.influence import assert_nothing_leaks
from truestep.runs.judging.judge import Mismatch
from truestep.runs.judging.kernels import for_the_suite
from truestep.runs.judging.memory import assert_memory_is_steady
from truestep.runs.judging.operators.builds import assert_built_operators_match
from truestep.runs.judging.operators.chance import assert_draws_are_random, assert_repeats_agree
from truestep.runs.judging.operators.sweep import sweep
from truestep.runs.judging.stopwatch import Stopwatch, Throughput
from truestep.runs.planning.scope import Scope, cases
from truestep.trace import Checkpoint, Trace

__all__ = [
    "Device",
    "Mismatch",
    "Scope",
    "Stopwatch",
    "Throughput",
    "assert_buffers_match",
    "assert_built_operators_match",
    "assert_converges",
    "assert_damage_is_refused",
    "assert_draws_are_random",
    "assert_dropout_works",
    "assert_evaluations_match",
    "assert_every_operator_matches",
    "assert_export_opens",
    "assert_foreign_is_refused",
    "assert_gradients_match",
    "assert_handed_over",
    "assert_loaded",
    "assert_loss_curve_matches",
    "assert_losses_close",
    "assert_masked",
    "assert_memory_is_steady",
    "assert_nothing_leaks",
    "assert_operators_match",
    "assert_repeats_agree",
    "assert_replicas_agree",
    "assert_same",
    "assert_saves_are_atomic",
    "assert_saves_change_nothing",
    "assert_that",
    "assert_updates_match",
    "cases",
]

__tracebackhide__ = True


def _judge(what: str, check: str, *traces: Trace, **settings: object) -> None:
    device_of(traces[0]).judge(what, check, *traces, **settings)


def assert_gradients_match(trace: Trace, whole_batch: bool = False) -> None:
    """The starting weights, and each step's loss and gradients, are the CPU's.

    With `whole_batch`, the CPU takes all of a step's rows in one pass.
    """
    what = "with one whole batch on the CPU" if whole_batch else ""
    _judge(what, "gradients", trace, whole_batch=whole_batch)


def assert_operators_match(trace: Trace, tour: bool = False) -> None:
    """Each operator call of the run's first step gives the right result for its own inputs.

    With `tour`, a set of other common operators is called on the same device, and judged instead.
    """
    logged = device_of(trace).logged(trace, for_the_suite(trace, tour))
    _judge("", "operators", logged)


def assert_every_operator_matches(trace: Trace) -> None:
    """On the device of this run, every operator is right on OpInfo's inputs and harder ones."""
    sweep(device_of(trace), trace)


def assert_buffers_match(trace: Trace) -> None:
    """Each step changes the buffers as it does on the CPU."""
    _judge("", "buffers", trace)


def assert_updates_match(trace: Trace, clipping_bites: bool = False) -> None:
    """Given the target's gradients, a CPU optimizer makes the same updates and state.

    With `clipping_bites`, some step's gradient must also have reached the threshold.
    """
    _judge("", "updates", trace, clipping_bites=clipping_bites)


def assert_loss_curve_matches(trace: Trace) -> None:
    """A CPU that trains on by itself from the same start has the same losses."""
    _judge("with a free-running CPU", "loss_curve", trace)


def assert_losses_close(trace: Trace, *, atol: float, rtol: float) -> None:
    """As `assert_loss_curve_matches`, for a scenario whose vendor states a tolerance."""
    what = f"with a free-running CPU, within atol {atol:g} and rtol {rtol:g}"
    _judge(what, "losses_close", trace, atol=atol, rtol=rtol)


def assert_evaluations_match(trace: Trace) -> None:
    """Each evaluation gave the CPU's loss for the weights of that moment."""
    _judge("", "evaluations", trace)


def assert_dropout_works(trace: Trace) -> None:
    """Dropout changed the loss of this fp32 run.

    On `dropout_probe`, its masks are also independent, of the right rate and scale, and the same
    in backward.
    """
    _judge("", "dropout", trace)


def assert_replicas_agree(trace: Trace) -> None:
    """Every rank holds the same weights after every step."""
    _judge("", "replicas", trace)


def assert_same(actual: Trace, expected: Trace, what: str = "with the target's own run") -> None:
    """Two runs of the target agree: bit for bit where it claims that, or else within the noise."""
    if not actual.steps or len(actual.steps) != len(expected.steps):
        raise ValueError(f"cannot compare {len(actual.steps)} steps with {len(expected.steps)}")
    same_graph = actual.spec.graph() == expected.spec.graph()
    bit_exact = same_graph and not expected.imported and device_of(actual).config.has("bit_exact")
    _judge(what, "same", actual, expected, bit_exact=bit_exact)


def assert_saves_change_nothing(trace: Trace) -> None:
    """Weights, optimizer state and masks are the same just before and just after each save."""
    _judge("before and after the save", "saves", trace)


def assert_loaded(trace: Trace, checkpoint: Checkpoint) -> None:
    """`trace` began with the state that was saved, bit for bit; or its weights, if only those."""
    _judge(
        "just after the load with just before the save",
        "load",
        trace,
        Trace.read(checkpoint.before.folder),
        saved_state=checkpoint.before.name,
        weights_only=trace.resumed_from is None,
    )


def assert_handed_over(trace: Trace, checkpoint: Checkpoint) -> None:
    """`trace` was given the weights that another device held when it saved, bit for bit."""
    source, state = Trace.read(checkpoint.before.folder), checkpoint.before.name
    what = "the weights that arrived with those that were saved"
    _judge(what, "handover", trace, source, saved_state=state)


def assert_export_opens(trace: Trace) -> None:
    """transformers' `from_pretrained` opens the export, and finds the trained weights."""
    _judge("", "export", trace)


def assert_masked(trace: Trace, masks_of: Trace | None = None) -> None:
    """There are exact zeros wherever the masks given to `masks_of` (by default `trace`) say."""
    _judge("", "masks", trace, masks_of or trace)


def assert_that(
    holds: bool,
    trace: Trace,
    stage: str,
    subject: str,
    otherwise: str,
    cause: str = "",
    *,
    cause_id: str = "",
) -> None:
    """A plain fact about a run, reported as a finding so that it can be a known failure.

    `cause_id` gives the likely cause a stable name. For one of truestep's own, `cause` can be
    left out.
    """
    finding = Finding.of("stated", (stage, trace.final.step, subject), otherwise=otherwise)
    finding = finding.because(Cause(cause_id, cause or CAUSES.get(cause_id, "")))
    device_of(trace).report("", trace, Verdict([] if holds else [finding], judged=1))
