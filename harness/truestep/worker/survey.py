"""Finding out, by running it, what a user's model offers and what about it cannot be judged."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import json
import math
import multiprocessing
from typing import Any, Callable, Mapping, NamedTuple, Sequence

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode

from truestep.capture.tape.arguments import draws, tensors_in
from truestep.capture.tape.own_backward import Listener, is_recompute, listening
from truestep.capture.tape.scales import holds_8_bits, is_cast
from truestep.engine.oracles.tape import CHOICES, COMPARISONS
from truestep.errors import SetupError, Unsupported
from truestep.protocol.requests import CountParameters, ParameterCount, Survey
from truestep.spec import RunSpec
from truestep.target import WorkloadInfo
from truestep.worker.rank import Rank
from truestep.workloads.base import Workload, open_workload
from truestep.workloads.own import OwnWorkload, explained, set_dropout
from truestep.workloads.own.layout import find_layout
from truestep.workloads.own.pattern import SURVEYED
from truestep.workloads.own.plain import eager_attention, no_recompute
from truestep.workloads.own.trials import RecomputeTrials, Size, gradient_sizes, seed_everything
from truestep.workloads.recompute import watch_recompute
from truestep.workloads.threads import use_threads

_ROWS, _ROWS_IF_HEAVY, _MOST_NAMED = 4, 2, 12
_HEAVY_FROM = 50_000_000
"""A model is heavy if its forward pass makes more numbers than this for one row."""
_EMPTY_ROWS = (
    "its loss depends on tokens that may attend to nothing, as after padding on the left. Fused "
    "and eager attention treat those differently, so it is held to the formula of fused attention"
)


def count_parameters(this: Rank, request: CountParameters) -> ParameterCount:
    """Count a model's parameters without the memory for them; None if it cannot be built so.

    In a child, since the user's code may keep the hollow model that it built.
    """
    own = open_workload(request.workload)
    assert isinstance(own, OwnWorkload)
    forking = multiprocessing.get_context("fork")
    count, frozen = forking.Value("q", 0), forking.Value("q", 0)

    def outline() -> None:
        with contextlib.suppress(Exception):
            count.value, frozen.value = _counts(own.outline())

    child = forking.Process(target=outline)
    child.start()
    child.join()
    return ParameterCount(count.value or None, frozen.value)


def _counts(model: nn.Module) -> tuple[int, int]:
    """The count of all the model's parameters, and of the frozen ones."""
    every = list(model.parameters())
    return sum(p.numel() for p in every), sum(p.numel() for p in every if not p.requires_grad)


class _Heavy(BaseException):
    """Ends the survey of a model that proves heavy.

    It is no `Exception`, which a model may catch.
    """


class _Operations(TorchDispatchMode):
    def __init__(self, most_made: float) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.made, self._most_made = 0, most_made
        """How many numbers the forward passes have made."""
        self.random: list[str] = []
        self.routes = self.quantises = self.attends_to_nothing = False

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = func.overloadpacket.__name__
        if draws(func, args, kwargs or {}):
            self.random.append(name)
        result = func(*args, **(kwargs or {}))
        self.quantises |= is_cast(name, args, result)
        if torch._C._current_graph_task_id() == -1:
            self._count(func, name, args, result)
        scores = args[0] if name == "_safe_softmax" else (kwargs or {}).get("attn_mask")
        if scores is not None and scores.is_floating_point():
            self.attends_to_nothing |= bool(scores.isneginf().all(-1).any())
        if name in CHOICES and args[0].is_floating_point():
            self.routes |= not tensors_in(result)[-1].is_floating_point()
        elif name in COMPARISONS and torch._C._current_graph_task_id() == -1:
            self.routes |= args[0].requires_grad
        return result

    def _count(self, func: Any, name: str, args: Any, result: Any) -> None:
        if not func.is_view:
            self.made += sum(tensor.numel() for tensor in tensors_in(result))
        if "scaled_dot_product" in name:
            # The reference writes out the scores and their softmax, which this kernel does not.
            self.made += 2 * args[0].shape[:-1].numel() * args[1].shape[-2]
        if self.made > self._most_made:
            raise _Heavy


class _Checkpoints(Listener):
    are_reentrant = False

    def function(self, kind: type, args: tuple[Any, ...], run: Callable[[], Any]) -> Any:
        self.are_reentrant |= is_recompute(kind, args)
        return run()


def survey(this: Rank, request: Survey) -> WorkloadInfo:
    own, info = open_workload(request.workload), None
    assert isinstance(own, OwnWorkload)
    own.seeks_a_pattern = True
    with contextlib.suppress(_Heavy):
        info = _survey(this, own, request.workload, is_heavy=False)
    info = info or _survey(this, own, request.workload, is_heavy=True)
    if own.pattern:
        own.pattern.forget_values()
        SURVEYED[info] = own.pattern
    return info


def _survey(this: Rank, own: OwnWorkload, info: WorkloadInfo, is_heavy: bool) -> WorkloadInfo:
    title, rows = info.summary, _ROWS_IF_HEAVY if is_heavy else _ROWS
    spec = RunSpec(info.name, micro_batch=rows)
    with explained(title):
        model = own.build(spec)
        if _is_lazy(model):
            own.lazy, own.pattern = True, None  # its first pass needs the weights' values
            model = own.build(spec)
        use_threads(model, this.threads)
        if not any(parameter.requires_grad for parameter in model.parameters()):
            raise SetupError(f"the model of {title} has no parameter to train")
        if any(p.requires_grad and holds_8_bits(p) for p in model.parameters()):
            raise Unsupported(
                f"{title} keeps its trained weights in 8 bits, so the CPU cannot rebuild it from "
                "them; `truestep watch` judges the casts of the script that trains it"
            )
        inputs, *_ = batches = [own.batch(spec, index).inputs for index in range(3)]
        if own.pattern and not is_heavy and not _copies_agree(own, spec, model, inputs):
            own.pattern = None
        buffers = {name: buffer.clone() for name, buffer in model.named_buffers()}
        operations = _Operations(math.inf if is_heavy else _HEAVY_FROM * rows)
        rerun = watch_recompute(model, [name for name, _ in model.named_modules() if name])
        with listening(checkpoints := _Checkpoints()):
            trials = [_trial(model, batch, operations) for batch in batches]
        passes = [trial.gradients for trial in trials]
        uses = {frozenset(gradients) for gradients in passes}
        layout = find_layout(model, trials[0].calls, passes)
        layout = dataclasses.replace(layout, reentrant=checkpoints.are_reentrant)
        loss = _loss(model, inputs, 1)
        is_random = loss != _loss(model, inputs, 2)
        has_buffers = any(not torch.equal(b, buffers[name]) for name, b in model.named_buffers())
        traits = {
            "blocks": bool(layout.blocks),
            "embedding": layout.embedding is not None,
            "unmaskable": not layout.maskable,
            "buffers": has_buffers,
            "branching": len(uses) > 1,
            "routing": operations.routes,
            "quantised": operations.quantises,
            "padding": len({own.tokens(_part(inputs, n, n + 1)) for n in range(rows)}) > 1,
            "splits": not (has_buffers or is_random) and _splits(own, model, inputs, loss, rows),
            "export": hasattr(own, "model_class"),
        }
        parameters, frozen = _counts(model)
        set_dropout(model, 0.5)
        few = _part(inputs, 0, 1) if is_heavy and not has_buffers else inputs
        has_dropout = _loss(model, few, 1) != _loss(model, few, 2)
        set_dropout(model, 0.0)
        obstacle = _randomness(operations) if is_random else ""
        remarks = [*own.remarks(), *_without_gradients(model, uses)]
        kept = []
        if operations.attends_to_nothing and _eager_differs(model, batches):
            kept.append("attention")
            remarks.append(_EMPTY_ROWS)
        del model
        why = ""
        if rerun.intersection(layout.blocks):
            why = "it recomputes by itself, and does so in every case"
        elif layout.blocks:
            build = functools.partial(own.build, spec.replace(recompute=True))
            layout, why = RecomputeTrials(build, inputs, passes[0]).choose(layout)
        traits["unrecomputable"] = bool(why)
        remarks += [f"recompute is not switched on and off, since {why}"] * bool(why)
        traits["dropout"] = has_dropout
    # No list of operators could rule out every kink, and one that is missed is a false alarm.
    found = {"layout": dataclasses.asdict(layout), "smooth": False, "kept": kept}
    found.update({"lazy": True} if own.lazy else {})
    return dataclasses.replace(
        info,
        arguments=json.dumps({**json.loads(info.arguments), **found, **own.found()}),
        traits=tuple(trait for trait, holds in traits.items() if holds),
        parameters=parameters,
        frozen=frozen,
        activations=max(trial.made for trial in trials) // rows if is_heavy else 0,
        obstacle=obstacle,
        remarks=tuple(remarks),
        shapes=own.shapes(),
    )


def _copies_agree(
    own: OwnWorkload, spec: RunSpec, model: nn.Module, inputs: Mapping[str, Tensor]
) -> bool:
    """A copy may have lost its share in something outside the model, such as a global list."""
    few = _part(inputs, 0, _ROWS_IF_HEAVY)
    with contextlib.suppress(Exception):
        return _loss(own.build(spec), few) == _loss(model, few)
    return False


def _is_lazy(model: nn.Module) -> bool:
    """Whether the model has lazy layers or observers of quantization.

    Those take their shapes from the first pass.
    """
    unset = (nn.parameter.UninitializedParameter, nn.parameter.UninitializedBuffer)
    has_unset = any(isinstance(t, unset) for t in (*model.parameters(), *model.buffers()))
    return has_unset or any(buffer.numel() == 0 for buffer in model.buffers())


class _Trial(NamedTuple):
    calls: list[str]
    """The modules in the order of their calls."""
    gradients: dict[str, Size]
    made: int


def _trial(model: nn.Module, inputs: Mapping[str, Tensor], operations: _Operations) -> _Trial:
    calls: list[str] = []
    hooks = [
        module.register_forward_pre_hook(lambda *_, name=name: calls.append(name))
        for name, module in model.named_modules()
    ]
    seed_everything(0)
    operations.made = 0
    try:
        with operations:
            loss = model(inputs)
    finally:
        for hook in hooks:
            hook.remove()
    if not loss.requires_grad:
        no_recompute(model)
        if model(inputs).requires_grad:
            raise SetupError(
                "the model's loss has no gradient, since its reentrant recompute gets no input "
                "with one; recompute with use_reentrant=False, or call enable_input_require_grads()"
            )
    if not (loss.requires_grad and loss.isfinite()):
        raise SetupError(f"the model's loss is {float(loss)}, and must be finite, with a gradient")
    with operations:
        loss.backward()
    return _Trial(calls, gradient_sizes(model), operations.made)


@torch.no_grad()
def _loss(model: nn.Module, inputs: Mapping[str, Tensor], seed: int = 0) -> float:
    seed_everything(seed)
    before = [(buffer, buffer.clone()) for buffer in model.buffers()]
    loss = float(model(inputs))
    for buffer, value in before:
        buffer.copy_(value)
    return loss


def _eager_differs(model: nn.Module, batches: Sequence[Mapping[str, Tensor]]) -> bool:
    """Whether eager attention gives another loss than fused. The model is left with eager."""
    fused = [_loss(model, inputs) for inputs in batches]
    eager_attention(model)
    return any(
        abs(_loss(model, rows) - loss) > 1e-6 * abs(loss) for rows, loss in zip(batches, fused)
    )


def _part(inputs: Mapping[str, Tensor], start: int, stop: int) -> dict[str, Tensor]:
    return {name: tensor[start:stop] for name, tensor in inputs.items()}


def _splits(
    own: Workload, model: nn.Module, inputs: Mapping[str, Tensor], loss: float, rows: int
) -> bool:
    halves = [_part(inputs, start, start + rows // 2) for start in (0, rows // 2)]
    joined = sum(own.tokens(half) * _loss(model, half) for half in halves) / own.tokens(inputs)
    return abs(joined - loss) <= 1e-6 * abs(joined)


def _randomness(operations: _Operations) -> str:
    source = f"torch's {operations.random[0]}" if operations.random else "outside torch"
    return f"it draws random numbers ({source}) that a dropout rate of 0 does not switch off"


def _without_gradients(model: nn.Module, uses: set[frozenset[str]]) -> tuple[str, ...]:
    trainable = [name for name, parameter in model.named_parameters() if parameter.requires_grad]
    idle = [name for name in trainable if not any(name in used for used in uses)]
    if not idle:
        return ()
    more = f" and {len(idle) - _MOST_NAMED} more" if len(idle) > _MOST_NAMED else ""
    names = f"{', '.join(idle[:_MOST_NAMED])}{more}"
    return (f"these trainable parameters got no gradient from three batches: {names}",)
