"""Putting the recorder at the places in torch through which every training script goes."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import inspect
import os
from pathlib import Path
from typing import Any, Callable, Iterator

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils._python_dispatch import _pop_mode, _push_mode
from torch.utils.data import dataloader, get_worker_info

from truestep.capture.pieces.patches import following_hooks, told_of
from truestep.capture.samples import unwrapped
from truestep.capture.script.backwards import BackwardCall
from truestep.capture.script.edits import Hook
from truestep.capture.script.journal import Journal
from truestep.capture.script.models import Models, weights_of
from truestep.capture.tape.arguments import tensors_in
from truestep.capture.tape.own_backward import Listener, listening
from truestep.capture.tape.slots import is_plain
from truestep.codec import decode
from truestep.imports import resolve
from truestep.protocol.channel import Channel
from truestep.protocol.watched import FOLDER_VARIABLE, WatchSettings
from truestep.watch.inside.compiled import follow_dynamo, is_compiling, skipped, traced_as, untraced
from truestep.watch.inside.ending import Ending
from truestep.watch.inside.guard.journal import LookJournal
from truestep.watch.inside.guard.recorder import GuardRecorder
from truestep.watch.inside.saving import follow_saves
from truestep.watch.inside.session import Mode, ScriptRecorder
from truestep.watch.inside.settings import follow_methods, follow_settings, note_lookup
from truestep.watch.inside.splits import follow_splits
from truestep.watch.writes.imports import after_import


class _Watcher(Listener):
    """The state that outlasts a fork. A child gets its own `ScriptRecorder`, should it train."""

    def __init__(self, folder: Path) -> None:
        super().__init__()
        self._folder, self.models = folder, Models()
        self.settings = decode(WatchSettings, Channel(folder).get("settings"))
        self.session = self._new_session()
        self.patches = contextlib.ExitStack()

    def _new_session(self) -> ScriptRecorder:
        if self.settings.budget:
            return GuardRecorder(LookJournal(self._folder, self.settings), self.models, self)
        journal = Journal(self._folder, self.settings)
        return ScriptRecorder(journal, self.models, self, Ending(journal))

    def after_fork(self) -> None:
        modes = [_pop_mode() for _ in range(torch._C._len_torch_dispatch_stack())]
        for mode in reversed(modes):
            if not isinstance(mode, Mode):
                _push_mode(mode)
        packages = self.session.journal.packages
        self.session = self._new_session()
        self.session.journal.packages = packages

    def function(self, kind: type, args: tuple[Any, ...], run: Callable[[], Any]) -> Any:
        return self.session.function(kind, args, run)

    def hooked(self, tensor: Tensor, *_: Any) -> None:
        if tape := self.session.taping.current:
            tape.hooked(tensor)

    def around(
        self, owner: Any, name: str, is_traced: bool = False, counted: str | None = None
    ) -> Callable[[Callable[..., Any]], None]:
        """Have a function called in place of `owner.name`, with the recorder and the real one.

        What `is_traced` goes into a compiler's graph unseen. Between the looks of `guard`, what is
        `counted` is only counted under that name, and may go into a graph as it would unguarded.
        """

        def patch(function: Callable[..., Any]) -> None:
            real = getattr(owner, name)
            own = self.wrapped(real, function, is_traced, counted)
            own = skipped(own) if is_traced else untraced(own)
            is_kept_whole = counted is not None and self.settings.budget and not is_traced
            setattr(owner, name, traced_as(real, own) if is_kept_whole else own)

        return patch

    def wrapped(
        self, real: Any, function: Callable[..., Any], is_traced: bool, counted: str | None
    ) -> Callable[..., Any]:
        @functools.wraps(real)
        def call(*args: Any, **kwargs: Any) -> Any:
            if is_compiling() or (is_traced and self.session.thread.graphs is not None):
                return real(*args, **kwargs)
            if self.session.follower.thread.is_paused or get_worker_info() is not None:
                return real(*args, **kwargs)
            if counted is not None:
                self.session.count(counted)
                if self.session.is_resting:
                    return real(*args, **kwargs)
            return function(self.session, real, *args, **kwargs)

        return call


def install() -> None:
    folder = Path(os.environ[FOLDER_VARIABLE])
    if not (folder / "settings").exists():
        return  # a process that has outlived its run
    watcher = _Watcher(folder)
    os.register_at_fork(after_in_child=watcher.after_fork)
    watcher.patches.enter_context(listening(watcher, untraced))
    watcher.patches.enter_context(following_hooks(lambda: watcher.session.follower, untraced))
    for follow in (
        _models,
        _compilers,
        _exports,
        _graph_captures,
        _backwards,
        _optimizers,
        _edits,
        _scalers,
        _loaders,
    ):
        follow(watcher)
    follow_saves(watcher.around)
    follow_splits(watcher.around)
    follow_settings(watcher.around, lambda: watcher.session)
    for reference in watcher.settings.stacks:
        view = resolve(reference)(lambda optimizer: watcher.session.skip(optimizer))
        view.between_steps = lambda: watcher.session.before_a_pipeline()
        watcher.session.journal.packages.append(view.package)
        watcher.models.waiting_views.append(view)


def _models(watcher: _Watcher) -> None:
    def note(
        session: ScriptRecorder, real: Any, module: nn.Module, /, *args: Any, **kwargs: Any
    ) -> None:
        real(module, *args, **kwargs)
        session.models.note_module(module)

    watcher.around(nn.Module, "__init__", is_traced=True)(note)
    watcher.around(nn.Module, "__setstate__", is_traced=True)(note)

    def call(
        session: ScriptRecorder, real: Any, module: nn.Module, /, *args: Any, **kwargs: Any
    ) -> Any:
        if not session.is_resting:
            note_lookup(session, module, args)
        return session.call(module, functools.partial(real, module, *args, **kwargs), args, kwargs)

    plain = nn.Module.__call__
    followed = skipped(watcher.wrapped(plain, call, True, None))

    @functools.wraps(plain)
    def shortest(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        """Every layer comes through here, so between looks it does as little as it can."""
        if is_compiling() or watcher.session.is_busy:
            return plain(module, *args, **kwargs)
        return followed(module, *args, **kwargs)

    nn.Module.__call__ = skipped(shortest)  # type: ignore[method-assign]

    def swap(session: ScriptRecorder, real: Any, t1: Tensor, t2: Tensor) -> None:
        with session.models.swapping((t1, t2)):
            real(t1, t2)

    if hasattr(torch.utils, "swap_tensors"):  # from torch 2.2
        watcher.around(torch.utils, "swap_tensors")(swap)

    parallel = nn.parallel.DistributedDataParallel

    @watcher.around(parallel, "__init__")
    def replicate(
        session: ScriptRecorder, real: Any, model: Any, /, *args: Any, **kwargs: Any
    ) -> None:
        real(model, *args, **kwargs)
        session.models.wrappers[model] = None
        ranks = tuple(dist.get_process_group_ranks(model.process_group))
        for name, weight in model.module.named_parameters():
            if name not in model.parameters_to_ignore:
                session.models.note_group(weight, ranks)

    @watcher.around(parallel, "register_comm_hook")
    def register(session: ScriptRecorder, real: Any, model: Any, /, state: Any, hook: Any) -> None:
        own = Hook()

        @functools.wraps(hook)
        def communicate(state: Any, bucket: Any) -> Any:
            return session.communicate(own, functools.partial(hook, state, bucket))

        real(model, state, communicate)
        session.edits.hooks.append(own)

    @watcher.around(parallel, "_register_builtin_comm_hook")
    def choose(session: ScriptRecorder, real: Any, model: Any, /, comm_hook_type: Any) -> None:
        real(model, comm_hook_type)
        session.edits.hooks.append(Hook(*["float16"] * ("FP16" in str(comm_hook_type))))


def _compilers(watcher: _Watcher) -> None:
    is_on = watcher.settings.compiles
    after_import("torch._dynamo", lambda: follow_dynamo(lambda: watcher.session, is_on))


def _exports(watcher: _Watcher) -> None:
    def export(session: ScriptRecorder, real: Any, /, *args: Any, **kwargs: Any) -> Any:
        return session.outside(functools.partial(real, *args, **kwargs))

    tracers = ("jit", ("trace", "trace_module", "_get_trace_graph")), ("export", ("export",))
    for package, names in tracers:
        for name in (name for name in names if hasattr(getattr(torch, package, None), name)):
            watcher.around(getattr(torch, package), name, is_traced=True)(export)

    @watcher.around(torch.inference_mode, "__exit__", is_traced=True)
    def leave(session: ScriptRecorder, real: Any, /, *args: Any) -> None:
        real(*args)
        session.put_keys_right()


def _graph_captures(watcher: _Watcher) -> None:
    """Nothing may be copied to the host while a CUDA graph is captured."""
    capturing = contextlib.ExitStack()

    @watcher.around(torch.cuda.CUDAGraph, "capture_begin")
    def begin(session: ScriptRecorder, real: Any, /, *args: Any, **kwargs: Any) -> None:
        session.follower.settle()
        real(*args, **kwargs)
        session.is_capturing = True
        capturing.enter_context(session.follower.paused())

    real_end = torch.cuda.CUDAGraph.capture_end

    @functools.wraps(real_end)
    def end(graph: Any) -> None:
        watcher.session.is_capturing = False
        capturing.close()
        real_end(graph)

    torch.cuda.CUDAGraph.capture_end = end  # type: ignore[method-assign, assignment]


def _backwards(watcher: _Watcher) -> None:
    def request(real: Any, args: Any, kwargs: Any) -> tuple[BackwardCall, Any]:
        call = inspect.signature(real).bind(*args, **kwargs)
        named = call.arguments
        if isinstance(named.get("inputs"), Iterator):
            named["inputs"] = tuple(named["inputs"])
        inputs, session = named.get("inputs"), watcher.session
        follow_methods(watcher.around, session)
        told = functools.partial(told_of, session.follower, real) if session.is_following else real
        return BackwardCall(
            roots=tensors_in([next(iter(named.values()))]),
            carry_out=functools.partial(told, *call.args, **call.kwargs),
            retains=bool(named.get("retain_graph") or named.get("create_graph")),
            inputs=tensors_in([list(inputs.values()) if isinstance(inputs, dict) else inputs]),
        ), named

    @watcher.around(torch.autograd, "backward")
    def backward(session: ScriptRecorder, real: Any, /, *args: Any, **kwargs: Any) -> Any:
        if not session.follows_backward():
            return session.count_backward(
                args and args[0], functools.partial(real, *args, **kwargs)
            )
        asked, _ = request(real, args, kwargs)
        return session.backward(asked) if asked.roots else asked.carry_out()

    @watcher.around(torch.autograd, "grad")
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


def _optimizers(watcher: _Watcher) -> None:
    @watcher.around(Optimizer, "add_param_group")
    def add(
        session: ScriptRecorder, real: Any, optimizer: Any, /, *args: Any, **kwargs: Any
    ) -> None:
        real(optimizer, *args, **kwargs)
        session.models.note_optimizer(optimizer)
        session.setups.note_built()
        session.note_event("weights")
        session.engage()

    @watcher.around(Optimizer, "load_state_dict")
    def load(session: ScriptRecorder, real: Any, /, *args: Any, **kwargs: Any) -> Any:
        session.note_event("load")
        return real(*args, **kwargs)

    begin = untraced(lambda *call: watcher.session.begin_step(*call))
    end = untraced(lambda has_raised: watcher.session.end_step(has_raised))

    def watched(real: Any) -> Any:
        @functools.wraps(real)
        def step(optimizer: Optimizer, /, *args: Any, **kwargs: Any) -> Any:
            if not is_compiling() and watcher.session.is_capturing:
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


def _edits(watcher: _Watcher) -> None:
    def clear(session: ScriptRecorder, real: Any, /, *args: Any, **kwargs: Any) -> Any:
        return session.edits.whole_call("clear", (), functools.partial(real, *args, **kwargs))

    watcher.around(Optimizer, "zero_grad", counted="clear")(clear)
    watcher.around(nn.Module, "zero_grad", counted="clear")(clear)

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
        watcher.around(owner, "clip_grad_norm_", counted="clip")(clipper("clip_norm", "max_norm"))
        watcher.around(owner, "clip_grad_value_", counted="clip")(
            clipper("clip_value", "clip_value")
        )
    if hasattr(nn.utils, "clip_grads_with_norm_"):  # from torch 2.6
        follow = watcher.around(nn.utils, "clip_grads_with_norm_", counted="clip")
        follow(clipper("clip_norm", "max_norm"))


def _scalers(watcher: _Watcher) -> None:
    kind = getattr(torch.amp, "GradScaler", torch.cuda.amp.GradScaler)

    @watcher.around(kind, "scale")
    def scale(session: ScriptRecorder, real: Any, scaler: Any, /, *args: Any, **kwargs: Any) -> Any:
        scaled = real(scaler, *args, **kwargs)
        with session.journal.aside("loss", "combine"):
            if not session.is_resting:
                session.edits.loss_scale = float(scaler.get_scale())
            session.note_scale(scaler)
        return scaled

    @watcher.around(kind, "unscale_", counted="unscale")
    def unscale(session: ScriptRecorder, real: Any, scaler: Any, /, optimizer: Optimizer) -> Any:
        run = functools.partial(real, scaler, optimizer)
        weights = weights_of(optimizer)
        return session.edits.whole_call("unscale", weights, run) if scaler.is_enabled() else run()

    @watcher.around(kind, "step")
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


def _loaders(watcher: _Watcher) -> None:
    @watcher.around(dataloader._BaseDataLoaderIter, "__next__")
    def fetch(session: ScriptRecorder, real: Any, batches: Any) -> Any:
        session.forwards.epochs += batches._num_yielded == 0
        try:
            return real(batches)
        finally:
            with session.journal.aside("loop"):
                session.forwards.order.note_fetch(batches)

    @watcher.around(dataloader._BaseDataLoaderIter, "_next_index")
    def draw(session: ScriptRecorder, real: Any, batches: Any) -> Any:
        indices = real(batches)
        with session.journal.aside("loop"):
            session.forwards.order.note_indices(batches, indices)
        return indices

    @watcher.around(torch.optim.lr_scheduler.LRScheduler, "_initial_step")
    def begin(session: ScriptRecorder, real: Any, schedule: Any) -> Any:
        with session.journal.aside("resume"):
            session.forwards.order.note_schedule(schedule)
        return real(schedule)
