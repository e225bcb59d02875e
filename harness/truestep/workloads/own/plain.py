"""A model's plain form: the same function, without the faster ways that are on trial.

Models are known by their attributes, so a transformers model is found at any depth in a wrapper.
"""

from __future__ import annotations

import contextlib
import copy
from typing import Any, Iterator

import torch
from torch import nn

_RECOMPUTE_FLAGS = ("gradient_checkpointing", "grad_checkpointing")
"""What the switches of transformers and diffusers, and of timm, set on a module."""


def own_configs(model: nn.Module) -> list[Any]:
    """The model's transformers configs, as copies: the next model may be built from the same."""
    copies: dict[int, Any] = {}
    for module in model.modules():
        for name, value in vars(module).items():
            if _is_config(value):
                vars(module)[name] = copy.deepcopy(value, copies)
    return [value for value in copies.values() if _is_config(value)]


def _is_config(value: object) -> bool:
    return hasattr(type(value), "_attn_implementation")


def eager_attention(model: nn.Module) -> None:
    for config in own_configs(model):
        config._attn_implementation = "eager"
    for module in model.modules():  # some keep the choice that they were built with
        for name in ("_attn_implementation", "attn_implementation"):
            if isinstance(vars(module).get(name), str):
                setattr(module, name, "eager")


def eager_experts(model: nn.Module) -> None:
    for config in own_configs(model):
        if hasattr(config, "_experts_implementation"):
            config._experts_implementation = "eager"


def no_recompute(model: nn.Module) -> None:
    for module in model.modules():
        for flag in _RECOMPUTE_FLAGS:
            if vars(module).get(flag) is True:
                setattr(module, flag, False)


PLAINER = {"attention": eager_attention, "experts": eager_experts, "recompute": no_recompute}
"""The parts of a model that have a plain form, and what gives it to each."""


@contextlib.contextmanager
def math_attention() -> Iterator[None]:
    """`scaled_dot_product_attention` by its formula, in the type of its inputs.

    By default the formula widens 16 bits, and would show less rounding than a fused kernel has.
    """
    flags: Any = torch.backends.cuda  # they hold for the CPU too
    with contextlib.ExitStack() as stack:
        stack.callback(flags.enable_flash_sdp, flags.flash_sdp_enabled())
        stack.callback(flags.enable_math_sdp, flags.math_sdp_enabled())
        flags.enable_flash_sdp(False)
        flags.enable_math_sdp(True)
        if allow_narrow := getattr(flags, "allow_fp16_bf16_reduction_math_sdp", None):
            stack.callback(allow_narrow, flags.fp16_bf16_reduction_math_sdp_allowed())
            allow_narrow(True)
        yield
