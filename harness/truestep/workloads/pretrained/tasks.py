"""The class that trains a config, and what it is trained to do."""

from __future__ import annotations

from typing import Any, Iterator

import transformers
from transformers.models.auto import modeling_auto

from truestep.errors import SetupError

# In the order of preference for a checkpoint that names no class with a loss. A whole model
# comes before its decoder alone.
TASKS = (
    *("SEQ_TO_SEQ_CAUSAL_LM", "SPEECH_SEQ_2_SEQ", "MASKED_LM", "CAUSAL_LM", "CTC"),
    *("IMAGE_CLASSIFICATION", "IMAGE_TEXT_TO_TEXT", "SEQUENCE_CLASSIFICATION"),
    *("TOKEN_CLASSIFICATION", "AUDIO_CLASSIFICATION"),
)
SPEECH = ("SPEECH_SEQ_2_SEQ", "CTC", "AUDIO_CLASSIFICATION")
FIRST_TASKS = tuple(task for task in TASKS if task not in (*SPEECH, "IMAGE_TEXT_TO_TEXT"))
"""Those that the first release knew."""


def classes_for(task: str) -> dict[str, str | tuple[str, ...]]:
    """By model type, the name of a class or several."""
    return dict(getattr(modeling_auto, f"MODEL_FOR_{task}_MAPPING_NAMES", {}))


def task_of(name: str, config: Any, tasks: tuple[str, ...]) -> tuple[str, Any]:
    offered = []
    for task in tasks:
        classes = classes_for(task).get(config.model_type)
        offered += [(task, c) for c in ([classes] if isinstance(classes, str) else classes or ())]
    named = [entry for entry in offered if entry[1] in (config.architectures or ())]
    if not offered:
        raise SetupError(
            f"hf:{name} is a {config.model_type} model, for which truestep cannot make up rows; "
            "write a function that returns it with some batches, and give --workload FILE:FUNCTION"
        )
    task, class_name = (named or offered)[0]
    return task, getattr(transformers, class_name)


def parts_of(config: Any) -> Iterator[Any]:
    """The config, and those of the models inside it."""
    yield config
    for inner in vars(config).values():
        if isinstance(inner, transformers.PretrainedConfig):
            yield from parts_of(inner)


def setting(config: Any, *names: str) -> Any:
    """The first of these that the config or one of its parts sets."""
    found = (getattr(part, name, None) for name in names for part in parts_of(config))
    return next((value for value in found if value is not None), None)
