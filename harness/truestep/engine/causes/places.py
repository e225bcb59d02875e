"""Where the backward pass goes wrong, from which gradients differ and which do not."""

from __future__ import annotations

import statistics
from typing import Collection, Iterable

import torch

from truestep.engine.causes.evidence import Evidence, common_owner, labelled
from truestep.engine.causes.graph import Graph, Node
from truestep.engine.measure.floors import LEAST_FLOOR, norm
from truestep.findings.causes import Cause, cause
from truestep.findings.phrases import listed

_CLEAR_EXCESS = 30
_MOST_NAMED = 5
_PLUMBING = {
    *("AccumulateGrad", "Add", "Alias", "Clone", "Expand", "Permute", "ReshapeAlias", "T"),
    *("ToCopy", "Transpose", "UnsafeView", "View"),
}
"""Operators that only pass a gradient on."""


def some_layers(evidence: Evidence) -> Cause | None:
    """The place of the fault if the loss is right, and so are some of the gradients."""
    over, shown = evidence.telling(), evidence.shown
    if evidence.stage != "gradient" or not over:
        return None
    if lost := [f.tensor for f in over if f.tensor not in shown or not shown[f.tensor].any()]:
        return cause("gradient_lost", owner=_whole_owner(evidence, lost) or _listed(lost))
    # Near their limits, which tensors are over is chance, and says nothing of the place.
    if statistics.median(finding.excess for finding in over) < _CLEAR_EXCESS:
        return None
    bad = {finding.tensor for finding in over}
    if not (right := _with_a_gradient(evidence) - bad):
        return None
    return _parting(evidence, bad, right) or _own_backward(evidence, bad, right)


def _with_a_gradient(evidence: Evidence) -> set[str]:
    """The tensors whose gradient is not just rounding noise, as attention's key bias's is."""
    sizes = {name: norm(gradient) for name, gradient in evidence.exact.gradients.items()}
    least = LEAST_FLOOR * statistics.median(sizes.values() or [0.0])
    return {name for name, size in sizes.items() if size > least}


def _parting(evidence: Evidence, bad: set[str], right: set[str]) -> Cause | None:
    """Find where gradients part: a wrong operator spoils all that pass through it, and no other."""
    cpu, step = evidence.cpu, evidence.step
    with Graph(cpu.exact).growing() as graph:
        cpu.replay_step(step)
    reach = min((node.reach for node in graph.nodes if bad <= node.reach), key=len, default=None)
    if reach is None or len(reach & right) > len(bad) / 3:
        return None
    spoilt = [node for node in graph.nodes if node.reach == reach]
    givers = [node for node in graph.nodes if any(to.reach == reach for to in node.feeds)]
    suspects = [node for node in (*spoilt, *givers) if node.operator not in _PLUMBING]
    owners = _owners(evidence, bad)
    if all(node.module in owners for node in suspects):
        return None
    sound = _owners(evidence, right - reach)
    later = (n for n in graph.nodes if reach < n.reach and n.operator not in _PLUMBING)
    if (after := next((node.module for node in later if node.module in sound), None)) is None:
        return None
    layer = max(sorted(map(_module_of, bad)), key=lambda module: graph.calls.get(module, -1))
    between = _listed(_label(evidence, n) for n in spoilt if _lies_between(n, (after, layer)))
    return cause(
        "backward_after_layer",
        after=labelled(cpu.exact, after),
        layer=labelled(cpu.exact, layer),
        between=f"; in between: {between}" if between else "",
    )


def _lies_between(node: Node, ends: Collection[str]) -> bool:
    return node.operator not in _PLUMBING and (node.module not in ends or not node.module)


def _label(evidence: Evidence, node: Node) -> str:
    """A node's label: a layer's name, or the function's own if a larger module calls it."""
    if not list(evidence.cpu.exact.get_submodule(node.module).children()):
        return labelled(evidence.cpu.exact, node.module)
    return f"{node.operator} in {node.module}" if node.module else node.operator


def _own_backward(evidence: Evidence, bad: set[str], right: set[str]) -> Cause | None:
    """The cause if layers hand on the right gradient, but give their own weights a wrong one."""
    model, modules = evidence.cpu.exact, set(map(_module_of, bad))
    if len(bad) == 1:
        (name,) = bad
        users = _listed(labelled(model, module) for module in _owners(evidence, bad))
        return cause("one_module", owner=f"{name}, which belongs to {users}")
    if len(modules) == 1 and all(modules):
        return cause("one_module", owner=labelled(model, *modules))

    def kind(name: str) -> tuple[type[torch.nn.Module], str]:
        return type(model.get_submodule(_module_of(name))), name.rpartition(".")[2]

    kinds = set(map(kind, bad))
    classes, parts = ({each[place] for each in kinds} for place in (0, 1))
    if all(modules) and len(classes) == 1 and not kinds & set(map(kind, right)):
        layers = f"all {len(modules)} {type(model.get_submodule(min(modules))).__name__} layers"
        return cause("one_module", owner=f"the {_listed(sorted(map(str, parts)))} of {layers}")
    owner = _whole_owner(evidence, bad)
    return cause("one_module", owner=owner) if owner and len(bad) < len(right) else None


def _whole_owner(evidence: Evidence, names: Collection[str]) -> str:
    """The module whose tensors these are, all of them; or nothing."""
    owner = common_owner(names)
    held = {name for name in _with_a_gradient(evidence) if name.startswith(f"{owner}.")}
    return labelled(evidence.cpu.exact, owner) if held and held <= set(names) else ""


def _module_of(name: str) -> str:
    return name.rpartition(".")[0]


def _owners(evidence: Evidence, names: Collection[str]) -> list[str]:
    """The modules that hold these tensors, under whichever name."""
    tied = (alias for alias, first in evidence.cpu.aliases.items() if first in names)
    return list(dict.fromkeys(map(_module_of, (*sorted(names), *tied))))


def _listed(words: Iterable[str]) -> str:
    return listed(list(dict.fromkeys(words)), _MOST_NAMED)
