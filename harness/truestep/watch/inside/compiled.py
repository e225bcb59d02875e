"""Following what `torch.compile` makes of a script, while the script runs compiled."""

from __future__ import annotations

import functools
import importlib
import inspect
import sys
from typing import Any, Callable

import torch
from torch import nn

from truestep.capture.pieces.setting import Conditions
from truestep.capture.pieces.uncompiled import DynamoGraph
from truestep.capture.tape.arguments import tensors_in
from truestep.watch.inside.session import ScriptRecorder

is_compiling: Callable[[], bool] = getattr(getattr(torch, "compiler", None), "is_compiling", bool)
CAN_FOLLOW = is_compiling is not bool  # from torch 2.3
_has_compiled = False
"""Whether the script has given anything to dynamo."""


def untraced(function: Callable[..., Any]) -> Callable[..., Any]:
    """The function, uncompiled, for a compiled script to call between its graphs."""
    if not CAN_FOLLOW:
        return function
    disabled = torch._disable_dynamo(function)  # type: ignore[attr-defined]

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        # That would import dynamo, which takes a second, and it slows every call.
        return (disabled if is_compiling() or _has_compiled else function)(*args, **kwargs)

    return skipped(call)


def traced_as(real: Callable[..., Any], function: Callable[..., Any]) -> Callable[..., Any]:
    """The function, but for a compiler, which takes `real` into its graph."""

    @functools.wraps(real)
    def call(*args: Any, **kwargs: Any) -> Any:
        return (real if is_compiling() else function)(*args, **kwargs)

    return skipped(call)


_SKIPPED: list[Any] = []


def skipped(function: Callable[..., Any]) -> Callable[..., Any]:
    """Keep dynamo from taking this function's frame for one of the script's."""
    if function.__code__ not in _SKIPPED:
        _SKIPPED.append(function.__code__)
        if "torch._dynamo.eval_frame" in sys.modules:
            sys.modules["torch._dynamo.eval_frame"].skip_code(function.__code__)
    return function


def follow_dynamo(session: Callable[[], ScriptRecorder], is_on: bool) -> None:
    """Call it once dynamo is imported. Unless `is_on`, the script runs uncompiled."""
    dynamo: Any = sys.modules["torch._dynamo"]
    dynamo.config.disable |= not (is_on and CAN_FOLLOW)
    for code in _SKIPPED:
        dynamo.eval_frame.skip_code(code)
    _follow_functions(dynamo, session)
    if is_on and CAN_FOLLOW:
        _follow_graphs(importlib.import_module("torch._dynamo.output_graph").OutputGraph, session)


def _follow_functions(dynamo: Any, session: Callable[[], ScriptRecorder]) -> None:
    optimize, context = dynamo.optimize, dynamo.eval_frame.OptimizeContext
    decorate = context.__call__

    @functools.wraps(optimize)
    def breakable(*args: Any, **kwargs: Any) -> Any:
        """The recorder breaks a graph at a backward pass or an optimizer's step."""
        return optimize(*args, **{**kwargs, "nopython": False})

    def decorated(self: Any, plain: Any) -> Any:
        global _has_compiled
        _has_compiled = True
        compiled = decorate(self, plain)
        if not inspect.isfunction(compiled):
            return compiled  # a module, whose `forward` has come through here

        @functools.wraps(compiled)
        def call(*args: Any, **kwargs: Any) -> Any:
            if is_compiling():
                return compiled(*args, **kwargs)
            return enter(plain, compiled, args, kwargs)

        return skipped(call)

    enter = untraced(lambda *call: _run_compiled(session(), *call))
    dynamo.optimize, context.__call__ = breakable, decorated


def _follow_graphs(builder: Any, session: Callable[[], ScriptRecorder]) -> None:
    real = builder.call_user_compiler

    def compile_(self: Any, module: Any, *args: Any, **kwargs: Any) -> Any:
        own, code = session(), self.root_tx.f_code
        if not own.follower.host.only_observes:
            config: Any = importlib.import_module("torch._inductor.config")
            config.fallback_random = True  # so that it draws what the uncompiled form draws
        own.note_event("recompile")
        graph = None
        with own.follower.aside():
            number = torch._guards.CompileContext.current_compile_id()
            name = getattr(code, "co_qualname", code.co_name).replace("torch_dynamo_resume_in_", "")
            is_recompile = bool(number and number.frame_compile_id)
            graph = DynamoGraph(module, self.compiler_fn, f"the compiled {name}", is_recompile)
        with own.follower.paused():
            compiled = real(self, module, *args, **kwargs)
        if graph is None or self.export:
            return compiled
        return lambda *inputs: _run_graph(session(), graph, compiled, inputs)

    builder.call_user_compiler = compile_


def _run_compiled(
    session: ScriptRecorder, plain: Any, compiled: Any, args: Any, kwargs: Any
) -> Any:
    """Dynamo gives up under a dispatch mode, so the recorder's is off in a compiled function."""

    def run() -> Any:
        may_repeat = session.is_following and not session.follower.host.only_observes
        before, session.thread.graphs = Conditions(tensors_in(args)) if may_repeat else None, []
        try:
            with session.observing(False):
                results = compiled(*args, **kwargs)
        finally:
            graphs, session.thread.graphs = session.thread.graphs, None
        if before and session.is_following and len(graphs) == 1 and graphs[0].takes_gradients:
            again = functools.partial(plain, *args, **kwargs)
            return session.graphs.in_place_of(graphs[0], again, results, before)
        return results

    session.journal.calls_compile = True  # a library may compile what is never called
    if session.thread.graphs is not None or sys.modules["torch._dynamo"].config.disable:
        return compiled(*args, **kwargs)
    model = next((arg for arg in args if isinstance(arg, nn.Module)), None)
    is_inner = session.thread.modules or session.follower.thread.is_paused or session.is_stepping
    is_inner = is_inner or session.is_busy
    return run() if is_inner else session.call(model, run, args, kwargs)


def _run_graph(
    session: ScriptRecorder, graph: DynamoGraph, compiled: Callable[..., Any], args: Any
) -> Any:
    if session.is_resting:
        return compiled(*args)
    if session.thread.graphs is not None:
        session.thread.graphs.append(graph)
    if graph.written and not session.steps.open:
        session.edits.note_writes("", [args[place] for place in graph.written])
    if session.is_following and not session.steps.open:
        return session.graphs.call(graph, compiled, args)
    with session.follower.paused():
        return compiled(*args)
