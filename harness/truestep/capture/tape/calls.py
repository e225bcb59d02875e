"""Keeping each call of a step with its real inputs and results, so that it can be judged alone."""

from __future__ import annotations

import collections
import dataclasses
import functools
import hashlib
import heapq
import math
import re
import threading
from pathlib import Path
from typing import Any, Callable, Hashable, Mapping

import numpy
import torch
from torch import Tensor, nn
from torch.utils._mode_utils import no_dispatch

from truestep.capture.tape.arguments import (
    by_name,
    draws,
    encode_argument,
    is_product,
    results_in,
    tensor_results,
    tensors_in,
    written_by,
)
from truestep.capture.tape.cuts import Cut, Steps, cut_to
from truestep.capture.tape.formulas import formula_for
from truestep.capture.tape.quantised import InnerCalls, QuantisedLog
from truestep.capture.tape.samples import Sample, Samples, StoredCalls, Value, main_type
from truestep.capture.tape.scales import holds_8_bits
from truestep.capture.tape.slots import storage_of
from truestep.protocol.tensorfile import array_of

DEFAULT_BUDGET = 256 << 20
_WHOLE_SHARE, _MOST_SHARE = 16, 4
"""A call is sampled above the first fraction of the budget, and dropped above the second."""
_BYTES_OF_A_RECORD = 2048
_NO_ARITHMETIC = re.compile(
    r"(profiler|prim)\..*|aten\.(\w*empty\w*|_unsafe_view|lift\w*|set_|resize\w*"
    r"|record_stream|_?pin_memory|is_\w+|sym_\w+|_local_scalar_dense|_assert\w+|\w+_check_errors|_has_\w+|equal"
    r"|as_strided\w*|unsafe_split\w*|_efficientzerotensor|_fused_sdp_choice|_use_cudnn\w+"
    r"|(t|transpose|squeeze|unsqueeze|detach)_)\.\w+"
)
_READS_ONLY_A_SHAPE = re.compile(r"aten\.(\w+_like|new_\w+)\.\w+")
_WORDS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


class _NotKept(Exception):
    """Why a call is not kept, in words that end the sentence "it is not judged, since"."""


@dataclasses.dataclass(frozen=True)
class _Traits:
    name: str
    computes: bool
    is_foreign: bool
    reads_values: bool
    is_product: bool


@functools.lru_cache(maxsize=None)
def _traits(operator: Any) -> _Traits:
    name = str(operator)
    is_view = getattr(operator, "is_view", False)
    return _Traits(
        name,
        computes=not (is_view or _NO_ARITHMETIC.fullmatch(name)),
        is_foreign=not (name.startswith("aten.") or formula_for(name)),
        reads_values=not _READS_ONLY_A_SHAPE.fullmatch(name),
        is_product=is_product(name),
    )


class CallLog:
    """A log of operator calls, which changes no result and draws no random number.

    Call `call` from a `TorchDispatchMode`. The log holds at most `budget` bytes between calls. Once
    it is full, calls that repeat an earlier one's shapes make way, and then those of the operator
    that holds most.
    """

    def __init__(self, budget: int = DEFAULT_BUDGET, where: Callable[[], str] = str) -> None:
        self._budget, self._where = budget, where
        self._lock = threading.Lock()  # each device has a thread for its backward pass
        self._quantised = QuantisedLog(where)
        self._clear()

    def _clear(self) -> None:
        self._calls: dict[int, Sample] = {}
        self._contents: dict[str, bytes] = {}
        self._uses: collections.Counter[str] = collections.Counter()
        self._signatures: set[Hashable] = set()
        self._repeats: list[int] = []
        self._firsts: dict[str, list[tuple[int, int]]] = {}
        """By operator, a heap of the calls whose shapes were new: bytes and number, negated."""
        self._bytes_of_firsts: collections.Counter[str] = collections.Counter()
        self._not_kept: dict[str, str] = {}
        self._refusals: dict[tuple[str, str], str] = {}
        self._seen = self.bytes_held = 0

    def call(
        self,
        operator: Any,
        args: Any,
        kwargs: Any = None,
        even_a_view: bool = False,
        made: Callable[[], object] | None = None,
    ) -> Any:
        """Make and keep a call. With `made`, keep what that does in the operator's place."""
        kwargs = kwargs or {}
        if any(map(holds_8_bits, args)):
            with InnerCalls(self.call):
                return operator(*args, **kwargs)
        run = functools.partial(self._call, operator, args, kwargs, even_a_view, made)
        return self._quantised.call(operator, args, kwargs, run)

    def _call(self, operator: Any, args: Any, kwargs: Any, even_a_view: bool, made: Any) -> Any:
        traits = _traits(operator)
        if not (traits.computes or even_a_view):
            return operator(*args, **kwargs)
        finish = self._aside(traits, self._begin, operator, args, kwargs)
        try:
            result = made() if made else operator(*args, **kwargs)
        except RuntimeError as error:
            self.refused(operator, args, error)
            raise
        if finish:
            self._aside(traits, finish, result)
        return result

    def mishap(self, operator: Any, args: Any, kwargs: Any, what: str) -> None:
        """Keep a call without making it, as one that went wrong in this way."""
        traits = _traits(operator)
        if finish := self._aside(traits, self._begin, operator, args, kwargs, what):
            self._aside(traits, finish, ())

    def refused(self, operator: Any, args: Any, error: Exception) -> None:
        """List the operator as refused in the type of these arguments."""
        name, why = str(operator.overloadpacket), f"the device refused it ({gist(error)})"
        dtype = main_type(str(tensor.dtype)[len("torch.") :] for tensor in tensors_in(args))
        self._refusals.setdefault((name, dtype), why)
        self.not_judged(name, why)

    def not_judged(self, name: str, why: str) -> None:
        self._not_kept.setdefault(name, why)

    def write(self, stem: Path) -> None:
        """Write `STEM.json` and `STEM.safetensors`, and begin again with an empty log."""
        with self._lock, no_dispatch():
            contents = {}
            while self._contents:  # one at a time, so that the log is never held twice
                name, data = self._contents.popitem()
                contents[name] = torch.from_numpy(numpy.frombuffer(data, numpy.uint8).copy())
            calls = tuple(self._calls.values())
            refusals = tuple((*key, why) for key, why in self._refusals.items())
            quantised = self._quantised.take(contents, self._not_kept)
            left_out = self._seen - len(calls)
            samples = Samples(calls, self._not_kept, left_out, refusals, quantised)
            StoredCalls(samples, contents).write(stem)
            self._clear()

    def _aside(self, traits: _Traits, work: Callable[..., Any], *arguments: Any) -> Any:
        """Do `work` where no other mode sees the log's own copying."""
        try:
            with no_dispatch(), torch._C.DisableTorchFunction():
                return work(*arguments)
        except _NotKept as reason:
            self._not_kept.setdefault(traits.name.rpartition(".")[0] or traits.name, str(reason))
            return None

    def _begin(
        self, operator: Any, args: Any, kwargs: Any, mishap: str = ""
    ) -> Callable[[Any], None] | None:
        traits = _traits(operator)
        if "c10d" in traits.name:
            raise _NotKept("it is a collective")
        if traits.is_foreign:
            raise _NotKept("it is not one of torch's operators, and has no formula")
        given = tensors_in([args, list(kwargs.values())])
        given = list({id(tensor): tensor for tensor in given}.values())
        for tensor in given:
            _require_plain(tensor)
        signature = traits.name, *((t.dtype, t.shape, t.stride()) for t in given)
        read = sum(map(_size, given))
        size = read + _expected_size(traits, given)
        most = self._budget // _WHOLE_SHARE
        if signature in self._signatures and self.bytes_held + min(size, most) > self._budget:
            self._seen += 1
            return None
        named = by_name(operator, args, kwargs)
        is_random = draws(operator, args, kwargs) or named.get("dropout_p")
        if is_random and traits.name != "aten.native_dropout.default":
            raise _NotKept("it draws random numbers")
        if named.get("non_blocking") and _crosses_devices(named, given):
            raise _NotKept("it returns before its copy is made")
        places = {id(tensor): place for place, tensor in enumerate(given)}
        encode = functools.partial(encode_argument, number_of=lambda tensor: places[id(tensor)])
        try:
            encoded = encode(args), {key: encode(value) for key, value in kwargs.items()}
        except TypeError as error:
            raise _NotKept(str(error)) from None
        cut = cut_to(most, operator, named, size - read) if size > most else None
        # Attention cannot be cut below one group of heads, which grows with the length.
        copies = _CallBytes(self._budget // (2 if "attention" in traits.name else _MOST_SHARE))
        inputs = [
            copies.value(t, cut.of_input(t) if cut else (), traits.reads_values) for t in given
        ]
        products = narrowing(traits.name, given[0]) if traits.is_product and given else ""
        sample = Sample(
            traits.name, *encoded, tuple(inputs), (), (), self._where(), products, mishap=mishap
        )
        written = written_by(operator, args, kwargs)
        return lambda result: self._keep(
            signature, _finished(sample, given, written, result, cut, copies), copies
        )

    def _keep(self, signature: Hashable, sample: Sample, copies: _CallBytes) -> None:
        with self._lock:
            self._seen += 1
            self._calls[self._seen] = sample
            self.bytes_held += _BYTES_OF_A_RECORD
            for name in sample.contents():
                if name not in self._contents:
                    self._contents[name] = copies.contents[name]
                    self.bytes_held += len(copies.contents[name])
                self._uses[name] += 1
            if signature in self._signatures:
                self._repeats.append(self._seen)
            else:
                self._signatures.add(signature)
                firsts = self._firsts.setdefault(sample.name, [])
                heapq.heappush(firsts, (-copies.size, -self._seen))
                self._bytes_of_firsts[sample.name] += copies.size
            while self.bytes_held > self._budget:
                self._drop(self._repeats.pop() if self._repeats else self._least_missed())

    def forget_last(self) -> None:
        """Take back the last call, as if it had never been made."""
        with self._lock:
            if self._repeats[-1:] == [self._seen]:
                self._drop(self._repeats.pop())
                self._seen -= 1

    def _least_missed(self) -> int:
        name = max(self._firsts, key=self._bytes_of_firsts.__getitem__)
        size, number = (-own for own in heapq.heappop(self._firsts[name]))
        self._bytes_of_firsts[name] -= size
        if not self._firsts[name]:
            del self._firsts[name]
            self._not_kept.setdefault(name, "the log had no room for it")
        return number

    def _drop(self, number: int) -> None:
        self.bytes_held -= _BYTES_OF_A_RECORD
        for name in self._calls.pop(number).contents():
            self._uses[name] -= 1
            if not self._uses[name]:
                self.bytes_held -= len(self._contents.pop(name))
                del self._uses[name]


def gist(error: Exception) -> str:
    """The first sentence of an error."""
    return str(error).strip().partition("\n")[0].partition(". ")[0][:160] or type(error).__name__


class _CallBytes:
    """The bytes of one call's tensors, by their hash."""

    def __init__(self, most: int) -> None:
        self.contents: dict[str, bytes] = {}
        self.size, self._most = 0, most

    def value(self, tensor: Tensor, cut: Steps, is_read: bool = True) -> Value:
        cut = cut if any(start or step > 1 for start, step in cut) else ()
        layout = tuple(tensor.shape), tensor.stride(), int(tensor.storage_offset())
        value = Value(str(tensor.dtype)[len("torch.") :], *layout, tensor.device.type, "", cut)
        if self.size + math.prod(value.kept_shape) * tensor.element_size() > self._most:
            raise _NotKept("it is too large to keep, and cannot be sampled")
        return dataclasses.replace(value, content=self.content(tensor, cut)) if is_read else value

    def content(self, tensor: Tensor, cut: Steps, before: str = "") -> str:
        data = _bytes_of(tensor, cut)
        if before and data == self.contents[before]:
            return before
        name = hashlib.sha256(data).hexdigest()[:24]
        self.contents[name] = data
        self.size += len(data)
        return name


def _finished(
    sample: Sample,
    given: list[Tensor],
    written: list[Tensor],
    result: Any,
    cut: Cut | None,
    copies: _CallBytes,
) -> Sample:
    own, changed = set(map(id, written)), set(map(storage_of, written))
    inputs, after = list(sample.inputs), []
    for place, tensor in enumerate(given):
        if tuple(tensor.shape) != inputs[place].shape:  # an `out=` that was resized
            if cut:
                raise _NotKept("it is too large to keep, and cannot be sampled")
            inputs[place] = copies.value(tensor, (), is_read=False)
        value = inputs[place]
        is_shown = id(tensor) in own or (value.content and storage_of(tensor) not in changed)
        after.append(copies.content(tensor, value.cut, value.content) if is_shown else "")
    outputs: list[Value | None] = []
    # Another operator's plain number may stand for a type, or for a choice of kernel.
    flat = (
        tensor_results if sample.name in ("aten._local_scalar_dense", "aten.equal") else results_in
    )
    for place, output in enumerate(flat(result)):
        is_new = isinstance(output, Tensor) and id(output) not in own
        steps = (cut.of_output(place, output) if cut else ()) if is_new else None
        if steps is not None:
            _require_plain(output)
        outputs.append(None if steps is None else copies.value(output, steps))
    return dataclasses.replace(
        sample, inputs=tuple(inputs), after=tuple(after), outputs=tuple(outputs)
    )


def _require_plain(tensor: Tensor) -> None:
    if type(tensor) not in (Tensor, nn.Parameter):
        raise _NotKept(f"its tensors are of the class {type(tensor).__name__}")
    if tensor.layout != torch.strided or tensor.is_nested or tensor.is_quantized:
        raise _NotKept("its tensors are sparse, nested or quantized")
    # Sharding frees a parameter's memory and keeps its shape.
    is_freed = tensor.numel() and not tensor.untyped_storage().nbytes()
    if tensor.is_meta or is_freed or tensor._is_zerotensor():
        raise _NotKept("its tensors hold no data")


def _bytes_of(tensor: Tensor, cut: Steps) -> bytes:
    """A tensor's bytes in index order. On the CPU, no kernel of torch's takes part in the copy."""
    part = tensor.detach()
    if cut:
        part = part[tuple(slice(start, None, step) for start, step in cut)]
    part = part.cpu().resolve_conj().resolve_neg()
    if part.is_complex():
        part = torch.view_as_real(part)
    return bytes(array_of(part.view(_WORDS[part.element_size()])).tobytes())


def _size(tensor: Tensor) -> int:
    return tensor.numel() * tensor.element_size()


def _expected_size(traits: _Traits, given: list[Tensor]) -> int:
    """The results' bytes, before there are any. A product's may be far more than its operands'."""
    largest = max(map(_size, given), default=0)
    if traits.name.endswith("mm.default") and len(given) > 1 and given[-2].numel():
        left, right = given[-2:]
        return max(largest, _size(left) // left.shape[-1] * right.shape[-1]) if right.ndim else 0
    return largest


def _crosses_devices(named: Mapping[str, object], given: list[Tensor]) -> bool:
    return len({named.get("device") or given[0].device, *(t.device for t in given)}) > 1


def narrowing(name: str, tensor: Tensor) -> str:
    """`tf32` or `bf16`, if torch's switches let this product narrow its float32 operands."""
    is_convolution, backends = "conv" in name or "rnn" in name, torch.backends
    if tensor.is_cuda:
        owner: Any = backends.cudnn if is_convolution else backends.cuda.matmul
    else:
        owner = backends.mkldnn
    if not hasattr(backends, "fp32_precision"):  # before torch 2.9
        level = {"high": "tf32", "medium": "bf16"}.get(torch.get_float32_matmul_precision(), "")
        return "tf32" * owner.allow_tf32 if tensor.is_cuda else level
    owner = owner.conv if is_convolution else owner if tensor.is_cuda else owner.matmul
    return str(owner.fp32_precision) if owner.fp32_precision in ("tf32", "bf16") else ""
