"""What a log of calls holds: for each call its arguments, and what it made of them."""

from __future__ import annotations

import dataclasses
import json
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Iterable, Mapping

import torch
from torch import Tensor

from truestep.capture.tape.arguments import decode_argument
from truestep.capture.tape.quantised import Quantised
from truestep.codec import decode
from truestep.errors import SetupError
from truestep.protocol.tensorfile import TensorFile, write_tensors

CALLS_FORMAT = 1
SAME, FIRST, SECOND = "same", "first", "second"
_INEXACT = re.compile("float|complex")


def main_type(dtypes: Iterable[str]) -> str:
    """The type that a call is listed under: its first inexact one, or else its first but bool."""
    ranked = sorted(dtypes, key=lambda name: (not _INEXACT.search(name), name == "bool"))
    return ranked[0] if ranked else ""


@dataclass(frozen=True)
class Value:
    """A tensor as the kernel saw it."""

    dtype: str
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int
    device: str
    content: str
    """The name of the stored bytes, which equal tensors share. Empty if no kernel reads them."""
    cut: tuple[tuple[int, int], ...] = ()
    """If only a part was kept, the start and the step along each dimension."""

    @property
    def type(self) -> torch.dtype:
        dtype: torch.dtype = decode_argument({"torch": self.dtype}, int)
        return dtype

    @property
    def kept_shape(self) -> list[int]:
        cut = self.cut or [(0, 1)] * len(self.shape)
        return [len(range(start, size, step)) for size, (start, step) in zip(self.shape, cut)]

    def describe(self) -> str:
        return f"{self.dtype}{list(self.shape)}" + f" strides {self.strides}" * bool(self.shape)


@dataclass(frozen=True)
class Sample:
    operator: str
    args: Any
    kwargs: Any
    """`args` and `kwargs` are as `encode_argument` gives them; a tensor is a place in `inputs`."""
    inputs: tuple[Value, ...]
    after: tuple[str, ...]
    """The content of each input after the call. Empty if it shares memory with a written one."""
    outputs: tuple[Value | None, ...]
    """Each result; None for no tensor, for an input again, or for one that the cut cannot judge."""
    where: str = ""
    products: str = ""
    """`tf32` or `bf16`, if torch's own switches let this call narrow its float32 operands."""
    way: str = "eager"
    """One of the operator table's `WAYS`."""
    repeat_with: str = ""
    """For a call that a compiler built, its trainer's `repeat_with`."""
    mishap: str = ""
    """`crashes`, `hangs` or `overruns`, if the call did that. It then has no results."""
    again: str = ""
    """If the call was made twice: `SAME`, or `FIRST` and `SECOND` for two results that differ."""

    @property
    def name(self) -> str:
        """The operator's name without its overload, such as `aten.add`."""
        return self.operator.rpartition(".")[0]

    @property
    def dtype(self) -> str:
        made = [value.dtype for value in self.outputs if value]
        inexact = filter(_INEXACT.search, made)  # indices among the results do not count
        return main_type([*(value.dtype for value in self.inputs), *inexact] or made)

    def contents(self) -> set[str]:
        values = (value.content for value in (*self.inputs, *self.outputs) if value)
        return {*values, *self.after} - {""}


@dataclass(frozen=True)
class Samples:
    calls: tuple[Sample, ...]
    not_kept: Mapping[str, str] = field(default_factory=dict)
    """For each operator with calls that cannot be judged, the reason."""
    left_out: int = 0
    """Calls that did not fit the budget."""
    refusals: tuple[tuple[str, str, str], ...] = ()
    """Each operator and type that the device refused, with the reason."""
    quantised: tuple[Quantised, ...] = ()
    format: int = CALLS_FORMAT


@dataclass(frozen=True)
class StoredCalls:
    samples: Samples
    contents: Mapping[str, Tensor]
    """The tensors' contents as bytes, so that a tensor may have any type."""

    def tensor(self, value: Value, content: str | None = None) -> Tensor:
        """A new, contiguous copy of the part that was kept."""
        name = value.content if content is None else content
        if not name or 0 in value.shape:
            return torch.zeros(value.kept_shape, dtype=value.type)
        return self.contents[name].view(value.type).view(value.kept_shape)

    def only(self, numbers: Iterable[int]) -> StoredCalls:
        """A log of these calls alone, held in memory."""
        calls = tuple(self.samples.calls[number] for number in numbers)
        names = {name for call in calls for name in call.contents()}
        return StoredCalls(Samples(calls), {name: self.contents[name] for name in sorted(names)})

    def write(self, stem: Path) -> None:
        write_tensors(Path(f"{stem}.safetensors"), self.contents)
        Path(f"{stem}.json").write_text(json.dumps(self.samples, default=vars), encoding="utf-8")

    @classmethod
    def read(cls, stem: Path) -> StoredCalls:
        data = json.loads(Path(f"{stem}.json").read_text(encoding="utf-8"))
        if data["format"] != CALLS_FORMAT:
            raise SetupError(f"{stem}.json has calls format {data['format']}; upgrade truestep")
        calls = tuple(map(_sample_of, data["calls"]))
        samples = dataclasses.replace(decode(Samples, {**data, "calls": []}), calls=calls)
        return cls(samples, TensorFile.open(Path(f"{stem}.safetensors")))


def _sample_of(data: Any) -> Sample:
    """Decode a sample by hand: over thousands of calls, the codec takes as long as judging does."""
    inputs, outputs = (tuple(map(_value_of, data[key])) for key in ("inputs", "outputs"))
    return Sample(**{**data, "inputs": inputs, "outputs": outputs, "after": tuple(data["after"])})


def _value_of(data: Any) -> Any:
    if data is None:
        return None
    numbers = {key: tuple(map(int, data[key])) for key in ("shape", "strides")}
    cut = tuple((int(start), int(step)) for start, step in data["cut"])
    return Value(**{**data, **numbers, "offset": int(data["offset"]), "cut": cut})
