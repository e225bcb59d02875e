"""Any transformers model as a workload, on random rows of the kind that its task takes."""

from __future__ import annotations

import copy
import dataclasses
import functools
import os
import re
from dataclasses import dataclass
from typing import Any, Callable, Iterator, Mapping

import torch
import transformers
from torch import Tensor, nn

from truestep.errors import SetupError
from truestep.spec import RunSpec
from truestep.workloads.base import spread_weights
from truestep.workloads.hugging_face import HuggingFaceWorkload, hub_answers
from truestep.workloads.own import OwnWorkload
from truestep.workloads.pretrained.first_sizes import shrunk_as_at_first
from truestep.workloads.pretrained.media import Media, arguments_of, candidates
from truestep.workloads.pretrained.rows import ModelRows
from truestep.workloads.pretrained.shrink import LADDER, ROW_LENGTH, shrunk
from truestep.workloads.pretrained.tasks import FIRST_TASKS, TASKS, parts_of, task_of

_AS_AT_FIRST = "first"
_MOST_WHEN_SHRUNK = 20_000_000
_SWITCHED_OFF = re.compile(r"^use_cache$|layerdrop$|^apply_spec_augment$")


@dataclass(frozen=True)
class FittingSizes:
    """The sizes and inputs with which a model turned out to run."""

    sizes: str | None
    """A key of `LADDER`, or None at full size."""
    media: Media | None = None


class Pretrained(OwnWorkload, HuggingFaceWorkload):
    attention = None

    def __init__(
        self, name: str, shrink: bool, fit: Mapping[str, Any] | None = None, **found: Any
    ) -> None:
        super().__init__(**found)
        self.name, self.shrink, self.length = name, shrink, ROW_LENGTH if shrink else 32
        # A stored trace with what a survey found, but no fit, is the first release's.
        is_old = fit["sizes"] == _AS_AT_FIRST if fit else bool(found)
        config = _config(name, shrink, None)
        self.task, self.model_class = task_of(name, config, FIRST_TASKS if is_old else TASKS)
        self.reads_ahead = self.task == "MASKED_LM"
        self._fit = (
            FittingSizes(fit["sizes"], fit["media"] and Media(**fit["media"])) if fit else None
        )
        if is_old:
            sees = self.task == "IMAGE_CLASSIFICATION"
            self._fit = FittingSizes(
                _AS_AT_FIRST, next(self._media(_AS_AT_FIRST)) if sees else None
            )

    @property
    def fit(self) -> FittingSizes:
        if self._fit is None and self.shrink:
            self._fit = self._first_that_runs(self._shrunk_models(), "cannot be shrunk")
        elif self._fit is None:
            self.as_given()
        assert self._fit is not None
        return self._fit

    def found(self) -> dict[str, object]:
        return {"fit": dataclasses.asdict(self.fit)}

    def remarks(self) -> tuple[str, ...]:
        inputs = self.rows(1, 0, torch.Generator())
        shapes = ", ".join(
            f"{name} {list(t.shape[1:])}" for name, t in inputs.items() if t.ndim > 1
        )
        return (f"it is {self.model_class.__name__}, on random rows of {shapes}",)

    def outline(self) -> nn.Module:
        sizes = self.fit.sizes if self.shrink else None
        with torch.device("meta"):
            return self._built(sizes)

    def _built(self, sizes: str | None) -> nn.Module:
        config = _config(self.name, self.shrink, sizes)
        # Some classes are one part of the model, such as its text model.
        fitting = (part for part in parts_of(config) if type(part) is self.model_class.config_class)
        return self.from_config(copy.deepcopy(next(fitting, config)))

    def as_given(self) -> nn.Module:
        if self.shrink:
            return spread_weights(self._built(self.fit.sizes))
        config = copy.deepcopy(_config(self.name, False, None))
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(0)  # for a head that the checkpoint lacks
            model: nn.Module = _load(self.model_class, self.name, config=config)
        if self._fit is None:
            models = iter([(None, lambda: model.to(torch.float32))])
            self._fit = self._first_that_runs(models, "takes no rows that truestep can make up")
        return model

    def module(self, spec: RunSpec) -> nn.Module:
        model = super().module(spec)
        for parameter in model.parameters():
            parameter.data = parameter.data.contiguous()
        return model

    def rows(self, count: int, index: int, generator: torch.Generator) -> dict[str, Tensor]:
        return self._rows(self.fit).draw(count, generator)

    def loss(self, forward: Callable[..., Any], inputs: Mapping[str, Tensor]) -> Tensor:
        return self._rows(self.fit).loss(forward, inputs)

    def _rows(self, fit: FittingSizes) -> ModelRows:
        config = _config(self.name, self.shrink, fit.sizes)
        return ModelRows(config, self.model_class, self.task, self.length, fit.media)

    def _media(self, sizes: str | None) -> Iterator[Media]:
        side = LADDER[sizes].image if sizes and sizes in LADDER else 32 if self.shrink else 64
        config = _config(self.name, self.shrink, sizes)
        return candidates(config, self.model_class, self.task, side or 224)

    def _shrunk_models(self) -> Iterator[tuple[str | None, Callable[[], nn.Module]]]:
        def build(sizes: str) -> nn.Module:
            with torch.device("meta"):
                count = sum(parameter.numel() for parameter in self._built(sizes).parameters())
            if count > _MOST_WHEN_SHRUNK:
                raise ValueError(f"it still has {count:,} parameters")
            return spread_weights(self._built(sizes)).to(torch.float32).train()

        return ((sizes, functools.partial(build, sizes)) for sizes in LADDER)

    def _first_that_runs(
        self, models: Iterator[tuple[str | None, Callable[[], nn.Module]]], complaint: str
    ) -> FittingSizes:
        """A model that reads text runs on that alone if no image or sound suits it."""
        errors: list[Exception] = []
        text_only: list[FittingSizes] = []

        def runs(model: nn.Module, fit: FittingSizes) -> FittingSizes | None:
            try:
                fit = FittingSizes(fit.sizes, fit.media and fit.media.counted(model))
                rows = self._rows(fit)
                if not (loss := rows.loss(model, rows.draw(2, torch.Generator()))).isfinite():
                    raise ValueError(f"its loss is {float(loss)}")
                return fit
            except Exception as error:
                errors.append(error)
                return None

        with torch.random.fork_rng(devices=[]), torch.no_grad():
            torch.default_generator.manual_seed(0)
            for sizes, build in models:
                try:
                    model, kinds = build(), list(self._media(sizes))
                except Exception as error:
                    errors.append(error)
                    continue
                if fit := next(
                    filter(None, (runs(model, FittingSizes(sizes, m)) for m in kinds)), None
                ):
                    return fit
                if "input_ids" in arguments_of(self.model_class) and not text_only:
                    text_only += filter(None, [runs(model, FittingSizes(sizes))])
                if text_only and not kinds:
                    break
        if text_only:
            return text_only[0]
        first = errors[0] if errors else ValueError("it takes no text, image or sound")
        raise SetupError(
            f"hf:{self.name} {complaint}: {self.model_class.__name__} raised "
            f"{type(first).__name__}: {' '.join(str(first).split())[:300]}; write a function that "
            "returns it with some batches, and give --workload FILE:FUNCTION"
        ) from first


@functools.lru_cache(maxsize=None)
def _config(name: str, shrink: bool, sizes: str | None) -> Any:
    if shrink and sizes:
        given = _config(name, True, None)
        config = (
            shrunk_as_at_first(given) if sizes == _AS_AT_FIRST else shrunk(given, LADDER[sizes])
        )
    elif shrink and name in transformers.CONFIG_MAPPING and not os.path.isdir(name):
        config = _default_config(name)
    else:
        config = _load(transformers.AutoConfig, name)
    for part in parts_of(config):
        for setting, value in list(vars(part).items()):
            if _SWITCHED_OFF.search(setting) and value:
                setattr(part, setting, type(value)(0))
    classifies = "ForSequenceClassification" in str(config.architectures)
    if classifies and getattr(config, "pad_token_id", 0) is None:
        config.pad_token_id = 0  # it finds the end of a row by that
    if getattr(config, "languages", None) and getattr(config, "default_language", "") is None:
        config.default_language = config.languages[0]  # its adapters for the others stay idle
    return config


def _default_config(model_type: str) -> Any:
    try:
        return transformers.AutoConfig.for_model(model_type)
    except Exception as error:
        raise SetupError(
            f"hf:{model_type} has no default config ({' '.join(str(error).split())[:200]}); give "
            "the name or the folder of such a model"
        ) from None


def _load(kind: Any, name: str, **arguments: Any) -> Any:
    """From a folder or the cache, and only then from the hub. No code of the model's is run."""
    reason = "the model hub cannot be reached"
    for offline in (True, False):
        if offline or os.path.isdir(name) or hub_answers():
            try:
                return kind.from_pretrained(
                    name, local_files_only=offline, trust_remote_code=False, **arguments
                )
            except (OSError, ValueError) as error:
                reason = reason if offline else str(error).strip().partition("\n")[0]
    raise SetupError(
        f"hf:{name} cannot be opened: {reason}; give a model's name on the hub, or a folder that "
        "save_pretrained wrote"
    )
