"""Any transformers model as a workload, on random rows of the kind that its task takes."""

from __future__ import annotations

import copy
import functools
import os
from typing import Any, Callable, Mapping

import torch
import transformers
from torch import Tensor, nn
from transformers.models.auto import modeling_auto

from truestep.errors import SetupError
from truestep.spec import RunSpec
from truestep.workloads.base import IGNORED_LABEL, spread_weights
from truestep.workloads.hugging_face import HuggingFaceWorkload, hub_answers, token_loss
from truestep.workloads.own import OwnWorkload
from truestep.workloads.pretrained.shrink import shrunk

# In the order of preference for a checkpoint that names no class with a loss.
_TASKS = (
    *("SEQ_TO_SEQ_CAUSAL_LM", "MASKED_LM", "CAUSAL_LM", "IMAGE_CLASSIFICATION"),
    *("SEQUENCE_CLASSIFICATION", "TOKEN_CLASSIFICATION"),
)
_FIRST_PLAIN_TOKEN = 3


class Pretrained(OwnWorkload, HuggingFaceWorkload):
    def __init__(self, name: str, shrink: bool, **found: Any) -> None:
        super().__init__(**found)
        self.name, self.shrink, self.length = name, shrink, 12 if shrink else 32
        self.config = _config(name, shrink)
        self.task, self.model_class = _task(name, self.config)

    def outline(self) -> nn.Module:
        with torch.device("meta"):
            return self.from_config(copy.deepcopy(self.config))

    def as_given(self) -> nn.Module:
        config = copy.deepcopy(self.config)
        if self.shrink:
            return spread_weights(self.from_config(config))
        config._attn_implementation = self.attention
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(0)  # for a head that the checkpoint lacks
            model: nn.Module = _load(self.model_class, self.name, config=config)
        return model

    def module(self, spec: RunSpec) -> nn.Module:
        model = super().module(spec)
        for parameter in model.parameters():
            parameter.data = parameter.data.contiguous()
        return model

    def rows(self, count: int, index: int, generator: torch.Generator) -> dict[str, Tensor]:
        config = self.config

        def draw(low: int, high: int, *shape: int) -> Tensor:
            return torch.randint(low, high, (count, *shape), generator=generator)

        if self.task == "IMAGE_CLASSIFICATION":
            side = getattr(config, "image_size", None) or (32 if self.shrink else 64)
            sides = side if isinstance(side, (list, tuple)) else (side, side)
            shape = (count, getattr(config, "num_channels", 3), *sides)
            pixels = torch.randn(shape, generator=generator)
            return {"pixel_values": pixels, "labels": draw(0, config.num_labels)}
        present = self.padding(count, generator)
        tokens = draw(_FIRST_PLAIN_TOKEN, config.vocab_size, self.length + 1)
        padded = tokens[:, :-1].masked_fill(present == 0, getattr(config, "pad_token_id", 0) or 0)
        rows = {"input_ids": padded, "attention_mask": present}
        if self.task == "SEQUENCE_CLASSIFICATION":
            return {**rows, "labels": draw(0, config.num_labels)}
        labels = tokens[:, 1:]
        if self.task == "TOKEN_CLASSIFICATION":
            labels = draw(0, config.num_labels, self.length)
        elif self.task == "SEQ_TO_SEQ_CAUSAL_LM":
            answer = draw(_FIRST_PLAIN_TOKEN, config.vocab_size, self.length + 1)
            rows["decoder_input_ids"], labels = answer[:, :-1].contiguous(), answer[:, 1:]
        return {**rows, "labels": labels.masked_fill(present == 0, IGNORED_LABEL)}

    def loss(self, forward: Callable[..., Any], inputs: Mapping[str, Tensor]) -> Tensor:
        # transformers' own loss narrows float64 logits to float32.
        output = forward(**{name: t for name, t in inputs.items() if name != "labels"})
        return token_loss(output.logits, inputs["labels"])


@functools.lru_cache(maxsize=None)
def _config(name: str, shrink: bool) -> Any:
    if shrink and name in transformers.CONFIG_MAPPING and not os.path.isdir(name):
        config = transformers.AutoConfig.for_model(name)
    else:
        config = _load(transformers.AutoConfig, name)
    config = shrunk(config) if shrink else config
    for setting, value in {"use_cache": False, "layerdrop": 0.0}.items():
        for prefix in ("", "encoder_", "decoder_"):
            if hasattr(config, prefix + setting):
                setattr(config, prefix + setting, value)
    return config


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


def _task(name: str, config: Any) -> tuple[str, Any]:
    offered = []
    for task in _TASKS:
        classes = getattr(modeling_auto, f"MODEL_FOR_{task}_MAPPING_NAMES").get(config.model_type)
        offered += [(task, c) for c in ([classes] if isinstance(classes, str) else classes or ())]
    named = [entry for entry in offered if entry[1] in (config.architectures or ())]
    if not offered:
        raise SetupError(
            f"hf:{name} is a {config.model_type} model, for which truestep cannot make up rows; "
            "write a function that returns it with some batches, and give --workload FILE:FUNCTION"
        )
    task, class_name = (named or offered)[0]
    return task, getattr(transformers, class_name)
