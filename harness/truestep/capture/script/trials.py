"""Running an optimizer's class on copies: exactly, in float64, and as twins in its own types."""

from __future__ import annotations

import collections
import contextlib
import numbers
import os
import re
import signal
import time
import warnings
from pathlib import Path
from types import FunctionType
from typing import Any, Callable, Iterator, Mapping, Sequence

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_map

from truestep.capture.pieces.setting import Conditions
from truestep.capture.samples import Part, local, sample
from truestep.capture.tape.arguments import draws, tensors_in, wide_type, written_by
from truestep.errors import Unsupported
from truestep.protocol.channel import pause
from truestep.protocol.tensorfile import TensorFile, write_tensors

RUNS = ("exact", "twin0", "twin1", "twin2")
ELEMENTWISE = (
    *("SGD", "Adam", "AdamW", "Adamax", "NAdam", "RAdam"),
    *("Adadelta", "Adagrad", "ASGD", "RMSprop", "Rprop"),
)
PLAINEST = {"foreach": False, "fused": False, "capturable": False}
COUNTERS = ("step", "mu_product", "eta", "mu")
"""Slots with one number for a whole tensor. Only the name tells that from a lone weight's state."""
_NO_FORK = re.compile(r"fork|initialization error")
_UNCHANGING = (type(None), numbers.Number, str, Tensor, torch.dtype, torch.device, FunctionType)
_ENOUGH_ELEMENTS, _MOST_ELEMENTS = 1 << 21, 1 << 24
_SECONDS = 120
_NUDGE = 2.0**-22

Gradients = Mapping[str, Tensor]


class _Contained(TorchDispatchMode):
    def __init__(self, is_exact: bool) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._is_exact, self.is_native = is_exact, False

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = dict(kwargs or {})
        if "c10d" in func.namespace:
            raise Unsupported("it talks to other ranks")
        if draws(func, args, kwargs):
            raise Unsupported("it draws random numbers")
        if self._is_exact and kwargs.get("dtype"):
            kwargs["dtype"] = wide_type(kwargs["dtype"])
        is_foreign = func.namespace not in ("aten", "prim", "profiler")
        self.is_native |= is_foreign
        return _narrowly(func, args, kwargs) if is_foreign else func(*args, **kwargs)


@contextlib.contextmanager
def _only(mode: TorchDispatchMode) -> Iterator[None]:
    """Have this mode alone see every call, even where the recorder has switched all modes off."""
    core: Any = torch._C
    keys = core.DispatchKey.Python, core.DispatchKey.PythonTLSSnapshot
    with contextlib.ExitStack() as stack:
        stack.enter_context(_disable_current_modes())
        for key in filter(core._dispatch_tls_is_dispatch_key_excluded, keys):
            core._dispatch_tls_set_dispatch_key_excluded(key, False)
            stack.callback(core._dispatch_tls_set_dispatch_key_excluded, key, True)
        with mode:
            yield


def _narrowly(operator: Any, args: Any, kwargs: Any) -> Any:
    """Call a library's kernel in float32, since it may read any other memory as that."""
    given = tensors_in([args, list(kwargs.values())])
    narrow = {id(own): own.float() for own in given if own.dtype == torch.float64}
    written = [own for own in written_by(operator, args, kwargs) if id(own) in narrow]
    args, kwargs = tree_map(lambda value: narrow.get(id(value), value), (args, kwargs))
    result = operator(*args, **kwargs)
    for own in written:
        own.copy_(narrow[id(own)])
    return tree_map(
        lambda r: r.to(wide_type(r.dtype)) if narrow and torch.is_tensor(r) else r, result
    )


class Trial:
    """An optimizer's attributes as they stood before a step, with its tensors on the CPU."""

    def __init__(
        self,
        kind: type[Optimizer],
        step: Callable[..., Any],
        attributes: dict[str, object],
        weights: Mapping[str, Tensor],
    ) -> None:
        self._kind, self._step, self._attributes, self._weights = kind, step, attributes, weights
        self.evaluations: list[tuple[Gradients, Any]] = []
        """The gradients and the loss that each call of a closure gave, or the only gradients."""
        self.has_closure = False
        self.parts: Mapping[str, Part] = {}
        """Where each weight's elements lie in its tensor, if they are not all of it."""

    @classmethod
    def of(
        cls, optimizer: Optimizer, step: Callable[..., Any], weights: Mapping[str, Tensor]
    ) -> Trial:
        """A trial of the optimizer, on only its smallest tensors if they are too many."""
        chosen: dict[str, Tensor] = {}
        kept: set[int] = set()
        total = 0
        for name, weight in sorted(weights.items(), key=lambda item: item[1].numel()):
            total += 0 if id(weight) in kept else weight.numel()  # a flat one has many names
            if total <= (_ENOUGH_ELEMENTS if chosen else _MOST_ELEMENTS):
                chosen[name] = weight
                kept.add(id(weight))
        if not chosen:
            raise Unsupported("its tensors are too large to be tried on a CPU")
        attributes = {key: value for key, value in vars(optimizer).items() if key != "step"}
        attributes["state"] = {w: own for w, own in optimizer.state.items() if id(w) in kept}
        attributes["param_groups"] = [
            {**group, "params": [weight for weight in group["params"] if id(weight) in kept]}
            for group in optimizer.param_groups
        ]
        attributes, chosen = _copied((attributes, chosen), _on_cpu, {})
        return cls(type(optimizer), step, attributes, chosen)

    @property
    def names(self) -> Sequence[str]:
        return list(self._weights)

    def evaluate(self, weights: Mapping[str, Tensor], loss: Any = None) -> None:
        gradients = {name: weights[name].grad for name in self._weights}
        shown = {name: _on_cpu(own) for name, own in gradients.items() if own is not None}
        self.evaluations.append((shown, _on_cpu(loss) if isinstance(loss, Tensor) else loss))

    def results(self) -> dict[str, Tensor]:
        """Samples of each run's results, as `RUN/after/NAME` and `RUN/state_after/SLOT/NAME`."""
        return {f"{run}/{key}": value for run in RUNS for key, value in self._run(run)}

    def _run(self, run: str) -> Iterator[tuple[str, Tensor]]:
        def own(tensor: Tensor) -> Tensor:
            return tensor.to(wide_type(tensor.dtype) if run == "exact" else tensor.dtype, copy=True)

        attributes, weights = _copied((self._attributes, self._weights), own, {})
        optimizer = object.__new__(self._kind)
        vars(optimizer).update(attributes, state=collections.defaultdict(dict, attributes["state"]))
        generator = torch.Generator().manual_seed(RUNS.index(run))
        waiting = [
            ({name: own(_nudged(g, generator, run)) for name, g in gradients.items()}, loss)
            for gradients, loss in self.evaluations
        ]

        def closure() -> Any:
            if not waiting:
                raise Unsupported("it calls its closure more often in another precision")
            gradients, loss = waiting.pop(0)
            for name, weight in weights.items():
                weight.grad = gradients.get(name)
            return loss

        mode = _Contained(run == "exact")
        is_watched = run == "exact" or not self._kind.__module__.startswith("torch.optim")
        with _only(mode) if is_watched else contextlib.nullcontext(), torch.no_grad():
            if self.has_closure:
                self._step(optimizer, closure)
            else:
                closure()
                self._step(optimizer)
        if waiting:
            raise Unsupported("it calls its closure less often in another precision")
        yield "is_native", torch.tensor(mode.is_native)
        for name, weight in weights.items():
            part = self.parts.get(name) or Part.whole(weight)
            yield f"after/{name}", part.sample(weight)[part.owned()]
            for slot, value in optimizer.state.get(weight, {}).items():
                if isinstance(value, Tensor):
                    is_alike = value.shape == weight.shape and slot not in COUNTERS
                    found = part.sample(value)[part.owned()] if is_alike else sample(value)
                    yield f"state_after/{slot}/{name}", found

    def results_safely(self, file: Path, is_in_operators: bool) -> Mapping[str, Tensor]:
        """`results`, from a fork, or from this process if a device's library refuses forks.

        That is safe only for a step that `is_in_operators` of torch, and shares no object.
        """
        try:
            return self._results_apart(file)
        except (Unsupported, OSError) as refusal:
            is_refused = isinstance(refusal, OSError) or _NO_FORK.search(str(refusal))
            if not (is_refused and is_in_operators and _is_all_copied(self._attributes)):
                raise
        try:
            with Conditions((), has_autocast=False).restored(), warnings.catch_warnings():
                warnings.simplefilter("ignore")
                return self.results()
        except Exception as error:
            raise Unsupported(_why(error)) from None

    def _results_apart(self, file: Path) -> Mapping[str, Tensor]:
        """`results`, from a fork in which native code can neither crash nor change the script."""
        why = file.with_suffix(".txt")
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            child = os.fork()
        if not child:
            try:
                _go_quiet()
                write_tensors(file.with_suffix(".draft"), self.results())
                file.with_suffix(".draft").rename(file)
            except BaseException as error:
                why.write_text(_why(error))
            finally:
                os._exit(0)
        began = time.monotonic()
        with contextlib.suppress(ChildProcessError):
            while not os.waitpid(child, os.WNOHANG)[0]:
                if time.monotonic() - began > _SECONDS:
                    os.kill(child, signal.SIGKILL)
                pause(began)
        if not file.exists():
            raise Unsupported(why.read_text() if why.exists() else "it crashes, or takes too long")
        return TensorFile.open(file)


def _why(error: BaseException) -> str:
    said = str(error).partition("\n")[0][:200]
    return said if isinstance(error, Unsupported) else f"it raises: {said}"


def _is_all_copied(value: Any) -> bool:
    if type(value) in (dict, collections.defaultdict, collections.OrderedDict):
        return all(map(_is_all_copied, value.values()))
    is_list = type(value) in (list, tuple)
    return all(map(_is_all_copied, value)) if is_list else isinstance(value, _UNCHANGING)


def _go_quiet() -> None:
    torch.set_num_threads(1)  # OpenMP's threads do not survive a fork
    nowhere = os.open(os.devnull, os.O_WRONLY)
    os.dup2(nowhere, 1)
    os.dup2(nowhere, 2)


def _on_cpu(tensor: Tensor) -> Tensor:
    own = tensor.detach() if tensor.is_sparse or tensor.is_complex() else local(tensor)
    return own.to("cpu", copy=True)


def _nudged(gradient: Tensor, generator: torch.Generator, run: str) -> Tensor:
    if run in RUNS[:2] or gradient.is_sparse:
        return gradient
    noise = 2 * torch.rand(gradient.shape, generator=generator, device="cpu") - 1
    return (gradient * (1 + _NUDGE * noise)).to(gradient.dtype)


def _copied(value: Any, copy: Callable[[Tensor], Tensor], done: dict[int, Any]) -> Any:
    """A copy of the tensors and plain containers in `value`. Other objects are shared."""
    if id(value) in done:
        return done[id(value)]
    if isinstance(value, Tensor):
        done[id(value)] = copy(value)
    elif type(value) in (list, tuple):
        done[id(value)] = type(value)(_copied(item, copy, done) for item in value)
    elif type(value) in (dict, collections.defaultdict, collections.OrderedDict):
        done[id(value)] = own = value.copy()
        own.clear()
        own.update((_copied(k, copy, done), _copied(v, copy, done)) for k, v in value.items())
    return done.get(id(value), value)
