"""Backward operators that read a buffer which each forward kernel fills in its own way.

To judge one, the CPU first makes that buffer anew.
"""

from __future__ import annotations

from typing import Any, Callable, Mapping

import torch
from torch import Tensor

_aten = torch.ops.aten


def _ctc(grad: Tensor, log_probs: Tensor, *rest: Any) -> Any:
    given, settings = (log_probs, *rest[:3]), rest[5:]
    return _aten._ctc_loss_backward(grad, *given, *_aten._ctc_loss(*given, *settings), *settings)


def _bags(grad: Tensor, ids: Tensor, offsets: Tensor, *rest: Any) -> Any:
    winners, rows, _, mode = rest[2:6]
    has_last, padding = len(offsets) > len(grad), rest[8] if len(rest) > 8 else -1
    table = grad.new_zeros(rows, 1)
    made = _aten._embedding_bag(table, ids, offsets, False, 1, False, None, has_last, padding)
    winners = winners if mode == 2 else made[3]
    return _aten._embedding_bag_backward(grad, ids, offsets, *made[1:3], winners, *rest[3:])


REMADE: Mapping[str, Callable[..., Any]] = {
    "_ctc_loss_backward": _ctc,
    "_embedding_bag_backward": _bags,
}
