"""Following a script's models, and the compilers and tracers that it gives them to."""

from __future__ import annotations

import contextlib
import functools
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from truestep.capture.script.edits import Hook
from truestep.watch.inside.compiled import follow_dynamo, is_compiling, skipped
from truestep.watch.inside.patcher import Patcher
from truestep.watch.inside.session import ScriptRecorder
from truestep.watch.inside.settings import note_lookup
from truestep.watch.writes.imports import after_import


def follow_modules(patcher: Patcher) -> None:
    for follow in (_models, _compilers, _exports, _graph_captures):
        follow(patcher)


def _models(patcher: Patcher) -> None:
    def note(
        session: ScriptRecorder, real: Any, module: nn.Module, /, *args: Any, **kwargs: Any
    ) -> None:
        real(module, *args, **kwargs)
        session.models.note_module(module)

    patcher.around(nn.Module, "__init__", is_traced=True)(note)
    patcher.around(nn.Module, "__setstate__", is_traced=True)(note)

    def call(
        session: ScriptRecorder, real: Any, module: nn.Module, /, *args: Any, **kwargs: Any
    ) -> Any:
        if not session.is_resting:
            note_lookup(session, module, args)
        return session.call(module, functools.partial(real, module, *args, **kwargs), args, kwargs)

    plain = nn.Module.__call__
    followed = skipped(patcher.wrapped(plain, call, True, None))

    @functools.wraps(plain)
    def shortest(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        """Every layer comes through here, so between looks it does as little as it can."""
        if is_compiling() or patcher.session.is_busy:
            return plain(module, *args, **kwargs)
        return followed(module, *args, **kwargs)

    nn.Module.__call__ = skipped(shortest)  # type: ignore[method-assign]

    def swap(session: ScriptRecorder, real: Any, t1: Tensor, t2: Tensor) -> None:
        with session.models.swapping((t1, t2)):
            real(t1, t2)

    if hasattr(torch.utils, "swap_tensors"):  # from torch 2.2
        patcher.around(torch.utils, "swap_tensors")(swap)

    parallel = nn.parallel.DistributedDataParallel

    @patcher.around(parallel, "__init__")
    def replicate(
        session: ScriptRecorder, real: Any, model: Any, /, *args: Any, **kwargs: Any
    ) -> None:
        real(model, *args, **kwargs)
        session.models.wrappers[model] = None
        ranks = tuple(dist.get_process_group_ranks(model.process_group))
        for name, weight in model.module.named_parameters():
            if name not in model.parameters_to_ignore:
                session.models.note_group(weight, ranks)

    @patcher.around(parallel, "register_comm_hook")
    def register(session: ScriptRecorder, real: Any, model: Any, /, state: Any, hook: Any) -> None:
        own = Hook()

        @functools.wraps(hook)
        def communicate(state: Any, bucket: Any) -> Any:
            return session.communicate(own, functools.partial(hook, state, bucket))

        real(model, state, communicate)
        session.edits.hooks.append(own)

    @patcher.around(parallel, "_register_builtin_comm_hook")
    def choose(session: ScriptRecorder, real: Any, model: Any, /, comm_hook_type: Any) -> None:
        real(model, comm_hook_type)
        session.edits.hooks.append(Hook(*["float16"] * ("FP16" in str(comm_hook_type))))


def _compilers(patcher: Patcher) -> None:
    is_on = patcher.settings.compiles
    after_import("torch._dynamo", lambda: follow_dynamo(lambda: patcher.session, is_on))


def _exports(patcher: Patcher) -> None:
    def export(session: ScriptRecorder, real: Any, /, *args: Any, **kwargs: Any) -> Any:
        return session.outside(functools.partial(real, *args, **kwargs))

    tracers = ("jit", ("trace", "trace_module", "_get_trace_graph")), ("export", ("export",))
    for package, names in tracers:
        for name in (name for name in names if hasattr(getattr(torch, package, None), name)):
            patcher.around(getattr(torch, package), name, is_traced=True)(export)

    @patcher.around(torch.inference_mode, "__exit__", is_traced=True)
    def leave(session: ScriptRecorder, real: Any, /, *args: Any) -> None:
        real(*args)
        session.put_keys_right()


def _graph_captures(patcher: Patcher) -> None:
    """Nothing may be copied to the host while a CUDA graph is captured."""
    capturing = contextlib.ExitStack()

    @patcher.around(torch.cuda.CUDAGraph, "capture_begin")
    def begin(session: ScriptRecorder, real: Any, /, *args: Any, **kwargs: Any) -> None:
        session.follower.settle()
        real(*args, **kwargs)
        session.is_capturing = True
        capturing.enter_context(session.follower.paused())

    real_end = torch.cuda.CUDAGraph.capture_end

    @functools.wraps(real_end)
    def end(graph: Any) -> None:
        patcher.session.is_capturing = False
        capturing.close()
        real_end(graph)

    torch.cuda.CUDAGraph.capture_end = end  # type: ignore[method-assign, assignment]
