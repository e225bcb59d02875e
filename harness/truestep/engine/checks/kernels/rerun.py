"""Making one recorded call again on the CPU: exactly, or as a healthy kernel might."""

from __future__ import annotations

import functools
from dataclasses import dataclass
from typing import Any, Callable, Dict, Tuple

import torch
from torch import Tensor

from truestep.capture.tape import fused
from truestep.capture.tape.arguments import (
    by_name,
    decode_argument,
    is_inexact,
    numbers_in,
    operator_named,
    tensor_results,
    wide_type,
    written_by,
)
from truestep.capture.tape.formulas import formula_for, fused_formula
from truestep.capture.tape.samples import Sample, StoredCalls, Value
from truestep.engine.checks.kernels import factors
from truestep.engine.checks.kernels.derivatives import gradient_formula
from truestep.engine.checks.kernels.workspaces import REMADE
from truestep.errors import Unsupported
from truestep.numerics import Numerics

Place = Tuple[str, int]
"""("result", N) for what the call returns, or ("input", N) for a tensor after the call."""
Results = Dict[Place, Tensor]
_ERRORS = (RuntimeError, TypeError, ValueError, IndexError, ZeroDivisionError, OverflowError)
_MOST_LAID_OUT = 1 << 24
_FIRST_RESULT_ONLY = (
    *("log_sigmoid_forward", "_embedding_bag", "_embedding_bag_forward_only", "_ctc_loss"),
    *("multilabel_margin_loss_forward", "_weight_norm_interface", "_linalg_det"),
    *("_linalg_solve_ex", "_batch_norm_with_update", "_batch_norm_no_update", "linalg_lstsq"),
)
"""Operators whose results after the first are laid out as each kernel likes."""
_OPAQUE = ("rnn", "lstm", "_embedding_bag_dense")
"""Operators that read results which are laid out as each kernel likes."""


@dataclass(frozen=True)
class Way:
    """How to make the call. The default is exactly."""

    dtype: torch.dtype | None = torch.float64
    """The floating type to compute in, or None for the call's own types."""
    scalars: torch.dtype | None = None
    """The type to which each scalar argument is rounded."""
    nudge: Callable[[int, Tensor], Tensor] | None = None
    """A function that gives a nudged input, from the input's place and its value."""
    keeps_strides: bool = False
    """Lay the inputs out as the target had them, if they are whole and small."""


class Rerun:
    def __init__(self, stored: StoredCalls, sample: Sample, numerics: Numerics) -> None:
        self.sample, self.name = sample, sample.name.partition(".")[2]
        if any(part in self.name for part in _OPAQUE):
            raise Unsupported("it works on a buffer that only its own kernel can read")
        self.product = factors.PRODUCTS.get(sample.operator)
        if self.name in factors.NOT_UNIQUE and not self.product:
            raise Unsupported("its factors depend on a choice of signs, pivots or order")
        self.inputs = [stored.tensor(value) for value in sample.inputs]
        self._function = formula_for(sample.operator) or fused_formula(
            sample.operator, fused.ON_THE_CPU_TOO
        )
        self._function = self._function or gradient_formula(sample.operator)
        is_foreign = self._function and not sample.operator.startswith("aten.")
        self._operator = None if is_foreign else operator_named(sample.operator)
        self._is_tanh = numerics.tanh_gelu and self.name in ("gelu", "gelu_", "gelu_backward")
        args, kwargs = self._arguments(self.inputs, Way(None))
        self.named = by_name(self._operator, args, kwargs) if self._operator else {}
        written: list[Any] = written_by(self._operator, args, kwargs) if self._operator else []
        if "batch_norm" in self.name and not self.name.endswith("backward"):  # no schema says so
            written += [self.named.get(name) for name in ("running_mean", "running_var")]
        self.written = {n for n, own in enumerate(self.inputs) if any(own is t for t in written)}
        self.actual: Results = {
            ("result", place): stored.tensor(value)
            for place, value in enumerate(sample.outputs)
            if value and self._is_defined(place)
        }
        if self.product:
            self.actual = {("result", 0): self._multiplied(list(self.actual.values()))}
        outs = [
            place for place in numbers_in(list(sample.kwargs.values())) if place in self.written
        ]
        for place, (value, after) in enumerate(zip(sample.inputs, sample.after)):
            is_undefined = place in outs and not self._is_defined(outs.index(place))
            if after and (place in self.written or after != value.content) and not is_undefined:
                self.actual["input", place] = stored.tensor(value, after)

    def value(self, place: Place) -> Value:
        value = (self.sample.inputs if place[0] == "input" else self.sample.outputs)[place[1]]
        assert value is not None
        return value

    def _is_defined(self, place: int) -> bool:
        named = self.named
        if self.name == "_linalg_slogdet":  # the others are the factors that it used
            return place < 2
        mask = named.get("output_mask") or named.get("grad_input_mask") or ()
        if place < len(mask):
            return bool(mask[place])
        is_idle_norm = "batch_norm" in self.name and not named.get(
            "training", "no_" not in self.name
        )
        is_unreduced = self.name.startswith("nll_loss") and named.get("reduction") == 0
        return not place or not (self.name in _FIRST_RESULT_ONLY or is_idle_norm or is_unreduced)

    def run(self, way: Way) -> Results:
        """Make the call again in this way. Raises `Unsupported` if the CPU cannot."""
        inputs = [self._input(place, tensor, way) for place, tensor in enumerate(self.inputs)]
        args, kwargs = self._arguments(inputs, way)
        function: Any = self._function or REMADE.get(self.name) or self._operator
        if self.name == "_int_mm" and way.dtype:  # on some CPUs, torch's own sums saturate
            function = _int_mm
        if self.name == "native_dropout":
            function = self._dropout
        try:
            results = tensor_results(function(*args, **kwargs))
        except _ERRORS as error:
            why = str(error).partition("\n")[0].partition(". ")[0]
            raise Unsupported(f"the CPU cannot run it: {why:.120}") from None
        results = [self._multiplied(results)] if self.product else results
        found = {("input", place): tensor for place, tensor in enumerate(inputs)}
        found.update({("result", n): t for n, t in enumerate(results) if isinstance(t, Tensor)})
        return {place: found[place] for place in self.actual if place in found}

    def _multiplied(self, parts: list[Tensor]) -> Tensor:
        assert self.product is not None
        try:
            product: Tensor = self.product(*(part.to(wide_type(part.dtype)) for part in parts))
        except _ERRORS:  # the factors do not even fit together
            product = torch.tensor(torch.nan)
        return product.to(parts[-1].dtype if is_inexact(parts[-1]) else parts[0].dtype)

    def _dropout(self, hidden: Tensor, rate: float, train: bool | None) -> Tensor:
        if ("result", 1) not in self.actual or train is False:
            return hidden
        return hidden * self.actual["result", 1] * (1 / (1 - rate) if rate < 1 else 0)

    def _input(self, place: int, tensor: Tensor, way: Way) -> Tensor:
        if way.keeps_strides:
            return _laid_out(tensor, self.sample.inputs[place])
        if not is_inexact(tensor):
            return tensor.clone()
        if way.scalars and not tensor.ndim and place not in self.written:
            tensor = tensor if tensor.is_complex() else tensor.to(way.scalars)
        tensor = tensor.to(_in(way.dtype, tensor.dtype), copy=True)
        return way.nudge(place, tensor) if way.nudge else tensor

    def _arguments(self, inputs: list[Tensor], way: Way) -> tuple[list[Any], dict[str, object]]:
        def adapted(value: Any) -> Any:
            if isinstance(value, list):
                return list(map(adapted, value))
            if isinstance(value, torch.dtype):
                return _in(way.dtype, value)
            if isinstance(value, float) and way.scalars:
                return float(torch.tensor(value, dtype=torch.float64).to(way.scalars)) or value
            return value

        decode = functools.partial(decode_argument, tensor_at=inputs.__getitem__)
        kwargs = {key: adapted(decode(value)) for key, value in self.sample.kwargs.items()}
        kwargs.pop("pin_memory", None)
        if self._is_tanh:
            kwargs["approximate"] = "tanh"
        return adapted(decode(self.sample.args)), kwargs


def _int_mm(left: Tensor, right: Tensor, out: Tensor | None = None) -> Tensor:
    product = (left.double() @ right.double()).int()
    return product if out is None else out.copy_(product)


def _laid_out(tensor: Tensor, value: Value) -> Tensor:
    size = 1 + sum(max(n - 1, 0) * stride for n, stride in zip(value.shape, value.strides))
    if value.cut or size > _MOST_LAID_OUT:
        return tensor.clone()
    once = tuple(slice(None if stride else 1) for stride in value.strides)
    # With room behind it, since a wrong kernel may take it to be dense.
    strided = tensor.new_zeros(size + tensor.numel()).as_strided(value.shape, value.strides)
    strided[once] = tensor[once]
    return strided


def _in(wanted: torch.dtype | None, own: torch.dtype) -> torch.dtype:
    if wanted is torch.float64:
        return wide_type(own)
    return wanted if wanted and own.is_floating_point else own
