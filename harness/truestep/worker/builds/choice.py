"""Choosing which examples of each operator are worth a place in a build."""

from __future__ import annotations

import dataclasses
import hashlib
import math
import re
from typing import Any, Hashable, Iterator, Sequence

import torch
from torch import Tensor

from truestep.capture.tape.arguments import (
    by_name,
    encode_argument,
    is_inexact,
    results_in,
    tensors_in,
)
from truestep.capture.tape.calls import gist
from truestep.capture.tape.samples import Sample, Samples, StoredCalls, Value, main_type
from truestep.engine.checks.kernels.built import carriers
from truestep.engine.checks.kernels.derivatives import gradient_formula, gradient_of
from truestep.engine.checks.kernels.factors import PRODUCTS
from truestep.engine.checks.kernels.rerun import Rerun
from truestep.errors import Unsupported
from truestep.findings.operators import Tried
from truestep.numerics import Numerics
from truestep.protocol.builds import Choice, ChooseCalls, Chosen
from truestep.protocol.tensorfile import bytes_of
from truestep.worker.rank import Rank
from truestep.workloads.kernels.examples import Example, read_examples

_KINDS = ("ragged", "plain", "long", "broadcast", "ties", "tail", "empty")
"""The better first. The other kinds hold NaN or huge numbers, which no weight can carry."""
_COMMON = re.compile(
    r"aten\.(silu|softplus|mish|glu|hardswish|native_batch_norm|nll_loss_forward|mse_loss|logsumexp"
    r"|binary_cross_entropy\w*|masked_fill|index_add|lerp|tri[lu]|std|linalg_vector_norm|baddbmm)"
)
_WHOLE_TYPES = ("int64", "int32", "bool")
_MOST_CARRIED = 2**20
"""A number up to this size survives float32, a mean over micro-batches, and a revealing step."""
_MOST_ELEMENTS, _ENOUGH_ELEMENTS = 300_000, 64
_MOST_TRIES = 12


def choose_calls(this: Rank, request: ChooseCalls) -> Choice:
    torch.set_num_threads(1)  # most tensors are small
    groups: dict[str, dict[str, list[Example]]] = {}
    for example in read_examples(request.examples).calls:
        if _is_wanted(example, request):
            groups.setdefault(example.name, {}).setdefault(_type_of(example), []).append(example)
    plan, left_out = _Plan(), []
    for name, by_type in groups.items():
        types = [dtype for dtype in (*request.types, *_WHOLE_TYPES) if dtype in by_type]
        for dtype in types[: None if request.is_full else 1]:
            if request.only_common and not any(map(_is_common, by_type[dtype])):
                why = "this compiler is slow, and so it waits for the full level"
            else:
                why = plan.add_some(by_type[dtype], request.each if dtype == types[0] else 1)
            if why:
                left_out.append(Tried(name, dtype, "not_judged", reason=why))
    for stem, samples in ("forward", plan.forward), ("backward", plan.backward):
        used = {name: plan.contents[name] for own in samples for name in own.contents()}
        StoredCalls(Samples(tuple(samples)), used).write(request.plan / stem)
    chosen = (
        Chosen(number, own.name, own.dtype, tuple(sorted(carriers(own))), _is_empty(own))
        for number, own in enumerate(plan.forward)
    )
    return Choice(tuple(chosen), tuple(left_out))


def _is_wanted(example: Example, request: ChooseCalls) -> bool:
    """A compiler turns a call in place into its plain twin, so only the full level has those."""
    schema = example.function._schema
    has_out = any(own.kwarg_only and own.alias_info for own in schema.arguments)
    is_rare = schema.is_mutable or example.kind == "empty"
    size = max((math.prod(own.shape) for own in example.operands), default=0)
    fits = example.kind in _KINDS and example.layout in ("contiguous", "transposed")
    scalars = (*example.args, *example.kwargs.values())
    if example.dtype in _WHOLE_TYPES and any(isinstance(own, float) for own in scalars):
        return False  # torch does not say whether such a scalar is cut to a whole number first
    return fits and size <= _MOST_ELEMENTS and not has_out and (request.is_full or not is_rare)


def _is_common(example: Example) -> bool:
    is_core = getattr(torch.Tag, "core", None) in example.function.tags
    return is_core or bool(_COMMON.fullmatch(example.name))


def _type_of(example: Example) -> str:
    names = (str(own.source.dtype)[len("torch.") :] for own in example.operands)
    own = main_type(example.dtype if name == "float32" else name for name in names)
    return own or example.dtype


def _is_empty(sample: Sample) -> bool:
    return any(0 in value.shape for value in (*sample.inputs, *sample.outputs) if value)


def _traits(example: Example) -> set[Hashable]:
    """What a compiler may branch on. Tensors of a few elements would hide most faults."""
    size = max((math.prod(own.shape) for own in example.operands), default=_ENOUGH_ELEMENTS)
    if size < 4:
        return {"empty"} if example.kind == "empty" else set()
    named = by_name(example.function, example.args, example.kwargs)
    settings = {(example.operator, name, _setting(value)) for name, value in named.items()}
    return {example.kind, example.layout, example.operator, *settings}


def _setting(value: Any) -> Hashable:
    if isinstance(value, list):
        return frozenset(map(_setting, value))
    if isinstance(value, dict):
        return "tensor" if "tensor" in value else str(value)
    return max(-1, min(2, math.ceil(value))) if type(value) is int else str(value)


def _in_order(examples: Sequence[Example], taken: Sequence[Example]) -> Iterator[Example]:
    """First one of odd sizes, and then each time the one that differs most from those `taken`."""
    traits = {example: _traits(example) for example in examples}

    def worth(example: Example) -> tuple[object, ...]:
        size = max((math.prod(own.shape) for own in example.operands), default=0)
        is_first = not taken and example.kind == "ragged" and example.layout == "contiguous"
        is_usual = is_first and example.operator.endswith((".default", ".Tensor"))
        news = len(traits[example] - seen)
        return is_usual, is_first, news, min(size, _ENOUGH_ELEMENTS), -_KINDS.index(example.kind)

    left = list(examples)
    while left:
        seen = set().union(*(traits[example] for example in taken))
        left.remove(best := max(left, key=worth))
        if taken and traits[best] <= seen:
            return
        yield best


def stored_value(tensor: Tensor, contents: dict[str, Tensor]) -> Value:
    """A tensor's record in a log, with its bytes put into `contents`."""
    data = torch.from_numpy(bytes_of(tensor).copy())
    name = hashlib.sha256(data.numpy().data).hexdigest()[:24]
    contents[name] = data
    strides = torch.empty_like(tensor).stride()
    return Value(str(tensor.dtype)[len("torch.") :], tuple(tensor.shape), strides, 0, "cpu", name)


class _Plan:
    """Calls with the CPU's results, and at the same places their gradients."""

    def __init__(self) -> None:
        self.forward: list[Sample] = []
        self.backward: list[Sample] = []
        self.contents: dict[str, Tensor] = {}

    def add_some(self, examples: Sequence[Example], most: int) -> str:
        """Add up to `most` of one operator's examples, or say why none will do."""
        taken: list[Example] = []
        why = ""
        for _, example in zip(range(most + _MOST_TRIES), _in_order(examples, taken)):
            for own in example, _positive(example):
                try:
                    self._add(own, may_be_empty=bool(taken) and example.kind == "empty")
                except Unsupported as reason:
                    why = why or str(reason)
                else:
                    taken.append(example)
                    break
            if len(taken) == most:
                break
        return "" if taken else why

    def _add(self, example: Example, may_be_empty: bool) -> None:
        tensors = example.tensors()
        if example.layout == "transposed" and tensors[0].ndim > 1:
            tensors[0] = tensors[0].mT.contiguous().mT
        args, kwargs = example.arguments(tensors)
        if _follows_values(example.function, args):
            raise Unsupported("its result's shape or value would have to reach Python in a build")
        if not all(map(_can_be_carried, tensors)):
            raise Unsupported("its inputs cannot be carried in float32")
        places = {id(tensor): place for place, tensor in enumerate(tensors)}
        encoded = encode_argument([args, [*kwargs.values()]], lambda own: places[id(own)])
        inputs = tuple(stored_value(tensor, self.contents) for tensor in tensors)
        call = example.operator, encoded[0], dict(zip(kwargs, encoded[1]))
        sample = Sample(*call, inputs, ("",) * len(inputs), ())
        results = self._results(sample, example)
        if not (may_be_empty or all(own.numel() for own in tensors_in([tensors, results]))):
            raise Unsupported("its examples have no elements")
        outputs = (None if own is None else stored_value(own, self.contents) for own in results)
        self.forward.append(dataclasses.replace(sample, outputs=tuple(outputs)))
        self.backward.append(self._gradient(sample, example, tensors, results))

    def _results(self, sample: Sample, example: Example) -> list[Tensor | None]:
        """The CPU's results, with None for each that the judge would not look at."""
        args, kwargs = example.arguments()
        try:
            made = example.function(*args, **kwargs)
        except Exception as error:
            raise Unsupported(f"the CPU cannot run it: {gist(error)}") from None
        results = list(made) if isinstance(made, (list, tuple)) else [made]
        if not results or not all(own is None or _is_strided(own) for own in results):
            raise Unsupported("its results are not plain tensors")
        values = tuple(None if own is None else stored_value(own, self.contents) for own in results)
        stored = StoredCalls(Samples(()), self.contents)
        call = Rerun(stored, dataclasses.replace(sample, outputs=values), Numerics())
        if call.product and any(own.is_complex() for own in tensors_in(results)):
            raise Unsupported("complex factors are not built")
        shown = [
            own if call.product or _is_shown(call, place) else None
            for place, own in enumerate(results)
        ]
        if not tensors_in(shown):
            raise Unsupported("it has no result that can be compared")
        if not all(map(_can_be_carried, tensors_in(shown))):
            raise Unsupported("its results cannot be carried in float32")
        return shown

    def _gradient(
        self,
        sample: Sample,
        example: Example,
        tensors: Sequence[Tensor],
        results: Sequence[Tensor | None],
    ) -> Sample:
        """The call's gradients, for random incoming ones. It wants none if the CPU has none."""
        generator = torch.Generator().manual_seed(0)
        wanted = [t for t, own in zip(tensors, example.operands) if own.is_differentiable]
        # The gradient of a factorisation depends on the signs that its kernel chose.
        wanted = [own for own in wanted if is_inexact(own) and sample.operator not in PRODUCTS]
        flowing = _differentiable_results(example, tensors, wanted)
        incoming = [
            torch.randn(own.shape, generator=generator, dtype=_drawn_type(own)).to(own.dtype)
            if own is not None and place in flowing
            else None
            for place, own in enumerate(results)
        ]
        name, given = gradient_of(sample.operator), [*tensors, *tensors_in(incoming)]
        args, kwargs = example.arguments(tensors)
        try:
            gradients = gradient_formula(name)(incoming, wanted, *args, **kwargs)  # type: ignore[misc]
        except Exception:  # this form of the call has no gradient
            wanted = gradients = []
        if not all(map(_can_be_carried, gradients)):
            wanted = gradients = []
        places = {id(tensor): place for place, tensor in enumerate(given)}
        lists = encode_argument([incoming, wanted], lambda own: places[id(own)])
        inputs = (*sample.inputs, *(stored_value(t, self.contents) for t in tensors_in(incoming)))
        outputs = tuple(stored_value(own, self.contents) for own in gradients)
        after = ("",) * len(inputs)
        return Sample(name, [*lists, *sample.args], sample.kwargs, inputs, after, outputs)


def _differentiable_results(
    example: Example, tensors: Sequence[Tensor], wanted: Sequence[Tensor]
) -> set[int]:
    """Their places. torch passes no gradient through a norm's statistics, and other stacks do."""
    leaves = set(map(id, wanted))
    own = [tensor.detach().requires_grad_(id(tensor) in leaves).clone() for tensor in tensors]
    args, kwargs = example.arguments(own)
    try:
        results = results_in(example.function(*args, **kwargs))
    except Exception:  # this form of the call has no gradient
        return set()
    return {place for place, result in enumerate(results) if getattr(result, "requires_grad", 0)}


def _is_shown(call: Rerun, place: int) -> bool:
    return ("result", place) in call.actual and (
        not place or call.actual["result", place].numel() > 0
    )


def _positive(example: Example) -> Example:
    """The example within the domain of a function that gave NaN for OpInfo's values."""
    operands = (
        dataclasses.replace(own, source=own.source.abs()) if own.source.is_floating_point() else own
        for own in example.operands
    )
    return example.replace(operands=tuple(operands))


def _drawn_type(like: Tensor) -> torch.dtype:
    return torch.complex64 if like.is_complex() else torch.float32


def _is_strided(value: object) -> bool:
    return isinstance(value, Tensor) and value.layout == torch.strided


def _can_be_carried(tensor: Tensor) -> bool:
    if tensor.dtype in (torch.float64, torch.complex128, torch.complex32):
        return False
    most = _MOST_CARRIED ** (3 if is_inexact(tensor) else 1)
    sizes = tensor.abs() if is_inexact(tensor) else tensor.double().abs()
    return not tensor.numel() or float(sizes.max()) <= most


def _follows_values(operator: Any, args: Any) -> bool:
    if operator is torch.ops.aten.index.Tensor:
        return any(index.dtype in (torch.bool, torch.uint8) for index in tensors_in(args[1]))
    tags = {torch.Tag.dynamic_output_shape, torch.Tag.data_dependent_output}
    return bool(tags & set(operator.tags))
