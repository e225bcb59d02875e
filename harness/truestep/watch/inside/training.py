"""Following a script's backward passes, optimizers, scalers and loaders."""

from __future__ import annotations

import dataclasses
import functools
import inspect
from typing import Any, Callable, Iterator

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.data import dataloader

from truestep.capture.pieces.patches import told_of
from truestep.capture.samples import unwrapped
from truestep.capture.script.backwards import BackwardCall
from truestep.capture.script.models import weights_of
from truestep.capture.tape.arguments import tensors_in
from truestep.capture.tape.slots import is_plain
from truestep.watch.inside.compiled import is_compiling, untraced
from truestep.watch.inside.patcher import Around, Patcher
from truestep.watch.inside.session import ScriptRecorder
from truestep.watch.inside.settings import follow_methods


def follow_training(patcher: Patcher) -> None:
    for follow in (_backwards, _optimizers, _edits, _scalers, _loaders):
        follow(patcher)


def _backwards(patcher: Patcher) -> None:
    def request(real: Any, args: Any, kwargs: Any) -> tuple[BackwardCall, Any]:
        call = inspect.signature(real).bind(*args, **kwargs)
        named = call.arguments
        if isinstance(named.get("inputs"), Iterator):
            named["inputs"] = tuple(named["inputs"])
        inputs, session = named.get("inputs"), patcher.session
        follow_methods(patcher.around, session)
        told = functools.partial(told_of, session.follower, real) if session.is_following else real
        return BackwardCall(
            roots=tensors_in([next(iter(named.values()))]),
            carry_out=functools.partial(told, *call.args, **call.kwargs),
            retains=bool(named.get("retain_graph") or named.get("create_graph")),
            inputs=tensors_in([list(inputs.values()) if isinstance(inputs, dict) else inputs]),
        ), named

    @patcher.around(torch.autograd, "backward")
    def backward(session: ScriptRecorder, real: Any, /, *args: Any, **kwargs: Any) -> Any:
        if not session.follows_backward():
            return session.count_backward(
                args and args[0], functools.partial(real, *args, **kwargs)
            )
        asked, _ = request(real, args, kwargs)
        return session.backward(asked) if asked.roots else asked.carry_out()

    @patcher.around(torch.autograd, "grad")
    def grad(session: ScriptRecorder, real: Any, /, *args: Any, **kwargs: Any) -> Any:
        if session.is_resting:
            if kwargs.get("create_graph") or not session.backwards.takes_gradients_by_hand:
                return real(*args, **kwargs)
            return session.count_backward(
                args and args[0], functools.partial(real, *args, **kwargs)
            )
        asked, named = request(real, args, kwargs)
        # `torch.func.grad` always builds a graph, which is of no use for detached weights.
        is_functional = all(unwrapped(own) is not own for own in asked.inputs)
        is_functional &= all(is_plain(unwrapped(root)) for root in asked.roots)  # not under vmap
        is_for_weights = any(map(session.models.name_behind, asked.inputs))
        if named.get("create_graph") and not (is_functional and is_for_weights):
            return session.differentiate(asked.carry_out)
        is_usual = not (named.get("is_grads_batched") or isinstance(named["inputs"], dict))
        if is_usual and asked.roots and is_for_weights:
            return session.backward(dataclasses.replace(asked, accumulates=False))
        return asked.carry_out()


def _optimizers(patcher: Patcher) -> None:
    @patcher.around(Optimizer, "add_param_group")
    def add(
        session: ScriptRecorder, real: Any, optimizer: Any, /, *args: Any, **kwargs: Any
    ) -> None:
        real(optimizer, *args, **kwargs)
        session.models.note_optimizer(optimizer)
        session.setups.note_built()
        session.note_event("weights")
        session.engage()

    @patcher.around(Optimizer, "load_state_dict")
    def load(session: ScriptRecorder, real: Any, /, *args: Any, **kwargs: Any) -> Any:
        session.note_event("load")
        return real(*args, **kwargs)

    begin = untraced(lambda *call: patcher.session.begin_step(*call))
    end = untraced(lambda has_raised: patcher.session.end_step(has_raised))

    def watched(real: Any) -> Any:
        @functools.wraps(real)
        def step(optimizer: Optimizer, /, *args: Any, **kwargs: Any) -> Any:
            if not is_compiling() and patcher.session.is_capturing:
                return real(optimizer, *args, **kwargs)
            args, kwargs = begin(optimizer, real, args, kwargs)
            has_raised = True
            try:
                result, has_raised = real(optimizer, *args, **kwargs), False
            finally:
                end(has_raised)
            return result

        return step

    # Inside torch's own wrapper, so that what a script's step hooks do is no part of the step.
    hooked = Optimizer.profile_hook_step
    patched = staticmethod(lambda real: hooked(watched(real)))
    Optimizer.profile_hook_step = patched  # type: ignore[method-assign, assignment]


def _edits(patcher: Patcher) -> None:
    def clear(session: ScriptRecorder, real: Any, /, *args: Any, **kwargs: Any) -> Any:
        return session.edits.whole_call("clear", (), functools.partial(real, *args, **kwargs))

    patcher.around(Optimizer, "zero_grad", counted="clear")(clear)
    patcher.around(nn.Module, "zero_grad", counted="clear")(clear)

    def clipper(kind: str, word: str) -> Callable[..., Any]:
        def clip(
            session: ScriptRecorder, real: Any, parameters: Any, *args: Any, **kwargs: Any
        ) -> Any:
            weights = [parameters] if isinstance(parameters, Tensor) else list(parameters)
            run = functools.partial(real, weights, *args, **kwargs)
            threshold = float(args[0] if args else kwargs[word])
            return session.edits.whole_call(kind, weights, run, threshold)

        return clip

    for owner in (nn.utils, nn.utils.clip_grad):
        patcher.around(owner, "clip_grad_norm_", counted="clip")(clipper("clip_norm", "max_norm"))
        patcher.around(owner, "clip_grad_value_", counted="clip")(
            clipper("clip_value", "clip_value")
        )
    if hasattr(nn.utils, "clip_grads_with_norm_"):  # from torch 2.6
        follow = patcher.around(nn.utils, "clip_grads_with_norm_", counted="clip")
        follow(clipper("clip_norm", "max_norm"))


def follow_scaling(around: Around, kind: Any) -> None:
    """Follow the two methods that a subclass of torch's scaler may override."""

    @around(kind, "scale")
    def scale(session: ScriptRecorder, real: Any, scaler: Any, /, *args: Any, **kwargs: Any) -> Any:
        scaled = real(scaler, *args, **kwargs)
        with session.journal.aside("loss", "combine"):
            if not session.is_resting:
                session.edits.loss_scale = float(scaler.get_scale())
            session.note_scale(scaler)
        return scaled

    @around(kind, "unscale_", counted="unscale")
    def unscale(session: ScriptRecorder, real: Any, scaler: Any, /, optimizer: Optimizer) -> Any:
        run = functools.partial(real, scaler, optimizer)
        weights = weights_of(optimizer)
        return session.edits.whole_call("unscale", weights, run) if scaler.is_enabled() else run()


def _scalers(patcher: Patcher) -> None:
    kind = getattr(torch.amp, "GradScaler", torch.cuda.amp.GradScaler)
    follow_scaling(patcher.around, kind)

    @patcher.around(kind, "step")
    def step(
        session: ScriptRecorder, real: Any, scaler: Any, optimizer: Any, *args: Any, **kw: Any
    ) -> Any:
        if not scaler.is_enabled():
            return real(scaler, optimizer, *args, **kw)
        steps, before = session.steps, session.steps.calls
        with session.journal.aside("loss", "combine"):
            if not session.is_resting:
                steps.scaler = float(scaler.get_scale()), int(scaler._get_growth_tracker())
        try:
            result = real(scaler, optimizer, *args, **kw)
            if steps.calls == before:
                session.skip(optimizer)
            return result
        finally:
            steps.scaler = None


def _loaders(patcher: Patcher) -> None:
    @patcher.around(dataloader._BaseDataLoaderIter, "__next__")
    def fetch(session: ScriptRecorder, real: Any, batches: Any) -> Any:
        session.forwards.epochs += batches._num_yielded == 0
        try:
            return real(batches)
        finally:
            with session.journal.aside("loop"):
                session.forwards.order.note_fetch(batches)

    @patcher.around(dataloader._BaseDataLoaderIter, "_next_index")
    def draw(session: ScriptRecorder, real: Any, batches: Any) -> Any:
        indices = real(batches)
        with session.journal.aside("loop"):
            session.forwards.order.note_indices(batches, indices)
        return indices

    @patcher.around(torch.optim.lr_scheduler.LRScheduler, "_initial_step")
    def begin(session: ScriptRecorder, real: Any, schedule: Any) -> Any:
        with session.journal.aside("resume"):
            session.forwards.order.note_schedule(schedule)
        return real(schedule)
