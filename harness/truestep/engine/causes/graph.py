"""The backward pass of a step as a graph: each operator, its module, and the tensors it reaches."""

from __future__ import annotations

import contextlib
import functools
import re
from dataclasses import dataclass, field
from typing import Any, Iterator

from torch import Tensor, nn
from torch.utils._pytree import tree_flatten


@dataclass
class Node:
    operator: str
    module: str
    """The innermost module that called the operator."""
    reach: frozenset[str]
    """The parameters whose gradients pass through this node."""
    feeds: list[Node] = field(default_factory=list)
    """The nodes to which this one hands a gradient."""


class Graph:
    def __init__(self, model: nn.Module) -> None:
        self.calls: dict[str, int] = {}
        """Each module's place in the order of first calls."""
        self._model = model
        self._names = {id(p): name for name, p in model.named_parameters()}
        self._nodes: dict[Any, Node] = {}
        self._reaches: dict[frozenset[str], frozenset[str]] = {}
        self._open = [""]

    @property
    def nodes(self) -> list[Node]:
        """The nodes in the order of the forward pass."""
        return list(self._nodes.values())

    @contextlib.contextmanager
    def growing(self) -> Iterator[Graph]:
        """Add each forward pass of the model in here to the graph."""
        with contextlib.ExitStack() as hooks:
            for name, module in self._model.named_modules():
                enter = functools.partial(self._enter, name)
                hooks.enter_context(module.register_forward_pre_hook(enter, with_kwargs=True))
                hooks.enter_context(module.register_forward_hook(self._leave))
            yield self

    def _enter(self, name: str, module: nn.Module, args: Any, kwargs: Any) -> None:
        self._claim((args, kwargs))
        self._open.append(name)
        self.calls.setdefault(name, len(self.calls))

    def _leave(self, module: nn.Module, args: Any, output: Any) -> None:
        self._claim(output)
        self._open.pop()

    def _claim(self, values: Any) -> None:
        """Give the innermost open module the ownerless nodes that led to these values."""
        tensors = (value for value in tree_flatten(values)[0] if isinstance(value, Tensor))
        waiting: list[Any] = [t.grad_fn for t in tensors if t.grad_fn is not None]
        while waiting:
            earlier = [fn for fn, _ in waiting[-1].next_functions if fn is not None]
            if new := [fn for fn in earlier if fn not in self._nodes]:
                waiting += new
            elif (function := waiting.pop()) not in self._nodes:
                self._nodes[function] = self._node(function, [self._nodes[fn] for fn in earlier])

    def _node(self, function: Any, feeds: list[Node]) -> Node:
        own = self._names.get(id(getattr(function, "variable", None)))
        reach = frozenset([own] if own else []).union(*(node.reach for node in feeds))
        operator = re.sub(r"Backward\d*$", "", type(function).__name__)
        return Node(operator, self._open[-1], self._reaches.setdefault(reach, reach), feeds)
