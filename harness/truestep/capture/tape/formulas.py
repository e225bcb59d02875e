"""Plain formulas for operators that the CPU lacks, or lacks in float64."""

from __future__ import annotations

import functools
from typing import Any, Callable, Mapping

import torch
from torch import Tensor

from truestep.capture.tape import fused
from truestep.capture.tape.arguments import by_name, operator_named

Formula = Callable[..., Any]
_FORMULAS: dict[str, Formula] = {}


def formula(*operators: str) -> Callable[[Formula], Formula]:
    """Have the reference compute these operators, such as `aten.mm.default`, with a function.

    It takes the operator's arguments, must work in any floating type under autograd, and gives
    None for a result that is only the kernel's own bookkeeping.
    """

    def register(function: Formula) -> Formula:
        _FORMULAS.update(dict.fromkeys(operators, function))
        return function

    return register


def formula_for(name: str) -> Formula | None:
    return _FORMULAS.get(name) or fused_formula(name, fused.ON_DEVICES)


def fused_formula(name: str, table: Mapping[str, Formula]) -> Formula | None:
    """A formula from `table`, which serves every overload and takes arguments by schema name."""
    function = table.get(name.rpartition(".")[0])
    return function and functools.partial(_by_names, function, name)


def _by_names(function: Formula, name: str, /, *args: Any, **kwargs: Any) -> Any:
    return function(**by_name(operator_named(name), args, kwargs))


@formula("aten._grouped_mm.default")
def _grouped_mm(
    left: Tensor,
    right: Tensor,
    offs: Tensor | None = None,
    bias: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    """A matrix product for each group.

    `offs` ends each group along the dimension that a 2-dimensional operand has in its place.
    """
    ends = [] if offs is None else offs.tolist()
    groups = [slice(start, end) for start, end in zip([0, *ends], ends)]
    if offs is None:
        product = left @ right
    elif left.ndim == right.ndim:
        product = torch.stack([left[:, group] @ right[group] for group in groups])
    elif left.ndim == 2:
        rest = left.new_zeros(len(left) - ends[-1], right.shape[-1])
        product = torch.cat([*(left[group] @ own for group, own in zip(groups, right)), rest])
    else:
        rest = left.new_zeros(left.shape[1], right.shape[-1] - ends[-1])
        product = torch.cat([*(own @ right[:, group] for own, group in zip(left, groups)), rest], 1)
    return (product if bias is None else product + bias).to(out_dtype or product.dtype)


@formula("aten.mkldnn_rnn_layer.default")
def _lstm_layer(steps: Tensor, *arguments: Any) -> tuple[Tensor, Tensor, Tensor, None]:
    """One direction of one layer. torch gives it only LSTMs, with time as the first dimension."""
    weights, (state, cell, is_reversed), has_biases = arguments[:4], arguments[4:7], arguments[11]
    outputs = []
    for step in steps.flip(0) if is_reversed else steps:
        state, cell = torch.lstm_cell(step, (state, cell), *weights[: 4 if has_biases else 2])
        outputs.append(state)
    return torch.stack(outputs[::-1] if is_reversed else outputs), state, cell, None
