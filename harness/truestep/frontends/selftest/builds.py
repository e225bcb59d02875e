"""Operators that come out of a compiler wrong. The compiler is handed other arithmetic."""

from __future__ import annotations

import copy
from typing import Any, Callable

import torch
from torch import Tensor, nn

from truestep.frontends.selftest.planted import Planted
from truestep.spec import RunSpec
from truestep.trainer import Context, Trainer
from truestep.worker.builds.model import ManyCalls

aten = torch.ops.aten


def _exclusive_sum(x: Tensor, *args: Any, **kwargs: Any) -> Any:
    return aten.cumsum.default(x, *args, **kwargs) - x


def _silu_with_half_a_gradient(x: Tensor) -> Any:
    return x * x.sigmoid().detach()


def _softmax_of_a_stale_size(x: Tensor, dim: int, widens: bool) -> Any:
    return (x - x.narrow(dim, 0, x.shape[dim] - 1).logsumexp(dim, True)).exp()


_LOWERINGS: dict[str, tuple[str, Callable[..., Any]]] = {
    "lowered_cumsum": ("aten.cumsum.default", _exclusive_sum),
    "fused_silu": ("aten.silu.default", _silu_with_half_a_gradient),
    "symbolic_softmax": ("aten._softmax.default", _softmax_of_a_stale_size),
}


class WrongLowering(Planted):
    def build(self, model: nn.Module, spec: RunSpec, context: Context) -> Trainer:
        applies = self.setting != "symbolic_softmax" or spec.variant("sizes") == "symbolic"
        if isinstance(model, ManyCalls) and applies:
            operator, lowering = _LOWERINGS[self.setting]
            model.calls = list(map(copy.copy, model.calls))
            for call in model.calls:
                if call.forward.operator == operator:
                    call.operator = lowering
            # A graph of its own, for a plugin that keeps compiled steps by their spec.
            spec = spec.with_variant("planted", self.setting)
        return self.real(model, spec, context)
