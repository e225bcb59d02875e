"""What a trace holds, read back: the tensors of its states, its steps and its logs of calls."""

from __future__ import annotations

from collections import ChainMap
from pathlib import Path
from typing import Iterable, Mapping

from truestep.capture.tape.samples import StoredCalls
from truestep.engine.views import StepView, Tensors
from truestep.protocol.observed import Held, OptimizerCall
from truestep.protocol.tensorfile import TensorFile
from truestep.trace import State, Step, Trace


def tensors(state: State | None, section: str, rank: int = 0) -> TensorFile:
    assert state is not None, "this comparison needs an observed run"
    return TensorFile.open(state.file(rank)).section(section)


def updated_weights(state: State | None) -> Tensors:
    """The tensors that the optimizer works on: masters where there are any."""
    return ChainMap(tensors(state, "masters"), tensors(state, "weights"))  # type: ignore[arg-type]


def given(trace: Trace, section: str = "weights") -> TensorFile:
    """The weights or the masks that the trainer was given."""
    return TensorFile.open(trace.given_file).section(section)


def shape_in(tensors: Tensors, name: str) -> tuple[int, ...]:
    return tuple(tensors.shape(name) if isinstance(tensors, TensorFile) else tensors[name].shape)


def step_view(trace: Trace, step: Step, held: Mapping[str, Held], gradients: Tensors) -> StepView:
    """A step of an observed run, in which the optimizer got these weights and gradients."""
    spec, states = trace.spec, (step.before, step.after)
    is_skipped = step.number == spec.overflow_step
    call = OptimizerCall(step.number, 0, spec.optimizer, "", 0, held=held, is_skipped=is_skipped)
    before, after = map(updated_weights, states)
    state_before, state_after = (tensors(state, "optimizer") for state in states)
    return StepView(call, before, after, gradients, state_before, state_after)


def history(trace: Trace) -> list[Step]:
    """Every step that shaped the optimizer's state up to the end of `trace`."""
    whole = Trace.read(trace.folder)
    earlier = history(Trace.read(whole.resumed_from)) if whole.resumed_from else []
    last = trace.steps[-1].number if trace.steps else whole.start.step
    earlier = [step for step in earlier if step.number <= whole.start.step]
    return earlier + [step for step in whole.steps if step.number <= last]


def call_logs(stems: Iterable[Path]) -> dict[str, StoredCalls]:
    return {stem.name: StoredCalls.read(stem) for stem in stems}
