"""Where in a model a call is made. It looks at Python's stack, so the model needs no hook."""

from __future__ import annotations

import sys
from types import FrameType

import torch
from torch import nn

from truestep.findings import IN_THE_OPTIMIZER

IN_THE_LOOP = "the training loop"
ON_THE_TOUR = "truestep's own trial of "


def in_backward() -> bool:
    return bool(torch._C._current_graph_task_id() != -1)


class Whereabouts:
    """Says which module is at work.

    Call `now` for every operator, views too, so that it knows whose each autograd node is.
    """

    def __init__(self, model: nn.Module) -> None:
        self._names = {id(module): name for name, module in model.named_modules()}
        self._owners: dict[int, str] = {}
        """By the number that autograd gives each node, the module that made it."""

    def module(self) -> str:
        """The path of the innermost module that is at work."""
        return str(self._names.get(id(_innermost(sys._getframe(1))), ""))

    def now(self) -> str:
        owner = _innermost(sys._getframe(1))
        if isinstance(owner, nn.Module):
            name, kind = self._names.get(id(owner)), type(owner).__name__
            label = f"a {kind}" if name is None else f"{name or 'the model'} ({kind})"
            if number := getattr(torch._C._autograd, "_get_sequence_nr", None):  # from torch 2.1
                self._owners.setdefault(number() - 1, label)
            return label
        if not in_backward():
            return IN_THE_OPTIMIZER if owner else IN_THE_LOOP
        node = getattr(torch._C, "_current_autograd_node", lambda: None)()
        made_by = self._owners.get(node._sequence_nr()) if node and self._owners else None
        return f"the backward pass of {made_by}" if made_by else "the backward pass"


def _innermost(frame: FrameType | None) -> object:
    """The module or optimizer that is at work, unless it only started a backward pass."""
    while frame and frame.f_code.co_name not in ("_engine_run_backward", "backward"):
        if frame.f_code.co_name in ("_call_impl", "step"):
            owner = frame.f_locals.get("self")
            if isinstance(owner, (nn.Module, torch.optim.Optimizer)):
                return owner
        frame = frame.f_back
    return None
