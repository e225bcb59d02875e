"""Putting the recorder into the first FSDP and into pipelines, once a script imports them."""

from __future__ import annotations

import contextlib
import functools
import sys
from typing import Any, Callable

from truestep.capture.script.edits import Hook
from truestep.protocol.observed import StagePlace
from truestep.watch.inside.patcher import Around
from truestep.watch.inside.session import ScriptRecorder
from truestep.watch.inside.training import follow_scaling
from truestep.watch.writes.imports import after_import

_LINKS = ("loss", "combine", "update", "replicas", "loop")


def follow_splits(around: Around) -> None:
    def when(module: str, name: str, follow: Callable[[Around, Any], None]) -> None:
        def begin() -> None:
            if kind := getattr(sys.modules[module], name, None):
                follow(around, kind)

        after_import(module, begin)

    fsdp = "torch.distributed.fsdp"
    when(f"{fsdp}.fully_sharded_data_parallel", "FullyShardedDataParallel", _first_fsdp)
    when(f"{fsdp}.sharded_grad_scaler", "ShardedGradScaler", follow_scaling)
    when("torch.distributed.pipelining.stage", "_PipelineStageBase", _stages)


def _first_fsdp(around: Around, kind: Any) -> None:
    @around(kind, "__init__")
    def shard(session: ScriptRecorder, real: Any, model: Any, /, *args: Any, **kw: Any) -> None:
        real(model, *args, **kw)
        with session.journal.aside(*_LINKS):
            for weight, ranks in session.models.flats.note(model):
                session.models.note_group(weight, ranks)

    @around(kind, "clip_grad_norm_", counted="clip")
    def clip(
        session: ScriptRecorder, real: Any, model: Any, /, max_norm: Any, *args: Any, **kw: Any
    ) -> Any:
        run = functools.partial(real, model, max_norm, *args, **kw)
        return session.edits.whole_call("clip_norm", list(model.parameters()), run, float(max_norm))

    @around(kind, "register_comm_hook")
    def register(session: ScriptRecorder, real: Any, model: Any, /, state: Any, hook: Any) -> None:
        own = Hook()

        def communicate(*args: Any) -> Any:
            return session.communicate(own, functools.partial(hook, *args))

        real(model, state, communicate if callable(hook) else hook)
        session.edits.hooks.append(own)


def _stages(around: Around, kind: Any) -> None:
    def at(name: str) -> Callable[[Callable[..., Any]], None]:
        return around(kind, name, counted=name) if hasattr(kind, name) else lambda _: None

    @around(kind, "clear_runtime_states")
    def begin(session: ScriptRecorder, real: Any, stage: Any, /) -> None:
        session.before_a_pipeline()  # a later stage would wait for ever for one that has been ended
        real(stage)

    @at("forward_one_chunk")
    def forward(session: ScriptRecorder, real: Any, stage: Any, /, *args: Any, **kw: Any) -> Any:
        with session.forwards.set_aside((id(stage), args[:1])):
            return real(stage, *args, **kw)

    @at("backward_one_chunk")
    def backward(session: ScriptRecorder, real: Any, stage: Any, /, *args: Any, **kw: Any) -> Any:
        session.forwards.take_up((id(stage), args[:1]))
        with session.backwards.of_stage(StagePlace(stage.stage_index, stage.num_stages)):
            return real(stage, *args, **kw)

    @at("backward_weight_one_chunk")
    def later(session: ScriptRecorder, real: Any, stage: Any, /, *args: Any, **kw: Any) -> Any:
        """A schedule without bubbles computes the weights' gradients apart, and assigns them."""
        with session.backwards.of_stage(StagePlace(stage.stage_index, stage.num_stages)):
            result = real(stage, *args, **kw)
        with session.journal.aside("combine"):
            if stage.stage_index:
                weights = session.models.named(stage.submod.parameters())
                session.edits.note("write", [name for name, _ in weights])
        return result

    @at("perform_reduce_grad")
    def reduce(session: ScriptRecorder, real: Any, stage: Any, /, *args: Any, **kw: Any) -> None:
        """FSDP2 makes its shards' gradients only here, after the last backward pass."""
        is_sharded = hasattr(stage.submod, "set_is_last_backward")
        with session.edits.explained() if is_sharded else contextlib.nullcontext():
            real(stage, *args, **kw)
        with session.journal.aside("combine"):
            session.edits.after_backward(session.models.named(stage.submod.parameters()))

    @at("scale_grads")
    def divide(session: ScriptRecorder, real: Any, stage: Any, /, grad_scale_factor: int) -> None:
        with session.edits.explained():
            real(stage, grad_scale_factor)
        with session.journal.aside("loss", "combine"):
            names = [name for name, _ in session.models.named(stage.submod.parameters())]
            session.edits.note("divide", names, factor=1 / grad_scale_factor)
