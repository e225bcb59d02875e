"""Whether the installed DeepSpeed takes a user's config, asked before any case runs."""

from __future__ import annotations

import contextlib
import copy
import importlib
import inspect
from typing import Any

import torch

from truestep import SetupError


def check(deepspeed: Any, path: str, written: Any) -> None:
    """`written` is the whole file, with what truestep later scales or leaves out."""
    config = copy.deepcopy(written)
    # These must fit the ranks of the user's own job, and were checked as the file was read.
    config.update(
        train_batch_size=None, train_micro_batch_size_per_gpu=1, gradient_accumulation_steps=1
    )
    try:
        parsed = _parse(deepspeed, config)
        _check_optimizer(parsed.optimizer_name)
        _check_scheduler(parsed.scheduler_name, parsed.scheduler_params or {})
    except Exception as error:  # it refuses with assertions, and with errors of any other type
        raise SetupError(
            f"DeepSpeed {deepspeed.__version__} refuses {path}: {_reason(error)}"
        ) from None


def _parse(deepspeed: Any, config: Any) -> Any:
    """The parser takes "auto" for its default. It is enough that one stage suits the rest."""
    zero = config.get("zero_optimization")
    if isinstance(zero, dict) and zero.get("stage") == "auto":
        for stage in (3, 2, 1):
            with contextlib.suppress(Exception):
                staged = {**config, "zero_optimization": {**zero, "stage": stage}}
                return deepspeed.DeepSpeedConfig(staged)
    return deepspeed.DeepSpeedConfig(config)


def _reason(error: Exception) -> str:
    if hasattr(error, "errors"):  # pydantic's, whose own text spreads over many lines
        return "; ".join(
            f"{'.'.join(map(str, each['loc']))}: {each['msg']}" for each in error.errors()
        )
    return str(error) or type(error).__name__


def _check_optimizer(name: str | None) -> None:
    """The engine looks this name up, and the scheduler's, only as it is built."""
    own = importlib.import_module("deepspeed.runtime.config").DEEPSPEED_OPTIMIZERS
    if name is not None and name not in own and not inspect.isclass(getattr(torch.optim, name, 0)):
        raise ValueError(
            f"it has no optimizer {name!r}; give one of {', '.join(own)}, or a class of "
            "torch.optim in torch's spelling, such as SGD"
        )


def _check_scheduler(name: str | None, params: Any) -> None:
    if name is None:
        return
    own = importlib.import_module("deepspeed.runtime.lr_schedules")
    scheduler = getattr(own, name, None) or getattr(torch.optim.lr_scheduler, name, None)
    if scheduler is None:
        raise ValueError(f"it has no scheduler {name!r}; give {', '.join(own.VALID_LR_SCHEDULES)}")
    try:
        inspect.signature(scheduler).bind("optimizer", **params)
    except TypeError as error:
        raise ValueError(f"the params of {name}: {error}") from None
