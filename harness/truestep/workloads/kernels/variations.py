"""All the examples of one overload: OpInfo's own, and those that it lacks, made from them."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import math
import re
from typing import Any, Container, Iterator, Sequence

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from truestep.capture.tape.arguments import is_product, numbers_in, tensors_in, written_by
from truestep.workloads.kernels import sizes
from truestep.workloads.kernels.choice import Pool
from truestep.workloads.kernels.examples import Example, Operand
from truestep.workloads.kernels.layouts import layout_of, placed
from truestep.workloads.kernels.sizes import Axis, encoded_by_name, results_of

_NARROW = ("bfloat16", "float16")
_MOST_PLAIN, _MOST_AXES = 8, 4
_RAGGED, _MEDIUM, _LONG, _HUGE = 1500, 4099, 65_539, 2_097_169
"""Past the lengths at which kernels change their method, and past what 16 bits can index."""
_SUMS = re.compile(r"sum|mean|norm|var|std|softmax|loss|avg_pool|embedding_bag")
_TIES = re.compile(r"sort|(?<!soft)m(ax|in)|topk|median|mode|kthvalue|unique|\.(eq|ne|[gl][et])$")
_HAS_POLES = re.compile(r"special_|gamma|\.i0|logit|erfinv|sinc|heaviside|frexp|ldexp|nextafter")
_NEVER_EMPTY = re.compile(r"batch_norm|pdist|lu_unpack|margin_loss")
"""Torch keeps empty inputs from the first. On the others it crashes, or leaves a result unset."""
_ONLY_NO_ROWS = re.compile(r"_norm|conv|attention")
"""With no channels or no keys, torch defines no result for these."""
_GROWS_FAST = re.compile(r"pow|shift|prod|lcm|ldexp|histc|addr")


def variations(pool: Pool, is_full: bool, forward: Container[str]) -> Iterator[Example]:
    """`forward` names the operators that have examples of their own."""
    plain = pool.all() if is_full else pool.few(_MOST_PLAIN)
    if (rich := _richest(pool)) is None:
        return
    if (encoded_by_name(rich).get("eps") or 0) < 0:  # which suits only OpInfo's own values
        rich = sizes.with_arguments(rich, {"eps": 1e-5})
    gradients = _Gradients(forward, is_full)
    axes = sizes.axes_of(rich := gradients.marked(rich))
    ragged = sizes.ragged(rich, axes, _RAGGED).replace(kind="ragged") if axes else rich
    plain = [gradients.marked(own) for own in plain]
    small = [
        *plain,
        *(own.replace(dtype=dtype) for own in plain[: None if is_full else 1] for dtype in _NARROW),
        *_other_values(plain, ragged),
        *_in_each_layout(ragged, plain, _NARROW * is_full),
        *_in_each_type(ragged, is_full),
        *_emptied(rich, axes, gradients),
        *_broadcast(rich),
    ]
    yield from filter(_is_valid, small)
    yield from _large(rich, axes, is_full)
    for twin in () if sizes.has_structure(rich) else _writing_twins(ragged):
        # Torch's own kernels take the other operators' results to be contiguous.
        sliced = [twin.replace(layout="sliced")] * _is_pointwise(ragged)
        twins = [twin, *sliced, *_in_each_type(twin, False)[: 3 * is_full]]
        yield from filter(_is_valid, twins)


def _richest(pool: Pool) -> Example | None:
    """The example that others are made from. A result of several elements can grow with it."""
    first = None
    for example in pool.richest()[:30]:
        if (results := results_of(example)) is not None:
            first = first or example
            if results and results[0].numel() > 2:
                return example
    return first


def _is_valid(example: Example) -> bool:
    """Whether the CPU takes it, so that a device's refusal means something."""
    if example.layout != "contiguous":
        return _takes_layout(example)
    if (results := results_of(example)) is None:
        return False
    if example.name.endswith("_") and results and results[0].shape != example.operands[0].shape:
        return False  # its twin broadcasts `self`, and in place that has no meaning
    if getattr(torch, example.dtype).is_floating_point:
        return True
    # A function such as sin only casts its whole numbers first, and linspace rounds as it likes.
    is_cast = "div" not in example.name and any(map(torch.is_floating_point, results))
    return not (is_cast or "space" in example.name)


def _takes_layout(example: Example) -> bool:
    """Some kernels take an operand to be contiguous, since torch's own callers see to that."""
    tensors, cpu = example.tensors(), torch.device("cpu")
    layouts = [layout_of(example.layout, place, len(tensors)) for place in range(len(tensors))]
    laid_out = [placed(own, layout, cpu, False).tensor for own, layout in zip(tensors, layouts)]
    if all(own.is_contiguous() for own in laid_out):
        return False
    with contextlib.suppress(Exception):
        calls = map(example.arguments, ([own.contiguous().clone() for own in laid_out], laid_out))
        dense, own = (tensors_in(example.function(*args, **kwargs))[:1] for args, kwargs in calls)
        return all(torch.allclose(*pair, 0.1, 0.1, equal_nan=True) for pair in zip(dense, own))
    return False


def _filled(example: Example, kind: str, places: Container[int], **how: Any) -> Example:
    """With other values in those operands at these places that are in float32."""
    how = {"fill": kind, **how}
    operands = (
        dataclasses.replace(own, **how)
        if place in places and own.source.dtype == torch.float32 and own.source.numel()
        else own
        for place, own in enumerate(example.operands)
    )
    return example.replace(kind=kind, operands=tuple(operands))


def _is_pointwise(example: Example) -> bool:
    return torch.Tag.pointwise in example.function.tags


def _has_float32(example: Example) -> bool:
    is_named = {"torch": "float32"} in (*example.args, *example.kwargs.values())
    return is_named or any(own.source.dtype == torch.float32 for own in example.operands)


def _other_values(plain: Sequence[Example], ragged: Example) -> Iterator[Example]:
    name, every = ragged.name, range(len(ragged.operands))
    if not (ragged.operands and ragged.operands[0].source.dtype == torch.float32):
        return
    if _TIES.search(name):
        yield from (_filled(own, "ties", range(len(own.operands))) for own in (*plain[:8], ragged))
    propagates = _is_pointwise(ragged) or re.search(r"\.(a?m(ax|in)|(nan)?sum|mean)$", name)
    if propagates and not _HAS_POLES.search(name):
        yield _filled(ragged, "edges", every).replace(backward=False)
    if "beta" in encoded_by_name(ragged) and is_product(name):
        unread = _filled(sizes.with_arguments(ragged, {"beta": 0}), "unread", [0])
        yield from (unread.replace(dtype=dtype) for dtype in ("float32", *_NARROW))
    if not _GROWS_FAST.search(name):
        yield _in_whole_numbers(_filled(ragged, "large", [0]), "int64")


def _in_each_layout(
    ragged: Example, plain: Sequence[Example], others: Sequence[str]
) -> Iterator[Example]:
    if "as_strided" in ragged.name or not ragged.operands:  # it gives a layout of its own
        return
    args, kwargs = ragged.arguments(last := [own.source for own in ragged.operands])
    is_written = any(last[-1] is own for own in written_by(ragged.function, args, kwargs))
    can_repeat = last[-1].is_floating_point() and not (is_written or sizes.has_structure(ragged))
    layouts = ["transposed", "others_transposed", "sliced", *["expanded"] * can_repeat]
    images = [own for own in (ragged, *plain) if own.operands and len(own.operands[0].shape) == 4]
    for dtype in ("float32", *others):
        yield from (ragged.replace(layout=layout, dtype=dtype) for layout in layouts)
        if not _is_pointwise(ragged):
            yield from (own.replace(layout="channels_last", dtype=dtype) for own in images[:1])


def _in_each_type(example: Example, is_full: bool) -> list[Example]:
    if not _has_float32(example):
        return [example] * (example.kind != "plain")
    whole = ("int64", "bool", *["int32"] * is_full)
    return [
        *(example.replace(dtype=dtype) for dtype in _NARROW),
        *(_in_whole_numbers(example, dtype) for dtype in whole),
        *[example] * (example.kind != "plain"),
    ]


def _in_whole_numbers(example: Example, dtype: str) -> Example:
    """With whole scalars too, since a kernel may round a fraction before or after it uses it."""
    given = {name: own for name, own in encoded_by_name(example).items() if type(own) is float}
    whole = {name: math.ceil(own) for name, own in given.items() if math.isfinite(own)}
    return sizes.with_arguments(example, whole).replace(dtype=dtype, backward=False)


def _emptied(rich: Example, axes: Sequence[Axis], gradients: _Gradients) -> Iterator[Example]:
    """Training meets batches of no rows, so those are also taken backward."""
    if _NEVER_EMPTY.search(rich.name):
        return
    places = [n for n, own in enumerate(rich.operands) if own.is_differentiable]
    for axis in axes[:_MOST_AXES]:
        if _ONLY_NO_ROWS.search(rich.name) and (0, 0) not in axis.dims:
            continue
        empty = sizes.resized(rich, {axis: 0})
        backward = rich.backward and (0, 0) in axis.dims and gradients.reach(empty, places)
        if results_of(empty):
            yield empty.replace(kind="empty", backward=backward)


def _broadcast(rich: Example) -> Iterator[Example]:
    if not _is_pointwise(rich) or len(rich.operands) < 2:
        return
    for shapes in [(5, 1, 7), (3, 1), (7,)], [(5, 7), (7,), (5, 1)], [(5, 1), (5, 7), ()]:
        operands = (dataclasses.replace(own, shape=s) for own, s in zip(rich.operands, shapes))
        yield rich.replace(kind="broadcast", operands=tuple(operands))


def _large(rich: Example, axes: Sequence[Axis], is_full: bool) -> Iterator[Example]:
    """Each size in turn is long. One will do where each element stands alone."""
    is_flat = _is_pointwise(rich) or rich.function.is_view
    is_sum = (_SUMS.search(rich.name) or is_product(rich.name)) and "attention" not in rich.name
    chosen = axes[: 1 if is_flat else None if is_full else _MOST_AXES]
    for number, (example, axis, is_summed) in enumerate(_along_and_across(rich, chosen)):
        stretch = sizes.stretched(example, axes, axis, rows=1 if is_flat or number else 3)
        if not (long := stretch.to(_LONG, 3 * _LONG)):
            continue
        yield long.replace(kind="long")
        has_tail = is_sum and is_summed and _has_float32(rich)
        if has_tail and (medium := stretch.to(_MEDIUM, 16 * _MEDIUM)):
            for dtype in _adds_widely(_with_tail(medium, axis)):
                yield from (_with_tail(own, axis).replace(dtype=dtype) for own in (long, medium))
        if is_full:
            yield from filter(_is_valid, _in_each_type(long.replace(kind="long"), False)[:3])
        if is_full and not number and (huge := stretch.to(_HUGE, _HUGE)):
            yield huge.replace(kind="huge")


def _along_and_across(rich: Example, axes: Sequence[Axis]) -> Iterator[tuple[Example, Axis, bool]]:
    """An operator with a `dim` works along each long axis, and once across one.

    The last item says whether it may be adding up along that axis.
    """
    named = encoded_by_name(rich)
    if "dim" not in named or len(rich.operands) != 1 or len(axes) < 2 or "fft" in rich.name:
        yield from ((rich, axis, True) for axis in axes)
        return
    kind = next(str(own.type) for own in rich.function._schema.arguments if own.name == "dim")
    turned = []
    for axis in axes:
        dim = axis.dims[0][1]
        own = sizes.with_arguments(rich, {"dim": [dim] if "List" in kind else dim})
        turned.append(own if sizes.fits(own) else rich)
        yield turned[-1], axis, True
    yield turned[0], axes[1], False


def _adds_widely(tail: Example) -> Iterator[str]:
    """The 16-bit types in which the CPU keeps the tail. Of the others, torch promises nothing."""
    wide = results_of(tail)
    for dtype in _NARROW:
        narrow = wide and results_of(tail.replace(dtype=dtype))
        if wide and narrow and (narrow[0] - wide[0]).norm() <= 0.02 * wide[0].norm():
            yield dtype


def _with_tail(example: Example, axis: Axis) -> Example:
    is_squared = is_product(example.name) or re.search("norm|var|std|mse", example.name)
    fill = "tail_of_products" if is_squared else "tail"
    fill = "tail_of_powers" if re.search("softmax|sumexp", example.name) else fill
    for place, dim in axis.dims:
        example = _filled(example, "tail", [place], fill=fill, dim=dim)
    return example


def in_place_twin(operator: str) -> str | None:
    _, name, overload = operator.split(".")
    twin: Any = getattr(getattr(torch.ops.aten, f"{name}_", None), overload, None)
    is_kernel = twin and has_kernel(twin, "CPU", "CompositeExplicitAutograd")
    return str(twin) if is_kernel and torch.Tag.inplace_view not in twin.tags else None


def has_kernel(operator: Any, *keys: str) -> bool:
    has = functools.partial(torch._C._dispatch_has_kernel_for_dispatch_key, operator.name())
    return torch._C._dispatch_has_kernel(operator.name()) and any(map(has, keys))


def _writing_twins(example: Example) -> Iterator[Example]:
    """The call with `out=`, so that its results lie within buffers that truestep laid out."""
    packet, names = example.function.overloadpacket, _signature(example.function)
    for twin in (getattr(packet, overload) for overload in packet.overloads()):
        outs = [a.name for a in twin._schema.arguments if a.kwarg_only and a.alias_info]
        if not (outs and _signature(twin) == names and has_kernel(twin, "CPU")):
            continue
        if len(results := results_of(example) or []) == len(outs):
            made = [Operand(own.new_ones(()), tuple(own.shape), "unread") for own in results]
            places = {name: {"tensor": len(example.operands) + n} for n, name in enumerate(outs)}
            yield example.replace(
                operator=str(twin),
                kwargs={**example.kwargs, **places},
                operands=(*example.operands, *made),
                backward=False,
            )


def _signature(operator: Any) -> list[tuple[str, str]]:
    arguments = operator._schema.arguments
    return [(a.name, str(a.type)) for a in arguments if not (a.kwarg_only and a.alias_info)]


class _Gradients(TorchDispatchMode):
    """Finds which arguments of one overload have a gradient, and what their backward pass calls."""

    def __init__(self, forward: Container[str], takes_all: bool) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._forward, self._is_worth_it = forward, takes_all
        self._has_gradient: dict[str, bool] = {}

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = str(func.overloadpacket)
        self._is_worth_it |= name not in self._forward and not re.search("empty|view", name)
        return func(*args, **(kwargs or {}))

    def marked(self, example: Example) -> Example:
        places: set[int] = set()
        for name, value in encoded_by_name(example).items():
            own = [n for n in numbers_in(value) if example.operands[n].source.is_floating_point()]
            if own and name not in self._has_gradient:
                self._has_gradient[name] = self.reach(example, own)
            places.update(own if self._has_gradient.get(name) else ())
        operands = (
            dataclasses.replace(own, is_differentiable=place in places)
            for place, own in enumerate(example.operands)
        )
        return example.replace(
            operands=tuple(operands), backward=self._is_worth_it and bool(places)
        )

    def reach(self, example: Example, places: Sequence[int]) -> bool:
        """Whether the CPU gives a gradient for the operands at these places."""
        tensors = example.tensors()
        leaves = [tensors[place].requires_grad_() for place in places]
        args, kwargs = example.arguments(tensors)
        with contextlib.suppress(Exception):
            results = torch.utils._pytree.tree_flatten(example.function(*args, **kwargs))[0]
            roots = [own for own in results if getattr(own, "requires_grad", False)][:1]
            seeds = [torch.ones_like(own) for own in roots]
            with self:
                found = torch.autograd.grad(roots, leaves, seeds, allow_unused=True)
            return any(own is not None for own in found)
        return False
