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
from truestep.workloads.own.plain import PLAINER, math_attention

_RATE = re.compile(r"(dropout|drop_prob|drop_path|drop_rate|pdrop)(_p|_prob|_rate)?$")
_MOST_ROWS, _MOST_BYTES = 512, 256 << 20
_SHAPE = "return (model, batches) or (model, batches, loss)"


class OwnWorkload(Workload):
    def __init__(
        self, layout: Mapping[str, Any] | None = None, smooth: bool = True, kept: Sequence[str] = ()
    ) -> None:
        self.kept = tuple(kept)
        """What the plain form leaves as given: keys of `PLAINER`, or "attention_kernel"."""
        fields = {k: tuple(v) if isinstance(v, list) else v for k, v in (layout or {}).items()}
        self.layout, self.smooth = Layout(**fields), smooth  # type: ignore[arg-type]

    @abc.abstractmethod
    def as_given(self) -> nn.Module:
        """The model before truestep changes its dropout or its weights."""

    def outline(self) -> nn.Module:
        """The model without its tensors' contents, to be counted before it takes any memory."""
        with torch.device("meta"):
            return self.as_given()

    def module(self, spec: RunSpec) -> nn.Module:
        model = self.as_given().to("cpu", torch.float32)
        set_dropout(model, spec.dropout)
        if spec.weights_seed:  # a load must have something to overwrite
            with torch.no_grad():
                for parameter in model.parameters():
                    scale = 0.05 * float(parameter.abs().mean()) + 1e-3
                    parameter.add_(torch.randn(parameter.shape), alpha=scale)
        return model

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
                _DATA[self._title] = _Rows(self._title, batches, loss)
        return model

    @property
    def _data(self) -> _Rows:
        if self._title not in _DATA:
            self.as_given()
        return _DATA[self._title]

    def rows(self, count: int, index: int, generator: torch.Generator) -> dict[str, Tensor]:
        held = self._data.count
        order = torch.randperm(held, generator=generator).repeat(-(-count // held))[:count]
        return {name: tensor[order] for name, tensor in self._data.tensors.items()}

    def loss(self, forward: Callable[..., Any], inputs: Mapping[str, Tensor]) -> Tensor:
        data = self._data
        batch: Any = {name: inputs[name] for name in data.tensors}
        if data.kind != "mapping":
            batch = tuple(batch.values()) if data.kind == "sequence" else batch["input0"]
        if data.loss:
            output = data.loss(forward, batch)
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


class _Rows:
    """The first rows of the user's batches, from which any batch shape is drawn."""

    def __init__(self, title: str, batches: Any, loss: Any) -> None:
        self.loss, self.kind, self.count = loss, "", 0
        kept: list[dict[str, Tensor]] = []
        if isinstance(batches, (Mapping, Tensor)):
            batches = [batches]
        for batch, _ in zip(batches, range(_MOST_ROWS)):
            named = self._named(title, batch)
            # Rows of another length cannot join these in one batch.
            if not kept or _shapes(named) == _shapes(kept[0]):
                kept.append(named)
                self.count += len(next(iter(named.values())))
            size = len(kept) * sum(t.numel() * t.element_size() for t in kept[0].values())
            if self.count >= _MOST_ROWS or size >= _MOST_BYTES:
                break
        if self.count < 2:
            raise SetupError(f"the batches of {title} hold {self.count} rows; give at least 2")
        self.tensors = {name: torch.cat([b[name].detach().cpu() for b in kept]) for name in kept[0]}

    def _named(self, title: str, batch: Any) -> dict[str, Tensor]:
        if isinstance(batch, Mapping):
            self.kind, named = "mapping", dict(batch)
        else:
            self.kind = "sequence" if isinstance(batch, (tuple, list)) else "tensor"
            items = batch if self.kind == "sequence" else [batch]
            named = {f"input{number}": item for number, item in enumerate(items)}
        rows = {n: len(t) if isinstance(t, Tensor) and t.ndim else None for n, t in named.items()}
        if None in rows.values() or len(set(rows.values())) != 1:
            raise SetupError(
                f"a batch of {title} must be a dict or tuple of tensors with the same number of "
                f"rows along dimension 0, but the rows are {rows}"
            )
        return named


_DATA: dict[str, _Rows] = {}


def _shapes(batch: Mapping[str, Tensor]) -> dict[str, torch.Size]:
    return {name: tensor.shape[1:] for name, tensor in batch.items()}


@contextlib.contextmanager
def _as_the_user(title: str, folder: str) -> Iterator[None]:
    """Run their code in their folder, with one seed, so that every process builds the same."""
    here, states = os.getcwd(), (random.getstate(), numpy.random.get_state())
    with contextlib.suppress(OSError):
        os.chdir(folder)
    try:
        with torch.random.fork_rng(devices=[]), explained(title):
            for seed in (torch.default_generator.manual_seed, random.seed, numpy.random.seed):
                seed(0)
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
