"""Finding out, by running it, what a user's model offers and what about it cannot be judged."""

from __future__ import annotations

import collections
import contextlib
import dataclasses
import json
import multiprocessing
import random
from typing import Any, Mapping

import numpy
import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode

from truestep.errors import SetupError
from truestep.protocol.requests import CountParameters, ParameterCount, Survey
from truestep.spec import RunSpec
from truestep.tape.arguments import draws, tensors_in
from truestep.tape.replay import CHOICES, COMPARISONS
from truestep.target import WorkloadInfo
from truestep.worker.rank import Rank
from truestep.worker.session import use_threads
from truestep.workloads.base import Layout, Workload, open_workload
from truestep.workloads.own import OwnWorkload, explained

_KINKS = ("relu", "threshold", "hard", "clamp", "max_pool", "abs", "topk", "sort", "round", "sign")
_ROWS, _MOST_NAMED = 4, 12


def count_parameters(this: Rank, request: CountParameters) -> ParameterCount:
    """Without the memory for them; None if the model cannot be built so.

    In a child, since the user's code may keep the hollow model that it built.
    """
    own = open_workload(request.workload)
    assert isinstance(own, OwnWorkload)
    forking = multiprocessing.get_context("fork")
    count = forking.Value("q", 0)

    def outline() -> None:
        with contextlib.suppress(Exception):
            count.value = sum(p.numel() for p in own.outline().parameters())

    child = forking.Process(target=outline)
    child.start()
    child.join()
    return ParameterCount(count.value or None)


class _Operations(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.names: list[str] = []
        self.random: list[str] = []
        self.routes = False

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.names.append(func.overloadpacket.__name__)
        if draws(func, args, kwargs or {}):
            self.random.append(self.names[-1])
        result = func(*args, **(kwargs or {}))
        if self.names[-1] in CHOICES and args[0].is_floating_point():
            self.routes |= not tensors_in(result)[-1].is_floating_point()
        elif self.names[-1] in COMPARISONS and torch._C._current_graph_task_id() == -1:
            self.routes |= args[0].requires_grad
        return result


def survey(this: Rank, request: Survey) -> WorkloadInfo:
    info, title = request.workload, request.workload.summary
    own, spec = open_workload(info), RunSpec(info.name, micro_batch=_ROWS)
    with explained(title):
        model = own.build(spec)
        use_threads(model, this.threads)
        if not any(parameter.requires_grad for parameter in model.parameters()):
            raise SetupError(f"the model of {title} has no parameter to train")
        inputs = own.batch(spec, 0).inputs
        buffers = {name: buffer.clone() for name, buffer in model.named_buffers()}
        with _Operations() as operations:
            calls, used = _trial(model, inputs)
        uses = {frozenset(_trial(model, own.batch(spec, n).inputs)[1]) for n in (1, 2)}
        is_random = _loss(model, inputs, 1) != _loss(model, inputs, 2)
        layout = _layout(model, calls, used)
        has_buffers = any(not torch.equal(b, buffers[name]) for name, b in model.named_buffers())
        traits = {
            "blocks": bool(layout.blocks),
            "embedding": layout.embedding is not None,
            "unmaskable": not layout.maskable,
            "buffers": has_buffers,
            "branching": uses != {frozenset(used)},
            "routing": operations.routes,
            "padding": len({own.tokens(_part(inputs, n, n + 1)) for n in range(_ROWS)}) > 1,
            "splits": not (has_buffers or is_random) and _splits(own, model, inputs),
            "export": hasattr(own, "model_class"),
        }
        parameters = sum(parameter.numel() for parameter in model.parameters())
        obstacle = _randomness(operations) if is_random else ""
        remarks = _without_gradients(model, uses | {frozenset(used)})
        del model
        model = own.build(spec.replace(dropout=0.5))
        traits["dropout"] = _loss(model, inputs, 1) != _loss(model, inputs, 2)
    has_kinks = any(kink in name for name in set(operations.names) for kink in _KINKS)
    found = {"layout": dataclasses.asdict(layout), "smooth": not has_kinks}
    return dataclasses.replace(
        info,
        arguments=json.dumps({**json.loads(info.arguments), **found}),
        traits=tuple(trait for trait, holds in traits.items() if holds),
        parameters=parameters,
        obstacle=obstacle,
        remarks=remarks,
    )


def _trial(model: nn.Module, inputs: Mapping[str, Tensor]) -> tuple[list[str], list[str]]:
    """The modules in the order of their calls, and the parameters that got a gradient."""
    calls: list[str] = []
    hooks = [
        module.register_forward_pre_hook(lambda *_, name=name: calls.append(name))
        for name, module in model.named_modules()
    ]
    loss = model(inputs)
    for hook in hooks:
        hook.remove()
    if not (loss.requires_grad and loss.isfinite()):
        raise SetupError(f"the model's loss is {float(loss)}, and must be finite, with a gradient")
    loss.backward()
    used = [name for name, parameter in model.named_parameters() if parameter.grad is not None]
    model.zero_grad()
    return calls, used


@torch.no_grad()
def _loss(model: nn.Module, inputs: Mapping[str, Tensor], seed: int = 0) -> float:
    for seeder in (torch.default_generator.manual_seed, random.seed, numpy.random.seed):
        seeder(seed)
    before = [(buffer, buffer.clone()) for buffer in model.buffers()]
    loss = float(model(inputs))
    for buffer, value in before:
        buffer.copy_(value)
    return loss


def _part(inputs: Mapping[str, Tensor], start: int, stop: int) -> dict[str, Tensor]:
    return {name: tensor[start:stop] for name, tensor in inputs.items()}


def _splits(own: Workload, model: nn.Module, inputs: Mapping[str, Tensor]) -> bool:
    halves = [_part(inputs, start, start + _ROWS // 2) for start in (0, _ROWS // 2)]
    joined = sum(own.tokens(half) * _loss(model, half) for half in halves) / own.tokens(inputs)
    return abs(joined - _loss(model, inputs)) <= 1e-6 * abs(joined)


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


def _layout(model: nn.Module, calls: list[str], used: list[str]) -> Layout:
    counts = collections.Counter(calls)
    blocks = sorted((name for name in _repeated(model, "") if counts[name] == 1), key=calls.index)
    inside = tuple(f"{block}." for block in blocks)
    later = calls[calls.index(blocks[-1]) + 1 :] if blocks else []
    owners = collections.defaultdict(list)
    for name, parameter in model.named_parameters(remove_duplicate=False):
        owners[parameter].append(name.rpartition(".")[0])
    # Pruning works through a hook, so the owner itself must be called.
    matrices = [
        name
        for name in used
        if (parameter := model.get_parameter(name)).ndim > 1
        and parameter.numel() >= 16
        and len(owners[parameter]) == counts[owners[parameter][0]] == 1
        and not isinstance(model.get_submodule(owners[parameter][0]), nn.Embedding)
    ]
    matrices = [name for name in matrices if name.startswith(inside)] or matrices
    embedding, head = _embedding(model, owners, counts)
    return Layout(
        blocks=tuple(blocks),
        after_blocks=next((name for name in later if not name.startswith(inside)), None),
        embedding=embedding,
        head=head,
        maskable=tuple(dict.fromkeys(matrices[:1] + matrices[-1:])),
    )


def _repeated(module: nn.Module, prefix: str) -> list[str]:
    """The outermost siblings that are of one kind and have layers of their own."""
    children = {prefix + name: child for name, child in module.named_children()}
    composite = {
        name: type(child)
        for name, child in children.items()
        if any(True for layer in child.children() for _ in layer.parameters())
    }
    kinds = collections.Counter(composite.values())
    is_list = isinstance(module, (nn.ModuleList, nn.Sequential))
    if alike := [name for name, kind in composite.items() if is_list and kinds[kind] > 1]:
        return alike
    return [found for name in composite for found in _repeated(children[name], f"{name}.")]


def _embedding(
    model: nn.Module, owners: Mapping[Any, list[str]], counts: Mapping[str, int]
) -> tuple[str | None, str | None]:
    """The largest plain embedding, if it can be halved, and the linear layer tied to it."""
    tables = [module for module in model.modules() if type(module) is nn.Embedding]
    table = max(tables, key=lambda module: module.num_embeddings, default=None)
    if table is None or table.num_embeddings % 2:
        return None, None
    first, *tied = owners[table.weight]
    is_plain = all(type(model.get_submodule(name)) is nn.Linear for name in tied)
    if model.get_submodule(first) is not table or counts[first] != 1 or tied[1:] or not is_plain:
        return None, None
    return first, next(iter(tied), None)
