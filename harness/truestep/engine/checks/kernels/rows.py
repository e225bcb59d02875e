"""A logged call's place in the operator table: its type, and the layouts of its inputs."""

from __future__ import annotations

import math
from typing import Iterator

from truestep.capture.tape.samples import Sample, Value

_LARGE = 32_768


def layouts_of(sample: Sample) -> tuple[str, ...]:
    found = {name for value in sample.inputs for name in _layouts(value)}
    shapes = {value.shape for value in sample.inputs if value.shape}
    results = [value.shape for value in sample.outputs if value]
    if len(shapes) > 1 and results and all(_spreads(shape, results[0]) for shape in shapes):
        found.add("broadcast")
    if any(math.prod(shape) > _LARGE for shape in results):
        found.add("large")
    return tuple(sorted(found))


def _spreads(shape: tuple[int, ...], over: tuple[int, ...]) -> bool:
    return len(shape) <= len(over) and all(n in (1, m) for n, m in zip(shape[::-1], over[::-1]))


def _layouts(value: Value) -> Iterator[str]:
    count = math.prod(value.shape)
    if not (count and value.shape):
        yield "scalar" if count else "empty"
        return
    if count > _LARGE:
        yield "large"
    walked = [(stride, size) for stride, size in zip(value.strides, value.shape) if size > 1]
    if any(not stride for stride, _ in walked):
        yield "broadcast"
    elif 1 + sum(stride * (size - 1) for stride, size in walked) > count:
        yield "sliced"
    elif walked == sorted(walked, reverse=True):
        yield "contiguous"
    else:
        is_image = len(value.shape) > 3 and value.strides[1] == 1
        yield "channels_last" if is_image else "transposed"
