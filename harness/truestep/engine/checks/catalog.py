"""The comparisons that pytest can ask the reference worker for, by their stable ids."""

from __future__ import annotations

from typing import Callable

from truestep.engine.checks import masks, saves, states, updates
from truestep.engine.checks import steps as replay
from truestep.engine.checks.kernels.built import judge_builds
from truestep.engine.checks.kernels.draws import judge_draws
from truestep.engine.checks.kernels.traces import judge_operators
from truestep.engine.checks.runs import band, dropout, free_run, same
from truestep.findings import Verdict

CHECKS: dict[str, Callable[..., Verdict]] = {
    "gradients": replay.judge_gradients,
    "buffers": replay.judge_buffers,
    "evaluations": replay.judge_evaluations,
    "operators": judge_operators,
    "draws": judge_draws,
    "built_operators": judge_builds,
    "updates": updates.judge_updates,
    "loss_curve": free_run.judge_loss_curve,
    "losses_close": free_run.judge_losses_close,
    "dropout": dropout.judge_dropout,
    "same": same.judge_same,
    "masks": masks.judge_masks,
    "band": band.judge_band,
    "band_of_points": band.judge_points,
    "replicas": states.judge_replicas,
    "saves": saves.judge_saves,
    "load": saves.judge_load,
    "same_state": saves.judge_same_state,
    "handover": saves.judge_handover,
    "export": saves.judge_export,
}
"""The checks by id. Each gets a `CpuModel` for each trace, and then the request's settings."""
