"""A user's own model as a workload. What a survey found out about it comes as arguments."""

from __future__ import annotations

import abc
import contextlib
import functools
import importlib
import importlib.machinery
import importlib.util
import os
import random
import re
import sys
from pathlib import Path
from typing import Any, Callable, ContextManager, Iterator, Mapping, Sequence

import numpy
import torch
from torch import Tensor, nn

from truestep.errors import SetupError, Unsupported
from truestep.spec import RunSpec
from truestep.workloads.base import Layout, Workload
from truestep.workloads.own.pattern import Pattern, pattern_of
from truestep.workloads.own.plain import PLAINER, math_attention, own_configs
from truestep.workloads.own.rows import OwnRows
from truestep.workloads.own.trials import seed_everything

_RATE = re.compile(r"(dropout|drop_prob|drop_path|drop_rate|pdrop)(_p|_prob|_rate)?$")
_SHAPE = "return (model, batches) or (model, batches, loss)"


class OwnWorkload(Workload):
    pattern: Pattern | None = None
    """What models are copied from, where nothing trains them."""
    seeks_a_pattern = False

    def __init__(
        self,
        layout: Mapping[str, Any] | None = None,
        smooth: bool = True,
        kept: Sequence[str] = (),
        lazy: bool = False,
    ) -> None:
        self.lazy = lazy
        """Some of its tensors get their shapes in the first pass."""
        self.kept = tuple(kept)
        """What the plain form leaves as given: keys of `PLAINER`, or "attention_kernel"."""
        fields = {k: tuple(v) if isinstance(v, list) else v for k, v in (layout or {}).items()}
        self.layout, self.smooth = Layout(**fields), smooth  # type: ignore[arg-type]

    @abc.abstractmethod
    def as_given(self) -> nn.Module:
        """The model before truestep changes its dropout or its weights."""

    def found(self) -> dict[str, object]:
        """Arguments that spare each later process a search which this one has made."""
        return {}

    def outline(self) -> nn.Module:
        """The model without its tensors' contents, to be counted before it takes any memory."""
        with torch.device("meta"):
            return self.as_given()

    def module(self, spec: RunSpec) -> nn.Module:
        model = self.pattern.copy() if self.pattern else self.as_given().to("cpu", torch.float32)
        if self.seeks_a_pattern:
            self.pattern, self.seeks_a_pattern = pattern_of(model), False
        if self.lazy:
            self.first_pass(model)
        set_dropout(model, spec.dropout)
        _unsaved_as_constants(model)
        for config in own_configs(model) if spec.recompute else ():
            if getattr(config, "use_cache", False):
                config.use_cache = False  # a block that ran twice would store its keys twice
        # A load must have something to overwrite. A checkpoint may leave frozen weights out.
        if spec.weights_seed:
            with torch.no_grad():
                for parameter in (p for p in model.parameters() if p.requires_grad):
                    scale = 0.05 * float(parameter.abs().mean()) + 1e-3
                    parameter.add_(torch.randn(parameter.shape), alpha=scale)
        return model

    def first_pass(self, model: nn.Module) -> None:
        """With one seed, so that every process gets the same from it."""
        with torch.random.fork_rng(devices=[]), torch.no_grad():
            generator = torch.default_generator.manual_seed(0)
            self.loss(model.train(), self.fit_inputs(model, self.rows(4, 0, generator)))

    def remarks(self) -> tuple[str, ...]:
        """What its user should know of how the rows are drawn."""
        return ()

    def plain_form(self, model: nn.Module) -> nn.Module:
        for part, make_plain in PLAINER.items():
            if part not in self.kept:
                make_plain(model)
        return model

    def plain_kernels(self) -> ContextManager[Any]:
        return contextlib.nullcontext() if "attention_kernel" in self.kept else math_attention()

    def fit_inputs(self, model: nn.Module, inputs: dict[str, Tensor]) -> dict[str, Tensor]:
        dtype = next(model.parameters()).dtype
        return {name: t.to(dtype) if t.is_floating_point() else t for name, t in inputs.items()}


def _unsaved_as_constants(model: nn.Module) -> None:
    """Frozen weights that the model's `state_dict` leaves out, as when it holds only adapters."""
    if all(parameter.requires_grad for parameter in model.parameters()):
        return
    saved, named = model.state_dict(), list(model.named_parameters(remove_duplicate=False))
    in_state = {id(parameter) for name, parameter in named if name in saved}
    for name, parameter in named:
        path, _, attribute = name.rpartition(".")
        if not (parameter.requires_grad or id(parameter) in in_state):
            owner = model.get_submodule(path)
            delattr(owner, attribute)
            owner.register_buffer(attribute, parameter.data, persistent=False)


def set_dropout(model: nn.Module, rate: float) -> None:
    """Dropout layers, and the rates that other layers keep as plain numbers."""
    for module in model.modules():
        is_dropout = re.search("Dropout|StochasticDepth", type(module).__name__)
        for name, value in vars(module).items():
            if isinstance(value, float) and (_RATE.search(name) or (is_dropout and name == "p")):
                setattr(module, name, rate)


class FromFunction(OwnWorkload):
    def __init__(self, source: Mapping[str, Any], **found: Any) -> None:
        super().__init__(**found)
        self._title, self._folder = source["title"], source["folder"]
        self._function = _find(
            self._title, source["module"], source["function"], tuple(source["roots"])
        )

    def _call(self) -> tuple[nn.Module, Any, Any]:
        with _as_the_user(self._title, self._folder):
            given = self._function()
        if not isinstance(given, (tuple, list)) or len(given) not in (2, 3):
            raise SetupError(f"{self._title} returned a {type(given).__name__}; {_SHAPE}")
        model, batches, loss = (*given, None)[:3]
        if not isinstance(model, nn.Module):
            raise SetupError(f"{self._title} gave a {type(model).__name__} as the model; {_SHAPE}")
        return model, batches, loss

    def as_given(self) -> nn.Module:
        model, batches, loss = self._call()
        if self._title not in _DATA and not any(p.is_meta for p in model.parameters()):
            with _as_the_user(self._title, self._folder):
                _DATA[self._title] = OwnRows(self._title, batches), loss
        return model

    @property
    def _data(self) -> OwnRows:
        if self._title not in _DATA:
            self.as_given()
        return _DATA[self._title][0]

    def shapes(self) -> int:
        return len(self._data.groups)

    def remarks(self) -> tuple[str, ...]:
        return tuple(self._data.remarks())

    def rows(self, count: int, index: int, generator: torch.Generator) -> dict[str, Tensor]:
        return self._data.draw(count, index, generator)

    def loss(self, forward: Callable[..., Any], inputs: Mapping[str, Tensor]) -> Tensor:
        data, own_loss = self._data, _DATA[self._title][1]
        batch = data.as_given(inputs)
        if own_loss:
            output = own_loss(forward, batch)
        elif data.kind == "mapping":
            output = forward(**batch)
        else:
            output = forward(*batch) if data.kind == "sequence" else forward(batch)
        if isinstance(output, Mapping):
            output = output.get("loss")
        loss = output[0] if isinstance(output, tuple) else getattr(output, "loss", output)
        if not isinstance(loss, Tensor) or loss.numel() != 1:
            raise SetupError(
                f"the model of {self._title} gives no single loss; return a third item that "
                "computes it, such as lambda model, batch: cross_entropy(model(batch[0]), batch[1])"
            )
        return loss.reshape(())


_DATA: dict[str, tuple[OwnRows, Any]] = {}
"""By title: its rows, and its function for the loss."""


@contextlib.contextmanager
def _as_the_user(title: str, folder: str) -> Iterator[None]:
    """Run their code in their folder, with one seed, so that every process builds the same."""
    here, states = os.getcwd(), (random.getstate(), numpy.random.get_state())
    with contextlib.suppress(OSError):
        os.chdir(folder)
    try:
        with torch.random.fork_rng(devices=[]), explained(title):
            seed_everything(0)
            yield
    finally:
        os.chdir(here)
        random.setstate(states[0])
        numpy.random.set_state(states[1])


@contextlib.contextmanager
def explained(title: str) -> Iterator[None]:
    """An exception in the user's code is bad input: name it and its line."""
    try:
        yield
    except (SetupError, Unsupported):
        raise
    except ModuleNotFoundError as error:
        raise Unsupported(f"{title} needs {error.name} in {sys.executable}") from None
    except (Exception, SystemExit) as error:
        place, frame = "", error.__traceback__
        while frame:
            file = frame.tb_frame.f_code.co_filename
            if not re.search(r"/truestep/|/lib/python|^<", file):
                place = f" ({file}, line {frame.tb_lineno})"
            frame = frame.tb_next
        raise SetupError(f"{title} raised {type(error).__name__}: {error}{place}") from None


@functools.lru_cache(maxsize=None)
def _find(title: str, module: str, function: str, roots: tuple[str, ...]) -> Callable[[], Any]:
    """`roots` are the user's folder and a copy of its sources, for a node that sees no other."""
    root = next((root for root in roots if os.path.isdir(root)), None)
    sys.path += [root] if root else []
    with _as_the_user(title, root or "."):
        if module.lower().endswith(".py"):
            name = "own_" + re.sub(r"\W", "_", module[:-3])
            loader = importlib.machinery.SourceFileLoader(name, str(Path(root or "", module)))
            spec = importlib.util.spec_from_loader(name, loader)
            assert spec is not None
            loaded = sys.modules[name] = importlib.util.module_from_spec(spec)
            loader.exec_module(loaded)
        else:
            loaded = importlib.import_module(module)
    found: Callable[[], Any] | None = getattr(loaded, function, None)
    if not callable(found):
        own = [k for k, v in vars(loaded).items() if getattr(v, "__module__", 0) == loaded.__name__]
        raise SetupError(f"{module} has no function {function!r}; it has: {', '.join(own)}")
    return found
